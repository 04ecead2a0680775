"""Rarer operators, each a few calls of the other rules."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from sot_compiler import ir
from sot_compiler.ir import Node, cast, narrow, require, reshape, swap_last, where
from sot_compiler.ir import elementwise as call
from sot_compiler.ir.symbols import Expr, apply, hint
from sot_core.ops import quirks
from sot_core.ops.rules.arguments import (
    DataDependent,
    axis_of,
    dtype_or,
    integer,
    move_axis,
    positions,
    resized,
)
from sot_core.ops.rules.arithmetic import power
from sot_core.ops.rules.indexing import scatter_nd_add, setitem
from sot_core.ops.rules.products import linear, matmul
from sot_core.ops.rules.rearranging import as_format, channels_first, concat, split
from sot_core.ops.rules.reductions import p_norm, sum_
from sot_core.ops.rules.table import lowers
from sot_core.ops.rules.windows import max_pool


def _at_least(x: Node, ndim: int) -> Node:
    return reshape(x, (1,) * (ndim - x.ndim) + x.shape)


lowers("hstack")(lambda x: concat([_at_least(part, 1) for part in x], int(x[0].ndim > 1)))
lowers("vstack row_stack")(lambda x: concat([_at_least(part, 2) for part in x]))
lowers("Tensor.split_with_sizes")(lambda x, split_sizes, axis=0: split(x, split_sizes, axis))
lowers("Tensor.__rmatmul__")(lambda x, y: matmul(y, x))
lowers("stanh")(lambda x, scale_a=0.67, scale_b=1.7159: call("tanh", x * scale_a) * scale_b)
lowers("isposinf")(lambda x: x.eq(math.inf))
lowers("isneginf")(lambda x: x.eq(-math.inf))


def _masked(x: Node, is_kept: Node) -> Node:
    """Paddle multiplies by the mask, so an infinity that is dropped leaves NaN."""
    return x * cast(is_kept, x.dtype)


@lowers("F.hardshrink")
def hardshrink(x: Node, threshold: float = 0.5) -> Node:
    is_closed = quirks.hardshrink_keeps_threshold()
    return _masked(x, abs(x) >= threshold if is_closed else abs(x) > threshold)


@lowers("F.softshrink")
def softshrink(x: Node, threshold: float = 0.5) -> Node:
    return _masked(x - threshold, x > threshold) + _masked(x + threshold, x < -threshold)


@lowers("F.thresholded_relu")
def thresholded_relu(x: Node, threshold: float = 1.0, value: float = 0.0) -> Node:
    return _masked(x, x > threshold) + cast(x <= threshold, x.dtype) * value


@lowers("compat.split")
def split_by_length(x: Node, split_size_or_sections: Any, axis: Any = 0) -> list[Node]:
    lengths = split_size_or_sections
    if not isinstance(lengths, (list, tuple)):
        size = x.shape[axis_of(axis, x.ndim)]
        count = int((size - 1) // integer(lengths))  # Only the number of parts is pinned.
        lengths = [lengths] * count + [size - lengths * count]
    return split(x, lengths, axis)


@lowers("compat.nn.functional.linear")
def transposed_linear(x: Node, weight: Node, bias: Node | None = None) -> Node:
    return linear(x, swap_last(weight), bias)


@lowers("diff")
def diff(x: Node, n: int = 1, axis: Any = -1) -> Node:
    axis = axis_of(axis, x.ndim)
    for _ in range(n):
        length = x.shape[axis] - 1
        require(length > 0 and x.dtype != "bool", "this difference is not compiled")
        x = narrow(x, axis, 1, length) - narrow(x, axis, 0, length)
    return x


@lowers("diagonal linalg.diagonal")
def diagonal(x: Node, offset: int = 0, axis1: Any = 0, axis2: Any = 1) -> Node:
    pair = [axis_of(axis1, x.ndim), axis_of(axis2, x.ndim)]
    x = ir.permute(x, [*(axis for axis in range(x.ndim) if axis not in pair), *pair])
    *batch, rows, columns = x.shape
    top, left = (0, offset) if offset >= 0 else (-offset, 0)
    length = apply("min", rows - top, columns - left)
    require(length > 0, "the diagonal is empty")
    if isinstance(columns, Expr):  # A slice's step has to be constant.
        steps = ir.iota(length)
        matrices = move_axis(move_axis(x, -1, 0), -1, 0)
        return move_axis(ir.gather(matrices, [steps + top, steps + left], in_range=True), 0, -1)
    flat = reshape(x, [*batch, rows * columns])
    return narrow(flat, len(batch), top * columns + left, length, columns + 1)


@lowers("trace")
def trace(x: Node, offset: int = 0, axis1: Any = 0, axis2: Any = 1) -> Node:
    return sum_(diagonal(x, offset, axis1, axis2), -1, x.dtype)


@lowers("diag_embed F.diag_embed")
def diag_embed(x: Node) -> Node:
    shape = (*x.shape, x.shape[-1])
    is_on = positions(shape, x.ndim).eq(positions(shape, x.ndim - 1))
    return where(is_on, reshape(x, (*x.shape, 1)), 0)


@lowers("diag")
def diag(x: Node, offset: int = 0, padding_value: float = 0) -> Node:
    if x.ndim != 1:
        return diagonal(x, offset)
    require(offset == 0 and padding_value == 0, "this matrix is not compiled")
    return diag_embed(x)


@lowers("scatter_nd")
def scatter_nd(index: Node, updates: Node, shape: Sequence[Any]) -> Node:
    return scatter_nd_add(ir.constant(0, updates.dtype, [*map(integer, shape)]), index, updates)


@lowers("F.sequence_mask")
def sequence_mask(x: Node, maxlen: Any = None, dtype: Any = "int64") -> Node:
    if maxlen is None:
        raise DataDependent("sequence_mask without a length")
    require(integer(maxlen) > 0, "the length is not positive")
    return cast(ir.iota(maxlen, x.dtype) < reshape(x, (*x.shape, 1)), dtype_or(dtype))


@lowers("F.label_smooth")
def label_smooth(label: Node, prior_dist: Node | None = None, epsilon: float = 0.1) -> Node:
    prior = 1 / label.shape[-1] if prior_dist is None else ir.detach(prior_dist)
    return label * (1 - epsilon) + prior * epsilon


@lowers("F.pairwise_distance")
def pairwise_distance(
    x: Node, y: Node, p: float = 2.0, epsilon: float = 1e-6, keepdim: bool = False
) -> Node:
    require(epsilon != 0, "without an epsilon, Paddle's gradient for equal points is NaN")
    gaps = x - y + epsilon
    distance = p_norm(gaps, p, [gaps.ndim - 1], epsilon=0)
    return distance if keepdim else reshape(distance, gaps.shape[:-1])


@lowers("F.local_response_norm")
def local_response_norm(
    x: Node,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    data_format: str = "NCHW",
) -> Node:
    x, size = channels_first(x, data_format), int(size)
    starts, shape = resized([0] * x.ndim, 1, size // 2), resized(x.shape, 1, x.shape[1] + size - 1)
    squares = ir.pad(x * x, starts, shape, [1] * x.ndim)
    first, *rest = (narrow(squares, 1, start, x.shape[1]) for start in range(size))
    return as_format(x / power(sum(rest, first) * (alpha / size) + k, beta), data_format)


@lowers("F.maxout")
def maxout(x: Node, groups: int, axis: int = 1) -> Node:
    last = move_axis(x, axis, -1)
    *others, channels = last.shape
    require(channels % groups == 0, "the groups do not divide the channels")
    best = max_pool(reshape(last, [1, math.prod(others), channels]), groups)
    return move_axis(reshape(best, [*others, channels // groups]), -1, axis)


@lowers("searchsorted")
def searchsorted(
    sorted_sequence: Node, values: Node, out_int32: bool = False, right: bool = False
) -> Node:
    """A binary search, unrolled for as many steps as the length has bits."""
    sequence, length = sorted_sequence, sorted_sequence.shape[-1]
    require(length > 0 and sequence.dtype == values.dtype, "this search is not compiled")
    require(sequence.ndim == 1 or sequence.shape[:-1] == values.shape[:-1], "the shapes differ")
    steps = hint(length).bit_length()
    require(length < 1 << steps, "the sequence is too long")
    rows = [positions(values.shape, axis) for axis in range(sequence.ndim - 1)]
    first, count = (ir.constant(each, "int64", values.shape) for each in (0, length))
    for _ in range(steps):
        half = count / 2
        at = call("minimum", first + half, length - 1)
        middle = ir.gather(sequence, [*rows, at], in_range=True)
        is_after = (count > 0) & (~(values < middle) if right else middle < values)
        first, count = where(is_after, at + 1, first), where(is_after, count - half - 1, half)
    if values.dtype in ir.FLOATS:
        is_last = values.ne(values) | values.eq(math.inf)
        if quirks.search_puts_minus_infinity_last():
            is_last = is_last | values.eq(-math.inf)
        first = where(is_last, length, first)
    return cast(first, "int32" if out_int32 else "int64")


@lowers("bucketize")
def bucketize(x: Node, sorted_sequence: Node, out_int32: bool = False, right: bool = False) -> Node:
    return searchsorted(sorted_sequence, x, out_int32, right)


@lowers("index_put")
def index_put(x: Node, indices: Sequence[Node], value: Node, accumulate: bool = False) -> Node:
    require(not accumulate, "adding at indices is not compiled")
    return setitem(x, tuple(indices), value).writes[x]
