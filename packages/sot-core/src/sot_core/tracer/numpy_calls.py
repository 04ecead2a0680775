"""A pure NumPy call on changing values is made with the guards, and its result read as an input.

So ``np.sqrt(x.shape[0])`` pins no size, and ``np.add(a, b)`` needs neither array's contents.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sot_compiler.ir.symbols import MIN_SIZE
from sot_core.tracer.containers import base_of, items_of, slice_parts
from sot_core.tracer.heap import HIGHEST_SYMBOL
from sot_core.tracer.values import Constant, Object, Symbolic, Unread, Variable, is_numpy_scalar
from sot_guards import exists, is_equal, result_of

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

LARGEST_GUARDED_ARRAY = 1 << 20
_LONGEST_LIST, _LONGEST_SETTING = 16, 64


class _NoOperand(Exception):
    """A guard cannot compute with this value."""


def is_changing(t: Tracer, value: Variable) -> bool:
    """Whether it is, or is a short list with, a value that may differ in the next call."""
    cls = t.type_of(value)
    if cls is np.ndarray:
        return t.look(value) in t.computed or _is_new_data(t, t.look(value))
    if base_of(cls) in (list, tuple):
        value = t.look(value)
        items = value.contents if isinstance(value, Object) and not value.source else ()
        return len(items) <= _LONGEST_LIST and any(_is_known_to_change(t, each) for each in items)
    return (cls in (int, float) or is_numpy_scalar(cls)) and _is_known_to_change(t, t.look(value))


def _is_new_data(t: Tracer, array: Variable) -> bool:
    """A large array that has changed once will go on changing, unlike a short one of settings."""
    assert isinstance(array, Object)
    if not array.source or array.real.size <= _LONGEST_SETTING:
        return False
    is_small = array.real.nbytes <= LARGEST_GUARDED_ARRAY
    return is_small and not t.history.is_steady(array.source, array.real.tobytes(), versions=1)


def _is_known_to_change(t: Tracer, value: Variable) -> bool:
    """It reads nothing, and so adds no guard."""
    if type(value) is Unread:
        return value.seen is not None and _is_known_to_change(t, value.seen)
    if type(value) is Object:
        return is_numpy_scalar(value.cls) or value in t.computed
    return type(value) is Symbolic


def as_size(t: Tracer, value: Variable) -> Variable:
    """In a list of sizes, an integer that NumPy has made of symbols is a symbol too."""
    value = t.look(value)
    if not (t.computed.get(value) and issubclass(t.type_of(value), np.integer)):
        return value
    assert value.source
    return _result(t, t.read(int(t.real_of(value)), value.source.apply(int)), set())


def deferred(
    t: Tracer, function: Callable[..., Any], args: Sequence[Variable], kwargs: dict[str, Variable]
) -> Variable | None:
    """The call's result, unless it fails or is given more than numbers and arrays of them."""
    operands = _Operands(t)
    try:
        pairs = [operands.convert(each) for each in (*args, *kwargs.values())]
        # The step keeps two equal calls apart: each makes an array of its own.
        head = t.step, function, " ".join(kwargs)
        result = _call(*head, *(real for real, _ in pairs))
    except (_NoOperand, ArithmeticError, LookupError, ValueError, TypeError):
        return None
    if any(np.may_share_memory(result, own) for own in operands.own_arrays if _is_array(result)):
        return None
    label = f"{getattr(function, '__name__', 'a call')}(...) of line {t.location.lineno}"
    source = result_of(_call, *head, *(operand for _, operand in pairs), label=label)
    t.guards.append(exists(source))
    return _result(t, t.read(result, source), operands.sizes)


def _result(t: Tracer, value: Unread, sizes: set[int]) -> Variable:
    real, source = value.real, value.source
    if value.seen is not None:
        return value
    if _is_array(real):
        t.computed[t.look(value)] = sizes
        axes = [axis for axis, size in enumerate(real.shape) if size >= MIN_SIZE and size in sizes]
        t.history.marked.update(source.attribute("shape").item(axis) for axis in axes)
    elif type(real) in (int, float) and abs(real) < HIGHEST_SYMBOL:
        t.type_of(value)
        value.seen = Symbolic(t.new_symbol(real, source), source)
    elif is_numpy_scalar(type(real)):
        scalar = value.seen = Object(t.type_of(value))
        scalar.real, scalar.source = real, source
        t.computed[scalar] = sizes and {*sizes, real}
        if type(real) is np.float64 and abs(real) < HIGHEST_SYMBOL:
            plain = source.apply(float)
            scalar.contents = Symbolic(t.new_symbol(float(real), plain), plain)
    return value


class _Operands:
    def __init__(self, t: Tracer) -> None:
        self._t = t
        self.sizes: set[Any] = set()
        """The values of the symbols among them, and of what NumPy has made of symbols."""
        self.own_arrays: list[Any] = []
        """Those that the trace has made, and that all later calls will share."""

    def convert(self, value: Variable) -> tuple[Any, Any]:
        """The real value, and what stands for it in a guard."""
        t = self._t
        value = t.look(value)
        if isinstance(value, Constant):
            return value.value, value.value
        if isinstance(value, Symbolic):
            self.sizes.add(value.expr.hint)
            return value.expr.hint, t.source_of(value.expr)
        assert isinstance(value, Object)
        if value.cls is np.ndarray or is_numpy_scalar(value.cls):
            return self._array(value)
        if value.cls is slice:
            make, parts = slice, slice_parts(t, value)
        elif value.cls in (list, tuple) or value.cls.__name__ == "Size":
            make, parts = (_tuple if value.cls is tuple else _list), items_of(t, value)  # type: ignore[assignment]
        else:
            raise _NoOperand
        if len(parts) > _LONGEST_LIST:
            raise _NoOperand
        pairs = [self.convert(part) for part in parts]
        return make(*(real for real, _ in pairs)), result_of(make, *(each for _, each in pairs))

    def _array(self, array: Object) -> tuple[Any, Any]:
        if array.real.dtype.hasobject:
            raise _NoOperand
        self.sizes.update(self._t.computed.get(array, ()))
        if array.source is None:
            self.own_arrays.append(array.real)
            return array.real, array.real
        self._t.guards.append(is_equal(array.source.attribute("dtype"), array.real.dtype))
        return array.real, array.source


def _call(step: int, function: Any, keywords: str, *values: Any) -> Any:
    names = keywords.split()
    count = len(values) - len(names)
    # What would warn fails the guard, so that the real call warns in its turn.
    with np.errstate(all="raise"):
        return function(*values[:count], **dict(zip(names, values[count:])))


def _is_array(real: Any) -> bool:
    return type(real) is np.ndarray


def _list(*items: Any) -> list[Any]:
    return list(items)


def _tuple(*items: Any) -> tuple[Any, ...]:
    return items
