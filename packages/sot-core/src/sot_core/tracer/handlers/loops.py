"""A loop that a tensor ends, in a function under ``paddle.jit.marker.capture_control_flow``.

The round in which the test is met is traced to its end. Then a round is traced on new values for
the locals that the loop changes, again with more sizes as symbols until what it gives is like what
it takes. A list that the loop appends to is one stacked tensor from then on.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import paddle
from paddle.tensor import manipulation

from sot_compiler.ir.symbols import Size, Symbol, same
from sot_core.bytecode.instructions import UNBOUND
from sot_core.ops.operators import operator_name
from sot_core.sir.control import inner_statements, while_statement
from sot_core.sir.graph import Statement, Value
from sot_core.sir.selections import ASSURE, assure
from sot_core.tracer import budgets, joins, rounds
from sot_core.tracer.containers import items_of, number_of
from sot_core.tracer.frames import Frame
from sot_core.tracer.joins import Scope, refusal
from sot_core.tracer.polyfills import branches as polyfills
from sot_core.tracer.recorder import Cut, Unfetched
from sot_core.tracer.registry import Outcome, handles
from sot_core.tracer.subgraphs import reachable
from sot_core.tracer.values import (
    NONE,
    Constant,
    Iterator,
    Object,
    Tensor,
    Variable,
    new_list,
    new_tuple,
    number,
)

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

_MOST_ASSURED = 4
_RANGE_ITERATOR = type(iter(range(0)))


class NoItems(Variable):
    """Inside a loop, a list to which nothing has been appended yet, so that it has no shape."""

    __slots__ = ()

    def __init__(self) -> None:
        self.source = None


class GrownList(Unfetched):
    """After a loop, a list that it has grown. All but ``stack`` and ``concat`` undo the capture."""

    __slots__ = ("since",)

    def __init__(self, tensor: Tensor, born: int, since: int) -> None:
        super().__init__(tensor, born, is_float=False)
        self.since = since
        """How many statements there were. A later one might change an item in place."""


class _Loop(Scope):
    def __init__(
        self, t: Tracer, loop: rounds.BytecodeLoop, condition: Tensor, numbers: range | None
    ):
        frame = t.frames[-1]
        stored, self.live_after = rounds.carried_slots(frame.program, loop)
        self.lists = [slot for slot in rounds.appends_in(frame.program, loop) if _may_grow(t, slot)]
        self.slots, self.first_values = [*stored, *self.lists], list(frame.slots)
        if numbers is not None:  # The counter gets a slot after the frame's own.
            self.slots.append(len(frame.slots))
            self.first_values.append(Constant(numbers.start))
        for slot in self.lists:
            items = items_of(t, frame.slots[slot])
            self.first_values[slot] = (
                record(t, manipulation.stack, new_list(*items)) if items else NoItems()
            )
        super().__init__(t, frame)
        self.loop, self.condition = loop, condition
        self.program, self.start = rounds.as_round(
            frame.program, loop, self.slots, self.lists, numbers
        )
        self.goes_on: Value
        self.firsts: list[Variable] = []
        self.general: list[Variable] = []
        """What stands for each state in any round, and after the last."""
        self.measures: dict[str, Symbol] = {}
        self.body: list[Statement] = []
        self.lasts: list[Variable] = []
        """What the round gives: whether to go on, and the states."""

    def twin(self, slots: list[Variable]) -> Frame:
        twin = copy.copy(self.frame)
        twin.program, twin.instructions = self.program, self.program.instructions
        twin.slots, twin.stack = slots, [*twin.stack]
        return twin


def record(t: Tracer, function: Any, *args: Any) -> Tensor:
    values = [arg if isinstance(arg, Variable) else Constant(arg) for arg in args]
    if (name := operator_name(function)) is None:
        raise refusal(f"Paddle's {function.__name__} has been replaced")
    result = t.recorder.record(name, function, values, {})
    assert isinstance(result, Tensor)
    return result


def enter(t: Tracer, loop: rounds.BytecodeLoop, condition: Tensor) -> Outcome:
    """``None`` if the loop is better unrolled, with a branch in each round."""
    frame, selections, numbers = t.frames[-1], t.recorder.selections, None
    if loop.is_for:
        numbers = _numbers_left(t, frame.stack[-1] if frame.stack else NONE)
        if numbers is None or len(numbers) < budgets.NESTED_BRANCHES:
            return None
    if t.recorder.known.open_branches or joins.makes_bundle(t) or _has_own_states(t, loop):
        return t.inline(polyfills.whole_loop, Constant(_Loop(t, loop, condition, numbers)))
    # Without any round, a result would be the very tensor that was given. That is left to Python.
    selections.assured[frame, loop.head] += 1
    if not selections.may_expect or selections.assured[frame, loop.head] > _MOST_ASSURED:
        raise refusal("its loop may give back a tensor that it was given")
    selections.guard_expecting()
    flag, args = joins.empty_of(()), (condition.node, loop.staying)
    check = Statement(ASSURE, assure, args, {}, flag, t.recorder.grad_enabled, is_fallible=True)
    t.recorder.append(check, {})
    return Constant(loop.staying)


def _numbers_left(t: Tracer, iterator: Variable) -> range | None:
    if not (isinstance(iterator, Iterator) and iterator.cls is _RANGE_ITERATOR and iterator.recipe):
        return None
    whole = t.look(iterator.recipe[1])
    numbers = whole.value[iterator.position :] if isinstance(whole, Constant) else range(-1, 0)
    return numbers if numbers.start >= 0 and numbers.step > 0 else None


def _has_own_states(t: Tracer, loop: rounds.BytecodeLoop) -> bool:
    """Whether each local that outlives the loop is bound, and is no tensor that others hold."""
    frame = t.frames[-1]
    stored, live_after = rounds.carried_slots(frame.program, loop)
    for slot in stored:
        if t.is_unbound(frame.slots[slot]):
            return False
        value = t.look(frame.slots[slot])
        if isinstance(value, Tensor) and slot in live_after:
            others = [frame.slots[other] for other in live_after if other != slot]
            roots = [*others, *frame.stack, *joins.roots_of(t, t.frames[:-1])]
            if joins.origins_of(t, [value.node]) & joins.storage_seen_from(
                t, _beside_lists(t, loop, roots)
            ):
                return False
    return True


def _beside_lists(
    t: Tracer, loop: rounds.BytecodeLoop, roots: Sequence[Variable]
) -> list[Variable]:
    """A list that grows is only ever stacked, so nothing can tell which tensors it holds."""
    frame = t.frames[-1]
    growing = rounds.appends_in(frame.program, loop)
    lists = [frame.slots[slot] for slot in growing if _may_grow(t, slot)]
    return [each for each in roots if each not in lists]


def _may_grow(t: Tracer, slot: int) -> bool:
    """Whether it is a list of tensors that this trace has made, and that nothing else holds."""
    frame = t.frames[-1]
    items = frame.slots[slot]
    if type(items) is not Object or items.cls is not list or items.source:
        return False
    others = [*frame.slots[:slot], *frame.slots[slot + 1 :], *frame.stack]
    # A frame that is being traced on in its twin holds the same list, and never reads it again.
    outer = [each for each in t.frames[:-1] if not _is_twinned(t, each)]
    is_held = any(each is items for each in reachable(*others, *joins.roots_of(t, outer)))
    return not is_held and all(isinstance(t.look(each), Tensor) for each in items_of(t, items))


def _is_twinned(t: Tracer, frame: Frame) -> bool:
    above = t.frames[t.frames.index(frame) + 1]
    return above.program.code is polyfills.both_sides.__code__


@handles(polyfills.appended)
def _appended(t: Tracer, items: Variable, item: Variable, /) -> Outcome:
    if not isinstance(item := t.look(item), Tensor):
        raise refusal("its loop appends something other than a tensor")
    row = record(t, manipulation.unsqueeze, item, 0)
    if isinstance(items, NoItems):
        return record(t, manipulation.concat, new_list(row), 0)
    assert isinstance(items, Tensor)
    if items.node.meta.dtype != row.node.meta.dtype:
        raise refusal("its loop appends tensors of different dtypes")
    return record(t, manipulation.concat, new_list(items, row), 0)


@handles(polyfills.end_round)
def _end_round(t: Tracer, goes_on: Variable, /, *states: Variable) -> Outcome:
    looked = [Constant(UNBOUND) if t.is_unbound(each) else t.look(each) for each in states]
    return new_tuple(record(t, paddle.full, (), goes_on, "bool"), *looked)


@handles(polyfills.finish_first_round)
def _finish_first_round(t: Tracer, token: Variable, /) -> Outcome:
    loop: _Loop = t.real_of(token)
    twin = loop.twin([*loop.first_values])
    twin.index -= 1  # The test is met again, and now is a branch like any other.
    twin.stack.append(loop.condition)
    return twin


@handles(polyfills.begin_rounds)
def _begin_rounds(t: Tracer, token: Variable, states: Variable, /) -> Outcome:
    loop: _Loop = t.real_of(token)
    flag, *loop.firsts = items_of(t, states)
    loop.goes_on = flag.node
    t.recorder.statements += loop.end_body(t)
    loop.general = [_widened(t, loop, each, each) for each in loop.firsts]
    for place, first in enumerate(loop.firsts):
        if (count := joins.count_in(first)) is not None:
            loop.general[place] = number(_new_measure(t, loop, count))
    return NONE


@handles(polyfills.general_round)
def _general_round(t: Tracer, token: Variable, /) -> Outcome:
    loop: _Loop = t.real_of(token)
    slots = [*loop.first_values]
    for slot, value in zip(loop.slots, loop.general):
        slots[slot] = value
    twin = loop.twin(slots)
    twin.index = loop.start
    loop.begin_body(t)
    return twin


@handles(polyfills.is_settled)
def _is_settled(t: Tracer, token: Variable, states: Variable, /) -> Outcome:
    loop: _Loop = t.real_of(token)
    loop.body, loop.lasts = loop.end_body(t), [*items_of(t, states)]
    pairs = [*zip(loop.general, loop.lasts[1:])]
    if all(_takes(loop, *pair) for pair in pairs):
        return Constant(True)
    loop.general = [_widened(t, loop, *pair) for pair in pairs]
    return Constant(False)


def _takes(loop: _Loop, general: Variable, last: Variable) -> bool:
    """Raises if no state could stand for both."""
    if isinstance(general, NoItems):
        return isinstance(last, NoItems)
    if isinstance(general, Tensor) and isinstance(last, Tensor):
        ours, theirs = general.node.meta, last.node.meta
        if joins.are_alike(ours, theirs) and general.cls is last.cls:
            return all(_varies(loop, a) or same(a, b) for a, b in zip(ours.shape, theirs.shape))
    elif (
        joins.count_in(general) is not None and joins.count_in(last) is not None
    ) or joins.is_same_constant(general, last):
        return True
    raise refusal("a local of its loop changes its kind, dtype or stop_gradient")


def _varies(loop: _Loop, size: Size) -> bool:
    return repr(size) in loop.measures


def _new_measure(t: Tracer, loop: _Loop, *sizes: Size) -> Symbol:
    symbol = loop.new_symbol(t, *sizes)
    return loop.measures.setdefault(symbol.name, symbol)


def _widened(t: Tracer, loop: _Loop, general: Variable, last: Variable) -> Variable:
    """A new value, with a symbol for each size in which the two differ."""
    if not isinstance(last, Tensor):
        return general
    meta = last.node.meta
    before = general.node.meta.shape if isinstance(general, Tensor) else (0, *meta.shape[1:])
    shape = tuple(
        old if _varies(loop, old) or same(old, new) else _new_measure(t, loop, old, new)
        for old, new in zip(before, meta.shape)
    )
    return Tensor(Value(meta._replace(shape=shape)), last.cls)


def as_stack(t: Tracer, items: Variable, like: Variable, statements: list[Statement]) -> Variable:
    """For a list without items, a stack of none that is like the other. It is made in that body."""
    if not (isinstance(items, NoItems) and isinstance(like, Tensor)):
        return items
    meta = like.node.meta
    if not meta.stop_gradient:
        raise refusal("its loop appends tensors that need a gradient to an empty list")
    empty, args = (
        Value(meta._replace(shape=(0, *meta.shape[1:]))),
        ([0, *meta.shape[1:]], meta.dtype),
    )
    statements.append(
        Statement("paddle.zeros", paddle.zeros, args, {}, empty, t.recorder.grad_enabled)
    )
    return Tensor(empty)


@handles(polyfills.leave_loop)
def _leave_loop(t: Tracer, token: Variable, /) -> Outcome:
    loop: _Loop = t.real_of(token)
    frame, before = loop.frame, list[Statement]()
    firsts, given, lasts, results = (list[Value]() for _ in range(4))
    slots = [*loop.first_values]
    for slot, first, general, last in zip(loop.slots, loop.firsts, loop.general, loop.lasts[1:]):
        slots[slot] = general
        if isinstance(general, Tensor):
            slots[slot] = Tensor(Value(general.node.meta), general.cls)
            tensors: Any = as_stack(t, first, general, before), general, last, slots[slot]
            values = [each.node for each in tensors]
        elif (count := joins.count_in(general)) is not None:
            before.append(joins.holding(number_of(first)))
            loop.body.append(joins.holding(number_of(last)))
            holders = joins.empty_of((count, 0)), joins.empty_of((count, 0))
            values = [before[-1].result, holders[0], loop.body[-1].result, holders[1]]
        else:
            continue
        for part, value in zip((firsts, given, lasts, results), values):
            part.append(value)
    for statement in before:
        statement.grad_enabled = t.recorder.grad_enabled
        t.recorder.append(statement, {})
    flag: Any = loop.lasts[0]
    graph, operands = loop.graph_of(t, "round", given, loop.body, [flag.node, *lasts])
    measures = [*loop.measures.values()]
    statement = while_statement(loop.goes_on, graph, firsts, operands, results, measures)
    if loop.lists and any(each.mutates for each in inner_statements(statement)):
        raise refusal("its loop may change a tensor that it has appended")
    _note_origins(t, loop, firsts, given, lasts, results)
    del t.frames[t.frames.index(frame) + 1 :]
    loop.record(t, statement)
    for slot in loop.lists:
        stack, slots[slot] = slots[slot], frame.slots[slot]
        if isinstance(stack, Tensor):
            slots[slot] = GrownList(stack, loop.born, len(t.recorder.statements))
    frame.slots, frame.index = slots[: len(frame.slots)], min(loop.loop.ends)
    del frame.stack[len(frame.stack) - loop.loop.is_for :]
    return None


def _note_origins(t: Tracer, loop: _Loop, *parts: Sequence[Value]) -> None:
    """Which older tensors the results may be. Raises if the program could tell."""
    firsts, given, lasts, results = parts
    made = {value for each in loop.body for value in each.outputs}
    origins = [joins.origins_of(t, [value]) for value in lasts]
    is_shared = len(set().union(*origins)) < sum(map(len, origins))
    from_outside = set().union(*origins) - made - {*given}
    if (is_shared or from_outside) and not joins.makes_bundle(t):
        raise refusal("its loop gives one tensor twice, or a tensor from outside")
    for first, result, origin in zip(firsts, results, origins):
        passed = [each for each, state in zip(firsts, given) if state in origin]
        t.recorder.selections.may_be[result] = joins.origins_of(t, [first, *passed]) | from_outside


def _of_list(function: Any, t: Tracer, /, *args: Variable, **kwargs: Variable) -> Outcome:
    """``paddle.stack`` or ``paddle.concat``, which alone can take a list that a loop has grown."""
    items = args[0] if args else None
    if not isinstance(items, GrownList):
        return t.recorder.record(operator_name(function) or "", function, args, kwargs)
    given = [*args[1:], *kwargs.values()]
    axis = number_of(t.look(given[0])) if given else 0
    stack, is_stack = items.tensor, function is manipulation.stack
    rank = len(stack.node.meta.shape) - (not is_stack)
    is_plain = len(given) < 2 and kwargs.keys() <= {"axis"} and type(axis) is int
    is_intact = not any(each.mutates for each in t.recorder.statements[items.since :])
    if not (is_plain and is_intact and -rank <= axis < rank and stack.node.meta.shape[0] > 0):
        raise Cut(items.born)
    axis %= rank
    order = [*range(1, axis + 1), 0, *range(axis + 1, len(stack.node.meta.shape))]
    moved = record(t, paddle.transpose, stack, new_list(*map(Constant, order)))
    # A concatenation of one gives dense storage of its own.
    dense = record(t, manipulation.concat, new_list(moved), 0)
    return dense if is_stack else record(t, manipulation.flatten, dense, axis, axis + 1)


for _function in (manipulation.stack, manipulation.concat):
    if operator_name(_function):
        handles(_function)(functools.partial(_of_list, _function))
