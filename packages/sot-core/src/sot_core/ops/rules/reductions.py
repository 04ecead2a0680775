"""Sums, extremes and statistics along axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from sot_compiler import ir
from sot_compiler.ir import FLOATS, Node, cast, reduce, require, where, with_gradient
from sot_compiler.ir import elementwise as call
from sot_core.ops import quirks
from sot_core.ops.rules.arguments import axes_of, axis_of, dtype_or, number
from sot_core.ops.rules.table import lowers


def count(x: Node, axes: Sequence[int]) -> Any:
    return math.prod(x.shape[axis] for axis in axes)


def finish(kept: Node, axes: Sequence[int], keepdim: Any) -> Node:
    require(isinstance(keepdim, int), "keepdim is no bool")
    shape = [size for axis, size in enumerate(kept.shape) if keepdim or axis not in axes]
    return ir.reshape(kept, shape)


def _widened(x: Node, dtype: Any) -> Node:
    return cast(x, dtype_or(dtype, x.dtype if x.dtype in FLOATS else "int64"))


@lowers("sum")
def sum_(x: Node, axis: Any = None, dtype: Any = None, keepdim: bool = False) -> Node:
    if isinstance(dtype, bool):  # As in sum(x, dim, keepdim).
        dtype, keepdim = None, dtype
    return reduce("sum", _widened(x, dtype), axes_of(axis, x.ndim), keepdim=keepdim)


@lowers("mean")
def mean(x: Node, axis: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Node:
    x, axes = cast(x, dtype_or(dtype, x.dtype)), axes_of(axis, x.ndim)
    require(x.dtype in FLOATS, "a mean of integers is not compiled")
    return reduce("sum", x, axes, keepdim=keepdim) / count(x, axes)


@lowers("prod")
def prod(x: Node, axis: Any = None, keepdim: bool = False, dtype: Any = None) -> Node:
    return reduce("prod", cast(x, dtype_or(dtype, x.dtype)), axes_of(axis, x.ndim), keepdim=keepdim)


def _extreme(op: str, x: Node, axes: Sequence[int], *, splits_ties: bool = True) -> Node:
    require(x.size > 0, "an extreme of nothing")
    y = reduce(op, x, axes)
    return y if splits_ties else with_gradient(y, [x], lambda g: [where(x.eq(y), g, 0)])


def _extremes(op: str) -> None:
    def shared(x: Node, axis: Any = None, keepdim: bool = False) -> Node:
        axes = axes_of(axis, x.ndim)
        return finish(_extreme(op, x, axes), axes, keepdim)

    def plain(x: Node, axis: Any = None, keepdim: bool = False) -> Node:
        axes = axes_of(axis, x.ndim)
        return finish(_extreme(op, x, axes, splits_ties=quirks.max_splits_ties()), axes, keepdim)

    def place(x: Node, axis: Any = None, keepdim: bool = False, dtype: Any = "int64") -> Node:
        require(x.size > 0 and x.ndim, "an extreme of nothing")
        shape = [1] * x.ndim if keepdim else []
        if x.dtype in FLOATS:  # NaN never wins.
            x = where(x.ne(x), -math.inf if op == "max" else math.inf, x)
        if axis is None:
            found = ir.reshape(reduce(f"arg{op}", ir.reshape(x, [x.size]), [0]), shape)
        else:
            found = reduce(f"arg{op}", x, [axis_of(axis, x.ndim)], keepdim=keepdim)
        return cast(found, dtype_or(dtype, "int64"))

    lowers(f"a{op}")(shared)
    lowers(f"{op}")(plain)
    lowers(f"arg{op}")(place)


_extremes("max")
_extremes("min")


def _truth(op: str, x: Node, axis: Any, keepdim: bool) -> Node:
    axes = axes_of(axis, x.ndim)
    if count(x, axes) == 0:
        return finish(ir.constant(op == "min", "bool", reduce(op, x, axes).shape), axes, keepdim)
    return reduce(op, cast(x, "bool"), axes, keepdim=keepdim)


lowers("any")(lambda x, axis=None, keepdim=False: _truth("max", x, axis, keepdim))
lowers("all")(lambda x, axis=None, keepdim=False: _truth("min", x, axis, keepdim))


@lowers("count_nonzero")
def count_nonzero(x: Node, axis: Any = None, keepdim: bool = False) -> Node:
    return sum_(cast(x, "bool"), axis, keepdim=keepdim)


@lowers("logsumexp")
def logsumexp(x: Node, axis: Any = None, keepdim: bool = False) -> Node:
    axes = axes_of(axis, x.ndim)
    largest = _extreme("max", x, axes)
    y = call("log", reduce("sum", call("exp", x - largest), axes)) + largest
    return finish(with_gradient(y, [x], lambda g: [g * call("exp", x - y)]), axes, keepdim)


@lowers("var")
def var(
    x: Node, axis: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = 1
) -> Node:
    axes = axes_of(axis, x.ndim)
    freedom = count(x, axes) - (correction if correction != 1 else int(unbiased))
    require(freedom > 0 and x.size > 0, "a variance of too few elements")
    centred = x - mean(x, axes, True)
    return reduce("sum", centred * centred, axes, keepdim=keepdim) / freedom


@lowers("std")
def std(x: Node, axis: Any = None, unbiased: bool = True, keepdim: bool = False) -> Node:
    return call("sqrt", var(x, axis, unbiased, keepdim))


@lowers("cumsum")
def cumsum(x: Node, axis: Any = None, dtype: Any = None) -> Node:
    x = _widened(x, dtype)
    if axis is None:
        return ir.cumsum(ir.reshape(x, [x.size]), 0)
    return ir.cumsum(x, axis_of(axis, x.ndim)) if x.ndim else x


def p_norm(x: Node, p: Any, axes: Sequence[int], epsilon: float = 1e-12) -> Node:
    """Paddle adds ``epsilon`` to the divisor of the gradient."""
    require(number(p, "an order") in (1, 2) and x.size > 0, "this norm is not compiled")
    if p == 1:
        y = reduce("sum", abs(x), axes)
        return with_gradient(y, [y], lambda g: [g / (1 + epsilon)])
    y = call("sqrt", reduce("sum", x * x, axes))
    return with_gradient(y, [x], lambda g: [x * where(y.eq(0), 0, g / (y + epsilon))])


@lowers("norm linalg.norm")
def norm(x: Node, p: Any = None, axis: Any = None, keepdim: bool = False) -> Node:
    axes = axes_of(axis, x.ndim)
    require(p == "fro" or axis is None or len(axes) == 1, "a matrix norm is not compiled")
    return finish(p_norm(x, 2 if p is None or p == "fro" else p, axes), axes, keepdim)


@lowers("linalg.vector_norm")
def vector_norm(x: Node, p: Any = 2.0, axis: Any = None, keepdim: bool = False) -> Node:
    axes = axes_of(axis, x.ndim)
    return finish(p_norm(x, p, axes), axes, keepdim)
