"""Lowers the statements of a training step that no rule covers alone: gradients and updates."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sot_compiler import ir
from sot_compiler.ir import Node, Unlowerable, require
from sot_compiler.passes.autodiff import MissingGradient, gradients
from sot_core.ops import quirks
from sot_core.ops.lowering import Lowered, lower
from sot_core.ops.rules.optimizers import UPDATES
from sot_core.sir.aliases import Aliases
from sot_core.sir.custom import ATTACH, Backward
from sot_core.sir.graph import Statement, Value, renamed
from sot_core.sir.tapes import GRAD

_UPDATED_DTYPES = ("float32", "float64", "int32", "int64")
_HIGHEST_ORDER = 4
"""Of the derivatives of a PyLayer whose backward pass reads its results. Higher ones are NaN."""


def is_update(statement: Statement) -> bool:
    return statement.name in UPDATES


def infer_update(name: str, function: Callable[..., Any], args: tuple[Any, ...]) -> Statement:
    """Raises ``Unlowerable`` for arguments that the rule does not cover, or Paddle may reject."""
    statement = Statement(name, function, args, {}, grad_enabled=False)
    inputs = statement.inputs
    require(len(set(inputs)) == len(inputs), "it is given one tensor twice")
    for value in inputs:
        meta = value.meta
        require(meta.place == "cpu", "a tensor is not on the CPU")
        require(meta.dtype in _UPDATED_DTYPES, f"a tensor is of {meta.dtype}")
    nodes = {value: ir.placeholder(value.meta.shape, value.meta.dtype) for value in inputs}
    statement.mutates = tuple(lower_update(statement, nodes).writes)
    return statement


def lower_update(statement: Statement, nodes: Mapping[Value, Node]) -> Lowered:
    # A node of its own for each argument, since two tensors may have the same contents.
    own = {value: ir.detach(nodes[value]) for value in statement.inputs}
    args = [own[arg] if isinstance(arg, Value) else arg for arg in statement.args]
    found = UPDATES[statement.name](*args)
    writes = {value: ir.detach(found[node]) for value, node in own.items() if node in found}
    for value, node in writes.items():
        require(ir.same_shape(node.shape, value.meta.shape), "the shapes differ")
    return Lowered({}, writes, ())


def lower_unrecorded(statement: Statement, nodes: Mapping[Value, Node]) -> Lowered:
    """For a write under ``no_grad`` to a tensor that needs a gradient, and has no history."""
    values = dict.fromkeys((*statement.inputs, *statement.outputs))
    plain = {value: Value(value.meta._replace(stop_gradient=True)) for value in values}
    real = {stand_in: value for value, stand_in in plain.items()}
    lowered = lower(renamed(statement, plain), {plain[v]: node for v, node in nodes.items()})
    return lowered._replace(
        results={real[value]: ir.detach(node) for value, node in lowered.results.items()},
        writes={real[value]: ir.detach(node) for value, node in lowered.writes.items()},
    )


def watched(node: Node) -> tuple[Node, Node]:
    """A tensor's contents, and a node that gets its gradient and not that of an equal tensor."""
    probe = ir.detach(node)
    return ir.with_gradient(node, [node, probe], lambda g: [g, g]), probe


def lower_gradients(
    statement: Statement, nodes: Mapping[Value, Node], probes: Mapping[Value, Node]
) -> Lowered:
    """The nodes must hold the whole tape. ``probes`` stand for the targets that are no leaves."""
    roots, targets, given = statement.args[:3]
    outputs = [nodes[root] for root in roots]
    seeds = [
        ir.constant(1, node.dtype, node.shape) if seed is None else nodes[seed]
        for node, seed in zip(outputs, given)
    ]
    inputs = [probes.get(target, nodes[target]) for target in targets]
    require(all(node.dtype in ir.FLOATS for node in (*outputs, *inputs)), "it is not of floats")
    try:
        found = gradients(outputs, seeds, inputs, quirks.conventions())
    except MissingGradient as error:
        raise Unlowerable(str(error)) from error
    results = {}
    for value, node in zip(statement.result, found):
        # Paddle's kernels give zeros where a rule gives nothing.
        node = ir.constant(0, value.meta.dtype, value.meta.shape) if node is None else node
        has_history = statement.name == GRAD and not value.meta.stop_gradient
        results[value] = node if has_history else ir.detach(node)
    return Lowered(results, {}, ())


def lower_attachment(statement: Statement, nodes: Mapping[Value, Node]) -> Lowered:
    """The results become one node, since the backward pass takes all of their seeds at once."""
    values, sources, saved, rule = statement.args
    require(all(value.meta.place == "cpu" for value in statement.inputs), "it is not on the CPU")
    plain = [ir.detach(nodes[value]) for value in values]
    live = [p for p, node in enumerate(plain) if node.dtype in ir.FLOATS and p not in rule.constant]
    require(len({plain[place].dtype for place in live}) == 1, "its results differ in dtype")
    flat = [ir.reshape(plain[place], [plain[place].size]) for place in live]
    joined = ir.concat(flat, 0) if len(live) > 1 else plain[live[0]]

    def split(whole: Node, others: Sequence[Node]) -> list[Node]:
        parts = list(others)
        start: Any = 0
        for place in live:
            shape, size = plain[place].shape, plain[place].size
            part = ir.narrow(whole, 0, start, size) if len(live) > 1 else whole
            parts[place], start = ir.reshape(part, shape), start + size
        return parts

    zeros = [ir.constant(0, node.dtype, node.shape) for node in plain]
    targets = [nodes[value] for value, is_reached in zip(sources, rule.reached) if is_reached]
    closure = [nodes[value] for value in saved if isinstance(value, Value)]

    def attached(results: Sequence[Node]) -> list[Node]:
        def backward(g: Node) -> list[Node]:
            return _lower_backward(rule, [*split(g, zeros), *results, *closure])

        return split(ir.with_gradient(joined, targets, backward), plain)

    # A node cannot refer to itself, so each order of derivative gets results of its own.
    read = {*rule.graph.outputs, *(v for each in rule.graph.statements for v in each.inputs)}
    results = plain
    if not read.isdisjoint(rule.graph.inputs[len(plain) : 2 * len(plain)]):
        unknown = [ir.constant(math.nan, node.dtype, node.shape) for node in targets]
        results = split(ir.with_gradient(joined, targets, lambda g: unknown), plain)
        for _ in range(_HIGHEST_ORDER - 1):
            results = attached(results)
    return Lowered(dict(zip(statement.result, attached(results))), {}, ())


def _lower_backward(rule: Backward, inputs: Sequence[Node]) -> list[Node]:
    graph = rule.graph
    tensor = Aliases(graph.statements).tensor
    nodes: dict[Any, Node] = dict(zip(graph.inputs, inputs))
    for statement in graph.statements:
        require(statement.name != ATTACH, "its backward pass has a PyLayer")
        lowered = lower(statement, {value: nodes[tensor(value)] for value in statement.inputs})
        for value in lowered.writes:
            sharers = [each for each in nodes if each.storage is value.storage]
            require(len(sharers) == 1, "its backward pass changes a tensor that has a view")
        found = {**lowered.writes, **lowered.results}
        nodes.update((tensor(value), node) for value, node in found.items())
    return [nodes[tensor(value)] for value in graph.outputs]
