"""Finds attention, for which there is a kernel."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from sot_compiler import ir
from sot_compiler.ir import Node, rewrite, same_shape, topological
from sot_compiler.ir.symbols import same
from sot_compiler.passes.simplify import constant_value

_HEADS = 1


def fuse_attention(roots: Sequence[Node], needs_gradient: Collection[Node] = ()) -> list[Node]:
    """Finds ``softmax(q @ k.T) @ v``, with scores that are scaled, added to and filled.

    It runs before gradients are taken.
    """
    fused = {}
    for node in topological(roots):
        if node.op == "matmul" and (output := _as_attention(node, needs_gradient)) is not None:
            fused[node] = ir.reshape(output, node.shape)
    return _share_heads(rewrite(roots, fused), trains=bool(needs_gradient))


class _Scores(NamedTuple):
    """``where(keep, product * scale, 0) + mask``."""

    product: Node
    scale: float = 1.0
    mask: Node | None = None
    keep: Node | None = None
    is_added_to: bool = False


def _as_attention(node: Node, needs_gradient: Collection[Node]) -> Node | None:
    weights = _plain(node.inputs[0])
    is_softmax = weights.attrs.get("softmax") == node.ndim - 1
    if node.dtype != "float32" or node.ndim not in (3, 4) or not is_softmax:
        return None
    scores = _scores(weights.inputs[1], needs_gradient)
    if scores is None or not same_shape(scores.product.shape, weights.shape):
        return None
    queries, factor = _unscaled(scores.product.inputs[0])
    operands = queries, ir.swap_last(scores.product.inputs[1]), node.inputs[1]
    q, k, v = (ir.reshape(x, (1,) * (4 - node.ndim) + x.shape) for x in operands)
    evens = weights.attrs.get("evens_masked_rows", True)
    return ir.attention(q, k, v, scores.mask, scores.scale * factor, False, scores.keep, evens)[0]


def _scores(node: Node, needs_gradient: Collection[Node]) -> _Scores | None:
    inner, factor = _unscaled(node)
    if inner.op == "matmul":
        return _Scores(inner, factor)
    if inner.op not in ("add", "where"):
        return None
    first, second = inner.inputs[-2:]
    is_first = _has_product(first)
    other = second if is_first else first
    if other in needs_gradient or not (
        scores := _scores(first if is_first else second, needs_gradient)
    ):
        return None
    if inner.op == "add":
        mask = other if scores.mask is None else scores.mask + other
        scores = scores._replace(mask=mask, is_added_to=True)
    else:
        keep = inner.inputs[0] if is_first else ~inner.inputs[0]
        mask = ir.where(keep, 0 if scores.mask is None else scores.mask, other)
        scores = scores._replace(
            mask=mask, keep=keep if scores.keep is None else scores.keep & keep
        )
    if factor == 1:
        return scores
    # A factor may not be distributed over a sum, which could overflow or cancel before it.
    if scores.is_added_to:
        return None
    return scores._replace(scale=scores.scale * factor, mask=mask * factor)


def _share_heads(roots: Sequence[Node], *, trains: bool) -> list[Node]:
    """The kernel reads keys and values that several heads share where they are."""
    shared = {}
    for node in topological(roots):
        if node.op == "attention":
            query, key, value, *masks = node.inputs
            k, v = _unrepeated(key, _HEADS), _unrepeated(value, _HEADS)
            if k is not None and v is not None and same(k.shape[_HEADS], v.shape[_HEADS]):
                if trains:  # Eager's backward pass reads the repeated copies.
                    k, v = ir.copy(k), ir.copy(v)
                shared[node] = node.with_inputs((query, k, v, *masks))
    return rewrite(roots, shared)


def _unrepeated(node: Node, axis: int) -> Node | None:
    """What the node repeats each element of, along the axis."""
    while _keeps_order(node) and same_shape(node.shape, node.inputs[0].shape):
        node = node.inputs[0]
    source = node.inputs[0] if node.inputs else node
    if node.op == "permute":
        single = _unrepeated(source, node.attrs["axes"][axis])
        return None if single is None else ir.permute(single, node.attrs["axes"])
    before, after = node.shape[:axis], node.shape[axis + 1 :]
    if node.op == "broadcast":
        return source if same_shape(source.shape, (*before, 1, *after)) else None
    if node.op != "reshape":
        return None
    while _keeps_order(source):
        source = source.inputs[0]
    if source.op != "broadcast" or source.ndim != node.ndim + 1:
        return None
    heads, group = source.shape[axis : axis + 2]
    is_split = same_shape(source.shape, (*before, heads, group, *after))
    if not is_split or not same_shape(source.inputs[0].shape, (*before, heads, 1, *after)):
        return None
    return ir.reshape(source.inputs[0], (*before, heads, *after))


def _keeps_order(node: Node) -> bool:
    return node.op == "reshape" or (node.op == "cast" and node.dtype == node.inputs[0].dtype)


def _unscaled(node: Node) -> tuple[Node, float]:
    """The node as another one times a number. Eager's ``x * c`` is ``x * c + 0``."""
    scale = 1.0
    while (node := _plain(node)).op in ("add", "mul", "div"):
        inner, number = node.inputs[0], constant_value(node.inputs[1])
        if number is None and node.op == "mul":
            inner, number = node.inputs[1], constant_value(node.inputs[0])
        if number is None or not math.isfinite(number) or (number == 0) != (node.op == "add"):
            break
        node, scale = inner, scale / number if node.op == "div" else scale * (number or 1)
    return node, scale


def _plain(node: Node) -> Node:
    """The node beneath operations that change nothing."""
    while node.op == "reshape" and same_shape(node.shape, node.inputs[0].shape):
        node = node.inputs[0]
    return node


def _has_product(node: Node, depth: int = 8) -> bool:
    is_passed = depth and node.op in ("add", "mul", "div", "reshape", "where")
    parts = node.inputs if is_passed else ()
    return node.op == "matmul" or any(_has_product(each, depth - 1) for each in parts)
