"""Chooses the arithmetic of each product, convolution and attention under ``precision=``.

It sets their attribute ``arithmetic``. The kernels round their operands themselves, a band at a
time, so no other pass needs to know.
"""

from __future__ import annotations

from collections.abc import Sequence

from sot_compiler.ir import Kind, Node, Users, rewrite, sizes_of
from sot_compiler.ir.symbols import estimate, hint
from sot_compiler.kernels.conv import suits_winograd
from sot_compiler.options import Options
from sot_compiler.passes.packing import frozen_nodes

# Rounding an operand pays only if each of its elements is then multiplied often enough.
_FEWEST_TERMS, _FEWEST_COLUMNS, _FEWEST_ROWS = 16, 16, 32
_FEWEST_TERMS_FOR_INT8 = 32
_FEWEST_WEIGHTS_TO_BEAT_BFLOAT16 = 4096
"""Finding each row's grid takes as long as so many multiplications save."""
_MOST_TERMS_FOR_INT8 = 1 << 16
"""More could overflow a sum of 32 bits."""
_FEWEST_CHANNELS_FOR_INT8 = 8
"""A network's first layer takes differences of pixels, which magnifies their rounding."""
_FEWEST_PIXELS_TO_CENTRE = 128
# Winograd's method saves more than bfloat16 does, unless its fourfold filters serve few pixels.
_MANY_PIXELS, _MANY_CHANNELS = 400, 48


def choose_arithmetic(roots: Sequence[Node], options: Options) -> list[Node]:
    users, frozen, chosen = Users(roots), frozen_nodes(roots), {}
    for node in users.nodes:
        # Attention's gradient computes the scores again, and they have to match its statistics.
        has_gradient = node.op == "attention" and len(users[node]) > 1
        if node.dtype != "float32" or node in frozen or has_gradient:
            continue
        has_frozen_weights = _packs(node) and node.inputs[1] in frozen
        if options.precision == "int8" and has_frozen_weights and _suits_int8(node, options):
            how = {"centred": True} if _follows_depthwise(node) else {}
            chosen[node] = node.with_inputs(node.inputs, arithmetic="int8", **how)
        elif options.has_bfloat16 and _suits_bfloat16(node, has_frozen_weights):
            chosen[node] = node.with_inputs(node.inputs, arithmetic="bfloat16")
    return rewrite(roots, chosen)


def _packs(node: Node) -> bool:
    if node.op == "conv":
        return hint(node.attrs["groups"]) == 1
    return node.op == "matmul" and node.ndim == 2


def _product_of(node: Node) -> tuple[int, int, int]:
    """The rows, terms and columns of a product, or of a convolution's forward pass."""
    if node.op == "matmul":
        return (
            estimate(node.shape[-2:-1]),
            estimate(node.inputs[0].shape[-1:]),
            hint(node.shape[-1]),
        )
    result = node if node.op == "conv" else node.inputs[0]
    filters = node if node.op == "conv_weight_grad" else node.inputs[1]
    pixels = estimate([result.shape[0], *result.shape[2:]])
    return pixels, estimate(filters.shape[1:]), hint(filters.shape[0])


def _gains(node: Node) -> bool:
    _, terms, columns = _product_of(node)
    return terms >= _FEWEST_TERMS and columns >= _FEWEST_COLUMNS


def _suits_int8(node: Node, options: Options) -> bool:
    if node.op == "conv" and sizes_of(node.inputs[1])[1] < _FEWEST_CHANNELS_FOR_INT8:
        return False
    _, terms, columns = _product_of(node)
    if options.has_bfloat16 and terms * columns < _FEWEST_WEIGHTS_TO_BEAT_BFLOAT16:
        return False
    return _gains(node) and _FEWEST_TERMS_FOR_INT8 <= terms <= _MOST_TERMS_FOR_INT8


def _follows_depthwise(node: Node) -> bool:
    """Whether it is a pointwise convolution of many pixels, with only elementwise work between."""
    if node.op != "conv" or sizes_of(node.inputs[1])[2:] != (1, 1):
        return False
    source = node.inputs[0]
    while source.kind is Kind.ELEMENTWISE:
        source = next((x for x in source.inputs if x.op != "broadcast"), source.inputs[0])
    is_depthwise = source.op == "conv" and sizes_of(source.inputs[1])[1] == 1
    return is_depthwise and estimate(node.shape[2:]) >= _FEWEST_PIXELS_TO_CENTRE


def _suits_bfloat16(node: Node, has_frozen_weights: bool) -> bool:
    if node.op == "attention":
        return sizes_of(node.inputs[0])[3] >= _FEWEST_TERMS
    if node.op not in ("matmul", "conv", "conv_input_grad", "conv_weight_grad") or not _gains(node):
        return False
    rows, terms, columns = _product_of(node)
    if node.op != "matmul" and hint(node.attrs["groups"]) > 1:
        return False
    if node.op != "matmul" and suits_winograd(node, has_frozen_weights):
        is_large = rows >= _MANY_PIXELS and min(terms // 9, columns) >= _MANY_CHANNELS
        return has_frozen_weights and not is_large
    return has_frozen_weights or min(rows, terms, columns) >= _FEWEST_ROWS
