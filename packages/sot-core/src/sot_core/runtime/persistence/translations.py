"""Keeps whole translations on disk, so that a restart neither traces nor lowers."""

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import inspect
import itertools
import json
import time
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

from sot_compiler import builds
from sot_compiler.ir import symbols
from sot_core import collector, events, settings
from sot_core.backends.native import Plan
from sot_core.backends.verification import describe as describe_fault
from sot_core.errors import InnerError
from sot_core.runtime.checks import compile_check
from sot_core.runtime.continuations import Continuation
from sot_core.runtime.persistence import keys
from sot_core.runtime.persistence.identities import Misfit, Unkeepable
from sot_core.runtime.persistence.tables import TableReader, TableWriter
from sot_core.runtime.segments import Script
from sot_core.signals import is_from_signal
from sot_core.sir.graph import Graph
from sot_core.sir.names import private_names
from sot_guards import Check, Guard, Source, describe

_MOST_ENTRIES = 16
_FEWEST_STATEMENTS = 16
"""A smaller graph is translated again so quickly that no call should wait while it is kept."""
_SECONDS_AT_EXIT = 0.5
_ITEMS_BETWEEN_PAUSES = 32


class Capture(NamedTuple):
    """All that a trace leaves behind."""

    guards: list[Guard]
    implied: list[Source]
    outputs: list[Source]
    script: Script
    graph: Graph | None
    counts: dict[str, int]
    """What it adds to the counters."""
    numbers: dict[str, Source]
    """The sources of the symbols that are no sizes."""

    def check(self) -> Check:
        compiler = functools.partial(compile_check, implied=set(self.implied))
        return Check(self.guards, self.outputs, compiler)


class TranslationStore:
    """The kept translations of one continuation, for arguments of the same classes."""

    def __init__(self, continuation: Continuation, state: Sequence[Any]) -> None:
        self._history, self._location = continuation.history, continuation.location
        programs = dict.fromkeys(place.program for place in continuation.places)
        self._given = [continuation.context, *(program.code for program in programs)]
        classes = [describe(type(each)) for each in state]
        self._key = keys.place_of(continuation), classes, keys.circumstances(continuation)
        self._found = ""

    def find(self, state: Sequence[Any]) -> tuple[Capture, Plan | None] | None:
        """Of those that fit, the one with the most symbols."""
        # A listener is to hear of each break, and of the line behind each compiled step.
        entries = [] if events.has_listeners() else self._index()
        for _, digest in sorted(entries, key=lambda entry: -entry[0]):
            with self._reporting_faults("restored"), contextlib.suppress(Misfit):
                if table := builds.remembers("translation", digest):
                    capture, plan = TableReader(self._given, state).read(table)
                    self._history.adopt(capture.guards)
                    self._found = digest
                    return capture, plan
        return None

    def keep(self, capture: Capture, plan: Plan | None) -> Iterator[None]:
        """Pauses now and then. It takes the place of what ``find`` has given."""
        graph = capture.graph
        parts = *(graph.statements if graph else ()), *(plan.nodes() if plan else ())
        with self._reporting_faults("kept"), contextlib.suppress(Unkeepable):
            writer = TableWriter(self._given, capture.numbers)
            for count, item in enumerate((*capture.guards, *parts), 1):
                writer.add(item)
                if count % _ITEMS_BETWEEN_PAUSES == 0:
                    yield
            writer.add([capture, plan])
            digest = hashlib.sha256(table := writer.to_bytes()).hexdigest()
            builds.remember(table, "translation", digest)
            entries = [(len(capture.numbers) + len(graph.size_symbols() if graph else ()), digest)]
            entries += [entry for entry in self._index() if entry[1] not in (digest, self._found)]
            builds.remember(json.dumps(entries[:_MOST_ENTRIES]).encode(), "index", self._key)

    @property
    def has_found(self) -> bool:
        return bool(self._found)

    def _index(self) -> list[Any]:
        """Each entry's count of symbols, and its digest. The newest comes first."""
        return list(json.loads(builds.remembers("index", self._key) or b"[]"))

    @contextlib.contextmanager
    def _reporting_faults(self, verb: str) -> Iterator[None]:
        """The program loses only time by one, so it goes on."""
        try:
            yield
        except Exception as error:
            if is_from_signal(error):
                raise
            if isinstance(error, (RecursionError, MemoryError)):
                return
            events.count(cache_faults=1)
            message = f"The translation of {self._location} was not {verb}, by a fault of SOT's"
            if settings.STRICT_MODE.get():
                raise InnerError(message) from error
            warnings.warn(f"{message}: {describe_fault(error)}", stacklevel=1)


class Keeper:
    """Keeps one translation: with its plan once it has one, or else when the process ends.

    So a segment that has no graph, runs only once or is still being lowered is not traced again.
    """

    def __init__(self, store: TranslationStore, capture: Capture) -> None:
        self._store, self._capture = store, capture
        self._plan: Plan | None = None
        self._writing: Generator[None, None, None] | None = None
        self._is_kept = False
        self.size = len(capture.graph.statements) if capture.graph else 0

    def planned(self, plan: Plan) -> Iterator[None] | None:
        """The work of keeping it now, if that is worth while."""
        self._plan = plan
        if self.size >= _FEWEST_STATEMENTS or self._store.has_found:
            self._writing = self._keep()
        return self._writing

    def rest_of_keeping(self) -> Iterator[None]:
        if self._writing and inspect.getgeneratorstate(self._writing) == inspect.GEN_SUSPENDED:
            return self._writing
        return self._keep() if self._plan or not self._store.has_found else iter(())

    def _keep(self) -> Generator[None, None, None]:
        yield from self._store.keep(self._capture, self._plan)
        _unkept.discard(self)
        self._is_kept = True

    def keep_at_exit(self, segment: Callable[..., Any]) -> None:
        """Unless the segment has been dropped by then."""
        if not self._is_kept:
            segment.keeper = self  # type: ignore[attr-defined]
            _unkept.add(self)


_unkept: weakref.WeakSet[Keeper] = weakref.WeakSet()


@atexit.register
def keep_the_rest() -> None:
    deadline = time.monotonic() + _SECONDS_AT_EXIT
    with collector.paused(), private_names, symbols.recording():
        for keeper in sorted(_unkept if keys.is_on() else (), key=lambda each: -each.size):
            for _ in itertools.chain([None], keeper.rest_of_keeping()):
                if time.monotonic() > deadline:
                    return
