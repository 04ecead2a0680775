"""Remembers what has been worked out for a call, since a model repeats the same few calls.

A call's signature is its operator, its constants, its operands' metas and Paddle's modes.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from paddle.base import core, framework

from sot_compiler.ir.symbols import Expr, assume, identity, recording
from sot_core.ops.dtypes import default_float
from sot_core.ops.rules import rule_for
from sot_core.signals import is_from_signal
from sot_core.sir.graph import Statement, Value

_MOST_REMEMBERED = 1 << 13
_NO_AUTOCAST = core.AmpLevel.O0

_T = TypeVar("_T")
_remembered: dict[Hashable, tuple[Any, list[Expr]]] = {}
_last_place: tuple[Any, str] = None, ""


def once(compute: Callable[[Statement], _T], call: Statement, *more: Hashable) -> _T:
    """``compute(call)``, or what it has given and assumed for a call with this signature."""
    if (signature := signature_of(call)) is None:
        return compute(call)
    key = compute.__code__, call.function, rule_for(call.name), signature, more
    try:
        found = _remembered.get(key)
    except TypeError as error:
        if is_from_signal(error):
            raise
        return compute(call)  # An argument cannot be hashed.
    if found is None:
        assumed: dict[str, Expr] = {}
        try:
            with recording() as assumed:
                result = compute(call)
        finally:
            for condition in assumed.values():
                assume(condition)
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        _remembered[key] = result, [*assumed.values()]
        return result
    for condition in found[1]:
        assume(condition)
    return found[0]


def signature_of(call: Statement) -> tuple[Any, ...] | None:
    """``None`` under autocast, where dtypes depend on lists of operators that users can change."""
    if core._get_amp_attrs()._amp_level != _NO_AUTOCAST:
        return None
    numbers: dict[Value, int] = {}
    arguments = _signature(call.args, numbers), _signature(call.kwargs.items(), numbers)
    return call.name, call.grad_enabled, default_float(), _place_name(), *arguments


def _place_name() -> str:
    global _last_place
    place, last = framework._current_expected_place_(), _last_place
    if place is not last[0]:
        last = _last_place = place, str(place)
    return last[1]


def _signature(items: Iterable[Any], numbers: dict[Value, int]) -> tuple[Any, ...]:
    parts: list[Any] = []
    for item in items:
        kind = type(item)
        if kind is int or kind is str or item is None:
            parts.append(item)
        elif kind is Value:
            shape, *rest = item.meta
            sizes = [identity(size) if isinstance(size, Expr) else size for size in shape]
            parts.append((numbers.setdefault(item, len(numbers)), *rest, *sizes))
        elif isinstance(item, (list, tuple)):
            parts.append((kind, *_signature(item, numbers)))
        elif isinstance(item, Expr):
            parts.append((Expr, identity(item)))
        elif isinstance(item, dict):
            parts.append((dict, *_signature(item.items(), numbers)))
        elif kind is slice:
            parts.append((slice, *_signature((item.start, item.stop, item.step), numbers)))
        else:
            is_text = isinstance(item, (float, core.Place, core.CPUPlace))
            parts.append((kind, repr(item) if is_text else item))
    return tuple(parts)
