"""Matrix products, einsum and attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from sot_compiler import ir
from sot_compiler.ir import Node, permute, reduce, require, reshape, swap_last, where
from sot_core.ops import quirks
from sot_core.ops.rules.activations import dropout, softmax
from sot_core.ops.rules.arguments import positions
from sot_core.ops.rules.rearranging import repeat_axis
from sot_core.ops.rules.table import lowers

_HIDDEN = -1e4
"""What Paddle adds to the scores of the future, under ``is_causal``."""


@lowers("matmul mm bmm mv linalg.matmul Tensor.__matmul__")
def matmul(x: Node, y: Node, transpose_x: bool = False, transpose_y: bool = False) -> Node:
    left = reshape(x, (1, *x.shape)) if x.ndim == 1 else swap_last(x) if transpose_x else x
    right = reshape(y, (*y.shape, 1)) if y.ndim == 1 else swap_last(y) if transpose_y else y
    rows = left.shape[-2:-1] if x.ndim > 1 else ()
    columns = right.shape[-1:] if y.ndim > 1 else ()
    if right.ndim == 2:
        # One tall product, whose gradient for the right side needs no sum over the batch.
        tall = reshape(left, [math.prod(left.shape[:-1]), left.shape[-1]])
        return reshape(tall @ right, left.shape[:-2] + rows + columns)
    product = left @ right
    return reshape(product, product.shape[:-2] + rows + columns)


@lowers("F.linear")
def linear(x: Node, weight: Node, bias: Node | None = None) -> Node:
    return matmul(x, weight) if bias is None else matmul(x, weight) + bias


@lowers("addmm baddbmm")
def addmm(input: Node, x: Node, y: Node, beta: float = 1.0, alpha: float = 1.0) -> Node:
    require(beta != 0, "a beta of zero hides NaN")
    return matmul(x, y) * alpha + input * beta


@lowers("dot")
def dot(x: Node, y: Node) -> Node:
    require(x.shape == y.shape, "the shapes differ")
    return reduce("sum", x * y, [x.ndim - 1], keepdim=False)


lowers("outer")(lambda x, y: reshape(x, [x.size, 1]) * reshape(y, [1, y.size]))


@lowers("einsum")
def einsum(equation: str, *operands: Node) -> Node:
    inputs, arrow, output = equation.lower().replace(" ", "").partition("->")
    terms = inputs.split(",")
    require(len(terms) == len(operands), "the equation does not fit the operands")
    extra = [x.ndim - len(term) + 3 if "..." in term else 0 for term, x in zip(terms, operands)]
    batch = "0123456789"[: max(extra)]
    terms = [term.replace("...", batch[len(batch) - n :]) for term, n in zip(terms, extra)]
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    output = output.replace("...", batch)
    require(len(set(output)) == len(output), "a diagonal is not compiled")
    for term, x in zip(terms, operands):
        require(len(set(term)) == len(term) == x.ndim, "a diagonal is not compiled")

    labels, result = terms[0], operands[0]
    for turn in range(1, len(terms)):
        needed = output + "".join(terms[turn + 1 :])
        labels, result = _contract(labels, result, terms[turn], operands[turn], needed)
    labels, result = _only(labels, result, output)
    return permute(result, [labels.index(label) for label in output])


def _only(labels: str, x: Node, needed: str) -> tuple[str, Node]:
    summed = [axis for axis, label in enumerate(labels) if label not in needed]
    return "".join(c for c in labels if c in needed), reduce("sum", x, summed, keepdim=False)


def _contract(left: str, x: Node, right: str, y: Node, needed: str) -> tuple[str, Node]:
    (left, x), (right, y) = _only(left, x, needed + right), _only(right, y, needed + left)
    batch = [c for c in left if c in right and c in needed]
    inner = [c for c in left if c in right and c not in needed]
    rows, columns = [c for c in left if c not in right], [c for c in right if c not in left]

    def sizes(labels: str, node: Node, group: Sequence[str]) -> list[Any]:
        return [node.shape[labels.index(label)] for label in group]

    def matrices(labels: str, node: Node, first: list[str], second: list[str]) -> Node:
        merged = [math.prod(sizes(labels, node, group)) for group in (first, second)]
        ordered = permute(node, [labels.index(label) for label in batch + first + second])
        return reshape(ordered, sizes(labels, node, batch) + merged)

    require(sizes(left, x, inner) == sizes(right, y, inner), "a summed axis is broadcast")
    a, b = matrices(left, x, rows, inner), matrices(right, y, inner, columns)
    product = a @ b if inner else a * b
    shape = [*product.shape[:-2], *sizes(left, x, rows), *sizes(right, y, columns)]
    return "".join(batch + rows + columns), reshape(product, shape)


@lowers("F.bilinear")
def bilinear(x1: Node, x2: Node, weight: Node, bias: Node | None = None) -> Node:
    y = einsum("ni,oij,nj->no", x1, weight, x2)
    return y if bias is None else y + bias


@lowers("F.scaled_dot_product_attention")
def attention(
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Node | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    training: bool = True,
    backend: None = None,
    scale: float | None = None,
    enable_gqa: bool = True,
) -> Node:
    """The backend finds the pattern, where its kernel applies."""
    require(query.ndim == 4 and backend is None, "this attention is not compiled")
    q, k, v = (permute(each, [0, 2, 1, 3]) for each in (query, key, value))
    require(q.shape[1] % k.shape[1] == 0, "the heads do not match")
    k, v = (repeat_axis(each, 1, 1, q.shape[1] // k.shape[1]) for each in (k, v))
    scale = scale or q.shape[3] ** -0.5
    if not training and dropout_p != 0 and attn_mask is None:
        training = quirks.unmasked_attention_always_trains()
    is_dropping = training and dropout_p != 0
    if is_causal:
        require(attn_mask is None and q.shape[2] == k.shape[2], "this causal mask is not compiled")
        if q.dtype == "float32" and not is_dropping:
            return permute(ir.attention(q, k, v, None, scale, True)[0], [0, 2, 1, 3])
        square = [q.shape[2]] * 2
        is_future = positions(square, 1) > positions(square, 0)
        attn_mask = where(is_future, ir.constant(_HIDDEN, q.dtype), 0)
    scores = q @ swap_last(k) * scale
    if attn_mask is not None:
        if attn_mask.dtype == "bool":
            attn_mask = where(attn_mask, ir.constant(0, q.dtype), -math.inf)
        scores = scores + attn_mask
    return permute(dropout(softmax(scores), dropout_p, training=training) @ v, [0, 2, 1, 3])
