"""Compiled parts of the standard library, and the hooks that ``copy`` relies on."""

from __future__ import annotations

import bisect
import collections
import copyreg
import functools
import heapq
import logging
import operator
import types
import typing
from typing import Any

from sot_core.tracer.polyfills import for_real
from sot_core.tracer.registry import methods, stands_for
from sot_core.tracer.values import is_written_in_python

_heap: Any = heapq


def has_plain_state(cls: type) -> bool:
    """Whether an instance is all in its ``__dict__`` and its items."""
    return all(
        base in (object, list, dict, tuple)
        or (is_written_in_python(base) and not vars(base).get("__slots__"))
        for base in cls.__mro__
    )


@stands_for(object.__reduce_ex__)
def _reduce(value: Any, protocol: int, /) -> Any:
    cls = type(value)
    if cls.__reduce__ is not object.__reduce__:
        return value.__reduce__()
    if protocol < 2 or not has_plain_state(cls) or hasattr(cls, "__getnewargs_ex__"):
        return for_real(object.__reduce_ex__, value, protocol)
    args = value.__getnewargs__() if hasattr(cls, "__getnewargs__") else ()
    state = value.__getstate__() if hasattr(value, "__getstate__") else _state(value)
    items = iter(value) if isinstance(value, list) else None
    entries = iter(value.items()) if isinstance(value, dict) else None
    return copyreg.__newobj__, (cls, *args), state, items, entries  # type: ignore[attr-defined]


@stands_for(*methods((object,), "__getstate__"))
def _state(value: Any, /) -> Any:
    if not has_plain_state(type(value)):
        return for_real(object.__getstate__, value)  # type: ignore[attr-defined, unused-ignore]
    return getattr(value, "__dict__", None) or None


@stands_for(types.SimpleNamespace.__reduce__)
def _reduce_namespace(namespace: Any, /) -> Any:
    return type(namespace), (), namespace.__dict__


@stands_for(types.SimpleNamespace.__eq__)
def _equal_namespaces(left: Any, right: Any, /) -> Any:
    is_namespace = isinstance(right, types.SimpleNamespace)
    return left.__dict__ == right.__dict__ if is_namespace else NotImplemented


@stands_for(collections.OrderedDict.__reduce__)
def _reduce_ordered(mapping: Any, /) -> Any:
    if type(mapping) is not collections.OrderedDict or mapping.__dict__:
        return for_real(collections.OrderedDict.__reduce__, mapping)
    return collections.OrderedDict, (), None, None, iter(mapping.items())


@stands_for(functools.cached_property.__get__)
def _cached(member: Any, instance: Any, owner: Any = None) -> Any:
    """Without the lock that Pythons before 3.12 take."""
    if instance is None:
        return member
    cache = getattr(instance, "__dict__", None)
    if type(cache) is not dict or member.attrname is None:
        return for_real(functools.cached_property.__get__, member, instance, owner)
    if member.attrname not in cache:
        cache[member.attrname] = member.func(instance)
    return cache[member.attrname]


@stands_for(logging.Logger.isEnabledFor)
def _is_enabled_for(logger: Any, /, level: int) -> Any:
    """Without the lock, which would make a break of every message that is never shown."""
    if logger.disabled:
        return False
    if level not in logger._cache:
        is_muted = logger.manager.disable >= level
        logger._cache[level] = not is_muted and level >= logger.getEffectiveLevel()
    return logger._cache[level]


if hasattr(typing, "_generic_class_getitem"):
    stands_for(vars(typing.Generic)["__class_getitem__"])(
        lambda cls, key, /: typing._generic_class_getitem(cls, key)  # type: ignore[attr-defined]
    )


class _Ranked:
    __slots__ = ("compare", "obj")

    def __init__(self, compare: Any, obj: Any) -> None:
        self.compare, self.obj = compare, obj


def _register_rank_comparison(name: str) -> None:
    test = getattr(operator, name)
    setattr(_Ranked, name, lambda one, other: test(one.compare(one.obj, other.obj), 0))


for _name in ("__eq__", "__lt__", "__le__", "__gt__", "__ge__"):
    _register_rank_comparison(_name)


@stands_for(functools.cmp_to_key)
def _cmp_to_key(mycmp: Any) -> Any:
    return functools.partial(_Ranked, mycmp)


@stands_for(collections._count_elements)  # type: ignore[attr-defined]
def _count_elements(mapping: Any, iterable: Any, /) -> None:
    for item in iterable:
        mapping[item] = mapping.get(item, 0) + 1


@stands_for(bisect.bisect_left)
def _bisect_left(a: Any, x: Any, /) -> int:
    return _bisect(len(a), lambda index: not a[index] < x)


@stands_for(bisect.bisect_right)
def _bisect_right(a: Any, x: Any, /) -> int:
    return _bisect(len(a), lambda index: x < a[index])


def _bisect(high: int, is_beyond: Any) -> int:
    low = 0
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if is_beyond(middle) else (middle + 1, high)
    return low


@stands_for(heapq.heappush)
def _heappush(heap: list[Any], item: Any, /) -> None:
    if type(heap) is not list:
        return for_real(heapq.heappush, heap, item)
    heap.append(item)
    _heap._siftdown(heap, 0, len(heap) - 1)


@stands_for(heapq.heappop)
def _heappop(heap: list[Any], /) -> Any:
    if type(heap) is not list or not heap:
        return for_real(heapq.heappop, heap)
    last = heap.pop()
    return heapq.heapreplace(heap, last) if heap else last


def _register_heap(heapify: Any, replace: Any, sift: Any) -> None:
    @stands_for(heapify)
    def arrange(heap: list[Any], /) -> None:
        if type(heap) is not list:
            return for_real(heapify, heap)
        for index in range(len(heap) // 2 - 1, -1, -1):
            sift(heap, index)

    @stands_for(replace)
    def replace_top(heap: list[Any], item: Any, /) -> Any:
        if type(heap) is not list or not heap:
            return for_real(replace, heap, item)
        top, heap[0] = heap[0], item
        sift(heap, 0)
        return top


_register_heap(heapq.heapify, heapq.heapreplace, _heap._siftup)
_register_heap(_heap._heapify_max, _heap._heapreplace_max, _heap._siftup_max)


@stands_for(operator.concat)
def _concat(left: Any, right: Any, /) -> Any:
    is_plain = type(left) is type(right) and type(left) in (list, tuple, str)
    return left + right if is_plain else for_real(operator.concat, left, right)


@stands_for(operator.countOf)
def _count_of(iterable: Any, item: Any, /) -> int:
    return list(iterable).count(item)


@stands_for(*filter(None, [getattr(operator, "call", None)]))
def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@stands_for(*methods((BaseException,), "add_note"))
def _add_note(exception: Any, note: str, /) -> None:
    if type(note) is not str or type(getattr(exception, "__notes__", [])) is not list:
        return for_real(exception.add_note, note)
    if not hasattr(exception, "__notes__"):
        exception.__notes__ = []
    exception.__notes__.append(note)
