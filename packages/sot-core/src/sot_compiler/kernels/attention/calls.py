"""Writes attention in C."""

from __future__ import annotations

from sot_compiler.kernels.calls import (
    Code,
    Operand,
    call,
    typed,
)
from sot_compiler.kernels.gemm.calls import FEW_LINES, at_most, broadcast_strides


def attention(
    out: Operand,
    stats: str | None,
    q: Operand,
    k: Operand,
    v: Operand,
    mask: Operand | None,
    scale: float | str,
    causal: bool,
) -> Code:
    """``out = softmax(q @ k^T * scale + mask) @ v``, in float32, on ``[batch, head, row, depth]``.

    ``k`` and ``v`` may have fewer heads than ``q``. If ``causal``, query ``i`` sees the keys up to
    ``i``. ``stats`` points to two floats for each query, which ``attention_grad`` needs.
    """
    return _attention({"out": out, "q": q, "k": k, "v": v}, stats, mask, scale, causal)


def attention_grad(
    dq: Operand,
    dk: Operand,
    dv: Operand,
    dout: Operand,
    out: Operand,
    stats: str,
    q: Operand,
    k: Operand,
    v: Operand,
    mask: Operand | None,
    scale: float | str,
    causal: bool,
) -> Code:
    """Overwrites ``dq``, ``dk`` and ``dv`` with the gradients of ``attention``."""
    operands = {"dq": dq, "dk": dk, "dv": dv, "dout": dout, "out": out, "q": q, "k": k, "v": v}
    return _attention(operands, stats, mask, scale, causal)


def _attention(
    operands: dict[str, Operand],
    stats: str | None,
    mask: Operand | None,
    scale: float | str,
    causal: bool,
) -> Code:
    for name, operand in operands.items():
        if operand.strides[-1] != 1 and operand.shape[-1] != 1:
            raise ValueError(f"attention needs contiguous rows, but {name} has {operand.strides}")
    fields: dict[str, object] = {"scale": scale, "causal": causal}
    fields |= zip(("batch", "heads", "queries", "depth"), operands["q"].shape)
    fields |= zip(("key_heads", "keys", "value_depth"), operands["v"].shape[1:])
    fields["stats"] = stats and f"(float *)({stats})"
    for name, operand in (operands | ({"mask": mask} if mask else {})).items():
        fields[name] = (operand.data, *broadcast_strides(operand))
    variants = ("backward",) if "dout" in operands else ()
    routine = typed(
        "attention/attention", "float32", typed("gemm/tile", "float32"), variants=variants
    )
    (*_, queries, depth), keys = operands["q"].shape, operands["k"].shape[2]
    if variants or not at_most(queries, 2) or at_most(keys, FEW_LINES) or at_most(depth, 15):
        return call(routine, "sot_attention", fields)
    dot = typed("gemm/dot", "float32")
    return call(routine, "sot_attention", fields | {"dot": dot.name}, dot)
