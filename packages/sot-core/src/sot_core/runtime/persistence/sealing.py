"""Keeps users' data out of the cache, by encrypting a translation with the data that it is for.

A trace may spread a text or an array that it has read into guards, names, constants and messages.
All of those come after the guard that compares it. So a table is cut into sections before each such
guard, and each section's key is a hash of every value compared so far. Only a process that has the
same values can read on, and it learns nothing new.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from sot_core.runtime.persistence.identities import Misfit
from sot_guards import Guard, Kind, is_comparable

_KEY_BYTES, _HEADER_BYTES = 32, 16
_LONGEST_SECTION = 1 << 32
"""The rest of a header is zeros, which shows whether the key fits."""


def compared_by(guard: Guard) -> bytes | None:
    """The value that the guard expects, if that may be the user's data. Sizes are not."""
    condition, subject = guard
    expected = condition.operands[-1]
    if condition.kind is Kind.IS_OBJECT:
        expected = expected.operands[0]() if expected.kind is Kind.REFERENT else None
        return spelling(expected) if type(expected) is re.Pattern else None
    if condition.kind not in (Kind.EQUALS, Kind.IDENTICAL):
        return None
    is_size = subject.kind is Kind.LENGTH or subject.detail == "shape"
    return None if is_size else spelling(expected)


def spelling(value: Any) -> bytes | None:
    """Equal for values that are ``identical``."""
    kind = type(value)
    if kind is re.Pattern:
        return spelling((value.pattern, value.flags))
    if not is_comparable(value):
        return None
    if kind in (tuple, list):
        return ascii([spelling(each) for each in value]).encode()
    if issubclass(kind, (np.ndarray, np.generic)):
        return bytes(value.tobytes())
    return (hex(value) if kind is int else ascii(value)).encode()


def seal(sections: Iterable[tuple[bytes, bytes]]) -> bytes:
    """Takes each section, and the value that ends it. The same input gives the same output."""
    sections = list(sections)
    key = hashlib.sha256(b"\n".join(text for text, _ in sections)).digest()
    parts = [key]
    for text, value in sections:
        parts.append(_masked(len(text).to_bytes(_HEADER_BYTES, "little"), key + b"header"))
        parts.append(_masked(text, key))
        key = _next_key(key, value)
    return b"".join(parts)


class Unsealer:
    def __init__(self, sealed: bytes) -> None:
        self._sealed, self._key, self._at = sealed, sealed[:_KEY_BYTES], _KEY_BYTES

    @property
    def is_finished(self) -> bool:
        return self._at == len(self._sealed)

    def next_section(self) -> bytes:
        """Raises ``Misfit`` if a value is not the one that it was sealed with."""
        size = int.from_bytes(self._take(_HEADER_BYTES, self._key + b"header"), "little")
        if size >= _LONGEST_SECTION:
            raise Misfit
        return self._take(size, self._key)

    def supply(self, value: bytes) -> None:
        self._key = _next_key(self._key, value)

    def _take(self, size: int, key: bytes) -> bytes:
        self._at += size
        return _masked(self._sealed[self._at - size : self._at], key)


def _next_key(key: bytes, value: bytes) -> bytes:
    return hashlib.sha256(key + value).digest()


def _masked(text: bytes, key: bytes) -> bytes:
    """SHAKE as a stream cipher. Each key is used once, as it covers a hash of the whole table."""
    mask = hashlib.shake_128(key).digest(len(text))
    mixed = int.from_bytes(text, "little") ^ int.from_bytes(mask, "little")
    return mixed.to_bytes(len(text), "little")
