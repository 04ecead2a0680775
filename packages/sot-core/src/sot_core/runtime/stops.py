"""Where a trace has to end, and why.

Nothing is ever undone. When an instruction cannot be simulated, the segment is traced again up
to that step, or to an earlier one at which the frames can be made real.
"""

from __future__ import annotations

import collections
import enum
import sys
import traceback
from dataclasses import dataclass, field, replace
from types import CodeType

from sot_core.bytecode.instructions import Op
from sot_core.errors import BreakGraphError, FallbackError, SotError
from sot_core.reasons import (
    BreakGraphInlineCallBreak,
    BreakGraphReasonBase,
    DataDependencyControlFlowBreak,
    FallbackInlineCallBreak,
    InferMetaBreak,
    OtherInlineCallBreak,
    UnsupportedIteratorBreak,
    UnsupportedPaddleAPIBreak,
)
from sot_core.tracer.frames import Author, Frame, Place
from sot_core.tracer.handlers.class_statements import new_class_break
from sot_core.tracer.interpreter import Tracer
from sot_core.tracer.recorder import Cut
from sot_guards import Guard, is_same, result_of

# A Sequential inside another is no recursion.
_INLINED_DEPTHS = 2


class Action(enum.Enum):
    CALL = "the next instruction's call is made for real"
    FALL_BACK = "CPython runs the rest of the innermost frame"
    CUT = "another segment simply goes on"


@dataclass(frozen=True)
class Stop:
    step: int
    action: Action
    reason: BreakGraphReasonBase | None = None
    """With the chain of calls that led to it. A cut has none."""
    stack: tuple[CodeType, ...] = ()
    translates_callees: bool = False
    guards: list[Guard] = field(default_factory=list)
    """Under which the stop is needed, if it is better not to share it with other calls."""

    @property
    def message(self) -> str:
        return self.reason.message if self.reason else ""

    @property
    def is_rejected_call(self) -> bool:
        """Whether inference rejected the call, which may then be the user's own error."""
        root = self.reason and self.reason.root
        return self.action is Action.CALL and isinstance(root, InferMetaBreak)

    @property
    def is_branch(self) -> bool:
        """The commonest break, whose real call needs no frames of callers around it."""
        return isinstance(self.reason and self.reason.root, DataDependencyControlFlowBreak)


def stop_for(t: Tracer, failure: Exception) -> Stop:
    """The stop that a failure of the current step calls for."""
    step = t.step - 1
    if isinstance(failure, Cut):
        if failure.born is None and step:
            return Stop(failure.step or step, Action.CUT)
        return at_birth(t, step if failure.born is None else failure.born, None)
    # Frames of libraries and of the translator would only hide the user's calls.
    *calls, location = [each.place.location for each in t.frames if each.is_users] or [t.location]
    step = getattr(failure, "step", step) if isinstance(failure, SotError) else step
    if t.sealed:
        step = t.step - 1
        name = f"{t.real_of(t.sealed.namespace)['__name__']}.{t.sealed.program.code.co_name}"
        failure = BreakGraphError(UnsupportedPaddleAPIBreak(f"{name} runs only eagerly"))
    if isinstance(failure, BreakGraphError):
        reason = failure.reason
        reason.location = location
        wrapped = BreakGraphInlineCallBreak(reason, calls) if calls else reason
        return Stop(step, Action.CALL, wrapped, _stack(t))
    if isinstance(failure, FallbackError):
        reason = FallbackInlineCallBreak(str(failure) or "a fallback was asked for", calls)
    else:
        origin = traceback.extract_tb(failure.__traceback__)[-1]
        where = f"{origin.name}, line {origin.lineno}"
        reason = OtherInlineCallBreak(f"the translator failed in {where}: {failure!r}", calls)
    reason.location = location
    translates_callees = not getattr(failure, "recursive", False)
    return Stop(step, Action.FALL_BACK, reason, _stack(t), translates_callees)


def at_birth(t: Tracer, born: int, cause: Stop | None) -> Stop:
    """Has the iterator or class that was made at that step made for real."""
    if born in t.recorder.postponed:
        return Stop(born, Action.CALL, *t.recorder.postponed[born])
    if cause and cause.reason:
        return replace(cause, step=born, action=Action.CALL, translates_callees=False)
    reason: BreakGraphReasonBase = UnsupportedIteratorBreak("a generator outlives the graph")
    if born in t.stand_ins.values():
        reason = new_class_break()
    reason.location = t.births.get(born) or t.location
    return Stop(born, Action.CALL, reason, _stack(t))


def earlier_stop(t: Tracer, stop: Stop) -> Stop | None:
    """Where to end instead, given the frames as they are at the stop."""
    if whole := next((frame for frame in t.frames if frame.is_indivisible), None):
        return _before(t, whole, stop)
    running = [frame.generator.born for frame in t.frames if frame.generator]
    hoisted = None
    for frame in reversed(t.frames):
        if stop.action is Action.CUT:
            break
        # One real call of a helper is better than segments inside it, if no graph is lost.
        if frame.author is Author.USER or frame.called_at is None or frame.work_before != t.work:
            break
        hoisted = frame.called_at
    if hoisted is not None and hoisted < min([stop.step, *running]):
        # A library's decorator or loop may well go on to call a model.
        skips_library = any(f.author is Author.LIBRARY and f.called_at == hoisted for f in t.frames)
        spares = skips_library and stop.action is Action.CALL and not t.sealed
        spares |= stop.translates_callees and stop.action is Action.CALL
        return replace(stop, step=hoisted, action=Action.CALL, translates_callees=spares)
    return at_birth(t, min(running), stop) if running else None


def out_of_recursion(t: Tracer, stop: Stop, seen: dict[Place, set[int]]) -> Stop | None:
    """If a recursion breaks at depth after depth, it calls itself for real, and shares one cache.

    ``seen`` has the depths at which each place has broken so far.
    """
    frames = [each for each in t.frames if each.author is Author.USER and not each.generator]
    if not (frames and stop.action is Action.CALL and stop.reason):
        return None
    program, depth = collections.Counter(each.program for each in frames).most_common(1)[0]
    depths = seen.setdefault(frames[-1].place, set())
    depths.add(depth)
    if min(depth, len(depths)) <= _INLINED_DEPTHS:
        return None
    called_at = [each for each in frames if each.program is program][-1].called_at
    if called_at is None or called_at >= stop.step or not _has_stack_to_spare():
        return None
    guard = is_same(result_of(_has_stack_to_spare), True)
    return replace(stop, step=called_at, translates_callees=True, guards=[guard])


def _has_stack_to_spare() -> bool:
    """A real call takes several frames, which must not use up the program's recursion limit."""
    try:
        sys._getframe(sys.getrecursionlimit() // 4)
    except ValueError:
        return True
    return False


def _before(t: Tracer, frame: Frame, stop: Stop) -> Stop:
    """Moves the stop out of a frame that may not be divided, to its call."""
    assert frame.called_at is not None
    if stop.action is Action.CUT and frame.called_at:
        return replace(stop, step=frame.called_at)
    reason = stop.reason
    if reason is None:
        reason = UnsupportedPaddleAPIBreak(f"{frame.program.code.co_name} needs several graphs")
        reason.location = t.location
    return replace(
        stop, step=frame.called_at, action=Action.CALL, reason=reason, translates_callees=False
    )


def abandoned_generator(t: Tracer) -> int | None:
    """The birth of the first generator that would still run a handler when it is dropped."""
    births = (
        generator.born
        for generator in t.generators
        for frame in generator.frames
        if frame.author is not Author.TRANSLATOR and frame.index and frame.place.is_guarded
    )
    return min(births, default=None)


def feasible(t: Tracer, stop: Stop) -> Stop:
    """Only a call can be made for real. Any other instruction needs CPython's frame."""
    frame = t.frames[-1]
    if stop.action is Action.CALL and frame.instructions[frame.index].op not in (Op.APPLY, Op.CALL):
        return replace(stop, action=Action.FALL_BACK, translates_callees=True)
    return stop


def _stack(t: Tracer) -> tuple[CodeType, ...]:
    return tuple(frame.program.code for frame in t.frames)
