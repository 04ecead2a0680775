"""Methods of the built-in containers that compare items or walk an iterable."""

from __future__ import annotations

import gc
import operator
from collections import OrderedDict, defaultdict, deque
from types import MappingProxyType
from typing import Any

from sot_core.bytecode.instructions import EXHAUSTED
from sot_core.tracer.polyfills import for_real
from sot_core.tracer.registry import methods, stands_for

_SEQUENCES = (list, tuple, deque)
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_PROXY_METHODS = "__contains__ __getitem__ __iter__ __len__ copy get items keys values"
_KEYS: Any = type({}.keys())


def _base(sequence: Any) -> Any:
    return list if isinstance(sequence, list) else tuple if isinstance(sequence, tuple) else deque


def to_list(iterable: Any) -> list[Any]:
    items = []
    for item in iterable:
        items.append(item)
    return items


def to_tuple(iterable: Any) -> tuple[Any, ...]:
    return tuple(to_list(iterable))


def with_listed(function: Any, *args: Any) -> Any:
    listed = []
    for arg in args:
        is_whole = isinstance(arg, (set, frozenset)) or type(arg) is dict
        listed.append(arg if is_whole else to_list(arg))
    return function(*listed)


def extend(items: list[Any], iterable: Any) -> None:
    for item in list.copy(items) if iterable is items else iterable:
        list.append(items, item)


def assign_slice(items: list[Any], where: slice, iterable: Any) -> None:
    list.__setitem__(items, where, to_list(iterable))


@stands_for(list.__init__)
def _init_list(items: list[Any], iterable: Any = (), /) -> None:
    list.clear(items)
    list.extend(items, iterable)


@stands_for(list.__iadd__, deque.__iadd__)
def _extend_in_place(items: Any, iterable: Any, /) -> Any:
    _base(items).extend(items, iterable)
    return items


@stands_for(deque.extend)
def _extend_deque(queue: Any, iterable: Any, /) -> None:
    for item in list(queue) if iterable is queue else iterable:
        deque.append(queue, item)


@stands_for(*methods((deque,), "__bool__"))
def _has_items(queue: Any, /) -> bool:
    return deque.__len__(queue) != 0


@stands_for(deque.extendleft)
def _extend_deque_left(queue: Any, iterable: Any, /) -> None:
    for item in list(queue) if iterable is queue else iterable:
        deque.appendleft(queue, item)


@stands_for(deque.copy, deque.__copy__)
def _copy_deque(queue: Any, /) -> Any:
    return type(queue)(queue) if queue.maxlen is None else type(queue)(queue, queue.maxlen)


@stands_for(list.__imul__)
def _repeat_in_place(items: list[Any], count: int, /) -> Any:
    list.__setitem__(items, slice(None), list.__mul__(items, count))
    return items


def _position(sequence: Any, item: Any, start: int = 0) -> int:
    base, index = _base(sequence), start
    while index < base.__len__(sequence):
        each = base.__getitem__(sequence, index)
        if matches(each, item):
            return index
        index += 1
    return -1


def matches(left: Any, right: Any) -> bool:
    # For these, identity adds nothing to equality, and asking would only cost a guard.
    if type(left) in (int, str, tuple) or type(right) in (int, str, tuple):
        return bool(left == right)
    if type(left) is float and type(right) is float and left == left:
        return bool(left == right)
    return left is right or bool(left == right)


def contains(sequence: Any, item: Any, /) -> bool:
    return _position(sequence, item) >= 0


@stands_for(*methods(_SEQUENCES, "index"))
def _index(sequence: Any, item: Any, start: int = 0, /) -> int:
    index = _position(sequence, item, start if start >= 0 else max(len(sequence) + start, 0))
    if index < 0:
        if _base(sequence) is tuple:
            raise ValueError("tuple.index(x): x not in tuple")
        raise ValueError(f"{item!r} is not in {_base(sequence).__name__}")
    return index


@stands_for(*methods(_SEQUENCES, "count"))
def _count(sequence: Any, item: Any, /) -> int:
    count, index = 0, _position(sequence, item)
    while index >= 0:
        count, index = count + 1, _position(sequence, item, index + 1)
    return count


@stands_for(list.remove)
def _remove(items: list[Any], item: Any, /) -> None:
    index = _position(items, item)
    if index < 0:
        raise ValueError("list.remove(x): x not in list")
    list.__delitem__(items, slice(index, index + 1))


@stands_for(deque.remove)
def _remove_from_deque(queue: Any, item: Any, /) -> None:
    index = _position(queue, item)
    if index < 0:
        return for_real(deque.remove, queue, item)
    deque.__delitem__(queue, index)


def compare(comparison: Any, left: Any, right: Any) -> Any:
    base = _base(left)
    if not isinstance(right, base):
        return NotImplemented
    is_equality = comparison is operator.eq or comparison is operator.ne
    if is_equality and base is not tuple and base.__len__(left) != base.__len__(right):
        return comparison is operator.ne
    index = 0
    while index < base.__len__(left) and index < base.__len__(right):
        one, other = base.__getitem__(left, index), base.__getitem__(right, index)
        if not matches(one, other):
            return comparison is operator.ne if is_equality else comparison(one, other)
        index += 1
    return comparison(base.__len__(left), base.__len__(right))


def _register_comparison(name: str) -> None:
    comparison = getattr(operator, name)
    stands_for(*methods(_SEQUENCES, f"__{name}__"))(
        lambda left, right, /: compare(comparison, left, right)
    )


for _name in _COMPARISONS:
    _register_comparison(_name)


def _fill(store: Any, mapping: Any, source: Any, keywords: dict[str, Any]) -> None:
    if type(source) is dict:
        source = list(dict.items(source))
    elif hasattr(source, "keys"):
        for key in list(source.keys()):
            store(mapping, key, source[key])
        source = ()
    for pair in source:
        if isinstance(pair, (tuple, str)):
            pair = tuple(pair)
        if type(pair) not in (tuple, list) or len(pair) != 2:
            pair = for_real(dict, [pair]).popitem()
        store(mapping, pair[0], pair[1])
    for key in keywords:
        store(mapping, key, keywords[key])


@stands_for(dict.update, dict.__init__)
def update(mapping: Any, source: Any = (), /, **keywords: Any) -> None:
    # Unlike an OrderedDict, a dict goes round the __getitem__ of such a subclass.
    if isinstance(source, dict) and type(source).__iter__ is dict.__iter__:
        source = list(dict.items(source))
    _fill(dict.__setitem__, mapping, source, keywords)


@stands_for(OrderedDict.update, OrderedDict.__init__)
def _update_ordered(mapping: Any, source: Any = (), /, **keywords: Any) -> None:
    _fill(operator.setitem, mapping, source, keywords)


@stands_for(dict.__ior__)
def _update_in_place(mapping: Any, source: Any, /) -> Any:
    dict.update(mapping, source)
    return mapping


@stands_for(dict.__or__)
def _union(left: Any, right: Any, /) -> Any:
    if not isinstance(right, dict):
        return NotImplemented
    return _update_in_place(dict.copy(left), right)


@stands_for(OrderedDict.__ior__)
def _update_ordered_in_place(mapping: Any, source: Any, /) -> Any:
    OrderedDict.update(mapping, source)
    return mapping


@stands_for(OrderedDict.__or__)
def _ordered_union(left: Any, right: Any, /) -> Any:
    if not isinstance(right, dict):
        return NotImplemented
    return _update_ordered_in_place(type(left)(left), right)


@stands_for(OrderedDict.__ror__)
def _reflected_ordered_union(right: Any, left: Any, /) -> Any:
    if not isinstance(left, dict):
        return NotImplemented
    return _update_ordered_in_place(type(right)(left), right)


@stands_for(defaultdict.copy, defaultdict.__copy__)
def _copy_default(mapping: Any, /) -> Any:
    return type(mapping)(mapping.default_factory, mapping)


@stands_for(dict.setdefault)
def _setdefault(mapping: Any, key: Any, default: Any = None, /) -> Any:
    if not dict.__contains__(mapping, key):
        dict.__setitem__(mapping, key, default)
    return dict.get(mapping, key)


@stands_for(OrderedDict.setdefault)
def _setdefault_ordered(mapping: Any, /, key: Any, default: Any = None) -> Any:
    if key in mapping:
        return mapping[key]
    mapping[key] = default
    return default


@stands_for(OrderedDict.pop)
def _pop_ordered(mapping: Any, /, key: Any, default: Any = EXHAUSTED) -> Any:
    if not dict.__contains__(mapping, key):
        if default is EXHAUSTED:
            raise KeyError(key)
        return default
    value = dict.get(mapping, key)
    OrderedDict.__delitem__(mapping, key)
    return value


@stands_for(OrderedDict.popitem)
def _popitem_ordered(mapping: Any, /, last: Any = True) -> Any:
    if not dict.__len__(mapping):
        raise KeyError("dictionary is empty")
    key = list(OrderedDict.keys(mapping))[-1 if last else 0]
    return key, OrderedDict.pop(mapping, key)


@stands_for(dict.clear, OrderedDict.clear)
def _clear(mapping: Any, /) -> None:
    for key in list(dict.keys(mapping)):
        dict.pop(mapping, key)


@stands_for(OrderedDict.copy)
def _copy_ordered(mapping: Any, /) -> Any:
    copy = type(mapping)()
    for key in OrderedDict.keys(mapping):
        copy[key] = mapping[key]
    return copy


@stands_for(*methods((dict, OrderedDict), "fromkeys"))
def _fromkeys(cls: Any, keys: Any, value: Any = None, /) -> Any:
    mapping = cls()
    for key in keys:
        mapping[key] = value
    return mapping


@stands_for(dict.__eq__)
def _equal_dicts(left: Any, right: Any, /) -> Any:
    if not isinstance(right, dict):
        return NotImplemented
    if dict.__len__(left) != dict.__len__(right):
        return False
    for key, value in dict.items(left):
        if not dict.__contains__(right, key) or not matches(value, dict.get(right, key)):
            return False
    return True


@stands_for(dict.__ne__)
def _unequal_dicts(left: Any, right: Any, /) -> Any:
    return not dict.__eq__(left, right) if isinstance(right, dict) else NotImplemented


@stands_for(OrderedDict.__eq__)
def _equal_ordered(left: Any, right: Any, /) -> Any:
    equal = dict.__eq__(left, right)
    if equal is not True or not isinstance(right, OrderedDict):
        return equal
    return list(OrderedDict.keys(left)) == list(OrderedDict.keys(right))


@stands_for(OrderedDict.__ne__)
def _unequal_ordered(left: Any, right: Any, /) -> Any:
    return not _equal_ordered(left, right) if isinstance(right, dict) else NotImplemented


def _register_set_test(name: str) -> None:
    """A comparison of a view of keys, which acts as a set."""
    method = getattr(set, name)

    @stands_for(getattr(_KEYS, name))
    def apply(keys: Any, other: Any, /) -> Any:
        is_set = type(other) in (set, frozenset) or isinstance(other, _KEYS)
        if isinstance(keys, _KEYS) and (is_set or name == "isdisjoint"):
            return method(set(keys), set(other))
        return for_real(getattr(keys, name), other)


for _name in _COMPARISONS:
    _register_set_test(f"__{_name}__")
_register_set_test("isdisjoint")


@stands_for(type({}.items()).__contains__)
def _has_entry(entries: Any, pair: Any, /) -> bool:
    if not isinstance(pair, tuple) or len(pair) != 2:
        return False
    mapping = dict(entries)
    return pair[0] in mapping and matches(mapping[pair[0]], pair[1])


def proxied(proxy: Any) -> Any:
    """The mapping that a ``mappingproxy`` shows."""
    return gc.get_referents(proxy)[0]


def _register_proxy_method(name: str) -> None:
    stands_for(vars(MappingProxyType)[name])(
        lambda proxy, /, *args: getattr(proxied(proxy), name)(*args)
    )


for _name in _PROXY_METHODS.split():
    _register_proxy_method(_name)


@stands_for(defaultdict.__missing__)
def _missing(mapping: Any, key: Any, /) -> Any:
    if mapping.default_factory is None:
        raise KeyError(key)
    value = mapping[key] = mapping.default_factory()
    return value
