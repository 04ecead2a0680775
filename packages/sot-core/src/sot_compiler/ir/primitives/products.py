"""Matrix products and attention, which hand-written kernels compute."""

from __future__ import annotations

import math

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


def matmul(left: Node, right: Node) -> Node:
    """``[..., m, k] @ [..., k, n]``. The node's inputs have the same batch axes."""
    require(is_float(ir.typed((left, right))[0].dtype), f"matmul of {left.dtype} is not compiled")
    require(left.shape[-1] == right.shape[-2], "the inner sizes differ")
    batch = ir.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    inputs = [ir.broadcast(each, batch + each.shape[-2:]) for each in (left, right)]
    return Node("matmul", inputs, (*batch, left.shape[-2], right.shape[-1]), left.dtype)


def attention(
    query: Node, key: Node, value: Node, mask: Node | None, scale: float, causal: bool
) -> tuple[Node, Node]:
    """``softmax(query @ key.T * scale + mask) @ value``, and each row's logsumexp.

    All are [batch, heads, length, features], with the same heads. The mask is added, and gets no
    gradient. With ``causal``, query ``i`` sees the keys up to ``i``.
    """
    rows = query.shape[:3]
    masks = [] if mask is None else [ir.broadcast(mask, (*rows, key.shape[2]))]
    inputs = ir.typed((query, key, value, *masks))
    call = Node("attention", inputs, (), query.dtype, scale=scale, causal=causal)
    return result(call, 0, (*rows, value.shape[3])), result(call, 1, rows)


def attention_grad(call: Node, grad: Node) -> tuple[Node, ...]:
    """The gradients of query, key and value, for an "attention" node and its output's gradient.

    The new node's inputs are ``(grad, output, logsumexp, query, key, value[, mask])``.
    """
    saved = result(call, 0, grad.shape), result(call, 1, grad.shape[:3])
    grads = Node("attention_grad", (grad, *saved, *call.inputs), (), grad.dtype, **call.attrs)
    return tuple(result(grads, index, each.shape) for index, each in enumerate(call.inputs[:3]))


def result(call: Node, index: int, shape: Shape) -> Node:
    """One output of a primitive that has several, and so has no value of its own."""
    return Node("result", (call,), shape, call.dtype, index=index)


def _weights(call: Node, query: Node, key: Node, *masks: Node) -> Node:
    scores = sum(masks, query @ ir.swap_last(key) * call.attrs["scale"])
    if call.attrs["causal"]:
        rows = ir.reshape(ir.iota(query.shape[2]), [query.shape[2], 1])
        scores = ir.where(ir.iota(key.shape[2]) <= rows, scores, -math.inf)
    powers = ir.elementwise("exp", scores - ir.detach(ir.reduce("max", scores, [3])))
    return powers / ir.reduce("sum", powers, [3])


def _score_gradient(grad: Node, weights: Node, value: Node) -> Node:
    slopes = grad @ ir.swap_last(value)
    return weights * (slopes - ir.reduce("sum", slopes * weights, [3]))


def _attention_gradient(
    g: Node, y: Node, query: Node, key: Node, value: Node, *masks: Node
) -> list[Node]:
    # Only a learned mask keeps its nodes alive, so the kernel need not know of them.
    by_masks = [_score_gradient(g, _weights(y, query, key, mask), value) for mask in masks]
    return [*attention_grad(y, g), *by_masks]


def _expanded_attention(y: Node, query: Node, key: Node, value: Node, *masks: Node) -> list[Node]:
    return [_weights(y, query, key, *masks) @ value, ir.constant(0, y.dtype, query.shape[:3])]


def _expanded_attention_grad(y: Node, grad: Node, *rest: Node) -> list[Node]:
    _output, _statistics, query, key, value, *masks = rest
    weights = _weights(y, query, key, *masks)
    scores = _score_gradient(grad, weights, value) * y.attrs["scale"]
    return [scores @ key, ir.swap_last(scores) @ query, ir.swap_last(weights) @ grad]


def _matmul_fits(y: Node, left: Node, right: Node, *epilogue: Node) -> bool:
    (*batch, rows, columns), depth = sizes_of(y), sizes_of(left)[-1]
    return (sizes_of(left), sizes_of(right)) == ((*batch, rows, depth), (*batch, depth, columns))


def _attention_fits(y: Node, query: Node, key: Node, value: Node, *masks: Node) -> bool:
    return sizes_of(query)[3] == sizes_of(key)[3] and sizes_of(key)[:3] == sizes_of(value)[:3]


define(
    "matmul",
    Kind.KERNEL,
    _matmul_fits,
    lambda g, y, a, b: [g @ ir.swap_last(b), ir.swap_last(a) @ g],
)
define("attention", Kind.KERNEL, _attention_fits, _attention_gradient, expand=_expanded_attention)
define(
    "attention_grad",
    Kind.KERNEL,
    lambda y, grad, output, statistics, *rest: _attention_fits(y, *rest),
    None,
    expand=_expanded_attention_grad,
)
define("result", Kind.RESULT, lambda y, call: call.kind is Kind.KERNEL, None)
