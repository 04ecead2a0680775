"""Chooses the nodes that are put in memory. Each loop that needs any other one computes it."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import NamedTuple

from sot_compiler.ir import ELEMENTWISE, VIEWS, Node
from sot_compiler.ir.symbols import same
from sot_compiler.kernels.choice import KERNEL_OPS
from sot_compiler.schedule.indexing import estimate
from sot_compiler.schedule.loops import REDUCERS, cost

ALWAYS_IN_MEMORY = frozenset({*KERNEL_OPS, *REDUCERS, "result", "cumsum", "scatter", "checked"})
_CHEAP_TO_REPEAT, _LONGEST_EXPRESSION = 5, 40
_MOST_INLINED_PARTS = 4
_MANY_TIMES = 8


def beneath_views(node: Node) -> Node:
    while node.op in VIEWS:
        node = node.inputs[0]
    return node


def same_elements(node: Node) -> Node:
    """Beneath views, and beneath what only steers gradients."""
    while node.op in (*VIEWS, "detach", "with_gradient"):
        node = node.inputs[0]
    return node


def merges_axes(node: Node) -> bool:
    """Such a view needs a layout that its input might not choose by itself."""

    def rank(each: Node) -> int:
        return sum(not same(size, 1) for size in each.shape)

    return node.op == "reshape" and rank(node) < rank(node.inputs[0])


def worth_storing(nodes: Sequence[Node], required: set[Node]) -> set[Node]:
    """The nodes that cannot be inlined, and those that would be computed too often if they were."""
    stored = {node for node in nodes if node in required or node.op in ALWAYS_IN_MEMORY}
    operands, repeats = _demand(nodes, stored)
    inlined: dict[Node, _Expression] = {}
    for node in nodes:
        cycles, length, loads = expression = _expression(node, inlined)
        is_cheap = cycles <= _CHEAP_TO_REPEAT and len(loads) <= 1 and node not in operands
        is_cheap &= node.op not in ("concat", "pad")
        is_cheap &= repeats.get(node, 0) < _MANY_TIMES or not cycles
        if (node in repeats and not is_cheap and node.inputs) or length > _LONGEST_EXPRESSION:
            stored.add(beneath_views(node))
        if node not in stored:
            inlined[node] = expression
    return stored


def _demand(nodes: Sequence[Node], stored: set[Node]) -> tuple[set[Node], dict[Node, float]]:
    """What is read from memory as a whole, and how often each element of a shared node is needed.

    It adds to ``stored`` the nodes that would cut their readers' loops into too many pieces.
    """
    demand: dict[Node, float] = collections.defaultdict(float)
    operands: set[Node] = set()
    repeats: dict[Node, float] = {}
    for node in reversed(nodes):
        size = max(1, estimate(node.shape))
        if node in operands and node.op in VIEWS and not merges_axes(node):
            operands.add(node.inputs[0])
            elements = demand[node]
        else:
            elements = demand[node] + size * (node in operands or node in stored)
        if node.op == "concat" and len(node.inputs) > _MOST_INLINED_PARTS:
            stored.add(node)
        if merges_axes(node) and elements >= _MANY_TIMES * size:
            stored.add(node)
            elements = size
        if node.op not in VIEWS and elements > size:
            repeats[node], elements = elements / size, size
        for place, each in enumerate(node.inputs):
            if node.op in KERNEL_OPS or (node.op == "gather" and place == 0):
                operands.add(each)
            elif node.op in REDUCERS or node.op == "scatter":
                demand[each] += estimate(each.shape)
            elif node.op in ("concat", "pad"):
                demand[each] += elements * estimate(each.shape) / size
            else:
                demand[each] += elements
    return operands, repeats


class _Expression(NamedTuple):
    """What it takes to compute one element of a node from stored ones."""

    cycles: int
    length: int
    large_loads: frozenset[Node]


def _expression(node: Node, inlined: dict[Node, _Expression]) -> _Expression:
    if node.op == "broadcast":  # Its work is done outside the loop.
        return _Expression(0, 0, frozenset())
    parts = [inlined.get(each) or _Expression(0, 0, frozenset([each])) for each in node.inputs]
    is_work = node.op in ELEMENTWISE or node.op == "gather"
    return _Expression(
        sum(part.cycles for part in parts) + (cost(node.op) if is_work else 0),
        sum(part.length for part in parts) + (node.op != "constant"),
        frozenset[Node]().union(*(part.large_loads for part in parts)),
    )
