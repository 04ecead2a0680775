"""Python's attribute protocol, modelled once: look-up order, descriptors and ``__getattr__``."""

from __future__ import annotations

import collections
import threading
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from sot_core.bytecode.composites import type_name
from sot_core.errors import BreakGraphError
from sot_core.reasons import DygraphInconsistentWithStaticBreak
from sot_core.runtime._hook import type_lookup
from sot_core.tracer import folding
from sot_core.tracer.calls import call_method, is_plain_method
from sot_core.tracer.containers import items_of, scalar_of
from sot_core.tracer.exceptions import name_attribute
from sot_core.tracer.fields import attributes_of, get_field, instance_dict, set_field
from sot_core.tracer.polyfills import protocol
from sot_core.tracer.registry import Outcome
from sot_core.tracer.values import (
    NONE,
    NOTHING,
    Constant,
    Object,
    Symbolic,
    Tensor,
    Variable,
    error,
    is_mutable_class,
    is_written_in_python,
    new_tuple,
    unsupported,
)
from sot_guards import pinned

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

GETTERS: dict[Any, Callable[[Tracer, Any], Outcome]] = {}
SETTERS: dict[Any, Callable[[Tracer, Any, Variable], Outcome]] = {}
"""Handlers of attributes that are computed in C, by descriptor."""

MISSING: Any = object()
SUPER_FIELDS = ("__thisclass__", "__self__", "__self_class__")
_MEMBERS = (types.GetSetDescriptorType, types.MemberDescriptorType)
# Types whose computed attributes only read what is stored.
_TRANSPARENT = (
    *(type, types.FunctionType, types.MethodType, types.CellType, types.CodeType, types.ModuleType),
    *(types.BuiltinFunctionType, types.GenericAlias, property, BaseException, collections.deque),
)
_ARRAY_FACTS = ("shape", "dtype", "ndim", "size", "itemsize", "nbytes")
_ORDINARY_C_TYPES = (
    "builtins",
    "collections",
    "functools",
    "types",
    "numpy",
    "paddle",
    "_thread",
    "_contextvars",
    "itertools",
    "re",
)


def pinned_class(t: Tracer, cls: type) -> Variable:
    return t.pin(cls) if is_mutable_class(cls) else Constant(cls)


def get_attribute(t: Tracer, owner: Variable, name: str) -> Outcome:
    """``owner.name``, or ``MISSING`` if it is known without running any code that there is none."""
    if type(owner) is Constant and type(owner.value) is types.ModuleType:
        return Constant(getattr(owner.value, name))
    cls = t.type_of(owner)
    primary = t.lookup(cls, "__getattribute__")
    assert primary
    if type(primary) is Constant and type(primary.value) is types.WrapperDescriptorType:
        found = _find(t, primary.value.__objclass__, t.look(owner), name)
        if isinstance(found, Variable):
            return found
        fallback = t.lookup(cls, "__getattr__")
        if fallback is None:
            return found() if callable(found) else found
        if found is MISSING:
            return call_method(t, fallback, owner, [Constant(name)], {})
    elif (fallback := t.lookup(cls, "__getattr__")) is None:
        return call_method(t, primary, owner, [Constant(name)], {})
    return t.inline(protocol.get_with_fallback, owner, Constant(name))


def builtin_getattribute(t: Tracer, base: type, owner: Variable, name: str) -> Outcome:
    """``base.__getattribute__(owner, name)``."""
    found = _find(t, base, t.look(owner), name)
    if found is MISSING:
        raise no_attribute(t, owner, name)
    return found() if callable(found) else found


def no_attribute(t: Tracer, owner: Variable, name: str) -> Exception:
    owner, cls = t.look(owner), t.type_of(owner)
    if type(type_lookup(cls, name, None)) is types.MemberDescriptorType:
        return _refusal(t, owner, name, getattr, {"__slots__": (name,)})
    if issubclass(cls, type):
        message = f"type object {owner.value.__name__!r} has no attribute {name!r}"  # type: ignore[attr-defined]
    elif issubclass(cls, types.ModuleType):
        message = f"module {vars(owner.real).get('__name__')!r} has no attribute {name!r}"  # type: ignore[attr-defined]
    else:
        message = f"'{type_name(cls)}' object has no attribute '{name}'"
    raised = error(AttributeError, message)
    name_attribute(raised.exception, owner, name)
    return raised


def _find(t: Tracer, base: type, owner: Variable, name: str) -> Any:
    """A value; ``MISSING``; or, if code has to run, a function that starts it."""
    cls = t.type_of(owner)
    if base is super:
        return _find_in_super(t, owner, name)
    if base is not object:
        base = type if issubclass(base, type) else base
        if base.__module__.partition(".")[0] not in _ORDINARY_C_TYPES:
            raise unsupported(f"an attribute of a {cls.__name__}")
    member = t.lookup(cls, name)
    if member and _is_data_descriptor(t, member):
        return bind(t, member, owner, cls)
    if base is threading.local and name == "__dict__":
        return instance_dict(t, owner)
    if base is type:
        assert isinstance(owner, Constant)
        if own := t.lookup(owner.value, name):
            return bind(t, own, None, owner.value)
    elif (table := attributes_of(t, owner)) and (own := table.get(name)):
        return own
    if member:
        return bind(t, member, owner, cls)
    if base is types.MethodType:
        return lambda: t.call(Constant(getattr), get_field(t, owner, "__func__"), Constant(name))  # type: ignore[arg-type]
    if base is types.ModuleType and table and (hook := table.get("__getattr__")):
        return lambda: t.call(hook, Constant(name))
    if base.__name__ in ("GenericAlias", "UnionType"):
        raise unsupported(f"an attribute of a {cls.__name__}")
    return MISSING


def _find_in_super(t: Tracer, proxy: Variable, name: str) -> Any:
    start, owner, cls = (t.look(get_field(t, proxy, field) or NONE) for field in SUPER_FIELDS)
    assert isinstance(start, Constant) and isinstance(cls, Constant)
    order = t.ancestors(cls.value)
    member = t.lookup_among(order[order.index(start.value) + 1 :], name)
    if member is None or name == "__class__":
        return _find(t, object, proxy, name)
    is_class = isinstance(owner, Constant) and owner.value is cls.value
    return bind(t, member, None if is_class else owner, cls.value)


def _is_data_descriptor(t: Tracer, member: Variable) -> bool:
    if (answer := t.data_descriptors.get(member)) is None:
        kind = t.type_of(member)
        sets = t.lookup(kind, "__get__") and (
            t.lookup(kind, "__set__") or t.lookup(kind, "__delete__")
        )
        answer = t.data_descriptors[member] = bool(sets)
    return answer


def bind(t: Tracer, member: Variable, owner: Variable | None, cls: type) -> Any:
    """``member.__get__(owner, cls)``, in the forms that ``_find`` returns."""
    kind = t.type_of(member)
    if kind is types.FunctionType:
        return bound_method(member, owner) if owner else member
    if owner and kind in _MEMBERS:
        return _get_member(t, t.look(member).value, t.look(owner))  # type: ignore[attr-defined]
    getter = t.lookup(kind, "__get__")
    if getter is None:
        return member
    member = t.look(member)
    builtin = getattr(getattr(getter, "value", None), "__objclass__", None)
    if builtin is staticmethod:
        return get_field(t, member, "__func__")
    if builtin is classmethod:
        function = get_field(t, member, "__func__")
        if function and t.type_of(function) is types.FunctionType:
            return bound_method(function, pinned_class(t, cls))
    elif kind is types.ClassMethodDescriptorType:
        return _bound_builtin(member, pinned_class(t, cls), pinned_class(t, cls))
    elif builtin is None:
        return lambda: t.call(getter, member, owner or NONE, pinned_class(t, cls))
    elif owner is None:
        return Constant(member.value.__func__) if kind.__name__ == "instancemethod" else member  # type: ignore[attr-defined]
    elif is_plain_method(kind):
        return _bound_builtin(member, owner, pinned_class(t, cls))
    elif builtin is property:
        if handler := GETTERS.get(getattr(member, "real", None)):
            return lambda: handler(t, t.look(owner))
        return lambda: t.call(get_field(t, member, "fget") or NONE, owner)
    elif kind.__name__ == "_tuplegetter":
        return items_of(t, owner)[member.value.__reduce__()[1][0]]  # type: ignore[attr-defined]
    elif kind.__name__ == "_lru_cache_wrapper":
        return bound_method(member, owner)
    raise unsupported(f"a {kind.__name__} as an attribute")


def bound_method(function: Variable, owner: Variable) -> Object:
    fields = {"__func__": function, "__self__": owner}
    return Object(types.MethodType, fields=fields, recipe=(types.MethodType, function, owner))


def _bound_builtin(member: Variable, receiver: Variable, owner_class: Variable) -> Object:
    assert isinstance(member, Constant)
    is_slot = type(member.value) is types.WrapperDescriptorType
    cls = types.MethodWrapperType if is_slot else types.BuiltinMethodType
    fields = {"__func__": member, "__self__": receiver}
    return Object(cls, fields=fields, recipe=(_bind_builtin, member, receiver, owner_class))


def _bind_builtin(descriptor: Any, receiver: Any, cls: type) -> Any:
    if receiver is None:
        return getattr(None, descriptor.__name__)
    return descriptor.__get__(None if receiver is cls else receiver, cls)


def _get_member(t: Tracer, descriptor: Any, owner: Variable) -> Any:
    if handler := GETTERS.get(descriptor):
        return handler(t, owner)
    name, base = descriptor.__name__, descriptor.__objclass__
    if name == "__class__":
        return pinned_class(t, t.type_of(owner))
    if name == "__dict__":
        if base is type:
            return t.read(vars(owner.value), pinned(owner.value).apply(descriptor.__get__))  # type: ignore[attr-defined]
        attributes_of(t, owner)
        return instance_dict(t, owner)
    if isinstance(owner, Tensor) and not name.startswith("__") and base.__name__ == "Tensor":
        raise BreakGraphError(
            DygraphInconsistentWithStaticBreak(f"a tensor's {name} is not tracked")
        )
    if isinstance(owner, Symbolic) or base in (int, float):
        return folding.fold(t, descriptor.__get__, [scalar_of(t, owner)])
    if base is np.ndarray and name == "T":
        return folding.fold(t, np.ndarray.transpose, [owner])
    if base is np.ndarray and name in _ARRAY_FACTS:
        return _array_fact(t, owner, name)
    is_stored = type(descriptor) is types.MemberDescriptorType or base in _TRANSPARENT
    if not (is_stored or isinstance(owner, Constant)):
        raise unsupported(f"{base.__name__}.{name}")
    if t.lookup(t.type_of(owner), name).value is not descriptor:  # type: ignore[union-attr]
        raise unsupported(f"a hidden {base.__name__}.{name}")
    found = get_field(t, owner, name)
    if found is None and base is types.CellType:
        raise error(ValueError, "Cell is empty")
    return found or MISSING


def _array_fact(t: Tracer, array: Any, name: str) -> Variable:
    fact = getattr(array.real, name)
    return t.read(fact, array.source.attribute(name)) if array.source else Constant(fact)


def set_attribute(t: Tracer, base: type, owner: Variable, name: str, value: Variable) -> Outcome:
    """``base.__setattr__(owner, name, value)``, or ``__delattr__`` if the value is ``NOTHING``."""
    owner, cls = t.look(owner), t.type_of(owner)
    if base.__module__.partition(".")[0] not in _ORDINARY_C_TYPES:
        raise unsupported(f"setting an attribute of a {cls.__name__}")
    member = t.lookup(cls, name)
    if member and (
        t.lookup(t.type_of(member), "__set__") or t.lookup(t.type_of(member), "__delete__")
    ):
        return _set_through(t, t.look(member), owner, name, value)
    if base is type:
        assert isinstance(owner, Constant)
        if value is NOTHING or name.startswith("__") or not is_mutable_class(owner.value):
            raise unsupported(f"changing {name} of a class")
        # Such as the default dtype, which operators read from the real class.
        if str(owner.value.__module__).startswith("paddle."):
            raise unsupported("changing a setting of Paddle")
        t.class_writes[id(owner.value), name] = value
        t.effects.append((type.__setattr__, owner, Constant(name), value))
        return NONE
    table = attributes_of(t, owner)
    if issubclass(cls, type):
        raise unsupported(f"changing {name} of a {cls.__name__}")
    if table is None or (value is NOTHING and not table.get(name)):
        members: dict[str, Any] = {name: None} if member else {}
        slots = {} if table else {"__slots__": ()}
        raise _refusal(t, owner, name, _change(value), members | slots)
    table.delete(name) if value is NOTHING else table.set(name, value)
    return NONE


def _refusal(t: Tracer, owner: Variable, name: str, action: Any, members: Any) -> Exception:
    """CPython's own error, which a class with the same name and these members gives too."""
    cls = t.type_of(owner)
    if all(is_written_in_python(each) or each in (object, tuple) for each in cls.__mro__):
        names = {"__qualname__": cls.__qualname__, "__module__": cls.__module__}
        try:
            action(type(cls.__name__, (), {**names, **members})(), name)
        except AttributeError as real:
            raised = error(AttributeError, *real.args)
            if getattr(real, "name", None):
                name_attribute(raised.exception, owner, name)
            return raised
    return unsupported(f"the attribute {name} of this {cls.__name__}")


def _change(value: Variable) -> Any:
    return delattr if value is NOTHING else lambda owner, name: setattr(owner, name, None)


def _set_through(
    t: Tracer, member: Variable, owner: Variable, name: str, value: Variable
) -> Outcome:
    kind = t.type_of(member)
    args = [] if value is NOTHING else [value]
    if kind in _MEMBERS:
        return _set_member(t, member.value, owner, value)  # type: ignore[attr-defined]
    method = t.lookup(kind, "__delete__" if value is NOTHING else "__set__")
    if getattr(getattr(method, "value", None), "__objclass__", None) is property:
        method = get_field(t, member, "fdel" if value is NOTHING else "fset")
        is_refused = method is None or t.is_singleton(method, None)
        if is_refused and member.source and _is_named(t.real_of(member), name, value):
            raise _refusal(t, owner, name, _change(value), {name: property()})
    else:
        owner, args = member, [owner, *args]
    if method is None or t.is_singleton(method, None):
        raise unsupported("changing a read-only attribute")
    return t.inline(protocol.call_for_effect, method, new_tuple(owner, *args))


def _is_named(real: property, name: str, value: Variable) -> bool:
    """Whether its refusal gives that name. One that was added to a class later has none."""
    messages = set()
    for each in (real, vars(type("Owner", (), {name: property()}))[name]):
        try:
            property.__delete__(each, 0) if value is NOTHING else property.__set__(each, 0, 0)
        except AttributeError as refusal:
            messages.add(str(refusal))
    return len(messages) == 1


# What each built-in field accepts, so that a store which would fail is left to CPython.
_FIELD_TYPES: dict[type, dict[str, Any]] = {
    BaseException: {
        "__cause__": (BaseException, type(None)),
        "__context__": (BaseException, type(None)),
        "__traceback__": (types.TracebackType, type(None)),
        "__suppress_context__": bool,
        "args": tuple,
    },
    types.FunctionType: {
        "__defaults__": (tuple, type(None)),
        "__kwdefaults__": (dict, type(None)),
        "__annotations__": dict,
        **dict.fromkeys(("__name__", "__qualname__"), str),
        **dict.fromkeys(("__doc__", "__module__"), object),
        "__type_params__": tuple,
    },
    types.CellType: {"cell_contents": object},
    collections.defaultdict: {"default_factory": object},
    NameError: {"name": object},
}


def _set_member(t: Tracer, descriptor: Any, owner: Variable, value: Variable) -> Outcome:
    name, base = descriptor.__name__, descriptor.__objclass__
    if handler := SETTERS.get(descriptor):
        return handler(t, owner, value)
    if name == "__dict__" and type(owner) is Object and not (owner.source or owner.recipe):
        if not issubclass(t.type_of(value), dict):
            raise unsupported("a __dict__ that is no dict")
        owner.fields[name] = value
        return NONE
    is_slot = type(descriptor) is types.MemberDescriptorType and "__slots__" in vars(base)
    if value is NOTHING:
        allowed = base is types.CellType or (is_slot and get_field(t, owner, name) is not None)
    else:
        allowed = is_slot or issubclass(t.type_of(value), _FIELD_TYPES.get(base, {}).get(name, ()))
    # A StopIteration's value stays as it was made, and ours follows its arguments.
    if not allowed or (name == "args" and issubclass(t.type_of(owner), StopIteration)):
        raise unsupported(f"changing {base.__name__}.{name}")
    set_field(t, owner, name, value)
    if name == "__cause__":
        set_field(t, owner, "__suppress_context__", Constant(True))
    return NONE


def special_method(t: Tracer, owner: Variable, name: str) -> Outcome:
    """A method from the type alone, bound to the owner; or ``NOTHING``."""
    cls = t.type_of(owner)
    member = t.lookup(cls, name)
    found = NOTHING if member is None else bind(t, member, owner, cls)
    return found() if callable(found) else found


def name_of(t: Tracer, name: Variable) -> str:
    name = t.look(name)
    if not isinstance(name, Constant) or type(name.value) is not str:
        raise unsupported("an attribute name that is no string")
    return name.value
