"""The itertools module, as generators. Each takes hold of its iterables when it is called."""

from __future__ import annotations

import itertools
import operator
from typing import Any

from sot_core.bytecode.instructions import EXHAUSTED
from sot_core.bytecode.operations import advance
from sot_core.tracer.polyfills import for_real, give_up
from sot_core.tracer.polyfills.containers import matches
from sot_core.tracer.polyfills.iterators import disguise
from sot_core.tracer.registry import methods, stands_for

_TEE: type = type(itertools.tee(())[0])


@stands_for(itertools.chain)
def _chain(*iterables: Any) -> Any:
    return disguise(itertools.chain, _flatten(iterables))


@stands_for(*methods((itertools.chain,), "from_iterable"))
def _from_iterable(cls: type, iterables: Any, /) -> Any:
    return disguise(itertools.chain, _flatten(iter(iterables)))


def _flatten(iterables: Any) -> Any:
    for iterable in iterables:
        for item in iterable:  # noqa: UP028
            yield item


@stands_for(itertools.count)
def _count(start: Any = 0, step: Any = 1) -> Any:
    if type(start) not in (int, float) or type(step) not in (int, float):
        return for_real(itertools.count, start, step)
    return disguise(itertools.count, _counting(start, step))


def _counting(number: Any, step: Any) -> Any:
    while True:
        yield number
        number = number + step


@stands_for(itertools.repeat)
def _repeat(object: Any, times: Any = EXHAUSTED) -> Any:
    rounds = _counting(0, 1) if times is EXHAUSTED else range(times)
    return disguise(itertools.repeat, (object for _ in rounds))


@stands_for(itertools.cycle)
def _cycle(iterable: Any, /) -> Any:
    return disguise(itertools.cycle, _cycling(iter(iterable), []))


def _cycling(iterator: Any, seen: list[Any]) -> Any:
    for item in iterator:
        seen.append(item)
        yield item
    while seen:
        yield from seen


@stands_for(itertools.islice)
def _islice(iterable: Any, first: Any, /, *rest: Any) -> Any:
    bounds = slice(first, *rest)
    for bound in (bounds.start, bounds.stop, bounds.step):
        if bound is not None and (type(bound) is not int or bound < 0 or bounds.step == 0):
            return for_real(itertools.islice, iterable, first, *rest)
    start, step = bounds.start or 0, bounds.step or 1
    return disguise(itertools.islice, _slicing(iter(iterable), start, bounds.stop, step))


def _slicing(iterator: Any, start: int, stop: int | None, step: int) -> Any:
    index = 0
    while stop is None or index < max(start, stop):
        item = advance(iterator)
        if item is EXHAUSTED:
            return
        if index >= start and (index - start) % step == 0:
            yield item
        index += 1


@stands_for(itertools.accumulate)
def _accumulate(iterable: Any, func: Any = None, *, initial: Any = None) -> Any:
    combine = operator.add if func is None else func
    return disguise(itertools.accumulate, _accumulating(iter(iterable), combine, initial))


def _accumulating(iterator: Any, combine: Any, total: Any) -> Any:
    if total is None:
        total = advance(iterator)
    if total is not EXHAUSTED:
        yield total
        for item in iterator:
            total = combine(total, item)
            yield total


@stands_for(itertools.zip_longest)
def _zip_longest(*iterables: Any, fillvalue: Any = None) -> Any:
    return disguise(itertools.zip_longest, _zipping(list(map(iter, iterables)), fillvalue))


def _zipping(iterators: list[Any], filler: Any) -> Any:
    active = len(iterators)
    while active:
        items = []
        for index, iterator in enumerate(iterators):
            item = filler if iterator is None else advance(iterator)
            if item is EXHAUSTED:
                iterators[index], item, active = None, filler, active - 1
            items.append(item)
        if active:
            yield tuple(items)


@stands_for(itertools.starmap)
def _starmap(function: Any, iterable: Any, /) -> Any:
    return disguise(itertools.starmap, (function(*args) for args in iterable))


@stands_for(itertools.compress)
def _compress(data: Any, selectors: Any) -> Any:
    return disguise(itertools.compress, (item for item, keep in zip(data, selectors) if keep))


@stands_for(itertools.filterfalse)
def _filterfalse(predicate: Any, iterable: Any, /) -> Any:
    test = bool if predicate is None else predicate
    return disguise(itertools.filterfalse, (item for item in iterable if not test(item)))


@stands_for(itertools.takewhile)
def _takewhile(predicate: Any, iterable: Any, /) -> Any:
    return disguise(itertools.takewhile, _taking(predicate, iter(iterable)))


def _taking(predicate: Any, iterator: Any) -> Any:
    for item in iterator:
        if not predicate(item):
            return
        yield item


@stands_for(itertools.dropwhile)
def _dropwhile(predicate: Any, iterable: Any, /) -> Any:
    return disguise(itertools.dropwhile, _dropping(predicate, iter(iterable)))


def _dropping(predicate: Any, iterator: Any) -> Any:
    is_dropping = True
    for item in iterator:
        is_dropping = is_dropping and predicate(item)
        if not is_dropping:
            yield item


@stands_for(*filter(None, [getattr(itertools, "pairwise", None)]))
def _pairwise(iterable: Any, /) -> Any:
    return disguise(itertools.pairwise, _pairing(iter(iterable)))  # type: ignore[attr-defined, unused-ignore]


def _pairing(iterator: Any) -> Any:
    previous = EXHAUSTED
    for item in iterator:
        if previous is not EXHAUSTED:
            yield previous, item
        previous = item


@stands_for(*filter(None, [getattr(itertools, "batched", None)]))
def _batched(iterable: Any, n: int) -> Any:
    cls = itertools.batched  # type: ignore[attr-defined, unused-ignore]
    if type(n) is not int or n < 1:
        return for_real(cls, iterable, n)
    return disguise(cls, _batching(iter(iterable), n))


def _batching(iterator: Any, size: int) -> Any:
    while batch := tuple(_slicing(iterator, 0, size, 1)):
        yield batch


@stands_for(itertools.tee)
def _tee(iterable: Any, count: int = 2, /) -> Any:
    # A tee of a tee is made by copying, which only a real one can do.
    if type(count) is not int or count < 1 or hasattr(iterable, "__copy__"):
        return for_real(itertools.tee, iterable, count)
    iterator, seen = iter(iterable), []  # type: ignore[var-annotated]
    branches = []
    for _ in range(count):
        branches.append(disguise(_TEE, _replaying(iterator, seen)))
    return tuple(branches)


def _replaying(iterator: Any, seen: list[Any]) -> Any:
    index = 0
    while True:
        if index == len(seen):
            seen.append(advance(iterator))
        if seen[index] is EXHAUSTED:
            return
        yield seen[index]
        index += 1


@stands_for(itertools.groupby)
def _groupby(iterable: Any, key: Any = None) -> Any:
    return disguise(itertools.groupby, _grouping(iter(iterable), key))


def _grouping(iterator: Any, key: Any) -> Any:
    pending: list[Any] = []  # The item that has been read but not given, and its key.
    current = target = EXHAUSTED

    def has_pending() -> bool:
        if not pending and (item := advance(iterator)) is not EXHAUSTED:
            pending.append((item, item if key is None else key(item)))
        return bool(pending)

    def group(token: Any) -> Any:
        while current is token and has_pending() and matches(target, pending[0][1]):
            yield pending.pop()[0]

    while has_pending():
        if target is not EXHAUSTED and matches(target, pending[0][1]):
            pending.pop()
            continue
        current, target = [], pending[0][1]  # type: ignore[assignment]
        yield target, group(current)
        current = EXHAUSTED


def index_patterns(function: Any, *args: Any) -> list[tuple[int, ...]]:
    """What a combinatoric iterator gives for ranges. The tracer computes this outright."""
    return list(function(*args))


def _picking(pools: Any, patterns: Any) -> Any:
    for pattern in patterns:
        yield tuple(map(operator.getitem, pools, pattern))


@stands_for(itertools.product)
def _product(*iterables: Any, repeat: int = 1) -> Any:
    if repeat < 0:
        give_up(ValueError, "repeat argument cannot be negative")
    pools = list(map(tuple, iterables)) * repeat
    patterns = index_patterns(itertools.product, *map(range, map(len, pools)))
    return disguise(itertools.product, _picking(pools, patterns))


def _register_selection(cls: Any) -> None:
    @stands_for(cls)
    def select(iterable: Any, r: Any = None) -> Any:
        pool = tuple(iterable)
        patterns = index_patterns(cls, range(len(pool)), r)
        return disguise(cls, _picking([pool] * (len(pool) if r is None else r), patterns))


for _cls in (
    itertools.combinations,
    itertools.combinations_with_replacement,
    itertools.permutations,
):
    _register_selection(_cls)
