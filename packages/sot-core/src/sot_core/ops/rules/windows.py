"""Convolution and pooling. One spatial axis is computed as two, with a height of 1."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from sot_compiler import ir
from sot_compiler.ir import FLOATS, Node, Window, reduce, require, reshape, where
from sot_compiler.ir import elementwise as call
from sot_compiler.ir.symbols import Expr, Size
from sot_core.ops.rules.arguments import (
    along,
    has_examples,
    integer,
    listed,
    per_axis,
    positions,
    resized,
)
from sot_core.ops.rules.rearranging import as_format, channels_first
from sot_core.ops.rules.table import lowers
from sot_core.sir.graph import leaves

Pads = list[tuple[int, int]]


class _Sliding:
    """A filter's way over an image, from arguments in any of Paddle's forms."""

    def __init__(
        self, x: Node, data_format: str, size: Any, stride: Any, padding: Any, dilation: Any = 1
    ) -> None:
        require(
            x.ndim in (3, 4) and x.dtype in FLOATS and has_examples(x), "this image is not compiled"
        )
        self._format, self._count = data_format, x.ndim - 2
        self.image = self.lifted(channels_first(x, data_format))
        self.size, self.stride = self.pair(size, 1), self.pair(stride, 1)
        self.dilation = self.pair(dilation, 1)
        require(min(*self.size, *self.stride, *self.dilation) > 0, "a step is not positive")
        self.pads = self._pads(padding)
        self.reach = [step * (n - 1) + 1 for n, step in zip(self.size, self.dilation)]
        before = self.pads[0][0], self.pads[1][0]
        self.window = Window(self.size, self.stride, before, self.dilation)

    def pair(self, given: Any, neutral: int) -> tuple[int, int]:
        height, width = [neutral, *per_axis(given, self._count)][-2:]
        return height, width

    def lifted(self, x: Node) -> Node:
        return x if self._count == 2 else reshape(x, (*x.shape[:2], 1, x.shape[2]))

    def result(self, y: Node, bias: Node | None = None) -> Node:
        y = y if bias is None else y + along(bias, 1, 4)
        return as_format(y if self._count == 2 else reshape(y, resized(y.shape, 2)), self._format)

    def _pads(self, padding: Any) -> Pads:
        if isinstance(padding, str) and padding.upper() == "SAME":
            self.dilation = 1, 1
            steps = zip(self.image.shape[2:], self.size, self.stride)
            totals = [max(int(-n % stride) + size - stride, 0) for n, size, stride in steps]
            return [(total // 2, total - total // 2) for total in totals]
        widths = (
            [0] if isinstance(padding, str) else [int(integer(n)) for n in leaves(listed(padding))]
        )
        require(min(widths) >= 0, "a padding is negative")
        if len(widths) == 2 * (self._count + 2):
            widths = widths[4:] if self._format[1] == "C" else widths[2:-2]
        if len(widths) != 2 * self._count:
            return [(width, width) for width in self.pair(widths, 0)]
        return [(0, 0), *zip(widths[::2], widths[1::2])][-2:]

    def output_size(self, ceil_mode: bool = False) -> list[Size]:
        sizes = []
        for n, pads, reach, stride in zip(self.image.shape[2:], self.pads, self.reach, self.stride):
            room = n + sum(pads) - reach
            require(room >= 0, "the filter is larger than the image")
            rounding = stride - 1 if ceil_mode else 0
            sizes.append((room + rounding) // stride + 1)
            is_inside = not ceil_mode or (sizes[-1] - 1) * stride < n + pads[0]
            require(is_inside, "a window lies wholly outside the image")
        return sizes


@lowers("F.conv1d F.conv2d")
def conv(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    data_format: str = "NCHW",
) -> Node:
    way = _Sliding(x, data_format, weight.shape[2:], stride, padding, dilation)
    fits = way.image.shape[1] == weight.shape[1] * groups and weight.shape[0] % groups == 0
    require(fits, "the channels do not match")
    image, groups = way.image, int(groups)
    if weight.shape[1] == 1 < groups < weight.shape[0]:
        # With a copy of each channel for each of its filters, the depthwise kernel applies.
        image, groups = _repeated_channels(image, weight.shape[0] // groups), int(weight.shape[0])
    y = ir.conv(image, way.lifted(weight), way.window, groups, way.output_size())
    return way.result(y, bias)


def _repeated_channels(image: Node, times: Size) -> Node:
    batch, channels, *plane = image.shape
    single = ir.reshape(image, [batch, channels, 1, *plane])
    repeated = ir.broadcast(single, [batch, channels, times, *plane])
    return ir.reshape(repeated, [batch, channels * times, *plane])


@lowers("F.conv1d_transpose F.conv2d_transpose")
def conv_transpose(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    *,
    dilation: Any = 1,
    groups: int = 1,
    output_size: Any = None,
    data_format: str = "NCHW",
) -> Node:
    """From ``dilation`` on, the order of the parameters depends on the number of axes."""
    way = _Sliding(x, data_format, weight.shape[2:], stride, padding, dilation)
    require(way.image.shape[1] == weight.shape[0], "the channels do not match")
    axes = zip(way.image.shape[2:], way.stride, way.reach, way.pads)
    least = [(n - 1) * stride + reach - sum(pads) for n, stride, reach, pads in axes]
    extra: Sequence[Size] = way.pair(output_padding or 0, 0)
    if output_size is not None:
        extra = [wanted - n for wanted, n in zip(way.pair(output_size, 1), least)]
    require(all(0 <= e < s and n > 0 for e, s, n in zip(extra, way.stride, least)), "a bad size")
    shape = (x.shape[0], weight.shape[1] * groups, *(n + e for n, e in zip(least, extra)))
    y = ir.conv_input_grad(way.image, way.lifted(weight), way.window, int(groups), shape)
    return way.result(y, bias)


def _pooling(x: Node, data_format: str, size: Any, stride: Any, padding: Any) -> _Sliding:
    way = _Sliding(x, data_format, size, size if stride is None else stride, padding)
    is_inside = all(max(pads) < n for pads, n in zip(way.pads, way.size))
    require(is_inside, "a window lies wholly outside the image")
    return way


@lowers("F.max_pool1d F.max_pool2d")
def max_pool(
    x: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    return_mask: bool = False,
    ceil_mode: bool = False,
    data_format: str = "NCHW",
) -> Node:
    require(not return_mask, "the places of the maxima are not compiled")
    way = _pooling(x, data_format, kernel_size, stride, padding)
    return way.result(ir.pool("max", way.image, way.window, way.output_size(ceil_mode)))


@lowers("F.avg_pool2d")
def avg_pool(
    x: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    exclusive: bool = True,
    divisor_override: float | None = None,
    data_format: str = "NCHW",
) -> Node:
    way = _pooling(x, data_format, kernel_size, stride, padding)
    total = ir.pool("sum", way.image, way.window, way.output_size(ceil_mode))

    def covered(axis: int) -> Any:
        """How many elements each window counts along an axis."""
        (before, after), size, n = way.pads[axis], way.size[axis], way.image.shape[2 + axis]
        if not ceil_mode and not (before + after if exclusive else after > before):
            return size
        starts = positions(total.shape, 2 + axis, x.dtype) * way.stride[axis] - before
        ends = call("minimum", starts + size, n if exclusive else n + before)
        return ends - (call("maximum", starts, 0) if exclusive else starts)

    y = total / (covered(0) * covered(1))
    return way.result(y if divisor_override is None else y * math.prod(way.size) / divisor_override)


@lowers("F.avg_pool1d")
def avg_pool1d(
    x: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    exclusive: bool = True,
    ceil_mode: bool = False,
) -> Node:
    return avg_pool(x, kernel_size, stride, padding, ceil_mode, exclusive)


def _bins(x: Node, output_size: Any) -> list[Size]:
    require(has_examples(x), "an empty image is pooled")
    wanted = listed(output_size) * (1 if isinstance(output_size, (list, tuple)) else x.ndim - 2)
    require(len(wanted) == x.ndim - 2, "the sizes do not match the axes")
    return [n if count is None else integer(count) for n, count in zip(x.shape[2:], wanted)]


@lowers("F.adaptive_avg_pool1d F.adaptive_avg_pool2d F.adaptive_avg_pool3d")
def adaptive_avg_pool(x: Node, output_size: Any, data_format: str = "NCHW") -> Node:
    x = channels_first(x, data_format)
    bins = _bins(x, output_size)
    if all(count == 1 for count in bins):
        area: Any = math.prod(x.shape[2:])
        return as_format(reduce("sum", x, range(2, x.ndim)) / area, data_format)
    for axis, count in enumerate(bins, 2):
        x = _averaged(x, axis, count)
    return as_format(x, data_format)


def _averaged(x: Node, axis: int, count: Size) -> Node:
    n = x.shape[axis]
    if n % count == 0:
        parts = reshape(x, resized(x.shape, axis, count, n // count))
        return reduce("sum", parts, [axis + 1], keepdim=False) / (n // count)
    shape = resized(x.shape, axis, count, n)
    bins, places = positions(shape, axis), positions(shape, axis + 1)
    is_inside = ((places + 1) * count > bins * n) & (places * count < (bins + 1) * n)
    total = reduce("sum", where(is_inside, reshape(x, resized(x.shape, axis, 1, n)), 0), [axis + 1])
    mean = total / reduce("sum", ir.cast(is_inside, x.dtype), [axis + 1])
    return reshape(mean, resized(x.shape, axis, count))


@lowers("F.adaptive_max_pool1d F.adaptive_max_pool2d")
def adaptive_max_pool(x: Node, output_size: Any, return_mask: bool = False) -> Node:
    require(not return_mask, "the places of the maxima are not compiled")
    # Unlike in plain pooling, NaN never wins.
    return even_max_pool(where(x.ne(x), -math.inf, x), output_size)


def even_max_pool(x: Node, output_size: Any) -> Node:
    bins = _bins(x, output_size)
    require(all(n % count == 0 for n, count in zip(x.shape[2:], bins)), "the windows are uneven")
    if all(count == 1 for count in bins) and any(isinstance(n, Expr) for n in x.shape[2:]):
        return _first_maximum(x)
    return max_pool(x, [n // count for n, count in zip(x.shape[2:], bins)])


def _first_maximum(x: Node) -> Node:
    """Of each plane, as a reduction: a window's size would have to be constant."""
    flat = reshape(x, [*x.shape[:2], math.prod(x.shape[2:])])
    is_first = positions(flat.shape, 2).eq(reduce("argmax", flat, [2]))
    y = ir.with_gradient(reduce("max", flat, [2]), [flat], lambda g: [where(is_first, g, 0)])
    return reshape(y, [*x.shape[:2], *[1] * (x.ndim - 2)])
