"""Primitives that combine the elements along some axes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from sot_compiler import ir
from sot_compiler.ir.nodes import (
    Kind,
    Node,
    Rule,
    define,
    no_gradient,
    sizes_of,
)


def reduce(op: str, x: Node, axes: Iterable[int], *, keepdim: bool = True) -> Node:
    """The node itself keeps the axes, with size 1.

    ``max`` and ``min`` pass NaN on, and on bool are "any" and "all". ``argmax`` and ``argmin``
    take one axis, and give the first extreme as int64.
    """
    axes = tuple(sorted(axes))
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    dtype = "int64" if op.startswith("arg") else x.dtype
    result = Node(op, (x,), shape, dtype, axes=axes) if axes else x
    kept = [size for axis, size in enumerate(shape) if keepdim or axis not in axes]
    return ir.reshape(result, kept)


def cumsum(x: Node, axis: int) -> Node:
    return Node("cumsum", (x,), x.shape, x.dtype, axis=axis)


def _fits(y: Node, x: Node) -> bool:
    kept = (1 if axis in y.attrs["axes"] else size for axis, size in enumerate(sizes_of(x)))
    return sizes_of(y) == tuple(kept)


def _extreme_gradient(g: Node, y: Node, x: Node) -> list[Node]:
    """Ties share the gradient."""
    is_extreme = ir.cast(x.eq(y), x.dtype)
    return [is_extreme * (g / reduce("sum", is_extreme, y.attrs["axes"]))]


def _sums_from_the_end(g: Node, y: Node, x: Node) -> list[Node]:
    axis = y.attrs["axis"]
    return [ir.flip(cumsum(ir.flip(g, [axis]), axis), [axis])]


def _reduction(name: str, gradient: Rule, **more: Any) -> None:
    define(name, Kind.REDUCTION, _fits, gradient, cost=2, **more)


_reduction("sum", lambda g, y, x: [ir.broadcast(g, x.shape)], combines="add", takes_empty=True)
_reduction("prod", lambda g, y, x: [g * y * (1 / x)], combines="mul")
_reduction("max", _extreme_gradient, combines="maximum")
_reduction("min", _extreme_gradient, combines="minimum")
_reduction("argmax", no_gradient)
_reduction("argmin", no_gradient)
define(
    "cumsum",
    Kind.CUMULATIVE,
    lambda y, x: sizes_of(y) == sizes_of(x),
    _sums_from_the_end,
    cost=2,
    combines="add",
)
