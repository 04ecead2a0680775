"""Interpolation, and the patches of an image."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import numpy as np

from sot_compiler import ir
from sot_compiler.ir import FLOATS, Node, cast, constant, iota, require, reshape
from sot_compiler.ir import elementwise as call
from sot_compiler.ir.symbols import Expr, Size, hint, same
from sot_core.ops import quirks
from sot_core.ops.rules.arguments import along, has_examples, integers, listed, number, per_axis
from sot_core.ops.rules.arithmetic import clamp
from sot_core.ops.rules.indexing import take
from sot_core.ops.rules.rearranging import as_format, channels_first, repeat_axis
from sot_core.ops.rules.table import lowers
from sot_core.ops.rules.windows import adaptive_avg_pool

_MOST_TAPS = 64


@lowers("F.interpolate F.upsample")
def interpolate(
    x: Node,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool = False,
    align_mode: int = 0,
    data_format: str | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Node:
    require(
        x.dtype in FLOATS and has_examples(x) and not antialias, "this resizing is not compiled"
    )
    require(type(align_mode) is int, "the options are in another order")
    mode, data_format = mode.lower(), data_format or "NCHW"
    if mode == "area":
        return adaptive_avg_pool(x, integers(size))
    x = channels_first(x, data_format)
    scales: list[Any] = [None] * (x.ndim - 2)
    if size is None:
        scales = [float(number(each)) for each in listed(scale_factor)]
        scales *= (x.ndim - 2) // len(scales)
        size = list(map(_scaled, x.shape[2:], scales))
        require(not recompute_scale_factor, "a recomputed scale is not compiled")
    sizes = integers(size)
    require(len(sizes) == x.ndim - 2 and all(n > 0 for n in sizes), "the sizes do not fit")
    if sizes == list(x.shape[2:]):
        return as_format(x, data_format)
    # The last axis is the slow one to gather along, so it goes while the image is smallest.
    for axis in range(x.ndim - 1, 1, -1):
        old, new, scale = x.shape[axis], sizes[axis - 2], scales[axis - 2]
        if mode == "nearest":
            x = _nearest(x, axis, new, _ratio(old, new, scale, False), scale)
            continue
        ratio, steps = _ratio(old, new, scale, align_corners), iota(new, "float32")
        is_centred = not align_corners and (align_mode == 0 or mode == "bicubic")
        places = precise = ratio * (steps + 0.5) - 0.5 if is_centred else ratio * steps
        if mode == "bicubic":
            x = _cubic(x, axis, places)
            continue
        if is_centred:
            # As in Paddle, since the last bit decides which pixel gets a share of 0.
            precise = cast(ratio, "float64") * (cast(steps, "float64") + 0.5) - 0.5
        x = _linear(x, axis, precise, places if mode == "bilinear" else precise)
    return as_format(x, data_format)


def _scaled(size: Size, scale: float) -> Size:
    """The product in floating point, rounded down, but in integers so that it can be symbolic."""
    real: Any = np.float32 if quirks.resizes_in_float32() else np.float64
    meant, stored = Fraction(scale).limit_denominator(1000), Fraction(float(real(scale)))
    bits = np.finfo(real).nmant + 1
    is_decimal = abs(stored - meant) * 2 ** (bits - 1) <= meant
    if not isinstance(size, Expr) or not is_decimal or size * meant.numerator >= 1 << 21:
        return int(real(int(size)) * real(scale))
    whole = size * meant.numerator // meant.denominator
    if stored >= meant or size * meant.numerator % meant.denominator != 0:
        return whole
    # The product falls just short of a whole number, and is rounded up to it if it is close enough.
    top = 1 << (hint(whole) - 1).bit_length()
    require(top // 2 < whole <= top, "the image is empty")
    return (
        whole if whole <= int(Fraction(top, 2 ** (bits + 1)) / (1 - stored / meant)) else whole - 1
    )


def _ratio(old: Size, new: Size, scale: float | None, align_corners: bool) -> Node:
    """The distance between two samples, rounded as Paddle rounds it."""
    require(new > 1 or old == 1, "Paddle's releases differ on where a single sample lies")
    if align_corners:
        return constant(old - 1, "float32") / (new - 1 if new > 1 else 1)
    return constant(old, "float32") / new if scale is None else 1 / constant(scale, "float32")


def _nearest(x: Node, axis: int, size: Size, ratio: Node, scale: float | None) -> Node:
    old = x.shape[axis]
    for factor in (1, 2, 4, 8, 16, 32):
        if same(size, old * factor) and scale in (None, factor):
            return repeat_axis(x, axis, 1, factor)
    return _tap(x, axis, call("floor", ratio * iota(size, "float32")))


def _tap(x: Node, axis: int, places: Node) -> Node:
    return take(x, clamp(cast(places, "int64"), 0, x.shape[axis] - 1), axis, in_range=True)


def _linear(x: Node, axis: int, precise: Node, places: Node) -> Node:
    """Paddle chooses the pixels by a precise place, so a rounded one may give a share of 1."""
    below, places = call("floor", call("maximum", precise, 0)), call("maximum", places, 0)
    share = along(cast(places, x.dtype) - cast(below, x.dtype), axis, x.ndim)
    return _tap(x, axis, below) * (1 - share) + _tap(x, axis, below + 1) * share


def _cubic(x: Node, axis: int, places: Node) -> Node:
    below, a = call("floor", places), -0.75
    t = along(cast(places - below, x.dtype), axis, x.ndim)
    near = [((a + 2) * d - (a + 3)) * d * d + 1 for d in (t, 1 - t)]
    far = [((a * d - 5 * a) * d + 8 * a) * d - 4 * a for d in (t + 1, 2 - t)]
    terms = [_tap(x, axis, below + k) * w for k, w in enumerate([far[0], *near, far[1]], -1)]
    return terms[0] + terms[1] + terms[2] + terms[3]


@lowers("F.unfold")
def unfold(
    x: Node, kernel_sizes: Any, strides: Any = 1, paddings: Any = 0, dilations: Any = 1
) -> Node:
    size, stride, dilation = (per_axis(each, 2) for each in (kernel_sizes, strides, dilations))
    top, left, bottom, right = (integers(paddings) * 4)[:4]
    n, c, h, w = x.shape
    x = ir.pad(x, [0, 0, top, left], [n, c, top + h + bottom, left + w + right], [1] * 4)
    rooms = [whole - d * (k - 1) - 1 for whole, k, d in zip(x.shape[2:], size, dilation)]
    require(all(room >= 0 for room in rooms), "the patches do not fit")
    rows, columns = (room // step + 1 for room, step in zip(rooms, stride))
    if math.prod(size) > _MOST_TAPS:
        return ir.opaque([n, c * math.prod(size), rows * columns], x.dtype)
    taps = [
        ir.strided_slice(
            x, [0, 0, i * dilation[0], j * dilation[1]], [n, c, rows, columns], [1, 1, *stride]
        )
        for i, j in np.ndindex(*size)
    ]
    patches = ir.concat([reshape(tap, [n, c, 1, rows, columns]) for tap in taps], 2)
    return reshape(patches, [n, c * len(taps), rows * columns])
