"""Poolings: 2-D, on images of shape NCHW that are laid out channels-last."""

from __future__ import annotations

from sot_compiler.kernels.calls import (
    Code,
    Operand,
    Size,
    call,
    typed,
)
from sot_compiler.kernels.conv.calls import Window, window_axes

_POOL_KINDS = ("max", "sum", "avg", "avg_padded")


def pool(
    dtype: str, kind: str, out: Operand, x: Operand, size: tuple[Size, Size] | None, window: Window
) -> Code:
    """``kind`` is max, sum, avg, or avg_padded, which counts the padding. No size: adaptive."""
    return _pool(dtype, kind, x, out, size, window, {"x": x.data})


def pool_grad(
    dtype: str,
    kind: str,
    dx: Operand,
    dy: Operand,
    x: Operand | None,
    size: tuple[Size, Size] | None,
    window: Window,
) -> Code:
    """Overwrites ``dx``. Only the kind max reads ``x``."""
    return _pool(dtype, kind, dx, dy, size, window, {"dx": dx.data, "x": x and x.data})


def _pool(
    dtype: str,
    kind: str,
    x: Operand,
    y: Operand,
    size: tuple[Size, Size] | None,
    window: Window,
    inputs: dict[str, object],
) -> Code:
    if kind not in _POOL_KINDS:
        raise ValueError(f"a pooling is one of {', '.join(_POOL_KINDS)}, not {kind!r}")
    fields = {"kind": f"SOT_POOL_{kind.upper()}", "batch": x.shape[0], "channels": x.shape[1]}
    axes = window_axes(x, y, size or (0, 0), window)
    return call(
        typed("pool/pooling", dtype), "sot_pooling", {**fields, **inputs, "y": y.data, **axes}
    )
