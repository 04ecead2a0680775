"""Arithmetic on numbers that are symbols."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from sot_compiler.ir import symbols
from sot_core.tracer import folding
from sot_core.tracer.containers import base_of, items_of, number_of, scalar_of
from sot_core.tracer.polyfills.builtins import join
from sot_core.tracer.registry import Outcome, handles
from sot_core.tracer.values import Raised, Symbolic, Variable, new_tuple, number, unsupported

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

_MEANT_ELSEWHERE = ("__getattribute__", "__iter__", "from_bytes", "fromhex")
_NAMES = {function: name for name, function in symbols.FUNCTIONS.items()}


def symbolic_call(t: Tracer, function: Any, *args: Variable) -> Variable | None:
    """The result as an expression, if an argument is a symbol and the function keeps it one."""
    if not all(t.type_of(arg) in (int, float, bool) for arg in args):
        return None
    numbers = [number_of(t.look(arg)) for arg in args]
    if not any(isinstance(each, symbols.Expr) for each in numbers):
        return None
    try:
        if function is divmod:
            return new_tuple(*(number(symbols.apply(op, *numbers)) for op in ("floordiv", "mod")))
        if function not in _NAMES:
            return None
        sample = function(*map(symbols.hint, numbers))
        if type(sample) not in (int, float, bool):
            return None
        return number(symbols.apply(_NAMES[function], *numbers))
    except (ArithmeticError, TypeError, ValueError):
        # With its arguments made constant, the call fails in the same way on every hit.
        return None


def _register_math(function: Any) -> None:
    @handles(function)
    def apply(t: Tracer, /, *args: Variable) -> Outcome:
        args = tuple(scalar_of(t, arg) for arg in args)
        return symbolic_call(t, function, *args) or folding.fold(t, function, args)


for _name, _function in symbols.FUNCTIONS.items():
    if _name.startswith("math.") and _function not in (math.floor, math.ceil, math.trunc):
        _register_math(_function)


def _register_inherited(method: Any) -> None:
    """A method of int, float or str, which an instance of a subclass may have inherited."""
    name = method.__name__.strip("_")
    is_reflected = name[1:] in symbols.FUNCTIONS and name.startswith("r")
    function = symbols.FUNCTIONS.get(name[1:] if is_reflected else name)

    @handles(method)
    def apply(t: Tracer, /, *args: Variable, **kwargs: Variable) -> Outcome:
        if method is str.join and t.type_of(args[-1]) not in (list, tuple, str):
            return t.inline(join, *args)
        is_subclass = t.type_of(args[0]) is not method.__objclass__
        if method is str.__mod__ and issubclass(t.type_of(args[-1]), tuple):
            args = (*args[:-1], new_tuple(*items_of(t, args[-1])))
        plain = [scalar_of(t, arg) for arg in args] if is_subclass or function else list(args)
        is_arithmetic = (
            function and not kwargs and base_of(t.type_of(args[-1])) is method.__objclass__
        )
        if is_arithmetic and (
            result := symbolic_call(t, function, *plain[:: -1 if is_reflected else 1])
        ):
            return result
        if name in ("index", "int") and isinstance(t.look(plain[0]), Symbolic):
            return symbolic_call(t, int, plain[0])
        try:
            return folding.fold(t, method, plain, kwargs)
        except Raised:
            if is_subclass:
                raise unsupported("an error that may name a subclass") from None
            raise


for _base in (int, float, str):
    for _method in vars(_base).values():
        is_method = getattr(_method, "__objclass__", None) is _base and callable(_method)
        if is_method and _method.__name__ not in _MEANT_ELSEWHERE:
            _register_inherited(_method)
