"""Splits a program's time into its parts, and finds what the same work takes in eager mode.

Graphs, backward passes and optimizer steps are timed as they run, and so are the gaps between them.
Each counts with its median, which leaves warming up out. Eager's time differs only in the graphs,
each of which is timed both ways on the same inputs.

Times are the thread's processor time. The gaps may hold waiting for data, so they go by the clock,
unless the graphs show that the machine is busy with other work.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import statistics
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import paddle
from paddle.base import core

from sot_core import Graph, translates
from sot_psdb import places, rehearsals
from sot_psdb.findings import BUSY, CapturedGraph, Timing
from sot_psdb.rehearsals import Run

_SAMPLES_KEPT = 255
_WARMING_CALLS = 2
_MUCH_LONGER = 4
"""A run that takes so many times longer than all before it has inputs that tell more."""
_MOST_AWAITING = 10_000
_SHORTEST_TELLING = 0.02
"""Graphs that have run for fewer seconds say nothing of the machine's load."""
_running: list[Stopwatch] = []


class _Instant(NamedTuple):
    clock: float
    processor: float


def _now() -> _Instant:
    return _Instant(time.perf_counter(), time.thread_time())


def _since(start: _Instant) -> _Instant:
    return _Instant(time.perf_counter() - start.clock, time.thread_time() - start.processor)


class _Samples:
    def __init__(self) -> None:
        self.count = 0
        self.seconds: collections.deque[float] = collections.deque(maxlen=_SAMPLES_KEPT)

    def add(self, seconds: float | None) -> None:
        """``None`` for one that happened, but whose time says nothing."""
        self.count += 1
        if seconds is not None:
            self.seconds.append(seconds)

    def total(self, default: float = 0.0) -> float:
        return self.count * (statistics.median_low(self.seconds) if self.seconds else default)


@dataclass
class _Rehearsed:
    """The seconds of one pass, as it runs now and in eager mode."""

    translated: float
    eager: float


class _Watch:
    """What is known of one graph's time."""

    def __init__(self, graph: Graph, finding: CapturedGraph) -> None:
        self.graph, self.finding = graph, finding
        self.operators = _operators(graph)
        self.runs = _Samples()
        self.replayed = 0.0
        """The seconds of its timed runs that went to a replay which was decided at run time."""
        self.timed = 0.0
        self.profile: Callable[..., Any] | None = None
        """What times its compiled steps."""
        self.is_profiled = False
        self.longest = 0.0
        self.backward_passes = 0
        self.roots: set[int] = set()
        """The outputs that the program's own backward pass has reached."""
        self.passes: dict[bool, _Rehearsed | None] = {}
        """By whether it is the backward one."""

    def rehearse(self, run: Run, inputs: Sequence[Any]) -> bool:
        """Says if there was a pass to time. The backward one waits until the program has run it."""
        missing = {False, bool(self.backward_passes and self.roots)} - self.passes.keys()
        if False in missing:
            seconds = rehearsals.statement_seconds(self.graph, inputs)
            for statement, operator in zip(self.graph.statements, self.finding.statements):
                operator.seconds = seconds.get(statement, 0.0)
        for backward in sorted(missing):
            self.passes[backward] = None
            if rehearsals.can_repeat(self.graph):
                roots = self.roots if backward else ()
                time_of = functools.partial(rehearsals.pass_seconds, inputs=inputs, roots=roots)
                eager = time_of(self.graph, self.graph.replay)
                translated = time_of(self.graph, run) if self.is_compiled else eager
                if eager and translated:
                    self.passes[backward] = _Rehearsed(translated, eager)
        profile = None if self.is_profiled else self.profile
        self.is_profiled = self.profile is not None
        if profile and rehearsals.can_repeat(self.graph):
            self.finding.steps = rehearsals.profile(
                self.graph, self.finding.statements, profile, inputs
            )
        return bool(missing or profile)

    def note_run(self, seconds: float) -> None:
        """Libraries often warm a model up on a tiny input, which must not stand for the rest."""
        self.timed += seconds
        self.finding.translated_seconds += seconds if self.runs.count else 0.0
        self.runs.add(seconds if self.runs.count else None)
        rehearsed = self.passes.get(False)
        if rehearsed and seconds > _MUCH_LONGER * max(rehearsed.translated, self.longest, 1e-3):
            self.longest, self.is_profiled = seconds, False
            self.passes.clear()

    def follow(self, outputs: Sequence[Any]) -> None:
        """An output that only steers a branch has a gradient which eager would never compute."""
        if self.backward_passes:
            return
        for index, output in enumerate(outputs):
            if not (output.stop_gradient or output.is_leaf):
                output.register_hook(functools.partial(self._reach, index))

    def _reach(self, index: int, gradient: Any) -> None:
        if gradient is not None and gradient._is_initialized() and (gradient != 0).any():
            self.roots.add(index)

    @property
    def is_compiled(self) -> bool:
        return not all(each.replayed for each in self.finding.statements)

    def split(self) -> tuple[float, float, float]:
        """Its seconds in compiled code and in replayed operators; and those that it saves."""
        forward, backward = self.passes.get(False), self.passes.get(True)
        statements = self.finding.statements
        eager = sum(each.seconds for each in statements)
        total = self.runs.total(forward.translated if forward else eager)
        if not self.is_compiled:
            return 0.0, total, 0.0
        left_out = sum(each.seconds for each in statements if each.replayed)
        share = min(left_out / (forward.translated if forward else eager or 1.0), 1.0)
        declined = self.replayed / self.timed if self.timed else 0.0
        saved = 0.0
        if forward:
            saved += total * (1 - declined) * (forward.eager / forward.translated - 1)
        if backward:
            saved += self.backward_passes * (1 - declined) * (backward.eager - backward.translated)
        compiled = total * (1 - declined) * (1 - share)
        return compiled, total - compiled, saved


class Stopwatch:
    """It times the thread that starts it."""

    def __init__(self) -> None:
        self._watches: dict[Graph, _Watch] = {}
        self._samples: dict[tuple[str, Hashable], _Samples] = collections.defaultdict(_Samples)
        self._optimizer_graphs: set[_Watch] = set()
        self._awaiting_backward: list[_Watch] = []
        self._thread: threading.Thread | None = None
        self._part: str | None = None
        """What is being timed. Whatever happens inside it is part of it."""
        self._current: _Watch | None = None
        self._last: Hashable = None
        self._gap_start: _Instant | None = None
        self.in_graphs = self.steady_in_graphs = self._in_graphs_by_the_clock = 0.0
        """Seconds so far. The steady ones leave out each graph's first run, which is checked."""
        self._is_held_up = self._is_one_call = False
        self._disturbances = 0

    @contextlib.contextmanager
    def running(self, *, is_one_call: bool) -> Iterator[None]:
        """A script's time before its first graph and after its last is no part of a step."""
        self._thread, self._last = threading.current_thread(), None
        self._is_one_call = is_one_call
        self._gap_start = _now() if is_one_call else None
        with _parts_timed(self):
            yield
        if is_one_call:
            self._end_gap("return")

    def disturb(self) -> None:
        """What is being timed has been held up, as by a translation."""
        self._gap_start = None
        self._disturbances += 1

    def watch(self, graph: Graph, finding: CapturedGraph) -> Callable[[Run], Run]:
        """The result makes a run of the graph a timed one."""
        watch = self._watches[graph] = _Watch(graph, finding)
        return lambda run: functools.partial(self._run, watch, run)

    def profile_with(self, graph: Graph, profile: Callable[..., Any] | None) -> None:
        """At its next run, which brings the inputs."""
        self._watches[graph].profile = profile

    def note_replay(self, operators: set[int], seconds: float) -> None:
        """Unless what was replayed also calls compiled code, it is a part of the running graph."""
        watch = self._current
        if watch and operators <= watch.operators and threading.current_thread() is self._thread:
            watch.replayed += seconds

    def _run(self, watch: _Watch, run: Run, *inputs: Any) -> Any:
        if threading.current_thread() is not self._thread:
            return run(*inputs)
        outer, replayed = self._part, watch.replayed
        if outer is None:
            self._end_gap(watch)
        self._part, self._current = outer or "graph", watch
        try:
            self._is_held_up = True
            self._disturbances += watch.rehearse(run, inputs)
            self._is_held_up = False
            watch.replayed, started = replayed, _now()
            outputs = run(*inputs)
            clock, seconds = _since(started)
            self.in_graphs += seconds
            self._in_graphs_by_the_clock += clock
            if watch.runs.count:
                self.steady_in_graphs += seconds
        finally:
            self._part, self._current, self._is_held_up = outer, None, False
        watch.note_run(seconds)
        watch.follow(outputs)
        if outer:
            self._optimizer_graphs.add(watch)
        else:
            self._last, self._gap_start = watch, _now()
        if any(not each.meta.stop_gradient for each in watch.graph.outputs):
            self._awaiting_backward.append(watch)
            del self._awaiting_backward[:-_MOST_AWAITING]
        return outputs

    def time(self, part: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._part or threading.current_thread() is not self._thread:
            return function(*args, **kwargs)
        if _is_called_for_our_ends():
            return function(*args, **kwargs)
        if part == "optimizer" and any(map(callable, [*args[1:], *kwargs.values()])):
            # Its closure holds the forward and the backward pass, which are parts of their own.
            return function(*args, **kwargs)
        key = part, (function, self._last)
        self._end_gap(key)
        # Paddle sets its kernels up, and an optimizer its state, in the first calls.
        is_warming = self._is_held_up = self._samples[key].count < _WARMING_CALLS
        self._part, disturbances, started = part, self._disturbances, _now()
        try:
            return function(*args, **kwargs)
        finally:
            self._part, self._last, self._gap_start = None, function, _now()
            self._is_held_up = False
            is_steady = disturbances == self._disturbances and (self._is_one_call or not is_warming)
            self._samples[key].add(_since(started).processor if is_steady else None)
            while part == "backward" and self._awaiting_backward:
                self._awaiting_backward.pop().backward_passes += 1

    def _end_gap(self, following: Hashable) -> None:
        gap = _since(self._gap_start) if self._gap_start else (None, None)
        for part, seconds in zip(("python by the clock", "python"), gap):
            self._samples[part, (self._last, following)].add(seconds)

    def state(self) -> str | None:
        """What the thread is at, for a sampler."""
        if self._is_held_up:
            return "held up"
        return "graph" if self._current else self._part

    def timing(self) -> Timing | None:
        parts = dict.fromkeys(("compiled", "replayed", "backward", "optimizer", "python"), 0.0)
        parts["python by the clock"] = 0.0
        for (part, _), samples in self._samples.items():
            parts[part] += samples.total()
        by_the_clock = parts.pop("python by the clock")
        clock, processor = self._in_graphs_by_the_clock, self.in_graphs
        load = max(clock / processor, 1.0) if processor > _SHORTEST_TELLING else 1.0
        if load <= BUSY:
            parts["python"] = by_the_clock
        saved = 0.0
        for watch in self._watches.values():
            compiled, replayed, gain = watch.split()
            saved += gain
            if watch not in self._optimizer_graphs:
                parts["compiled"] += compiled
                parts["replayed"] += replayed
        total = sum(parts.values())
        if not (total and self._watches):
            return None
        return Timing(eager=max(total + saved, parts["python"]), load=load, **parts)


def _is_called_for_our_ends() -> bool:
    frames = places.stack_of(sys._getframe(1))
    return places.serves_a_graph(frames) or places.is_setting_up(frames)


@contextlib.contextmanager
def _parts_timed(stopwatch: Stopwatch) -> Iterator[None]:
    methods = [("backward", core.eager, name) for name in ("run_backward", "run_partial_grad")]
    for cls in _family(paddle.optimizer.Optimizer):
        own = [name for name in places.OPTIMIZER_METHODS if name in vars(cls)]
        methods += [("optimizer", cls, name) for name in own]
    with contextlib.ExitStack() as undo:
        if not _running:
            for part, owner, name in methods:
                original = vars(owner)[name]
                undo.callback(setattr, owner, name, original)
                setattr(owner, name, _timed(part, original))
            undo.callback(setattr, Graph, "replay", _REPLAY)
            Graph.replay = _TIMED_REPLAY  # type: ignore[assignment]
        _running.append(stopwatch)
        undo.callback(_running.remove, stopwatch)
        yield


@functools.lru_cache(maxsize=256)
def _timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """The same one each time, so that guards go on holding. Translated code looks through it."""

    @functools.wraps(function)
    def timed(*args: Any, **kwargs: Any) -> Any:
        if not _running:
            return function(*args, **kwargs)
        return _running[-1].time(part, function, args, kwargs)

    translates(timed)(lambda translation, /, *a, **k: translation.call(function, *a, **k))
    return timed


def _timed_replay(graph: Graph) -> Run:
    """A backend may decide at run time to replay a graph, or a piece of it."""
    replay, operators = _REPLAY.func(graph), _operators(graph)

    def timed(*inputs: Any) -> Any:
        started = time.thread_time()
        outputs = replay(*inputs)
        if _running:
            _running[-1].note_replay(operators, time.thread_time() - started)
        return outputs

    return timed


_REPLAY = vars(Graph)["replay"]
_TIMED_REPLAY = functools.cached_property(_timed_replay)
_TIMED_REPLAY.__set_name__(Graph, "replay")


def _operators(graph: Graph) -> set[int]:
    return {id(each.function) for each in graph.statements}


def _family(cls: Any) -> dict[type, None]:
    return dict.fromkeys(
        [cls, *(each for child in cls.__subclasses__() for each in _family(child))]
    )
