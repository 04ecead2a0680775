"""Convolutions and poolings: 2-D, on images of shape NCHW that are laid out channels-last."""

from __future__ import annotations

from dataclasses import dataclass

from sot_core.backends.native.library.calls import (
    NO_EPILOGUE,
    Call,
    Epilogue,
    Operand,
    Size,
    call,
    product,
    typed,
)
from sot_core.backends.native.library.products import matmul
from sot_core.backends.native.toolchain import Kernel

_POOL_KINDS = ("max", "sum", "avg", "avg_padded")
# With fewer channels, Winograd's transforms cost more than the multiplications that they save.
_WINOGRAD_CHANNELS = 32


@dataclass(frozen=True)
class Window:
    """``padding`` is at the top and the left; the rest follows from the output's shape."""

    stride: tuple[Size, Size] = (1, 1)
    padding: tuple[Size, Size] = (0, 0)
    dilation: tuple[Size, Size] = (1, 1)


def conv(
    dtype: str,
    out: Operand,
    x: Operand,
    weight: Operand,
    window: Window,
    groups: int,
    epilogue: Epilogue = NO_EPILOGUE,
) -> Call:
    """``weight`` is dense OIHW. ``x`` may have any strides."""
    if _is_pointwise(x, weight, out, window, groups):
        return matmul(dtype, _pixels(out), _pixels(x), _transposed(_filters(weight)), epilogue)
    return _conv("forward", dtype, x, weight, out, window, groups, epilogue)


def conv_input_grad(
    dtype: str,
    dx: Operand,
    dy: Operand,
    weight: Operand,
    window: Window,
    groups: int,
    epilogue: Epilogue = NO_EPILOGUE,
) -> Call:
    """Also the forward pass of a transposed convolution, from ``dy`` to ``dx``."""
    if _is_pointwise(dx, weight, dy, window, groups):
        return matmul(dtype, _pixels(dx), _pixels(dy), _filters(weight), epilogue)
    return _conv("input_grad", dtype, dx, weight, dy, window, groups, epilogue)


def conv_weight_grad(
    dtype: str, dweight: Operand, x: Operand, dy: Operand, window: Window, groups: int
) -> Call:
    """``dweight`` is dense OIHW. ``x`` may have any strides."""
    if _is_pointwise(x, dweight, dy, window, groups):
        return matmul(dtype, _filters(dweight), _transposed(_pixels(dy)), _pixels(x))
    return _conv("weight_grad", dtype, x, dweight, dy, window, groups, NO_EPILOGUE)


def _conv(
    direction: str,
    dtype: str,
    x: Operand,
    weight: Operand,
    y: Operand,
    window: Window,
    groups: int,
    epilogue: Epilogue,
) -> Call:
    fields = {
        **{"x": x.data, "weight": weight.data, "y": y.data, "x_stride": x.strides},
        **{"batch": x.shape[0], "in_channels": x.shape[1], "out_channels": y.shape[1]},
        **{"groups": groups, "epilogue": epilogue.fields()},
        **_axes(x, y, weight.shape[2:], window),
    }
    return call(_algorithm(direction, dtype, x, weight, window, groups), "sot_conv", fields)


def _algorithm(
    direction: str, dtype: str, x: Operand, weight: Operand, window: Window, groups: int
) -> Kernel:
    variants = (direction,)
    has_contiguous_channels = x.strides[1] == 1
    if 1 < groups == weight.shape[0] and weight.shape[1] == 1 and has_contiguous_channels:
        return typed("depthwise", dtype, variants=variants)
    indexed_tile = typed("tile", dtype, variants=("indexed",))
    direct = typed("conv", dtype, typed("gemm", dtype), indexed_tile, variants=variants)
    is_plain = (*weight.shape[2:], *window.stride, *window.dilation) == (3, 3, 1, 1, 1, 1)
    is_wide = all(isinstance(size, int) and size >= _WINOGRAD_CHANNELS for size in weight.shape[:2])
    if groups == 1 and is_plain and is_wide and has_contiguous_channels:
        return typed("winograd", dtype, typed("tile", dtype), direct, variants=variants)
    return direct


def _is_pointwise(x: Operand, weight: Operand, y: Operand, window: Window, groups: int) -> bool:
    """Whether the convolution is a plain product of matrices."""
    _, channels, height, width = x.shape
    dense = (product(height, width, channels), 1, product(width, channels), channels)
    # Equal symbolic strides may be spelt differently, so they are taken on trust if the rest agree.
    is_dense = all(
        size == 1 or stride == wanted or (isinstance(wanted, str) and axis != 3)
        for axis, (size, stride, wanted) in enumerate(zip(x.shape, x.strides, dense))
    )
    is_one_to_one = tuple(window.stride) == (1, 1) and tuple(window.padding) == (0, 0)
    is_one_to_one &= tuple(weight.shape[2:]) == (1, 1) and x.shape[2:] == y.shape[2:]
    return groups == 1 and is_one_to_one and is_dense


def _pixels(image: Operand) -> Operand:
    batch, channels, height, width = image.shape
    return Operand(image.pointer, (product(batch, height, width), channels), (channels, 1))


def _filters(weight: Operand) -> Operand:
    return Operand(weight.pointer, weight.shape[:2], (weight.shape[1], 1))


def _transposed(matrix: Operand) -> Operand:
    return Operand(matrix.pointer, matrix.shape[::-1], matrix.strides[::-1])


def _axes(x: Operand, y: Operand, size: tuple[Size, ...], window: Window) -> dict[str, object]:
    axes = zip(x.shape[2:], y.shape[2:], size, window.stride, window.padding, window.dilation)
    return dict(zip(("h", "w"), axes))


def pool(
    dtype: str, kind: str, out: Operand, x: Operand, size: tuple[Size, Size] | None, window: Window
) -> Call:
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
) -> Call:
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
) -> Call:
    if kind not in _POOL_KINDS:
        raise ValueError(f"a pooling is one of {', '.join(_POOL_KINDS)}, not {kind!r}")
    fields = {"kind": f"SOT_POOL_{kind.upper()}", "batch": x.shape[0], "channels": x.shape[1]}
    axes = _axes(x, y, size or (0, 0), window)
    return call(typed("pooling", dtype), "sot_pooling", {**fields, **inputs, "y": y.data, **axes})
