"""Operators that move elements without looking at them."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from sot_compiler import ir
from sot_compiler.ir import Node, narrow, permute, require, where
from sot_compiler.ir.symbols import Size, hint, same
from sot_core.ops import quirks
from sot_core.ops.rules.arguments import (
    axis_of,
    integer,
    integers,
    listed,
    move_axis,
    number,
    positions,
    resized,
    scalar,
    spread,
)
from sot_core.ops.rules.selections import repeat_by_counts
from sot_core.ops.rules.table import lowers


def _axes(given: Any, ndim: int) -> list[int]:
    return [axis_of(axis, ndim) for axis in integers(given, "an axis")]


def _completed(sizes: list[Size], total: Size) -> list[Size]:
    """With the size that makes up the total in place of -1."""
    free = [axis for axis, size in enumerate(sizes) if size < 0]
    if free:
        require(len(free) == 1 and sizes[free[0]] == -1, "a size is negative")
        rest: Any = math.prod(resized(sizes, free[0]))
        require(rest > 0, "a size of -1 is ambiguous")
        sizes[free[0]] = total // rest
    return sizes


@lowers("reshape view")
def reshape(x: Node, *sizes: Any, shape: Any = None) -> Node:
    wanted = integers(spread(sizes, shape))
    if len(wanted) == x.ndim and wanted == list(x.shape):
        # Paddle then returns the very tensor, which inference may rely on only if this is assumed.
        return x
    # A size of 0 stands for the operand's, unless that is empty.
    is_exact = same(math.prod(wanted), x.size) and hint(x.size) != 0
    if not is_exact and any(size == 0 for size in wanted) and x.size != 0:
        wanted = [x.shape[axis] if size == 0 else size for axis, size in enumerate(wanted)]
    return ir.reshape(x, _completed(wanted, x.size))


lowers("view_as Tensor.reshape_as")(lambda x, other: ir.reshape(x, other.shape))
lowers("ravel")(lambda x: ir.reshape(x, [x.size]))


@lowers("flatten")
def flatten(x: Node, start_axis: int = 0, stop_axis: int = -1) -> Node:
    start, stop = axis_of(start_axis, x.ndim), axis_of(stop_axis, x.ndim) + 1
    merged: Any = math.prod(x.shape[start:stop])
    return ir.reshape(x, [*x.shape[:start], merged, *x.shape[stop:]])


@lowers("unflatten")
def unflatten(x: Node, axis: int, shape: Any) -> Node:
    axis = axis_of(axis, x.ndim)
    return ir.reshape(x, resized(x.shape, axis, *_completed(integers(shape), x.shape[axis])))


@lowers("squeeze")
def squeeze(x: Node, axis: Any = None) -> Node:
    axes = _axes([] if axis is None else axis, x.ndim) or range(x.ndim)
    return ir.reshape(x, [n for each, n in enumerate(x.shape) if each not in axes or n != 1])


@lowers("unsqueeze")
def unsqueeze(x: Node, axis: Any) -> Node:
    shape = list(x.shape)
    for each in integers(axis, "an axis"):
        shape.insert(axis_of(each, len(shape) + 1), 1)
    return ir.reshape(x, shape)


@lowers("permute")
def reorder(x: Node, *axes: Any, dims: Any = None) -> Node:
    order = _axes(spread(axes, dims), x.ndim)
    require(sorted(order) == list(range(x.ndim)), "the axes are no permutation")
    return permute(x, order)


@lowers("swapaxes swapdims")
def swap_axes(x: Node, dim0: Any, dim1: Any) -> Node:
    order, (first, second) = list(range(x.ndim)), _axes([dim0, dim1], x.ndim)
    order[first], order[second] = second, first
    return permute(x, order)


@lowers("transpose")
def transpose(x: Node, perm: Any = None, dim1: Any = None, *, dim0: Any = None) -> Node:
    if dim1 is None:
        return reorder(x, perm)
    return swap_axes(x, perm if dim0 is None else dim0, dim1)


lowers("t")(lambda x: permute(x, range(x.ndim)[::-1]))
lowers("matrix_transpose linalg.matrix_transpose")(lambda x: ir.swap_last(x))


@lowers("moveaxis")
def moveaxis(x: Node, source: Any, destination: Any) -> Node:
    sources = _axes(source, x.ndim)
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(_axes(destination, x.ndim), sources)):
        order.insert(place, axis)
    return permute(x, order)


@lowers("expand broadcast_to")
def expand(x: Node, *sizes: Any, shape: Any = None) -> Node:
    wanted = integers(spread(sizes, shape))
    own = (-1,) * (len(wanted) - x.ndim) + x.shape
    wanted = [old if new == -1 else new for old, new in zip(own, wanted)]
    require(all(size >= 0 for size in wanted), "a size is negative")
    return ir.broadcast(x, wanted)


lowers("expand_as")(lambda x, y: ir.broadcast(x, y.shape))


@lowers("broadcast_tensors")
def broadcast_tensors(x: Sequence[Node]) -> list[Node]:
    shape = ir.broadcast_shapes(*(each.shape for each in x))
    return [ir.broadcast(each, shape) for each in x]


@lowers("meshgrid")
def meshgrid(*vectors: Any, indexing: str | None = None) -> list[Node]:
    parts = listed(spread(vectors))
    shape = [part.size for part in parts]
    grids = [
        ir.broadcast(ir.reshape(part, resized([1] * len(parts), axis, part.size)), shape)
        for axis, part in enumerate(parts)
    ]
    is_swapped = indexing == "xy" and len(grids) > 1 and quirks.meshgrid_heeds_indexing()
    return [swap_axes(grid, 0, 1) for grid in grids] if is_swapped else grids


def repeat_axis(x: Node, axis: int, outer: Size, inner: Size) -> Node:
    """The whole axis ``outer`` times, and in it each element ``inner`` times."""
    size = x.shape[axis]
    if same(outer * inner, 1) or same(size, 1):
        return ir.broadcast(x, resized(x.shape, axis, size * outer * inner))
    parts = [size, inner] if same(outer, 1) else [outer, size]
    single = resized(x.shape, axis, *([size, 1] if same(outer, 1) else [1, size]))
    repeated = ir.broadcast(ir.reshape(x, single), resized(x.shape, axis, *parts))
    return ir.reshape(repeated, resized(x.shape, axis, size * outer * inner))


@lowers("tile Tensor.repeat")
def tile(x: Node, *counts: Any, repeat_times: Any = None, repeats: Any = None) -> Node:
    times = integers(spread(counts, repeats if repeat_times is None else repeat_times))
    require(all(count > 0 for count in times), "a count is not positive")
    x = ir.reshape(x, (1,) * (len(times) - x.ndim) + x.shape)
    for axis, count in enumerate(times, x.ndim - len(times)):
        x = repeat_axis(x, axis, count, 1)
    return x


@lowers("repeat_interleave")
def repeat_interleave(x: Node, repeats: Any, axis: Any = None, *, output_size: Any = None) -> Node:
    if isinstance(repeats, Node):
        return repeat_by_counts(x, repeats, axis, output_size)
    require(output_size is None, "Paddle checks a size that is given")
    require(integer(repeats) > 0, "a count is not positive")
    if axis is None:
        x, axis = ir.reshape(x, [x.size]), 0
    return repeat_axis(x, axis_of(axis, x.ndim), 1, repeats)


@lowers("concat cat concatenate")
def concat(x: Sequence[Node], axis: Any = 0) -> Node:
    axis = axis_of(axis, x[0].ndim)
    whole = ir.concat(x, axis)
    filled = [part for part in x if not same(part.shape[axis], 0)]
    return ir.concat(filled, axis) if 0 < len(filled) < len(x) else whole


@lowers("stack")
def stack(x: Sequence[Node], axis: Any = 0) -> Node:
    return concat([unsqueeze(part, axis) for part in x], axis)


@lowers("split")
def split(x: Node, num_or_sections: Any, axis: Any = 0) -> list[Node]:
    axis = axis_of(axis, x.ndim)
    if isinstance(num_or_sections, (list, tuple)):
        lengths = integers(num_or_sections)
        rest = x.shape[axis] - sum(length for length in lengths if length >= 0)
        lengths = [rest if length == -1 else length for length in lengths]
    else:
        count = operator.index(integer(num_or_sections))
        lengths = [x.shape[axis] // count] * count
    require(sum(lengths) == x.shape[axis] and all(n >= 0 for n in lengths), "the parts do not fit")
    starts = itertools.accumulate(lengths, initial=0)
    return [narrow(x, axis, start, length) for start, length in zip(starts, lengths)]


lowers("chunk")(lambda x, chunks, axis=0: split(x, integer(chunks), axis))


@lowers("unbind unstack")
def unbind(x: Node, axis: Any = 0, num: Any = None) -> list[Node]:
    axis = axis_of(axis, x.ndim)
    shape = resized(x.shape, axis)
    return [ir.reshape(narrow(x, axis, index, 1), shape) for index in range(x.shape[axis])]


@lowers("flip reverse")
def flip(x: Node, axis: Any) -> Node:
    return ir.flip(x, _axes(axis, x.ndim))


@lowers("roll")
def roll(x: Node, shifts: Any, axis: Any = None) -> Node:
    if axis is None or not listed(axis):
        return ir.reshape(roll(ir.reshape(x, [x.size]), shifts, 0), x.shape)
    for shift, each in zip(integers(shifts, "a shift"), _axes(axis, x.ndim)):
        size = x.shape[each]
        require(size > 0, "an empty tensor is rolled")
        if (moved := shift % size) != 0:
            x = ir.concat(
                [narrow(x, each, size - moved, moved), narrow(x, each, 0, size - moved)], each
            )
    return x


def _diagonals(x: Node) -> Node:
    require(x.ndim >= 2, "a triangle of no matrix")
    return positions(x.shape, x.ndim - 1, "int32") - positions(x.shape, x.ndim - 2, "int32")


lowers("tril")(lambda x, diagonal=0: where(_diagonals(x) <= integer(diagonal), x, 0))
lowers("triu")(lambda x, diagonal=0: where(_diagonals(x) >= integer(diagonal), x, 0))


@lowers("F.pad")
def pad(
    x: Node,
    pad: Any,
    mode: str = "constant",
    value: Any = 0.0,
    data_format: str | None = None,
    pad_from_left_axis: bool = True,
) -> Node:
    widths = integers(pad)
    pairs = list(zip(widths[::2], widths[1::2]))
    if mode == "constant" and len(pairs) == x.ndim and pad_from_left_axis:
        axes = range(x.ndim)
    else:
        is_spatial = len(pairs) == x.ndim - 2
        require(is_spatial or mode == "constant", "the widths do not match the axes")
        is_last = is_spatial and data_format is not None and data_format.upper()[-1] == "C"
        axes = range(x.ndim - 1 - is_last, -1, -1)
    require(all(width >= 0 for width in widths), "a width is negative")
    if mode != "constant":
        for axis, (before, after) in zip(axes, pairs):
            x = _extended(x, axis, before, after, mode)
        return x
    starts: list[Size] = [0] * x.ndim
    shape = list(x.shape)
    for axis, (before, after) in zip(axes, pairs):
        starts[axis], shape[axis] = before, before + shape[axis] + after
    filling = scalar(number(value, "a value"), x.dtype).attrs["value"]
    return ir.pad(x, starts, shape, [1] * x.ndim, filling)


def _extended(x: Node, axis: int, before: Size, after: Size, mode: str) -> Node:
    size = x.shape[axis]
    spare = size - 1 if mode == "reflect" else size
    require(size > 0 and (mode == "replicate" or (before <= spare and after <= spare)), "too wide")
    if mode == "reflect":
        ends = narrow(x, axis, before, before, -1), narrow(x, axis, size - 2, after, -1)
    elif mode == "circular":
        ends = narrow(x, axis, size - before, before), narrow(x, axis, 0, after)
    else:
        first, last = narrow(x, axis, 0, 1), narrow(x, axis, size - 1, 1)
        ends = repeat_axis(first, axis, before, 1), repeat_axis(last, axis, after, 1)
    parts = [part for part in (ends[0], x, ends[1]) if not same(part.shape[axis], 0)]
    return ir.concat(parts, axis)


def channels_first(x: Node, data_format: str) -> Node:
    return move_axis(x, -1, 1) if data_format.upper()[1] != "C" else x


def as_format(x: Node, data_format: str) -> Node:
    """The inverse of ``channels_first``."""
    return move_axis(x, 1, -1) if data_format.upper()[1] != "C" else x


def _shuffled(x: Node, parts: Sequence[Size], order: Sequence[int], shape: Sequence[Size]) -> Node:
    return ir.reshape(permute(ir.reshape(x, parts), order), shape)


@lowers("F.pixel_shuffle")
def pixel_shuffle(x: Node, upscale_factor: int, data_format: str = "NCHW") -> Node:
    x, k = channels_first(x, data_format), upscale_factor
    n, c, h, w = x.shape
    shape = n, c // (k * k), h * k, w * k
    return as_format(
        _shuffled(x, [n, shape[1], k, k, h, w], [0, 1, 4, 2, 5, 3], shape), data_format
    )


@lowers("F.pixel_unshuffle")
def pixel_unshuffle(x: Node, downscale_factor: int, data_format: str = "NCHW") -> Node:
    x, k = channels_first(x, data_format), downscale_factor
    n, c, h, w = x.shape
    parts, shape = (n, c, h // k, k, w // k, k), (n, c * k * k, h // k, w // k)
    return as_format(_shuffled(x, parts, [0, 1, 3, 5, 2, 4], shape), data_format)


@lowers("F.channel_shuffle")
def channel_shuffle(x: Node, groups: int, data_format: str = "NCHW") -> Node:
    x = channels_first(x, data_format)
    n, c, h, w = x.shape
    return as_format(
        _shuffled(x, [n, groups, c // groups, h, w], [0, 2, 1, 3, 4], x.shape), data_format
    )
