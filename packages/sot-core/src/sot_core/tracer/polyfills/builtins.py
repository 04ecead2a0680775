"""Built-in functions that loop, or that call what they are given."""

from __future__ import annotations

import functools
import math
import types
from typing import Any

from sot_core.bytecode.instructions import EXHAUSTED
from sot_core.bytecode.operations import advance, find_special
from sot_core.tracer.polyfills import give_up
from sot_core.tracer.registry import stands_for


def on_numbers(function: Any, *numbers: Any) -> Any:
    """Calls the real built-in, or keeps the result a symbol."""
    return function(*numbers)


@stands_for(all)
def _all(iterable: Any, /) -> bool:
    for item in iterable:  # noqa: SIM110
        if not item:
            return False
    return True


@stands_for(any)
def _any(iterable: Any, /) -> bool:
    for item in iterable:  # noqa: SIM110
        if item:
            return True
    return False


@stands_for(sum)
def _sum(iterable: Any, /, start: Any = 0) -> Any:
    if isinstance(start, (str, bytes, bytearray)):
        give_up(TypeError, "sum() can't sum strings")
    total = start
    floats: list[Any] = []
    for item in iterable:
        # Newer Pythons compensate a run of floats for rounding, which the built-in has to do.
        if type(total) in (int, float) and (type(item) is float or (floats and type(item) is int)):
            floats.append(item)
            continue
        if floats:
            total, floats = on_numbers(sum, floats, total), []
        total = total + item
    return on_numbers(sum, floats, total) if floats else total


@stands_for(math.fsum)
def _fsum(iterable: Any, /) -> Any:
    return on_numbers(math.fsum, list(iterable))


@stands_for(math.prod)
def _prod(iterable: Any, /, *, start: Any = 1) -> Any:
    for item in iterable:
        start = start * item
    return start


@stands_for(min)
def _min(first: Any, /, *others: Any, key: Any = None, default: Any = EXHAUSTED) -> Any:
    return _extreme(min, (first, *others) if others else first, key, default, bool(others))


@stands_for(max)
def _max(first: Any, /, *others: Any, key: Any = None, default: Any = EXHAUSTED) -> Any:
    return _extreme(max, (first, *others) if others else first, key, default, bool(others))


def _extreme(function: Any, items: Any, key: Any, default: Any, is_spread: bool) -> Any:
    if is_spread and default is not EXHAUSTED:
        give_up(TypeError, "cannot specify a default with multiple positional arguments")
    best = best_rank = EXHAUSTED
    for item in items:
        rank = item if key is None else key(item)
        if best is EXHAUSTED:
            best, best_rank = item, rank
        elif key is None and type(item) is type(best) and type(item) in (int, float):
            best = best_rank = on_numbers(function, best, item)
        elif rank < best_rank if function is min else rank > best_rank:
            best, best_rank = item, rank
    if best is EXHAUSTED:
        return on_numbers(function, ()) if default is EXHAUSTED else default
    return best


@stands_for(sorted)
def _sorted(iterable: Any, /, *, key: Any = None, reverse: Any = False) -> Any:
    items = list(iterable)
    items.sort(key=key, reverse=reverse)
    return items


def sort_order(ranks: list[Any], reverse: Any) -> list[int]:
    """The indices in sorted order. The tracer computes this outright for constant ranks."""
    return sorted(range(len(ranks)), key=ranks.__getitem__, reverse=reverse)


def insertion_order(ranks: list[Any], reverse: Any) -> list[int]:
    """The same for any ranks, as CPython sorts a short list: a first run, then insertions."""
    order = list(range(len(ranks)))[:: -1 if reverse else 1]
    if len(order) < 2:
        return order
    run, descends = 2, bool(ranks[order[1]] < ranks[order[0]])
    while run < len(order) and bool(ranks[order[run]] < ranks[order[run - 1]]) is descends:
        run += 1
    ordered = order[:run][:: -1 if descends else 1]
    for index in order[run:]:
        low, high = 0, len(ordered)
        while low < high:
            middle = (low + high) // 2
            low, high = (
                (low, middle) if ranks[index] < ranks[ordered[middle]] else (middle + 1, high)
            )
        ordered.insert(low, index)
    return ordered[:: -1 if reverse else 1]


@stands_for(list.sort)
def _sort(items: list[Any], /, *, key: Any = None, reverse: Any = False) -> None:
    unsorted = list.copy(items)
    ranks = unsorted if key is None else _ranks(items, unsorted, key)
    ordered = list(map(unsorted.__getitem__, sort_order(ranks, reverse)))
    list.__setitem__(items, slice(None), ordered)


def _ranks(items: list[Any], unsorted: list[Any], key: Any) -> list[Any]:
    """While a list is sorted, it looks empty."""
    list.clear(items)
    ranks = []
    try:
        for item in unsorted:
            ranks.append(key(item))
        if list.__len__(items):
            give_up(ValueError, "list modified during sort")
    finally:
        list.__setitem__(items, slice(None), unsorted)
    return ranks


def join(separator: str, parts: Any) -> str:
    return str.join(separator, list(parts))


@stands_for(functools.reduce)
def _reduce(function: Any, iterable: Any, total: Any = EXHAUSTED, /) -> Any:
    iterator = iter(iterable)
    if total is EXHAUSTED:
        total = advance(iterator)
    if total is EXHAUSTED:
        give_up(TypeError, "reduce() of empty iterable with no initial value")
    for item in iterator:
        total = function(total, item)
    return total


@stands_for(vars(functools.partial)["__call__"])
def _call_partial(partial: Any, /, *args: Any, **kwargs: Any) -> Any:
    return partial.func(*partial.args, *args, **{**partial.keywords, **kwargs})


@stands_for(object.__ne__)
def _not_equal(left: Any, right: Any, /) -> Any:
    result = find_special(left, "__eq__")(right)
    return result if result is NotImplemented else not result


@stands_for(object.__str__)
def _str(value: Any, /) -> Any:
    return find_special(value, "__repr__")()


@stands_for(object.__format__)
def _format(value: Any, spec: str, /) -> str:
    if spec:
        give_up(TypeError, f"unsupported format string passed to {type(value).__name__}.__format__")
    return str(value)


@stands_for(vars(types.MethodType)["__eq__"])
def _same_method(left: Any, right: Any, /) -> Any:
    if type(right) is not type(left):
        return NotImplemented
    return left.__self__ is right.__self__ and left.__func__ == right.__func__
