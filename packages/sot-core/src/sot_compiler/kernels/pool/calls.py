"""Poolings: 2-D, on images of shape NCHW that are laid out channels-last."""

from __future__ import annotations

from sot_compiler.kernels.calls import Code, Operand, Size, call, typed
from sot_compiler.kernels.conv.calls import Stepping, window_axes


def pool(
    dtype: str, kind: str, out: Operand, x: Operand, size: tuple[Size, Size], window: Stepping
) -> Code:
    """``kind`` is "max" or "sum"."""
    fields = {"x": x.data, "y": out.data, "is_narrow": x.is_narrow or None}
    return _pool(dtype, kind, fields | window_axes(x, out, size, window), x)


def pool_grad(
    dtype: str,
    kind: str,
    dx: Operand,
    dy: Operand,
    x: Operand | None,
    size: tuple[Size, Size],
    window: Stepping,
) -> Code:
    """Overwrites ``dx``. Only the kind "max" reads ``x``."""
    fields = {"x": x and x.data, "y": dy.data, "dx": dx.data, **window_axes(dx, dy, size, window)}
    return _pool(dtype, kind, fields, dx)


def _pool(dtype: str, kind: str, fields: dict[str, object], image: Operand) -> Code:
    head = {"kind": f"SOT_POOL_{kind.upper()}", "batch": image.shape[0], "channels": image.shape[1]}
    return call(typed("pool/pooling", dtype), "sot_pooling", head | fields)
