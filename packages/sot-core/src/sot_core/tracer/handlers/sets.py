"""Sets, and the operators of a dict's keys.

The order of a set depends on all that has been done to it. So each call is made on a real set of
keys, and a new set that outlives the graph is built again by the same calls.
"""

from __future__ import annotations

import collections
from typing import TYPE_CHECKING, Any, NamedTuple

from sot_core.tracer.containers import (
    SETS,
    base_of,
    key_of,
    length_source,
    members_of,
    new_dict,
    table_of,
    value_of_key,
)
from sot_core.tracer.handlers.mappings import VIEWS, viewed
from sot_core.tracer.handlers.sequences import unpack
from sot_core.tracer.polyfills import containers as polyfills
from sot_core.tracer.recorder import Cut
from sot_core.tracer.registry import Outcome, handles, methods
from sot_core.tracer.values import (
    NONE,
    NOT_IMPLEMENTED,
    Constant,
    Object,
    Variable,
    error,
    is_constant,
    new_list,
    unsupported,
)
from sot_guards import equals, result_of

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

_ON_ONE_ITEM = ("add", "discard", "remove")
_CHANGING = """clear __init__ update intersection_update difference_update
    symmetric_difference_update __ior__ __iand__ __isub__ __ixor__"""
_OPERATORS = "__and__ __or__ __sub__ __xor__ __rand__ __ror__ __rsub__ __rxor__"
_MAKING = f"copy union intersection difference symmetric_difference {_OPERATORS}"
_TESTS = "issubset issuperset isdisjoint __eq__ __ne__ __lt__ __le__ __gt__ __ge__"


class _Operand(NamedTuple):
    keys: Any
    """A collection of the same kind as the real one, or else one key."""
    value: Variable
    """What gives it as it is now, when the segment builds its results."""
    is_ordered: bool = True
    """Whether ``keys`` is laid out as the real one is."""


def _operand(t: Tracer, iterable: Variable) -> _Operand | None:
    """``None`` if it has to be walked first."""
    cls = t.type_of(iterable)
    if base_of(cls) in SETS:
        return _set_operand(t, t.look(iterable))
    if (items := unpack(t, iterable)) is None:
        return None
    keys = [key_of(t, item) for item in items]
    if cls is dict:  # A set makes room for all its keys at once.
        return _Operand(dict.fromkeys(keys), new_dict(t, ((key, NONE) for key in keys)))
    return _Operand(keys, new_list(*map(value_of_key, keys)))


def _set_operand(t: Tracer, value: Variable) -> _Operand:
    members = members_of(t, value)
    if not isinstance(value, Object):
        return _Operand(members, value)
    if not value.source:
        copy = Object(base_of(value.cls), recipe=value.recipe)
        copy.steps = value.steps
        return _Operand(members, value if value.cls is frozenset else copy, value.is_ordered)
    if value in t.written or not all(map(is_constant, members)):
        return _Operand(members, value, is_ordered=False)
    size = base_of(value.cls).__sizeof__
    t.guards.append(equals(value.source.apply(size), size(value.real)))
    return _Operand(value.real, value)


def _new_set(t: Tracer, function: Any, keys: Any, operands: list[_Operand]) -> Object:
    result = Object(type(keys), keys, recipe=(function, *(each.value for each in operands)))
    _derive(t, result, operands)
    return result


def _derive(t: Tracer, result: Object, operands: list[_Operand]) -> None:
    result.is_ordered &= all(each.is_ordered for each in operands)
    t.set_operands.update(each.value for each in operands)


@handles(*methods(SETS, "__len__"))
def _length(t: Tracer, members: Variable, /) -> Outcome:
    if unread := _unread(t, members):
        return t.read(base_of(unread.cls).__len__(unread.real), length_source(unread))
    return Constant(len(members_of(t, members)))


@handles(*methods(SETS, "__contains__"))
def _contains(t: Tracer, members: Variable, item: Variable, /) -> Outcome:
    key = key_of(t, item)
    if type(key) is str and (unread := _unread(t, members)):
        test = base_of(unread.cls).__contains__
        source = result_of(test, unread.source, key, shown="{2} in {1}")
        return Constant(t.is_singleton(t.read(test(unread.real, key), source), True))
    return Constant(key in members_of(t, members))


def _unread(t: Tracer, members: Variable) -> Object | None:
    """An existing set whose members no guard lists yet. A list fixes their order too."""
    members = t.look(members)
    is_unread = isinstance(members, Object) and members.source and members.contents is None
    return members if is_unread else None  # type: ignore[return-value]


@handles(frozenset)
def _frozenset(t: Tracer, iterable: Variable = Constant(()), /) -> Outcome:
    if t.type_of(iterable) is frozenset:
        return iterable
    if (operand := _operand(t, iterable)) is None:
        return t.inline(polyfills.with_listed, Constant(frozenset), iterable)
    return _new_set(t, frozenset, frozenset(operand.keys), [operand])


def _register_method(method: Any) -> None:
    name = method.__name__
    is_operator = name.startswith("__") and name != "__init__"

    @handles(method)
    def apply(t: Tracer, target: Any, /, *args: Variable) -> Outcome:
        target = t.look(target)
        if is_operator and not all(base_of(t.type_of(arg)) in SETS for arg in args):
            return NOT_IMPLEMENTED
        operands: list[Any] = [
            _Operand(key_of(t, arg), arg) if name in _ON_ONE_ITEM else _operand(t, arg)
            for arg in args
        ]
        if any(each is None for each in operands):
            return t.inline(polyfills.with_listed, Constant(method), target, *args)
        if name in _TESTS.split():
            return Constant(_call(method, members_of(t, target), operands))
        if name not in _MAKING.split():
            return _change(t, method, target, operands)
        own = _set_operand(t, target)
        keys = _call(method, own.keys, operands)
        return target if keys is own.keys else _new_set(t, method, keys, [own, *operands])


def _call(method: Any, members: Any, operands: list[_Operand]) -> Any:
    try:
        return method(members, *(each.keys for each in operands))
    except TypeError:
        raise unsupported(f"{method.__name__} with these arguments") from None


def _change(t: Tracer, method: Any, target: Object, operands: list[_Operand]) -> Variable:
    members, values = members_of(t, target), [each.value for each in operands]
    if target.source and target in t.set_operands:
        raise Cut  # What has been made of it has to be built first.
    if method is set.remove and len(operands) == 1 and operands[0].keys not in members:
        raise error(KeyError, *values)
    result = _call(method, members, operands)
    t.write(target, method, *values)
    if not target.source:
        target.steps += ((method, *values),)
        _derive(t, target, operands)
    return target if result is members else NONE


for _method in methods(SETS, *_ON_ONE_ITEM, *f"{_CHANGING} {_MAKING} {_TESTS}".split()):
    _register_method(_method)


def _view_or_operand(t: Tracer, value: Variable) -> _Operand | None:
    if VIEWS.get(t.type_of(value), (None, None))[1] != "keys":
        return _operand(t, value)
    mapping = viewed(t, value)
    # CPython has a shorter way for the keys of a plain dict.
    cls: Any = dict if t.type_of(mapping) is dict else collections.OrderedDict
    keys = table_of(t, mapping).keys()
    copy = new_dict(t, ((key, NONE) for key in keys), cls)
    view = cls.fromkeys(keys).keys()
    return _Operand(view, Object(type(view), copy, recipe=(cls.keys, copy)))


def _register_keys_operator(method: Any) -> None:
    @handles(method)
    def apply(t: Tracer, view: Variable, other: Variable, /) -> Outcome:
        left, right = _view_or_operand(t, view), _view_or_operand(t, other)
        if left is None or right is None:
            raise unsupported("an operator of a dict's keys on this iterable")
        return _new_set(t, method, _call(method, left.keys, [right]), [left, right])


for _method in methods((type({}.keys()),), *_OPERATORS.split()):
    _register_keys_operator(_method)
