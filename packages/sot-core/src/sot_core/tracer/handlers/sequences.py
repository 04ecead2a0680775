"""Lists, tuples, deques and slices. What needs ``==`` or a loop is a polyfill instead."""

from __future__ import annotations

import collections
import operator
from typing import TYPE_CHECKING, Any

from sot_core.bytecode import composites, operations
from sot_core.tracer import budgets, lifetimes
from sot_core.tracer.containers import (
    SEQUENCES,
    Appended,
    base_of,
    index_of,
    items_of,
    length_source,
    load_item,
    table_of,
    value_of_key,
)
from sot_core.tracer.polyfills import containers as polyfills
from sot_core.tracer.purity import SIZE
from sot_core.tracer.registry import Outcome, handles, methods
from sot_core.tracer.values import (
    DTYPES,
    FALSE,
    NONE,
    TRUE,
    Constant,
    Object,
    Variable,
    error,
    new_list,
    new_tuple,
    unsupported,
)
from sot_guards import holds

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

deque = collections.deque
_PLAIN = (type, str, int, bool, type(None), *DTYPES)


def unpack(t: Tracer, iterable: Variable) -> list[Variable] | None:
    """All the items, if no code has to run to get them."""
    cls = t.type_of(iterable)
    if cls in (*SEQUENCES, SIZE):
        return list(items_of(t, iterable))
    if cls is dict:
        return [value_of_key(key) for key in table_of(t, iterable).keys()]  # noqa: SIM118
    if cls in (range, str) and len(t.look(iterable).value[: budgets.ITEMS]) < budgets.ITEMS:  # type: ignore[attr-defined]
        return list(items_of(t, iterable))
    return None


def _after_unloaded(sequence: Variable) -> list[Variable] | None:
    """What has been appended to a sequence whose own items have not been needed; else ``None``."""
    if not isinstance(sequence, Object):
        return None
    if sequence.contents is None:
        return []
    return sequence.contents if type(sequence.contents) is Appended else None


@handles(operations.build_tuple)
def _build_tuple(t: Tracer, *items: Variable) -> Outcome:
    return new_tuple(*items)


@handles(operations.build_list)
def _build_list(t: Tracer, *items: Variable) -> Outcome:
    return new_list(*items)


@handles(list)
def _list(t: Tracer, iterable: Variable | None = None, /) -> Outcome:
    items = unpack(t, iterable) if iterable else []
    return t.inline(polyfills.to_list, iterable) if items is None else new_list(*items)  # type: ignore[arg-type]


@handles(tuple)
def _tuple(t: Tracer, iterable: Variable = Constant(()), /) -> Outcome:
    if t.type_of(iterable) is tuple:
        return iterable
    items = unpack(t, iterable)
    return t.inline(polyfills.to_tuple, iterable) if items is None else new_tuple(*items)


@handles(composites.unpack)
def _unpack(t: Tracer, iterable: Variable, count: Any) -> Outcome:
    items = unpack(t, iterable)
    if items is None or len(items) != count.value:
        return t.inline(composites.unpack, iterable, count)
    return new_tuple(*items)


@handles(slice)
def _slice(
    t: Tracer, first: Variable, second: Variable | None = None, step: Variable = NONE, /
) -> Outcome:
    parts = (first, second, step) if second else (NONE, first, NONE)
    return Object(slice, fields=dict(zip(("start", "stop", "step"), parts)), recipe=(slice, *parts))


@handles(*methods(SEQUENCES, "__len__"))
def _length(t: Tracer, sequence: Any, /) -> Outcome:
    sequence = t.look(sequence)
    appended = _after_unloaded(sequence)
    if appended is None:
        return Constant(len(items_of(t, sequence)))
    length = t.read(base_of(sequence.cls).__len__(sequence.real), length_source(sequence))
    return t.call(Constant(operator.add), length, Constant(len(appended))) if appended else length


@handles(*methods(SEQUENCES, "__getitem__"))
def _getitem(t: Tracer, sequence: Any, key: Variable, /) -> Outcome:
    sequence, index, base = t.look(sequence), index_of(t, key), base_of(t.type_of(sequence))
    if type(index) is slice:
        if base is deque or index.step == 0:
            raise unsupported("this slice")
        items = items_of(t, sequence)
        is_all = index.step in (None, 1) and len(items[index]) == len(items)
        return sequence if is_all and t.type_of(sequence) is tuple else Object(base, items[index])
    index = operator.index(index)
    if (appended := _after_unloaded(sequence)) is not None:
        # One item of a long or growing list is no reason to guard its length.
        if -len(appended) <= index < 0:
            return appended[index]
        old_index = index if index >= 0 else index + len(appended)
        needed = old_index + 1 if old_index >= 0 else -old_index
        if base.__len__(sequence.real) >= needed:
            t.guards.append(holds("{} >= {}", length_source(sequence), needed))
            return load_item(t, sequence, old_index)
    items = items_of(t, sequence)
    if not -len(items) <= index < len(items):
        raise error(IndexError, f"{base.__name__} index out of range")
    return items[index]


@handles(*methods(SEQUENCES, "__contains__"))
def _contains(t: Tracer, sequence: Variable, item: Variable, /) -> Outcome:
    wanted = t.look(item)
    for each in items_of(t, sequence):
        if not (_is_plain(t, wanted) and _is_plain(t, t.look(each))):
            return t.inline(polyfills.contains, sequence, item)
        if t.real_of(each) == t.real_of(wanted):
            return TRUE
    return FALSE


def _is_plain(t: Tracer, value: Variable) -> bool:
    """Whether it is a constant that ``==`` alone compares, without running a user's code."""
    return isinstance(value, Constant) and t.type_of(value) in _PLAIN


@handles(list.append)
def _append(t: Tracer, sequence: Any, item: Variable, /) -> Outcome:
    sequence = t.look(sequence)
    if sequence.contents is None:
        sequence.contents = Appended()
    sequence.contents.append(item)
    t.write(sequence, list.append, item)
    return NONE


@handles(list.extend, composites.extend_list)
def _extend(t: Tracer, sequence: Variable, iterable: Variable, /) -> Outcome:
    items = unpack(t, iterable)
    if items is None:
        return t.inline(polyfills.extend, sequence, iterable)
    for item in items:
        _append(t, sequence, item)
    return NONE


def _register_rearranging(method: Any, indices: int) -> None:
    """A method that only moves items about, and so can run on the list of values itself."""

    @handles(method)
    def rearrange(t: Tracer, sequence: Any, /, *args: Variable) -> Outcome:
        sequence = t.look(sequence)
        positions = [index_of(t, arg) for arg in args[:indices]]
        values: list[Any] = list(args[indices:])
        logged = values
        if method.__name__ == "__setitem__" and positions and type(positions[0]) is slice:
            if (replacement := unpack(t, *values)) is None:
                return t.inline(polyfills.assign_slice, sequence, *args)
            values, logged = [replacement], [new_tuple(*replacement)]
        try:
            result = method(items_of(t, sequence), *positions, *values)
        except (IndexError, ValueError) as raised:
            raise error(type(raised), *raised.args) from None
        except (TypeError, OverflowError):
            raise unsupported(f"{method.__name__} with these arguments") from None
        t.write(sequence, method, *map(Constant, positions), *logged)
        if result and lifetimes.has_visible_end(real := getattr(result, "real", None)):
            t.watched_objects.append(real)
        return result or NONE


for _method in methods((list, deque), "insert", "pop", "rotate", "__setitem__", "__delitem__"):
    _register_rearranging(_method, indices=1)
for _method in (*methods((list, deque), "reverse", "clear", "appendleft", "popleft"), deque.append):
    _register_rearranging(_method, indices=0)


@handles(list.copy)
def _copy(t: Tracer, sequence: Variable, /) -> Outcome:
    return new_list(*items_of(t, sequence))


@handles(list.__add__, tuple.__add__)
def _concatenate(t: Tracer, left: Variable, right: Variable, /) -> Outcome:
    base = base_of(t.type_of(left))
    if base_of(t.type_of(right)) is not base:
        raise unsupported("joining different kinds of sequence")
    return Object(base, [*items_of(t, left), *items_of(t, right)])


@handles(*methods((list, tuple), "__mul__", "__rmul__"))
def _repeat(t: Tracer, sequence: Variable, count: Variable, /) -> Outcome:
    items, times = items_of(t, sequence), index_of(t, count)
    if type(times) is slice or len(items) * times > budgets.ITEMS:
        raise unsupported("so long a repetition")
    if times == 1 and t.type_of(sequence) is tuple:
        return sequence
    return Object(base_of(t.type_of(sequence)), items * int(times))


@handles(deque.__init__)
def _init_deque(
    t: Tracer, queue: Any, /, iterable: Variable = Constant(()), maxlen: Variable = NONE
) -> Outcome:
    limit = None if t.is_singleton(maxlen, None) else index_of(t, maxlen)
    if t.look(queue).source or not (limit is None or (type(limit) is int and limit >= 0)):
        raise unsupported("this deque")
    queue.contents, queue.fields["maxlen"] = deque(maxlen=limit), Constant(limit)
    return t.call(Constant(deque.extend), queue, iterable)
