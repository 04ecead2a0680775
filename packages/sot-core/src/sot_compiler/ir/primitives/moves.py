"""Primitives that put elements in other places."""

from __future__ import annotations

from collections.abc import Sequence

from sot_compiler import ir
from sot_compiler.ir.nodes import (
    Kind,
    Node,
    define,
    require,
    same_shape,
    sizes_of,
)
from sot_compiler.ir.symbols import Number, Size


def pad(
    x: Node, starts: Sequence[Size], shape: Sequence[Size], steps: Sequence[int], value: Number = 0
) -> Node:
    """The slice's inverse: ``result[starts + i * steps] = x[i]``, and ``value`` elsewhere."""
    if backwards := [axis for axis, step in enumerate(steps) if step < 0]:
        firsts = [s + (n - 1) * min(step, 0) for s, n, step in zip(starts, x.shape, steps)]
        return pad(ir.flip(x, backwards), firsts, shape, [abs(step) for step in steps], value)
    if same_shape(x.shape, shape) and set(steps) <= {1}:
        return x
    return Node("pad", (x,), shape, x.dtype, starts=tuple(starts), steps=tuple(steps), value=value)


def concat(parts: Sequence[Node], axis: int) -> Node:
    first, *rest = ir.typed(parts)
    shape = list(first.shape)
    for index, part in enumerate(parts := list(parts)):
        shape[axis] = part.shape[axis]
        require(part.ndim == first.ndim and list(part.shape) == shape, "the parts' shapes differ")
        parts[index] = ir.reshape(part, shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return Node("concat", parts, shape, first.dtype, axis=axis) if rest else first


def gather(x: Node, indices: Sequence[Node], *, in_range: bool = False) -> Node:
    """``x[tuple(indices)]``: the indices broadcast together and select along the first axes.

    The run fails on an index outside ``range(size)``, so rules wrap negative ones first.
    ``in_range`` promises that there is none.
    """
    indices = ir.aligned([ir.cast(index, "int64") for index in indices])
    shape = indices[0].shape + x.shape[len(indices) :]
    return Node("gather", (x, *indices), shape, x.dtype, **({"in_range": True} if in_range else {}))


def scatter(
    x: Node,
    indices: Sequence[Node],
    updates: Node,
    *,
    add: bool = False,
    combine: str = "",
    in_range: bool = False,
) -> Node:
    """A copy of ``x`` after ``x[tuple(indices)] = updates`` or ``+=``, element by element in order.

    The indices are as for ``gather``. The node's inputs are ``(x, updates, *indices)``.
    ``combine`` may be "maximum" or "minimum" instead of ``add``, and then there is no gradient.
    """
    target = gather(x, indices, in_range=in_range)
    updates = ir.broadcast(ir.typed((x, updates))[1], target.shape)
    inputs = x, updates, *target.inputs[1:]
    attrs = {"add": add, **target.attrs}
    if combine:
        attrs["combine"] = combine
    return Node("scatter", inputs, x.shape, x.dtype, **attrs)


def _concat_fits(y: Node, *parts: Node) -> bool:
    axis, whole = y.attrs["axis"], sizes_of(y)
    shapes = [sizes_of(part) for part in parts]
    others = {shape[:axis] + shape[axis + 1 :] for shape in (whole, *shapes)}
    return len(others) == 1 and sum(shape[axis] for shape in shapes) == whole[axis]


def _concat_gradient(g: Node, y: Node, *parts: Node) -> list[Node]:
    axis, start, pieces = y.attrs["axis"], 0, []
    for part in parts:
        pieces.append(ir.narrow(g, axis, start, part.shape[axis]))
        start += part.shape[axis]
    return pieces


def _selects(selected: Node, x: Node, *indices: Node) -> bool:
    shapes = {sizes_of(index) + sizes_of(x)[len(indices) :] for index in indices}
    return shapes == {sizes_of(selected)} and all(index.dtype == "int64" for index in indices)


def _may_be_out_of_range(y: Node, *inputs: Node) -> bool:
    return not y.attrs.get("in_range")


def _scatter_gradient(g: Node, y: Node, x: Node, updates: Node, *indices: Node) -> list[Node]:
    require("combine" not in y.attrs, "a scatter of extremes has no gradient")
    in_range = y.attrs.get("in_range", False)
    rest = scatter(g, indices, ir.zeros_like(updates), add=False, in_range=in_range)
    return [g if y.attrs["add"] else rest, gather(g, indices, in_range=in_range)]


define(
    "pad",
    Kind.MOVE,
    lambda y, x: ir.lies_within(x, y, y.attrs["starts"], y.attrs["steps"]),
    lambda g, y, x: [ir.strided_slice(g, y.attrs["starts"], x.shape, y.attrs["steps"])],
    is_piecewise=True,
    keeps_axes=True,
)
define("concat", Kind.MOVE, _concat_fits, _concat_gradient, is_piecewise=True, keeps_axes=True)
define(
    "gather",
    Kind.MOVE,
    _selects,
    lambda g, y, x, *indices: [scatter(ir.zeros_like(x), indices, g, add=True, **y.attrs)],
    cost=16,
    may_fail=_may_be_out_of_range,
    indexes_first=True,
)
define(
    "scatter",
    Kind.SCATTER,
    lambda y, x, updates, *indices: sizes_of(y) == sizes_of(x) and _selects(updates, x, *indices),
    _scatter_gradient,
    may_fail=_may_be_out_of_range,
)
