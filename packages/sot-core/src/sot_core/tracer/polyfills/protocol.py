"""The parts of the object protocol that take more than one call."""

from __future__ import annotations

import functools
import operator
import sys
from typing import Any

from sot_core.bytecode.composites import type_name
from sot_core.bytecode.instructions import UNBOUND
from sot_core.bytecode.operations import find_special
from sot_core.tracer.polyfills import for_real, give_up


def call_descriptor(method: Any, owner: Any, args: Any, kwargs: Any) -> Any:
    if find_special(method, "__get__") is not UNBOUND:
        method = type(method).__get__(method, owner, type(owner))
    return method(*args, **kwargs)


def call_for_answer(function: Any, *args: Any) -> Any:
    return function(*args)


def call_for_effect(function: Any, args: Any) -> None:
    function(*args)


def get_with_fallback(owner: Any, name: str) -> Any:
    try:
        return find_special(owner, "__getattribute__")(name)
    except AttributeError:
        pass
    return find_special(owner, "__getattr__")(name)


def get_or_default(owner: Any, name: str, default: Any) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        return default


def own_variables(owner: Any) -> Any:
    found = getattr(owner, "__dict__", None)
    return for_real(vars, owner) if found is None else found


def has_attribute(owner: Any, name: str) -> bool:
    try:
        getattr(owner, name)
    except AttributeError:
        return False
    return True


def instantiate(cls: Any, args: Any, kwargs: Any) -> Any:
    instance = cls.__new__(cls, *args, **kwargs)
    if type(instance) is cls or issubclass(type(instance), cls):
        result = find_special(instance, "__init__")(*args, **kwargs)
        if result is not None:
            raise TypeError(f"__init__() should return None, not '{type_name(type(result))}'")
    return instance


def new_tuple(cls: Any, items: Any) -> Any:
    return tuple.__new__(cls, list(items))


def check_classes(value: Any, expected: Any, hook: str) -> bool:
    if isinstance(expected, tuple):
        check = isinstance if hook == "__instancecheck__" else issubclass
        for each in expected:  # noqa: SIM110
            if check(value, each):
                return True
        return False
    if hook == "__instancecheck__" and type(value) is expected:
        return True
    if find_special(expected, hook) is UNBOUND:
        give_up(TypeError, "arg 2 must be a type, a tuple of types, or a union")
    return bool(find_special(expected, hook)(value))


def binary(attempts: Any, symbol: str, left: Any, right: Any) -> Any:
    for name, one, other in attempts:
        result = find_special(one, name)(other)
        if result is not NotImplemented:
            return result
    if symbol == "==":
        return left is right
    if symbol == "!=":
        return left is not right
    names = f"'{type_name(type(left))}' and '{type_name(type(right))}'"
    if symbol in ("<", "<=", ">", ">="):
        give_up(TypeError, f"'{symbol}' not supported between instances of {names}")
    give_up(TypeError, f"unsupported operand type(s) for {symbol}: {names}")


def convert(value: Any, name: str, cls: type, *args: Any) -> Any:
    result = find_special(value, name)(*args)
    if type(result) is not cls and not (cls is str and isinstance(result, str)):
        found = type_name(type(result))
        if cls is bool:
            give_up(TypeError, f"__bool__ should return bool, returned {found}")
        give_up(
            TypeError,
            f"{name} returned non-{'string' if cls is str else cls.__name__} (type {found})",
        )
    return result


def length(value: Any) -> int:
    count = operator.index(find_special(value, "__len__")())
    if count < 0:
        raise ValueError("__len__() should return >= 0")
    return count


def has_items(value: Any) -> bool:
    return len(value) != 0


def is_false(value: Any) -> bool:
    return not bool(value)


def hash_by_method(value: Any) -> int:
    result = find_special(value, "__hash__")()
    if not isinstance(result, int):
        give_up(TypeError, "__hash__ method should return an integer")
    is_kept = result != -1 and -sys.maxsize - 1 <= result <= sys.maxsize
    return int(result) if is_kept else int.__hash__(result)


def get_at_index(sequence: Any, index: Any) -> Any:
    return sequence[operator.index(index)]


def subscript_class(cls: Any, key: Any) -> Any:
    return cls.__class_getitem__(key)


def contains(container: Any, item: Any) -> bool:
    return bool(find_special(container, "__contains__")(item))


def search(container: Any, item: Any) -> bool:
    for each in container:  # noqa: SIM110
        if each is item or each == item:
            return True
    return False


def exception_info(exception: BaseException | None) -> Any:
    if exception is None:
        return None, None, None
    return type(exception), exception, exception.__traceback__


def make_partial(function: Any, args: Any, keywords: Any) -> Any:
    return functools.partial(function, *args, **keywords)


def extend_partial(inner: Any, /, *args: Any, **keywords: Any) -> Any:
    return functools.partial(inner.func, *inner.args, *args, **{**inner.keywords, **keywords})


def get_items(keys: Any, target: Any) -> Any:
    found = []
    for key in keys:
        found.append(target[key])
    return found[0] if len(keys) == 1 else tuple(found)


def get_attributes(paths: Any, target: Any) -> Any:
    found = []
    for path in paths:
        value = target
        for name in path.split("."):
            value = getattr(value, name)
        found.append(value)
    return found[0] if len(paths) == 1 else tuple(found)


def call_named(call: Any, target: Any, keywords: Any = None) -> Any:
    return getattr(target, call[0])(*call[1:], **keywords or {})


def delegate(iterator: Any) -> Any:
    """``yield from``, as PEP 380 defines it."""
    method, argument = next, iterator
    while True:
        try:
            item = method(argument)
        except StopIteration as stop:
            return stop.value
        thrown = None
        try:
            sent = yield item
        except BaseException as exception:
            thrown = exception
        if thrown is None:
            method, argument = (next, iterator) if sent is None else (iterator.send, sent)
        elif isinstance(thrown, GeneratorExit):
            if hasattr(iterator, "close"):
                iterator.close()
            raise thrown
        elif hasattr(iterator, "throw"):
            method, argument = iterator.throw, thrown
        else:
            raise thrown


def call_root(function: Any, args: Any, kwargs: Any) -> Any:
    """The frame in which anything other than a plain function is translated."""
    return function(*args, **kwargs)
