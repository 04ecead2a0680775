"""Cuts a graph into runs, which a static program does exactly, and the statements between them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

import paddle

from sot_core.backends.static import derivatives
from sot_core.backends.static.building import can_build
from sot_core.ops.dtypes import is_floating
from sot_core.sir import tapes
from sot_core.sir.aliases import Aliases
from sot_core.sir.custom import ATTACH
from sot_core.sir.graph import Graph, Statement, Value, leaves

_LARGEST_EXACT_INTEGER = 1 << 24


def partition(graph: Graph) -> list[Graph | Statement]:
    """A run has at most one output that needs a gradient.

    So no hook, unused output or separate backward pass can tell it from its statements.
    """
    written = {value.storage for each in graph.statements for value in each.mutates}
    aliases = Aliases(graph.statements)
    shared = _visibly_shared(graph, written, aliases)
    # Nothing that these have read is changed before their last backward pass, bar on their tape.
    freed = {
        statement
        for taker, tape in tapes.tapes_in(graph.statements, aliases).items()
        if tapes.frees_its_tape(taker) and not any(each.mutates for each in tape.statements)
        for statement in tape.statements
    }
    pieces: list[Graph | Statement] = []
    run: list[Statement] = []
    has_gradient = False
    needed = set(graph.outputs)
    """What the pieces after the open run read."""

    def results(statements: Iterable[Statement]) -> list[Value]:
        # An operator that may raise must not be pruned as unused.
        return [v for each in statements for v in each.outputs if v in needed or each.is_fallible]

    def close() -> None:
        nonlocal has_gradient
        if outputs := results(run):
            pieces.append(_subgraph(graph, run[::-1], outputs))
        needed.update(value for each in run for value in each.inputs)
        run.clear()
        has_gradient = False

    def count_gradients(statement: Statement) -> int:
        return sum(not value.meta.stop_gradient for value in results([statement]))

    for statement in reversed(graph.statements):
        # For the backward pass eager may keep a copy of an operand, which no later write reaches.
        may_save = statement not in freed and any(
            value.storage in written and not value.meta.stop_gradient for value in statement.inputs
        )
        is_static = shared.isdisjoint(statement.outputs) and not may_save and _is_exact(statement)
        if not is_static or has_gradient + count_gradients(statement) > 1:
            close()
        if is_static and count_gradients(statement) <= 1:
            run.append(statement)
            has_gradient |= count_gradients(statement) > 0
        else:
            pieces.append(statement)
            needed.update(statement.inputs)
    close()
    return pieces[::-1]


def _subgraph(whole: Graph, statements: list[Statement], outputs: list[Value]) -> Graph:
    defined = {value for each in statements for value in each.outputs}
    inputs = dict.fromkeys(v for each in statements for v in each.inputs if v not in defined)
    return dataclasses.replace(
        whole,
        inputs=tuple(inputs),
        statements=tuple(statements),
        outputs=tuple(outputs),
        grad_enabled=not all(value.meta.stop_gradient for value in outputs),
    )


def _visibly_shared(graph: Graph, written: set[Value], aliases: Aliases) -> set[Value]:
    """The views for which a copy cannot stand in, as they escape or their storage is written."""
    # Distinct inputs may overlap.
    if not written.isdisjoint(graph.inputs):
        written = written | {value for value in graph.inputs if isinstance(value, Value)}
    has_opaque = any(each.is_opaque for each in graph.statements)
    escaping, shared, dense = set(graph.outputs), set(), aliases.made_dense
    for statement in reversed(graph.statements):
        views = [value for value in statement.outputs if value.base is not None]
        is_seen = any(
            value in graph.inputs or (value.base and value in escaping)
            for value in dense.get(statement, ())
        )
        if is_seen or any(has_opaque or v in escaping or v.storage in written for v in views):
            shared.update(views)
            escaping.update(statement.inputs)
    return shared


def _is_exact(statement: Statement) -> bool:
    if (
        statement.mutates
        or statement.is_random
        or statement.is_opaque
        or statement.facts.is_uninitialised
    ):
        return False
    if tapes.takes_gradients(statement) or statement.name == ATTACH:
        return False
    metas = [value.meta for value in (*statement.inputs, *statement.outputs)]
    places = {meta.place for meta in metas}
    if not statement.outputs or places != {paddle.get_device()} or any(0 in m.shape for m in metas):
        return False
    if _promotes(statement) or _may_round_otherwise(statement, {meta.dtype for meta in metas}):
        return False
    needs_gradient = not all(value.meta.stop_gradient for value in statement.outputs)
    return (not needs_gradient or derivatives.can_join(statement)) and can_build(statement)


def _promotes(statement: Statement) -> bool:
    """Static mode has rules of its own for mixed dtypes, and legacy mode misreports them."""
    dtypes = {value.meta.dtype for value in statement.inputs}
    is_arithmetic = statement.facts.is_python_operator
    return len(dtypes if is_arithmetic else {*filter(is_floating, dtypes)}) > 1


def _may_round_otherwise(statement: Statement, dtypes: set[str]) -> bool:
    """Eager and static operators do not keep the same Python numbers as float32."""
    numbers = [x for x in leaves((statement.args, statement.kwargs)) if type(x) in (int, float)]
    if not dtypes.isdisjoint(("float64", "complex128")):
        return any(type(number) is float or statement.facts.divides for number in numbers)
    has_integers = any("int" in dtype for dtype in dtypes)
    return has_integers and any(abs(number) > _LARGEST_EXACT_INTEGER for number in numbers)
