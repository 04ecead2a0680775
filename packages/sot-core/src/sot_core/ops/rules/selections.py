"""Operators whose results have a size that depends on data."""

from __future__ import annotations

import functools
from typing import Any

from sot_compiler import ir
from sot_compiler.ir import FLOATS, Node, cast, constant, gather, require, reshape
from sot_core.ops.dtypes import category
from sot_core.ops.rules.arguments import (
    DataDependent,
    axis_of,
    dtype_or,
    integer,
    measured_count,
    move_axis,
)
from sot_core.ops.rules.messages import pool_rows
from sot_core.ops.rules.table import lowers


def _flat(x: Node) -> Node:
    return reshape(x, [x.size])


def _shifted(x: Node, first: Any) -> Node:
    """Each element's predecessor, for a vector that is not empty."""
    return ir.narrow(ir.concat([constant(first, x.dtype, [1]), x], 0), 0, 0, x.shape[0])


def _without_nan(x: Node) -> Node:
    """Where NaN ends up is an accident of eager's algorithm, so such a call is left to eager."""
    return ir.checked(x, x.eq(x)) if x.dtype in FLOATS else x


@lowers("nonzero argwhere _C_ops.nonzero")
def nonzero(x: Node, as_tuple: bool = False) -> Any:
    count = measured_count()
    require(x.ndim > 0, "a scalar has no places")
    rest, columns = ir.true_places(x, count), list[Node]()
    for size in reversed(x.shape[1:]):
        require(size > 0, "an inner axis is empty")
        above = rest / size
        rest, columns = above, [rest - above * size, *columns]
    if as_tuple:
        return rest, *columns
    return ir.concat([reshape(each, [count, 1]) for each in (rest, *columns)], 1)


@lowers("masked_select _C_ops.masked_select")
def masked_select(x: Node, mask: Node) -> Node:
    count = measured_count()
    x, mask = ir.aligned([x, mask])
    return gather(_flat(x), [ir.true_places(mask, count)], in_range=True)


@lowers("unique")
def unique(
    x: Node,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    dtype: Any = "int64",
    sorted: bool = True,
) -> Any:
    count = measured_count()
    require(axis is None, "distinct slices are not compiled")
    x, size = _without_nan(_flat(ir.detach(x))), x.size
    require(size > 0, "there is nothing to sort")
    order = ir.argsort(x, size, "stable", descending=False)
    ordered = gather(x, [order], in_range=True)
    is_first = ordered.ne(_shifted(ordered, 0)) | ir.iota(size).eq(0)
    starts = ir.true_places(is_first, count)
    values, zeros = gather(ordered, [starts], in_range=True), constant(0, "int64", [size])
    groups = ir.cumsum(cast(is_first, "int64"), 0) - 1
    more = [
        (return_index, gather(order, [starts], in_range=True)),
        (return_inverse, ir.scatter(zeros, [order], groups, in_range=True)),
        (
            return_counts,
            ir.scatter(ir.zeros_like(starts), [groups], zeros + 1, add=True, in_range=True),
        ),
    ]
    wanted = [cast(node, dtype_or(dtype)) for is_wanted, node in more if is_wanted]
    return (values, *wanted) if wanted else values


def repeat_by_counts(x: Node, repeats: Node, axis: Any, output_size: Any = None) -> Node:
    refusal = DataDependent("repeat_interleave by a tensor")
    total = measured_count(refusal) if output_size is None else integer(output_size)
    if axis is None:
        x, axis = _flat(x), 0
    axis = axis_of(axis, x.ndim)
    require(category(repeats.dtype) == 1 and repeats.shape == (x.shape[axis],), "the counts differ")
    require(x.size > 0, "there is nothing to repeat")
    repeats = cast(repeats, "int64")
    repeats = ir.checked(repeats, repeats >= 0)
    count, zeros = ir.reduce("sum", repeats, [0]), constant(0, "int64", [total + 1])
    if output_size is None:
        zeros = ir.after(zeros, ir.measure(count, measured_count()))
    else:
        repeats = ir.checked(repeats, count.eq(total))
    # An element comes from as far along as there are runs that have ended before it.
    ends = ir.scatter(zeros, [ir.cumsum(repeats, 0)], constant(1, "int64"), add=True)
    sources = ir.cumsum(ir.narrow(ends, 0, 0, total), 0)
    return move_axis(gather(move_axis(x, axis, 0), [sources], in_range=True), 0, axis)


@lowers("_C_ops.repeat_interleave_with_tensor_index")
def repeat_kernel(x: Node, repeats: Node, axis: Any, output_size: int = -1) -> Node:
    return repeat_by_counts(x, repeats, axis, None if output_size == -1 else output_size)


@lowers("_C_ops.segment_pool")
def segment_pool(data: Node, segment_ids: Node, pooltype: str) -> Node:
    """The ids have to ascend. A segment that has no row is 0."""
    count, size = measured_count(), segment_ids.size
    require(
        data.ndim and segment_ids.shape == data.shape[:1] and data.size > 0, "the ids do not fit"
    )
    ids = cast(segment_ids, "int64")
    ids = ir.checked(ids, ids >= _shifted(ids, 0))
    ids = ir.after(ids, ir.measure(ir.narrow(ids, 0, size - 1, 1) + 1, count))
    return pool_rows(data, ids, count, pooltype.lower(), in_range=True)


def _segments(pooltype: str, data: Node, segment_ids: Node) -> Node:
    return segment_pool(data, segment_ids, pooltype)


for _name in ("sum", "mean", "max", "min"):
    _rule = functools.partial(_segments, _name.upper())
    lowers(f"geometric.segment_{_name} incubate.segment_{_name}")(_rule)
