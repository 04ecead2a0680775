"""Pure built-in functions are simply run, on real copies of their arguments."""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import operator
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sot_core.errors import BreakGraphError
from sot_core.reasons import BuiltinFunctionBreak
from sot_core.sir.graph import leaves
from sot_core.tracer import numpy_calls, purity
from sot_core.tracer.containers import (
    base_of,
    items_of,
    members_of,
    new_dict,
    scalar_of,
    slice_parts,
    table_of,
)
from sot_core.tracer.heap import HIGHEST_SYMBOL
from sot_core.tracer.purity import LIMITS, SIZE
from sot_core.tracer.values import (
    DTYPES,
    SCALARS,
    Address,
    Constant,
    Object,
    Symbolic,
    Unread,
    Variable,
    error,
    is_constant,
    is_written_in_python,
    unsupported,
)
from sot_guards import Source, equals, exists, is_comparable, pinned, result_of

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

_TEXT_FUNCTIONS = (format, str, repr, ascii, str.join, str.format)
_PLAIN_ERRORS = (ZeroDivisionError, IndexError, KeyError, ValueError, OverflowError, TypeError)
_NUMBERS = frozenset({int, float, bool})
_ARITHMETIC = "add sub mul truediv floordiv mod eq ne lt le gt ge"
_SAFE_ON_NUMBERS = frozenset(id(getattr(operator, name)) for name in _ARITHMETIC.split())
"""Most of what a model folds, which needs none of the care that other calls do."""


def fold(
    t: Tracer,
    function: Callable[..., Any],
    args: Sequence[Variable],
    kwargs: dict[str, Variable] | None = None,
    *,
    may_defer: bool = True,
) -> Variable:
    """If it ``may_defer``, a NumPy call on changing values is left for the guards to make."""
    if id(function) in _SAFE_ON_NUMBERS and len(args) == 2 and _are_numbers(t, args):
        left, right = map(t.look, args)
        if type(left) is type(right) is Constant:
            with contextlib.suppress(ArithmeticError, TypeError):
                return Constant(function(left.value, right.value))
    if (function is operator.eq or function is operator.ne) and _are_names(t, args):
        return Constant(function(*[t.real_of(arg) for arg in args]))
    for defer in (_deferred_text, _deferred_number):
        if result := defer(t, function, args, kwargs):
            return result
    name = getattr(function, "__name__", "a built-in function")
    kwargs = kwargs or {}
    # From here on, an array among the positional arguments is one to write into.
    first_output = 3 if function is np.where else 2
    if type(function) is np.ufunc:
        first_output = function.nin
    if "out" in kwargs or np.ndarray in map(t.type_of, args[first_output:]):
        raise unsupported(f"{name} writing into an array")
    may_defer &= _is_numpys(function) or any(_is_numpys(t.type_of(arg)) for arg in args)
    changes = may_defer and any(numpy_calls.is_changing(t, each) for each in args)
    if changes and (result := numpy_calls.deferred(t, function, args, kwargs)):
        return result
    copies = _Copies(t)
    try:
        real_args = [copies.to_real(arg) for arg in args]
        real_kwargs = {name: copies.to_real(arg) for name, arg in kwargs.items()}
    except BreakGraphError:
        if may_defer and (result := numpy_calls.deferred(t, function, args, kwargs)):
            return result
        raise
    operands = leaves((real_args, real_kwargs))
    operands += (key for each in real_args if isinstance(each, dict) for key in leaves([*each]))
    t.is_portable &= not purity.depends_on_hashes(function, operands)
    try:
        with np.errstate(all="raise"):
            result = function(*real_args, **real_kwargs)
    except (ArithmeticError, LookupError, ValueError, TypeError) as raised:
        failure = raised
    else:
        if not purity.follows_from_operands(function, operands, result):
            _guard_result(t, function, real_args, real_kwargs, result)
        if type(result) is np.ndarray and result.base is not None:
            return copies.to_view(result, function, real_args, real_kwargs)
        return copies.to_value(result)
    # Only the plainest errors are all in their arguments. For the rest, the real call decides.
    if type(failure) in _PLAIN_ERRORS and purity.follows_from_operands(function, operands, None):
        raise error(type(failure), *failure.args)
    raise unsupported(f"{name} with these arguments")


def _guard_result(
    t: Tracer, function: Any, args: list[Any], kwargs: dict[str, Any], result: Any
) -> None:
    """The guards make the call again, since its result may depend on more than its operands."""
    if not is_comparable(result) or set in map(type, leaves(args)):
        t.is_portable = False
        return
    # A guard must not keep a class alive.
    operands = [pinned(each) if isinstance(each, (type, enum.Enum)) else each for each in args]
    function = functools.partial(function, **kwargs) if kwargs else function
    t.guards.append(equals(result_of(function, *operands), result))


def _is_numpys(function: Any) -> bool:
    owner = getattr(function, "__objclass__", function)
    return type(function) is np.ufunc or str(getattr(owner, "__module__", "")).startswith("numpy")


def rejection(t: Tracer, function: Callable[..., Any], *operands: Variable) -> Exception:
    """The error of an operation for which no operand has a method, in CPython's own words."""
    try:
        function(*(_namesake(t, t.type_of(operand)) for operand in operands))
    except TypeError as raised:
        return error(TypeError, *raised.args)
    except Exception:
        pass
    return unsupported(f"{function.__name__} on these operands")


def _namesake(t: Tracer, cls: type) -> Any:
    """An instance of a class with the same name and built-in base, and no code of the user's."""
    if cls in SCALARS or cls is base_of(cls):
        return range(0) if cls is range else cls()
    base = base_of(cls) or object
    if t.lookup(cls, "__index__") or not all(
        is_written_in_python(each) or each in base.__mro__ for each in cls.__mro__
    ):
        raise unsupported(f"this operation on a {cls.__name__}")
    return type(cls.__name__, (base,), {})()


def to_real(t: Tracer, value: Variable) -> Any:
    """A real copy of a value that is made of constants, which guards all of it."""
    return _Copies(t).to_real(value)


def to_value(t: Tracer, real: Any) -> Variable:
    return _Copies(t).to_value(real)


def _deferred_text(
    t: Tracer, function: Any, args: Sequence[Variable], kwargs: Any
) -> Variable | None:
    """Text made from changing values is computed with the guards, and so needs none itself."""
    if function in (operator.add, operator.mod) and t.type_of(args[0]) is str:
        if function is operator.mod and t.type_of(args[1]) is tuple:
            function, args = _interpolate, [args[0], *items_of(t, args[1])]
    elif kwargs or function not in _TEXT_FUNCTIONS:
        return None
    if function is str.join and t.type_of(args[-1]) in (list, tuple):
        function, args = _join, [args[0], *items_of(t, args[1])]
    return deferred(t, function, args) if _are_scalars(t, args) else None


def _deferred_number(
    t: Tracer, function: Any, args: Sequence[Variable], kwargs: Any
) -> Variable | None:
    """A number made from symbols is a symbol too, whichever pure function makes it."""
    is_numeric = getattr(function, "__objclass__", None) in (int, float) or (
        getattr(function, "__module__", None) == "math" or function in (round, pow, hash)
    )
    if kwargs or not is_numeric or not _are_scalars(t, args):
        return None
    if not any(isinstance(t.look(arg), Symbolic) for arg in args):
        return None
    result = deferred(t, function, [t.look(arg) for arg in args])
    if not isinstance(result, Unread) or type(result.real) not in (int, float):
        return result
    if result.seen is None and abs(result.real) < HIGHEST_SYMBOL:
        t.type_of(result)
        result.seen = Symbolic(t.new_symbol(result.real, result.source), result.source)
    return result


def _are_numbers(t: Tracer, args: Sequence[Variable]) -> bool:
    return _NUMBERS.issuperset(map(t.type_of, args))


def _are_names(t: Tracer, args: Sequence[Variable]) -> bool:
    """As of a data format or a dtype."""
    kinds = {*map(t.type_of, args)}
    is_plain = len(args) == 2 and len(kinds) == 1 and kinds <= {str, *DTYPES}
    return is_plain and all(type(t.look(arg)) is Constant for arg in args)


def _are_scalars(t: Tracer, args: Sequence[Variable]) -> bool:
    return all(type(a) is not Address and t.type_of(a) in (str, int, float, bool) for a in args)


def deferred(t: Tracer, function: Any, args: Sequence[Variable]) -> Variable | None:
    """A pure call on scalars as a source of its own, if any of them can change and it succeeds."""
    reals, operands = zip(*[_real_and_operand(t, arg) for arg in args]) if args else ((), ())
    if not any(type(operand) is Source for operand in operands):
        return None
    try:
        result = function(*reals)
    except Exception:
        return None
    source = result_of(function, *operands)
    # If other values make it raise, the guard fails, and the next translation raises in its turn.
    t.guards.append(exists(source))
    return t.read(result, source)


def _real_and_operand(t: Tracer, value: Variable) -> tuple[Any, Any]:
    if isinstance(value, Unread):
        return value.real, value.source
    if isinstance(value, Symbolic):
        return value.expr.hint, t.source_of(value.expr)
    return t.real_of(value), t.real_of(value)


def _interpolate(template: str, *parts: Any) -> str:
    return template % parts


def _join(separator: str, *parts: str) -> str:
    return separator.join(parts)


class _Copies:
    """Converts both ways, so that a container that comes back is the one that went in."""

    def __init__(self, t: Tracer) -> None:
        self._t = t
        self._originals: dict[int, tuple[Any, Variable]] = {}
        self._open: set[Variable] = set()

    def to_real(self, value: Variable) -> Any:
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
        # The plain int that stands for an instance of a subclass may be any other result, too.
        if type(real) is value.cls:
            self._originals[id(real)] = real, value
        return real

    def _copy(self, value: Object) -> Any:
        t, cls = self._t, value.cls
        if cls in (list, tuple, SIZE):
            return cls([self.to_real(item) for item in items_of(t, value)])
        if cls in (dict, collections.OrderedDict):
            return cls((self.to_real(k), self.to_real(v)) for k, v in table_of(t, value).items())
        if cls in (set, frozenset) and all(map(is_constant, members_of(t, value))):
            if len(members := members_of(t, value)) > 1 and (value.source or not value.is_ordered):
                raise unsupported("compiled code that may depend on the order of a set")
            return members
        if cls is slice:
            return slice(*map(self.to_real, slice_parts(t, value)))
        if cls is np.ndarray:
            return self._array(value)
        if t.computed.get(value):
            assert value.source
            t.guards.append(equals(value.source, value.real))
            return value.real
        if base_of(cls) is int and cls.__module__.startswith("paddle."):
            return self.to_real(scalar_of(t, value))
        raise BreakGraphError(BuiltinFunctionBreak(f"compiled code is given a {cls.__name__}"))

    def _array(self, value: Object) -> Any:
        t, array = self._t, value.real
        if value.source and value.contents is None:
            if not is_comparable(array) or array.nbytes > numpy_calls.LARGEST_GUARDED_ARRAY:
                raise unsupported("Python code that depends on a large array")
            if not t.history.is_steady(value.source, array.tobytes()):
                raise unsupported("Python code that depends on a changing array")
            t.guards.append(equals(value.source, array))
            value.contents = True
        return array

    def to_view(
        self, view: Any, function: Any, args: list[Any], kwargs: dict[str, Any]
    ) -> Variable:
        """The call is made again on the real array, so that the two go on sharing storage."""
        if id(view) in self._originals or view.dtype.hasobject:
            return self.to_value(view)
        operands = [self.to_value(a) if type(a) is np.ndarray else Constant(a) for a in args]
        if kwargs:
            function = functools.partial(function, **kwargs)
        arrays = [real for real, _ in self._originals.values() if type(real) is np.ndarray]
        if not all(any(array is arg for arg in args) for array in arrays):
            raise unsupported("a view of an array inside another argument")
        array = Object(np.ndarray, recipe=(function, *operands))
        array.real = view
        self._t.shared_arrays.update([array, *operands])
        return array

    def to_value(self, real: Any) -> Variable:
        t, kind = self._t, type(real)
        if id(real) in self._originals:
            return self._originals[id(real)][1]
        if is_constant(real) or kind in (*LIMITS, re.Match):
            return Constant(real)
        if kind in (list, tuple, SIZE):
            return Object(kind, [self.to_value(item) for item in real])
        if kind is dict and SCALARS.issuperset(map(type, real)):
            return new_dict(t, ((key, self.to_value(item)) for key, item in real.items()))
        if kind is set:
            return Object(set, real.copy(), recipe=(set.copy, Constant(real)))
        if kind is np.ndarray and real.base is None and not real.dtype.hasobject:
            array = Object(np.ndarray, recipe=(np.copy, Constant(real)))
            array.real = real
            return array
        raise unsupported(f"a {kind.__name__} that compiled code returns")
