"""Lowers a branch or a loop, with the graphs in it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from sot_compiler import ir
from sot_compiler.ir import Function, Node, require
from sot_compiler.ir.symbols import assume, recording
from sot_core.sir.aliases import Aliases
from sot_core.sir.control import COND, bodies_of
from sot_core.sir.graph import Graph, Statement, Value
from sot_core.sir.selections import ASSURE, EXPECT

_Lower = Callable[[Statement, Mapping[Value, Node]], Any]


def lower_control(
    statement: Statement, nodes: Mapping[Value, Node], lower: _Lower
) -> dict[Value, Node]:
    """A node for each result. ``lower`` does the statements of its bodies."""
    is_recorded = not all(value.meta.stop_gradient for value in statement.outputs)
    require(not is_recorded, "it has a gradient, so its bodies are compiled apart")
    functions = [_as_function(body.graph, lower) for body in bodies_of(statement)]
    condition, _, *operands = statement.args

    def tensors(given: Any) -> list[Node]:
        return [nodes[each] for each in given if isinstance(each, Value)]

    if statement.name == COND:
        given = [*map(tensors, operands[0])]
        results = ir.cond(nodes[condition], functions, given, statement.shapes, statement.measures)
    else:
        inputs = tensors([*operands[0], *operands[1]])
        results = ir.while_loop(nodes[condition], functions[0], inputs, statement.measures)
    return dict(zip(statement.outputs, results))


def lower_helper(statement: Statement, nodes: Mapping[Value, Node]) -> Node:
    """For ``sized`` and ``assure``."""
    given = statement.args[0]
    if statement.name == ASSURE:
        truth = ir.cast(ir.reshape(nodes[given], ()), "bool")
        return ir.checked(truth, truth if statement.args[1] else ~truth)
    empty = ir.constant(0, "bool", statement.result.meta.shape)
    if isinstance(given, Value):
        return ir.after(empty, ir.measure(nodes[given], *statement.measures))
    require(given >= 0, "a counter is negative")
    return empty


def _as_function(graph: Graph, lower: _Lower) -> Function:
    """What its rules assume is checked only when the body runs."""
    tensors = [value for value in graph.inputs if isinstance(value, Value)]
    inputs = [ir.placeholder(value.meta.shape, value.meta.dtype) for value in tensors]
    contents, checks = dict(zip(tensors, inputs)), list[Node]()
    tensor = Aliases(graph.statements).tensor
    last_use = {tensor(v): n for n, each in enumerate(graph.statements) for v in each.inputs}
    last_use |= dict.fromkeys(map(tensor, graph.outputs), len(graph.statements))
    with recording() as assumed:
        for place, statement in enumerate(graph.statements):
            if statement.name == EXPECT:
                assume(statement.args[0])
                continue
            require(not statement.is_opaque, f"{statement.name} has effects beyond its tensors")
            lowered = lower(
                statement, {value: contents[tensor(value)] for value in statement.inputs}
            )
            require(not lowered.draws, f"{statement.name} has Paddle make a tensor, inside a body")
            for target in lowered.writes:
                require(target.storage not in tensors, "a body changes a tensor from outside")
                sharers = (
                    v for v in contents if v.storage is target.storage and v is not tensor(target)
                )
                is_seen = any(last_use.get(value, -1) > place for value in sharers)
                require(not is_seen, "it changes a tensor that shares its storage with another")
            changed = {**lowered.writes, **lowered.results}
            contents.update((tensor(value), node) for value, node in changed.items())
            if statement.is_fallible:
                checks += changed.values()
    expected = [condition for each in graph.statements for condition in each.expects]
    outputs = tuple(contents[tensor(value)] for value in graph.outputs)
    assumptions = *graph.assumptions, *expected, *assumed.values()
    return Function(tuple(inputs), outputs, checks=tuple(checks), assumptions=assumptions)
