"""The statements that run graphs: one of two as a tensor decides, or one for as long as it does."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from sot_compiler.ir.symbols import Symbol
from sot_core.sir.graph import Graph, Statement, Value

COND, WHILE = f"{__name__}.cond", f"{__name__}.while_loop"


@dataclasses.dataclass(eq=False, repr=False)
class Body:
    """A branch, or a loop's round. It writes only to tensors that it has made."""

    graph: Graph

    # No field, since it is not kept: a backend's, if the statement around it is replayed.
    compiled = None  # type: Any

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        compiled = self.compiled
        outputs: Sequence[Any] = (compiled.run if compiled else self.graph.replay)(*inputs)
        return outputs

    def __repr__(self) -> str:
        return f"<{self.graph.name}: {', '.join(each.name for each in self.graph.statements)}>"


def cond(condition: Any, bodies: Sequence[Body], operands: Sequence[Sequence[Any]]) -> Any:
    """The first body is for a true condition. Each has operands of its own."""
    taken = 0 if condition else 1
    return tuple(bodies[taken](*operands[taken]))


def while_loop(
    condition: Any, bodies: Sequence[Body], states: Sequence[Any], operands: Sequence[Any]
) -> Any:
    """The one body takes the states and the operands, and gives the next condition and states."""
    (body,) = bodies
    while condition:
        condition, *states = body(*states, *operands)
    return tuple(states)


def cond_statement(
    condition: Value,
    graphs: Sequence[Graph],
    operands: Sequence[Sequence[Value | Symbol]],
    results: Sequence[Value],
    measures: Sequence[Symbol] = (),
) -> Statement:
    """Where the graphs' outputs differ in a size, the result has one of the ``measures``."""
    args = condition, tuple(map(Body, graphs)), tuple(map(tuple, operands))
    return _statement(COND, cond, args, results, measures)


def while_statement(
    condition: Value,
    graph: Graph,
    states: Sequence[Value],
    operands: Sequence[Value | Symbol],
    results: Sequence[Value],
    measures: Sequence[Symbol] = (),
) -> Statement:
    """A state's size that changes is one of the ``measures``, in the graph and in the result."""
    args = condition, (Body(graph),), tuple(states), tuple(operands)
    return _statement(WHILE, while_loop, args, results, measures)


def _statement(
    name: str, function: Any, args: Any, results: Sequence[Value], measures: Sequence[Symbol]
) -> Statement:
    inner = [each for body in args[1] for each in body.graph.statements]
    return Statement(
        name,
        function,
        args,
        {},
        tuple(results),
        args[1][0].graph.grad_enabled,
        is_random=any(each.is_random for each in inner),
        is_fallible=True,
        is_opaque=any(each.is_opaque for each in inner),
        measures=tuple(measures),
    )


def bodies_of(statement: Statement) -> Sequence[Body]:
    return statement.args[1] if statement.name in (COND, WHILE) else ()


def inner_statements(statement: Statement) -> Iterator[Statement]:
    """Those in its bodies, at any depth."""
    for body in bodies_of(statement):
        for each in body.graph.statements:
            yield each
            yield from inner_statements(each)
