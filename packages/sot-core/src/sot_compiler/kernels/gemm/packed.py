"""Writes the calls that pack a matrix, and those that read one. packed.h has the layout."""

from __future__ import annotations

from typing import NamedTuple

from sot_compiler.kernels.calls import NO_EPILOGUE, Code, Epilogue, Operand, Size, call, storage
from sot_compiler.kernels.routines import Routine

GROUP = 16


class Format(NamedTuple):
    """How a column of weights is stored, and what it is multiplied with."""

    rows: int
    """So many rows take so many ``words``."""
    words: int
    multiplier: str
    activations: str | None = None
    """The arithmetic to which its kernel can round the other operand."""
    header: int = 0
    """The words before its first row."""


FORMATS = {
    "float32": Format(1, 1, "gemm/packed"),
    "bfloat16": Format(2, 1, "gemm/packed", "bfloat16"),
    "bytes": Format(4, 1, "gemm/packed", "int8", header=2),
    "int8": Format(32, 9, "gemm/quantized", "int8"),
    "int4": Format(32, 5, "gemm/quantized", "int8"),
}


class Packed(NamedTuple):
    """A packed matrix, as a kernel's operand."""

    pointer: str
    format: str = "float32"
    rounds: bool = False
    """Whether the other operand may be rounded to the format's ``activations``."""
    factors: str | None = None
    """Points to what each row was divided by. The kernel multiplies the other operand by them."""
    wide: str | None = None
    """Points to the matrix in bfloat16, if the other operand is to be centred."""

    @property
    def multiplier(self) -> Routine:
        if self.wide:
            return Routine("gemm/centred", (), (multiplier(self.format), multiplier("bfloat16")))
        return multiplier(self.format)

    def fields(self) -> dict[str, object]:
        rounding = "SOT_MAY_ROUND" if self.rounds else None
        return {"rounding": rounding, "factors": self.factors, "wide": self.wide}


def packed_shape(weights: str, rows: int, columns: int) -> tuple[int, int, int]:
    """In 32-bit words."""
    how = FORMATS[weights]
    return -(-columns // GROUP), how.header + -(-rows // how.rows) * how.words, GROUP


def multiplier(weights: str) -> Routine:
    return Routine(FORMATS[weights].multiplier, (weights,))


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


def packed_matmul(out: Operand, a: Operand, b: Packed, epilogue: Epilogue = NO_EPILOGUE) -> Code:
    """``out[m, n] = epilogue(a[m, k] @ b)``. The rows of both are contiguous."""
    return call(b.multiplier, "sot_product", product_fields(out, a, b, epilogue))


def product_fields(out: Operand, a: Operand, b: Packed, epilogue: Epilogue) -> dict[str, object]:
    return {
        "m": out.shape[0],
        "n": out.shape[1],
        "k": a.shape[1],
        "a": {"data": a.data, "row": a.word_strides[0], "column": 1},
        "b": {"data": f"(void *)({b.pointer})"},
        "c": {"data": out.data, "row": out.word_strides[0], "column": 1},
        "epilogue": epilogue.fields(),
        "narrow": storage(a, out),
        **b.fields(),
    }
