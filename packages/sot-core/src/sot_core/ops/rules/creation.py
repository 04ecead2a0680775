"""Operators that make a tensor from numbers."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle

from sot_compiler import ir
from sot_compiler.ir import Node, cast, constant, iota, require, where
from sot_compiler.ir.symbols import Expr, Size, hint
from sot_core.ops.dtypes import category, default_float
from sot_core.ops.rules.arguments import (
    dtype_of_number,
    dtype_or,
    integer,
    number,
    positions,
    scalar,
    shape_of,
)
from sot_core.ops.rules.table import Written, lowers, respells
from sot_core.sir.graph import Statement, Value, leaves, map_leaves

_MOST_LITERALS = 8
"""Longer lists of numbers are made by Paddle, and passed in."""


def _plain(options: dict[str, Any]) -> None:
    """That the device is the CPU is checked on the statement."""
    unknown = [key for key, item in options.items() if item and key not in ("device", "place")]
    require(not unknown, f"{', '.join(unknown)} is not compiled")


@lowers("full")
def full(
    shape: Any, fill_value: Any, dtype: Any = None, device: Any = None, **options: Any
) -> Node:
    _plain(options)
    if isinstance(fill_value, Node):
        fill_value, dtype = ir.detach(fill_value), dtype_or(dtype)
    dtype = dtype_of_number(fill_value) if dtype is None else dtype_or(dtype)
    return ir.broadcast(scalar(fill_value, dtype), shape_of(shape))


@lowers("full_like")
def full_like(
    x: Node, fill_value: Any, dtype: Any = None, device: Any = None, **options: Any
) -> Node:
    return full(x.shape, fill_value, dtype_or(dtype, x.dtype), **options)


def _shape_and_dtype(args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, Any]:
    """From ``f([2, 3], dtype)``, ``f(2, 3, dtype=dtype)`` or keywords alone."""
    dtype = options.pop("dtype", None)
    if args and all(isinstance(arg, (int, Expr)) for arg in args):
        return args, dtype
    require(len(args) <= 2, "too many arguments")
    return args[0] if args else options.pop("shape"), args[1] if len(args) == 2 else dtype


def _family(name: str, make: Callable[..., Node]) -> None:
    """Registers ``zeros``, ``new_zeros`` and ``zeros_like``, or their like."""

    def fresh(args: tuple[Any, ...], options: dict[str, Any], default: str | None = None) -> Node:
        shape, dtype = _shape_and_dtype(args, options)
        _plain(options)
        return make(shape=shape_of(shape), dtype=dtype_or(dtype, default))

    lowers(name)(lambda *args, **options: fresh(args, options))
    lowers(f"Tensor.new_{name}")(lambda x, *args, **options: fresh(args, options, x.dtype))
    lowers(f"{name}_like")(lambda x, *args, **options: fresh((x.shape, *args), options, x.dtype))


_family("zeros", functools.partial(constant, 0))
_family("ones", functools.partial(constant, 1))
# What these happen to hold could never be compared with a replay.
_family("empty", ir.opaque)


@lowers("Tensor.new_full")
def new_full(x: Node, shape: Any, fill_value: Any, *, dtype: Any = None, **options: Any) -> Node:
    return full(shape, fill_value, dtype_or(dtype, x.dtype), **options)


@lowers("Tensor.fill_")
def fill_(x: Node, value: Any) -> Written:
    filled = ir.with_gradient(full_like(x, value), [x], lambda g: [full_like(g, 0)])
    return Written(filled, {x: filled})


lowers("Tensor.zero_")(lambda x: fill_(x, 0))


@lowers("arange")
def arange(
    start: Any = 0, end: Any = None, step: Any = 1, dtype: Any = None, **options: Any
) -> Node:
    _plain(options)
    start, end, step = map(number, (0, start, step) if end is None else (start, end, step))
    are_ints = all(type(hint(each)) is int for each in (start, end, step))
    dtype = dtype_or(dtype, "int64" if are_ints else None)
    if isinstance(end, Expr) or category(dtype) == 1:  # As in arange(0.0, n), where n stays free.
        start, end, step = (
            int(each) if type(each) is float and each.is_integer() else each
            for each in (start, end, step)
        )
    is_whole = all(type(hint(each)) is int for each in (start, end, step))
    require(is_whole or category(dtype) == 2, "a range of integers has fractional bounds")
    if is_whole:
        step = int(step)
        length = (end - start + step - (1 if step > 0 else -1)) // step
    else:
        # Paddle counts in the result's precision.
        first, last, stride = np.array([float(start), float(end), float(step)], dtype)
        length = math.ceil(abs((last - first) / stride)) * (1 if (end - start) * step >= 0 else -1)
    require(length >= 0, "a range runs backwards")
    if is_whole:
        return cast(iota(length) * step + start, dtype)
    terms = float(start), float(step)
    if all((each * 256).is_integer() for each in terms) and abs(first) + abs(last) < 2**15:
        return iota(length, dtype) * step + start  # Nothing is rounded.
    return ir.drawn([length], dtype, _stepping, *terms, length, dtype)


@respells("arange")
def _keeping_dtype(call: Statement, replaced: Value) -> Statement | None:
    """Unless the call names a dtype, the result takes a tensor's."""
    dtype = call.args[3] if len(call.args) > 3 else call.kwargs.get("dtype")
    return call if dtype is not None or replaced.meta.dtype == "int64" else None


def _stepping(start: float, step: float, length: int, dtype: str) -> Any:
    """Paddle adds the step again and again, and the roundings pile up."""
    terms = np.full(length, step, dtype)
    terms[:1] = start
    return _from_numbers(terms.cumsum(), dtype)


@lowers("linspace")
def linspace(start: Any, stop: Any, num: Any, dtype: Any = None, **options: Any) -> Node:
    _plain(options)
    dtype, start, stop = dtype_or(dtype), number(start, "a bound"), number(stop, "a bound")
    require(integer(num) > 1 and category(dtype) == 2, "this linspace is not compiled")
    steps, step = iota(num, "float64"), (stop - start) / (num - 1)
    return cast(
        where(steps < num // 2, steps * step + start, stop - (num - 1 - steps) * step), dtype
    )


@lowers("eye")
def eye(num_rows: Any, num_columns: Any = None, dtype: Any = None, **options: Any) -> Node:
    _plain(options)
    shape = shape_of([num_rows, num_rows if num_columns is None else num_columns])
    return cast(positions(shape, 0).eq(positions(shape, 1)), dtype_or(dtype))


lowers("shape")(lambda x: literal(list(x.shape), "int64"))
lowers("numel")(lambda x: constant(x.size, "int64"))


def literal(data: Any, dtype: str) -> Node:
    """A number, or nested lists of them."""
    numbers = [number(leaf, "an element") for leaf in leaves(data)]
    shape: list[Size] = list(np.shape(map_leaves(hint, data)))
    if not 0 < len(numbers) <= _MOST_LITERALS:
        return ir.drawn(shape, dtype, _from_numbers, data, dtype)
    parts = [ir.reshape(scalar(each, dtype), [1]) for each in numbers]
    return ir.reshape(ir.concat(parts, 0), shape)


def _from_numbers(data: Any, dtype: str) -> Any:
    return paddle.Tensor(np.array(data, dtype), place=paddle.CPUPlace(), name="sot")


@lowers("to_tensor")
def to_tensor(data: Any, dtype: Any = None, place: Any = None, stop_gradient: bool = True) -> Node:
    require(stop_gradient, "a new leaf of the gradient is not compiled")
    if isinstance(data, Node):
        return cast(ir.detach(data), dtype_or(dtype, data.dtype))
    require(not any(isinstance(leaf, Node) for leaf in leaves(data)), "a list of tensors")
    return literal(data, dtype_or(dtype, max(map(dtype_of_number, leaves(data)), key=category)))


@lowers("assign")
def assign(x: Any, output: Node | None = None) -> Any:
    require(isinstance(x, Node), "assigning anything but a tensor is not compiled")
    if output is None:
        return x
    require(x.shape == output.shape and x.dtype == output.dtype, "the target changes its shape")
    return Written(x, {output: x})


# Paddle draws these itself, so that its generator is used exactly as in eager mode.


def _random(function: Any) -> Any:
    def rule(*args: Any, **options: Any) -> Node:
        shape, dtype = _shape_and_dtype(args, options)
        _plain(options)
        shape, dtype = shape_of(shape), dtype_or(dtype)
        return ir.drawn(shape, dtype, function, shape, dtype)

    return rule


lowers("rand")(_random(paddle.rand))
lowers("randn standard_normal")(_random(paddle.randn))


@lowers("uniform")
def uniform(shape: Any, dtype: Any = None, min: Any = None, max: Any = 1.0, seed: int = 0) -> Node:
    shape, dtype = shape_of(shape), dtype_or(dtype)
    if min is None:  # -1 in some releases, and 0 in others.
        min = inspect.signature(paddle.uniform).parameters["min"].default
    bounds = number(min, "a bound"), number(max, "a bound")
    return ir.drawn(shape, dtype, paddle.uniform, shape, dtype, *bounds, seed)


def _refilled(x: Node, method: str, *options: Any) -> Written:
    require(x.dtype in ir.FLOATS, "these random numbers are not compiled")
    drawn = ir.drawn(x.shape, x.dtype, _filled, x.shape, x.dtype, method, *options)
    drawn = ir.with_gradient(drawn, [x], lambda g: [full_like(g, 0)])
    return Written(drawn, {x: drawn})


def _filled(shape: Sequence[int], dtype: str, method: str, *options: Any) -> Any:
    return getattr(paddle.empty(shape, dtype), method)(*options)


@lowers("uniform_ Tensor.uniform_")
def uniform_(x: Node, min: Any = None, max: float = 1.0, seed: int = 0) -> Written:
    if min is None:  # -1 in some releases, and 0 in others.
        min = inspect.signature(paddle.Tensor.uniform_).parameters["min"].default
    return _refilled(x, "uniform_", number(min, "a bound"), max, seed)


@lowers("normal_ Tensor.normal_")
def normal_(x: Node, mean: float = 0.0, std: float = 1.0) -> Written:
    return _refilled(x, "normal_", mean, std)


@lowers("normal")
def normal(mean: Any = 0.0, std: Any = 1.0, shape: Any = None) -> Node:
    mean, std, shape = number(mean, "a mean"), number(std, "a deviation"), shape_of(shape)
    return ir.drawn(shape, default_float(), paddle.normal, mean, std, shape)


@lowers("randint")
def randint(low: Any = 0, high: Any = None, shape: Any = (1,), dtype: Any = None) -> Node:
    low, high = map(integer, (0, low) if high is None else (low, high))
    shape, dtype = shape_of(shape), dtype_or(dtype, "int64")
    require(low < high, "the range is empty")
    return ir.drawn(shape, dtype, paddle.randint, low, high, shape, dtype)


@lowers("randperm")
def randperm(n: Any, dtype: Any = "int64") -> Node:
    require(integer(n) > 0, "the range is empty")
    return ir.drawn([n], dtype_or(dtype), paddle.randperm, n, dtype)
