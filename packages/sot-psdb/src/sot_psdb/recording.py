"""Listens to the translator, and makes a report of what it hears."""

from __future__ import annotations

import contextlib
import dataclasses
import linecache
import threading
from collections.abc import Callable, Iterator
from typing import Any

from sot_core import Graph, Value, events, listen, stats, translate_afresh, wait_until_compiled
from sot_psdb.findings import Break, CapturedGraph, Fallback, Finding, Operator, Recompile
from sot_psdb.rehearsals import statement_seconds
from sot_psdb.report import Report
from sot_psdb.stopwatch import Stopwatch

_NOT_COMPILED = "no backend compiled this graph"
_END_OF_LOOP = "EXHAUSTED"
"""What follows a loop with a break in it is found by a miss, but is translated only once."""


def explain(
    fn: Callable[..., Any], backend: Any = None, *, dynamic: bool | None = None
) -> Callable[..., Report]:
    """A function that calls ``fn`` translated, and returns a report instead of the result.

    It starts with empty caches of its own. Each report covers all its calls so far, so call it
    again with other arguments to see what recompiles. The options are ``symbolic_translate``'s.
    """
    translated = translate_afresh(fn, backend, dynamic=dynamic)
    recording = Recording(getattr(fn, "__qualname__", type(fn).__qualname__))

    def explained(*args: Any, **kwargs: Any) -> Report:
        with recording.listening(threading.current_thread()):
            result = translated(*args, **kwargs)
        return dataclasses.replace(recording.report(), result=result)

    return explained


class Recording:
    def __init__(self, title: str) -> None:
        self._title = title
        self._graphs: dict[Graph, CapturedGraph] = {}
        self._breaks: dict[str, Break] = {}
        self._fallbacks: dict[Any, Fallback] = {}
        self._recompiles: list[Recompile] = []
        self._stopwatch = Stopwatch()
        self._missed: events.Missed | None = None
        self._endings: list[tuple[int, Break | Fallback]] = []
        """What was heard since the last translation, with the number of the one under way."""

    @contextlib.contextmanager
    def listening(self, thread: threading.Thread | None = None) -> Iterator[None]:
        """To one thread, or to all."""

        def listener(event: events.Event) -> None:
            if thread in (None, threading.current_thread()):
                self.hear(event)

        with listen(listener), self._stopwatch.running(is_one_call=thread is not None):
            yield

    def hear(self, event: events.Event) -> None:
        if isinstance(event, (events.Translated, events.Compiled)):
            self._stopwatch.disturb()
        if isinstance(event, events.Missed):
            self._missed = event
        elif isinstance(event, events.Broke):
            filename, lineno, _ = event.reason.location or ("", 0, "")
            found = Break(filename, lineno, event.reason, runs=0)
            self._note_ending(self._breaks.setdefault(str(event.reason), found))
        elif isinstance(event, events.FellBack):
            fallback = Fallback(*event.location, event.message, runs=0)
            self._note_ending(self._fallbacks.setdefault((event.location, event.message), fallback))
        elif isinstance(event, events.Translated):
            self._on_translated(event)
        elif isinstance(event, events.Compiled) and (graph := self._graphs.get(event.graph)):
            graph.backend, graph.code = event.backend, event.source
            self._stopwatch.profile_with(event.graph, event.profile)
            for statement, operator in zip(event.graph.statements, graph.statements):
                operator.replayed = event.replayed.get(statement)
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
        findings: list[Finding] = [*graphs, *breaks, *fallbacks, *self._recompiles]
        findings += [statement for graph in graphs for statement in graph.statements]
        filenames = [each.filename for each in findings]
        filenames += [call.filename for each in breaks for call in each.reason.chain]
        return Report(
            self._title,
            sorted(graphs, key=lambda each: -each.seconds),
            sorted(breaks, key=lambda each: -each.runs),
            sorted(fallbacks, key=lambda each: -each.runs),
            sorted(self._recompiles, key=lambda each: -each.seconds),
            {name: "".join(linecache.getlines(name)) for name in dict.fromkeys(filenames)},
            timing=self._stopwatch.timing(),
        )

    def _note_ending(self, ending: Break | Fallback) -> None:
        # A fallback that is decided at run time belongs to no translation, and is told only once.
        ending.runs += 1
        self._endings.append((stats().translations, ending))

    def _on_translated(self, event: events.Translated) -> None:
        current = stats().translations
        counted: list[Any] = [ending for number, ending in self._endings if number == current]
        for ending in counted:
            ending.runs -= 1
        missed = self._missed
        failed = missed.guards if missed and missed.location == event.location else ()
        if guards := [each for each in failed if _END_OF_LOOP not in each]:
            self._recompiles.append(Recompile(*event.location, guards, event.seconds))
        self._missed, self._endings = None, []
        timed, is_first = None, True
        if event.graph:
            graph = self._graphs[event.graph] = _describe(event, event.graph)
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


def _copies(findings: Any) -> list[Any]:
    return [dataclasses.replace(each) for each in findings]


def _describe(event: events.Translated, graph: Graph) -> CapturedGraph:
    seconds = statement_seconds(graph, event.example_inputs)
    operators = [
        Operator(s.filename, s.lineno, s.name, str(s), seconds.get(s, 0.0), _NOT_COMPILED)
        for s in graph.statements
    ]
    inputs = [
        f"{each}: {each.meta}  # {each.origin}"
        if isinstance(each, Value)
        else f"{each}: {type(each.hint).__name__}"
        for each in graph.inputs
    ]
    outputs = [each.name for each in graph.outputs]
    return CapturedGraph(*event.location, 0, "replay", inputs, operators, outputs, code="")
