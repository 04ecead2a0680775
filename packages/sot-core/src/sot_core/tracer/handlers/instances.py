"""Making instances, exceptions among them."""

from __future__ import annotations

import builtins
import collections
import contextlib
import types
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sot_core.tracer import attributes, folding
from sot_core.tracer.containers import items_of, new_dict
from sot_core.tracer.fields import get_field, set_field
from sot_core.tracer.handlers.classes import class_in
from sot_core.tracer.polyfills import protocol
from sot_core.tracer.registry import Outcome, handles, methods
from sot_core.tracer.values import (
    NONE,
    Constant,
    Object,
    Variable,
    is_constant,
    is_mutable_class,
    new_tuple,
    unsupported,
)

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

_EXCEPTIONS = tuple(
    cls
    for cls in vars(builtins).values()
    if isinstance(cls, type) and issubclass(cls, BaseException) and "Group" not in cls.__name__
)
_UNICODE_FIELDS = ("encoding", "object", "start", "end", "reason")


@handles(vars(type)["__call__"])
def _instantiate(t: Tracer, cls: Variable, /, *args: Variable, **kwargs: Variable) -> Outcome:
    if t.lookup(class_in(t, cls), "__del__"):
        raise unsupported("making an object that has __del__")
    return t.inline(protocol.instantiate, cls, new_tuple(*args), new_dict(t, kwargs.items()))


def _blank(t: Tracer, cls_value: Variable, base: Any) -> Object:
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


@handles(object.__new__)
def _new_object(t: Tracer, cls: Variable, /, *args: Variable, **kwargs: Variable) -> Outcome:
    real: Any = class_in(t, cls)
    if (args or kwargs) and (
        real.__new__ is not object.__new__ or real.__init__ is object.__init__
    ):
        raise unsupported("a call with surplus arguments")
    return _blank(t, cls, object)


@handles(object.__init__)
def _init_object(t: Tracer, instance: Variable, /, *args: Variable, **kwargs: Variable) -> Outcome:
    cls: Any = t.type_of(instance)
    if (args or kwargs) and (cls.__init__ is not object.__init__ or cls.__new__ is object.__new__):
        raise unsupported("a call with surplus arguments")
    return NONE


def _register_mutable_new(base: Any) -> None:
    @handles(base.__new__)
    def new(t: Tracer, cls: Variable, /, *args: Variable, **kwargs: Variable) -> Outcome:
        instance = _blank(t, cls, base)
        if base in (list, set, collections.deque):
            instance.contents = base()
        return instance


for _base in (dict, list, set, collections.deque, types.SimpleNamespace):
    _register_mutable_new(_base)


@handles(tuple.__new__)
def _new_tuple(t: Tracer, cls: Variable, items: Variable = Constant(()), /) -> Outcome:
    if t.type_of(items) not in (tuple, list):
        return t.inline(protocol.new_tuple, cls, items)
    instance = _blank(t, cls, tuple)
    instance.contents = list(items_of(t, items))
    return instance


def _register_scalar_new(base: Any) -> None:
    @handles(base.__new__)
    def new(t: Tracer, cls: Variable, value: Variable, /) -> Outcome:
        if t.type_of(value) is not base or class_in(t, cls) is base:
            raise unsupported(f"converting to a {base.__name__}")
        instance = _blank(t, cls, base)
        instance.contents = value
        return instance


for _scalar in (int, float, str):
    _register_scalar_new(_scalar)


@handles(types.SimpleNamespace.__init__)
def _init_namespace(t: Tracer, namespace: Variable, /, **entries: Variable) -> Outcome:
    for name, value in entries.items():
        attributes.set_attribute(t, object, namespace, name, value)
    return NONE


@handles(*(cls.__new__ for cls in _EXCEPTIONS))
def _new_exception(t: Tracer, cls: Variable, /, *args: Variable, **kwargs: Variable) -> Outcome:
    real = class_in(t, cls)
    bases = [base for base in real.__mro__[:-1] if not is_mutable_class(base)]
    if not all(base in _EXCEPTIONS for base in bases):
        raise unsupported(f"making a {real.__name__}")
    if issubclass(real, OSError) and len(args) > 1:
        # The error number chooses the class.
        sample = _sample(t, real, args)
        instance = _blank(t, Constant(type(sample)), OSError)
        _copy_fields(t, instance, sample)
        return instance
    instance = _blank(t, cls, bases[0])
    instance.fields["args"] = new_tuple(*args)
    return instance


@handles(*methods(_EXCEPTIONS, "__init__"))
def _init_exception(t: Tracer, exception: Variable, /, *args: Variable) -> Outcome:
    exception, cls = t.look(exception), t.type_of(exception)
    if exception.source:
        raise unsupported("this exception's arguments")
    takes_apart = (SyntaxError, UnicodeEncodeError, UnicodeDecodeError, UnicodeTranslateError)
    if issubclass(cls, takes_apart) or (issubclass(cls, OSError) and len(args) > 1):
        _copy_fields(t, exception, _sample(t, cls, args))
    else:
        set_field(t, exception, "args", new_tuple(*args))
    return NONE


def _sample(t: Tracer, cls: type, args: Sequence[Variable]) -> Any:
    """A real exception, of a class that takes its arguments apart in ways that only it knows."""
    reals = [folding.to_real(t, arg) for arg in args]
    if cls in _EXCEPTIONS and is_constant(tuple(reals)):
        with contextlib.suppress(TypeError, ValueError, IndexError, OverflowError):
            if not hasattr(sample := cls(*reals), "characters_written"):
                return sample
    raise unsupported(f"making this {cls.__name__}")


def _copy_fields(t: Tracer, exception: Variable, sample: Any) -> None:
    set_field(t, exception, "args", Constant(sample.args))
    for base in type(sample).__mro__[:-3]:
        for name, member in vars(base).items():
            if type(member) is types.MemberDescriptorType and getattr(sample, name) is not None:
                set_field(t, exception, name, Constant(getattr(sample, name)))


def _stop_value(t: Tracer, stop: Object) -> Outcome:
    if stop.source:
        return get_field(t, stop, "value")
    return next(iter(items_of(t, stop.fields["args"])), NONE)


attributes.GETTERS[vars(StopIteration)["value"]] = _stop_value


@handles(BaseException.with_traceback)
def _with_traceback(t: Tracer, exception: Variable, traceback: Variable, /) -> Outcome:
    attributes.set_attribute(t, object, exception, "__traceback__", traceback)
    return exception


def _register_exception_text(method: Any) -> None:
    @handles(method)
    def text(t: Tracer, exception: Variable, /) -> Outcome:
        has_fields = t.look(exception).source or "filename" in t.look(exception).fields  # type: ignore[attr-defined]
        if has_fields and method.__objclass__ not in (BaseException, KeyError):
            raise unsupported("the text of an exception with fields")
        if issubclass(method.__objclass__, UnicodeError):
            fields = t.look(exception).fields  # type: ignore[attr-defined]
            pairs = (new_tuple(Constant(n), fields[n]) for n in _UNICODE_FIELDS if n in fields)
            operands = [Constant(method), new_tuple(*pairs)]
            return folding.fold(t, _text_from_fields, operands, may_defer=False)
        args = get_field(t, t.look(exception), "args") or NONE
        name = Constant(t.type_of(exception).__name__)
        return folding.fold(t, _text_of, [Constant(method), name, args], may_defer=False)


def _text_of(method: Any, name: str, args: tuple[Any, ...]) -> str:
    return str(method(type(name, (method.__objclass__,), {})(*args)))


def _text_from_fields(method: Any, fields: tuple[tuple[str, Any], ...]) -> str:
    """A Unicode error's text ignores its arguments."""
    blank = method.__objclass__.__new__(method.__objclass__)
    for name, value in fields:
        setattr(blank, name, value)
    return str(method(blank))


for _method_of_exception in methods(_EXCEPTIONS, "__str__", "__repr__"):
    _register_exception_text(_method_of_exception)
