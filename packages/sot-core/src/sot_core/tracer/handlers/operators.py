"""Operators and the built-in functions that dispatch to special methods."""

from __future__ import annotations

import collections
import math
import operator
import types
from typing import TYPE_CHECKING, Any

from sot_core.runtime._hook import type_lookup
from sot_core.tracer import folding
from sot_core.tracer.calls import call_method, call_special, is_plain_method
from sot_core.tracer.containers import base_of
from sot_core.tracer.handlers.identity import are_identical
from sot_core.tracer.handlers.numbers import symbolic_call
from sot_core.tracer.polyfills import protocol
from sot_core.tracer.registry import Outcome, handles
from sot_core.tracer.values import (
    DTYPES,
    NONE,
    SCALARS,
    Address,
    Constant,
    Tensor,
    Unread,
    Variable,
    is_mutable_class,
    new_tuple,
    unsupported,
)

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

_ARITHMETIC = {
    "add": "+", "sub": "-", "mul": "*", "matmul": "@", "truediv": "/", "floordiv": "//", "mod": "%",
    "pow": "** or pow()", "lshift": "<<", "rshift": ">>", "and": "&", "or": "|", "xor": "^",
}  # fmt: skip
_COMPARISONS = {
    "eq": ("eq", "=="), "ne": ("ne", "!="), "lt": ("gt", "<"),
    "le": ("ge", "<="), "gt": ("lt", ">"), "ge": ("le", ">="),
}  # fmt: skip
# The other operands that the operators of a built-in type take. They decline all the rest.
_PARTNERS: dict[type, Any] = {
    **dict.fromkeys((int, bool, float, complex), (int, float, complex)),
    **dict.fromkeys((set, frozenset), (set, frozenset)),
    **dict.fromkeys((dict, collections.OrderedDict, collections.defaultdict), dict),
    **{cls: cls for cls in (str, bytes, list, tuple, range, collections.deque, type(None))},
}
_PLAIN = (int, str, type(None))
_TAKE_ANYTHING = (
    str.__mod__,
    bytes.__mod__,
    list.__iadd__,
    collections.deque.__iadd__,
    dict.__ior__,
)


def is_foldable(t: Tracer, value: Variable) -> bool:
    """Whether all that can be done with the value is compiled code without side effects."""
    cls = t.type_of(value)
    if cls in SCALARS or issubclass(cls, DTYPES):
        return True
    value = t.look(value)
    return cls.__module__ == "numpy" or (
        isinstance(value, Constant) and not is_mutable_class(cls) and cls is not type
    )


def _declines(t: Tracer, method: Variable, name: str, other: type) -> bool:
    real = getattr(method, "value", None)
    owner = getattr(real, "__objclass__", None)
    if owner is object:
        return name not in ("__eq__", "__ne__")
    if getattr(owner, "__module__", None) == "numpy" and not name.startswith("__i"):
        # This is how a tensor has NumPy leave `np.sqrt(2) * tensor` to it.
        opt_out = t.lookup(other, "__array_ufunc__")
        return opt_out is not None and t.is_singleton(opt_out, None)
    if owner not in _PARTNERS or real in _TAKE_ANYTHING:
        return False
    if "mul" in name and owner not in (int, float, complex):
        return not issubclass(other, int) and other.__module__ != "numpy"
    if owner in (int, bool):
        return not issubclass(other, int)
    return not issubclass(other, _PARTNERS[owner])


def _register_binary(
    function: Any, pure: Any, names: list[str], reflected: str, symbol: str
) -> None:
    """``names`` are the left operand's methods, in the order in which CPython tries them."""
    is_comparison = not reflected.startswith("__r")

    @handles(function)
    def binary(t: Tracer, left: Variable, right: Variable, /) -> Outcome:
        kinds = t.type_of(left), t.type_of(right)
        if type(left) is type(right) is Address and symbol in ("==", "!="):
            return Constant(are_identical(t, left.target, right.target) == (symbol == "=="))
        if result := symbolic_call(t, pure, left, right):
            return result
        is_in_place = function is not pure and kinds[0].__name__ == "ndarray"
        if is_foldable(t, left) and is_foldable(t, right) and not is_in_place:
            return folding.fold(t, pure, [left, right])
        tries = [(t.lookup(kinds[0], name), name, left, right) for name in names]
        if kinds[0] is not kinds[1] or is_comparison:
            mirror = t.lookup(kinds[1], reflected), reflected, right, left
            overrides = type_lookup(kinds[1], reflected, 0) is not type_lookup(
                kinds[0], reflected, 0
            )
            goes_first = kinds[0] in kinds[1].__mro__[1:] and (is_comparison or overrides)
            position = len(names) - 1 if goes_first else len(names)
            # A list's += is no arithmetic, and so has to wait for any __radd__.
            tries.insert(0 if kinds[0] is list and symbol == "+=" else position, mirror)
        willing = [
            (method, name, one, other)
            for method, name, one, other in tries
            if method and not _declines(t, method, name, t.type_of(other))
        ]
        if all(getattr(each[0], "value", None) is object.__eq__ for each in willing):
            if symbol not in ("==", "!="):
                raise folding.rejection(t, function, left, right)
            return Constant(are_identical(t, left, right) == (symbol == "=="))
        method, _, one, other = willing[0]
        if _always_answers(t, method, one, other):
            return t.call(method, one, other)
        attempts = new_tuple(
            *(new_tuple(Constant(name), one, other) for _, name, one, other in willing)
        )
        return t.inline(protocol.binary, attempts, Constant(symbol), left, right)


def _always_answers(t: Tracer, method: Variable, owner: Variable, other: Variable) -> bool:
    """Whether the method cannot return ``NotImplemented`` here, so that nothing comes after it."""
    if isinstance(t.look(owner), Tensor) and is_plain_method(t.type_of(method)):
        return isinstance(t.look(other), Tensor) or t.type_of(other) in (int, float, bool)
    return getattr(getattr(method, "value", None), "__objclass__", None) in (list, tuple, dict)


for _name, _symbol in _ARITHMETIC.items():
    _pure = getattr(operator, f"__{_name}__")
    _register_binary(_pure, _pure, [f"__{_name}__"], f"__r{_name}__", _symbol)
    _names = [f"__i{_name}__", f"__{_name}__"]
    _register_binary(
        getattr(operator, _names[0]), _pure, _names, f"__r{_name}__", f"{_symbol.split()[0]}="
    )
_register_binary(divmod, divmod, ["__divmod__"], "__rdivmod__", "divmod()")
for _name, (_mirror, _symbol) in _COMPARISONS.items():
    _pure = getattr(operator, _name)
    _register_binary(_pure, _pure, [f"__{_name}__"], f"__{_mirror}__", _symbol)


@handles(pow)
def _pow(t: Tracer, /, *args: Variable) -> Outcome:
    return t.call(Constant(operator.pow), *args) if len(args) == 2 else folding.fold(t, pow, args)


def _register_unary(function: Any, name: str, result_type: type | None = None) -> None:
    @handles(function)
    def unary(t: Tracer, /, *args: Variable, **kwargs: Variable) -> Outcome:
        if result := not kwargs and symbolic_call(t, function, *args):
            return result
        if not args or is_foldable(t, args[0]):
            return folding.fold(t, function, args, kwargs)
        if kwargs or (result_type and len(args) > 1 and function is not format):
            raise unsupported(f"{function.__name__} with these arguments")
        rest = args[1:] or ([Constant("")] if function is format else [])
        if result_type is None or t.lookup(t.type_of(args[0]), name) is None:
            return call_special(t, args[0], name, rest, {})
        return t.inline(protocol.convert, args[0], Constant(name), Constant(result_type), *rest)


for _function in (
    operator.neg,
    operator.pos,
    operator.invert,
    abs,
    round,
    math.floor,
    math.ceil,
    math.trunc,
):
    _register_unary(_function, f"__{_function.__name__}__")
_register_unary(operator.abs, "__abs__")
_register_unary(operator.inv, "__invert__")
_CONVERSIONS: dict[Any, type] = {int: int, float: float, operator.index: int}
_CONVERSIONS |= dict.fromkeys((str, repr, format), str)
for _conversion, _type in _CONVERSIONS.items():
    _register_unary(_conversion, f"__{_conversion.__name__}__", _type)


@handles(operator.truth, bool)
def truth(t: Tracer, value: Variable = NONE, /) -> Outcome:
    cls = t.type_of(value)
    if cls is bool:
        return value
    if type(value) is Constant and cls in _PLAIN:
        return Constant(bool(value.value))
    if cls in (str, bytes) and type(value) is Unread:
        return t.read(bool(value.real), value.source.apply(bool))
    if result := symbolic_call(t, bool, value):
        return result
    if is_foldable(t, value):
        return folding.fold(t, bool, [value])
    if fixed := getattr(t.look(value), "fields", {}).get("__bool__"):
        return fixed
    if method := t.lookup(cls, "__bool__"):
        if isinstance(t.look(value), Tensor):
            return call_method(t, method, value, [], {})
        return t.inline(protocol.convert, value, Constant("__bool__"), Constant(bool))
    if (method := t.lookup(cls, "__len__")) is None:
        return Constant(True)
    if base_of(cls) and isinstance(method, Constant):
        return truth(t, t.call(method, value))  # type: ignore[arg-type]
    return t.inline(protocol.has_items, value)


@handles(operator.not_)
def _not(t: Tracer, value: Variable, /) -> Outcome:
    if t.type_of(value) is bool:
        return symbolic_call(t, operator.not_, value) or Constant(t.is_singleton(value, False))
    return t.inline(protocol.is_false, value)


@handles(len)
def _len(t: Tracer, value: Variable, /) -> Outcome:
    method = t.lookup(t.type_of(value), "__len__")
    if method is None or isinstance(method, Constant) or isinstance(t.look(value), Tensor):
        return call_special(t, value, "__len__", [], {})
    return t.inline(protocol.length, value)


@handles(operator.getitem)
def _getitem(t: Tracer, container: Variable, key: Variable, /) -> Outcome:
    cls = t.type_of(container)
    if issubclass(cls, type) and not t.lookup(cls, "__getitem__"):
        if is_mutable_class(t.real_of(container)):
            if not t.lookup(t.real_of(container), "__class_getitem__"):
                raise unsupported("subscripting a class")
            return t.inline(protocol.subscript_class, container, key)
        return folding.fold(t, operator.getitem, [container, key])
    if cls in (list, tuple, str) and not is_foldable(t, key) and not base_of(t.type_of(key)):
        is_tensor = isinstance(t.look(key), Tensor)
        if not is_tensor and t.type_of(key) is not slice and t.lookup(t.type_of(key), "__index__"):
            return t.inline(protocol.get_at_index, container, key)
    return call_special(t, container, "__getitem__", [key], {})


@handles(operator.setitem)
def _setitem(t: Tracer, container: Variable, key: Variable, value: Variable, /) -> Outcome:
    return _for_effect(t, container, "__setitem__", key, value)


@handles(operator.delitem)
def _delitem(t: Tracer, container: Variable, key: Variable, /) -> Outcome:
    return _for_effect(t, container, "__delitem__", key)


def _for_effect(t: Tracer, owner: Variable, name: str, *args: Variable) -> Outcome:
    method = t.lookup(t.type_of(owner), name)
    if method is None or t.type_of(method) is not types.FunctionType:
        return call_special(t, owner, name, args, {})
    return t.inline(protocol.call_for_effect, method, new_tuple(owner, *args))


@handles(operator.contains)
def _contains(t: Tracer, container: Variable, item: Variable, /) -> Outcome:
    method = t.lookup(t.type_of(container), "__contains__")
    if isinstance(method, Constant) and method.value is not None:
        return t.call(method, container, item)
    return t.inline(protocol.contains if method else protocol.search, container, item)


@handles(hash)
def _hash(t: Tracer, value: Variable, /) -> Outcome:
    if t.type_of(t.lookup(t.type_of(value), "__hash__") or NONE) is types.FunctionType:
        return t.inline(protocol.hash_by_method, value)
    return folding.fold(t, hash, [value])
