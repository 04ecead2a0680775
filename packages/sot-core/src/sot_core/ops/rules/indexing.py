"""Subscripts, gathers and scatters."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from sot_compiler import ir
from sot_compiler.ir import Node, cast, constant, permute, require, where
from sot_compiler.ir.symbols import Size, estimate, hint, same
from sot_core.ops.dtypes import category
from sot_core.ops.rules.arguments import (
    DataDependent,
    axis_of,
    integer,
    integers,
    listed,
    measured_count,
    move_axis,
    positions,
    resized,
    scalar,
)
from sot_core.ops.rules.creation import literal
from sot_core.ops.rules.table import Written, lowers
from sot_core.sir.graph import leaves

_LARGE, _MANY_PARTS = 1 << 12, 8
"""Writing a part is fused with its neighbours, unless the whole is so large, and so much larger."""


def _wrapped(index: Node, size: Size) -> Node:
    require(category(index.dtype) == 1, "an index is no integer")
    index = cast(index, "int64")
    return where(index < 0, index + size, index)


def take(x: Node, index: Node, axis: int, *, in_range: bool = False) -> Node:
    """The index's axes take the place of ``axis``."""
    taken = ir.gather(move_axis(x, axis, 0), [index], in_range=in_range)
    return permute(taken, _interleaved(index.ndim, axis, taken.ndim))


def _interleaved(count: int, place: int, ndim: int) -> list[int]:
    """The order that moves the first ``count`` axes to ``place``."""
    return [*range(count, count + place), *range(count), *range(count + place, ndim)]


def _span(part: slice, size: Size) -> tuple[Size, Size, int]:
    """A slice's start, length and step. Whether a bound is clamped is assumed, not computed."""
    step = 1 if part.step is None else operator.index(integer(part.step))
    require(step, "a slice's step is zero")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(bound: Any, default: Size) -> Size:
        if bound is None:
            return default
        bound = bound + size if integer(bound) < 0 else bound
        return low if bound < low else high if bound > high else bound

    start = clamped(part.start, low if step > 0 else high)
    stop = clamped(part.stop, high if step > 0 else low)
    distance = stop - start if step > 0 else start - stop
    return (start, (distance - 1) // abs(step) + 1, step) if distance > 0 else (0, 0, 1)


class _Subscript(NamedTuple):
    """A slice of a tensor, a reshape of that, and then tensors as indices along some axes."""

    starts: list[Size]
    lengths: list[Size]
    steps: list[int]
    shape: list[Size]
    indices: dict[int, Node]

    def view(self, x: Node) -> Node:
        return ir.reshape(ir.strided_slice(x, self.starts, self.lengths, self.steps), self.shape)

    @property
    def order(self) -> list[int]:
        """The view's axes, the indexed ones first."""
        return [*self.indices, *(a for a in range(len(self.shape)) if a not in self.indices)]

    def placement(self, gathered: Node) -> list[int]:
        """Indices on neighbouring axes stay in their place. Others come first."""
        # Paddle counts a tensor without dimensions as an int, which is applied beforehand.
        axes = [axis for axis, index in self.indices.items() if index.ndim] or [0]
        gone = [axis for axis, index in self.indices.items() if not index.ndim]
        axes = [axis - sum(each < axis for each in gone) for axis in axes]
        count = gathered.ndim - len(self.shape) + len(self.indices)
        are_adjacent = axes[-1] - axes[0] < len(axes)
        return _interleaved(count, axes[0] if are_adjacent else 0, gathered.ndim)


def _parse(x: Node, item: Any) -> _Subscript:
    parts = [_as_index(part) for part in (item if isinstance(item, tuple) else [item])]
    unnamed = [slice(None)] * (x.ndim - sum(part is not None and part is not ... for part in parts))
    place = next((i for i, part in enumerate(parts) if part is ...), len(parts))
    parts[place : place + 1] = unnamed
    found, has_new_axis = _Subscript([], [], [], [], {}), False
    for part in parts:
        if part is None:
            found.shape.append(1)
            has_new_axis = True
            continue
        size = x.shape[len(found.starts)]
        if isinstance(part, list):
            require(
                all(-size <= index < size for index in leaves(part)), "an index is out of range"
            )
            part = literal(part, "int64")
        if isinstance(part, Node):
            require(not (has_new_axis and part.ndim), "after None, Paddle indexes another axis")
            found.indices[len(found.shape)], part = _wrapped(part, size), slice(None)
        if isinstance(part, slice):
            start, length, step = _span(part, size)
            found.shape.append(length)
        else:
            start, length, step = part + size if integer(part) < 0 else part, 1, 1
            require(0 <= start < size, "an index is out of range")
        found.starts.append(start)
        found.lengths.append(length)
        found.steps.append(step)
    return found


def _as_index(part: Any) -> Any:
    if isinstance(part, (list, tuple, range)):
        part = listed(part)
        require(all(type(hint(leaf)) is int for leaf in leaves(part)), "a list of no ints as index")
    if isinstance(part, Node) and part.dtype == "bool":
        raise DataDependent("selecting with a mask")
    return part


def _has_no_tensor(item: Any) -> bool:
    return not any(isinstance(leaf, Node) for leaf in leaves(item))


@lowers("Tensor.__getitem__")
def getitem(x: Node, item: Any) -> Node:
    parts = item if isinstance(item, tuple) else (item,)
    masks = [n for n, part in enumerate(parts) if isinstance(part, Node) and part.dtype == "bool"]
    if masks:
        return _masked(x, parts, masks[0])
    subscript = _parse(x, item)
    view = subscript.view(x)
    if not subscript.indices:
        return view
    indices, is_safe = [*subscript.indices.values()], _has_no_tensor(item)
    gathered = ir.gather(permute(view, subscript.order), indices, in_range=is_safe)
    return permute(gathered, subscript.placement(gathered))


def _masked(x: Node, parts: Sequence[Any], axis: int) -> Node:
    """``x[mask]``, or a mask among slices."""
    mask, count = parts[axis], measured_count(DataDependent("selecting with a mask"))
    others = [*parts[:axis], *[slice(None)] * mask.ndim, *parts[axis + 1 :]]
    require(all(isinstance(part, slice) for part in others), "a mask among indices is not compiled")
    x = getitem(x, tuple(others))
    end = axis + mask.ndim
    require(mask.ndim and mask.shape == x.shape[axis:end], "the mask does not fit")
    flat = ir.reshape(x, [*x.shape[:axis], mask.size, *x.shape[end:]])
    return take(flat, ir.true_places(mask, count), axis, in_range=True)


def _inverse(order: Sequence[int]) -> list[int]:
    return [list(order).index(axis) for axis in range(len(order))]


def _fitted(value: Any, shape: Sequence[Size], dtype: str) -> Node:
    value = cast(value, dtype) if isinstance(value, Node) else scalar(value, dtype)
    extra = max(value.ndim - len(shape), 0)
    return ir.broadcast(ir.reshape(value, value.shape[extra:]), shape)


@lowers("Tensor.__setitem__")
def setitem(x: Node, item: Any, value: Any) -> Written:
    require(x.size > 0, "an empty tensor is written")
    if isinstance(item, Node) and item.dtype == "bool":
        require(item.ndim and item.shape == x.shape[: item.ndim], "the mask does not fit")
        require(not isinstance(value, Node) or value.size == 1, "values are put by a mask")
        mask = ir.reshape(item, item.shape + (1,) * (x.ndim - item.ndim))
        return Written(None, {x: where(mask, scalar(value, x.dtype), x)})
    parts = item if isinstance(item, tuple) else ()
    if isinstance(value, Node) and any(part is ... for part in parts):
        has_new_axis = any(part is None for part in parts)
        require(not has_new_axis, "after an ellipsis, Paddle's gradient misplaces a new axis")
    try:
        subscript = _parse(x, item)
    except DataDependent:
        raise ir.Unlowerable("a mask among other subscripts is not compiled") from None
    if subscript.indices:
        view, indices = permute(subscript.view(x), subscript.order), [*subscript.indices.values()]
        gathered = ir.gather(view, indices)
        placement = subscript.placement(gathered)
        updates = _fitted(value, permute(gathered, placement).shape, x.dtype)
        updates = permute(updates, _inverse(placement))
        view = ir.scatter(view, indices, updates, add=False, in_range=_has_no_tensor(item))
        value = permute(view, _inverse(subscript.order))
    part = ir.reshape(_fitted(value, subscript.shape, x.dtype), subscript.lengths)
    if subscript.indices and ir.same_shape(part.shape, x.shape) and set(subscript.steps) <= {1}:
        return Written(None, {x: part})
    if estimate(x.shape) >= max(_LARGE, _MANY_PARTS * estimate(part.shape)):
        return Written(None, {x: _with_part(x, part, subscript)})
    place = subscript.starts, x.shape, subscript.steps
    is_inside = ir.pad(constant(True, "bool", part.shape), *place)
    return Written(None, {x: where(is_inside, ir.pad(part, *place), x)})


def _with_part(x: Node, part: Node, subscript: _Subscript) -> Node:
    """As a scatter, which costs only what the part does if the old contents are dead."""
    is_whole = [
        same(n, m) and step == 1 for n, m, step in zip(x.shape, part.shape, subscript.steps)
    ]
    rank = max(axis for axis in range(x.ndim) if not is_whole[axis]) + 1
    indices = [
        positions(part.shape[:rank], axis) * subscript.steps[axis] + subscript.starts[axis]
        for axis in range(rank)
    ]
    return ir.scatter(x, indices, part, in_range=True)


@lowers("slice strided_slice")
def slice_(x: Node, axes: Any, starts: Any, ends: Any, strides: Any = None) -> Node:
    steps = [1] * len(axes) if strides is None else integers(strides)
    require(all(step > 0 for step in steps), "Paddle reads the bounds of a reversal in its own way")
    for axis, *bounds in zip(axes, integers(starts), integers(ends), steps):
        axis = axis_of(axis, x.ndim)
        x = ir.narrow(x, axis, *_span(slice(*bounds), x.shape[axis]))
    return x


@lowers("narrow")
def narrow(x: Node, axis: Any, start: Any, length: Any) -> Node:
    axis = axis_of(axis, x.ndim)
    start = start + x.shape[axis] if integer(start) < 0 else start
    require(0 <= start <= start + integer(length) <= x.shape[axis], "the part is out of range")
    return ir.narrow(x, axis, start, length)


@lowers("index_select")
def index_select(x: Node, index: Any, axis: Any = None) -> Node:
    if not isinstance(index, Node):  # As in index_select(x, dim, index).
        index, axis = axis, index
    axis = axis_of(0 if axis is None else axis, x.ndim)
    return take(x, _wrapped(ir.reshape(index, index.shape[:1]), x.shape[axis]), axis)


@lowers("gather")
def gather(x: Node, index: Any, axis: Any = None, *, dim: Any = None) -> Node:
    """In PyTorch's spelling, ``gather(x, dim, index)``, it is another operator."""
    if not isinstance(index, Node):
        index, dim = axis, index
    if dim is None:
        return index_select(x, index, axis)
    return take_along_axis(x, index, dim, broadcast=False)


def _components(x: Node, index: Node) -> list[Node]:
    last = index.ndim - 1
    parts = [ir.narrow(index, last, each, 1) for each in range(index.shape[last])]
    require(0 < len(parts) <= x.ndim, "the index does not fit")
    return [_wrapped(ir.reshape(p, index.shape[:last]), n) for p, n in zip(parts, x.shape)]


lowers("gather_nd")(lambda x, index: ir.gather(x, _components(x, index)))


def _along(x: Node, index: Node, axis: int) -> list[Node]:
    require(index.ndim == x.ndim, "the index has another rank")
    sizes = zip(resized(index.shape, axis), resized(x.shape, axis))
    require(all(given <= size for given, size in sizes), "the index is too large")
    others = [positions(index.shape, each) for each in range(x.ndim)]
    return [*others[:axis], _wrapped(index, x.shape[axis]), *others[axis + 1 :]]


def _spread_index(x: Node, index: Node, axis: int) -> Node:
    return ir.broadcast(index, resized(x.shape, axis, index.shape[axis]))


@lowers("take_along_axis")
def take_along_axis(arr: Node, indices: Node, axis: Any, broadcast: bool = True) -> Node:
    axis = axis_of(axis, arr.ndim)
    indices = _spread_index(arr, indices, axis) if broadcast else indices
    return ir.gather(arr, _along(arr, indices, axis))


lowers("index_sample")(lambda x, index: take_along_axis(x, ir.checked(index, index >= 0), 1))


@lowers("put_along_axis")
def put_along_axis(
    arr: Node, indices: Node, values: Any, axis: Any, reduce: str = "assign"
) -> Node:
    require(reduce in ("assign", "add"), f"scattering with {reduce} is not compiled")
    axis = axis_of(axis, arr.ndim)
    indices = _spread_index(arr, indices, axis)
    updates = _fitted(values, indices.shape, arr.dtype)
    if reduce == "assign":
        updates = _last_only(arr, _along(arr, indices, axis), updates)
    return ir.scatter(arr, _along(arr, indices, axis), updates, add=reduce == "add")


def _last_only(x: Node, indices: Sequence[Node], updates: Node) -> Node:
    """``updates``, of which those that are overwritten get no gradient."""

    def backward(g: Node) -> list[Node]:
        turns = ir.reshape(ir.iota(updates.size), updates.shape)
        last = ir.scatter(constant(0, "int64", x.shape), indices, turns, add=False)
        return [where(ir.gather(last, indices).eq(turns), g, 0)]

    return ir.with_gradient(updates, [updates], backward)


@lowers("scatter")
def scatter(x: Node, index: Node, updates: Node, overwrite: bool = True) -> Node:
    indices = [_wrapped(ir.reshape(index, index.shape[:1]), x.shape[0])]
    require(updates.shape == indices[0].shape + x.shape[1:], "the updates do not fit")
    if not overwrite:
        x = ir.scatter(x, indices, constant(0, x.dtype), add=False)
    return ir.scatter(x, indices, updates, add=not overwrite)


@lowers("scatter_nd_add")
def scatter_nd_add(x: Node, index: Node, updates: Node) -> Node:
    return ir.scatter(x, _components(x, index), updates, add=True)


@lowers("index_add")
def index_add(x: Node, index: Node, axis: Any, value: Node) -> Node:
    axis = axis_of(axis, x.ndim)
    indices = [_wrapped(index, x.shape[axis])]
    total = ir.scatter(move_axis(x, axis, 0), indices, move_axis(value, axis, 0), add=True)
    return move_axis(total, 0, axis)


@lowers("F.embedding")
def embedding(
    x: Node, weight: Node, padding_idx: int | None = None, *rest: Any, **options: Any
) -> Node:
    options.pop("norm_type", None)
    is_plain = not any(options.values()) and not any(rest[:1] + rest[2:])
    require(is_plain, "sparse, renormalised and rescaled embeddings are not compiled")
    rows = ir.gather(weight, [x])
    if padding_idx is None:
        return rows
    require(-weight.shape[0] <= padding_idx < weight.shape[0], "the padding is out of range")
    is_padding = x.eq(padding_idx + weight.shape[0] if padding_idx < 0 else padding_idx)
    return where(ir.reshape(is_padding, (*x.shape, 1)), 0, rows)


@lowers("F.one_hot")
def one_hot(x: Node, num_classes: Any = -1) -> Node:
    if integer(num_classes) == -1:
        raise DataDependent("one_hot without a number of classes")
    x = cast(x, "int64")
    x = ir.checked(x, (x >= 0) & (x < num_classes))
    return cast(ir.reshape(x, (*x.shape, 1)).eq(ir.iota(num_classes)), "float32")
