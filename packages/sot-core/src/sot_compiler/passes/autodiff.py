"""Reverse-mode differentiation, from IR to IR. It can differentiate what it has made."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sot_compiler import ir
from sot_compiler.ir import Function, Kind, Node, topological, where
from sot_compiler.ir.nodes import Rule
from sot_compiler.passes.attention import fuse_attention


class Conventions(NamedTuple):
    """What a gradient is where calculus gives none. Paddle's releases differ in this."""

    splits_ties: bool = True
    """Otherwise the second operand of ``maximum`` or ``minimum`` gets the whole gradient."""
    pow_has_slope_at_zero: bool = True
    """Whether ``0 ** y`` has a gradient of 0 for ``y``, and ``x ** 0`` for ``x``, and not NaN."""


class MissingGradient(Exception):
    """A gradient has reached a primitive that has no rule for it."""


def gradients(
    outputs: Sequence[Node], seeds: Sequence[Node], inputs: Sequence[Node], conventions: Conventions
) -> list[Node | None]:
    """For each input, its gradient given the outputs' ``seeds``, or ``None`` without a path.

    The inputs may be any nodes, also ones that depend on each other.
    """
    # Attention has a kernel for its gradient too, but has none for the scores inside it.
    if all(node.kind is Kind.SOURCE for node in inputs):
        outputs = fuse_attention(outputs, dependents(outputs, inputs))
    return _backwards(outputs, seeds, inputs, conventions)


def dependents(roots: Sequence[Node], sources: Iterable[Node]) -> set[Node]:
    """The nodes through which a gradient can flow to the sources."""
    found = set(sources)
    for node in topological(roots):
        if not found.isdisjoint(ir.gradient_sources(node)):
            found.add(node)
    return found


def sources_of(roots: Sequence[Node]) -> set[Node]:
    """The nodes to which a gradient can flow from the roots."""
    found = set(roots)
    for node in reversed(topological(roots)):
        if node in found:
            found.update(ir.gradient_sources(node))
    return found


def derivative(
    function: Function, outputs: Sequence[int], inputs: Sequence[int], conventions: Conventions
) -> tuple[Function, list[int]]:
    """A function from the inputs and those outputs' seeds to gradients, and whose they are."""
    roots = [function.outputs[place] for place in outputs]
    seeds = [ir.placeholder(root.shape, root.dtype) for root in roots]
    found = gradients(roots, seeds, [function.inputs[place] for place in inputs], conventions)
    reached = {place: node for place, node in zip(inputs, found) if node is not None}
    return Function((*function.inputs, *seeds), tuple(reached.values())), list(reached)


def _backwards(
    outputs: Sequence[Node], seeds: Sequence[Node], inputs: Sequence[Node], conventions: Conventions
) -> list[Node | None]:
    live, rules = dependents(outputs, inputs), _overrides(conventions)
    totals: dict[Node, Node] = {}

    def accumulate(targets: Sequence[Node], terms: Sequence[Node | None]) -> None:
        for target, term in zip(targets, terms):
            if term is not None and target in live:
                term = ir.reshape(term, target.shape)
                totals[target] = totals[target] + term if target in totals else term

    accumulate(outputs, seeds)
    for node in reversed(topological(outputs)):
        if node not in totals or live.isdisjoint(ir.gradient_sources(node)):
            continue
        call, index = (node.inputs[0], node.attrs["index"]) if node.op == "result" else (node, 0)
        # A rule is for the first result.
        if index == 0 and (rule := rules.get(call.op, call.primitive.gradient)):
            accumulate(call.inputs, rule(totals[node], call, *call.inputs))
        else:
            accumulate(call.inputs, _through_expansion(totals[node], call, index, conventions))
    return [totals.get(node) for node in inputs]


def _through_expansion(
    g: Node, call: Node, index: int, conventions: Conventions
) -> list[Node | None]:
    if call.primitive.expand is None:
        raise MissingGradient(f"{call.op} has no gradient")
    # Placeholders, since two inputs may be one node.
    seed, *inputs = (ir.placeholder(each.shape, each.dtype) for each in (g, *call.inputs))
    result = call.primitive.expand(call, *inputs)[index]
    given = dict(zip((seed, *inputs), (g, *call.inputs)))
    return [
        None if found is None else ir.substitute([found], given)[0]
        for found in _backwards([result], [seed], inputs, conventions)
    ]


def _overrides(conventions: Conventions) -> dict[str, Rule]:
    rules: dict[str, Rule] = {}
    if not conventions.splits_ties:
        rules["maximum"] = lambda g, y, a, b: [where(a > b, g, 0), where(a <= b, g, 0)]
        rules["minimum"] = lambda g, y, a, b: [where(a < b, g, 0), where(a >= b, g, 0)]
    if not conventions.pow_has_slope_at_zero:
        rules["pow"] = ir.power_slopes
    return rules
