"""Other arrangements of a node's elements, which cost no copy. No axis or size is negative."""

from __future__ import annotations

from collections.abc import Container, Sequence

from sot_compiler import ir
from sot_compiler.ir.nodes import (
    Kind,
    Node,
    Shape,
    define,
    require,
    same_shape,
    sizes_of,
)
from sot_compiler.ir.symbols import Size, hint, same


def broadcast_shapes(*shapes: Sequence[Size]) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if same(result[axis], 1):
                result[axis] = size
            elif not same(size, 1) and size != result[axis]:
                require(size == 1 or result[axis] == 1, "the shapes do not broadcast")
                result[axis] = result[axis] if size == 1 else size
    return tuple(result)


def reshape(x: Node, shape: Sequence[Size]) -> Node:
    if same_shape(x.shape, shape):
        return x
    result = Node("reshape", (x,), shape, x.dtype)
    require(result.size == x.size, "a reshape changes the number of elements")
    return result


def permute(x: Node, axes: Sequence[int]) -> Node:
    if list(axes) == list(range(x.ndim)):
        return x
    return Node("permute", (x,), [x.shape[axis] for axis in axes], x.dtype, axes=tuple(axes))


def swap_last(x: Node) -> Node:
    return permute(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def broadcast(x: Node, shape: Sequence[Size]) -> Node:
    """As NumPy's ``broadcast_to``. The node's input has its rank, with 1 where it repeats."""
    if same_shape(x.shape, shape):
        return x
    require(x.ndim <= len(shape), "the shapes do not broadcast")
    sizes = (1,) * (len(shape) - x.ndim) + x.shape
    kept = [not same(old, 1) and bool(old == new) for old, new in zip(sizes, shape)]
    require(
        all(is_kept or old == 1 for is_kept, old in zip(kept, sizes)), "the shapes do not broadcast"
    )
    fitted = [new if is_kept else 1 for is_kept, new in zip(kept, shape)]
    x = x if same_shape(x.shape, fitted) else Node("reshape", (x,), fitted, x.dtype)
    return x if same_shape(x.shape, shape) else Node("broadcast", (x,), shape, x.dtype)


def strided_slice(
    x: Node, starts: Sequence[Size], shape: Sequence[Size], steps: Sequence[int]
) -> Node:
    """``result[i] = x[starts + i * steps]``, which must be in range. Steps may be negative."""
    if same_shape(x.shape, shape) and all(same(s, 0) for s in starts) and set(steps) <= {1}:
        return x
    return Node("slice", (x,), shape, x.dtype, starts=tuple(starts), steps=tuple(steps))


def narrow(x: Node, axis: int, start: Size, length: Size, step: int = 1) -> Node:
    """A slice along one axis."""
    starts: list[Size] = [0] * x.ndim
    shape, steps = list(x.shape), [1] * x.ndim
    starts[axis], shape[axis], steps[axis] = start, length, step
    return strided_slice(x, starts, shape, steps)


def flip(x: Node, axes: Container[int]) -> Node:
    starts = [size - 1 if axis in axes else 0 for axis, size in enumerate(x.shape)]
    return strided_slice(x, starts, x.shape, [-1 if axis in axes else 1 for axis in range(x.ndim)])


def sum_to(gradient: Node, source: Node) -> Node:
    """The gradient of a ``source`` that was broadcast to the gradient's shape."""
    shape = (1,) * (gradient.ndim - source.ndim) + source.shape
    axes = [axis for axis, size in enumerate(gradient.shape) if not same(size, shape[axis])]
    total = ir.reduce("sum", gradient, [a for a in axes if hint(shape[a]) == 1 and shape[a] == 1])
    return reshape(total, source.shape)


def beneath_views(node: Node) -> Node:
    while node.kind is Kind.VIEW:
        node = node.inputs[0]
    return node


def lies_within(part: Node, whole: Node, starts: Sequence[Size], steps: Sequence[int]) -> bool:
    """Whether a slice of that shape is in range, at the sizes of the traced call."""
    source = whole.inputs[0] if whole.op == "after" else whole
    if source.kind is Kind.RESULT and "room" in source.inputs[0].attrs:
        return part.ndim == whole.ndim  # The count's hint is made up, and may exceed the room.
    axes = zip(sizes_of(part), sizes_of(whole), map(hint, starts), steps)
    return part.ndim == whole.ndim and all(
        not count or (0 <= start < size and 0 <= start + (count - 1) * step < size)
        for count, size, start, step in axes
    )


define("reshape", Kind.VIEW, lambda y, x: hint(y.size) == hint(x.size), lambda g, y, x: [g])
define(
    "permute",
    Kind.VIEW,
    lambda y, x: sizes_of(y) == tuple(sizes_of(x)[axis] for axis in y.attrs["axes"]),
    lambda g, y, x: [permute(g, [*map(y.attrs["axes"].index, range(x.ndim))])],
)
define(
    "broadcast",
    Kind.VIEW,
    lambda y, x: y.ndim == x.ndim and all(n in (1, m) for n, m in zip(sizes_of(x), sizes_of(y))),
    lambda g, y, x: [sum_to(g, x)],
)
define(
    "slice",
    Kind.VIEW,
    lambda y, x: lies_within(y, x, **y.attrs),
    lambda g, y, x: [ir.pad(g, y.attrs["starts"], x.shape, y.attrs["steps"])],
    keeps_axes=True,
)
