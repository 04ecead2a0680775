"""Attributes, classes, functions and exceptions."""

from __future__ import annotations

import abc
import builtins
import collections
import functools
import operator
import threading
import types
from typing import TYPE_CHECKING, Any

from sot_core.bytecode import composites, operations
from sot_core.errors import BreakGraphError, FallbackError
from sot_core.runtime._hook import type_lookup
from sot_core.tracer import attributes, folding
from sot_core.tracer.attributes import MISSING, name_of, pinned_class
from sot_core.tracer.calls import call_special
from sot_core.tracer.containers import items_of, new_dict, table_of
from sot_core.tracer.fields import get_field, set_field
from sot_core.tracer.polyfills import protocol
from sot_core.tracer.registry import Outcome, means, methods
from sot_core.tracer.values import (
    NONE,
    NOT_IMPLEMENTED,
    NOTHING,
    SCALARS,
    TRUE,
    Address,
    Constant,
    Object,
    Value,
    is_mutable_class,
    new_tuple,
    unsupported,
)
from sot_guards import Source

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

_BASES = (
    *(object, type, super, dict, list, tuple, set, frozenset, int, float, str, BaseException),
    *(collections.deque, collections.defaultdict, types.SimpleNamespace, types.ModuleType),
    *(threading.local, functools.partial),
)
_EXCEPTIONS = tuple(
    cls
    for cls in vars(builtins).values()
    if isinstance(cls, type)
    and issubclass(cls, BaseException)
    # These take their arguments apart, in ways that only the real constructor knows.
    and not issubclass(cls, (SyntaxError, UnicodeError))
    and "Group" not in cls.__name__
)


def class_in(t: Tracer, value: Value) -> type:
    value = t.look(value)
    if not isinstance(value, Constant) or not isinstance(value.value, type):
        raise unsupported(f"a {t.type_of(value).__name__} in place of a class")
    return value.value


@means(getattr)
def _getattr(t: Tracer, owner: Value, name: Value, default: Value | None = None, /) -> Outcome:
    if default and _may_run_code(t, owner, name_of(t, name)):
        return t.inline(protocol.get_or_default, owner, name, default)
    found = attributes.get_attribute(t, owner, name_of(t, name))
    if found is MISSING and default is None:
        raise attributes.no_attribute(t, owner, name_of(t, name))
    return default if found is MISSING else found


@means(hasattr)
def _hasattr(t: Tracer, owner: Value, name: Value, /) -> Outcome:
    if _may_run_code(t, owner, name_of(t, name)):
        return t.inline(protocol.has_attribute, owner, name)
    return Constant(attributes.get_attribute(t, owner, name_of(t, name)) is not MISSING)


def _may_run_code(t: Tracer, owner: Value, name: str) -> bool:
    """Whether the look-up might call something, whose ``AttributeError`` has to be caught."""
    cls = t.type_of(owner)
    member = t.lookup(cls, name)
    return bool(
        issubclass(cls, (type, super, types.ModuleType, types.MethodType))
        or t.lookup(cls, "__getattr__")
        or not isinstance(t.lookup(cls, "__getattribute__"), Constant)
        or (member and not isinstance(member, Constant))
    )


@means(setattr)
def _setattr(t: Tracer, owner: Value, name: Value, value: Value, /) -> Outcome:
    return call_special(t, owner, "__setattr__", [name, value], {})


@means(delattr)
def _delattr(t: Tracer, owner: Value, name: Value, /) -> Outcome:
    return call_special(t, owner, "__delattr__", [name], {})


def _register_attribute_slots(base: type) -> None:
    @means(*methods((base,), "__getattribute__"))
    def get(t: Tracer, owner: Value, name: Value, /) -> Outcome:
        return attributes.builtin_getattribute(t, base, owner, name_of(t, name))

    @means(*methods((base,), "__setattr__", "__delattr__"))
    def put(t: Tracer, owner: Value, name: Value, value: Value = NOTHING, /) -> Outcome:
        return attributes.set_attribute(t, base, owner, name_of(t, name), value)


for _base in _BASES:
    _register_attribute_slots(_base)


@means(operations.find_special)
def _find_special(t: Tracer, owner: Value, name: Value) -> Outcome:
    return attributes.special_method(t, owner, name_of(t, name))


@means(*methods((types.FunctionType, property, classmethod, staticmethod), "__get__"))
def _get(t: Tracer, member: Value, owner: Value, cls: Value = NONE, /) -> Outcome:
    if is_mutable_class(t.type_of(member)):
        if not issubclass(t.type_of(member), property) or t.is_singleton(owner, None):
            raise unsupported("the inherited __get__ of a descriptor")
        return t.call(get_field(t, t.look(member), "fget") or NONE, owner)
    instance = None if t.is_singleton(owner, None) else owner
    found = attributes.bind(t, member, instance, t.type_of(owner) if instance else class_in(t, cls))
    return found() if callable(found) else found


@means(types.MethodType)
def _method(t: Tracer, function: Value, owner: Value, /) -> Outcome:
    if t.type_of(function) is not types.FunctionType or t.is_singleton(owner, None):
        raise unsupported("this method")
    return attributes.bound_method(function, owner)


@means(vars)
def _vars(t: Tracer, owner: Value | None = None, /) -> Outcome:
    return t.inline(protocol.own_variables, owner) if owner else t.call(Constant(locals))


@means(type)
def _type(t: Tracer, value: Value, /) -> Outcome:
    return pinned_class(t, t.type_of(value))


@means(id)
def _id(t: Tracer, value: Value, /) -> Outcome:
    value = t.look(value)
    t.identify(value)
    identity = id(value.value) if isinstance(value, Constant) else value
    return t.addresses.setdefault(identity, Address(value))


@means(callable)
def _callable(t: Tracer, value: Value, /) -> Outcome:
    return Constant(t.lookup(t.type_of(value), "__call__") is not None)


@means(isinstance)
def _isinstance(t: Tracer, value: Value, expected: Value, /) -> Outcome:
    cls = t.type_of(value)
    answer = _is_subclass(t, cls, expected, "__instancecheck__")
    if answer is None:
        return t.inline(protocol.check_classes, value, expected, Constant("__instancecheck__"))
    if not answer and type_lookup(cls, "__class__", None) is not vars(object)["__class__"]:
        raise unsupported("isinstance of an object that gives its own __class__")
    return Constant(answer)


@means(issubclass)
def _issubclass(t: Tracer, cls: Value, expected: Value, /) -> Outcome:
    answer = _is_subclass(t, class_in(t, cls), expected, "__subclasscheck__")
    if answer is None:
        return t.inline(protocol.check_classes, cls, expected, Constant("__subclasscheck__"))
    return Constant(answer)


def _is_subclass(t: Tracer, cls: type, expected: Value, hook: str) -> bool | None:
    """``None`` if a metaclass has to be asked."""
    if issubclass(t.type_of(expected), tuple):
        answers = (_is_subclass(t, cls, item, hook) for item in items_of(t, expected))
        return next((answer for answer in answers if answer is not False), False)
    if t.type_of(expected).__name__ == "UnionType":
        return _is_subclass(t, cls, get_field(t, t.look(expected), "__args__") or NONE, hook)
    check = type_lookup(t.type_of(expected), hook, None)
    if check is vars(abc.ABCMeta)[hook]:
        # Registering a class with any ABC changes the token.
        t.concrete(t.observe(abc.get_cache_token))
    elif check is not vars(type)[hook] and type(check) is not types.MethodDescriptorType:
        return None
    return issubclass(cls, class_in(t, expected))


@means(composites.exception_matches)
def _exception_matches(t: Tracer, exception: Value, expected: Value) -> Outcome:
    is_tuple = issubclass(t.type_of(expected), tuple)
    classes = [class_in(t, item) for item in (items_of(t, expected) if is_tuple else [expected])]
    if not all(issubclass(cls, BaseException) for cls in classes):
        raise unsupported("catching what is no exception")
    return Constant(any(cls in t.type_of(exception).__mro__ for cls in classes))


@means(super)
def _super(t: Tracer, start: Value | None = None, owner: Value | None = None, /) -> Outcome:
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


def _implicit_super_arguments(t: Tracer) -> tuple[Value, Value]:
    frame = t.frames[-1]
    code, names = frame.program.code, frame.program.slots
    if code.co_argcount and "__class__" in code.co_freevars:
        cls = get_field(t, t.look(frame.slots[names.index("__class__")]), "cell_contents")
        owner: Value | None = frame.slots[0]
        if names[0] in code.co_cellvars:
            owner = get_field(t, t.look(frame.slots[0]), "cell_contents")
        if cls and owner and not t.is_unbound(owner):
            return cls, owner
    raise FallbackError("super() needs the real frame")


@means(vars(type)["__call__"])
def _instantiate(t: Tracer, cls: Value, /, *args: Value, **kwargs: Value) -> Outcome:
    if t.lookup(class_in(t, cls), "__del__"):
        raise unsupported("making an object that has __del__")
    return t.inline(protocol.instantiate, cls, new_tuple(*args), new_dict(t, kwargs.items()))


def _blank(t: Tracer, cls_value: Value, base: Any) -> Object:
    """A new instance, if the real ``base.__new__`` would make one without looking further."""
    cls = class_in(t, cls_value)
    try:
        if t.lookup(cls, "__del__") or type(base.__new__(cls)) is not cls:
            raise TypeError
    except TypeError:
        raise unsupported(f"making a {cls.__name__}") from None
    instance = Object(cls)
    instance.maker = base
    return instance


@means(object.__new__)
def _new_object(t: Tracer, cls: Value, /, *args: Value, **kwargs: Value) -> Outcome:
    real: Any = class_in(t, cls)
    if (args or kwargs) and (
        real.__new__ is not object.__new__ or real.__init__ is object.__init__
    ):
        raise unsupported("a call with surplus arguments")
    return _blank(t, cls, object)


@means(object.__init__)
def _init_object(t: Tracer, instance: Value, /, *args: Value, **kwargs: Value) -> Outcome:
    cls: Any = t.type_of(instance)
    if (args or kwargs) and (cls.__init__ is not object.__init__ or cls.__new__ is object.__new__):
        raise unsupported("a call with surplus arguments")
    return NONE


def _register_mutable_new(base: Any) -> None:
    @means(base.__new__)
    def new(t: Tracer, cls: Value, /, *args: Value, **kwargs: Value) -> Outcome:
        instance = _blank(t, cls, base)
        if base in (list, set, collections.deque):
            instance.contents = base()
        return instance


for _base in (dict, list, set, collections.deque, types.SimpleNamespace):
    _register_mutable_new(_base)


@means(tuple.__new__)
def _new_tuple(t: Tracer, cls: Value, items: Value = Constant(()), /) -> Outcome:
    if t.type_of(items) not in (tuple, list):
        return t.inline(protocol.new_tuple, cls, items)
    instance = _blank(t, cls, tuple)
    instance.contents = list(items_of(t, items))
    return instance


def _register_scalar_new(base: Any) -> None:
    @means(base.__new__)
    def new(t: Tracer, cls: Value, value: Value, /) -> Outcome:
        if t.type_of(value) is not base or class_in(t, cls) is base:
            raise unsupported(f"converting to a {base.__name__}")
        instance = _blank(t, cls, base)
        instance.contents = value
        return instance


for _base in (int, float, str):
    _register_scalar_new(_base)


@means(types.SimpleNamespace.__init__)
def _init_namespace(t: Tracer, namespace: Value, /, **entries: Value) -> Outcome:
    for name, value in entries.items():
        attributes.set_attribute(t, object, namespace, name, value)
    return NONE


@means(*(cls.__new__ for cls in _EXCEPTIONS))
def _new_exception(t: Tracer, cls: Value, /, *args: Value, **kwargs: Value) -> Outcome:
    real = class_in(t, cls)
    bases = [base for base in real.__mro__[:-1] if not is_mutable_class(base)]
    if not all(base in _EXCEPTIONS for base in bases) or (
        issubclass(real, OSError) and len(args) > 1
    ):
        raise unsupported(f"making a {real.__name__}")
    instance = _blank(t, cls, bases[0])
    instance.fields["args"] = new_tuple(*args)
    return instance


@means(*methods(_EXCEPTIONS, "__init__"))
def _init_exception(t: Tracer, exception: Value, /, *args: Value) -> Outcome:
    if t.look(exception).source or (issubclass(t.type_of(exception), OSError) and len(args) > 1):
        raise unsupported("this exception's arguments")
    set_field(t, t.look(exception), "args", new_tuple(*args))
    return NONE


def _stop_value(t: Tracer, stop: Object) -> Outcome:
    if stop.source:
        return get_field(t, stop, "value")
    return next(iter(items_of(t, stop.fields["args"])), NONE)


attributes.GETTERS[vars(StopIteration)["value"]] = _stop_value


@means(BaseException.with_traceback)
def _with_traceback(t: Tracer, exception: Value, traceback: Value, /) -> Outcome:
    attributes.set_attribute(t, object, exception, "__traceback__", traceback)
    return exception


def _register_exception_text(method: Any) -> None:
    @means(method)
    def text(t: Tracer, exception: Value, /) -> Outcome:
        if t.look(exception).source and method.__objclass__ in (OSError, ImportError):
            raise unsupported("the text of an exception with fields")
        args = folding.to_real(t, get_field(t, t.look(exception), "args") or NONE)
        twin = type(t.type_of(exception).__name__, (method.__objclass__,), {})
        return Constant(method(twin(*args)))


for _method_of_exception in methods(_EXCEPTIONS, "__str__", "__repr__"):
    _register_exception_text(_method_of_exception)


@means(operations.make_function)
def _make_function(t: Tracer, code: Value, namespace: Value, closure: Value) -> Outcome:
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


@means(operations.call_unpacked)
def _call_unpacked(t: Tracer, function: Value, args: Value, kwargs: Value) -> Outcome:
    table = table_of(t, kwargs)
    if not all(type(name) is str for name in table.keys()):  # noqa: SIM118
        raise unsupported("keywords that are no strings")
    keywords: Any = {name: table.get(name) for name in table.keys()}  # noqa: SIM118
    return t.call(function, *items_of(t, args), **keywords)


@means(functools.partial)
def _partial(t: Tracer, function: Value, /, *args: Value, **kwargs: Value) -> Outcome:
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
    @means(cls)
    def make(t: Tracer, /, *keys: Value, **keywords: Value) -> Outcome:
        if not keys or (cls is not operator.itemgetter and t.type_of(keys[0]) is not str):
            raise unsupported(f"this {cls.__name__}")
        if keywords and cls is not operator.methodcaller:
            raise unsupported(f"this {cls.__name__}")
        if keywords:
            named = new_dict(t, keywords.items())
            recipe = (protocol.call_root, Constant(cls), new_tuple(*keys), named)
            return Object(cls, list(keys), {"keywords": named}, recipe)
        return Object(cls, list(keys), recipe=(cls, *keys))

    @means(vars(cls)["__call__"])
    def apply(t: Tracer, getter: Value, target: Value, /) -> Outcome:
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


def are_identical(t: Tracer, left: Value, right: Value) -> bool:
    for one, other in ((left, right), (right, left)):
        if type(one) is Constant and (one.value is None or type(one.value).__name__ in _SINGLETONS):
            return t.is_singleton(other, one.value)
    if left is right:
        return True
    if t.type_of(left) is not t.type_of(right):
        return False
    if t.type_of(left) in (bool, type(None)):
        return t.concrete(left).value is t.concrete(right).value  # type: ignore[attr-defined]
    left, right = t.look(left), t.look(right)
    if left is right:
        return True
    if (
        t.type_of(left) in (*SCALARS, tuple, frozenset, types.MethodType)
        or "dtype" in str(t.type_of(left)).lower()
    ):
        return _are_same_immutable(t, left, right)
    if isinstance(left, Constant) and isinstance(right, Constant):
        return left.value is right.value
    for one, other in ((left, right), (right, left)):
        if isinstance(one, Constant):
            return t.pin(one.value) is other
    t.identify(left, right)
    return False


_SINGLETONS = ("bool", "Marker", "ellipsis", "NotImplementedType")


def _are_same_immutable(t: Tracer, left: Value, right: Value) -> bool:
    """Equal immutable values may or may not be one object: ask the real ones where they exist."""
    operands = [each.source or getattr(each, "value", each) for each in (left, right)]
    if any(isinstance(operand, Value) for operand in operands):
        if isinstance(left, Object) and isinstance(right, Object) and items_of(t, left):
            return False
        raise unsupported("the identity of a computed value")
    if not (left.source or right.source):
        return operands[0] is operands[1]
    reals = [t.real_of(each) for each in (left, right)]
    answer = t.read(reals[0] is reals[1], Source("{}({}, {})", operator.is_, *operands))
    return t.is_singleton(answer, True)


@means(operator.is_)
def _is(t: Tracer, left: Value, right: Value, /) -> Outcome:
    return Constant(are_identical(t, left, right))


@means(operator.is_not)
def _is_not(t: Tracer, left: Value, right: Value, /) -> Outcome:
    return Constant(not are_identical(t, left, right))


@means(object.__eq__)
def _object_equals(t: Tracer, left: Value, right: Value, /) -> Outcome:
    return TRUE if are_identical(t, left, right) else NOT_IMPLEMENTED
