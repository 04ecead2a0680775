"""Paddle's compiled helpers that are no operators."""

from __future__ import annotations

import math
from typing import Any

import paddle

from sot_core.tracer.registry import methods, stands_for

Size: Any = getattr(paddle, "Size", list)


class _NoContext:
    """A context manager or decorator that does nothing."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass

    def __call__(self, function: Any) -> Any:
        return function


def no_context() -> _NoContext:
    return _NoContext()


def _size_method(*names: str) -> Any:
    return stands_for(*(methods((Size,), *names) if Size is not list else ()))


def _as_size(items: list[Any]) -> Any:
    size = Size()
    list.extend(size, items)
    return size


@_size_method("__getitem__")
def _getitem(size: Any, key: Any, /) -> Any:
    found = list.__getitem__(size, key)
    return _as_size(found) if type(key) is slice else found


@_size_method("__add__")
def _add(size: Any, other: Any, /) -> Any:
    return _as_size([*size, *other]) if isinstance(other, (list, tuple)) else NotImplemented


@_size_method("__radd__")
def _reflected_add(size: Any, other: Any, /) -> Any:
    return _as_size([*other, *size]) if isinstance(other, (list, tuple)) else NotImplemented


@_size_method("__mul__", "__rmul__")
def _repeat(size: Any, count: Any, /) -> Any:
    return _as_size(list(size) * count)


@_size_method("__eq__")
def _equal(size: Any, other: Any, /) -> Any:
    return list(size) == list(other) if isinstance(other, (list, tuple)) else NotImplemented


@_size_method("__ne__")
def _unequal(size: Any, other: Any, /) -> Any:
    return list(size) != list(other) if isinstance(other, (list, tuple)) else NotImplemented


@_size_method("numel")
def _numel(size: Any, /) -> Any:
    return math.prod(size)
