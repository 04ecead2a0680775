"""Elementwise operators: arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sot_compiler import ir
from sot_compiler.ir import FLOATS, Node, cast, constant, require, sum_to, where, with_gradient
from sot_compiler.ir import elementwise as call
from sot_compiler.ir.dtypes import is_float
from sot_compiler.ir.symbols import Expr, hint
from sot_core.ops import quirks
from sot_core.ops.dtypes import dtype_name
from sot_core.ops.rules.arguments import (
    DataDependent,
    dtype_of_number,
    floating,
    number,
    promote,
    scalar,
)
from sot_core.ops.rules.table import Rule, Written, lowers


def _unary(paths: str, compute: Callable[[Node], Node]) -> None:
    lowers(paths)(lambda x: compute(x))


def _binary(paths: str, method: str = "") -> Callable[[Rule], Rule]:
    """Also registers Python's operator of that name, and its reflection."""

    def register(rule: Rule) -> Rule:
        lowers(paths)(rule)
        for name in method.split():
            lowers(f"Tensor.__{name}__")(rule)
            lowers(f"Tensor.__r{name}__")(lambda x, y: rule(y, x))
        return rule

    return register


@lowers("scale")
def scale(
    x: Node, scale: Any = 1.0, bias: Any = 0.0, bias_after_scale: bool = True, act: None = None
) -> Node:
    """Adding a bias of zero is no idle step: it turns -0.0 into 0.0."""
    require(act is None and x.dtype != "bool", "this scaling is not compiled")
    factor = scalar(ir.detach(scale) if isinstance(scale, Node) else scale, x.dtype)
    offset = scalar(bias, x.dtype)
    return x * factor + offset if bias_after_scale else (x + offset) * factor


def _of_floats(op: str, x: Node) -> Node:
    return call(op, floating(x))


def _rounded(op: str, x: Node) -> Node:
    return call(op, x) if x.dtype in FLOATS else x


_ROUNDINGS = {"floor", "ceil", "trunc"}
for _op in ir.FLOAT_FUNCTIONS - {"round", "rint", "pow", "atan2", "copysign"}:
    _compute = _rounded if _op in _ROUNDINGS else _of_floats
    _unary(f"{_op} F.{_op}", functools.partial(_compute, _op))


def _is_infinite(x: Node) -> Node:
    return abs(floating(x)).eq(math.inf)


_unary("abs Tensor.__abs__", abs)
_unary("neg negative Tensor.__neg__", lambda x: scale(x, -1))
_unary("square", lambda x: with_gradient(x * x, [x], lambda g: [g * 2 * x]))
_unary("reciprocal", lambda x: reciprocal(floating(x)))
_unary("frac", lambda x: x - _rounded("trunc", x))
_unary("deg2rad", lambda x: scale(floating(x), math.pi / 180))
_unary("rad2deg", lambda x: scale(floating(x), 180 / math.pi))
_unary("isnan", lambda x: x.ne(x))
_unary("isinf", _is_infinite)
_unary("isfinite", lambda x: x.eq(x) & ~_is_infinite(x))
_unary("logical_not", lambda x: ~cast(x, "bool"))
_unary("bitwise_not bitwise_invert Tensor.__invert__", lambda x: ~x)
_unary("clone Tensor.clone Tensor.contiguous Tensor.cpu positive", lambda x: x)
_unary("Tensor.detach", ir.detach)


def reciprocal(x: Node) -> Node:
    y = 1 / x
    return with_gradient(y, [x], lambda g: [-g * y * y])


@lowers("round")
def round_(x: Node, decimals: int = 0) -> Node:
    require(decimals == 0, "rounding to decimals is not compiled")
    return _rounded("rint" if quirks.rounds_to_even() else "round", x)


@lowers("sign sgn")
def sign(x: Node) -> Node:
    value = where(x.ne(x), x, cast(x > 0, x.dtype) - cast(x < 0, x.dtype))
    return with_gradient(value, [x], lambda g: [g * 0])


@lowers("cast Tensor.astype")
def astype(x: Node, dtype: Any) -> Node:
    return cast(x, dtype_name(dtype))


lowers("Tensor.type_as")(lambda x, other: cast(x, other.dtype))
for _methods, _dtype in {
    "float float32": "float32", "double float64": "float64", "long int64": "int64",
    "int int32": "int32", "short int16": "int16", "char int8": "int8", "byte uint8": "uint8",
    "bool": "bool", "half float16": "float16", "bfloat16": "bfloat16",
}.items():  # fmt: skip
    for _method in _methods.split():
        _unary(f"Tensor.{_method}", functools.partial(cast, dtype=_dtype))


@lowers("Tensor.to")
def to(x: Node, *targets: Any, **options: Any) -> Node:
    """That the device stays the same is checked on the statement."""
    for target in (*targets, options.get("dtype"), options.get("y")):
        if isinstance(target, Node):
            return cast(x, target.dtype)
        try:
            x = x if target is None else cast(x, dtype_name(target))
        except TypeError:
            continue  # A device or a flag.
    return x


def _arithmetic(op: str, x: Any, y: Any) -> Node:
    left, right = promote(x, y)
    if not (isinstance(x, Node) and isinstance(y, Node)) and not is_float(left.dtype):
        # Paddle passes the number through a double.
        given = y if isinstance(x, Node) else x
        largest = 2**53 if left.dtype == "int64" else 2**31 - 1
        require(abs(given) <= largest, "the number is too large to be exact")
    return call(op, left, right)


@_binary("add", "add")
def add(x: Any, y: Any, *, alpha: Any = 1) -> Node:
    return _arithmetic("add", x, y if alpha == 1 else multiply(y, alpha))


@_binary("subtract sub", "sub")
def subtract(x: Any, y: Any, *, alpha: Any = 1) -> Node:
    return _arithmetic("sub", x, y if alpha == 1 else multiply(y, alpha))


@_binary("multiply mul", "mul")
def multiply(x: Any, y: Any) -> Node:
    product = _arithmetic("mul", x, y)
    is_scaling = not (isinstance(x, Node) and isinstance(y, Node)) and is_float(product.dtype)
    return product + 0 if is_scaling else product


@_binary("divide div true_divide", "truediv div")
def divide(x: Any, y: Any, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "floor":
        return floor_divide(x, y)
    require(rounding_mode is None, "this rounding of a quotient is not compiled")
    if isinstance(x, Node) and isinstance(y, Node):
        x, y = promote(x, y)
    x, y = (floating(each) if isinstance(each, Node) else each for each in (x, y))
    if not isinstance(y, Node) and quirks.divides_by_reciprocal() and y != 0:
        return multiply(x, 1 / y)
    return call("div", *promote(x, y))


def _floored(x: Node, y: Node) -> tuple[Node, Node]:
    """C's remainder, and where Python's differs from it."""
    rest = call("rem", x, y)
    return rest, rest.ne(0) & (rest < 0).ne(y < 0)


@_binary("floor_divide", "floordiv")
def floor_divide(x: Any, y: Any) -> Node:
    x, y = promote(x, y)
    rest, is_over = _floored(x, y)
    if x.dtype not in FLOATS:
        return x / y - cast(is_over, x.dtype)
    # As in Python, since x / y may round up to a whole number.
    quotient = call("rint", (x - rest) / y - cast(is_over, x.dtype))
    signed = where(quotient.eq(0), call("copysign", quotient, x / y), quotient)
    return ir.detach(where(y.eq(0), x / y, signed))


@lowers("floor_divide_")
def floor_divide_(x: Node, y: Any) -> Written:
    """Paddle records no step for it, so the gradient passes as if ``x`` were unchanged."""
    quotient = with_gradient(cast(floor_divide(x, y), x.dtype), [x], lambda g: [g])
    return Written(quotient, {x: quotient})


@_binary("remainder mod floor_mod", "mod")
def remainder(x: Any, y: Any) -> Node:
    x, y = promote(x, y)
    rest, is_over = _floored(x, y)
    return with_gradient(
        where(is_over, rest + y, rest),
        [x, y],
        lambda g: [sum_to(g, x), sum_to(-g * call("floor", x / y), y)],
    )


@_binary("pow", "pow")
def power(x: Any, y: Any) -> Node:
    base, exponent = promote(x, y)
    if base.dtype not in FLOATS:
        require(not isinstance(y, Node) and 0 <= y <= 8, "this power of integers is not compiled")
        return functools.reduce(Node.__mul__, [base] * int(y), constant(1, base.dtype, base.shape))
    if isinstance(y, Node):
        return base**exponent
    # Paddle keeps a number as a float32 here, whatever the tensor is.
    require(base.dtype == "float32" or not isinstance(y, Expr), "a symbolic power of a float64")
    y = y if isinstance(y, Expr) else float(np.float32(y))
    return with_gradient(base**y, [base], lambda g: [g * 0 if y == 0 else g * y * base ** (y - 1)])


def _extremum(op: str, x: Node, y: Node) -> Node:
    x, y = promote(x, y)
    if quirks.maximum_passes_any_nan() or x.dtype not in FLOATS:
        return call(op, x, y)
    is_first = x > y if op == "maximum" else x < y
    return with_gradient(where(is_first, x, y), [call(op, x, y)], lambda g: [g])


lowers("maximum")(lambda x, y: _extremum("maximum", x, y))
lowers("minimum")(lambda x, y: _extremum("minimum", x, y))
lowers("atan2")(lambda x, y: call("atan2", *promote(x, y)))
lowers("copysign")(lambda x, y: call("copysign", *promote(x, y)))


def _logic(paths: str, op: str, operands: Callable[[Any, Any], Any] = promote) -> Rule:
    return lowers(paths)(lambda x, y, out=None: call(op, *operands(x, y)) if out is None else None)


for _op, _paths in {
    "eq": "equal eq", "ne": "not_equal ne", "lt": "less_than less lt", "le": "less_equal le",
    "gt": "greater_than greater gt", "ge": "greater_equal ge",
}.items():  # fmt: skip
    _logic(f"{_paths} Tensor.__{_op}__", _op)
for _op in ("and", "or", "xor"):
    _logic(f"bitwise_{_op} Tensor.__{_op}__ Tensor.__r{_op}__", _op)
    _logic(f"logical_{_op}", _op, lambda x, y: (cast(x, "bool"), cast(y, "bool")))


@lowers("where")
def select(condition: Node, x: Any = None, y: Any = None) -> Node:
    if x is None and y is None:
        raise DataDependent("paddle.where of a condition alone")
    x, y = (
        each if isinstance(each, Node) else scalar(each, dtype_of_number(each)) for each in (x, y)
    )
    return where(condition, *promote(x, y))


@lowers("masked_fill")
def masked_fill(x: Node, mask: Node, value: Any) -> Node:
    value = cast(value, x.dtype) if isinstance(value, Node) else scalar(value, x.dtype)
    return where(mask, value, x)


@lowers("clip clamp")
def clip(x: Node, min: Any = None, max: Any = None) -> Node:
    is_real = x.dtype in FLOATS
    limits: Any = np.finfo(x.dtype) if is_real else np.iinfo(x.dtype)
    given = [bound for bound in (min, max) if bound is not None]
    if not is_real:
        require(all(type(hint(number(bound, "a bound"))) is int for bound in given), "mixed dtypes")
    # A missing bound is the largest finite number, so infinity is clipped too.
    largest = float(limits.max) if is_real else limits.max - (2**7 if limits.bits == 32 else 2**39)
    low = scalar((-largest if is_real else limits.min + 1) if min is None else min, x.dtype)
    high = scalar(largest if max is None else max, x.dtype)
    if any(isinstance(bound, Node) for bound in given):
        high = ir.checked(high, low <= high)
    elif len(given) == 2:
        require(min <= max, "the bounds are in the wrong order")

    def backward(g: Node) -> list[Node]:
        is_closed = quirks.clip_has_slope_at_bounds()
        return [where((x >= low) & (x <= high) if is_closed else (x > low) & (x < high), g, 0)]

    return with_gradient(clamp(x, low, high), [x], backward)


def clamp(x: Node, low: Any, high: Any) -> Node:
    """NaN passes, and so does a zero of either sign that equals a bound."""
    return call("minimum", high, call("maximum", low, x))


@lowers("lerp")
def lerp(x: Node, y: Node, weight: Any) -> Node:
    return x + (y - x) * (ir.detach(weight) if isinstance(weight, Node) else weight)


@lowers("add_n")
def add_n(inputs: Any) -> Node:
    return inputs if isinstance(inputs, Node) else functools.reduce(Node.__add__, inputs)


@lowers("nan_to_num")
def nan_to_num(x: Node, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Node:
    largest = float(np.finfo("float32").max)
    require(x.dtype == "float32", "the defaults for other dtypes vary")
    x = where(x.ne(x), nan, x)
    x = where(x.eq(math.inf), largest if posinf is None else posinf, x)
    return where(x.eq(-math.inf), -largest if neginf is None else neginf, x)
