"""Convolutions. ``calls.py`` chooses among the algorithms for weights that are not packed."""

from __future__ import annotations

import functools

from sot_compiler import ir
from sot_compiler.ir import Node, sizes_of
from sot_compiler.ir.symbols import surely
from sot_compiler.kernels.calls import Code
from sot_compiler.kernels.conv import calls
from sot_compiler.kernels.gemm import pack
from sot_compiler.kernels.record import Kernel, Site, channels_last, picture, row_major
from sot_compiler.views import CHANNELS_LAST

_POINTS = (0.625, -0.625, 1.5, -1.5)  # As in winograd.h.
# Transformed filters are four times as large. Fewer pixels than this would wait for them.
_FEW_PIXELS = 40
_WINOGRAD_CHANNELS = 16
_SLIDING_TILE = 7


def window_of(node: Node) -> calls.Stepping:
    stride, padding, dilation = ((int(h), int(w)) for h, w in node.attrs["window"][1:])
    return calls.Stepping(stride, padding, dilation)


def size_of(node: Node) -> tuple[int, int]:
    height, width = node.attrs["window"].size
    return int(height), int(width)


def _unpacked(site: Site) -> Code:
    node, (out,), (first, second) = site.node, site.results, site.inputs
    how = window_of(node), int(node.attrs["groups"])
    winograd = node.attrs.get("winograd", False)
    if node.op == "conv_weight_grad":
        return calls.conv_weight_grad(node.dtype, out, second, first, *how, winograd)
    function = calls.conv if node.op == "conv" else calls.conv_input_grad
    return function(node.dtype, out, first, second, *how, site.epilogue, winograd)


def _packed(site: Site) -> Code:
    x, *weights = site.inputs
    how = size_of(site.node), window_of(site.node), site.epilogue
    return calls.packed_conv(site.results[0], x, *how, *(each.pointer for each in weights))


def _sliding(site: Site) -> Code:
    node, (x, filters) = site.node, site.inputs
    how = size_of(node), window_of(node), site.epilogue
    return calls.sliding_conv(site.results[0], x, *how, filters.pointer, "packed_for" in node.attrs)


def _slides(node: Node) -> bool:
    groups = int(node.attrs["groups"])
    if (
        node.dtype != "float32"
        or groups == 1
        or not groups == node.shape[1] == node.inputs[0].shape[1]
    ):
        return False
    return calls.slides(size_of(node), window_of(node)) and not surely(
        node.shape[3] < _SLIDING_TILE
    )


def _is_ungrouped(node: Node) -> bool:
    return int(node.attrs["groups"]) == 1


def _suits_winograd(node: Node) -> bool:
    window, (filters, channels, *_) = window_of(node), sizes_of(node.inputs[1])
    is_plain = (*size_of(node), *window.stride, *window.dilation) == (3, 3, 1, 1, 1, 1)
    is_wide = min(filters, channels) >= _WINOGRAD_CHANNELS and not filters % 8 + channels % 8
    is_large = not surely(node.shape[0] * node.shape[2] * node.shape[3] < _FEW_PIXELS)
    return node.attrs.get("winograd", False) and is_plain and is_wide and is_large


def _gains_by_packing(node: Node) -> bool:
    return node.dtype == "float32" and _is_ungrouped(node)


def _pack_filters(node: Node) -> list[Node]:
    taps_first = ir.permute(node.inputs[1], [2, 3, 1, 0])
    return [pack(ir.reshape(taps_first, [taps_first.size // node.shape[1], node.shape[1]]))]


def _pack_planes(node: Node) -> list[Node]:
    """Along each of its axes, a filter is a polynomial, which is evaluated at six points."""
    planes = ir.permute(node.inputs[1], [2, 3, 1, 0])
    for axis in (0, 1):
        low, middle, high = (ir.narrow(planes, axis, tap, 1) for tap in range(3))
        values = [(high * point + middle) * point + low for point in _POINTS]
        planes = ir.concat([low, *values, high], axis)
    return [*_pack_filters(node), pack(ir.reshape(planes, [36, *planes.shape[2:]]))]


_writes_image = functools.partial(Kernel, order=CHANNELS_LAST)

KERNELS = (
    _writes_image(
        "packed_winograd",
        "conv",
        _packed,
        (channels_last, row_major, row_major),
        applies=lambda node: _gains_by_packing(node) and _suits_winograd(node),
        pack=_pack_planes,
    ),
    _writes_image(
        "packed_conv",
        "conv",
        _packed,
        (picture, row_major),
        applies=_gains_by_packing,
        pack=_pack_filters,
    ),
    _writes_image(
        "packed_sliding",
        "conv",
        _sliding,
        (channels_last, row_major),
        applies=_slides,
        pack=_pack_filters,
    ),
    _writes_image("sliding", "conv", _sliding, (channels_last, row_major), applies=_slides),
    _writes_image("conv", "conv", _unpacked, (picture, row_major), applies=_is_ungrouped),
    _writes_image("grouped_conv", "conv", _unpacked, (channels_last, row_major)),
    _writes_image("conv_input_grad", "conv_input_grad", _unpacked, (channels_last, row_major)),
    Kernel(
        "conv_weight_grad",
        "conv_weight_grad",
        _unpacked,
        (channels_last, picture),
        applies=_is_ungrouped,
    ),
    Kernel("grouped_weight_grad", "conv_weight_grad", _unpacked, (channels_last, channels_last)),
)
