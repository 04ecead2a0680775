"""Convolution and pooling. Images are [batch, channels, height, width], whatever their layout."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from sot_compiler import ir
from sot_compiler.ir.nodes import (
    Kind,
    Node,
    Shape,
    define,
    sizes_of,
)
from sot_compiler.ir.symbols import Size, hint


class Window(NamedTuple):
    """How a filter slides over height and width. The output's size implies the far padding."""

    size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    """Above, and on the left."""
    dilation: tuple[int, int] = (1, 1)


def conv(x: Node, weight: Node, window: Window, groups: int, output_size: Sequence[Size]) -> Node:
    """``weight`` is [output channels, input channels / groups, height, width]."""
    shape = (x.shape[0], weight.shape[0], *output_size)
    return Node("conv", ir.typed((x, weight)), shape, x.dtype, window=window, groups=groups)


def conv_input_grad(grad: Node, weight: Node, window: Window, groups: int, shape: Shape) -> Node:
    """The gradient of ``conv`` for an ``x`` of that shape; also the transposed convolution."""
    inputs = ir.typed((grad, weight))
    return Node("conv_input_grad", inputs, shape, grad.dtype, window=window, groups=groups)


def conv_weight_grad(grad: Node, x: Node, window: Window, groups: int) -> Node:
    shape = (grad.shape[1], x.shape[1] // groups, *window.size)
    return Node(
        "conv_weight_grad", ir.typed((grad, x)), shape, x.dtype, window=window, groups=groups
    )


def pool(kind: str, x: Node, window: Window, output_size: Sequence[Size]) -> Node:
    """The "max" or "sum" of each window's part inside the image. Rules divide for an average."""
    return Node("pool", (x,), (*x.shape[:2], *output_size), x.dtype, kind=kind, window=window)


def pool_grad(kind: str, grad: Node, x: Node, window: Window) -> Node:
    """For "max", a window's gradient goes to its first maximum. "sum" has no input ``x``."""
    inputs = (grad, x) if kind == "max" else (grad,)
    return Node("pool_grad", inputs, x.shape, x.dtype, kind=kind, window=window)


def pool_regions(x: Node, spans: Node, images: Node, bins: Sequence[Size], samples: int) -> Node:
    """For each region, the mean of bilinear samples in each of its bins. It has no gradient.

    A row of ``spans`` is a region's left, top, width and height in the image that ``images`` names.
    A bin has so many ``samples`` along each side; for 0, one for each pixel.
    """
    shape = (spans.shape[0], x.shape[1], *bins)
    return Node("pool_regions", (*ir.typed((x, spans)), images), shape, x.dtype, samples=samples)


def _how(y: Node) -> tuple[Window, int]:
    return y.attrs["window"], y.attrs["groups"]


def _convolves(call: Node, image: Node, weight: Node, output: Node) -> bool:
    (window, groups), (filters, channels, *size) = _how(call), sizes_of(weight)
    is_paired = sizes_of(image)[:2] == (sizes_of(output)[0], channels * hint(groups))
    return is_paired and sizes_of(output)[1] == filters and size == [*map(hint, window.size)]


def _expanded_pool_grad(y: Node, grad: Node, *image: Node) -> list[Node]:
    """Each tap of the window is a strided slice of the padded image."""
    window: Window = y.attrs["window"]
    reach = zip(y.shape[2:], grad.shape[2:], *window)
    padded = *y.shape[:2], *(n + p + (m - 1) * s + (k - 1) * d for n, m, k, s, p, d in reach)
    corner, steps = (0, 0, *window.padding), (1, 1, *window.stride)
    offsets = (range(0, k * d, d) for k, d in zip(window.size, window.dilation))
    taps = [(0, 0, *at) for at in itertools.product(*offsets)]
    shares = [grad] * len(taps)
    for x in image:
        framed = ir.pad(x, corner, padded, [1] * 4, -math.inf)
        largest = pool("max", x, window, grad.shape[2:])
        is_open = ir.constant(True, "bool", grad.shape)
        for place, tap in enumerate(taps):
            wins = ir.strided_slice(framed, tap, grad.shape, steps).eq(largest) & is_open
            shares[place], is_open = ir.where(wins, grad, 0), is_open & ~wins
    first, *rest = (ir.pad(share, tap, padded, steps) for share, tap in zip(shares, taps))
    return [ir.strided_slice(sum(rest, first), corner, y.shape, [1] * 4)]


def _flops(call: Node, output: Node, image: Node) -> Size:
    taps = math.prod(call.attrs["window"].size)
    return 2 * output.size * taps * (image.shape[1] // call.attrs["groups"])


define(
    "conv",
    Kind.KERNEL,
    lambda y, x, weight, *epilogue: "packed_for" in y.attrs or _convolves(y, x, weight, y),
    lambda g, y, x, weight: [
        conv_input_grad(g, weight, *_how(y), x.shape),
        conv_weight_grad(g, x, *_how(y)),
    ],
    flops=lambda y, x, *rest: _flops(y, y, x),
)
define(
    "conv_input_grad",
    Kind.KERNEL,
    lambda y, grad, weight, *epilogue: _convolves(y, y, weight, grad),
    lambda g, y, grad, weight: [
        conv(g, weight, *_how(y), grad.shape[2:]),
        conv_weight_grad(grad, g, *_how(y)),
    ],
    flops=lambda y, grad, *rest: _flops(y, grad, y),
)
define(
    "conv_weight_grad",
    Kind.KERNEL,
    lambda y, grad, x: _convolves(y, x, y, grad),
    lambda g, y, grad, x: [
        conv(x, g, *_how(y), grad.shape[2:]),
        conv_input_grad(grad, g, *_how(y), x.shape),
    ],
    flops=lambda y, grad, x: _flops(y, grad, x),
)
define(
    "pool",
    Kind.KERNEL,
    lambda y, x: sizes_of(y)[:2] == sizes_of(x)[:2],
    lambda g, y, x: [pool_grad(y.attrs["kind"], g, x, y.attrs["window"])],
)
define(
    "pool_grad",
    Kind.KERNEL,
    lambda y, grad, *image: sizes_of(y)[:2] == sizes_of(grad)[:2],
    None,
    expand=_expanded_pool_grad,
)
define(
    "pool_regions",
    Kind.KERNEL,
    lambda y, x, spans, images: sizes_of(spans) == (*sizes_of(images), 4),
    None,
)
