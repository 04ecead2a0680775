"""Questions about classes: ``type``, ``isinstance`` and what an ``except`` clause catches."""

from __future__ import annotations

import abc
import types
from collections.abc import Callable
from typing import TYPE_CHECKING

from sot_core.bytecode import composites
from sot_core.runtime._hook import type_lookup
from sot_core.tracer.attributes import pinned_class
from sot_core.tracer.containers import items_of
from sot_core.tracer.fields import get_field
from sot_core.tracer.polyfills import protocol
from sot_core.tracer.registry import Outcome, handles
from sot_core.tracer.values import (
    NONE,
    Constant,
    Variable,
    is_written_in_python,
    unsupported,
)
from sot_guards import pinned, result_of

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

_DEEPEST_TUPLE = 8


def class_in(t: Tracer, value: Variable) -> type:
    value = t.look(value)
    if not isinstance(value, Constant) or not isinstance(value.value, type):
        raise unsupported(f"a {t.type_of(value).__name__} in place of a class")
    return value.value


@handles(type)
def _type(t: Tracer, value: Variable, /) -> Outcome:
    return pinned_class(t, t.type_of(value))


@handles(isinstance)
def _isinstance(t: Tracer, value: Variable, expected: Variable, /) -> Outcome:
    cls = t.type_of(value)
    answer = _is_subclass(t, cls, expected, "__instancecheck__")
    if answer is None:
        return t.inline(protocol.check_classes, value, expected, Constant("__instancecheck__"))
    if not answer and type_lookup(cls, "__class__", None) is not vars(object)["__class__"]:
        raise unsupported("isinstance of an object that gives its own __class__")
    return Constant(answer)


@handles(issubclass)
def _issubclass(t: Tracer, cls: Variable, expected: Variable, /) -> Outcome:
    answer = _is_subclass(t, class_in(t, cls), expected, "__subclasscheck__")
    if answer is None:
        return t.inline(protocol.check_classes, cls, expected, Constant("__subclasscheck__"))
    return Constant(answer)


def _is_subclass(
    t: Tracer, cls: type, expected: Variable, hook: str, depth: int = 0
) -> bool | None:
    """``None`` if a metaclass has to be asked."""
    if issubclass(t.type_of(expected), tuple):
        if depth > _DEEPEST_TUPLE:
            raise unsupported("so deeply nested a tuple of classes")
        answers = (_is_subclass(t, cls, item, hook, depth + 1) for item in items_of(t, expected))
        return next((answer for answer in answers if answer is not False), False)
    if t.type_of(expected).__name__ == "UnionType":
        return _is_subclass(t, cls, get_field(t, t.look(expected), "__args__") or NONE, hook)
    check = type_lookup(t.type_of(expected), hook, None)
    if check is vars(abc.ABCMeta)[hook]:
        # A class may be registered with it later.
        return _guarded_answer(t, issubclass, cls, class_in(t, expected))
    if check is not vars(type)[hook] and type(check) is not types.MethodDescriptorType:
        return None
    return _derives_from(t, cls, class_in(t, expected))


def _derives_from(t: Tracer, cls: type, base: type) -> bool:
    """Only a class that is written in Python can be given to, or taken from, ``__bases__``."""
    if cls is base or not (is_written_in_python(cls) and is_written_in_python(base)):
        return type.__subclasscheck__(base, cls)
    return _guarded_answer(t, type.__subclasscheck__, base, cls)


def _guarded_answer(t: Tracer, question: Callable[..., bool], *classes: type) -> bool:
    answer = t.read(question(*classes), result_of(question, *map(pinned, classes)))
    return t.is_singleton(answer, True)


@handles(composites.exception_matches)
def _exception_matches(t: Tracer, exception: Variable, expected: Variable) -> Outcome:
    is_tuple = issubclass(t.type_of(expected), tuple)
    classes = [class_in(t, item) for item in (items_of(t, expected) if is_tuple else [expected])]
    if not all(issubclass(cls, BaseException) for cls in classes):
        raise unsupported("catching what is no exception")
    return Constant(any(_derives_from(t, t.type_of(exception), cls) for cls in classes))
