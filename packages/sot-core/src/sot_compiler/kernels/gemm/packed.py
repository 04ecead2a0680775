"""Writes the calls that pack a matrix, and those that read one. packed.h has the layout."""

from __future__ import annotations

from sot_compiler.kernels.calls import NO_EPILOGUE, Code, Epilogue, Operand, Size, call
from sot_compiler.kernels.routines import Routine

GROUP, BLOCK = 16, 32
BLOCK_WORDS = {"float32": 32, "bfloat16": 16, "int8": 9, "int4": 5}
"""For each format, the words that ``BLOCK`` rows of a column take."""
_QUANTIZED = ("int8", "int4")


def packed_shape(weights: str, rows: int, columns: int) -> tuple[int, int, int]:
    """In 32-bit words."""
    whole = BLOCK if weights in _QUANTIZED else BLOCK // BLOCK_WORDS[weights]
    return -(-columns // GROUP), -(-rows // whole) * (whole * BLOCK_WORDS[weights] // BLOCK), GROUP


def multiplier(weights: str) -> Routine:
    return Routine("gemm/quantized" if weights in _QUANTIZED else "gemm/packed", (weights,))


def pack(weights: str, out: str, x: Operand) -> Code:
    """``x`` is a matrix or a stack of them, with any strides."""
    items, item = (x.shape[0], x.strides[0]) if len(x.shape) == 3 else (1, 0)
    fields = {"out": out, "items": items, "k": x.shape[-2], "n": x.shape[-1], "item": item}
    matrix = {"data": x.data, "row": x.strides[-2], "column": x.strides[-1]}
    return call(Routine("gemm/pack", (weights,)), "sot_packing", fields | {"in": matrix})


def unpack(weights: str, out: str, packed: str, indices: str | None, count: Size, k: Size) -> Code:
    """``out[count, k]`` is those columns, or the first ones."""
    fields = {"out": out, "packed": packed, "indices": indices, "count": count, "k": k}
    return call(Routine("gemm/unpack", (weights,)), "sot_columns", fields)


def packed_matmul(
    weights: str, out: Operand, a: Operand, packed: str, epilogue: Epilogue = NO_EPILOGUE
) -> Code:
    """``out[m, n] = epilogue(a[m, k] @ packed)``. The rows of both are contiguous."""
    fields = {
        "m": out.shape[0],
        "n": out.shape[1],
        "k": a.shape[1],
        "a": {"data": a.data, "row": a.strides[0], "column": 1},
        "b": {"data": f"(void *)({packed})"},
        "c": {"data": out.data, "row": out.strides[0], "column": 1},
        "epilogue": epilogue.fields(),
    }
    return call(multiplier(weights), "sot_product", fields)
