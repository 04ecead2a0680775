"""Limits on one segment, set above what real models need. Past one, CPython takes over."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sot_core.errors import FallbackError
from sot_core.tracer.frames import Frame

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

LOOP_ROUNDS = 20_000
CALL_DEPTH = 400
STATEMENTS = 100_000
STEPS = 5_000_000
ITEMS = 100_000
"""The longest container that is unpacked item by item."""


class OverBudget(FallbackError):
    """CPython is to run ``frame`` from where the trace entered it, which saves tracing again."""

    def __init__(self, message: str, frame: Frame, *, recursive: bool = False) -> None:
        super().__init__(message, recursive=recursive)
        self.frame = frame


def check_loop(t: Tracer, frame: Frame) -> None:
    if frame.rounds > LOOP_ROUNDS:
        raise OverBudget(f"a loop goes on for more than {LOOP_ROUNDS} rounds", frame)
    _check_size(t)


def check_call(t: Tracer) -> None:
    if len(t.frames) > CALL_DEPTH:
        raise OverBudget(f"calls nest more than {CALL_DEPTH} deep", t.frames[0], recursive=True)
    _check_size(t)


def _check_size(t: Tracer) -> None:
    if t.step > STEPS:
        raise OverBudget(f"it takes more than {STEPS} instructions", t.frames[0], recursive=True)
    if len(t.recorder.statements) > STATEMENTS:
        raise OverBudget(f"the graph has more than {STATEMENTS} statements", t.frames[0])
