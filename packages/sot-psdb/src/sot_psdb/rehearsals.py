"""Times a graph on stand-ins for its inputs, so that the program notices nothing.

Times are this thread's processor time, which other work on the machine does not add to.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import paddle

from sot_core import Graph, Statement
from sot_psdb.findings import CompiledStep, Operator

Run = Callable[..., Sequence[Any]]

_TIMINGS = 3


def can_repeat(graph: Graph) -> bool:
    return all(map(_can_repeat, graph.statements))


def _can_repeat(statement: Statement) -> bool:
    """What only looks at its arguments, such as a print, must not happen once more."""
    return bool(statement.outputs) or not statement.is_opaque


def statement_seconds(graph: Graph, inputs: Sequence[Any]) -> dict[Statement, float]:
    """The least that each statement took in eager mode."""
    seconds: dict[Statement, float] = {}

    def timed(statement: Statement) -> Statement:
        def function(*args: Any, **kwargs: Any) -> Any:
            started = time.thread_time()
            result = statement.function(*args, **kwargs)
            elapsed = time.thread_time() - started
            seconds[statement] = min(seconds.get(statement, math.inf), elapsed)
            return result

        return dataclasses.replace(statement, function=function)

    kept = filter(_can_repeat, graph.statements)
    replay = dataclasses.replace(graph, statements=tuple(map(timed, kept))).replay
    pass_seconds(graph, replay, inputs)
    return seconds


def profile(
    graph: Graph, operators: Sequence[Operator], measure: Callable[..., Any], inputs: Sequence[Any]
) -> list[CompiledStep]:
    """``measure`` is the backend's. It has to build code, and without that there is no profile."""
    places = {statement: place for place, statement in enumerate(graph.statements)}
    steps = []
    with contextlib.suppress(Exception), graph.rehearsal(inputs) as stand_ins:
        for step in measure(*stand_ins):
            own = sorted(places[each] for each in step.statements if each in places)
            first = operators[own[0] if own else 0]
            # More than all of it means that other work held up the measuring of the peak.
            figures = (
                step.seconds,
                step.flops,
                step.peak_share if (step.peak_share or 0) <= 1 else None,
            )
            rounding = step.arithmetic, step.weights, step.error
            steps.append(
                CompiledStep(first.filename, first.lineno, step.name, *figures, own, *rounding)
            )
    return steps


def pass_seconds(
    graph: Graph, run: Run, inputs: Sequence[Any], roots: Collection[int] = ()
) -> float | None:
    """The least that a forward pass took; or with ``roots``, a backward one from those outputs."""
    found = []
    # An error is the program's own, and the real run is about to raise it.
    with contextlib.suppress(Exception):
        for _ in range(_TIMINGS):
            with graph.rehearsal(inputs) as stand_ins:
                started = time.thread_time()
                outputs = run(*stand_ins)
                if starts := [outputs[index] for index in roots]:
                    seeds = [paddle.ones_like(each) for each in starts]
                    started = time.thread_time()
                    paddle.autograd.backward(starts, seeds)
                found.append(time.thread_time() - started)
    return min(found, default=None)
