"""Operators that read an image between its pixels, at places that a tensor gives."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Container, Sequence
from typing import Any

from sot_compiler import ir
from sot_compiler.ir import (
    FLOATS,
    Node,
    cast,
    iota,
    narrow,
    permute,
    reduce,
    require,
    reshape,
    where,
)
from sot_compiler.ir import elementwise as call
from sot_compiler.ir.symbols import Size
from sot_core.ops import quirks
from sot_core.ops.rules.arguments import along, integers, move_axis, per_axis
from sot_core.ops.rules.products import matmul
from sot_core.ops.rules.table import lowers

_LARGEST_BOX = 1 << 16
_Tap = tuple[Node, Node, Node]
"""An index along one axis, whether it counts, and its weight."""


def _neighbours(place: Node, size: Size) -> list[_Tap]:
    """The pixels on either side of each place. Outside the image they do not count."""
    below = ir.detach(call("floor", place))
    taps = []
    for at, weight in ((below, below + 1 - place), (below + 1, place - below)):
        is_inside = (at >= 0) & (at <= size - 1)
        taps.append((cast(where(is_inside, at, 0), "int64"), is_inside, weight))
    return taps


def _nearest(place: Node, size: Size) -> list[_Tap]:
    at = ir.detach(call("rint" if quirks.grid_rounds_to_even() else "round", place))
    is_inside = (at >= 0) & (at <= size - 1)
    # The grid gets a gradient all the same, of zeros.
    one = ir.with_gradient(
        ir.constant(1, at.dtype, at.shape), [place], lambda g: [ir.zeros_like(g)]
    )
    return [(cast(where(is_inside, at, 0), "int64"), is_inside, one)]


def _blend(pixels: Node, leading: Sequence[Node], *axes: Sequence[_Tap]) -> Node:
    """``pixels`` is [*leading, *axes, channels]. The result has the channels last too."""
    terms = []
    for corner in itertools.product(*axes):
        indices, are_inside, weights = zip(*corner)
        values = ir.gather(pixels, [*leading, *indices], in_range=True)
        is_inside = functools.reduce(Node.__and__, are_inside)
        weight = functools.reduce(Node.__mul__, weights)
        is_inside, weight = (reshape(each, (*each.shape, 1)) for each in (is_inside, weight))
        terms.append(where(is_inside, values, 0) * weight)
    return functools.reduce(Node.__add__, terms)


def _reflected(place: Node, low: float, span: Size) -> Node:
    distance = abs(place - low)
    rest = distance - ir.detach(call("floor", distance / (2 * span))) * (2 * span)
    return where(rest > 2 * span - rest, 2 * span - rest, rest) + low


def _part(x: Node, axis: int, index: int) -> Node:
    return reshape(narrow(x, axis, index, 1), (*x.shape[:axis], *x.shape[axis + 1 :]))


@lowers("F.grid_sample")
def grid_sample(
    x: Node,
    grid: Node,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = True,
) -> Node:
    require(x.size > 0 and x.shape[0] == grid.shape[0], "the grid does not fit")

    def taps(part: int, size: Size) -> list[_Tap]:
        unit = _part(grid, x.ndim - 1, part) + 1
        place = unit * ((size - 1) * 0.5) if align_corners else unit * (size * 0.5) - 0.5
        if padding_mode == "reflection" and size > 1:
            place = (
                _reflected(place, 0, size - 1) if align_corners else _reflected(place, -0.5, size)
            )
        if padding_mode != "zeros":
            place = where(place <= 0, 0, where(place >= size - 1, size - 1, place))
        return (_neighbours if mode == "bilinear" else _nearest)(place, size)

    batch = along(iota(x.shape[0]), 0, x.ndim - 1)
    axes = [taps(part, size) for part, size in enumerate(x.shape[:1:-1])]
    return move_axis(_blend(move_axis(x, 1, -1), [batch], *axes[::-1]), -1, 1)


@lowers("F.affine_grid")
def affine_grid(theta: Node, out_shape: Any, align_corners: bool = True) -> Node:
    count, _, *sizes = integers(out_shape)
    rank = len(sizes)
    require(theta.shape == (count, rank, rank + 1), "the matrices do not fit")
    if not all(size > 1 for size in sizes):
        return ir.opaque((count, *sizes, rank), theta.dtype)
    matrices = reshape(theta, (count, *[1] * rank, rank, rank + 1))
    terms = []
    for column, size in enumerate(reversed(sizes)):
        steps = iota(size, theta.dtype)
        line = steps * 2 / (size - 1) - 1 if align_corners else (steps * 2 + 1) / size - 1
        terms.append(along(line, rank - column, rank + 2) * _part(matrices, rank + 2, column))
    return functools.reduce(Node.__add__, [*terms, _part(matrices, rank + 2, rank)])


@lowers("vision.ops.roi_align")
def roi_align(
    x: Node,
    boxes: Node,
    boxes_num: Node,
    output_size: Any,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = True,
    *,
    trained: Container[Node],
) -> Node:
    bins, count = per_axis(output_size, 2), boxes.shape[0]
    require(boxes_num.shape == x.shape[:1] and x.size > 0, "the counts do not fit the batch")
    # Without a ratio, each box takes as many samples as its size calls for, which needs the kernel.
    if (sampling_ratio <= 0 and x in trained) or x.dtype not in FLOATS:
        return ir.opaque((count, x.shape[1], *bins), x.dtype, is_fallible=True)
    corners, samples = ir.detach(boxes) * spatial_scale - 0.5 * aligned, max(int(sampling_ratio), 0)
    ends = ir.cumsum(cast(boxes_num, "int64"), 0)
    is_past = cast(along(iota(count), 0, 2) >= along(ends, 1, 2), "int64")
    images = call("minimum", reduce("sum", is_past, [1], keepdim=False), x.shape[0] - 1)
    if x not in trained:
        starts = narrow(corners, 1, 0, 2)
        extents = narrow(corners, 1, 2, 2) - starts
        extents = extents if aligned else call("maximum", extents, 1)
        if not samples:
            extents = ir.checked(extents, (extents > -1) & (extents < _LARGEST_BOX))
        return ir.pool_regions(x, ir.concat([starts, extents], 1), images, bins, samples)

    def taps(part: int, size: Size, axis: int, is_widened: bool) -> list[_Tap]:
        """Shaped to broadcast to [box, bin row, bin column, sample row, sample column]."""
        start, end = (along(_part(corners, 1, part + each), 0, 5) for each in (0, 2))
        extent = call("maximum", end - start, 1) if is_widened else end - start
        inner = (along(iota(samples, x.dtype), axis + 2, 5) + 0.5) / samples
        place = start + extent / bins[axis - 1] * (
            along(iota(bins[axis - 1], x.dtype), axis, 5) + inner
        )
        is_near = (place >= -1) & (place <= size)
        place = call("minimum", where(is_near & (place > 0), place, 0), size - 1)
        return [(at, is_in & is_near, weight) for at, is_in, weight in _neighbours(place, size)]

    def pooled(is_widened: bool) -> Node:
        rows, columns = taps(1, x.shape[2], 1, is_widened), taps(0, x.shape[3], 2, is_widened)
        values = _blend(move_axis(x, 1, -1), [along(images, 0, 5)], rows, columns)
        return move_axis(reduce("sum", values, [3, 4], keepdim=False) / samples**2, -1, 1)

    # Paddle's gradient widens a thin box to one pixel, even where its forward pass does not.
    return (
        ir.with_gradient(pooled(False), [pooled(True)], lambda g: [g]) if aligned else pooled(True)
    )


@lowers("vision.ops.deform_conv2d")
def deform_conv2d(
    x: Node,
    offset: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    deformable_groups: int = 1,
    groups: int = 1,
    mask: Node | None = None,
) -> Node:
    """Each tap's pixels are sampled, and the patches are multiplied with the filters."""
    require(x.ndim == 4 and x.size > 0, "this image is not compiled")
    stride, padding, dilation = (per_axis(each, 2) for each in (stride, padding, dilation))
    (batch, channels, *plane), (filters, _, *size) = x.shape, weight.shape
    parts, taps, output = int(deformable_groups), size[0] * size[1], list(offset.shape[2:])
    spans = zip(plane, padding, dilation, size, stride)
    wanted = [(n + 2 * pad - step * (k - 1) - 1) // by + 1 for n, pad, step, k, by in spans]
    require(output == wanted and channels == weight.shape[1] * groups, "the offsets do not fit")

    # From here on: [batch, output row, output column, filter row, filter column, part].
    shifts = permute(reshape(offset, [batch, parts, *size, 2, *output]), [4, 0, 5, 6, 2, 3, 1])

    def sampled(axis: int) -> list[_Tap]:
        starts = along(iota(output[axis], x.dtype), 1 + axis, 6) * stride[axis] - padding[axis]
        regular = starts + along(iota(size[axis], x.dtype), 3 + axis, 6) * dilation[axis]
        place = regular + _part(shifts, 0, axis)
        is_near = (place > -1) & (place < plane[axis])
        found = _neighbours(where(is_near, place, 0), plane[axis])
        return [(at, is_inside & is_near, share) for at, is_inside, share in found]

    pixels = move_axis(reshape(x, [batch, parts, channels // parts, *plane]), 2, -1)
    leading = along(iota(batch), 0, 6), along(iota(parts), 5, 6)
    patches = _blend(pixels, leading, sampled(0), sampled(1))
    if mask is not None:
        shares = reshape(mask, [batch, parts, *size, *output, 1])
        patches = patches * permute(shares, [0, 4, 5, 2, 3, 1, 6])

    places, depth = batch * output[0] * output[1], channels // groups
    left = permute(reshape(patches, [places, taps, groups, depth]), [2, 0, 1, 3])
    right = permute(reshape(weight, [groups, filters // groups, depth, taps]), [0, 3, 2, 1])
    y = matmul(
        reshape(left, [groups, places, taps * depth]),
        reshape(right, [groups, taps * depth, filters // groups]),
    )
    y = reshape(permute(y, [1, 0, 2]), [batch, *output, filters])
    return move_axis(y if bias is None else y + bias, -1, 1)
