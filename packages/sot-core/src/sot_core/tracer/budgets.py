"""Limits on one segment, set above what real models need. Past one, CPython takes over."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sot_core.errors import BreakGraphError, FallbackError
from sot_core.reasons import BreakGraphReasonBase
from sot_core.tracer.frames import Author, Frame
from sot_core.tracer.values import unsupported

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

LOOP_ROUNDS = 20_000
HELPER_ROUNDS = 2_000
"""Of a frame without tensor work in a built-in or a library, which is quicker run for real."""
CALL_DEPTH = 400
STATEMENTS = 100_000
STEPS = 5_000_000
IDLE_STEPS = 250_000
"""Instructions since the last statement. Plain Python is quicker run than simulated."""
ITEMS = 8_000
"""The longest container that is unpacked item by item."""
DERIVATIVES, DERIVED_STATEMENTS = 32, 10_000
"""Calls of ``paddle.grad`` in one graph. There may be more while their tapes add up to no more than
this, since each one is tried, and lowered, with its whole tape."""
PARAMETERS = 2_048
"""Of one backward pass or optimizer step. Each takes some 10 ms to trace and lower."""
PARAMETERS_AT_ONCE = 900
"""A step with more is traced only once the job has proved to be long."""
TRANSLATIONS = 64
"""Of one function, or one place after a break."""
SMALL_SELECTIONS = 4
"""After so many selections of fewer than two elements, selections break the graph."""
NESTED_BRANCHES = 4
"""Each captured branch doubles the tracing of all that follows it in its function."""
UNPAID_VALUES = 4
"""Of one guard, past which translations have to pay for themselves."""
RECURSIVE_BREAKS = 32
"""Depths of a recursion at which one place is translated."""
IDLE_SEGMENTS = 1000
"""Segments in a row without a graph, past which they cost more than they can bring."""
_INPUTS_THAT_DOUBLE = 1000


class EarlierFallback(FallbackError):
    """CPython is to take over at an earlier ``step``."""

    def __init__(self, message: str, step: int, *, recursive: bool = False) -> None:
        super().__init__(message, recursive=recursive)
        self.step = step


class BreakEarlier(BreakGraphError):
    """The call to make for real is the one at an earlier ``step``."""

    def __init__(self, reason: BreakGraphReasonBase, step: int) -> None:
        super().__init__(reason)
        self.step = step


def count_parameters(optimizer: Any) -> int:
    groups = getattr(optimizer, "__dict__", {}).get("_param_groups") or ()
    return sum(len(each["params"]) if isinstance(each, dict) else 1 for each in groups)


def check_loop(t: Tracer, frame: Frame) -> None:
    is_idle_helper = frame.author is not Author.USER and t.work == frame.work_before
    if is_idle_helper and frame.rounds > _scaled(t, HELPER_ROUNDS) and frame.called_at is not None:
        raise unsupported(f"a loop of more than {HELPER_ROUNDS} rounds in a helper")
    if frame.rounds > LOOP_ROUNDS:
        # From the frame's start, which saves tracing all those rounds again.
        raise EarlierFallback(
            f"a loop goes on for more than {LOOP_ROUNDS} rounds", frame.first_step
        )
    _check_size(t)


def check_call(t: Tracer) -> None:
    if len(t.frames) > CALL_DEPTH:
        raise EarlierFallback(f"calls nest more than {CALL_DEPTH} deep", 0, recursive=True)
    _check_size(t)


def check_derivatives(tape_lengths: Sequence[int]) -> None:
    if len(tape_lengths) > DERIVATIVES and sum(tape_lengths) > DERIVED_STATEMENTS:
        calls = f"{len(tape_lengths)} calls of paddle.grad"
        message = f"{calls} go back through more than {DERIVED_STATEMENTS} operators in all"
        raise EarlierFallback(message, 0, recursive=True)


def _scaled(t: Tracer, limit: int) -> int:
    """An optimizer goes through all of its parameters several times before it updates one."""
    return limit + limit * len(t.recorder.inputs) // _INPUTS_THAT_DOUBLE


def _check_size(t: Tracer) -> None:
    if t.step - t.recorder.last_step > _scaled(t, IDLE_STEPS):
        message = f"more than {IDLE_STEPS} instructions in a row do no tensor work"
        # The outermost callee in which most of them went, or else the last frame to do work.
        early = range(t.recorder.last_step, t.step - IDLE_STEPS // 2)
        calls = [frame.called_at for frame in t.frames if frame.called_at is not None]
        entered = [step + 1 for step in calls if step in early]
        raise EarlierFallback(message, min(entered, default=t.recorder.last_step))
    if t.step > STEPS:
        raise EarlierFallback(f"it takes more than {STEPS} instructions", 0, recursive=True)
    if len(t.recorder.statements) > STATEMENTS:
        raise EarlierFallback(f"the graph has more than {STATEMENTS} statements", 0)
