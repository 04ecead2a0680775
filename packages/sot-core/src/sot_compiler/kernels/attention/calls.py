"""Writes attention in C. All operands are float32, as [batch, head, row, column]."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from sot_compiler.kernels.calls import Code, Operand, call, product, typed
from sot_compiler.kernels.gemm.calls import broadcast_strides
from sot_compiler.kernels.gemm.packed import multiplier


class Scores(NamedTuple):
    """``(q @ k^T * scale if keep else 0) + mask``. ``k`` may have fewer heads than ``q``."""

    q: Operand
    k: Operand
    scale: float | str
    mask: Operand | None = None
    keep: Operand | None = None
    causal: bool = False
    evens_masked_rows: bool = True


def attention(
    out: Operand, stats: str, scores: Scores, v: Operand, arithmetic: str | None = None
) -> Code:
    """``out = softmax(scores) @ v``. ``stats`` gets two floats for each query, for the gradient."""
    by_query = {"out": out, "q": scores.q, "mask": scores.mask, "keep": scores.keep}
    (_, heads, queries, _), key_heads = scores.q.shape, scores.k.shape[1]
    is_grouped = isinstance(heads, int) and isinstance(key_heads, int) and heads > key_heads
    if queries == 1 and is_grouped and not scores.causal:  # Then each key is read only once.
        group = int(heads) // int(key_heads)
        by_query = {name: x and _heads_as_rows(x, group) for name, x in by_query.items()}
    routine = typed("attention/attention", "float32", typed("gemm/tile", "float32"))
    if arithmetic and queries != 1:
        routine = typed(
            "attention/attention", "float32", multiplier(arithmetic), variants=(arithmetic,)
        )
    operands = {**by_query, "k": scores.k, "v": v}
    return call(routine, "sot_attention", _fields(operands, stats, scores))


def attention_grad(
    grads: tuple[Operand, ...], dout: Operand, out: Operand, stats: str, scores: Scores, v: Operand
) -> Code:
    """Overwrites ``grads`` with the gradients of ``q``, ``k`` and ``v``."""
    operands = {"q": scores.q, "k": scores.k, "v": v, "mask": scores.mask, "keep": scores.keep}
    operands |= {"out": out, "dout": dout, **dict(zip(("dq", "dk", "dv"), grads))}
    tile = typed("gemm/tile", "float32")
    routine = typed("attention/attention", "float32", tile, variants=("backward",))
    return call(routine, "sot_attention", _fields(operands, stats, scores))


def _heads_as_rows(x: Operand, group: int) -> Operand:
    (batch, heads, _, columns), (by_batch, by_head, _, by_column) = x.shape, x.strides
    shape = batch, int(heads) // group, group, columns
    return Operand(x.pointer, shape, (by_batch, product(group, by_head), by_head, by_column))


def _fields(
    operands: Mapping[str, Operand | None], stats: str, scores: Scores
) -> dict[str, object]:
    given = {name: operand for name, operand in operands.items() if operand}
    fields: dict[str, object] = {"scale": scores.scale, "stats": f"(float *)({stats})"}
    fields |= {"causal": scores.causal, "evens_masked_rows": scores.evens_masked_rows}
    fields |= zip(("batch", "heads", "queries", "depth"), given["q"].shape)
    fields |= zip(("key_heads", "keys", "value_depth"), given["v"].shape[1:])
    for name, operand in given.items():
        if name not in ("mask", "keep") and operand.strides[-1] != 1 and operand.shape[-1] != 1:
            raise ValueError(f"attention needs contiguous rows, but {name} has {operand.strides}")
        fields[name] = (operand.data, *broadcast_strides(operand))
    return fields
