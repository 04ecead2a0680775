"""An object's own storage: slots, members of built-in types, and the instance dict."""

from __future__ import annotations

import threading
import types
from typing import TYPE_CHECKING, Any

from sot_core.bytecode.instructions import UNBOUND
from sot_core.runtime._hook import type_lookup
from sot_core.signals import is_from_signal
from sot_core.tracer.containers import Table, new_dict, table_of
from sot_core.tracer.values import (
    FALSE,
    NONE,
    NOTHING,
    Constant,
    Object,
    Unread,
    Variable,
    is_constant,
    is_mutable_class,
    unsupported,
)
from sot_guards import Source, exists, is_same, pinned

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

_DEFAULTS = dict.fromkeys(("__cause__", "__context__", "__traceback__", "default_factory"), NONE)
_DEFAULTS["__suppress_context__"] = FALSE


def get_field(t: Tracer, owner: Variable, name: str, label: str = "") -> Variable | None:
    """The field, or ``None`` if it is empty."""
    if isinstance(owner, Constant):
        return _of_constant(t, owner, name)
    assert isinstance(owner, Object)
    if name not in owner.fields:
        if owner.source:
            owner.fields[name] = _read(t, owner.real, owner.source, name, label)
        elif name in _DEFAULTS:
            return _DEFAULTS[name]
        elif not is_mutable_class(type_lookup(owner.cls, name, None).__objclass__):
            raise unsupported(f"{owner.cls.__name__}.{name}")
    value = owner.fields.get(name, NOTHING)
    return None if type(value) is Constant and value.value is UNBOUND else value


def set_field(t: Tracer, owner: Variable, name: str, value: Variable) -> None:
    """Setting ``NOTHING`` empties the field."""
    if not isinstance(owner, Object) or owner.recipe:
        raise unsupported(f"setting {name}")
    owner.fields[name] = value
    t.write(owner, store_field, Constant(name), value)


def store_field(owner: Any, name: str, value: Any) -> None:
    descriptor = type_lookup(type(owner), name, None)
    if value is not UNBOUND:
        descriptor.__set__(owner, value)
    elif _load_field(owner, name) is not UNBOUND:
        descriptor.__delete__(owner)


def instance_dict(t: Tracer, owner: Variable) -> Object | None:
    cls = t.type_of(owner)
    if not cls.__dictoffset__ and not issubclass(cls, threading.local):
        return None
    if isinstance(owner, Constant):
        found = t.look(t.read(real_dict(owner.value), pinned(owner.value).apply(real_dict)))
        assert isinstance(found, Object)
        return found
    assert isinstance(owner, Object)
    if "__dict__" not in owner.fields:
        if owner.source is None:
            owner.fields["__dict__"] = new_dict(t)
        else:
            source = owner.source.attribute("__dict__")
            if not _is_undisturbed(cls):
                source = owner.source.apply(real_dict, label=str(source))
            owner.fields["__dict__"] = t.read(real_dict(owner.real), source)
    found = t.look(owner.fields["__dict__"])
    assert isinstance(found, Object)
    return found


def attributes_of(t: Tracer, owner: Variable) -> Table | None:
    found: Any = owner.fields.get("__dict__") if isinstance(owner, Object) else None
    found = found.seen if type(found) is Unread else found
    if type(found) is Object and type(found.contents) is Table:
        return found.contents
    found = instance_dict(t, owner)
    if found is None:
        return None
    if found.contents is not None:
        return table_of(t, found)
    return table_of(t, found, prefix=f"{owner.source}.")


def real_dict(real: Any) -> Any:
    if type(type_lookup(type(real), "__dict__", None)) is property:
        raise unsupported(f"{type(real).__name__}.__dict__")
    base = threading.local if issubclass(type(real), threading.local) else object
    return base.__getattribute__(real, "__dict__")


def _is_undisturbed(cls: type) -> bool:
    """Whether ``instance.name`` reaches a field without running the user's code."""
    return type(type_lookup(cls, "__getattribute__", None)) is types.WrapperDescriptorType


def _load_field(real: Any, name: str) -> Any:
    try:
        return type_lookup(type(real), name, None).__get__(real, type(real))
    except (AttributeError, ValueError) as error:
        if is_from_signal(error):
            raise
        return UNBOUND


def _read(t: Tracer, real: Any, owner: Source, name: str, label: str) -> Variable:
    found, cls = _load_field(real, name), type(real)
    label = label or f"{owner}.{name}"
    if found is UNBOUND or is_mutable_class(cls):
        source = owner.apply(_load_field, name, label=label)
        t.guards.append(is_same(source, UNBOUND, answer=found is UNBOUND))
    else:
        source = owner.attribute(name, label)
        if cls is types.CellType:
            t.guards.append(exists(source))
    return NOTHING if found is UNBOUND else t.read(found, source)


def _of_constant(t: Tracer, owner: Constant, name: str) -> Variable | None:
    real = owner.value
    if isinstance(real, type) and name == "__mro__":
        return Constant(t.ancestors(real))
    if isinstance(real, type) and is_mutable_class(real):
        return _read(t, real, pinned(real), name, "")
    found = _load_field(real, name)
    if found is UNBOUND:
        return None
    # A constant that is no plain value is ours, or a builtin, and nobody changes its parts.
    return Constant(found) if is_constant(found) or not is_constant(real) else t.pin(found)
