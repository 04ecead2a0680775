"""What the kernels for frozen weights read in their place.

A product's node has attributes for this. ``weights`` is the format that the user asked for,
``arithmetic`` is what both operands may be rounded to, and ``centred`` asks for centred.c.
"""

from __future__ import annotations

from collections.abc import Sequence

from sot_compiler import ir
from sot_compiler.ir import Node
from sot_compiler.kernels.calls import Operand
from sot_compiler.kernels.gemm.packed import FORMATS, Packed, packed_shape
from sot_compiler.kernels.record import WIDE, Storage

_QUICKEST = {"bfloat16": "bfloat16", "int8": "bytes"}


def format_of(node: Node) -> str:
    """The smaller of the user's format and that which suits the arithmetic."""
    weights = node.attrs.get("weights", "float32")
    if weights in ("float32", "bfloat16"):
        return _QUICKEST.get(node.attrs.get("arithmetic", ""), weights)
    return weights


def storage_of(node: Node) -> Storage:
    """Centring is for activations whose level dwarfs their variation, which rounding would lose."""
    if "arithmetic" not in node.attrs or format_of(node) not in _QUICKEST.values():
        return WIDE
    return Storage(reads="centred" not in node.attrs, writes=True)


def may_overwrite_addend(node: Node) -> bool:
    return FORMATS[format_of(node)].multiplier == "gemm/packed"


def pack(matrix: Node, weights: str = "float32") -> Node:
    *items, rows, columns = map(int, matrix.shape)
    return ir.pack(matrix, weights, (*items, *packed_shape(weights, rows, columns)))


def pack_taps(node: Node, taps: Node) -> list[Node]:
    """The operands for weights [tap, channel, column]: all that a ``Packed`` points to."""
    weights, (count, channels, columns) = format_of(node), map(int, taps.shape)
    extras: list[Node] = []
    if weights == "bytes":
        wide = pack(ir.reshape(taps, [count * channels, columns]), "bfloat16")
        taps, factors = _equalized(taps)
        extras = [factors, wide] if node.attrs.get("centred") else [factors]
    if count > 1 and FORMATS[weights].words == 1:  # Each tap starts a word.
        channels += -channels % FORMATS[weights].rows
        taps = ir.pad(taps, [0, 0, 0], [count, channels, columns], [1, 1, 1])
    return [pack(ir.reshape(taps, [count * channels, columns]), weights), *extras]


def _equalized(taps: Node) -> tuple[Node, Node]:
    """Moves part of each channel's size from its weights to its activations.

    All channels share a grid, which one with huge activations or weights would take for itself.
    Moving the square root loses least in trained networks. But weights far below the usual are
    the mark of huge activations, so there it moves nearly all.
    """
    sizes = ir.elementwise("sqrt", ir.reduce("sum", taps * taps, [0, 2]))
    ratios = sizes / (ir.reduce("sum", sizes, [1]) / int(sizes.size) + 1e-30) + 1e-12
    factors = ir.elementwise("minimum", ir.elementwise("sqrt", ratios), 2 * ratios)
    return taps / factors, ir.reshape(factors, [factors.size])


def operand(node: Node, inputs: Sequence[Operand]) -> Packed:
    """From what ``pack_taps`` gave, once it is in memory."""
    weights, (matrix, *extras) = format_of(node), (each.pointer for each in inputs)
    rounds = node.attrs.get("arithmetic", "") == FORMATS[weights].activations
    return Packed(matrix, weights, rounds, *extras)
