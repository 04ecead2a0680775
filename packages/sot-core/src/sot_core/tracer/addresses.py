"""Looks up and stores a key that holds an ``id()``, in a dict that existed before the segment.

The guards make that same look-up, so no address is baked in, and other entries do not matter.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from sot_core.bytecode.instructions import UNBOUND
from sot_core.tracer.containers import items_of, key_of
from sot_core.tracer.values import (
    NOTHING,
    SCALARS,
    Address,
    Constant,
    Object,
    Symbolic,
    Variable,
    is_numpy_scalar,
    unsupported,
)
from sot_guards import result_of

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer


class _NoOperand(Exception):
    """A guard cannot make this part of the key."""


class _Stored:
    """In place of a dict's table: what has been stored by address. Nothing else can be asked."""

    def __init__(self) -> None:
        self.entries: dict[Any, Variable] = {}

    def __getattr__(self, name: str) -> Any:
        raise unsupported("another use of a dict that has been given an id as a key")


def store(t: Tracer, mapping: Variable, key: Variable, value: Variable) -> bool:
    """Says whether the key is new, and of this kind."""
    if look_up(t, mapping, key) is not NOTHING:
        return False
    mapping = t.look(mapping)
    assert isinstance(mapping, Object)
    if mapping.cls is not dict or not isinstance(mapping.contents, (_Stored, type(None))):
        return False
    mapping.contents = mapping.contents or _Stored()
    mapping.contents.entries[key_of(t, key)] = value
    t.write(mapping, dict.__setitem__, key, value)
    return True


def look_up(t: Tracer, mapping: Variable, key: Variable) -> Variable | None:
    """The entry, or ``NOTHING`` if there is none. ``None`` for any other kind of look-up."""
    if not _has_address(key):
        return None
    mapping = t.look(mapping)
    if not (isinstance(mapping, Object) and mapping.source):
        return None
    if isinstance(mapping.contents, _Stored):
        if found := mapping.contents.entries.get(key_of(t, key)):
            return found
    elif mapping in t.written:
        return None
    try:
        real, operand = _real_and_operand(t, key)
    except _NoOperand:
        return None
    label = f"{mapping.source}[an id]"
    source = result_of(dict.get, mapping.source, operand, UNBOUND, label=label)
    entry = t.read(dict.get(mapping.real, real, UNBOUND), source)
    return NOTHING if t.is_singleton(entry, UNBOUND) else entry


def _has_address(key: Variable) -> bool:
    if type(key) is Object and key.cls is tuple and not key.source:
        return any(map(_has_address, key.contents))
    return type(key) is Address


def _real_and_operand(t: Tracer, part: Variable) -> tuple[Any, Any]:
    part = t.look(part)
    if isinstance(part, Address) and isinstance(part.target, Object) and part.target.source:
        return id(part.target.real), part.target.source.apply(id)
    if isinstance(part, Constant) and (
        type(part.value) in SCALARS or is_numpy_scalar(type(part.value))
    ):
        return part.value, part.value
    if isinstance(part, Symbolic):
        return part.expr.hint, t.source_of(part.expr)
    if type(part) is Object and part.cls is tuple:
        pairs = [_real_and_operand(t, each) for each in items_of(t, part)]
        return tuple(real for real, _ in pairs), result_of(_tuple, *(each for _, each in pairs))
    raise _NoOperand


def _tuple(*items: Any) -> tuple[Any, ...]:
    return items
