"""Finds attention, for which there is a kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Sequence

from sot_compiler import ir
from sot_compiler.ir import Node, rewrite, same_shape, topological
from sot_compiler.passes.simplify import constant_value

_ABSORBS_ANY_SCORE = -1e30


def fuse_attention(roots: Sequence[Node], needs_gradient: Container[Node] = ()) -> list[Node]:
    """Finds ``softmax(q @ k.T * scale + mask) @ v``. It runs before gradients are taken."""
    fused = {}
    for node in topological(roots):
        if node.op != "matmul" or node.dtype != "float32" or node.ndim not in (3, 4):
            continue
        weights = _plain(node.inputs[0])
        if weights.attrs.get("softmax") != node.ndim - 1:
            continue
        scores, scale, masks = _unmasked(weights.inputs[1], needs_gradient)
        if scores.op != "matmul" or not same_shape(scores.shape, weights.shape):
            continue
        queries, factor = _unscaled(scores.inputs[0])
        mask = [functools.reduce(Node.__add__, masks)] if masks else []
        q, k, v, *mask = (
            ir.reshape(each, (1,) * (4 - node.ndim) + each.shape)
            for each in (queries, ir.swap_last(scores.inputs[1]), node.inputs[1], *mask)
        )
        output, _ = ir.attention(q, k, v, next(iter(mask), None), scale * factor, False)
        fused[node] = ir.reshape(output, node.shape)
    return rewrite(roots, fused)


def _unmasked(scores: Node, needs_gradient: Container[Node]) -> tuple[Node, float, list[Node]]:
    """The scores as ``node * scale + sum(masks)``."""
    masks, scale = [], 1.0
    while True:
        scores, factor = _unscaled(scores)
        scale *= factor
        if scores.op == "add":
            inner, mask = sorted(map(_plain, scores.inputs), key=_has_product, reverse=True)
        elif scores.op == "where" and scale > 0:
            condition, first, second = scores.inputs
            inner, filling = (first, second) if _has_product(first) else (second, first)
            # A row with nothing but a finite filling passes no gradient on, unlike a sum with it.
            highest = -math.inf if inner in needs_gradient else _ABSORBS_ANY_SCORE
            if (lowest := constant_value(filling)) is None or not lowest <= highest:
                break
            choices = (0, filling) if inner is first else (filling, 0)
            mask = ir.where(condition, *choices)
        else:
            break
        if mask in needs_gradient:
            break
        scores = inner
        masks.append(mask if scale == 1 else mask * scale)
    return scores, scale, masks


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
