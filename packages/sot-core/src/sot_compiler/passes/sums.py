"""Rearranges the sums and products that gradients are made of."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from typing import Any

from sot_compiler import ir
from sot_compiler.ir import Node, Users, rewrite
from sot_compiler.ir.symbols import estimate, hint, same, surely

_SHORT_PRODUCT = 64
"""With fewer terms in each sum, a matrix product spends its time on writing the result."""


def merge_sums(roots: Sequence[Node], *, trains: bool) -> list[Node]:
    """Gradients pile up as long sums, whose terms can often be computed as one.

    Merged terms are all in memory at once. Only if it ``trains`` does eager keep them too.
    """
    users, sums = Users(roots), {}
    for node in users.nodes:
        user = users.only(node)
        if node.op != "add" or (user is not None and user.op == "add"):
            continue
        terms, pending = [], list(node.inputs)
        while pending:
            term = pending.pop()
            if term.op == "add" and users.only(term) is not None:
                pending += term.inputs
            else:
                terms.append(term)
        groups: dict[object, list[Node]] = collections.defaultdict(list)
        for term in reversed(terms):
            is_bounded = term.op == "pad" or all(isinstance(x.size, int) for x in term.inputs)
            may_merge = users.only(term) is not None and (trains or is_bounded)
            groups[_kind(term) if may_merge else None].append(term)
        merged = [_merge(group) if kind else group for kind, group in groups.items()]
        if sum(map(len, merged)) < len(terms):
            total = functools.reduce(Node.__add__, [term for group in merged for term in group])
            sums[node] = ir.reshape(total, node.shape)
    return rewrite(roots, sums)


def _kind(term: Node) -> object:
    """Terms of one kind may be merged."""
    if term.op == "matmul" and hint(term.inputs[0].shape[-1]) < _SHORT_PRODUCT:
        return "matmul"
    if term.op == "sum" and len(term.attrs["axes"]) == 1 and estimate(term.inputs[0].shape) <= 4096:
        return "sum", term.attrs["axes"]
    if term.op == "pad" and set(term.attrs["steps"]) == {1} and term.attrs["value"] == 0:
        sizes = zip(term.shape, term.inputs[0].shape)
        axes = [axis for axis, (whole, part) in enumerate(sizes) if not same(whole, part)]
        return ("pad", axes[0]) if len(axes) == 1 else None
    return None


def _merge(terms: list[Node]) -> list[Node]:
    first, sources = terms[0], [term.inputs[0] for term in terms]
    if first.op == "pad":
        return _side_by_side(terms) if len(terms) > 1 else terms
    if len(terms) < 4:
        return terms
    if first.op == "sum":
        (axis,) = first.attrs["axes"]
        return [ir.reduce("sum", ir.concat(sources, axis), [axis])]
    rights = ir.concat([term.inputs[1] for term in terms], first.ndim - 2)
    lefts = ir.concat([ir.swap_last(source) for source in sources], first.ndim - 2)
    return [ir.matmul(ir.swap_last(lefts), rights)]


def _side_by_side(pads: list[Node]) -> list[Node]:
    """Pads that do not overlap are a concatenation."""
    kind: Any = _kind(pads[0])
    axis, shape, dtype = kind[1], pads[0].shape, pads[0].dtype
    parts, others, end = [], [], 0

    def fill(up_to: Any) -> None:
        if not same(up_to, end):
            parts.append(ir.constant(0, dtype, (*shape[:axis], up_to - end, *shape[axis + 1 :])))

    for pad in sorted(pads, key=lambda each: hint(each.attrs["starts"][axis])):
        start = pad.attrs["starts"][axis]
        if surely(start >= end):
            fill(start)
            parts.append(pad.inputs[0])
            end = start + pad.inputs[0].shape[axis]
        else:
            others.append(pad)
    fill(shape[axis])
    return [ir.concat(parts, axis), *others] if len(others) < len(pads) - 1 else pads


def transpose_products(roots: Sequence[Node]) -> list[Node]:
    """``(a.T @ b).T`` as ``b.T @ a``: the gradient of a transposed weight, for one."""
    users, products = Users(roots), {}
    for node in users.nodes:
        if _swaps_rows_and_columns(node) and (inner := node.inputs[0]).op == "matmul":
            left, right = inner.inputs
            if len(users[inner]) == 1 and _swaps_rows_and_columns(left):
                swapped = ir.matmul(ir.swap_last(right), ir.swap_last(left))
                products[node] = ir.permute(ir.swap_last(swapped), node.attrs["axes"])
    return rewrite(roots, products)


def _swaps_rows_and_columns(node: Node) -> bool:
    return node.op == "permute" and node.attrs["axes"][-1] == node.ndim - 2
