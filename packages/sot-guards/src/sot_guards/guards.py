"""Guards: conditions on sources. None of them runs a user's ``__eq__`` or ``__bool__``."""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

import numpy as np

from sot_guards.sources import Kind, Source, pinned

_SINGLETONS = (type(None), bool, type(...), type(NotImplemented))
_BY_EQUALITY = (int, str, bytes)
_ABSENT = object()


class Guard(NamedTuple):
    """``condition`` must be true. A miss shows it, and the value that ``subject`` has."""

    condition: Source
    subject: Source

    def __str__(self) -> str:
        return str(self.condition)


def holds(template: str, subject: Source, *operands: Any, shown: str = "") -> Guard:
    """Any condition, as in ``holds("len({}) > {}", items, 3)``."""
    return Guard(Source(template, subject, *operands, shown=shown), subject)


def exists(source: Source) -> Guard:
    """The source can be evaluated: the key or attribute is there."""
    condition = Source("{} is not {}", source, _ABSENT, shown="{} exists", kind=Kind.EXISTS)
    return Guard(condition, source)


def lacks(source: Source, key: Any) -> Guard:
    """The key is not in the container."""
    condition = Source("not {1} in {0}", source, key, shown="{1} not in {0}", kind=Kind.LACKS)
    return Guard(condition, source)


def has_type(source: Source, cls: type) -> Guard:
    """The exact type; a subclass fails."""
    condition = Source("type({}) is {}", source, pinned(cls), kind=Kind.HAS_TYPE)
    return Guard(condition, Source("type({})", source))


def is_same(source: Source, other: Any, *, answer: bool = True, shown: str = "") -> Guard:
    """``source is other`` gives that answer. The other is a source, or an object to keep alive."""
    if answer:
        return Guard(Source("{} is {}", source, other, shown=shown, kind=Kind.IS), source)
    return Guard(Source("{} is not {}", source, other, shown=shown, kind=Kind.IS_NOT), source)


def is_object(source: Source, value: Any) -> Guard:
    """That very object. It is not kept alive, and another at its address fails."""
    if type(value) in _SINGLETONS:
        return is_same(source, value)
    # A dead weak reference gives None, which a source may give too.
    template, shown = "{} is {} is not None", "{} is {}"
    return Guard(Source(template, source, pinned(value), shown=shown, kind=Kind.IS_OBJECT), source)


def is_equal(source: Source, value: Any) -> Guard:
    """The value's exact type, and its ``==``, which the caller vouches for."""
    template, shown = "type({0}) is {1} and {0} == {2}", "{0} == {2}"
    condition = Source(template, source, type(value), value, shown=shown, kind=Kind.EQUALS)
    return Guard(condition, source)


def distinct(*sources: Source) -> Guard:
    """No two of the sources are one object."""
    if len(sources) == 2:
        return is_same(*sources, answer=False)
    ids = ", ".join(["id({})"] * len(sources))
    template = f"len({{{{{ids}}}}}) == {len(sources)}"
    return Guard(Source(template, *sources, kind=Kind.DISTINCT), sources[0])


def equals(source: Source, value: Any) -> Guard:
    """A value that no program could tell from ``value``; see ``identical``."""
    kind = type(value)
    if kind in _SINGLETONS:
        return is_object(source, value)
    if not is_comparable(value):
        raise TypeError(f"a {kind.__name__} cannot be guarded by value; guard its parts instead")
    if kind in _BY_EQUALITY or (kind is float and value and value == value):
        return is_equal(source, value)
    operands = source, identical, _snapshot(value)
    return Guard(
        Source("{1}({0}, {2})", *operands, shown="{0} == {2}", kind=Kind.IDENTICAL), source
    )


def is_comparable(value: Any) -> bool:
    """Whether ``equals`` takes this value."""
    kind = type(value)
    if kind in (tuple, list):
        return all(map(is_comparable, value))
    if kind is np.ndarray or (issubclass(kind, np.generic) and kind.__module__ == "numpy"):
        return not value.dtype.hasobject
    return kind in (*_SINGLETONS, *_BY_EQUALITY, float, complex, range)


def identical(value: Any, expected: Any) -> bool:
    """Same type and same bits: NaN matches itself, -0.0 is not 0.0, and 1 is not True."""
    kind = type(expected)
    if type(value) is not kind:
        return False
    if kind in _BY_EQUALITY:
        return bool(value == expected)
    if kind in (tuple, list):
        return len(value) == len(expected) and all(map(identical, value, expected))
    if kind in (float, complex):
        parts = (value.real, value.imag), (expected.real, expected.imag)
        return struct.pack("dd", *parts[0]) == struct.pack("dd", *parts[1])
    if kind is range:
        return repr(value) == repr(expected)
    if isinstance(expected, (np.ndarray, np.generic)):
        alike = value.dtype == expected.dtype and value.shape == expected.shape
        return bool(alike and value.tobytes() == expected.tobytes())
    return value is expected


def _snapshot(value: Any) -> Any:
    """A copy that a later change in place does not reach."""
    if type(value) in (tuple, list):
        return type(value)(map(_snapshot, value))
    return value.copy() if isinstance(value, (np.ndarray, np.void)) else value
