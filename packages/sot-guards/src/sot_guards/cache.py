"""The specialisation cache: guarded entries, a limit on their number, and reasons for misses."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from sot_guards.check import Check
from sot_guards.guards import Guard

T = TypeVar("T")

# Dead entries make room for new ones, but a caller whose entries always die must stop too.
_LIFETIME_FACTOR = 4


class Entry(Generic[T]):
    __slots__ = ("check", "value")

    def __init__(self, check: Check, value: T) -> None:
        self.check, self.value = check, value


class Miss(NamedTuple):
    """Why one entry did not fit."""

    guard: Guard
    finding: str

    def __str__(self) -> str:
        return f"{self.guard} ({self.finding})"


class Cache(Generic[T]):
    """Values, each valid for the arguments that pass its check. Safe to share between threads.

    A guard that raises fails, unless ``reraises(error)``, as for an error from a signal handler.
    """

    def __init__(
        self, limit: int = 64, *, reraises: Callable[[Exception], bool] | None = None
    ) -> None:
        if limit < 1:
            raise ValueError(f"limit must be at least 1, not {limit}")
        self.limit, self._reraises = limit, reraises
        self.entries: tuple[Entry[T], ...] = ()
        """The most recently used comes first."""
        self._added = 0
        self._lock = threading.RLock()

    def lookup(self, arguments: Sequence[Any]) -> tuple[T, tuple[Any, ...]] | None:
        """The value that fits and its check's outputs, or ``None``."""
        entries = self.entries
        for entry in entries:
            try:
                outputs = entry.check.run(arguments)
            except Exception as error:
                if self._reraises and self._reraises(error):
                    raise
                continue
            if outputs is not None:
                if entry is not entries[0]:
                    self._put_first(entry)
                return entry.value, outputs
        return None

    def add(self, check: Check, value: T) -> None:
        with self._lock:
            self._added += 1
            self.entries = (Entry(check, value), *self._living())

    @property
    def is_full(self) -> bool:
        """Whether the caller should stop specialising."""
        return len(self._living()) >= self.limit or self._added >= self.limit * _LIFETIME_FACTOR

    def explain(self, arguments: Sequence[Any]) -> list[Miss]:
        """For each entry that does not fit, the guard that fails."""
        failures = (entry.check.explain(arguments) for entry in self.entries)
        return [Miss(*failure) for failure in failures if failure]

    def commonest_miss(self, arguments: Sequence[Any]) -> Miss | None:
        """A miss on the source that most entries fail on."""
        misses = self.explain(arguments)
        votes = collections.Counter(miss.guard.subject for miss in misses)
        return max(misses, key=lambda miss: votes[miss.guard.subject], default=None)

    def _living(self) -> list[Entry[T]]:
        return [entry for entry in self.entries if not entry.check.is_dead]

    def _put_first(self, entry: Entry[T]) -> None:
        with self._lock:
            self.entries = (entry, *[other for other in self.entries if other is not entry])
