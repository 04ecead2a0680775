"""What branches and loops on tensors share: bodies, and the values in which their results meet.

A size or an int on which two results differ becomes a symbol that the statement measures. The int
travels as the first size of an empty tensor.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from sot_compiler.ir.symbols import MIN_SIZE, Size, Symbol, hint, same, symbols_in
from sot_core.errors import BreakGraphError
from sot_core.reasons import DataDependencyControlFlowBreak
from sot_core.sir import tapes
from sot_core.sir.bodies import as_graph
from sot_core.sir.graph import Graph, Meta, Statement, Value
from sot_core.sir.selections import EXPECT, SIZED, expect, sized
from sot_core.tracer import devices
from sot_core.tracer.containers import number_of
from sot_core.tracer.recorder import Unfetched
from sot_core.tracer.subgraphs import reachable
from sot_core.tracer.values import Constant, Object, Tensor, Unread, Variable

if TYPE_CHECKING:
    from sot_core.tracer.frames import Frame
    from sot_core.tracer.interpreter import Tracer

_PLAIN = (type(None), bool, int, float, str)


def refusal(cause: str) -> BreakGraphError:
    message = f"a branch needs a tensor's value, and cannot be captured, since {cause}"
    return BreakGraphError(DataDependencyControlFlowBreak(message))


def makes_bundle(t: Tracer) -> bool:
    """Then nobody can tell whether a result is a tensor that was given, or a copy of it."""
    return hasattr(t.context.options.backend, "makes_bundles")


class Scope:
    """From where a branch or a loop begins to be traced, until it is recorded."""

    def __init__(self, t: Tracer, frame: Frame) -> None:
        self.frame = frame
        reason = DataDependencyControlFlowBreak("Python needs a number that a branch has chosen")
        self.born = t.recorder.postpone(reason)
        self._objects = [x for x in reachable(*roots_of(t, t.frames)) if isinstance(x, Object)]
        """All that the trace had made, and that a body can get at."""
        self._before = self._state(t)
        self.begin_body(t)
        t.recorder.known.open_branches += 1

    def _state(self, t: Tracer) -> Any:
        objects = [(t.changes[each], getattr(each, "position", 0)) for each in self._objects]
        return objects, len(t.effects), len(t.advanced), t.recorder.grad_enabled

    def begin_body(self, t: Tracer) -> None:
        self._starts = len(t.recorder.statements), len(t.assumed)

    def end_body(self, t: Tracer) -> list[Statement]:
        """Takes its statements out of the graph, with checks of what they assume of sizes."""
        first, first_assumption = self._starts
        statements = t.recorder.statements[first:]
        del t.recorder.statements[first:]
        t.recorder.selections.forget_masks()
        made = {value for each in statements for value in each.outputs}
        for each in statements:
            is_own = all(origins_of(t, [value]) <= made for value in each.mutates)
            if each.is_opaque or tapes.takes_gradients(each) or not is_own:
                raise refusal("its code has side effects")
        if self._state(t) != self._before:
            raise refusal("its code has side effects")
        checks = []
        for condition in t.recorder.selections.take_assumptions(first_assumption):
            names = {symbol.name for symbol in symbols_in(condition)}
            setters = [s for s in statements if any(each.name in names for each in s.measures)]
            if setters:
                setters[-1].expects += (condition,)
            else:
                checks.append(Statement(EXPECT, expect, (condition,), {}, is_fallible=True))
            t.recorder.selections.guard_expecting()
            if not t.recorder.selections.may_expect:
                raise refusal("its sizes have often been other than its operators expect")
        self.begin_body(t)
        return [*checks, *statements]

    def graph_of(
        self,
        t: Tracer,
        role: str,
        given: list[Value],
        statements: Sequence[Statement],
        outputs: list[Value],
    ) -> tuple[Graph, list[Any]]:
        for statement in statements:
            if statement.name in (EXPECT, SIZED):
                statement.grad_enabled = t.recorder.grad_enabled
        name = f"{self.frame.program.code.co_name}.{role}"
        graph, operands = as_graph(name, given, statements, outputs)
        graph.grad_enabled, graph.autocast = t.recorder.grad_enabled, devices.is_autocast_on()
        return graph, operands

    def record(self, t: Tracer, statement: Statement) -> None:
        t.recorder.known.open_branches -= 1
        t.recorder.reads_modes = True
        t.recorder.append(statement, {})
        t.recorder.selections.note_measured(statement)

    def new_symbol(self, t: Tracer, *sizes: Size) -> Symbol:
        return t.recorder.selections.new_symbol(max(MIN_SIZE, *map(hint, sizes)), self.born)


def roots_of(t: Tracer, frames: Iterable[Frame]) -> list[Variable]:
    roots = [each for frame in frames for each in (*frame.slots, *frame.stack)]
    return roots + [each for _, *values in t.effects for each in values]


def origins_of(t: Tracer, values: Iterable[Value]) -> set[Value]:
    """The storage that they may have."""
    may_be = t.recorder.selections.may_be
    return {each for v in values for each in (v.storage, *may_be.get(v.storage, ()))}


def storage_seen_from(t: Tracer, roots: Iterable[Variable]) -> set[Value]:
    """That of the graph's inputs, and of all tensors that can be reached from the roots."""
    found = [each.seen if isinstance(each, Unread) else each for each in reachable(*roots)]
    tensors = [each.tensor if isinstance(each, Unfetched) else each for each in found]
    own = origins_of(t, (each.node for each in tensors if isinstance(each, Tensor)))
    return own | {*t.recorder.inputs}


def is_same_constant(first: Variable, second: Variable) -> bool:
    if (count := count_in(first)) is not None and (other := count_in(second)) is not None:
        return same(count, other)
    if not (isinstance(first, Constant) and isinstance(second, Constant)):
        return first is second
    is_plain = type(first.value) in _PLAIN and repr(first.value) == repr(second.value)
    return is_plain or first.value is second.value


def count_in(value: Variable) -> Size | None:
    """The int, if it is one that a size can stand for."""
    found = number_of(value)
    return found if type(hint(found)) is int and hint(found) >= 0 else None


def empty_of(shape: Sequence[Size], dtype: str = "bool") -> Value:
    return Value(Meta((*shape,), dtype))


def holding(count: Size) -> Statement:
    """Makes a tensor whose first size is the int."""
    return Statement(SIZED, sized, (count,), {}, empty_of((count, 0)), is_fallible=True)


def are_alike(one: Meta, other: Meta) -> bool:
    """But for their sizes."""
    return len(one.shape) == len(other.shape) and one[1:] == other[1:]
