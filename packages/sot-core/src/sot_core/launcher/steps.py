"""Finds a program's steps, from where it calls Layers, ``backward()`` and its optimizer.

A step belongs to the innermost frame that holds both the forward and the backward pass. In a loop
it is the statements from the one to the other, and on to the optimizer. Otherwise it is the whole
function. In a loop that decodes, the step is all that follows the model: the model's own graphs are
large, and must not be translated again for each branch that the sampling takes.
"""

from __future__ import annotations

import ast
import collections
import dataclasses
import functools
import inspect
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import paddle

from sot_core.bytecode.decoding import assigned_names, is_in_loop
from sot_core.bytecode.transfer import variables_of
from sot_core.launcher.feedback import statements_after_model
from sot_core.launcher.outlining import Lines, Source, lines_of, names_bound_by
from sot_core.launcher.promotion import PromotedFunction, PromotedLoops
from sot_core.launcher.prospects import Prospect, parameters_of, past_warming_up, prospect_for
from sot_core.runtime.continuations import Context
from sot_core.runtime.investment import Trial
from sot_core.tracer import budgets

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_RECURRING = 3
_MOST_FORWARDS = 256
_LONGEST_SEARCHED = 16
_ALERT_PASSES, _WAKING_PASSES, _DOZING_SECONDS = 8, 2, 0.25
"""The finder watches so many backward passes after a new one, and so many between its dozes."""


class _Call(NamedTuple):
    """Where a frame stood. The frame itself would keep its locals alive."""

    identity: tuple[int, int]
    offset: int
    line: int


class _Forward(NamedTuple):
    stack: list[_Call]
    """The outermost call comes first."""
    started: float
    model: weakref.ref[Any]
    derivatives: int
    """The finder's count at that time."""


@dataclasses.dataclass
class _Site:
    """What is known of one function or module."""

    code: CodeType
    passes: dict[int, int] = dataclasses.field(default_factory=dict)
    """For the line of each backward pass, the line on which its forward pass begins."""
    updates: set[int] = dataclasses.field(default_factory=set)
    """The lines that call an optimizer."""
    loops: PromotedLoops | None = None
    promoted: dict[int, tuple[Trial, weakref.ref[Any] | None]] = dataclasses.field(
        default_factory=dict
    )
    """By the line of a step, how it has fared, and for which model."""
    prospects: dict[int, tuple[Prospect, weakref.ref[Any] | None]] = dataclasses.field(
        default_factory=dict
    )
    """By the line of a backward pass, what its step promises, and for which model."""
    is_hopeless: bool = False


class StepFinder:
    """Looking at frames would slow a quick step, so it dozes while it learns nothing new."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._sites: dict[int, _Site] = {}
        self._local = threading.local()
        self._inferences: collections.Counter[tuple[int, int]] = collections.Counter()
        self.is_dozing = False
        self._passes_to_watch, self._wakes_at, self._passes_missed = _ALERT_PASSES, 0.0, 0
        self._forwards_in_a_row, self._patience = 0, _MOST_FORWARDS
        self.waiting: Prospect | None = None
        """That of the last backward pass, if its step is still to be promoted."""
        self.claimed_passes = self.unclaimed_passes = 0
        """Those of steps that are still to be promoted, and those that no step will take."""
        self.derivatives = 0
        """The eager calls of ``paddle.grad`` so far."""

    @property
    def _forwards(self) -> collections.deque[_Forward]:
        """This thread's, since its last backward pass."""
        return vars(self._local).setdefault("calls", collections.deque(maxlen=_MOST_FORWARDS))

    @property
    def _last_pass(self) -> float:
        return vars(self._local).get("last_pass") or time.thread_time()

    def note_forward(self, layer: Any, frames: Sequence[FrameType]) -> None:
        stack = [_Call(_identity(each), each.f_lasti, each.f_lineno) for each in reversed(frames)]
        forward = _Forward(stack, time.thread_time(), weakref.ref(layer), self.derivatives)
        self._forwards.append(forward)
        self._forwards_in_a_row += 1
        if self._forwards_in_a_row > self._patience:
            self._patience *= 4
            self._doze()

    def note_inference(self, frame: FrameType, horizon: float) -> None:
        """The frame is calling a translated model, and no backward pass will follow."""
        code = frame.f_code
        if code.co_flags & _SUSPENDS:
            return
        self._inferences[id(code), frame.f_lasti] += 1
        calls = self._inferences[id(code), frame.f_lasti]
        if calls < _RECURRING:
            return
        site, line = self._site_of(frame), frame.f_lineno
        if line in site.promoted:
            _move_over(site, frame)
        elif calls == _RECURRING and not site.is_hopeless and is_in_loop(code, frame.f_lasti):
            trial = Trial(horizon=horizon, is_final=self.context.options.wait)
            site.promoted[line] = trial, None
            self._promote_loop(
                site, frame, trial, lambda _, loop: statements_after_model(loop, line)
            )

    def note_update(self, frames: Sequence[FrameType]) -> None:
        for frame in frames:
            if site := self._sites.get(id(_source_code(frame))):
                site.updates.add(frame.f_lineno)

    def note_backward(self, frames: Sequence[FrameType]) -> None:
        """Called once the backward pass is over. The innermost frame comes first."""
        forwards, passes = list(self._forwards), 1 + self._passes_missed
        self._forwards.clear()
        self.waiting, self._passes_missed, self._forwards_in_a_row = None, 0, 0
        frame = _holder(frames, forwards[-1].stack if forwards else None)
        if frame is not None and not frame.f_code.co_flags & _SUSPENDS:
            self._consider(frames[frames.index(frame) :], forwards, passes)
        self._count_pass()
        self._passes_to_watch -= 1
        if self._passes_to_watch <= 0:
            self._doze()

    def miss_backward(self) -> None:
        """Takes the place of ``note_backward`` while it dozes."""
        self._count_pass()
        self._passes_missed += 1
        if time.monotonic() > self._wakes_at:
            self._forwards.clear()
            self.is_dozing, self._passes_to_watch, self._forwards_in_a_row = (
                False,
                _WAKING_PASSES,
                0,
            )

    def _doze(self) -> None:
        self.is_dozing = not self.context.options.wait
        self._wakes_at = time.monotonic() + _DOZING_SECONDS

    def _count_pass(self) -> None:
        self._local.last_pass = time.thread_time()
        if self.waiting:
            self.claimed_passes += 1
        else:
            self.unclaimed_passes += 1

    def _consider(self, frames: Sequence[FrameType], forwards: list[_Forward], passes: int) -> None:
        """The first frame holds a step, which is taken to have run that often."""
        frame = frames[0]
        site, line = self._site_of(frame), frame.f_lineno
        own = [
            (call.line, each)
            for each in forwards
            for call in each.stack
            if call.identity == _identity(frame) and call.line <= line
        ]
        model = own[0][1].model if own else None
        if site.is_hopeless or not _deserves_trial(site, line, model):
            return _move_over(site, frame)
        is_loop, has_recurred = is_in_loop(frame.f_code, frame.f_lasti), line in site.passes
        if not is_loop and (site.loops or not site.code.co_flags & inspect.CO_OPTIMIZED):
            return None
        if is_loop:
            start = min((n for n, _ in own), default=line)
            site.passes[line] = max(site.passes.get(line, 0), start)
        seconds = time.thread_time() - (own[0][1].started if own else self._last_pass)
        trial = Trial(is_final=True)
        if not self.context.options.wait:
            prospect = self._charge(site, line, [each for _, each in own], seconds * passes)
            if prospect.parameters > budgets.PARAMETERS:
                return None
            if not prospect.is_due(frames) or (is_loop and not has_recurred):
                self.waiting = prospect
                return None
            trial = prospect.begin_trial(seconds)
        if not is_loop:
            PromotedFunction(self.context, site.code, trial)
            site.promoted[line] = trial, model
        elif has_recurred:
            lines = self._promote_loop(site, frame, trial, functools.partial(_step, site, frame))
            site.promoted.update((n, (trial, model)) for n in {line} | (site.passes.keys() & lines))
        return None

    def _charge(self, site: _Site, line: int, forwards: list[_Forward], seconds: float) -> Prospect:
        models = [each.model for each in forwards]
        model = models[0] if models else None
        prospect, known = site.prospects.get(line, (None, None))
        # A Layer that has gone may have been made for that one step.
        if prospect is None or (known != model and (known is None or known() is not None)):
            layers = {id(layer): layer for each in models if (layer := each()) is not None}
            parameters = [each for layer in layers.values() for each in parameters_of(layer)]
            if prospect is None:
                self._passes_to_watch, seconds = _ALERT_PASSES, past_warming_up(seconds)
            derivatives = self.derivatives - forwards[0].derivatives if forwards else 0
            prospect = prospect_for(f"{site.code.co_filename}:{line}", parameters, derivatives)
            site.prospects[line] = prospect, model
        prospect.spent += seconds
        return prospect

    def _site_of(self, frame: FrameType) -> _Site:
        code = _source_code(frame)
        return self._sites.get(id(code)) or self._sites.setdefault(id(code), _Site(code))

    def _promote_loop(
        self,
        site: _Site,
        frame: FrameType,
        trial: Trial,
        choose: Callable[[Source, ast.stmt], list[ast.stmt]],
    ) -> Lines:
        """``choose`` is given the innermost loop, and picks the step's statements."""
        is_function = site.code.co_flags & inspect.CO_OPTIMIZED
        try:
            if not (is_function or (site.code.co_name == "<module>" and _has_one_namespace(frame))):
                raise LookupError("it is a class body, or has locals of its own")
            loops = site.loops = site.loops or PromotedLoops(Source(site.code, frame.f_globals))
            around = loops.source.loops_around(frame.f_lineno)
            step = choose(loops.source, around[-1]) if around else []
            if not (step and loops.source.can_outline(step)):
                return range(0)
            loops.add(self.context, lines_of(step), trial)
            loops.enter(frame, lines_of(step), lines_of(around[:1]))
        except (LookupError, SyntaxError, ValueError):
            site.is_hopeless = True
            return range(0)
        return lines_of(step)


def _identity(frame: FrameType) -> tuple[int, int]:
    return id(frame), id(frame.f_code)


def _has_one_namespace(frame: FrameType) -> bool:
    return frame.f_locals is frame.f_globals


def _source_code(frame: FrameType) -> CodeType:
    loops = PromotedLoops.of(frame.f_code)
    return loops.source.code if loops else frame.f_code


def _move_over(site: _Site, frame: FrameType) -> None:
    """The function has been called again since its loop was promoted."""
    if site.loops and frame.f_code is site.code and not site.loops.is_redirected:
        site.loops.redirect_calls()
        for lines, step in site.loops.steps.items():
            around = site.loops.source.loops_around(lines.start)
            if not step.trial.is_lost and frame.f_lineno in lines_of(around[-1:]):
                site.loops.enter(frame, lines, lines_of(around[:1]))


def _deserves_trial(site: _Site, line: int, model: weakref.ref[Any] | None) -> bool:
    """That a step did not pay for one model says nothing of the next."""
    if line not in site.promoted:
        return True
    trial, tried = site.promoted[line]
    return trial.is_lost and tried != model


def _holder(frames: Sequence[FrameType], forward: list[_Call] | None) -> FrameType | None:
    """The innermost frame in which the whole history of the loss was made."""
    outward = list(frames)
    if forward:
        depth = 0
        for frame, call in zip(reversed(frames), forward):
            if call.identity != _identity(frame):
                break
            depth += 1
            if call.offset != frame.f_lasti:
                break
        outward = outward[len(outward) - depth :]
    for frame in outward:
        code = frame.f_code
        if not _is_given_history(frame) and not code.co_name.startswith("<list"):
            return frame
    return None


def _is_given_history(frame: FrameType) -> bool:
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return False
    variables = variables_of(frame)
    given = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    given += tuple(name for name in ("args", "kwargs") if name in code.co_varnames)
    # A parameter that has been assigned to says nothing of what was passed.
    kept = set(given) - assigned_names(code)
    return any(_has_history(variables.get(name)) for name in kept)


def _has_history(value: Any, depth: int = 2) -> bool:
    kind = type(value)
    if issubclass(kind, paddle.Tensor):
        return not value.is_leaf
    if not (depth and issubclass(kind, (list, tuple, dict))):
        return False
    base: Any = next(base for base in (list, tuple, dict) if issubclass(kind, base))
    items = dict.values(value) if base is dict else base.__iter__(value)
    return any(_has_history(each, depth - 1) for each, _ in zip(items, range(_LONGEST_SEARCHED)))


def _step(site: _Site, frame: FrameType, source: Source, loop: ast.stmt) -> list[ast.stmt]:
    """The statements of the loop that make up its training step, with all its backward passes."""
    is_function = site.code.co_flags & inspect.CO_OPTIMIZED
    line, variables = frame.f_lineno, variables_of(frame) if is_function else frame.f_globals
    body: Lines = lines_of(loop.body)  # type: ignore[attr-defined]
    passes = {end: start for end, start in site.passes.items() if end in body}
    passes = {n: passes[n] for n in passes if source.loops_around(n)[-1:] == [loop]}
    if any(start not in body for start in passes.values()):
        return []
    last = max([*passes, *(each for each in site.updates if each in body and each > line)])
    block, start, end = source.statements(loop, min(passes.values()), last)
    for place in reversed(range(start)):
        is_update = place == start - 1 and not site.updates.isdisjoint(lines_of([block[place]]))
        bound = names_bound_by([block[place]])
        if is_update or any(_has_history(variables.get(name)) for name in bound):
            start = place
    return block[start : end + 1]
