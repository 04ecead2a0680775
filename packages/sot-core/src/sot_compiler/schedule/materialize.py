"""Chooses the nodes that are put in memory. Each loop that needs any other one computes it."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import NamedTuple

from sot_compiler.ir import Kind, Node, beneath_views
from sot_compiler.ir.symbols import estimate, same
from sot_compiler.views import may_be_large

_CHEAP_TO_REPEAT, _LONGEST_EXPRESSION = 5, 40
_MOST_INLINED_PARTS = 4
_MANY_TIMES = 8
_MOST_TEMPORARIES = 3


def merges_axes(node: Node) -> bool:
    """Such a view needs a layout that its input might not choose by itself."""

    def rank(each: Node) -> int:
        return sum(not same(size, 1) for size in each.shape)

    return node.op == "reshape" and rank(node) < rank(node.inputs[0])


def materialized(nodes: Sequence[Node], required: set[Node]) -> set[Node]:
    """The nodes that cannot be inlined, and those that would be computed too often if they were."""
    stored = {node for node in nodes if node in required or node.is_always_stored}
    operands, repeats = _demand(nodes, stored)
    inlined: dict[Node, _Expression] = {}
    for node in nodes:
        cycles, length, loads = expression = _expression(node, inlined)
        is_cheap = cycles <= _CHEAP_TO_REPEAT and len(loads) <= 1 and node not in operands
        is_cheap &= not node.primitive.is_piecewise
        is_cheap &= repeats.get(node, 0) < _MANY_TIMES or not cycles
        if (node in repeats and not is_cheap and node.inputs) or length > _LONGEST_EXPRESSION:
            stored.add(beneath_views(node))
        # A long sum of products would otherwise have all its terms in memory at once.
        if (
            sum(load.kind is Kind.KERNEL and may_be_large(load.size) for load in loads)
            >= _MOST_TEMPORARIES
        ):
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
        if node in operands and node.kind is Kind.VIEW and not merges_axes(node):
            operands.add(node.inputs[0])
            elements = demand[node]
        elif node in operands or node in stored:
            elements = demand[node] + size
        else:
            elements = demand[node]
        if node.op == "concat" and len(node.inputs) > _MOST_INLINED_PARTS:
            stored.add(node)
        if merges_axes(node) and elements >= _MANY_TIMES * size:
            stored.add(node)
            elements = size
        if node.kind is not Kind.VIEW and elements > size:
            repeats[node], elements = elements / size, size
        for place, each in enumerate(node.inputs):
            if node.kind is Kind.KERNEL or (node.primitive.indexes_first and place == 0):
                operands.add(each)
            elif node.kind in (Kind.REDUCTION, Kind.SCATTER):
                demand[each] += estimate(each.shape)
            elif node.primitive.is_piecewise:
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
    if node.op in ("broadcast", "constant"):  # Their work is done outside the loop.
        return _Expression(0, 0, frozenset())
    parts = [inlined.get(each) or _Expression(0, 0, frozenset([each])) for each in node.inputs]
    return _Expression(
        sum(part.cycles for part in parts) + node.primitive.cost,
        sum(part.length for part in parts) + 1,
        frozenset[Node]().union(*(part.large_loads for part in parts)),
    )
