"""Matrix products and attention, which hand-written kernels compute."""

from __future__ import annotations

import math
from collections.abc import Sequence

from sot_compiler import ir
from sot_compiler.ir.dtypes import is_float
from sot_compiler.ir.nodes import (
    Kind,
    Node,
    Shape,
    define,
    require,
    sizes_of,
)

FUTURE = -1e4


def matmul(left: Node, right: Node) -> Node:
    """``[..., m, k] @ [..., k, n]``. The node's inputs have the same batch axes."""
    require(is_float(ir.typed((left, right))[0].dtype), f"matmul of {left.dtype} is not compiled")
    require(left.shape[-1] == right.shape[-2], "the inner sizes differ")
    batch = ir.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    inputs = [ir.broadcast(each, batch + each.shape[-2:]) for each in (left, right)]
    return Node("matmul", inputs, (*batch, left.shape[-2], right.shape[-1]), left.dtype)


def pack(matrix: Node, weights: str, shape: Shape) -> Node:
    """A matrix, or a stack of them, in the kernels' layout for that format of weights."""
    return Node("pack", (matrix,), shape, "int32", weights=weights)


def unpack(packed: Node, indices: Node) -> Node:
    """Those columns of a packed matrix, as rows. The indices are in range."""
    shape = (*indices.shape, packed.inputs[0].shape[0])
    return Node("unpack", (packed, indices), shape, "float32", **packed.attrs)


def attention(
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None,
    scale: float,
    causal: bool,
    keep: Node | None = None,
    evens_masked_rows: bool = True,
) -> tuple[Node, Node]:
    """``softmax(where(keep, query @ key.T * scale, 0) + mask) @ value``, and each row's statistics.

    All are [batch, heads, length, features]. Neighbouring heads of queries may share one of keys
    and values. ``keep`` needs a mask. ``causal`` stands for the mask of Paddle's own attention,
    which is ``FUTURE`` for the keys after a query. ``evens_masked_rows`` is as for the softmax.
    """
    rows = query.shape[:3]
    masks = [ir.cast(each, query.dtype) for each in (mask, keep) if each is not None]
    inputs = (
        *ir.typed((query, key, value)),
        *(ir.broadcast(x, (*rows, key.shape[2])) for x in masks),
    )
    how = {"scale": scale, "causal": causal, "evens_masked_rows": evens_masked_rows}
    call = Node("attention", inputs, (), query.dtype, **how)
    return result(call, 0, (*rows, value.shape[3])), result(call, 1, rows)


def attention_grad(call: Node, grad: Node) -> tuple[Node, ...]:
    """The gradients of query, key and value, for an "attention" node and its output's gradient.

    The new node's inputs are ``(grad, output, statistics, query, key, value[, mask[, keep]])``.
    """
    saved = result(call, 0, grad.shape), result(call, 1, grad.shape[:3])
    grads = Node("attention_grad", (grad, *saved, *call.inputs), (), grad.dtype, **call.attrs)
    return tuple(result(grads, index, each.shape) for index, each in enumerate(call.inputs[:3]))


def result(call: Node, index: int, shape: Shape) -> Node:
    """One output of a primitive that has several, and so has no value of its own."""
    return Node("result", (call,), shape, call.dtype, index=index)


def _for_each_head(x: Node, query: Node) -> Node:
    (batch, heads, *matrix), group = x.shape, query.shape[1] // x.shape[1]
    repeated = ir.broadcast(
        ir.reshape(x, [batch, heads, 1, *matrix]), [batch, heads, group, *matrix]
    )
    return ir.reshape(repeated, [batch, query.shape[1], *matrix])


def _summed_over_groups(x: Node, like: Node) -> Node:
    (batch, heads, *matrix), group = like.shape, x.shape[1] // like.shape[1]
    grouped = ir.reshape(x, [batch, heads, group, *matrix])
    return ir.reduce("sum", grouped, [2], keepdim=False)


def _kept(x: Node, masks: Sequence[Node]) -> Node:
    return ir.where(masks[1].ne(0), x, 0) if len(masks) > 1 else x


def _weights(call: Node, query: Node, key: Node, *masks: Node) -> Node:
    scores = _kept(query @ ir.swap_last(_for_each_head(key, query)) * call.attrs["scale"], masks)
    scores = scores + masks[0] if masks else scores
    if call.attrs["causal"]:
        rows = ir.reshape(ir.iota(query.shape[2]), [query.shape[2], 1])
        scores = ir.where(ir.iota(key.shape[2]) <= rows, scores, scores + FUTURE)
    largest = ir.detach(ir.reduce("max", scores, [3]))
    if call.attrs["evens_masked_rows"]:
        is_whole = ir.constant(key.shape[2] % 8, "int64").eq(0)
        largest = ir.where(is_whole & largest.eq(-math.inf), 0, largest)
    powers = ir.elementwise("exp", ir.elementwise("maximum", scores - largest, -64))
    return powers / ir.reduce("sum", powers, [3])


def _score_gradient(grad: Node, weights: Node, value: Node) -> Node:
    slopes = grad @ ir.swap_last(_for_each_head(value, grad))
    return weights * (slopes - ir.reduce("sum", slopes * weights, [3]))


def _attention_gradient(
    g: Node, y: Node, query: Node, key: Node, value: Node, *masks: Node
) -> list[Node]:
    # Only a learned mask keeps its nodes alive, so the kernel need not know of them.
    by_mask = [_score_gradient(g, _weights(y, query, key, *masks), value)] if masks else []
    return [*attention_grad(y, g), *by_mask]


def _expanded_attention(y: Node, query: Node, key: Node, value: Node, *masks: Node) -> list[Node]:
    output = _weights(y, query, key, *masks) @ _for_each_head(value, query)
    return [output, ir.constant(0, y.dtype, query.shape[:3])]


def _expanded_attention_grad(y: Node, grad: Node, *rest: Node) -> list[Node]:
    _output, _statistics, query, key, value, *masks = rest
    weights = _weights(y, query, key, *masks)
    scores = _kept(_score_gradient(grad, weights, value), masks) * y.attrs["scale"]
    return [
        scores @ _for_each_head(key, query),
        _summed_over_groups(ir.swap_last(scores) @ query, key),
        _summed_over_groups(ir.swap_last(weights) @ grad, value),
    ]


def _matmul_fits(y: Node, left: Node, right: Node, *epilogue: Node) -> bool:
    (*batch, rows, columns), depth = sizes_of(y), sizes_of(left)[-1]
    is_right = "packed_for" in y.attrs or sizes_of(right) == (*batch, depth, columns)
    return is_right and sizes_of(left) == (*batch, rows, depth)


def _attention_fits(y: Node, query: Node, key: Node, value: Node, *masks: Node) -> bool:
    (_, heads, _, depth), (_, key_heads, _, key_depth) = sizes_of(query), sizes_of(key)
    is_grouped = heads % max(key_heads, 1) == 0
    return is_grouped and depth == key_depth and sizes_of(key)[:3] == sizes_of(value)[:3]


define(
    "matmul",
    Kind.KERNEL,
    _matmul_fits,
    lambda g, y, a, b: [g @ ir.swap_last(b), ir.swap_last(a) @ g],
    flops=lambda y, a, *rest: 2 * y.size * a.shape[-1],
)
define("pack", Kind.KERNEL, lambda y, matrix: y.ndim == matrix.ndim + 1, None)
define("unpack", Kind.KERNEL, lambda y, packed, indices: y.ndim == indices.ndim + 1, None)
define(
    "attention",
    Kind.KERNEL,
    _attention_fits,
    _attention_gradient,
    expand=_expanded_attention,
    flops=lambda y, query, key, *rest: 4 * query.size * key.shape[2],
)
define(
    "attention_grad",
    Kind.KERNEL,
    lambda y, grad, output, statistics, *rest: _attention_fits(y, *rest),
    None,
    expand=_expanded_attention_grad,
    flops=lambda y, grad, output, statistics, query, key, *rest: 10 * query.size * key.shape[2],
)
define("result", Kind.RESULT, lambda y, call: call.kind is Kind.KERNEL, None)
