"""Reads the many forms in which Paddle takes sizes, axes and operands."""

from __future__ import annotations

import contextlib
import contextvars
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from sot_compiler import ir
from sot_compiler.ir import FLOATS, Node, Unlowerable, require
from sot_compiler.ir.symbols import Expr, Number, Size, Symbol, hint
from sot_core.ops.dtypes import category, default_float, dtype_name


class DataDependent(Unlowerable):
    """The shape of the result depends on the contents of a tensor."""


class NeedsContents(Unlowerable):
    """A named input stands where the rule needs a number, or a list of them."""

    def __init__(
        self, node: Node, role: str, *, is_integer: bool = False, is_list: bool = False
    ) -> None:
        super().__init__(f"a tensor is given as {role}")
        self.node, self.role, self.is_integer, self.is_list = node, role, is_integer, is_list


_counts: contextvars.ContextVar[Sequence[Symbol]] = contextvars.ContextVar("counts", default=())


@contextlib.contextmanager
def measuring(symbols: Sequence[Symbol]) -> Iterator[None]:
    """Gives a statement's ``measures`` to the rule that is applied meanwhile."""
    token = _counts.set(symbols)
    try:
        yield
    finally:
        _counts.reset(token)


def measured_count(refusal: Unlowerable | None = None) -> Symbol:
    """The symbol for the size that the rule takes from data. A call may not have been given one."""
    if not _counts.get():
        raise refusal or Unlowerable("it selects by value")
    return _counts.get()[0]


def number(given: Any, role: str = "a size") -> Any:
    """A number, which may be symbolic."""
    if isinstance(given, Node) and given.attrs.get("name"):
        raise NeedsContents(given, role)
    require(isinstance(given, (int, float, Expr)), f"{role} is a {type(given).__name__}")
    return given


def integer(given: Any, role: str = "a size") -> Size:
    if isinstance(given, Node) and given.attrs.get("name"):
        raise NeedsContents(given, role, is_integer=True)
    require(type(hint(number(given, role))) is int, f"{role} is no int")
    return given


def integers(given: Any, role: str = "a size") -> list[Size]:
    if isinstance(given, Node) and given.attrs.get("name"):
        raise NeedsContents(given, role, is_integer=True, is_list=True)
    return [integer(item, role) for item in listed(given)]


def listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, (list, tuple, range)) else [given]


def spread(given: Sequence[Any], keyword: Any = None) -> Any:
    """A list that may also be given item by item, as in ``x.reshape(2, 3)``."""
    require(bool(given) == (keyword is None), "a list is given twice, or not at all")
    return keyword if not given else given[0] if len(given) == 1 else given


def shape_of(given: Any) -> list[Size]:
    shape = integers(given)
    require(all(size >= 0 for size in shape), "a size is negative")
    return shape


def per_axis(given: Any, count: int) -> list[int]:
    """A window's size, stride or the like, which is never symbolic."""
    sizes = [operator.index(size) for size in integers(given)]
    require(len(sizes) in (1, count), f"{count} sizes are needed")
    return sizes * (count // len(sizes))


def axis_of(given: Any, ndim: int) -> int:
    """A tensor without dimensions takes the axes of one with one."""
    axis, ndim = operator.index(integer(given, "an axis")), max(ndim, 1)
    require(-ndim <= axis < ndim, "an axis is out of range")
    return axis % ndim


def axes_of(given: Any, ndim: int) -> list[int]:
    """``None`` and an empty list mean all."""
    axes = [axis_of(axis, ndim) for axis in integers([] if given is None else given, "an axis")]
    require(len(set(axes)) == len(axes), "an axis is repeated")
    return axes if axes and ndim else list(range(ndim))


def dtype_or(given: Any, default: str | None = None) -> str:
    return (default or default_float()) if given is None else dtype_name(given)


def dtype_of_number(value: Any) -> str:
    return {bool: "bool", int: "int64", float: default_float()}[type(hint(value))]


def has_examples(x: Node) -> bool:
    """Whether it is not empty, though a symbolic batch may become so."""
    return bool(hint(x.size) > 0 and math.prod(x.shape[1:]) > 0)


def floating(x: Node) -> Node:
    return x if x.dtype in FLOATS else ir.cast(x, "float32")


def scalar(given: Any, dtype: str) -> Node:
    """A number, or a tensor of one element, as a node without dimensions."""
    if isinstance(given, Node):
        return ir.cast(ir.reshape(given, ()), dtype)
    value: Number = number(given, "a scalar")
    if category(dtype) == 1 and not isinstance(value, Expr):
        require(abs(value) < 2**63, "a scalar does not fit in an integer")
        value = int(value)
    return ir.constant(value, dtype)


def promote(x: Any, y: Any) -> tuple[Node, Node]:
    """Two operands in the dtype that Paddle computes in. One of them may be a number."""
    if not isinstance(x, Node):
        return promote(y, x)[::-1] if isinstance(y, Node) else promote(scalar(x, "float32"), y)
    if not isinstance(y, Node):
        kind = type(hint(number(y, "an operand")))
        own = "bool" if kind is bool else "int64" if kind is int else "float32"
        dtype = own if category(own) > category(x.dtype) else x.dtype
        return ir.cast(x, dtype), scalar(y, dtype)

    def rank(node: Node) -> tuple[int, bool, int]:
        return category(node.dtype), node.ndim > 0, _WIDTHS.index(node.dtype)

    dtype = x.dtype if x.dtype == y.dtype else max(x, y, key=rank).dtype
    return ir.cast(x, dtype), ir.cast(y, dtype)


_WIDTHS = (
    "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64",
)  # fmt: skip


def along(vector: Node, axis: int, ndim: int) -> Node:
    """A vector, shaped to broadcast along one axis of ``ndim``."""
    return ir.reshape(vector, [vector.size if each == axis else 1 for each in range(ndim)])


def positions(shape: Sequence[Size], axis: int, dtype: str = "int64") -> Node:
    """Each element's index along the axis, shaped to broadcast to ``shape``."""
    return along(ir.iota(shape[axis], dtype), axis, len(shape))


def move_axis(x: Node, source: int, destination: int) -> Node:
    order = [axis for axis in range(x.ndim) if axis != source % x.ndim]
    order.insert(destination % x.ndim, source % x.ndim)
    return ir.permute(x, order)


def resized(shape: Sequence[Size], axis: int, *sizes: Size) -> list[Size]:
    """The shape with ``sizes`` in place of one axis."""
    return [*shape[:axis], *sizes, *shape[axis + 1 :]]
