"""Marks the convolutions for which Winograd's method may be used.

It rounds otherwise than a sum of products does: an exact zero becomes noise of either sign, and a
huge pixel spoils its whole tile. A network that learns its filters is indifferent to that. Filters
that are constant or computed often count or add, and so must be exact.
"""

from __future__ import annotations

from collections.abc import Sequence

from sot_compiler.ir import Node, Users, beneath_views, rewrite, topological
from sot_compiler.ir.symbols import hint
from sot_compiler.passes.packing import frozen_nodes

_CONVOLUTIONS = ("conv", "conv_input_grad", "conv_weight_grad")


def allow_winograd(roots: Sequence[Node]) -> list[Node]:
    """It has to see a weight's gradient together with the forward pass."""
    users = Users(roots)
    calls = [node for node in users.nodes if node.op in _CONVOLUTIONS and _is_3_by_3(node)]
    frozen = frozen_nodes([node.inputs[1] for node in calls if node.op != "conv_weight_grad"])

    def has_learned_filter(node: Node) -> bool:
        if node.op == "conv_weight_grad":
            # Of a convolution, whose image is the second operand, or of a transposed one.
            pairs = zip(node.inputs, ("conv_input_grad", "conv"))
            uses = [
                user for x, op in pairs for user in users[x] if user is not None and user.op == op
            ]
            return bool(uses) and all(map(has_learned_filter, uses))
        weight = node.inputs[1]
        sources = topological([weight]) if weight in frozen else [beneath_views(weight)]
        return any(source.attrs.get("learned") for source in sources)

    learned = filter(has_learned_filter, calls)
    marked = {node: node.with_inputs(node.inputs, winograd=True) for node in learned}
    return rewrite(roots, marked)


def _is_3_by_3(node: Node) -> bool:
    return [*map(hint, node.attrs["window"].size)] == [3, 3]
