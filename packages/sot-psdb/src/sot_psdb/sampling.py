"""Finds the work that runs outside the graphs, by looking at the program's stack now and then.

No event tells of code that was never translated. Samples are weighed by the thread's processor
time, so a busy machine does not distort their shares. The stopwatch knows the time in graphs
exactly, and the samples only share out the rest.
"""

from __future__ import annotations

import collections
import contextlib
import linecache
import re
import sys
import threading
import time
from collections.abc import Callable, Container, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import paddle

from sot_core.reasons import Location
from sot_psdb import places
from sot_psdb.stopwatch import Stopwatch

_INTERVAL = 0.004
_NAMES = re.compile(r"(?<![\w.])[A-Za-z_][\w.]*")
_SWITCH_INTERVAL = 1e-4
"""A sample waits for the GIL. With the usual 5 ms, it would fall on the next call that frees it."""
_LOADING = ("/paddle/io/", "/paddle/vision/datasets/", "/paddle/vision/transforms/")
_RELAYS = ("sot_core.launcher", "sot_psdb.stopwatch", "sot_psdb.timers")
"""Our modules whose frames only pass a call on to Paddle's compiled code."""

_Sample = dict[FrameType, Location]
"""A stack, innermost first. The program runs on while it is studied, so its lines are noted."""


class Activity(NamedTuple):
    """What the program was doing."""

    kind: str
    """"layer", "operators", "backward", "optimizer", "predictor", "data" or "python"."""
    name: str
    """Of the Layer or the optimizer."""
    line: Location
    """The program's or a library's line that does it."""
    stack: tuple[Location, ...]
    """The program's frames, innermost first, among which a break or a fallback may be."""

    @property
    def users_line(self) -> Location | None:
        """The innermost one that is in no library."""
        return next((each for each in self.stack if not places.library_of(each.filename)), None)


class Sampler:
    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch
        self.activities: dict[Activity, float] = collections.defaultdict(float)
        """The seconds of each."""
        self.step_lines: set[tuple[str, int]] = set()
        """Where the launcher calls a translated step, which begins in C and so has no frame."""
        self._outside = 0.0
        self._lock = threading.Lock()
        self._has_begun = False
        self._kinds: dict[tuple[CodeType, int], str] = {}
        self._since_work: dict[Activity, float] = collections.defaultdict(float)

    @property
    def seconds(self) -> float:
        """Of all the work that counts, in graphs too."""
        return self._outside + self._stopwatch.steady_in_graphs

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """It samples the thread that starts it."""
        done = threading.Event()
        arguments = threading.get_ident(), done
        thread = threading.Thread(target=self._run, args=arguments, name="sot-psdb", daemon=True)
        usual_interval = sys.getswitchinterval()
        sys.setswitchinterval(min(usual_interval, _SWITCH_INTERVAL))
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            sys.setswitchinterval(usual_interval)

    def forget(self, lines: Container[tuple[str, int]]) -> None:
        """Drops what has been seen at these lines, each a file's name and a number."""
        with self._lock:
            for activity in [each for each in self.activities if each.line[:2] in lines]:
                self._outside -= self.activities.pop(activity)

    def _run(self, target: int, done: threading.Event) -> None:
        clock, stopwatch = _clock_of(target), self._stopwatch
        last_clock, last_in_graphs = clock(), stopwatch.in_graphs
        while not done.wait(_INTERVAL):
            now, in_graphs, state = clock(), stopwatch.in_graphs, stopwatch.state()
            if state == "graph":
                continue
            innermost = sys._current_frames().get(target)
            sample = {frame: places.location_of(frame) for frame in places.stack_of(innermost)}
            seconds = max(now - last_clock - (in_graphs - last_in_graphs), 0.0)
            with self._lock:
                if in_graphs > last_in_graphs:
                    self._note_work()
                self._note(state, sample, seconds)
            last_clock, last_in_graphs = now, in_graphs
            stopwatch.custody.hold(sample)
            del innermost, sample  # They hold the program's tensors.
            stopwatch.custody.release()

    def _note(self, state: str | None, sample: _Sample, seconds: float) -> None:
        if state == "held up" or not sample or places.is_setting_up(list(sample)):
            return
        activity = self._activity(state, sample)
        # What comes before the first tensor work, or after the last, is no part of the job.
        if activity and activity.kind in ("data", "python"):
            if self._has_begun:
                self._since_work[activity] += seconds
            return
        self._note_work()
        self._outside += seconds
        if activity:
            self.activities[activity] += seconds

    def _note_work(self) -> None:
        self._has_begun = True
        for each, spent in self._since_work.items():
            self.activities[each] += spent
            self._outside += spent
        self._since_work.clear()

    def _activity(self, state: str | None, sample: _Sample) -> Activity | None:
        """``None`` for our own work: guards, side effects and compiled backward passes."""
        frames = list(sample)
        program = list(places.programs_frames(frames))
        if not program or _is_our_work(frames):
            return None
        innermost, caller, name = frames[0], program[0], ""
        is_in_paddle = places.library_of(innermost.f_code.co_filename) == "paddle"
        if not (state or is_in_paddle) and sample[caller][:2] in self.step_lines:
            return None
        if state in ("backward", "optimizer"):
            kind, name = state, places.callee_of(frames) if state == "optimizer" else ""
        elif any(each in frame.f_code.co_filename for frame in frames for each in _LOADING):
            kind = "data"
        elif layer := _outermost_layer(frames):
            kind, name = "layer", places.layer_of(layer)
            caller = next(places.programs_frames(frames[frames.index(layer) + 1 :]), caller)
        elif is_in_paddle:
            # The stopwatch leaves out a step that takes a closure.
            callee = places.callee_of(frames)
            kind, name = ("optimizer", callee) if callee.endswith(".step") else ("operators", "")
        else:
            kind = self._kind_of_line(caller, sample[caller]) if caller is innermost else "python"
        return Activity(kind, name, sample[caller], tuple(sample[each] for each in program))

    def _kind_of_line(self, frame: FrameType, line: Location) -> str:
        """An operator such as ``+`` has no frame, so the names on its line have to tell."""
        filename, lineno, _ = line
        if (frame.f_code, lineno) not in self._kinds:
            names = _NAMES.findall(linecache.getline(filename, lineno))
            scope = {**frame.f_globals, **frame.f_locals}
            found = [each for name in names for each in _objects_along(scope, name)]
            kind = "python"
            if any(type(each) is paddle.inference.Predictor for each in found):
                kind = "predictor"
            elif any(each is paddle or issubclass(type(each), paddle.Tensor) for each in found):
                kind = "operators"
            self._kinds[frame.f_code, lineno] = kind
        return self._kinds[frame.f_code, lineno]


def _clock_of(thread: int) -> Callable[[], float]:
    if not hasattr(time, "pthread_getcpuclockid"):
        return time.perf_counter
    clock = time.pthread_getcpuclockid(thread)
    return lambda: time.clock_gettime(clock)


def _is_our_work(frames: Sequence[FrameType]) -> bool:
    if places.takes_higher_gradient(frames):
        return False
    is_relay = places.module_of(frames[0]).startswith(_RELAYS)
    return (places.is_ours(frames[0]) and not is_relay) or places.serves_a_graph(frames)


def _outermost_layer(frames: Sequence[FrameType]) -> FrameType | None:
    """Among those that run eagerly. A break's callers are only stubs, which have no variables."""
    return next((frame for frame in reversed(frames) if places.layer_of(frame)), None)


def _objects_along(scope: dict[str, Any], dotted: str) -> Iterator[Any]:
    """For ``a.b.c``, as many of ``a``, ``a.b`` and ``a.b.c`` as are there without running code."""
    for name in dotted.split("."):
        if name not in scope:
            return
        yield (found := scope[name])
        try:
            scope = object.__getattribute__(found, "__dict__")
        except AttributeError:
            return
