"""The steps of a ``match`` statement, under the same rules as ``composites``."""

from __future__ import annotations

from typing import Any

from sot_core.bytecode.composites import type_name
from sot_core.bytecode.decoding import VERSION
from sot_core.bytecode.instructions import EXHAUSTED

_SEQUENCE = 1 << 5
_MAPPING = 1 << 6
_MATCHES_SELF = 1 << 22
_NOT_A_CLASS = f"called match pattern must be a {'class' if VERSION >= (3, 12) else 'type'}"


def is_sequence(subject: Any) -> bool:
    return type(subject).__flags__ & _SEQUENCE != 0


def is_mapping(subject: Any) -> bool:
    return type(subject).__flags__ & _MAPPING != 0


def match_keys(subject: Any, keys: tuple[Any, ...]) -> tuple[Any, ...] | None:
    values: list[Any] = []
    for key in keys:
        if key in keys[: len(values)]:
            raise ValueError(f"mapping pattern checks duplicate key ({key!r})")
        value = subject.get(key, EXHAUSTED)
        if value is EXHAUSTED:
            return None
        values.append(value)
    return tuple(values)


def without_keys(subject: Any, keys: tuple[Any, ...]) -> dict[Any, Any]:
    rest = dict(subject)
    for key in keys:
        del rest[key]
    return rest


def match_class(
    subject: Any, cls: Any, keywords: tuple[str, ...], count: int
) -> tuple[Any, ...] | None:
    """The attributes that ``count`` positional patterns and the keyword patterns look at."""
    if not isinstance(cls, type):
        raise TypeError(_NOT_A_CLASS)
    if not isinstance(subject, cls):
        return None
    values = []
    names = keywords
    if count and cls.__flags__ & _MATCHES_SELF and not hasattr(cls, "__match_args__"):
        _check_count(cls, 1, count)
        values.append(subject)
    elif count:
        positional = getattr(cls, "__match_args__", ())
        if type(positional) is not tuple:
            found = type_name(type(positional))
            raise TypeError(f"{type_name(cls)}.__match_args__ must be a tuple (got {found})")
        _check_count(cls, len(positional), count)
        names = positional[:count] + keywords
    for index in range(len(names)):
        name = names[index]
        if type(name) is not str:
            found = type_name(type(name))
            raise TypeError(f"__match_args__ elements must be strings (got {found})")
        if name in names[:index]:
            raise TypeError(f"{type_name(cls)}() got multiple sub-patterns for attribute {name!r}")
        value = getattr(subject, name, EXHAUSTED)
        if value is EXHAUSTED:
            return None
        values.append(value)
    return tuple(values)


def _check_count(cls: type, allowed: int, count: int) -> None:
    if count > allowed:
        noun = "sub-pattern" if allowed == 1 else "sub-patterns"
        raise TypeError(f"{type_name(cls)}() accepts {allowed} positional {noun} ({count} given)")
