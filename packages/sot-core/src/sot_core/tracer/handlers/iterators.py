"""Iteration. The commonest iterators can be made real at a break, and looked into after one."""

from __future__ import annotations

import collections
import gc
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sot_core.bytecode import operations
from sot_core.bytecode.instructions import EXHAUSTED
from sot_core.errors import BreakGraphError
from sot_core.reasons import UnsupportedIteratorBreak
from sot_core.tracer.calls import call_method
from sot_core.tracer.containers import (
    MAPPINGS,
    SEQUENCES,
    SETS,
    base_of,
    is_hashed_by_address,
    items_of,
    members_of,
    table_of,
    value_of_key,
)
from sot_core.tracer.folding import rejection
from sot_core.tracer.handlers.mappings import VIEWS, refuse_hidden_order, viewed
from sot_core.tracer.polyfills import iterators as polyfills
from sot_core.tracer.recorder import Cut
from sot_core.tracer.registry import Outcome, handler_of, handles, methods
from sot_core.tracer.values import (
    FINISHED,
    NONE,
    Constant,
    Generator,
    Iterator,
    Object,
    Raised,
    Tensor,
    Variable,
    error,
    new_tuple,
    unsupported,
)
from sot_guards import holds

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

_SAMPLES: tuple[Any, ...] = (
    [],
    (),
    range(0),
    {},
    {}.values(),
    {}.items(),
    collections.OrderedDict(),
)
_SIMPLE: set[type] = {type(iter(sample)) for sample in _SAMPLES} | {type(reversed([]))}
_COMPOUND = (enumerate, zip)


def indexed(
    t: Tracer, container: Variable, cls: type, start: Any, item_at: Callable[[int], Outcome]
) -> Iterator:
    """An iterator that is made real by ``start(container)`` and skipping what it has given."""

    def step() -> Outcome:
        item = FINISHED if iterator.is_finished else item_at(iterator.position)
        iterator.is_finished = item is FINISHED
        iterator.position += not iterator.is_finished
        return item

    iterator = Iterator(cls, step, (start, container), t.step - 1)
    return iterator


def _over(items: Callable[[], Any]) -> Callable[[int], Variable]:
    return lambda index: items()[index] if index < len(items()) else FINISHED


@handles(*methods((*SEQUENCES, str, bytes), "__iter__"))
def _iterate_sequence(t: Tracer, sequence: Variable, /) -> Outcome:
    base = base_of(t.type_of(sequence)) or bytes
    if base in (str, bytes) and t.type_of(sequence) is not base:
        raise unsupported("iterating over a subclass of str")
    items = items_of(t, sequence)
    if base is collections.deque:
        return _over_snapshot(t, sequence, base.__iter__, list(items), _changes(t, sequence))
    iterator = indexed(t, sequence, type(iter(base())), base.__iter__, _over(lambda: items))
    # No real iterator can be moved past the end of a list that has shrunk, and may grow again.
    iterator.is_intact = lambda: iterator.is_finished or iterator.position <= len(items)
    return iterator


@handles(collections.deque.__reversed__)
def _reverse_deque(t: Tracer, queue: Variable, /) -> Outcome:
    items = list(items_of(t, queue))[::-1]
    return _over_snapshot(t, queue, collections.deque.__reversed__, items, _changes(t, queue))


def _changes(t: Tracer, container: Variable) -> Callable[[], int]:
    return lambda: t.changes[t.look(container)]  # type: ignore[index]


@handles(range.__iter__)
def _iterate_range(t: Tracer, numbers: Variable, /) -> Outcome:
    real = t.look(numbers).value  # type: ignore[attr-defined]

    def item_at(index: int) -> Variable:
        return Constant(real[index]) if real[index:] else FINISHED

    return indexed(t, numbers, type(iter(real)), iter, item_at)


def _over_snapshot(
    t: Tracer,
    owner: Variable,
    start: Any,
    items: list[Any],
    version: Callable[[], int],
    load: Any = None,
) -> Iterator:
    expected = version()

    def item_at(index: int) -> Variable:
        if version() != expected:
            raise Cut(iterator.born)
        return FINISHED if index >= len(items) else load(items[index]) if load else items[index]

    iterator = indexed(t, owner, type(start(_blank_for(start))), start, item_at)
    iterator.is_intact = lambda: version() == expected
    return iterator


def _blank_for(start: Any) -> Any:
    owner = start.__objclass__
    return getattr(VIEWS[owner][0](), VIEWS[owner][1])() if owner in VIEWS else owner()


@handles(*methods(SETS, "__iter__"))
def _iterate_set(t: Tracer, collection: Variable, /) -> Outcome:
    collection, members = t.look(collection), members_of(t, collection)
    order = list(members)
    if isinstance(collection, Object) and collection.source:
        if collection in t.written:
            raise unsupported("the order of a set that was changed")
        order = collection.order
    elif len(order) > 1:
        is_ordered = not isinstance(collection, Object) or collection.is_ordered
        if not is_ordered or any(map(is_hashed_by_address, order)):
            raise unsupported("the order of a set of objects")
        t.is_portable = False
    start = base_of(t.type_of(collection)).__iter__
    iterator = _over_snapshot(t, collection, start, order, members.__len__, value_of_key)
    changes = _changes(t, collection)
    before = changes()
    iterator.is_intact = lambda: changes() == before
    return iterator


def _register_table_iterator(method: Any, part: str) -> None:
    @handles(method)
    def iterate(t: Tracer, owner: Variable, /) -> Outcome:
        refuse_hidden_order(t, method.__objclass__, owner)
        table = table_of(t, viewed(t, owner) if method.__objclass__ in VIEWS else owner)

        def load(key: Any) -> Variable | None:
            if part == "items":
                return new_tuple(value_of_key(key), table.get(key))  # type: ignore[arg-type]
            return value_of_key(key) if part == "keys" else table.get(key)

        keys = table.keys()[:: -1 if method.__name__ == "__reversed__" else 1]
        return _over_snapshot(t, owner, method, keys, lambda: table.version, load)


for _method in methods(MAPPINGS, "__iter__", "__reversed__"):
    _register_table_iterator(_method, "keys")
for _view, (_, _part) in VIEWS.items():
    for _method in methods((_view,), "__iter__", "__reversed__"):
        _register_table_iterator(_method, _part)


@handles(iter)
def _iter(t: Tracer, iterable: Variable, sentinel: Variable | None = None, /) -> Outcome:
    if sentinel:
        if not t.lookup(t.type_of(iterable), "__call__"):
            raise unsupported("iter of what cannot be called")
        return disguised(t, polyfills.until, polyfills.CALLABLE_ITERATOR, iterable, sentinel)
    cls, looked = t.type_of(iterable), t.look(iterable)
    if isinstance(looked, (Iterator, Generator)):
        return looked
    method = t.lookup(cls, "__iter__")
    if method is None and isinstance(looked, Tensor) and looked.node.meta.shape:
        rows, getitem = looked.node.meta.shape[0], t.lookup(cls, "__getitem__") or NONE

        def row_at(index: int) -> Outcome:
            return t.call(getitem, looked, Constant(index)) if index < rows else FINISHED

        return indexed(t, looked, polyfills.SEQUENCE_ITERATOR, iter, row_at)
    if method is None and t.type_of(t.lookup(cls, "__getitem__") or NONE) is types.FunctionType:
        return disguised(t, polyfills.by_index, polyfills.SEQUENCE_ITERATOR, iterable)
    if method is None and not t.lookup(cls, "__getitem__"):
        raise rejection(t, iter, iterable)
    if method is None or t.is_singleton(method, None):
        raise unsupported(f"iterating over a {cls.__name__}")
    if not isinstance(method, Constant):
        return t.inline(polyfills.checked_iter, iterable)
    if isinstance(t.lookup(cls, "__next__"), Constant) and cls.__module__ in (
        "builtins",
        "itertools",
    ):
        return iterable
    return t.call(method, iterable)


def disguised(t: Tracer, polyfill: Any, cls: type, *args: Variable) -> Outcome:
    """A generator that passes for an iterator of a built-in class."""
    generator = t.inline(polyfill, *args)
    assert isinstance(generator, Generator)
    generator.cls = cls
    return generator


@handles(polyfills.disguise)
def _disguise(t: Tracer, cls: Variable, generator: Variable) -> Outcome:
    if not isinstance(generator, Generator):
        return generator  # A segment ended inside the stand-in, so this is a real one.
    generator.cls = t.real_of(cls)
    # A break belongs at the call of the built-in, not inside our stand-in for it.
    called_at = t.frames[-1].called_at
    generator.born = generator.born if called_at is None else called_at
    return generator


@handles(reversed)
def _reversed(t: Tracer, sequence: Variable, /) -> Outcome:
    cls = t.type_of(sequence)
    if cls is range:
        return _iter(t, Constant(t.look(sequence).value[::-1]))  # type: ignore[attr-defined]
    method = t.lookup(cls, "__reversed__")
    if method and (not isinstance(method, Constant) or handler_of(method.value)):
        return call_method(t, method, sequence, [], {})
    if base_of(cls) in (list, tuple) and (method or cls is tuple):
        items = items_of(t, sequence)
        last = len(items) - 1

        def item_at(index: int) -> Variable:
            return items[last - index] if 0 <= last - index < len(items) else FINISHED

        iterator = indexed(t, sequence, type(reversed(base_of(cls)())), reversed, item_at)
        iterator.is_intact = lambda: len(items) == last + 1
        return iterator
    return t.inline(polyfills.backwards, sequence)


@handles(polyfills.compound)
def _compound(t: Tracer, cls: Variable, step: Variable, state: Variable) -> Outcome:
    function = t.real_of(step)
    return Iterator(
        t.real_of(cls),
        lambda: t.inline(function, state),
        (polyfills.compound, cls, step, state),
        t.step - 1,
    )


@handles(operations.advance)
def _advance(t: Tracer, iterator: Variable) -> Outcome:
    iterator = t.look(iterator)
    if isinstance(iterator, Iterator):
        return iterator.step()
    if isinstance(iterator, Generator):
        return t.resume(iterator, NONE, wants_marker=True) if iterator.frames else FINISHED  # type: ignore[func-returns-value]
    cls = t.type_of(iterator)
    if not isinstance(t.lookup(cls, "__next__") or NONE, Constant):
        return t.inline(polyfills.call_next, iterator)
    if isinstance(iterator, Object) and iterator.source and _parts(iterator.real):
        return _peek(t, iterator)
    raise BreakGraphError(UnsupportedIteratorBreak(f"a {cls.__name__} cannot be looked into"))


def _parts(iterator: Any) -> list[Any] | None:
    """The simple iterators that an iterator draws on, if that is all that it does."""
    if type(iterator) in _SIMPLE:
        return [iterator]
    if type(iterator) not in _COMPOUND:
        return None
    inner = [_parts(part) for part in iterator.__reduce__()[1] if type(part) is not int]
    return None if None in inner else [leaf for part in inner for leaf in part or ()]


def _peek(t: Tracer, iterator: Object) -> Variable:
    """The next item of a real iterator, which the segment then takes for real."""
    assert iterator.source
    changed = [each for each in t.written if base_of(each.cls) in (list, *MAPPINGS)]
    # A second item starts a new segment, so that every round of a loop has the same guards.
    is_shared = any(
        other is iterator or {other.cls, iterator.cls} & {*_COMPOUND} for other in t.advanced
    )
    if is_shared or _draws_on(iterator.real, *(each.real for each in changed)):
        raise Cut
    if changed:
        sources = [each.source for each in changed]
        t.guards.append(holds("not {}", iterator.source.apply(_draws_on, *sources)))
    try:
        upcoming = _upcoming(iterator.real)
    except RuntimeError:
        raise BreakGraphError(UnsupportedIteratorBreak("the container has changed size")) from None
    t.advanced.append(iterator)
    t.write(iterator, operations.advance)
    source = iterator.source.apply(_upcoming, label=f"next({iterator.source})")
    return t.read(upcoming, source)


def _draws_on(iterator: Any, *containers: Any) -> bool:
    reached = set(map(id, gc.get_referents(*_parts(iterator) or ())))
    return not reached.isdisjoint(map(id, containers))


def _upcoming(iterator: Any) -> Any:
    return next(_twin(iterator, {}), EXHAUSTED)


def _twin(iterator: Any, twins: dict[int, Any]) -> Any:
    if type(iterator) not in _SIMPLE and type(iterator) not in _COMPOUND:
        raise TypeError(f"a {type(iterator).__name__} cannot be copied")
    if id(iterator) not in twins:
        make, parts, *state = iterator.__reduce__()
        if make in _COMPOUND:
            parts = [part if type(part) is int else _twin(part, twins) for part in parts]
        elif type(parts[0]) not in (list, tuple, range):
            make = (
                (list if isinstance(parts[0], list) else tuple).__iter__
                if make is iter
                else list.__reversed__
            )
        twin = twins[id(iterator)] = make(*parts)
        if state and state[0] is not None:
            twin.__setstate__(state[0])
    return twins[id(iterator)]


@handles(next)
def _next(t: Tracer, iterator: Variable, default: Variable | None = None, /) -> Outcome:
    looked = t.look(iterator)
    method = t.lookup(t.type_of(looked), "__next__")
    if method is None:
        raise unsupported("next of what is no iterator")
    if default:
        return t.inline(polyfills.next_or, iterator, default)
    if isinstance(looked, Generator):
        return _send(t, looked, NONE)
    if isinstance(looked, Iterator) or t.type_of(looked) in (*_SIMPLE, *_COMPOUND):
        return t.inline(polyfills.next_item, iterator)
    if isinstance(method, Constant):
        raise BreakGraphError(
            UnsupportedIteratorBreak(f"a {t.type_of(looked).__name__} cannot be looked into")
        )
    return call_method(t, method, iterator, [], {})


handles(*methods((*_SIMPLE, *_COMPOUND, map, filter, types.GeneratorType), "__next__"))(
    lambda t, iterator: _next(t, _simulated(t, iterator))
)


def _simulated(t: Tracer, iterator: Variable) -> Any:
    iterator = t.look(iterator)
    if not isinstance(iterator, (Generator, Iterator)):
        raise BreakGraphError(UnsupportedIteratorBreak("the iterator was made outside the graph"))
    return iterator


@handles(types.GeneratorType.send)
def _send(t: Tracer, generator: Variable, value: Variable, /) -> Outcome:
    frames = _simulated(t, generator).frames
    if not frames:
        raise error(StopIteration)
    if not frames[0].index and not t.is_singleton(value, None):
        raise error(TypeError, "can't send non-None value to a just-started generator")
    t.resume(_simulated(t, generator), value, wants_marker=False)
    return None


@handles(types.GeneratorType.throw)
def _throw(t: Tracer, generator: Variable, exception: Variable, /, *details: Variable) -> Outcome:
    simulated = _simulated(t, generator)
    if details or not issubclass(t.type_of(exception), BaseException):
        return t.inline(polyfills.throw, generator, exception, *details)
    cls, frames = t.type_of(exception), simulated.frames
    is_too_early = frames and not frames[0].index and cls is not GeneratorExit
    if is_too_early or (len(frames) > 1 and issubclass(cls, StopIteration)):
        # Pythons differ on an error before the start, and on a StopIteration in `yield from`.
        raise Cut(simulated.born)
    if simulated.frames:
        t.resume(simulated, None, wants_marker=False)
    raise Raised(exception, thrown_into=simulated)


@handles(types.GeneratorType.close)
def _close(t: Tracer, generator: Variable, /) -> Outcome:
    return t.inline(polyfills.close, _simulated(t, generator))
