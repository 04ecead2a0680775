"""When the backward pass of a ``PyLayer`` may be compiled along with its forward pass."""

from __future__ import annotations

from sot_compiler.ir import require
from sot_core.backends.native.uses import Uses
from sot_core.sir.graph import Statement, Value

_MOST_ORDERS = 4
"""How many derivatives ``lower_attachment`` provides if the backward pass reads the results."""


def require_settled_backward(attachment: Statement, uses: Uses) -> None:
    """Raises ``Unlowerable`` if the program could tell that it was worked out in advance."""
    results, sources, saved, rule = attachment.args
    graph, is_left_to_caller = rule.graph, uses.sinks[attachment]
    read = {*graph.outputs, *(value for each in graph.statements for value in each.inputs)}
    if not read.isdisjoint(graph.inputs[len(results) : 2 * len(results)]):
        is_bounded = not is_left_to_caller and len(uses.tapes) <= _MOST_ORDERS
        require(is_bounded, "its backward pass reads its results, to an unknown order")
    if not is_left_to_caller:
        return
    # A context holds tensors as they are when the backward pass runs, and checks no version.
    for storage in (value.storage for value in saved if isinstance(value, Value)):
        is_private = storage not in uses.inputs and storage not in uses.exposed
        require(is_private, "its backward pass reads a tensor that may change meanwhile")
    # Paddle walks on with zeros from there, which gives the layers behind a gradient.
    for source, is_reached in zip(sources, rule.reached):
        require(is_reached or source.meta.stop_gradient, "its backward pass withholds a gradient")
