"""Opcodes that are several steps, as plain Python with CPython's own messages.

The tracer inlines these, and they also run for real. None may use the syntax that it implements,
or keep ``UNBOUND`` in a local.
"""

from __future__ import annotations

import builtins
import sys
from collections.abc import Iterator
from typing import Any

from sot_core.bytecode.decoding import VERSION
from sot_core.bytecode.instructions import EXHAUSTED, UNBOUND
from sot_core.bytecode.operations import advance, current_exception, find_special

IMMUTABLE_TYPE = 1 << 8
HEAP_TYPE = 1 << 9
_HAS_CONTEXT_PROTOCOL_ERROR = VERSION >= (3, 11)
_HAS_NAME_IN_NAME_ERROR = VERSION >= (3, 10)


def type_name(cls: type) -> str:
    """As CPython's messages give it: a type written in C is named with its module."""
    in_c = cls.__flags__ & IMMUTABLE_TYPE or not cls.__flags__ & HEAP_TYPE
    if in_c and cls.__module__ != "builtins":
        return f"{cls.__module__}.{cls.__name__}"
    return cls.__name__


def _function_name(function: Any) -> str:
    if not hasattr(function, "__qualname__"):
        return str(function)
    module = getattr(function, "__module__", None)
    if module is None or module == "builtins":
        return f"{function.__qualname__}()"
    return f"{module}.{function.__qualname__}()"


def _has_special(value: Any, name: str) -> bool:
    return find_special(value, name) is not UNBOUND


def _is_iterable(value: Any) -> bool:
    if type(value) is tuple or type(value) is list or _has_special(value, "__iter__"):
        return True
    # NumPy's scalars can be indexed, but are not sequences.
    is_class_statement = type(value).__flags__ & HEAP_TYPE
    return _has_special(value, "__getitem__") and bool(
        is_class_statement or _has_special(value, "__len__")
    )


# Unpacking


def unpack(value: Any, count: int) -> tuple[Any, ...]:
    if (type(value) is tuple or type(value) is list) and len(value) == count:
        return tuple(value)
    iterator = _unpacking_iterator(value)
    items = _take(iterator, count)
    if len(items) < count:
        raise ValueError(f"not enough values to unpack (expected {count}, got {len(items)})")
    if advance(iterator) is not EXHAUSTED:
        raise ValueError(f"too many values to unpack (expected {count})")
    return tuple(items)


def unpack_starred(value: Any, before: int, after: int) -> tuple[Any, ...]:
    items = list(_unpacking_iterator(value))
    if len(items) < before + after:
        raise ValueError(
            f"not enough values to unpack (expected at least {before + after}, got {len(items)})"
        )
    end = len(items) - after
    return (*items[:before], items[before:end], *items[end:])


def _unpacking_iterator(value: Any) -> Iterator[Any]:
    if not _is_iterable(value):
        raise TypeError(f"cannot unpack non-iterable {type_name(type(value))} object")
    iterator: Iterator[Any] = iter(value)
    return iterator


def _take(iterator: Iterator[Any], count: int) -> list[Any]:
    items: list[Any] = []
    while len(items) < count:
        item = advance(iterator)
        if item is EXHAUSTED:
            break
        items.append(item)
    return items


# Displays and calls


def extend_list(target: list[Any], items: Any) -> None:
    if not _is_iterable(items):
        raise TypeError(f"Value after * must be an iterable, not {type_name(type(items))}")
    target.extend(items)


def pair_up(items: tuple[Any, ...]) -> dict[Any, Any]:
    """A dict from keys and values in turn."""
    return zip_dict(items[::2], items[1::2])


def zip_dict(keys: tuple[Any, ...], values: tuple[Any, ...]) -> dict[Any, Any]:
    result = {}
    for index in range(len(keys)):
        result[keys[index]] = values[index]
    return result


def update_dict(target: dict[Any, Any], source: Any) -> None:
    if type(source) is not dict and not hasattr(source, "keys"):
        raise TypeError(f"'{type_name(type(source))}' object is not a mapping")
    target.update(source)


def merge_keywords(function: Any, target: dict[str, Any], source: Any) -> None:
    if type(source) is not dict:
        if not hasattr(source, "keys"):
            raise TypeError(
                f"{_function_name(function)} argument after ** must be a mapping, "
                f"not {type_name(type(source))}"
            )
        source = dict(source)
    for key in source:
        if key in target:
            raise TypeError(
                f"{_function_name(function)} got multiple values for keyword argument '{key}'"
            )
        target[key] = source[key]


def star_arguments(function: Any, items: Any) -> tuple[Any, ...]:
    if type(items) is tuple:
        return items
    if not _is_iterable(items):
        raise TypeError(
            f"{_function_name(function)} argument after * must be an iterable, "
            f"not {type_name(type(items))}"
        )
    return tuple(items)


def implicit_super(function: Any, cls: type, instance: Any) -> Any:
    """``super()``, without needing the caller's frame."""
    return function(cls, instance) if function is super else function()


# Names


def delete_global(namespace: dict[str, Any], name: str) -> None:
    if name not in namespace:
        raise name_error(f"name '{name}' is not defined", name)
    del namespace[name]


def name_error(message: str, name: str) -> NameError:
    error = NameError(message)
    if _HAS_NAME_IN_NAME_ERROR:
        error.name = name
    return error


def import_name(level: int, names: Any, namespace: dict[str, Any], name: str) -> Any:
    return builtins.__import__(name, namespace, None, names, level)


def import_from(module: Any, name: str) -> Any:
    found = getattr(module, name, EXHAUSTED)
    if found is not EXHAUSTED:
        return found
    # In a circular import, a submodule is not yet an attribute of its package.
    package = getattr(module, "__name__", "<unknown module name>")
    if f"{package}.{name}" in sys.modules:
        return sys.modules[f"{package}.{name}"]
    path = getattr(module, "__file__", None)
    origin = repr(package)
    if path and getattr(getattr(module, "__spec__", None), "_initializing", False):
        origin = f"partially initialized module {origin} (most likely due to a circular import)"
    message = f"cannot import name {name!r} from {origin} ({path or 'unknown location'})"
    raise ImportError(message, name=package, path=path)


# Exceptions and context managers


def _is_exception_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)


def active_exception() -> BaseException:
    exception = current_exception()
    if exception is None:
        raise RuntimeError("No active exception to reraise")
    return exception


def make_exception(value: Any, role: str = "exceptions") -> BaseException:
    if isinstance(value, BaseException):
        return value
    if not _is_exception_class(value):
        raise TypeError(f"{role} must derive from BaseException")
    instance = value()
    if not isinstance(instance, BaseException):
        raise TypeError(
            f"calling {value!r} should have returned an instance of BaseException, "
            f"not {type(instance)!r}"
        )
    return instance


def chain_exception(value: Any, cause: Any) -> BaseException:
    exception = make_exception(value)
    exception.__cause__ = None if cause is None else make_exception(cause, "exception causes")
    return exception


def exception_matches(exception: BaseException, expected: Any) -> bool:
    matches = False
    for cls in expected if isinstance(expected, tuple) else (expected,):
        if not _is_exception_class(cls):
            raise TypeError(
                "catching classes that do not inherit from BaseException is not allowed"
            )
        # Not isinstance: an except clause ignores __instancecheck__.
        if cls in type(exception).__mro__:
            matches = True
    return matches


def context_methods(manager: Any) -> tuple[Any, Any]:
    for name in ("__enter__", "__exit__"):
        if _has_special(manager, name):
            continue
        if not _HAS_CONTEXT_PROTOCOL_ERROR:
            raise AttributeError(name)
        detail = " (missed __exit__ method)" if name == "__exit__" else ""
        raise TypeError(
            f"'{type_name(type(manager))}' object does not support "
            f"the context manager protocol{detail}"
        )
    return find_special(manager, "__enter__"), find_special(manager, "__exit__")
