"""Rewrites convolutions with frozen filters so that their images take less traffic."""

from __future__ import annotations

from collections.abc import Sequence

from sot_compiler import ir
from sot_compiler.ir import Node, Users, Window, rewrite, same_shape, sizes_of, topological
from sot_compiler.ir.symbols import estimate, same
from sot_compiler.kernels.conv import Depthwise
from sot_compiler.passes.epilogues import activation_of, epilogue_of, with_epilogue
from sot_compiler.passes.packing import frozen_nodes

_POINTWISE = Window((1, 1), (1, 1), (0, 0))
_FITS_THE_CACHE = 1 << 16


def upsample_by_products(roots: Sequence[Node]) -> list[Node]:
    """A transposed convolution whose windows only touch is a pointwise one, and a shuffle.

    With windows of 2 by 2, each pixel gives four times the channels, which become four pixels.
    """
    frozen = frozen_nodes(roots)
    nodes = (node for node in topological(roots) if node.op == "conv_input_grad")
    return rewrite(roots, {node: _upsampled(node) for node in nodes if _tiles(node, frozen)})


def _tiles(node: Node, frozen: set[Node]) -> bool:
    (x, *rest), (size, stride, padding, dilation) = node.inputs, node.attrs["window"]
    if not frozen.issuperset(rest) or "addend" in epilogue_of(node):
        return False
    covered = [side * step for side, step in zip(x.shape[2:], stride)]
    is_plain = same_shape((*size, *padding, *dilation), (*stride, 0, 0, 1, 1))
    return is_plain and same(node.attrs["groups"], 1) and same_shape(covered, node.shape[2:])


def _upsampled(node: Node) -> Node:
    x, weight = node.inputs[:2]
    (batch, _, height, width), (inputs, outputs, down, across) = x.shape, sizes_of(weight)
    filters = down * across * outputs
    weight = ir.reshape(ir.permute(weight, [2, 3, 1, 0]), [filters, inputs, 1, 1])
    steps = {
        name: ir.reshape(ir.broadcast(vector, [down * across, outputs]), [filters])
        for name, vector in epilogue_of(node).items()
    }
    with ir.attributed_to(node.origin):
        product = ir.conv(x, weight, _POINTWISE, 1, (height, width))
    pixels = ir.permute(
        with_epilogue(product, product.inputs, steps, **activation_of(node)), [0, 2, 3, 1]
    )
    rows = ir.permute(
        ir.reshape(pixels, [batch, height, width, down, across * outputs]), [0, 1, 3, 2, 4]
    )
    return ir.permute(ir.reshape(rows, [batch, *node.shape[2:], outputs]), [0, 3, 1, 2])


def fuse_separable(roots: Sequence[Node]) -> list[Node]:
    """Joins a depthwise convolution to the pointwise one that alone reads it. Both are packed."""
    users, fused = Users(roots), {}
    for first in users.nodes:
        if first.attrs.get("packed_for") != "packed_sliding" or "addend" in epilogue_of(first):
            continue
        second = users.only(first)
        if second is None or estimate(first.shape) <= _FITS_THE_CACHE:
            continue
        if not _is_pointwise(second) or second.inputs[0] is not first:
            continue
        depthwise = Depthwise(first.attrs["window"], (*epilogue_of(first),), activation_of(first))
        inputs = *first.inputs, *second.inputs[1:]
        fused[second] = second.with_inputs(inputs, packed_for="separable", depthwise=depthwise)
    return rewrite(roots, fused)


def _is_pointwise(node: Node) -> bool:
    if node.attrs.get("packed_for") != "packed_conv":
        return False
    window = node.attrs["window"]
    is_plain = same_shape((*window.size, *window.stride, *window.padding), (1, 1, 1, 1, 0, 0))
    return is_plain and same_shape(node.shape[2:], node.inputs[0].shape[2:])
