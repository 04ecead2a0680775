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
from sot_core.runtime.continuations import Context
from sot_core.runtime.investment import Trial

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_RECURRING = 3
_MOST_FORWARDS = 256
_LONGEST_SEARCHED = 16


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
    is_hopeless: bool = False


class StepFinder:
    def __init__(self, context: Context) -> None:
        self.context = context
        self._sites: dict[int, _Site] = {}
        self._local = threading.local()
        self._inferences: collections.Counter[tuple[int, int]] = collections.Counter()

    @property
    def _forwards(self) -> collections.deque[_Forward]:
        """This thread's, since its last backward pass."""
        return vars(self._local).setdefault("calls", collections.deque(maxlen=_MOST_FORWARDS))

    def note_forward(self, layer: Any, frames: Sequence[FrameType]) -> None:
        stack = [_Call(_identity(each), each.f_lasti, each.f_lineno) for each in reversed(frames)]
        self._forwards.append(_Forward(stack, time.perf_counter(), weakref.ref(layer)))

    def note_inference(self, frame: FrameType) -> None:
        """The frame is calling a model, and no backward pass will follow."""
        code = frame.f_code
        if code.co_flags & _SUSPENDS:
            return
        self._inferences[id(code), frame.f_lasti] += 1
        if self._inferences[id(code), frame.f_lasti] != _RECURRING:
            return
        site, line = self._site_of(frame), frame.f_lineno
        if not (site.is_hopeless or line in site.promoted) and is_in_loop(code, frame.f_lasti):
            trial = Trial(is_final=self.context.options.wait)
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
        forwards = list(self._forwards)
        self._forwards.clear()
        frame = _holder(frames, forwards[-1].stack if forwards else None)
        if frame is None or frame.f_code.co_flags & _SUSPENDS:
            return
        site, line = self._site_of(frame), frame.f_lineno
        code = site.code
        own = [
            (call.line, each)
            for each in forwards
            for call in each.stack
            if call.identity == _identity(frame) and call.line <= line
        ]
        model = own[0][1].model if own else None
        if site.is_hopeless or not _deserves_trial(site, line, model):
            return
        seconds = time.perf_counter() - own[0][1].started if own else 0.0
        trial = Trial(seconds, is_final=self.context.options.wait)
        if not is_in_loop(frame.f_code, frame.f_lasti):
            if code.co_flags & inspect.CO_OPTIMIZED and not site.loops:
                PromotedFunction(self.context, code, trial)
                site.promoted[line] = trial, model
            return
        has_recurred = line in site.passes
        site.passes[line] = max(site.passes.get(line, 0), min((n for n, _ in own), default=line))
        if has_recurred:
            lines = self._promote_loop(site, frame, trial, functools.partial(_step, site, frame))
            site.promoted.update((n, (trial, model)) for n in {line} | (site.passes.keys() & lines))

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
