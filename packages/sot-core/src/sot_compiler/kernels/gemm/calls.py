"""Writes products of matrices in C."""

from __future__ import annotations

from dataclasses import replace

from sot_compiler.kernels.calls import (
    ITEM_SIZES,
    NO_EPILOGUE,
    Axis,
    Code,
    Epilogue,
    Operand,
    Size,
    call,
    merged,
    offsets_in_loops,
    product,
    typed,
)
from sot_compiler.kernels.gemm.packed import multiplier
from sot_compiler.kernels.routines import Routine

_BATCH_RANK = 3  # SOT_BATCH_RANK
# Dot products beat transposing b if the rows or columns are few, and the sums long beside them.
_FEW_LINES = 16
_TERMS_PER_LINE = 8
# Below these, a product needs neither blocks nor threads, and their code need not be built.
_SMALL_BYTES = 256 << 10
_SMALL_MULTIPLICATIONS = 400_000


def matmul(
    dtype: str,
    out: Operand,
    a: Operand,
    b: Operand,
    epilogue: Epilogue = NO_EPILOGUE,
    arithmetic: str | None = None,
) -> Code:
    """``out[..., m, n] = epilogue(a[..., m, k] @ b[..., k, n])``.

    ``a`` and ``b`` may have any strides; the rows of ``out`` are contiguous. With an
    ``arithmetic``, which is bfloat16, it rounds operands whose rows or columns are contiguous.
    """
    if out.strides[-1] != 1 and out.shape[-1] != 1:
        raise ValueError(f"matmul writes contiguous rows, not strides {out.strides}")
    *batch_sizes, m, n = out.shape
    k = a.shape[-1]
    is_column = n == 1 and m != 1 and a.strides[-2] == out.strides[-2] == 1
    if is_column and not epilogue.has_columns:  # As a row, it fills whole vectors.
        return matmul(dtype, out.transposed, b.transposed, a.transposed, epilogue)
    rows: Axis = (m, a.strides[-2], 0, out.strides[-2])
    strides = (broadcast_strides(operand)[:-2] for operand in (a, b, out))
    batch = merged([*zip(batch_sizes, *strides), rows])
    if m != 1 or (batch and batch[-1][2] == 0):
        rows = batch.pop()  # Together with the batch axes over which b stays the same.
    m, a_row, _, out_row = rows
    loops, offsets = offsets_in_loops(batch[:-_BATCH_RANK], 3)
    real = "float" if dtype == "float32" else "double"
    a_data, b_data, out_data = (
        f"({real} *)({operand.pointer}){offset}" for operand, offset in zip((a, b, out), offsets)
    )
    if epilogue.addend:
        epilogue = replace(epilogue, addend=f"({real} *)({epilogue.addend}){offsets[2]}")
    b_row, b_column = b.strides[-2], 1 if n == 1 else b.strides[-1]
    arguments = {
        "m": m,
        "n": n,
        "k": k,
        "epilogue": epilogue.fields(),
        "a": {"data": a_data, "row": a_row, "column": a.strides[-1]},
        "b": {"data": b_data, "row": b_row, "column": b_column},
        "c": {"data": out_data, "row": out_row, "column": 1},
    }

    if arithmetic and 1 in (a_row, a.strides[-1]) and 1 in (b_row, b_column):
        batch = batch[-_BATCH_RANK:]
        fields = {"product": arguments, "batch_rank": len(batch), "batch": batch}
        rounding = call(narrow_product(arithmetic), "sot_gemm", fields)
        return Code(loops + rounding.code, rounding.routines)
    by_dots = a.strides[-1] == 1 and b_row == 1 and _suits_dot_products(m, n, k, b_column)
    inner = typed("gemm/dot" if by_dots else "gemm/tile", dtype)
    is_small = _at_most(product(k, b_column if by_dots else b_row, ITEM_SIZES[dtype]), _SMALL_BYTES)
    is_small &= _at_most(product(m, n, k), _SMALL_MULTIPLICATIONS)
    in_place = by_dots or (is_small and b_column == 1)
    if is_small and in_place and not batch:
        return call(inner, "sot_product", arguments)
    batch = batch[-_BATCH_RANK:]
    fields = {"product": arguments, "multiply": inner.name, "in_place": in_place}
    fields |= {"batch_rank": len(batch), "batch": batch}
    blocked = call(typed("gemm/gemm", dtype), "sot_gemm", fields, inner)
    return Code(loops + blocked.code, blocked.routines)


def narrow_product(arithmetic: str) -> Routine:
    return Routine("gemm/narrow", (arithmetic,), (multiplier(arithmetic),))


def broadcast_strides(operand: Operand) -> list[Size]:
    return [0 if size == 1 else stride for size, stride in zip(operand.shape, operand.strides)]


def _at_most(size: Size, limit: int) -> bool:
    return isinstance(size, int) and size <= limit


def _suits_dot_products(m: Size, n: Size, k: Size, b_column: Size) -> bool:
    if b_column == 1 and n != 1:
        return False
    most = min(k // _TERMS_PER_LINE, _FEW_LINES) if isinstance(k, int) else _FEW_LINES // 4
    return _at_most(m, most) or _at_most(n, most // 2)
