"""The time of one graph: what its runs take, and what they would take in eager mode."""

from __future__ import annotations

import collections
import functools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sot_core import Graph
from sot_psdb import rehearsals
from sot_psdb.findings import CapturedGraph
from sot_psdb.rehearsals import Run

_SAMPLES_KEPT = 255
_MUCH_LONGER = 4
"""A run that takes so many times longer than all before it has inputs that tell more."""


class Samples:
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


class Watch:
    """What is known of one graph's time."""

    def __init__(self, graph: Graph, finding: CapturedGraph) -> None:
        self.graph, self.finding = graph, finding
        self.operators = operators_of(graph)
        self.runs = Samples()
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


def operators_of(graph: Graph) -> set[int]:
    return {id(each.function) for each in graph.statements}
