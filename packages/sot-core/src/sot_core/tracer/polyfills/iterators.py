"""The iterator protocol, and the built-in iterators that wrap others."""

from __future__ import annotations

import operator
from typing import Any

from sot_core.bytecode.composites import make_exception, type_name
from sot_core.bytecode.instructions import EXHAUSTED, UNBOUND
from sot_core.bytecode.operations import advance, find_special
from sot_core.tracer.polyfills import for_real, give_up
from sot_core.tracer.registry import stands_for

SEQUENCE_ITERATOR = type(iter(type("Sequence", (), {"__getitem__": None})()))

CALLABLE_ITERATOR = type(iter(int, 0))


def disguise(cls: type, generator: Any) -> Any:
    """To the traced program, the generator is an instance of ``cls``."""
    return generator


def compound(cls: Any, step: Any, state: list[Any]) -> Any:
    """``cls(*state)``. While tracing, each item comes from ``step(state)``, which updates it."""
    return cls(*state)


def checked_iter(iterable: Any) -> Any:
    iterator = find_special(iterable, "__iter__")()
    if find_special(iterator, "__next__") is UNBOUND:
        raise TypeError(f"iter() returned non-iterator of type '{type_name(type(iterator))}'")
    return iterator


def by_index(sequence: Any) -> Any:
    index = 0
    while True:
        try:
            item = sequence[index]
        except (IndexError, StopIteration):
            return
        yield item
        index += 1


def until(function: Any, sentinel: Any) -> Any:
    while True:
        try:
            item = function()
        except StopIteration:
            return
        if item is sentinel or sentinel == item:
            return
        yield item


def backwards(sequence: Any) -> Any:
    if find_special(sequence, "__getitem__") is UNBOUND or hasattr(type(sequence), "__reversed__"):
        return for_real(reversed, sequence)
    return disguise(reversed, _from_the_end(sequence, len(sequence)))


def _from_the_end(sequence: Any, length: int) -> Any:
    for index in range(length - 1, -1, -1):
        yield sequence[index]


def call_next(iterator: Any) -> Any:
    try:
        return find_special(iterator, "__next__")()
    except StopIteration:
        return EXHAUSTED


def next_item(iterator: Any) -> Any:
    item = advance(iterator)
    if item is EXHAUSTED:
        raise StopIteration
    return item


def next_or(iterator: Any, default: Any) -> Any:
    item = advance(iterator)
    return default if item is EXHAUSTED else item


def throw(generator: Any, kind: Any, value: Any = None, traceback: Any = None) -> Any:
    if not isinstance(kind, type) or not issubclass(kind, BaseException):
        give_up(TypeError, "exceptions must be classes or instances deriving from BaseException")
    if value is None:
        value = make_exception(kind)
    elif not isinstance(value, kind):
        value = kind(*value) if isinstance(value, tuple) else kind(value)
    if traceback is not None:
        value.__traceback__ = traceback
    return generator.throw(value)


def close(generator: Any) -> Any:
    try:
        generator.throw(GeneratorExit())
    except GeneratorExit:
        return None
    except StopIteration as stop:
        return stop.value if _CLOSE_GIVES_RESULT else None
    raise RuntimeError("generator ignored GeneratorExit")


def _returning_when_closed() -> Any:
    try:
        yield
    except GeneratorExit:
        return True


next(_sample := _returning_when_closed())
_CLOSE_GIVES_RESULT = bool(_sample.close())


@stands_for(enumerate)
def _enumerate(iterable: Any, start: Any = 0) -> Any:
    return compound(enumerate, _count_one, [iter(iterable), operator.index(start)])


def _count_one(state: list[Any]) -> Any:
    # Counted first: if the segment ends in between, the real enumerate must go on after this item.
    index, item = state[1], EXHAUSTED
    state[1] = index + 1
    try:
        item = advance(state[0])
    finally:
        if item is EXHAUSTED:
            state[1] = index
    return EXHAUSTED if item is EXHAUSTED else (index, item)


@stands_for(zip)
def _zip(*iterables: Any, strict: Any = EXHAUSTED) -> Any:
    iterators = []
    for iterable in iterables:
        iterators.append(iter(iterable))
    if strict is EXHAUSTED:
        return compound(zip, _zip_one, iterators)
    if not _HAS_STRICT_ZIP:
        give_up(TypeError, "zip() takes no keyword arguments")
    return disguise(zip, _zip_strictly(iterators)) if strict else compound(zip, _zip_one, iterators)


_HAS_STRICT_ZIP = "strict" in (zip.__doc__ or "")


def _zip_one(iterators: list[Any]) -> Any:
    items = []
    for iterator in iterators:
        item = advance(iterator)
        if item is EXHAUSTED:
            return EXHAUSTED
        items.append(item)
    return tuple(items) if items else EXHAUSTED


def _zip_strictly(iterators: list[Any]) -> Any:
    while iterators:
        items = [advance(iterators[0])]
        for index in range(1, len(iterators)):
            items.append(advance(iterators[index]))
            if (items[index] is EXHAUSTED) != (items[0] is EXHAUSTED):
                side = "longer" if items[0] is EXHAUSTED else "shorter"
                others = "argument 1" if index == 1 else f"arguments 1-{index}"
                raise ValueError(f"zip() argument {index + 1} is {side} than {others}")
        if items[0] is EXHAUSTED:
            return
        yield tuple(items)


@stands_for(map)
def _map(function: Any, first: Any, /, *iterables: Any) -> Any:
    state = [function, iter(first)]
    for iterable in iterables:
        state.append(iter(iterable))
    return compound(map, _map_one, state)


def _map_one(state: list[Any]) -> Any:
    items = _zip_one(state[1:])
    try:
        return EXHAUSTED if items is EXHAUSTED else state[0](*items)
    except StopIteration:
        return EXHAUSTED


@stands_for(filter)
def _filter(function: Any, iterable: Any, /) -> Any:
    return compound(filter, _filter_one, [function, iter(iterable)])


def _filter_one(state: list[Any]) -> Any:
    try:
        for item in state[1]:
            if item if state[0] is None else state[0](item):
                return item
    except StopIteration:
        pass
    return EXHAUSTED
