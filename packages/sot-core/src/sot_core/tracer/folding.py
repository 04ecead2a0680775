"""Pure built-in functions are simply run, on real copies of their arguments."""

from __future__ import annotations

import builtins
import cmath
import collections
import math
import os
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import paddle
from paddle.base import core
from sot_guards import Source, equals, exists, is_comparable

from sot_core.errors import BreakGraphError
from sot_core.reasons import BuiltinFunctionBreak
from sot_core.tracer.containers import (
    base_of,
    items_of,
    members_of,
    new_dict,
    scalar_of,
    slice_parts,
    table_of,
)
from sot_core.tracer.values import (
    DTYPES,
    PLACES,
    SCALARS,
    TYPE_EXPRESSIONS,
    Constant,
    Object,
    Symbolic,
    Unread,
    Value,
    error,
    is_constant,
    unsupported,
)
from sot_core.tracer.world import call_source

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

SIZE: type = getattr(paddle, "Size", list)
_IMMUTABLE = (str, bytes, int, bool, float, complex, range, slice, frozenset, type(None))
_IMMUTABLE += (np.dtype, re.Pattern, re.Match, *TYPE_EXPRESSIONS)
_LIMITS = (np.finfo, np.iinfo, core.finfo, core.iinfo)
_SET_READERS = "union intersection difference symmetric_difference issubset issuperset isdisjoint"
_ARRAY_READERS = """__getitem__ __len__ __bool__ __float__ __int__ __index__ __neg__ __abs__ all any
    argmax argmin astype copy cumsum flatten item max mean min prod round std sum tolist"""
_NUMPY_FUNCTIONS = """abs all allclose any arange argmax argmin argsort array array_equal ceil clip
    concatenate cos cumprod cumsum exp eye finfo floor full iinfo isfinite isinf isnan isscalar
    issubdtype linspace log max mean median min ndim ones prod repeat round shape sin size sort
    sqrt stack sum tile tril triu where zeros"""
_PURE = [
    *(
        getattr(builtins, name)
        for name in "ascii bin bytes chr complex divmod hex oct ord pow".split()
    ),
    *(each.fget for cls in _LIMITS for each in vars(cls).values() if type(each) is property),
    *(*_LIMITS, re.compile, re.escape, re.fullmatch, re.match, re.search, re.split, re.sub),
    *(vars(type).get(name) for name in ("__or__", "__ror__")),
    *(round, range, os.fspath, np.dtype, paddle.CPUPlace),
    *(each for module in (math, cmath) for each in vars(module).values() if callable(each)),
    *(getattr(np.ndarray, name) for name in _ARRAY_READERS.split()),
    *(getattr(np, name) for name in _NUMPY_FUNCTIONS.split()),
    *(getattr(set, name) for name in _SET_READERS.split()),
    *(vars(cls)["__repr__"] for cls in (list, tuple, dict, set, SIZE, type)),
    *(each for cls in (*DTYPES, *PLACES) for name, each in vars(cls).items() if "set" not in name),
]
_PURE_IDS = frozenset(map(id, filter(None, _PURE)))
_LARGEST_RESULT = 1 << 20


def is_listed(function: Any) -> bool:
    return id(function) in _PURE_IDS


def is_pure(function: Any) -> bool:
    if is_listed(function) or type(function) is np.ufunc:
        return True
    owner = getattr(function, "__objclass__", function)
    if not isinstance(owner, type):
        return False
    is_numpy_scalar = issubclass(owner, np.generic) and owner.__module__ == "numpy"
    return is_numpy_scalar or (owner in _IMMUTABLE and function is not owner)


def fold(
    t: Tracer,
    function: Callable[..., Any],
    args: Sequence[Value],
    kwargs: dict[str, Value] | None = None,
) -> Value:
    if (text := _deferred_text(t, function, args, kwargs)) is not None:
        return text
    copies = _Copies(t)
    real_args = [copies.to_real(arg) for arg in args]
    real_kwargs = {name: copies.to_real(arg) for name, arg in (kwargs or {}).items()}
    name = getattr(function, "__name__", "a built-in function")
    if "out" in real_kwargs or (type(function) is np.ufunc and len(args) > function.nin):
        raise unsupported(f"{name} writing into an array")
    try:
        with np.errstate(all="raise"):
            result = function(*real_args, **real_kwargs)
    except (ArithmeticError, LookupError, ValueError, TypeError) as raised:
        failure = raised
    else:
        return copies.to_value(result)
    # Only the plainest errors are all in their arguments. For the rest, the real call decides.
    if type(failure) in (ZeroDivisionError, IndexError, KeyError, ValueError, OverflowError):
        raise error(type(failure), *failure.args)
    raise unsupported(f"{name} with these arguments")


def to_real(t: Tracer, value: Value) -> Any:
    """A real copy of a value that is made of constants, which guards all of it."""
    return _Copies(t).to_real(value)


def to_value(t: Tracer, real: Any) -> Value:
    return _Copies(t).to_value(real)


def _deferred_text(t: Tracer, function: Any, args: Sequence[Value], kwargs: Any) -> Value | None:
    """Text made from changing values is computed with the guards, and so needs none itself."""
    if kwargs or function not in _TEXT_FUNCTIONS:
        return None
    if function is str.join and t.type_of(args[-1]) in (list, tuple):
        function, args = _join, [args[0], *items_of(t, args[1])]
    if not all(t.type_of(arg) in (str, int, float, bool) for arg in args):
        return None
    return deferred(t, function, args)


def deferred(t: Tracer, function: Any, args: Sequence[Value]) -> Value | None:
    """A pure call on scalars as a source of its own, if any of them can change and it succeeds."""
    reals, operands = zip(*[_real_and_operand(t, arg) for arg in args]) if args else ((), ())
    if not any(type(operand) is Source for operand in operands):
        return None
    try:
        result = function(*reals)
    except Exception:
        return None
    source = call_source(function, operands)
    # If other values make it raise, the guard fails, and the next translation raises in its turn.
    t.guards.append(exists(source))
    return t.read(result, source)


def _real_and_operand(t: Tracer, value: Value) -> tuple[Any, Any]:
    if isinstance(value, Unread):
        return value.real, value.source
    if isinstance(value, Symbolic):
        return value.expr.hint, t.source_of(value.expr)
    return t.real_of(value), t.real_of(value)


def _join(separator: str, *parts: str) -> str:
    return separator.join(parts)


_TEXT_FUNCTIONS = (format, str, repr, ascii, str.join, str.format)


class _Copies:
    """Converts both ways, so that a container that comes back is the one that went in."""

    def __init__(self, t: Tracer) -> None:
        self._t = t
        self._originals: dict[int, tuple[Any, Value]] = {}
        self._open: set[Value] = set()

    def to_real(self, value: Value) -> Any:
        t = self._t
        value = t.concrete(value)
        if isinstance(value, Constant):
            return value.value
        assert isinstance(value, Object)
        if value in self._open:
            raise unsupported("a container that holds itself")
        self._open.add(value)
        real = self._copy(value)
        self._open.remove(value)
        self._originals[id(real)] = real, value
        return real

    def _copy(self, value: Object) -> Any:
        t, cls = self._t, value.cls
        if cls in (list, tuple, SIZE):
            return cls([self.to_real(item) for item in items_of(t, value)])
        if cls in (dict, collections.OrderedDict):
            return cls((self.to_real(k), self.to_real(v)) for k, v in table_of(t, value).items())
        if cls in (set, frozenset) and all(map(is_constant, members_of(t, value))):
            return cls(members_of(t, value))
        if cls is slice:
            return slice(*map(self.to_real, slice_parts(t, value)))
        if cls is np.ndarray:
            return self._array(value)
        if base_of(cls) is int and cls.__module__.startswith("paddle."):
            return self.to_real(scalar_of(t, value))
        raise BreakGraphError(BuiltinFunctionBreak(f"compiled code is given a {cls.__name__}"))

    def _array(self, value: Object) -> Any:
        t, array = self._t, value.real
        if value.source and value.contents is None:
            if not is_comparable(array) or array.nbytes > _LARGEST_RESULT:
                raise unsupported("Python code that depends on a large array")
            if not t.history.is_steady(value.source, array.tobytes()):
                raise unsupported("Python code that depends on a changing array")
            t.guards.append(equals(value.source, array))
            value.contents = True
        return array

    def to_value(self, real: Any) -> Value:
        t, kind = self._t, type(real)
        if id(real) in self._originals:
            return self._originals[id(real)][1]
        if is_constant(real) or kind in (*_LIMITS, re.Match):
            return Constant(real)
        if kind in (list, tuple, SIZE):
            return Object(kind, [self.to_value(item) for item in real])
        if kind is dict and SCALARS.issuperset(map(type, real)):
            return new_dict(t, ((key, self.to_value(item)) for key, item in real.items()))
        if kind is set:
            return Object(set, real)
        # A view would have to stay one, so only arrays with storage of their own are kept.
        if kind is np.ndarray and real.base is None and not real.dtype.hasobject:
            array = Object(np.ndarray, recipe=(np.copy, Constant(real)))
            array.real = real
            return array
        raise unsupported(f"a {kind.__name__} that compiled code returns")
