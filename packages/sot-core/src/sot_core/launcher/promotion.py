"""Has a step translated from now on: a whole function, or some statements of a loop."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Container, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any

from paddle.base.framework import in_dygraph_mode

from sot_core.bytecode.instructions import UNBOUND, Op
from sot_core.bytecode.resume import resume
from sot_core.bytecode.transfer import drop_own_frames, first_offset, transfer
from sot_core.launcher.outlining import Lines, Source, counters_of
from sot_core.runtime import _hook, driver
from sot_core.runtime.continuations import Context
from sot_core.runtime.investment import Trial
from sot_core.tracer.frames import program_of


class _Thread(threading.local):
    is_inside = False
    """Whether a step or a Layer is running, so that it has been decided how its parts run."""
    exit: tuple[str, Any] | None = None
    """How the last step of a loop has been left, if not at its end."""


thread = _Thread()


def play(
    trial: Trial, translated: Callable[..., Any], eager: Callable[..., Any], *args: Any
) -> Any:
    """Calls whichever the trial asks for."""
    try:
        thread.is_inside = True
        return trial.run(translated, eager, args)
    finally:
        thread.is_inside = False


def _tidily(function: Callable[..., Any], *args: Any, always: bool = False) -> Callable[..., Any]:
    """The call as a callable that leaves none of our frames in a traceback."""
    tidy = functools.partial(drop_own_frames, always=True) if always else drop_own_frames
    return functools.partial(_hook.call_tidily, tidy, function, *args)


def _is_free() -> bool:
    """A debugger is to see the program's own frames."""
    return not thread.is_inside and sys.gettrace() in (None, _ignore_calls) and in_dygraph_mode()


class PromotedFunction:
    """``accepts`` is given the first argument of each call, and may leave the call to CPython."""

    def __init__(
        self,
        context: Context,
        code: CodeType,
        trial: Trial,
        accepts: Callable[[Any], bool] | None = None,
    ) -> None:
        self._context, self.trial, self._accepts = context, trial, accepts
        _hook.promote(code, self._offer)
        trial.on_loss.append(functools.partial(_hook.promote, code, None))

    def _offer(self, function: FunctionType, parameters: Sequence[Any]) -> Any:
        if _is_free() and (self._accepts is None or self._accepts(parameters[0])):
            return _tidily(play, self.trial, self._translated, _run_copy, function, parameters)
        return None

    def _translated(self, function: FunctionType, parameters: Sequence[Any]) -> Any:
        return driver.run(self._context.entry(function), (function, *parameters))


def _run_copy(function: FunctionType, parameters: Sequence[Any], code: Any = None) -> Any:
    """CPython runs the function, or other code in its place, unseen by the frame hook."""
    program, cells = program_of(code or function.__code__), function.__closure__ or ()
    unbound = [UNBOUND] * (len(program.slots) - len(parameters) - len(cells))
    return resume(program, function.__globals__, 0, [*parameters, *unbound, *cells], [], None)


class LoopStep:
    """Outlined code calls its methods, and has it among its constants."""

    code: CodeType

    def __init__(self, context: Context, loops: PromotedLoops, trial: Trial) -> None:
        self._context, self.loops, self.trial = context, loops, trial
        self.counters: Container[str] = ()

    def run(self, scope: FunctionType) -> bool:
        """Runs the step with that function's globals and cells, or else leaves it to the caller."""
        if self.trial.is_lost or not _is_free():
            return False
        code = self.code
        if scope.__code__.co_freevars != code.co_freevars:
            return False  # The caller is an earlier compilation, with other variables.
        step = FunctionType(code, scope.__globals__, None, None, scope.__closure__)
        thread.exit = play(self.trial, self._translated, _call, step)
        return True

    def has_left_by(self, statement: str) -> bool:
        return thread.exit is not None and thread.exit[0] == statement

    def take_result(self) -> Any:
        assert thread.exit
        result, thread.exit = thread.exit[1], None
        return result

    def tidy_traceback(self) -> None:
        """The step's frame and its caller's are one frame in the source."""
        error = sys.exc_info()[1]
        assert error
        entry = drop_own_frames(error)
        if entry and (inner := entry.tb_next):
            code = inner.tb_frame.f_code
            if (code.co_name, code.co_firstlineno) == (self.code.co_name, self.code.co_firstlineno):
                _hook.set_traceback(error, inner)

    def _translated(self, step: FunctionType) -> Any:
        entry = self._context.entry(step)
        entry.history.counters = self.counters
        return driver.run(entry, (step,))


def _call(function: Callable[[], Any]) -> Any:
    return function()


class PromotedLoops:
    """The steps in the loops of one function or module."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.steps: dict[Lines, LoopStep] = {}
        self._code = source.code
        self.is_redirected = False
        self._watchers: list[Callable[..., Any]] = []

    @staticmethod
    def of(code: CodeType) -> PromotedLoops | None:
        """Those from which this code was compiled."""
        return next((each.loops for each in code.co_consts if type(each) is LoopStep), None)

    def add(self, context: Context, lines: Lines, trial: Trial) -> LoopStep:
        """Takes the place of the steps that it overlaps."""
        steps = {at: step for at, step in self.steps.items() if not set(at) & set(lines)}
        steps[lines] = LoopStep(context, self, trial)
        steps[lines].counters = counters_of(self.source.loops_around(lines.start)[:1])
        self._code, codes = self.source.outlined(steps)
        self.steps = steps
        for at, step in steps.items():
            if getattr(step, "code", None) != codes[at]:
                step.code = codes[at]
        trial.on_loss.append(self._withdraw)
        self.is_redirected = False
        return steps[lines]

    def redirect_calls(self) -> None:
        """Has later calls of the function run the new code.

        Any promotion slows all of the program's calls a little, so this waits for a second call.
        """
        self.is_redirected = True
        if self._code.co_name != "<module>" and not self._are_all_lost:
            _hook.promote(self.source.code, self._offer)

    def enter(self, frame: FrameType, lines: Lines, loop: Lines) -> None:
        """Moves the running frame over at its next step, unless it leaves the loop first."""
        program, step = program_of(self._code), self.steps[lines]
        start = first_offset(frame.f_code, lines)
        found = (
            index
            for index, each in enumerate(program.instructions)
            if each.op is Op.CONST and each.argument is step
        )
        index = next(found, None)
        if index not in program.entries or sys.gettrace() not in (None, _ignore_calls):
            return

        def watch(frame: FrameType, event: str, _: Any) -> Any:
            has_arrived = event == "line" and frame.f_lasti == start
            if has_arrived or event == "return" or (event == "line" and frame.f_lineno not in loop):
                frame.f_trace = None
                _stop_tracing()
            if has_arrived and sys.gettrace() is None:
                transfer(frame, program, index)

        # CPython holds no reference to a trace function while it calls it.
        self._watchers.append(_tidily(watch, always=True))
        frame.f_trace = self._watchers[-1]
        _hook.start_tracing(_ignore_calls)

    def _offer(self, function: FunctionType, parameters: Sequence[Any]) -> Any:
        return _tidily(_run_copy, function, parameters, self._code) if _is_free() else None

    @property
    def _are_all_lost(self) -> bool:
        return all(step.trial.is_lost for step in self.steps.values())

    def _withdraw(self) -> None:
        if self._code.co_name != "<module>" and self._are_all_lost:
            _hook.promote(self.source.code, None)


def _ignore_calls(frame: FrameType, event: str, argument: Any) -> None:
    """A frame's own trace function is called only while its thread has one."""


def _stop_tracing() -> None:
    if sys.gettrace() is _ignore_calls:
        sys.settrace(None)


os.register_at_fork(after_in_child=_stop_tracing)
