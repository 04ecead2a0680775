"""Keeps whole translations on disk, so that a restart neither traces nor lowers."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sot_compiler import builds
from sot_core import events
from sot_core.backends.native import Plan
from sot_core.runtime.checks import compile_check
from sot_core.runtime.continuations import Continuation
from sot_core.runtime.persistence import keys
from sot_core.runtime.persistence.tables import TableReader, TableWriter
from sot_core.runtime.segments import Script
from sot_core.signals import is_from_signal
from sot_core.sir.graph import Graph
from sot_guards import Check, Guard, Source, describe

_MOST_ENTRIES = 16


class Capture(NamedTuple):
    """All that a trace leaves behind."""

    guards: list[Guard]
    implied: list[Source]
    outputs: list[Source]
    script: Script
    graph: Graph | None
    counts: dict[str, int]
    """What it adds to the counters."""

    def check(self) -> Check:
        compiler = functools.partial(compile_check, implied=set(self.implied))
        return Check(self.guards, self.outputs, compiler)


class Shelf:
    """The kept translations of one continuation, for arguments of the same classes."""

    def __init__(self, continuation: Continuation, state: Sequence[Any]) -> None:
        self._history = continuation.history
        programs = dict.fromkeys(place.program for place in continuation.places)
        self._given = [continuation.context, *(program.code for program in programs)]
        classes = [describe(type(each)) for each in state]
        self._key = keys.place_of(continuation), classes, keys.circumstances(continuation)

    def find(self, state: Sequence[Any]) -> tuple[Capture, Check, Plan] | None:
        """Of those that fit, the one with the most free sizes."""
        # A listener is to hear of each break, and of the line behind each compiled step.
        entries = [] if events.has_listeners() else self._index()
        for _, digest in sorted(entries, key=lambda entry: -entry[0]):
            with _unless_it_fails():
                table = builds.remembers("translation", digest) or b""
                capture, plan, seen = TableReader(self._given, state).read(table)
                if (check := capture.check()).run(state) is not None:
                    self._history.inherit(seen)
                    return capture, check, plan
        return None

    def keep(self, capture: Capture, plan: Plan) -> Iterator[None]:
        """Pauses now and then."""
        assert capture.graph
        with _unless_it_fails():
            writer = TableWriter(self._given)
            for item in (*capture.guards, *capture.graph.statements, *plan.nodes()):
                writer.add(item)
                yield
            writer.add([capture, plan, self._history.bequest()])
            digest = hashlib.sha256(table := writer.to_bytes()).hexdigest()
            builds.remember(table, "translation", digest)
            entries = [(len(capture.graph.size_symbols()), digest)]
            entries += [entry for entry in self._index() if entry[1] != digest]
            builds.remember(json.dumps(entries[:_MOST_ENTRIES]).encode(), "shelf", self._key)

    def _index(self) -> list[Any]:
        """Each entry's count of free sizes, and its digest. The newest comes first."""
        return list(json.loads(builds.remembers("shelf", self._key) or b"[]"))


@contextlib.contextmanager
def _unless_it_fails() -> Iterator[None]:
    """What cannot be written or does not fit, whatever the cause, is simply translated again."""
    try:
        yield
    except Exception as error:
        if is_from_signal(error):
            raise
