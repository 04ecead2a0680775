"""Operators that are replayed, but whose shapes are known, so that sizes stay symbolic."""

from __future__ import annotations

from typing import Any

from sot_compiler.ir import Node, broadcast_shapes, opaque, require
from sot_core.ops.rules.arguments import axes_of, axis_of, integer, resized
from sot_core.ops.rules.table import lowers
from sot_core.sir.graph import leaves


@lowers(
    """sort argsort erfinv lgamma digamma logit i0 i1 sinc angle conj real imag signbit
    F.rrelu F.alpha_dropout F.gumbel_softmax rand_like randn_like
    incubate.softmax_mask_fuse_upper_triangle"""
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


@lowers("topk")
def topk(x: Node, k: Any, axis: Any = None, largest: bool = True, sorted: bool = True) -> Any:
    axis = axis_of(-1 if axis is None else axis, x.ndim)
    require(0 < integer(k) <= x.shape[axis], "k is out of range")
    shape = resized(x.shape, axis, k)
    return opaque(shape, x.dtype), opaque(shape, "int64")


@lowers("multinomial")
def multinomial(x: Node, num_samples: Any = 1, replacement: bool = False) -> Node:
    return opaque([*x.shape[:-1], integer(num_samples)], "int64", is_fallible=True)
