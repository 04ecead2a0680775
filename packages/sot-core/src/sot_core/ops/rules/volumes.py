"""Convolution and pooling in three dimensions, as work on images with the depth folded in."""

from __future__ import annotations

from typing import Any

from sot_compiler import ir
from sot_compiler.ir import Node, narrow, permute, require, reshape
from sot_core.ops.rules.arguments import per_axis, resized
from sot_core.ops.rules.rearranging import as_format, channels_first, stack
from sot_core.ops.rules.table import Rule, lowers
from sot_core.ops.rules.windows import avg_pool, conv, max_pool


@lowers("F.conv3d")
def conv3d(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    data_format: str = "NCDHW",
) -> Node:
    """The planes under the filter become channels, and each place along the depth an image."""
    x, taps = channels_first(x, data_format), int(weight.shape[2])
    stride, padding, dilation = (per_axis(each, 3) for each in (stride, padding, dilation))
    batch, channels, depth, height, width = x.shape
    padded = resized(x.shape, 2, depth + 2 * padding[0])
    x = ir.pad(x, [0, 0, padding[0], 0, 0], padded, [1] * 5)
    room = padded[2] - dilation[0] * (taps - 1) - 1
    require(room >= 0, "the filter is larger than the volume")
    count = room // stride[0] + 1
    planes = stack([narrow(x, 2, tap * dilation[0], count, stride[0]) for tap in range(taps)], 2)
    images = permute(planes, [0, 3, 1, 2, 4, 5])
    images = reshape(images, [batch * count, channels * taps, height, width])
    filters = reshape(weight, [weight.shape[0], weight.shape[1] * taps, *weight.shape[3:]])
    y = conv(images, filters, bias, stride[1:], padding[1:], dilation[1:], groups)
    return as_format(
        permute(reshape(y, [batch, count, *y.shape[1:]]), [0, 2, 1, 3, 4]), data_format
    )


def _pool(pool: Rule, x: Node, window: tuple[Any, Any, Any], data_format: str, **how: Any) -> Node:
    """Each plane, and then along the depth."""
    size, stride, padding = window
    parts = [per_axis(each, 3) for each in (size, size if stride is None else stride, padding)]
    x = channels_first(x, data_format)
    batch, channels, depth, *plane = x.shape
    y = pool(reshape(x, [batch, channels * depth, *plane]), *(part[1:] for part in parts), **how)
    along_depth = ([part[0], neutral] for part, neutral in zip(parts, (1, 1, 0)))
    z = pool(reshape(y, [batch, channels, depth, y.shape[2] * y.shape[3]]), *along_depth, **how)
    return as_format(reshape(z, [*z.shape[:3], *y.shape[2:]]), data_format)


@lowers("F.max_pool3d")
def max_pool3d(
    x: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    return_mask: bool = False,
    ceil_mode: bool = False,
    data_format: str = "NCDHW",
) -> Node:
    window = kernel_size, stride, padding
    return _pool(max_pool, x, window, data_format, return_mask=return_mask, ceil_mode=ceil_mode)


@lowers("F.avg_pool3d")
def avg_pool3d(
    x: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    exclusive: bool = True,
    divisor_override: None = None,
    data_format: str = "NCDHW",
) -> Node:
    require(divisor_override is None, "a divisor of one's own is not compiled")
    window = kernel_size, stride, padding
    return _pool(avg_pool, x, window, data_format, ceil_mode=ceil_mode, exclusive=exclusive)
