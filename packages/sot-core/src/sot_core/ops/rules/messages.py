"""The message passing of ``paddle.geometric``: a gather, arithmetic, and a scatter."""

from __future__ import annotations

import math
from typing import Any

from sot_compiler import ir
from sot_compiler.ir import FLOATS, Node, require, reshape, where
from sot_core.ops.rules.arguments import along, integer
from sot_core.ops.rules.table import lowers, lowers_own
from sot_core.sir import segments

_EXTREMES = {"max": (-math.inf, "maximum"), "min": (math.inf, "minimum")}


def _edges(*indices: Node) -> list[Node]:
    """Paddle also takes a column."""
    count = indices[0].shape[0]
    require(count > 0 and all(each.size == count for each in indices), "the edges do not fit")
    return [reshape(each, [count]) for each in indices]


def _combined(x: Node, y: Node, operation: str) -> Node:
    """All axes but the first broadcast."""
    require(x.dtype == y.dtype, "the dtypes differ")
    rank = max(x.ndim, y.ndim, 2)
    x, y = (reshape(n, (n.shape[0], *[1] * (rank - n.ndim), *n.shape[1:])) for n in (x, y))
    if operation in ("sub", "div"):
        require(x.dtype in FLOATS, "it is not of floats")
        y = -y if operation == "sub" else 1 / (y + 1e-12)
    return x + y if operation in ("add", "sub") else x * y


def _received(messages: Node, receivers: Node, nodes: Any, operation: str, size: Any) -> Node:
    if size is not None and integer(size, "a size") > 0:
        nodes = integer(size, "a size")
    return pool_rows(messages, receivers, nodes, operation)


def pool_rows(
    messages: Node, receivers: Node, count: Any, operation: str, *, in_range: bool = False
) -> Node:
    """``count`` rows, each of the messages that it receives. One that receives none is 0."""
    shape, dtype = (count, *messages.shape[1:]), messages.dtype

    def pooled(x: Node, start: float, **how: Any) -> Node:
        blank = ir.constant(start, dtype, shape[: x.ndim])
        return ir.scatter(blank, [receivers], x, in_range=in_range, **how)

    if operation == "sum":
        return pooled(messages, 0, add=True)
    require(dtype in FLOATS and operation in ("mean", *_EXTREMES), "it is not compiled")
    ones = ir.constant(1, dtype, receivers.shape)
    counts = along(pooled(ones, 0, add=True), 0, len(shape))
    if operation == "mean":
        return pooled(messages, 0, add=True) / ir.elementwise("maximum", counts, 1)
    # Where a NaN ends up depends on the order of the edges, so such a call is left to eager.
    plain = ir.checked(ir.detach(messages), messages.eq(messages))
    start, combine = _EXTREMES[operation]
    extremes = where(counts > 0, pooled(plain, start, combine=combine), 0)

    def backward(g: Node) -> list[Node]:
        """Each of several equal extremes gets the whole gradient."""
        slopes, winners = (ir.gather(each, [receivers], in_range=True) for each in (g, extremes))
        return [where(messages.eq(winners), slopes, 0)]

    return ir.with_gradient(extremes, [messages], backward)


@lowers_own(segments.pool)
def pool(data: Node, ids: Node, operation: str, count: Any) -> Node:
    places = ir.elementwise("maximum", ir.iota(ids.shape[0]) - 1, 0)
    ascending = ir.checked(ids, ids >= ir.gather(ids, [places], in_range=True))
    return pool_rows(data, ascending, count, operation)


@lowers("geometric.send_u_recv")
def send_u_recv(
    x: Node, src_index: Node, dst_index: Node, reduce_op: str = "sum", out_size: Any = None
) -> Node:
    senders, receivers = _edges(src_index, dst_index)
    return _received(ir.gather(x, [senders]), receivers, x.shape[0], reduce_op, out_size)


@lowers("geometric.send_ue_recv")
def send_ue_recv(
    x: Node,
    y: Node,
    src_index: Node,
    dst_index: Node,
    message_op: str = "add",
    reduce_op: str = "sum",
    out_size: Any = None,
) -> Node:
    senders, receivers = _edges(src_index, dst_index)
    require(y.shape[0] == senders.shape[0], "the edges do not fit")
    messages = _combined(ir.gather(x, [senders]), y, message_op)
    return _received(messages, receivers, x.shape[0], reduce_op, out_size)


@lowers("geometric.send_uv")
def send_uv(x: Node, y: Node, src_index: Node, dst_index: Node, message_op: str = "add") -> Node:
    senders, receivers = _edges(src_index, dst_index)
    return _combined(ir.gather(x, [senders]), ir.gather(y, [receivers]), message_op)
