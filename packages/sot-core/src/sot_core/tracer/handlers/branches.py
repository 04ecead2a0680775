"""A branch on a tensor, in a function under ``paddle.jit.marker.capture_control_flow``.

The rest of the function is traced twice, and becomes one statement with two graphs. If either side
does more than compute its result, the branch breaks the graph as any other does.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Container
from typing import TYPE_CHECKING

import paddle

from sot_compiler.ir.symbols import Size, Symbol, same
from sot_core.bytecode.instructions import Op
from sot_core.sir.control import cond_statement
from sot_core.sir.graph import Statement, Value
from sot_core.tracer import budgets, joins, rounds
from sot_core.tracer.containers import items_of
from sot_core.tracer.frames import Frame, captures_branches
from sot_core.tracer.handlers import loops
from sot_core.tracer.joins import Scope, refusal
from sot_core.tracer.polyfills import branches as polyfills
from sot_core.tracer.registry import Outcome, handles
from sot_core.tracer.subgraphs import reachable
from sot_core.tracer.values import Constant, Object, Symbolic, Tensor, Variable, number

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

_TESTS = (bool, operator.truth, polyfills.decide)


class _Fork(Scope):
    def __init__(self, t: Tracer, frame: Frame, condition: Value) -> None:
        super().__init__(t, frame)
        self.condition = condition
        self.sides: list[list[Statement]] = []
        self.results: dict[tuple[Value, Value], Tensor] = {}
        self.measures: dict[str, Symbol] = {}
        """By the two sizes that each stands for."""


def fork_at(t: Tracer, condition: Tensor) -> Outcome:
    """What traces both sides or the whole loop; ``None`` if the function is not marked for that."""
    frame = t.frames[-1]
    op, argument = frame.instructions[frame.index - 1][:2]
    is_branch = op is Op.APPLY and argument[0] in _TESTS
    if not (is_branch and t.context and t.context.has_own_backend and captures_branches(frame)):
        return None
    if not all(same(size, 1) for size in condition.node.meta.shape):
        return None
    if frame.place.is_guarded or any(each.frames for each in t.generators):
        raise refusal("it is inside a try, a with or a generator")
    if t.recorder.known.open_branches >= budgets.NESTED_BRANCHES:
        raise refusal("too many follow one another")
    loop = rounds.loop_at(frame.program, frame.index)
    outcome = loop and loops.enter(t, loop, condition)
    if outcome is None:
        outcome = t.inline(polyfills.both_sides, Constant(_Fork(t, frame, condition.node)))
    if isinstance(outcome, Frame):
        outcome.is_indivisible = True
    return outcome


@handles(polyfills.decide)
def _decide(t: Tracer, value: Variable, /) -> Outcome:
    value = t.look(value)
    if isinstance(value, Symbolic) and t.recorder.selections.birth_in([value.expr]) is not None:
        test = value.expr if type(value.expr.hint) is bool else value.expr != 0
        if test.op in ("eq", "ne", "lt", "le", "gt", "ge"):
            sides = [
                loops.record(t, paddle.full, (), number(side), _dtype_of(test.args))
                for side in test.args
            ]
            if both := fork_at(
                t, loops.record(t, getattr(paddle.Tensor, f"__{test.op}__"), *sides)
            ):
                return both
    return t.call(Constant(operator.truth), value)


def _dtype_of(numbers: tuple[Size, ...]) -> str:
    return "int64" if all(type(getattr(n, "hint", n)) is int for n in numbers) else "float64"


@handles(polyfills.follow)
def _follow(t: Tracer, fork: Variable, answer: Variable, /) -> Outcome:
    twin: Frame = copy.copy(t.real_of(fork).frame)
    twin.slots, twin.stack = [*twin.slots], [*twin.stack, answer]
    twin.program = rounds.with_decisions(twin.program)
    twin.instructions = twin.program.instructions
    return twin


@handles(polyfills.refuse_error)
def _refuse_error(t: Tracer, /) -> Outcome:
    raise refusal("its code may raise")


@handles(polyfills.end_side)
def _end_side(t: Tracer, token: Variable, result: Variable, /) -> Outcome:
    fork: _Fork = t.real_of(token)
    fork.sides.append(fork.end_body(t))
    return result


@handles(polyfills.join)
def _join(t: Tracer, token: Variable, first: Variable, second: Variable, /) -> Outcome:
    fork: _Fork = t.real_of(token)
    result = _merge(t, fork, first, second)
    graphs, operands, is_shared = [], [], False
    for side, statements in enumerate(fork.sides):
        outputs = [pair[side] for pair in fork.results]
        graph, given = fork.graph_of(t, ("then", "else")[side], [], statements, outputs)
        graphs.append(graph)
        operands.append(given)
        origins = [joins.origins_of(t, [value]) for value in outputs]
        is_shared |= len(set().union(*origins)) < sum(map(len, origins))
    made = {value for statements in fork.sides for each in statements for value in each.outputs}
    older = {x.node: joins.origins_of(t, pair) - made for pair, x in fork.results.items()}
    results, measures = [*older], [*fork.measures.values()]
    statement = cond_statement(fork.condition, graphs, operands, results, measures)
    t.recorder.selections.may_be.update(older)
    t.leave_through(fork.frame)
    # A result that is an older tensor on one side only: the next segment sees which it was.
    others = joins.storage_seen_from(t, joins.roots_of(t, t.frames)) | _kept_as_they_are(
        t, result, older
    )
    is_visible = is_shared or any(not others.isdisjoint(each) for each in older.values())
    if is_visible and not joins.makes_bundle(t):
        if t.recorder.known.open_branches == 1:
            statement.is_opaque = t.must_end = True
        elif is_shared:
            raise refusal("it gives one tensor twice")
    fork.record(t, statement)
    return result


def _kept_as_they_are(t: Tracer, result: Variable, merged: Container[Value]) -> set[Value]:
    tensors = (each for each in reachable(result) if isinstance(each, Tensor))
    return joins.origins_of(t, (each.node for each in tensors if each.node not in merged))


def _merge(t: Tracer, fork: _Fork, first: Variable, second: Variable) -> Variable:
    first, second = t.look(first), t.look(second)
    if joins.is_same_constant(first, second):
        return first
    counts = [joins.count_in(each) for each in (first, second)]
    if counts[0] is not None and counts[1] is not None:
        holders = [joins.holding(counts[0]), joins.holding(counts[1])]
        for statements, holder in zip(fork.sides, holders):
            statements.append(holder)
        both = _merge(t, fork, *(Tensor(holder.result) for holder in holders))
        return number(both.node.meta.shape[0])  # type: ignore[attr-defined]
    if isinstance(first, loops.NoItems) or isinstance(second, loops.NoItems):
        first, second = (
            loops.as_stack(t, each, other, statements)
            for each, other, statements in zip((first, second), (second, first), fork.sides)
        )
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        one, other = first.node.meta, second.node.meta
        if joins.are_alike(one, other) and first.cls is second.cls:
            shape = tuple(_common_size(t, fork, *sizes) for sizes in zip(one.shape, other.shape))
            merged = Tensor(Value(one._replace(shape=shape)), first.cls)
            return fork.results.setdefault((first.node, second.node), merged)
    elif isinstance(first, Object) and isinstance(second, Object):
        pair = [[*items_of(t, each)] for each in (first, second) if each.cls is tuple]
        if len(pair) == 2 and len(pair[0]) == len(pair[1]):
            return Object(tuple, [_merge(t, fork, a, b) for a, b in zip(*pair)])
    raise refusal("its sides give results of different kinds, ranks or dtypes")


def _common_size(t: Tracer, fork: _Fork, first: Size, second: Size) -> Size:
    if same(first, second):
        return first
    key = repr((first, second))
    if key not in fork.measures:
        fork.measures[key] = fork.new_symbol(t, first, second)
    return fork.measures[key]
