"""Getting and setting attributes, descriptors and ``super``."""

from __future__ import annotations

import collections
import functools
import threading
import types
from typing import TYPE_CHECKING

from sot_core.bytecode import operations
from sot_core.errors import BreakGraphError, FallbackError
from sot_core.tracer import attributes
from sot_core.tracer.attributes import MISSING, name_of, pinned_class
from sot_core.tracer.calls import call_special
from sot_core.tracer.fields import get_field
from sot_core.tracer.frames import Frame
from sot_core.tracer.handlers.classes import class_in
from sot_core.tracer.polyfills import protocol
from sot_core.tracer.registry import Outcome, handles, methods
from sot_core.tracer.values import (
    NONE,
    NOTHING,
    Constant,
    Object,
    Variable,
    is_mutable_class,
    unsupported,
)

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

_BASES = (
    *(object, type, super, dict, list, tuple, set, frozenset, int, float, str, BaseException),
    *(collections.deque, collections.defaultdict, types.SimpleNamespace, types.ModuleType),
    *(threading.local, functools.partial),
)


@handles(getattr)
def _getattr(
    t: Tracer, owner: Variable, name: Variable, default: Variable | None = None, /
) -> Outcome:
    text = name_of(t, name)
    if default and _may_run_code(t, owner, text):
        return t.inline(protocol.get_or_default, owner, name, default)
    found = attributes.get_attribute(t, owner, text)
    if type(found) is Frame:
        found.looks_up = owner, text
    if found is MISSING and default is None:
        raise attributes.no_attribute(t, owner, text)
    return default if found is MISSING else found


@handles(hasattr)
def _hasattr(t: Tracer, owner: Variable, name: Variable, /) -> Outcome:
    if _may_run_code(t, owner, name_of(t, name)):
        return t.inline(protocol.has_attribute, owner, name)
    return Constant(attributes.get_attribute(t, owner, name_of(t, name)) is not MISSING)


def _may_run_code(t: Tracer, owner: Variable, name: str) -> bool:
    """Whether the look-up might call something, whose ``AttributeError`` has to be caught."""
    cls = t.type_of(owner)
    member = t.lookup(cls, name)
    return bool(
        issubclass(cls, (type, super, types.ModuleType, types.MethodType))
        or t.lookup(cls, "__getattr__")
        or not isinstance(t.lookup(cls, "__getattribute__"), Constant)
        or (member and not isinstance(member, Constant))
    )


@handles(setattr)
def _setattr(t: Tracer, owner: Variable, name: Variable, value: Variable, /) -> Outcome:
    return call_special(t, owner, "__setattr__", [name, value], {})


@handles(delattr)
def _delattr(t: Tracer, owner: Variable, name: Variable, /) -> Outcome:
    return call_special(t, owner, "__delattr__", [name], {})


def _register_attribute_slots(base: type) -> None:
    @handles(*methods((base,), "__getattribute__"))
    def get(t: Tracer, owner: Variable, name: Variable, /) -> Outcome:
        return attributes.builtin_getattribute(t, base, owner, name_of(t, name))

    @handles(*methods((base,), "__setattr__", "__delattr__"))
    def put(t: Tracer, owner: Variable, name: Variable, value: Variable = NOTHING, /) -> Outcome:
        return attributes.set_attribute(t, base, owner, name_of(t, name), value)


for _base in _BASES:
    _register_attribute_slots(_base)


@handles(operations.find_special)
def _find_special(t: Tracer, owner: Variable, name: Variable) -> Outcome:
    return attributes.special_method(t, owner, name_of(t, name))


@handles(*methods((types.FunctionType, property, classmethod, staticmethod), "__get__"))
def _get(t: Tracer, member: Variable, owner: Variable, cls: Variable = NONE, /) -> Outcome:
    if is_mutable_class(t.type_of(member)):
        if not issubclass(t.type_of(member), property) or t.is_singleton(owner, None):
            raise unsupported("the inherited __get__ of a descriptor")
        return t.call(get_field(t, t.look(member), "fget") or NONE, owner)
    instance = None if t.is_singleton(owner, None) else owner
    found = attributes.bind(t, member, instance, t.type_of(owner) if instance else class_in(t, cls))
    return found() if callable(found) else found


@handles(vars)
def _vars(t: Tracer, owner: Variable | None = None, /) -> Outcome:
    return t.inline(protocol.own_variables, owner) if owner else t.call(Constant(locals))


@handles(super)
def _super(t: Tracer, start: Variable | None = None, owner: Variable | None = None, /) -> Outcome:
    if start is None:
        try:
            return _super(t, *_implicit_super_arguments(t))
        except BreakGraphError:
            raise FallbackError("super() needs the real frame") from None
    if owner is None:
        raise unsupported("an unbound super")
    first, cls = class_in(t, start), t.type_of(owner)
    if issubclass(cls, type) and first in class_in(t, owner).__mro__:
        cls = class_in(t, owner)
    elif first not in cls.__mro__:
        raise unsupported("super of an unrelated object")
    fields = dict(zip(attributes.SUPER_FIELDS, (start, owner, pinned_class(t, cls))))
    return Object(super, fields=fields, recipe=(super, start, owner))


def _implicit_super_arguments(t: Tracer) -> tuple[Variable, Variable]:
    frame = t.frames[-1]
    code, names = frame.program.code, frame.program.slots
    if code.co_argcount and "__class__" in code.co_freevars:
        cls = get_field(t, t.look(frame.slots[names.index("__class__")]), "cell_contents")
        owner: Variable | None = frame.slots[0]
        if names[0] in code.co_cellvars:
            owner = get_field(t, t.look(frame.slots[0]), "cell_contents")
        if cls and owner and not t.is_unbound(owner):
            return cls, owner
    raise FallbackError("super() needs the real frame")
