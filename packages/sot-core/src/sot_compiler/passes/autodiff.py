"""Reverse-mode differentiation, from IR to IR. It can differentiate what it has made."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from sot_compiler import ir
from sot_compiler.ir import Function, Kind, Node, topological, where
from sot_compiler.ir.nodes import Rule
from sot_compiler.options import Conventions
from sot_compiler.passes.attention import fuse_attention


class Gradient(NamedTuple):
    """What a backward pass takes and gives, as places among the function's inputs and outputs."""

    seeded: Sequence[int]
    """The outputs whose gradients it takes."""
    read: Sequence[int]
    """The inputs that it reads where they are."""
    reached: Sequence[int]
    """The inputs whose gradients it gives."""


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
    of_results: dict[Node, dict[int, Node]] = {}
    for node in reversed(topological(outputs)):
        found = {0: totals[node]} if node in totals else of_results.get(node)
        if not found or live.isdisjoint(ir.gradient_sources(node)):
            continue
        if node.kind is Kind.RESULT:
            known, index = of_results.setdefault(node.inputs[0], {}), node.attrs["index"]
            known[index] = known[index] + found[0] if index in known else found[0]
            continue
        with ir.attributed_to(node.origin):
            if node.op == "scan":
                terms = _through_scan(found, node, live, conventions)
            elif [*found] == [0] and (rule := rules.get(node.op, node.primitive.gradient)):
                terms = list(rule(found[0], node, *node.inputs))
            else:
                terms = _through_expansion(found, node, conventions)
            accumulate(node.inputs, terms)
    return [totals.get(node) for node in inputs]


def _through_expansion(
    seeds: Mapping[int, Node], call: Node, conventions: Conventions
) -> list[Node | None]:
    if call.primitive.expand is None:
        raise MissingGradient(f"{call.op} has no gradient")
    # Placeholders, since two inputs may be one node.
    inputs = [ir.placeholder(each.shape, each.dtype) for each in call.inputs]
    starts = [ir.placeholder(each.shape, each.dtype) for each in seeds.values()]
    results = call.primitive.expand(call, *inputs)
    given = dict(zip((*starts, *inputs), (*seeds.values(), *call.inputs)))
    return [
        None if found is None else ir.substitute([found], given)[0]
        for found in _backwards([results[index] for index in seeds], starts, inputs, conventions)
    ]


def _through_scan(
    seeds: Mapping[int, Node], call: Node, live: Container[Node], conventions: Conventions
) -> list[Node | None]:
    """A scan the other way, over the states' gradients, which computes each round again."""
    body, count = call.attrs["body"], call.attrs["states"]
    end = count + call.attrs["sequences"]
    wanted = [p for p, node in enumerate(call.inputs) if p < count or node in live]
    seeded = [p for p in range(len(body.outputs)) if p < count or count + p in seeds]
    starts = [ir.placeholder(body.outputs[p].shape, body.outputs[p].dtype) for p in seeded]
    roots, sources = [body.outputs[p] for p in seeded], [body.inputs[p] for p in wanted]
    slopes = dict(zip(wanted, _backwards(roots, starts, sources, conventions)))
    carried = [
        ir.zeros_like(body.inputs[p]) if (s := slopes[p]) is None else s for p in range(count)
    ]
    # A sum of products over the rounds is one long product of the stacked factors.
    stacked: dict[int, Sequence[Node]] = {}
    for place, slope in slopes.items():
        if place >= count and slope is not None:
            is_product = place >= end and slope.op == "matmul" and slope.ndim == 2
            stacked[place] = slope.inputs if is_product else [slope]
    outputs = *carried, *(part for parts in stacked.values() for part in parts)
    backward = Function((*body.inputs, *starts), outputs)
    remembered = [place for place in range(count) if count + place in seeds]

    def step(states: list[Node], elements: list[Node]) -> tuple[list[Node], list[Node]]:
        given, extra = elements[:end], elements[end:]
        results = backward(*given, *call.inputs[end:], *states, *extra[len(remembered) :])
        for place, seed in zip(remembered, extra):
            results[place] += seed
        return results[:count], results[count:]

    forward = ir.results_of(call)
    last = [seeds[p] if p in seeds else ir.zeros_like(forward.states[p]) for p in range(count)]
    sequences = [*forward.histories, *call.inputs[count:end]]
    sequences += [seeds[count + place] for place in (*remembered, *seeded[count:])]
    scanned = ir.scan(step, last, sequences, reverse=not call.attrs["reverse"])
    found, stacks = dict(enumerate(scanned.states)), iter(scanned.outputs)
    for place, parts in stacked.items():
        terms = [next(stacks) for _ in parts]
        found[place] = terms[0] if place < end else _summed_over_rounds(*terms)
    return [found.get(place) for place in range(len(call.inputs))]


def _summed_over_rounds(left: Node, right: Node | None = None) -> Node:
    if right is None:
        return ir.reduce("sum", left, [0], keepdim=False)
    depth = right.shape[0] * right.shape[1]
    rows = ir.reshape(ir.swap_last(left), [depth, left.shape[1]])
    return ir.swap_last(rows) @ ir.reshape(right, [depth, right.shape[2]])


def _overrides(conventions: Conventions) -> dict[str, Rule]:
    rules: dict[str, Rule] = {}
    if not conventions.splits_ties:
        rules["maximum"] = lambda g, y, a, b: [where(a > b, g, 0), where(a <= b, g, 0)]
        rules["minimum"] = lambda g, y, a, b: [where(a < b, g, 0), where(a >= b, g, 0)]
    if not conventions.pow_has_slope_at_zero:
        rules["pow"] = ir.power_slopes
    return rules
