"""Optimises the bodies of loops and branches, and moves their work on frozen inputs out of them.

while ...:                             packed = pack(w)
    x = x @ w frozen        ->         while ...:
                                           x = x @ packed
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from sot_compiler.ir import Function, Node, placeholder, rewrite, substitute, topological
from sot_compiler.passes.freeze import freeze
from sot_compiler.passes.packing import frozen_nodes

Optimizer = Callable[[Function], Function]


def optimize_bodies(roots: Sequence[Node], optimize: Optimizer, *, packs: bool) -> list[Node]:
    nodes = topological(roots)
    is_frozen = packs and any(node.attrs.get("frozen") for node in nodes)
    frozen = frozen_nodes(roots) if is_frozen else set()
    return rewrite(roots, {n: _optimized(n, frozen, optimize) for n in nodes if n.bodies})


def _optimized(node: Node, frozen: set[Node], optimize: Optimizer) -> Node:
    """The node's inputs end with those of each body in turn."""
    start = len(node.inputs) - sum(len(body.inputs) for body in node.bodies.values())
    inputs, bodies = list(node.inputs[:start]), {}
    for name, body in node.bodies.items():
        operands = node.inputs[start : start + len(body.inputs)]
        start += len(operands)
        unchanging = list(enumerate(operands))[_changing_inputs(node) :]
        fixed = {place: operand for place, operand in unchanging if operand in frozen}
        hoisted = _with_work_hoisted(body, operands, fixed, optimize) if fixed else None
        bodies[name], operands = hoisted or (optimize(body), operands)
        inputs += operands
    return node.with_inputs(inputs, **bodies)


def _changing_inputs(node: Node) -> int:
    """How many of a body's first inputs differ from round to round."""
    if node.op == "scan":
        return int(node.attrs["states"] + node.attrs["sequences"])
    return len(node.attrs["body"].outputs) - 1 if node.op == "while" else 0


def _with_work_hoisted(
    body: Function, operands: Sequence[Node], fixed: Mapping[int, Node], optimize: Optimizer
) -> tuple[Function, tuple[Node, ...]] | None:
    """The optimised body and its new operands, unless work that may fail would have to move."""
    inputs = tuple(
        placeholder(each.shape, each.dtype, frozen=True) if place in fixed else each
        for place, each in enumerate(body.inputs)
    )
    body = body.with_roots(substitute(body.roots, dict(zip(body.inputs, inputs))))
    body, constants = freeze(optimize(dataclasses.replace(body, inputs=inputs)))
    if any(function.checks for function, _ in constants):
        return None
    given = list(operands)
    for function, sources in constants:
        given += function(*(operands[place] for place in sources))
    used = set(topological(body.roots))
    kept = [place for place, each in enumerate(body.inputs) if place not in fixed or each in used]
    body = dataclasses.replace(body, inputs=tuple(body.inputs[place] for place in kept))
    return body, tuple(given[place] for place in kept)
