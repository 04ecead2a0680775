"""What earlier translations of a continuation saw: whatever changes stops being a constant."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Container, Hashable, Iterator, Sequence

from sot_guards import Guard, Kind, Source

# NumPy values cannot become symbols, so a changing one ends the graph. A few entries are cheaper.
_NUMPY_VERSIONS = 3
_CLASS_VERSIONS = 3
_NAME_COUNTERS = "unique_name.generator.ids["
"""Paddle counts up each new Layer there, also the slice of a ``LayerList``."""


class History:
    def __init__(self) -> None:
        self._seen: dict[Source, set[Hashable]] = {}
        self._classes: dict[tuple[Source, str], list[weakref.ref[type]]] = {}
        self._former_sizes: set[str] = set()
        """The values that changing sizes have had."""
        self._is_moved: dict[Source, bool] = {}
        self.marked: set[Source] = set()
        """The sizes that the program has declared to be changing."""
        self.recalled: set[str] = set()
        """The sizes and numbers, by ``digest_of``, that have changed in an earlier process."""
        self.counters: Container[str] = ()
        """The variables that are known to change from call to call, by name."""
        self._adopted: list[Sequence[Guard]] = []
        self.is_first = True
        """Whether the translation under way is the first."""
        self.dynamic: bool | None = None
        """The ``dynamic`` option for the translation under way."""
        self.may_free_batch = True
        """False once a trace for any batch has not served the batch of 1 that it was made for."""
        self.fixed: set[Source] = set()
        """Sizes that the translation under way needs as constants anyway."""
        self.pins: dict[Source, str] = {}
        """For each number that a translation has needed as a constant, what needed it."""
        self.fresh_results: frozenset[Source] = frozenset()
        """What a graph break has just computed, and is not expected to be the same again."""

    def is_changing(self, source: Source, value: float, *, is_size: bool = False) -> bool:
        versions = self._note(source, repr(value))
        if is_size and versions > 1:
            self._former_sizes.update(map(str, self._seen[source] - {repr(value)}))
        elif is_size:
            # A size that is new here may have moved: a prompt's length becomes that of its cache.
            # Decided once, since each attempt at a translation must take the same steps.
            versions += self._is_moved.setdefault(source, repr(value) in self._former_sizes)
        if self.dynamic is False or source in self.fixed:
            return False
        if (self.marked and source in self.marked) or (
            self.recalled and digest_of(source) in self.recalled
        ):
            return True
        if not is_size and (str(source) in self.counters or str(source).startswith(_NAME_COUNTERS)):
            return True
        # A number inside an object is a setting, until it has been seen to change.
        return versions > 1 or bool(self.dynamic and (is_size or "." not in str(source)))

    def has_been(self, source: Source, value: float) -> bool:
        return repr(value) in self._seen.get(source, ())

    def pin_of(self, subject: Source) -> str:
        """What needed the subject as a constant, or if it is a shape, one of its sizes."""
        found = (why for source, why in self.pins.items() if subject in (source, _owner(source)))
        return next(found, "")

    def is_steady(self, source: Source, contents: bytes, versions: int = _NUMPY_VERSIONS) -> bool:
        return self._note(source, hash(contents)) <= versions and source not in self.fresh_results

    def is_remade(self, source: Source, cls: type) -> bool:
        """Whether a class of this name has been another one in each of several translations."""
        name = type.__dict__["__qualname__"].__get__(cls)
        if "<locals>" not in name:
            return False
        seen = self._classes.setdefault((source, name), [])
        if all(reference() is not cls for reference in seen):
            seen.append(weakref.ref(cls))
        return len(seen) > _CLASS_VERSIONS

    def adopt(self, guards: Sequence[Guard]) -> None:
        """Takes the guards of a translation that another process has made for one of its own."""
        self._adopted.append(guards)

    def _note(self, source: Source, version: Hashable) -> int:
        while self._adopted:
            for subject, value in _constants_in(self._adopted.pop()):
                self._seen.setdefault(subject, set()).add(repr(value))
        versions = self._seen.setdefault(source, set())
        versions.add(version)
        return len(versions)


def digest_of(source: Source) -> str:
    """Stands for it in the cache, since its text may hold a key from the user's data."""
    return hashlib.sha256(ascii(str(source)).encode()).hexdigest()[:32]


def _constants_in(guards: Sequence[Guard]) -> Iterator[tuple[Source, float]]:
    for condition, subject in guards:
        if condition.kind in (Kind.EQUALS, Kind.IDENTICAL):
            if type(value := condition.operands[-1]) in (int, float):
                yield subject, value
            elif subject.detail == "shape":
                yield from ((subject.item(axis), size) for axis, size in enumerate(value))


def _owner(source: Source) -> Source | None:
    return source.operands[0] if source.kind is Kind.ITEM else None
