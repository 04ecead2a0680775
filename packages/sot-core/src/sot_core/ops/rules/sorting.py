"""Operators that put elements in order. Equal ones fall as they do in eager mode."""

from __future__ import annotations

from typing import Any

from sot_compiler import ir
from sot_compiler.ir import Node, require
from sot_compiler.ir.symbols import Size
from sot_core.ops import quirks
from sot_core.ops.rules.arguments import axis_of, integer, move_axis, positions, resized
from sot_core.ops.rules.table import lowers


def _ranked(x: Node, axis: int, count: Size, method: str, descending: bool) -> tuple[Node, Node]:
    """The values, and their places."""
    require(x.size > 0, "there is nothing to sort")
    if method != "stable" and not quirks.sorts_as_gnu_does():
        shape = resized(x.shape, axis, count)
        return ir.opaque(shape, x.dtype), ir.opaque(shape, "int64")
    rows = move_axis(x, axis, -1)
    places = ir.argsort(rows, count, method, descending=bool(descending))
    leading = [positions(places.shape, each) for each in range(x.ndim - 1)]
    values = ir.gather(rows, [*leading, places], in_range=True)
    return move_axis(values, -1, axis), move_axis(places, -1, axis)


@lowers("_C_ops.argsort")
def sorted_with_places(
    x: Node, axis: Any = -1, descending: bool = False, stable: bool = False
) -> tuple[Node, Node]:
    require(x.ndim > 0, "a scalar is not sorted")
    axis = axis_of(axis, x.ndim)
    return _ranked(x, axis, x.shape[axis], "stable" if stable else "unstable", descending)


@lowers("sort")
def sort(x: Node, axis: Any = -1, descending: bool = False, stable: bool = False) -> Node:
    return sorted_with_places(x, axis, descending, stable)[0]


@lowers("argsort")
def argsort(x: Node, axis: Any = -1, descending: bool = False, stable: bool = False) -> Node:
    return sorted_with_places(x, axis, descending, stable)[1]


@lowers("topk")
def topk(x: Node, k: Any, axis: Any = None, largest: bool = True, sorted: bool = True) -> Any:
    require(x.ndim > 0, "a scalar is not sorted")
    axis, k = axis_of(-1 if axis is None else axis, x.ndim), integer(k)
    require(0 < k <= x.shape[axis], "k is out of range")
    return _ranked(x, axis, k, "top" if sorted else "top_unsorted", largest)
