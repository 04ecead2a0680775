"""Spreads a long trace over several calls, which run eagerly meanwhile.

A suspended trace goes on with the arguments of the call that began it, and the program may have
changed those since. Its guards say all that it has relied on. So if they still hold, it is where a
new trace of the same arguments would be; and if they do not, it is dropped.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import math
import threading
import time
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from sot_core.backends.native import pacing
from sot_core.errors import BreakGraphError
from sot_core.runtime.checks import check_of, holds
from sot_core.sir.tapes import is_recorded
from sot_core.tracer import devices, lifetimes
from sot_core.tracer.containers import items_of, table_of
from sot_core.tracer.interpreter import Tracer
from sot_core.tracer.values import SCALARS, Variable

_FEWEST_STEPS = 1000
"""A shorter trace is never suspended, so small functions do not depend on the clock."""
_SHARE_FOR_FINISHING = 0.3
"""Of a trace's time, about this much more goes to its guards and its segment."""
_MOST_TRACES_OF_COPIES = 3
"""They may go stale too, or not fit the originals, which the program can know by identity."""
_SECONDS_HELD = 10.0
_MOST_CALLS, _MOST_ITEMS, _DEEPEST = 8, 256, 4
_CONTAINERS = frozenset({tuple, list, dict})
_PLAIN = (paddle.Tensor, paddle.nn.Layer, np.ndarray, np.generic, types.FunctionType)


class Suspended(Exception):
    """The call has used up its time for tracing."""


class Turn:
    """One call's time for tracing. After ``Suspended``, the next turn goes on with ``t``."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.t: Tracer | None = None
        self.calls, self.spent = 0, 0.0
        """How many calls have worked on it before, and for how many seconds."""
        self._checks: list[Callable[..., Any]] = []
        self._checked = 0
        self.begin(math.inf)

    def begin(self, seconds: float) -> None:
        self._began = time.thread_time()
        self._deadline = self._began + seconds

    def suspend_if_over(self, t: Tracer) -> None:
        now = time.thread_time()
        spent = self.spent + now - self._began
        ahead = 0 if t.frames else _SHARE_FOR_FINISHING * spent
        if now + ahead > self._deadline and t.step >= _FEWEST_STEPS and not _is_training(t):
            if t is not self.t:
                self.t, self._checks, self._checked = t, [], 0
            self.calls, self.spent = self.calls + 1, spent
            raise Suspended

    def fits(self, state: Sequence[Any]) -> bool:
        """Whether the guards of the suspended trace hold so far."""
        assert self.t
        if new := self.t.guards[self._checked :]:
            self._checks.append(check_of(new, self.t.implied))
            self._checked += len(new)
        return all(holds(check, state) for check in self._checks)

    def drop(self) -> None:
        t, self.t = self.t, None
        if t:
            t.release()


class Call:
    """A call that ran eagerly for want of its translation, with the modes that it had."""

    def __init__(self, state: Sequence[Any]) -> None:
        self.state, self.has_grad = state, bool(core._has_grad())
        self.settings = contextvars.copy_context()
        self._modes = check_of(devices.mode_guards())

    def has_these_modes(self) -> bool:
        return holds(self._modes, ())


class Backlog:
    """The calls of one function whose translations are still to come."""

    def __init__(self, lock: contextlib.AbstractContextManager[Any]) -> None:
        self.calls: collections.deque[Call] = collections.deque(maxlen=_MOST_CALLS)
        self.turn: Turn | None = None
        self.is_closed = False
        """Whether traces are made in one go, since spreading them does not suit the function."""
        self._lock, self._has_started_over = lock, False
        self._has_gone_stale, self._traces_of_copies = False, 0
        self._eager_seconds, self._running, self._last_call = 0.0, 0, 0.0
        self._timer: threading.Timer | None = None

    def next_turn(self, state: Sequence[Any]) -> Turn | None:
        """What this call is to work on. ``None`` if it has to be translated in one go."""
        # Calls that hand such objects on to each other are as a rule parts of one long request.
        self.is_closed = self.is_closed or not _may_be_held(state)
        if self.is_closed:
            self.drop_trace()
            return None
        began, turn = time.thread_time(), self.turn
        if turn and not (turn.call.has_these_modes() and turn.fits(turn.call.state)):
            self._has_gone_stale = True
            self.drop_trace()
        elif turn and not (self._has_started_over or turn.fits(state)):
            # As a rule a size has changed, and the next trace serves both calls.
            assert turn.t
            _note_arguments(turn.t)
            self._has_started_over = True
            self.drop_trace()
        if not self.turn and self._has_gone_stale:  # Perhaps the function changes a dict or a list.
            self._traces_of_copies += 1
            if self._traces_of_copies > _MOST_TRACES_OF_COPIES:
                self.is_closed = True
                return None
            state = _copied(state)
        self.turn = self.turn or Turn(Call(state))
        self.turn.begin(pacing.time_for_tracing(self._eager_seconds) - time.thread_time() + began)
        return self.turn

    def drop_trace(self) -> None:
        turn, self.turn = self.turn, None
        if turn:
            turn.drop()

    def add(self, state: Sequence[Any]) -> None:
        self.calls.append(Call(_copied(state)))
        self._last_call = time.monotonic()
        if not (self._timer and self._timer.is_alive()):
            self._start_timer()

    def timed(self, eager: Callable[..., Any], *args: Any) -> Any:
        started = time.perf_counter()
        try:
            self._running += 1
            return eager(*args)
        finally:
            self._running -= 1
            self._eager_seconds, self._last_call = time.perf_counter() - started, time.monotonic()

    def forget_served(self, lookup: Callable[[Sequence[Any]], Any]) -> None:
        for call in [each for each in self.calls if lookup(each.state)]:
            self.calls.remove(call)
        if not (self.calls or self.turn):
            self.clear()

    def clear(self) -> None:
        self.drop_trace()
        self.calls.clear()
        timer, self._timer = self._timer, None
        if timer:
            timer.cancel()

    def _start_timer(self) -> None:
        self._timer = threading.Timer(_SECONDS_HELD, self._expire)
        self._timer.name, self._timer.daemon = "sot-backlog", True
        try:
            self._timer.start()
        except RuntimeError:  # The process may have no more threads.
            self.is_closed = True

    def _expire(self) -> None:
        """The arguments, and so the model, must not outlive a function that is called no more."""
        with self._lock:
            if self._timer is not threading.current_thread():
                return
            if self._running or time.monotonic() < self._last_call + _SECONDS_HELD / 2:
                return self._start_timer()
            self.is_closed = self.is_closed or self.turn is not None
            self.clear()


def _is_training(t: Tracer) -> bool:
    """Then only the time of the whole job counts."""
    return any(map(is_recorded, t.recorder.statements))


def _copied(value: Any) -> Any:
    """With other containers, which hold the same objects."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (tuple, list) else value


def _may_be_held(values: Iterable[Any], depth: int = _DEEPEST) -> bool:
    """Other objects, such as a key-value cache, are there to be changed by the call."""
    for value in values:
        value = value.__self__ if type(value) is types.MethodType else value
        if (kind := type(value)) in _CONTAINERS:
            items: Any = value.values() if isinstance(value, dict) else value
            if not (depth and len(items) <= _MOST_ITEMS and _may_be_held(items, depth - 1)):
                return False
        elif kind not in SCALARS and (not issubclass(kind, _PLAIN) or _is_watched(value)):
            return False
    return True


def _is_watched(value: Any) -> bool:
    is_layer = issubclass(type(value), paddle.nn.Layer)
    return weakref.getweakrefcount(value) > 0 if is_layer else lifetimes.has_visible_end(value)


def _note_arguments(t: Tracer) -> None:
    """Shows the history all sizes and numbers, also those that the trace has not come to."""
    pending: list[Variable] = [*t.parameters]
    with contextlib.suppress(BreakGraphError):
        for _ in range(_DEEPEST):
            values, pending = [*map(t.look, pending)], []
            for value in values:
                if t.type_of(value) is dict:
                    pending += (item for _, item in table_of(t, value).items())
                elif t.type_of(value) in (tuple, list):
                    pending += items_of(t, value)
