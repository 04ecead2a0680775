"""Making functions and the other callables: methods, partials and getters."""

from __future__ import annotations

import functools
import operator
import types
from typing import TYPE_CHECKING, Any

from sot_core.bytecode import operations
from sot_core.tracer import attributes
from sot_core.tracer.containers import items_of, new_dict, table_of
from sot_core.tracer.fields import get_field
from sot_core.tracer.polyfills import protocol
from sot_core.tracer.registry import Outcome, handles
from sot_core.tracer.values import (
    NONE,
    Constant,
    Object,
    Variable,
    new_tuple,
    unsupported,
)

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer


@handles(callable)
def _callable(t: Tracer, value: Variable, /) -> Outcome:
    return Constant(t.lookup(t.type_of(value), "__call__") is not None)


@handles(types.MethodType)
def _method(t: Tracer, function: Variable, owner: Variable, /) -> Outcome:
    if t.type_of(function) is not types.FunctionType or t.is_singleton(owner, None):
        raise unsupported("this method")
    return attributes.bound_method(function, owner)


@handles(operations.make_function)
def _make_function(t: Tracer, code: Variable, namespace: Variable, closure: Variable) -> Outcome:
    assert isinstance(code, Constant)
    fields = {"__code__": code, "__globals__": namespace, "__closure__": closure}
    sample = types.FunctionType(code.value, {}, None, None, _empty_cells(code.value))
    for name in ("__name__", "__qualname__", "__doc__", "__defaults__", "__kwdefaults__"):
        fields[name] = Constant(getattr(sample, name))
    return Object(types.FunctionType, fields=fields)


def _empty_cells(code: types.CodeType) -> tuple[types.CellType, ...]:
    return tuple(types.CellType() for _ in code.co_freevars)


def _register_function_default(name: str, make: Any) -> None:
    def get(t: Tracer, function: Any) -> Outcome:
        if isinstance(function, Object) and not function.source and name not in function.fields:
            function.fields[name] = make(t, function)
        return get_field(t, function, name)

    if name in vars(types.FunctionType):
        attributes.GETTERS[vars(types.FunctionType)[name]] = get


_register_function_default("__annotations__", lambda t, _: new_dict(t))
_register_function_default("__type_params__", lambda t, _: Constant(()))
_register_function_default(
    "__module__",
    lambda t, function: table_of(t, function.fields["__globals__"]).get("__name__") or NONE,
)


@handles(operations.call_unpacked)
def _call_unpacked(t: Tracer, function: Variable, args: Variable, kwargs: Variable) -> Outcome:
    table = table_of(t, kwargs)
    if not all(type(name) is str for name in table.keys()):  # noqa: SIM118
        raise unsupported("keywords that are no strings")
    keywords: Any = {name: table.get(name) for name in table.keys()}  # noqa: SIM118
    return t.call(function, *items_of(t, args), **keywords)


@handles(functools.partial)
def _partial(t: Tracer, function: Variable, /, *args: Variable, **kwargs: Variable) -> Outcome:
    cls = t.type_of(function)
    if cls is functools.partial and not t.look(function).source:
        return t.inline(protocol.extend_partial, function, *args, **kwargs)
    if not t.lookup(cls, "__call__") or issubclass(cls, functools.partial):
        raise unsupported("this partial")
    fields = {"func": function, "args": new_tuple(*args), "keywords": new_dict(t, kwargs.items())}
    return Object(
        functools.partial, fields=fields, recipe=(protocol.make_partial, *fields.values())
    )


def _register_getter(cls: type, call: Any) -> None:
    @handles(cls)
    def make(t: Tracer, /, *keys: Variable, **keywords: Variable) -> Outcome:
        if not keys or (cls is not operator.itemgetter and t.type_of(keys[0]) is not str):
            raise unsupported(f"this {cls.__name__}")
        if keywords and cls is not operator.methodcaller:
            raise unsupported(f"this {cls.__name__}")
        if keywords:
            named = new_dict(t, keywords.items())
            recipe = (protocol.call_root, Constant(cls), new_tuple(*keys), named)
            return Object(cls, list(keys), {"keywords": named}, recipe)
        return Object(cls, list(keys), recipe=(cls, *keys))

    @handles(vars(cls)["__call__"])
    def apply(t: Tracer, getter: Variable, target: Variable, /) -> Outcome:
        getter = t.look(getter)
        assert isinstance(getter, Object)
        if getter.source is None:
            return t.inline(call, new_tuple(*getter.contents), target, **getter.fields)
        if getter.real.__reduce__()[0] is not cls:
            raise unsupported(f"this {cls.__name__}")
        keys = t.read(getter.real.__reduce__()[1], getter.source.apply(cls.__reduce__).item(1))
        return t.inline(call, keys, target)


_register_getter(operator.itemgetter, protocol.get_items)
_register_getter(operator.attrgetter, protocol.get_attributes)
_register_getter(operator.methodcaller, protocol.call_named)
