"""Convolutions: which algorithm computes each."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from sot_compiler import ir
from sot_compiler.ir import Node, sizes_of
from sot_compiler.ir.symbols import surely
from sot_compiler.kernels.calls import Code, Epilogue
from sot_compiler.kernels.conv import calls
from sot_compiler.kernels.gemm import weights
from sot_compiler.kernels.record import EITHER, Kernel, Site, channels_last, picture, row_major
from sot_compiler.views import CHANNELS_LAST

_POINTS = (0.625, -0.625, 1.5, -1.5)  # As in winograd.h.
# Transformed filters are four times as large. Fewer pixels than this would wait for them.
_FEW_PIXELS = 40
# With fewer channels, Winograd's transforms cost more than the multiplications that they save.
_WINOGRAD_CHANNELS, _PACKED_WINOGRAD_CHANNELS = 32, 16
_SLIDING_TILE = 7


class Depthwise(NamedTuple):
    """The convolution that a "separable" one starts with.

    That node's inputs are the image, this one's filters and its ``steps``, and then its own.
    """

    window: ir.Window
    steps: tuple[str, ...]
    activation: Mapping[str, Any]


def stepping_of(window: ir.Window) -> calls.Stepping:
    stride, padding, dilation = ((int(h), int(w)) for h, w in window[1:])
    return calls.Stepping(stride, padding, dilation)


def size_of(window: ir.Window) -> tuple[int, int]:
    height, width = window.size
    return int(height), int(width)


def _unpacked(site: Site, *, winograd: bool = False) -> Code:
    node, (out,), (first, second) = site.node, site.results, site.inputs
    method = calls.Method(winograd, node.attrs.get("arithmetic"))
    how = stepping_of(node.attrs["window"]), int(node.attrs["groups"])
    if node.op == "conv_weight_grad":
        return calls.conv_weight_grad(node.dtype, out, second, first, *how, method)
    function = calls.conv if node.op == "conv" else calls.conv_input_grad
    return function(node.dtype, out, first, second, *how, site.epilogue, method)


def _packed(site: Site, *, winograd: bool = False) -> Code:
    (x, *filters), window = site.inputs, site.node.attrs["window"]
    planes = filters.pop().pointer if winograd else None
    how = size_of(window), stepping_of(window), site.epilogue
    return calls.packed_conv(site.results[0], x, *how, weights.operand(site.node, filters), planes)


def _sliding(site: Site) -> Code:
    node, (x, filters), window = site.node, site.inputs, site.node.attrs["window"]
    how = size_of(window), stepping_of(window), site.epilogue
    return calls.sliding_conv(site.results[0], x, *how, filters.pointer, "packed_for" in node.attrs)


def _separable(site: Site) -> Code:
    (x, filters, *rest), first = site.inputs, site.node.attrs["depthwise"]
    vectors: dict[str, Any] = {name: rest.pop(0).pointer for name in first.steps}
    how = size_of(first.window), stepping_of(first.window), Epilogue(**vectors, **first.activation)
    pointwise = weights.operand(site.node, rest), site.epilogue
    return calls.separable_conv(site.results[0], x, *how, filters.pointer, *pointwise)


def _slides(node: Node) -> bool:
    groups, window = int(node.attrs["groups"]), node.attrs["window"]
    is_depthwise = groups > 1 and groups == node.shape[1] == node.inputs[0].shape[1]
    if node.dtype != "float32" or not is_depthwise:
        return False
    is_wide = not surely(node.shape[3] < _SLIDING_TILE)
    return is_wide and calls.slides(size_of(window), stepping_of(window))


def _is_ungrouped(node: Node) -> bool:
    return int(node.attrs["groups"]) == 1


def suits_winograd(node: Node, is_packed: bool = False) -> bool:
    """For a convolution or either of its gradients. Narrow formats and arithmetic have none."""
    if not node.attrs.get("winograd") or "arithmetic" in node.attrs or "weights" in node.attrs:
        return False
    window = stepping_of(node.attrs["window"])
    if (*window.stride, *window.dilation) != (1, 1, 1, 1) or not _is_ungrouped(node):
        return False
    channels = min(sizes_of(node if node.op == "conv_weight_grad" else node.inputs[1])[:2])
    if not is_packed:
        return channels >= _WINOGRAD_CHANNELS
    is_large = not surely(node.shape[0] * node.shape[2] * node.shape[3] < _FEW_PIXELS)
    return is_large and channels >= _PACKED_WINOGRAD_CHANNELS


def _gains_by_packing(node: Node) -> bool:
    return node.dtype == "float32" and _is_ungrouped(node)


def _pack_filters(node: Node) -> list[Node]:
    taps_first = ir.permute(node.inputs[1], [2, 3, 1, 0])
    height, width, channels, filters = taps_first.shape
    return weights.pack_taps(node, ir.reshape(taps_first, [height * width, channels, filters]))


def _pack_planes(node: Node) -> list[Node]:
    """Along each of its axes, a filter is a polynomial, which is evaluated at six points."""
    planes = ir.permute(node.inputs[1], [2, 3, 1, 0])
    for axis in (0, 1):
        low, middle, high = (ir.narrow(planes, axis, tap, 1) for tap in range(3))
        values = [(high * point + middle) * point + low for point in _POINTS]
        planes = ir.concat([low, *values, high], axis)
    return [*_pack_filters(node), weights.pack(ir.reshape(planes, [36, *planes.shape[2:]]))]


_writes_image = functools.partial(Kernel, order=CHANNELS_LAST)
_by_winograd = functools.partial(_unpacked, winograd=True)
_IMAGE_AND_FILTERS = channels_last, row_major

KERNELS = (
    _writes_image(
        "packed_winograd",
        "conv",
        functools.partial(_packed, winograd=True),
        (channels_last, row_major, row_major),
        applies=lambda node: _gains_by_packing(node) and suits_winograd(node, is_packed=True),
        pack=_pack_planes,
    ),
    _writes_image(
        "packed_conv",
        "conv",
        _packed,
        (picture, row_major, row_major, row_major),
        applies=_gains_by_packing,
        pack=_pack_filters,
        storage=weights.storage_of,
        may_overwrite_addend=weights.may_overwrite_addend,
    ),
    _writes_image(
        "packed_sliding",
        "conv",
        _sliding,
        _IMAGE_AND_FILTERS,
        applies=_slides,
        pack=_pack_filters,
        storage=lambda node: EITHER,
    ),
    # Only passes/images.py makes these, out of two that are packed.
    _writes_image(
        "separable",
        "conv",
        _separable,
        (channels_last, *[row_major] * 9),
        applies=lambda node: False,
        storage=lambda node: weights.storage_of(node)._replace(reads=True),
        may_overwrite_addend=weights.may_overwrite_addend,
    ),
    _writes_image("sliding", "conv", _sliding, _IMAGE_AND_FILTERS, applies=_slides),
    _writes_image("winograd", "conv", _by_winograd, _IMAGE_AND_FILTERS, applies=suits_winograd),
    _writes_image("conv", "conv", _unpacked, (picture, row_major), applies=_is_ungrouped),
    _writes_image("grouped_conv", "conv", _unpacked, _IMAGE_AND_FILTERS),
    _writes_image(
        "winograd_input_grad",
        "conv_input_grad",
        _by_winograd,
        _IMAGE_AND_FILTERS,
        applies=suits_winograd,
    ),
    _writes_image("conv_input_grad", "conv_input_grad", _unpacked, _IMAGE_AND_FILTERS),
    Kernel(
        "winograd_weight_grad",
        "conv_weight_grad",
        _by_winograd,
        (channels_last, channels_last),
        applies=suits_winograd,
    ),
    Kernel(
        "conv_weight_grad",
        "conv_weight_grad",
        _unpacked,
        (channels_last, picture),
        applies=_is_ungrouped,
    ),
    Kernel("grouped_weight_grad", "conv_weight_grad", _unpacked, (channels_last, channels_last)),
)
