"""Listens to the translator, and makes a report of what it hears."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import linecache
import math
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import paddle

from sot_core import (
    Graph,
    Statement,
    Value,
    create_predictor,
    events,
    listen,
    stats,
    translate_afresh,
    wait_until_compiled,
)
from sot_core.reasons import Location
from sot_psdb import places
from sot_psdb.advice import advise
from sot_psdb.findings import Break, CapturedGraph, Fallback, Finding, Operator, Recompile
from sot_psdb.losses import uncaptured
from sot_psdb.report import Report
from sot_psdb.sampling import Sampler
from sot_psdb.stopwatch import Stopwatch

_NOT_COMPILED = "no backend compiled this graph"
_END_OF_LOOP = "EXHAUSTED"
"""What follows a loop with a break in it is found by a miss, but is translated only once."""
_FIRST_STEP = re.compile(
    r"_learning_rate_map|_already_create_accumulator|_accumulators|is to autograd|\.grad is "
)
"""The first step makes the gradients and the optimizer's state, and nobody can change that."""
_TOO_SMALL = "MIN_GRAPH_SIZE"


def explain(fn: Any, backend: Any = None, *, dynamic: bool | None = None) -> Callable[..., Report]:
    """A function that calls ``fn`` translated, and returns a report instead of the result.

    It starts with empty caches of its own. Each report covers all its calls so far, so call it
    again with other arguments to see what recompiles. The options are ``symbolic_translate``'s.

    Given a ``paddle.inference.Config``, it explains a predictor, and takes that model's inputs.
    """
    translated: Callable[..., Any]
    if isinstance(fn, paddle.inference.Config):
        translated = _predicting(fn, backend=backend or "auto", dynamic=dynamic)
        recording = Recording(os.path.basename(fn.prog_file()) or "a predictor")
    else:
        translated = translate_afresh(fn, backend, dynamic=dynamic)
        recording = Recording(getattr(fn, "__qualname__", type(fn).__qualname__))

    def explained(*args: Any, **kwargs: Any) -> Report:
        with recording.listening(threading.current_thread()):
            result = translated(*args, **kwargs)
        return dataclasses.replace(recording.report(), result=result)

    return explained


def _predicting(config: Any, **options: Any) -> Callable[..., Any]:
    """The predictor is made in the first call, since that is when it is translated."""
    predictor = functools.cache(lambda: create_predictor(config, wait=True, **options))
    return lambda *inputs: predictor().run([paddle.to_tensor(each) for each in inputs])


class Recording:
    def __init__(self, title: str) -> None:
        self._title = title
        self._graphs: dict[Graph, CapturedGraph] = {}
        self._breaks: dict[str, Break] = {}
        self._fallbacks: dict[Any, Fallback] = {}
        self._recompiles: list[Recompile] = []
        self._stopwatch = Stopwatch()
        self._sampler = Sampler(self._stopwatch)
        self._untranslated_callers: dict[Graph, str] = {}
        """For a Layer's graph, the Layer whose ``forward`` called it eagerly."""
        self._captured_lines: set[tuple[str, int]] = set()
        self._missed: events.Missed | None = None
        self._endings: list[tuple[int, Break | Fallback]] = []
        """What was heard since the last translation, with the number of the one under way."""

    @contextlib.contextmanager
    def listening(self, thread: threading.Thread | None = None) -> Iterator[None]:
        """To one thread, or to all."""

        def listener(event: events.Event) -> None:
            if thread in (None, threading.current_thread()):
                self.hear(event)

        timed = self._stopwatch.running(is_one_call=thread is not None)
        with listen(listener), timed, self._sampler.running():
            yield

    def hear(self, event: events.Event) -> None:
        if isinstance(event, (events.Translated, events.Compiled)):
            self._stopwatch.disturb()
        if isinstance(event, events.Missed):
            self._missed = event
        elif isinstance(event, events.Broke):
            filename, lineno, _ = _recognisable(event.reason.location or Location("", 0, ""))
            found = Break(filename, lineno, event.reason, runs=0)
            self._note_ending(self._breaks.setdefault(str(event.reason), found))
        elif isinstance(event, events.FellBack):
            fallback = Fallback(*_recognisable(event.location), event.message, runs=0)
            self._note_ending(self._fallbacks.setdefault((event.location, event.message), fallback))
        elif isinstance(event, events.Translated):
            self._on_translated(event)
        elif isinstance(event, events.Compiled) and (graph := self._graphs.get(event.graph)):
            graph.backend, graph.code = event.backend, event.source
            graph.is_frozen = event.is_frozen
            self._stopwatch.profile_with(event.graph, event.profile)
            for statement, operator in zip(event.graph.statements, graph.statements):
                operator.replayed = event.replayed.get(statement)
                caller = self._untranslated_callers.get(event.graph)
                if caller and _TOO_SMALL in (operator.replayed or ""):
                    operator.replayed = f"it is a graph of its own, as {caller} is not translated"
        elif isinstance(event, events.Demoted) and (graph := self._graphs.get(event.graph)):
            graph.backend = "replay"
            for operator in graph.statements:
                operator.replayed = f"the {event.backend} backend failed: {event.message}"

    def report(self) -> Report:
        """A snapshot, which later calls leave as it is."""
        graphs = [
            dataclasses.replace(each, statements=_copies(each.statements))
            for each in self._graphs.values()
        ]
        breaks, fallbacks = _copies(self._breaks.values()), _copies(self._fallbacks.values())
        activities, seconds = self._sampler.activities, self._sampler.seconds
        outside = uncaptured(
            activities, seconds, breaks, fallbacks, translates_all=_translates_all()
        )
        findings: list[Finding] = [*outside, *graphs, *breaks, *fallbacks, *self._recompiles]
        findings += [statement for graph in graphs for statement in graph.statements]
        filenames = [each.filename for each in findings]
        filenames += [call.filename for each in breaks for call in each.reason.chain]
        return Report(
            self._title,
            sorted(graphs, key=lambda each: -each.seconds),
            sorted(breaks, key=lambda each: -each.runs),
            sorted(fallbacks, key=lambda each: -each.runs),
            sorted(self._recompiles, key=lambda each: -each.seconds),
            {name: _source(name) for name in sorted(dict.fromkeys(filenames), key=_is_a_librarys)},
            timing=self._stopwatch.timing(),
            uncaptured=outside,
            advice=advise(graphs, outside, seconds),
        )

    def _note_ending(self, ending: Break | Fallback) -> None:
        # A fallback that is decided at run time belongs to no translation, and is told only once.
        ending.runs += 1
        self._endings.append((stats().translations, ending))

    def _note_lines(self, event: events.Translated, graph: CapturedGraph) -> None:
        """The launcher watches a step run eagerly before it translates it. That is warming up."""
        lines = {(each.filename, each.lineno) for each in graph.statements}
        if _translates_all():
            self._sampler.forget(lines - self._captured_lines)
        self._captured_lines |= lines
        caller = next(places.programs_frames(places.stack_of(sys._getframe())), None)
        if caller and (line := places.location_of(caller)[:2]) == event.location[:2]:
            self._sampler.step_lines.add(line)

    def _on_translated(self, event: events.Translated) -> None:
        current = stats().translations
        counted: list[Any] = [ending for number, ending in self._endings if number == current]
        for ending in counted:
            ending.runs -= 1
        missed = self._missed
        failed = missed.guards if missed and missed.location == event.location else ()
        location = _recognisable(event.location)
        location = location._replace(name=places.title_of(location))
        if guards := [g for g in failed if not (_END_OF_LOOP in g or _FIRST_STEP.search(g))]:
            self._recompiles.append(Recompile(*location, guards, event.seconds))
        self._missed, self._endings = None, []
        timed, is_first = None, True
        if event.graph:
            graph = self._graphs[event.graph] = _describe(event.graph, location)
            if caller := _eager_forward():
                self._untranslated_callers[event.graph] = caller
            self._note_lines(event, graph)
            counted.append(graph)
            timed = self._stopwatch.watch(event.graph, graph)

        def on_run() -> Any:
            nonlocal is_first
            if is_first:
                # Or else a short script would be over before there was anything to measure.
                is_first = False
                wait_until_compiled()
            for each in counted:
                each.runs += 1
            return timed

        event.on_run.append(on_run)


def _translates_all() -> bool:
    """`install(everything=True)` wraps this method."""
    return hasattr(paddle.nn.Layer.__call__, "__wrapped__")


def _copies(findings: Any) -> list[Any]:
    return [dataclasses.replace(each) for each in findings]


def _recognisable(location: Location) -> Location:
    """For a place inside Paddle or a saved model, the program's line that has led there."""
    frames = places.stack_of(sys._getframe())
    caller = next(places.programs_frames(frames), None)
    if not (caller and places.is_plumbing(location.filename)):
        return location
    name = places.callee_of(frames) or location.name
    if places.is_saved_model(location.filename):
        name = os.path.join(*location.filename.split(os.sep)[-2:])
    return places.location_of(caller)._replace(name=name)


def _eager_forward() -> str:
    """The name of the ``forward`` that CPython is running around this translation, if any."""
    caller = next(places.programs_frames(places.stack_of(sys._getframe())), None)
    return f"{layer}.forward" if caller and (layer := places.layer_of(caller)) else ""


def _source(filename: str) -> str:
    return "" if places.is_saved_model(filename) else "".join(linecache.getlines(filename))


def _is_a_librarys(filename: str) -> bool:
    return bool(places.library_of(filename))


def _describe(graph: Graph, location: Location) -> CapturedGraph:
    operators = []
    for each in graph.statements:
        line = location[:2] if places.is_plumbing(each.filename) else (each.filename, each.lineno)
        operators.append(Operator(*line, each.name, str(each), 0.0, _NOT_COMPILED))
    inputs = [
        f"{each}: {each.meta}  # {each.origin}"
        if isinstance(each, Value)
        else f"{each}: {type(each.hint).__name__}"
        for each in graph.inputs
    ]
    outputs = [each.name for each in graph.outputs]
    weights = [each.meta for each in graph.inputs if isinstance(each, Value) and each.is_weight]
    return CapturedGraph(
        *(*location, 0, "replay", inputs, operators, outputs),
        code="",
        trains=any(map(_trains, graph.statements)),
        weight_bytes=sum(4 * math.prod(each.shape) for each in weights if each.dtype == "float32"),
    )


def _trains(statement: Statement) -> bool:
    has_gradient = not all(each.meta.stop_gradient for each in statement.outputs)
    writes_weight = any(each.storage.is_weight for each in statement.mutates)
    return writes_weight or (has_gradient and statement.grad_enabled)
