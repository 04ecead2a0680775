"""Operators that are replayed, but whose shapes are known, so that sizes stay symbolic."""

from __future__ import annotations

import functools
import math
from typing import Any

from sot_compiler.ir import Node, broadcast_shapes, opaque, require
from sot_core.ops.rules.arguments import axes_of, axis_of, integer, integers, per_axis, resized
from sot_core.ops.rules.table import lowers
from sot_core.sir.graph import leaves


@lowers(
    """erfinv lgamma digamma logit i0 i1 sinc angle conj real imag signbit
    F.rrelu F.alpha_dropout F.gumbel_softmax rand_like randn_like
    fft.fftshift fft.ifftshift _C_ops.real _C_ops.imag incubate.softmax_mask_fuse_upper_triangle"""
)
def same_shape(x: Node, *options: Any, **keywords: Any) -> Node:
    require(not any(isinstance(leaf, Node) for leaf in leaves((options, keywords))), "more tensors")
    return opaque(x.shape, x.dtype)


@lowers("fmax fmin hypot logaddexp heaviside isclose nextafter complex")
def broadcast_shape(x: Node, y: Node, *options: Any, **keywords: Any) -> Node:
    return opaque(broadcast_shapes(x.shape, y.shape), x.dtype)


lowers("bernoulli")(lambda x: opaque(x.shape, x.dtype, is_fallible=True))
lowers("equal_all allclose")(lambda x, y, *options, **keywords: opaque((), "bool"))


@lowers("cumprod")
def cumprod(x: Node, dim: Any) -> Node:
    axis_of(dim, x.ndim)
    return opaque(x.shape, x.dtype)


@lowers("nanmean")
def nanmean(x: Node, axis: Any = None, keepdim: bool = False) -> Node:
    axes = axes_of(axis, x.ndim)
    shape = [
        1 if each in axes else n for each, n in enumerate(x.shape) if keepdim or each not in axes
    ]
    return opaque(shape, x.dtype)


@lowers("metric.accuracy")
def accuracy(x: Node, label: Node, k: int = 1, correct: None = None, total: None = None) -> Node:
    require(x.ndim == 2 and 0 < k <= x.shape[1] and label.size == x.shape[0], "the shapes differ")
    return opaque((), "float32", is_fallible=True)


def _transform(kind: str, x: Node, sizes: Any, axes: Any) -> Node:
    """``kind`` says what becomes of the last axis: "same", "halved" or "doubled"."""
    sizes = None if sizes is None else integers(sizes)
    if axes is None:
        axes = range(-len(sizes or x.shape), 0)
    axes, shape = [axis_of(axis, x.ndim) for axis in integers(axes, "an axis")], list(x.shape)
    for axis, size in zip(axes, sizes or ()):
        shape[axis] = size
    if kind == "halved":
        shape[axes[-1]] = shape[axes[-1]] // 2 + 1
    elif kind == "doubled" and sizes is None:
        shape[axes[-1]] = 2 * (shape[axes[-1]] - 1)
    require(x.size > 0 and all(size > 0 for size in shape), "nothing is transformed")
    return opaque(shape, x.dtype)


def _transforms(name: str, kind: str) -> None:
    along = functools.partial(_transform, kind)
    lowers(f"fft.{name}")(lambda x, n=None, axis=-1, norm=None: along(x, n, axis))
    lowers(f"fft.{name}2")(lambda x, s=None, axes=(-2, -1), norm=None: along(x, s, axes))
    lowers(f"fft.{name}n")(lambda x, s=None, axes=None, norm=None: along(x, s, axes))


for _name, _kind in {
    "fft": "same", "ifft": "same", "rfft": "halved", "ihfft": "halved", "irfft": "doubled",
    "hfft": "doubled",
}.items():  # fmt: skip
    _transforms(_name, _kind)


@lowers("_C_ops.fft_r2c")
def real_transform(x: Node, axes: Any, norm: str, is_forward: bool, is_halved: bool) -> Node:
    return _transform("halved" if is_halved else "same", x, None, axes)


def _frames(length: Any, size: Any, step: Any) -> Any:
    require(0 < integer(size) <= length and integer(step) > 0, "the frames do not fit")
    return (length - size) // step + 1


@lowers("signal.frame")
def frame(x: Node, frame_length: int, hop_length: int, axis: int = -1) -> Node:
    count = _frames(x.shape[axis], frame_length, hop_length)
    if axis == 0:
        return opaque((count, frame_length, *x.shape[1:]), x.dtype)
    return opaque((*x.shape[:-1], frame_length, count), x.dtype)


@lowers("signal.stft")
def stft(
    x: Node,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Node | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool = True,
) -> Node:
    length = x.shape[-1]
    require(not center or n_fft // 2 < length, "the padding is wider than the signal")
    padded = length + 2 * (n_fft // 2) if center else length
    count = _frames(padded, n_fft, n_fft // 4 if hop_length is None else hop_length)
    bins = n_fft if onesided is not None and not onesided else n_fft // 2 + 1
    return opaque((*x.shape[:-1], bins, count), x.dtype)


@lowers("signal.istft")
def istft(
    x: Node,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Node | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool = True,
    length: int | None = None,
    return_complex: bool = False,
) -> Node:
    whole = n_fft + (n_fft // 4 if hop_length is None else hop_length) * (x.shape[-1] - 1)
    margin = n_fft // 2 if center else 0
    require(length is None or 0 < length <= whole - margin, "the signal is too short")
    size = whole - 2 * margin if length is None else length
    return opaque((*x.shape[:-2], size), x.dtype, is_fallible=True)


@lowers("unfold")
def windows_along(x: Node, axis: int, size: int, step: int) -> Node:
    axis = axis_of(axis, x.ndim)
    return opaque((*resized(x.shape, axis, _frames(x.shape[axis], size, step)), size), x.dtype)


@lowers("F.fold")
def fold(
    x: Node,
    output_sizes: Any,
    kernel_sizes: Any,
    strides: Any = 1,
    paddings: Any = 0,
    dilations: Any = 1,
) -> Node:
    plane = (integers(output_sizes) * 2)[:2]
    channels = x.shape[1] // math.prod(per_axis(kernel_sizes, 2))
    # Paddle checks that the patches cover the plane.
    return opaque((x.shape[0], channels, *plane), x.dtype, is_fallible=True)
