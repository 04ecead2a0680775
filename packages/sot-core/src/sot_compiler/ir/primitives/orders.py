"""The primitive behind sorting. The sorted values are a ``gather``, which has the gradient."""

from __future__ import annotations

from sot_compiler import ir
from sot_compiler.ir.nodes import Kind, Node, define, no_gradient, sizes_of
from sot_compiler.ir.symbols import Size


def argsort(x: Node, count: Size, method: str, *, descending: bool) -> Node:
    """The places of the first ``count`` elements along the last axis, with NaN as the largest.

    ``method`` decides among equal elements. "stable" and "unstable" take the whole axis. "top"
    takes any number, as does "top_unsorted", which may leave them in any order.
    """
    keys = x if x.dtype in ir.FLOATS else ir.cast(x, "int64")
    shape = (*x.shape[:-1], count)
    return Node("argsort", (keys,), shape, "int64", method=method, descending=descending)


def _fits(y: Node, x: Node) -> bool:
    return sizes_of(y)[:-1] == sizes_of(x)[:-1] and 0 < sizes_of(y)[-1] <= sizes_of(x)[-1]


define("argsort", Kind.KERNEL, _fits, no_gradient)
