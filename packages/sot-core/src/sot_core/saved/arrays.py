"""The operators of tensor arrays. Each takes the interpreter first, and gives a list of results."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import paddle
from paddle import _C_ops

from sot_core.saved.operations import Array

if TYPE_CHECKING:
    from sot_core.saved.interpreter import Interpreter


def _create(_: Interpreter) -> list[Any]:
    return [Array()]


def _length(i: Interpreter, array: Array) -> list[Any]:
    return [i.call(paddle.full, [1], len(array), "int64")]


def _read(i: Interpreter, array: Array, index: Any) -> list[Any]:
    return [_present(array[_within(i.integer(index), len(array))])]


def _write(i: Interpreter, array: Array, item: Any, index: Any) -> list[Any]:
    place = i.integer(index)
    _within(place, place + 1)
    gap = [None] * (place - len(array))
    return [Array([*array[:place], *gap, item, *array[place + 1 :]])]


def _pop(_: Interpreter, array: Array, index: int) -> list[Any]:
    item = (items := [*array]).pop(index)
    return [Array(items), _present(item)]


def _slice(i: Interpreter, array: Array, start: Any, end: Any) -> list[Any]:
    return [Array(array[i.integer(start) : i.integer(end)])]


def _item(i: Interpreter, array: Array, start: Any) -> list[Any]:
    return [_present(array[i.integer(start)])]


def _join(i: Interpreter, array: Array, axis: int, is_stacked: bool) -> list[Any]:
    """The second result has each item's size along the axis."""
    items = [_present(item) for item in array or [None]]
    sizes = [1 if is_stacked else i.shape(item)[axis] for item in items]
    joined = i.call(_C_ops.stack if is_stacked else _C_ops.concat, items, axis)
    return [joined, i.call(paddle.to_tensor, sizes, "int32")]


def _within(place: int, length: int) -> int:
    if not 0 <= place < length:
        raise IndexError(f"the index {place} is outside of a tensor array")
    return place


def _present(item: Any) -> Any:
    if item is None:
        raise IndexError("an item of a tensor array is read before it is written")
    return item


OPERATORS: dict[str, tuple[Callable[..., list[Any]], tuple[str, ...]]] = {
    "create_array": (_create, ()),
    "array_length": (_length, ()),
    "array_read": (_read, ()),
    "array_write": (_write, ()),
    "array_pop": (_pop, ("index",)),
    "slice_array": (_slice, ("starts", "ends")),
    "slice_array_dense": (_item, ("starts",)),
    "array_to_tensor": (_join, ("axis", "use_stack")),
}
"""By name, each function with the attributes that follow its operands."""
