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
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from sot_core import Graph
from sot_psdb import places
from sot_psdb.custody import Custody
from sot_psdb.findings import BUSY, CapturedGraph, Timing
from sot_psdb.rehearsals import Run
from sot_psdb.timers import parts_timed
from sot_psdb.watches import Samples, Watch

_WARMING_CALLS = 2
_MOST_AWAITING = 10_000
_SHORTEST_TELLING = 0.02
"""Graphs that have run for fewer seconds say nothing of the machine's load."""


class _Instant(NamedTuple):
    clock: float
    processor: float


def _now() -> _Instant:
    return _Instant(time.perf_counter(), time.thread_time())


def _since(start: _Instant) -> _Instant:
    return _Instant(time.perf_counter() - start.clock, time.thread_time() - start.processor)


class Stopwatch:
    """It times the thread that starts it."""

    def __init__(self) -> None:
        self._watches: dict[Graph, Watch] = {}
        self._samples: dict[tuple[str, Hashable], Samples] = collections.defaultdict(Samples)
        self._optimizer_graphs: set[Watch] = set()
        self._awaiting_backward: list[Watch] = []
        self._thread: threading.Thread | None = None
        self._part: str | None = None
        """What is being timed. Whatever happens inside it is part of it."""
        self._current: Watch | None = None
        self._last: Hashable = None
        self._gap_start: _Instant | None = None
        self.in_graphs = self.steady_in_graphs = self._in_graphs_by_the_clock = 0.0
        """Seconds so far. The steady ones leave out each graph's first run, which is checked."""
        self._is_held_up = self._is_one_call = False
        self._disturbances = 0
        self.custody = Custody()

    @contextlib.contextmanager
    def running(self, *, is_one_call: bool) -> Iterator[None]:
        """A script's time before its first graph and after its last is no part of a step."""
        self._thread, self._last = threading.current_thread(), None
        self._is_one_call = is_one_call
        self._gap_start = _now() if is_one_call else None
        with parts_timed(self):
            yield
        if is_one_call:
            self._end_gap("return")

    def disturb(self) -> None:
        """What is being timed has been held up, as by a translation."""
        self._gap_start = None
        self._disturbances += 1

    def watch(self, graph: Graph, finding: CapturedGraph) -> Callable[[Run], Run]:
        """The result makes a run of the graph a timed one."""
        watch = self._watches[graph] = Watch(graph, finding)
        return lambda run: functools.partial(self._run, watch, run)

    def profile_with(self, graph: Graph, profile: Callable[..., Any] | None) -> None:
        """At its next run, which brings the inputs."""
        self._watches[graph].profile = profile

    def note_replay(self, operators: set[int], seconds: float) -> None:
        """Unless what was replayed also calls compiled code, it is a part of the running graph."""
        watch = self._current
        if watch and operators <= watch.operators and threading.current_thread() is self._thread:
            watch.replayed += seconds

    def _run(self, watch: Watch, run: Run, *inputs: Any) -> Any:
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
        if threading.current_thread() is not self._thread:
            return function(*args, **kwargs)
        with self.custody.backward_pass() if part == "backward" else contextlib.nullcontext():
            return self._time(part, function, args, kwargs)

    def _time(self, part: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._part or _is_called_for_our_ends():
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
