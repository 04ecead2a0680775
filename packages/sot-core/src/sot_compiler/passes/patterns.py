"""Rewrites of several nodes at once, which apply only where nothing else uses the inner ones.

They change nodes in place, since gradient rules hold on to the nodes that they were made with.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from sot_compiler import ir
from sot_compiler.ir import Node, same_shape, topological
from sot_compiler.ir.symbols import hint, same
from sot_compiler.passes.simplify import constant_value
from sot_compiler.schedule.indexing import estimate, surely
from sot_compiler.schedule.materialize import ALWAYS_IN_MEMORY, beneath_views

_ABSORBS_ANY_SCORE = -1e30
_SHORT_PRODUCT = 64
"""With fewer terms in each sum, a matrix product spends its time on writing the result."""


class _Uses:
    def __init__(self, roots: Sequence[Node]) -> None:
        self.nodes = topological(roots)
        self.users: dict[Node, list[Node | None]] = collections.defaultdict(list)
        for root in roots:
            self.users[root].append(None)
        for node in self.nodes:
            for each in node.inputs:
                self.users[each].append(node)

    def only_user(self, node: Node) -> Node | None:
        users = self.users[node]
        return users[0] if len(users) == 1 else None


def _become(node: Node, other: Node) -> None:
    node.op, node.inputs, node.attrs = "reshape", (other,), {}


def recognise_attention(roots: Sequence[Node], needs_gradient: Callable[[Node], bool]) -> None:
    """Finds ``softmax(q @ k.T * scale + mask) @ v``. It runs before gradients are taken."""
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
        _become(node, ir.attention(q, k, v, next(iter(mask), None), scale * factor, False)[0])


def _unmasked(
    scores: Node, needs_gradient: Callable[[Node], bool]
) -> tuple[Node, float, list[Node]]:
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
            highest = -math.inf if needs_gradient(inner) else _ABSORBS_ANY_SCORE
            if (lowest := constant_value(filling)) is None or not lowest <= highest:
                break
            choices = (0, filling) if inner is first else (filling, 0)
            mask = ir.where(condition, *choices)
        else:
            break
        if needs_gradient(mask):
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


def merge_sums(roots: Sequence[Node]) -> None:
    """Gradients pile up as long sums, whose terms can often be computed as one."""
    uses = _Uses(roots)
    for node in uses.nodes:
        user = uses.only_user(node)
        if node.op != "add" or (user is not None and user.op == "add"):
            continue
        terms, pending = [], list(node.inputs)
        while pending:
            term = pending.pop()
            if term.op == "add" and uses.only_user(term) is not None:
                pending += term.inputs
            else:
                terms.append(term)
        groups: dict[object, list[Node]] = collections.defaultdict(list)
        for term in reversed(terms):
            groups[_kind(term) if uses.only_user(term) is not None else None].append(term)
        merged = [_merge(group) if kind else group for kind, group in groups.items()]
        if sum(map(len, merged)) < len(terms):
            _become(node, functools.reduce(Node.__add__, [t for group in merged for t in group]))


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
    swap = [*range(first.ndim - 2), first.ndim - 1, first.ndim - 2]
    lefts = ir.concat([ir.permute(source, swap) for source in sources], first.ndim - 2)
    return [ir.matmul(ir.permute(lefts, swap), rights)]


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


def transpose_products(roots: Sequence[Node]) -> None:
    """``(a.T @ b).T`` as ``b.T @ a``: the gradient of a transposed weight, for one."""
    uses = _Uses(roots)
    for node in uses.nodes:
        if _swaps_rows_and_columns(node) and (inner := _plain(node.inputs[0])).op == "matmul":
            left, right = inner.inputs
            is_private = all(len(uses.users[each]) == 1 for each in (inner, node.inputs[0]))
            if is_private and _swaps_rows_and_columns(left):
                swapped = ir.matmul(ir.swap_last(right), ir.swap_last(left))
                _become(node, ir.permute(ir.swap_last(swapped), node.attrs["axes"]))


def _swaps_rows_and_columns(node: Node) -> bool:
    return node.op == "permute" and node.attrs["axes"][-1] == node.ndim - 2


def fold_epilogues(roots: Sequence[Node]) -> None:
    """Gives a product the scale, bias, addend and clamp that follow it, to apply in registers."""
    uses = _Uses(roots)
    claimed: set[Node] = set()
    for node in reversed(uses.nodes):
        if node.op not in ("matmul", "conv", "conv_input_grad"):
            continue
        axis = -1 if node.op == "matmul" else 1
        parts: dict[str, Any] = {}
        last = node
        while (user := uses.only_user(last)) is not None and user not in claimed:
            if user.op == "reshape":
                if axis == 1 or not user.ndim or not same(user.shape[-1], node.shape[-1]):
                    break
            elif not _absorb(parts, user, last, axis, uses):
                break
            claimed.add(last := user)
        if not parts.keys() & {"low", "high"} and (relu := _rectifier(last, uses)) is not None:
            parts["rectifies"], last = True, relu
        if parts:
            if "addend" in parts:
                parts["addend"] = ir.reshape(parts["addend"], node.shape)
            names = tuple(name for name in ("scale", "bias", "addend") if name in parts)
            inputs = *node.inputs, *(parts.pop(name) for name in names)
            attrs = {**node.attrs, **parts, "epilogue": names}
            _become(last, Node(node.op, inputs, node.shape, node.dtype, **attrs))


def _rectifier(value: Node, uses: _Uses) -> Node | None:
    """``where(value > 0, value, 0)``, if that is all that uses the value."""
    test, choice, *others = *uses.users[value], None, None
    if test is None or choice is None or len(others) > 2:
        return None
    is_test = test.op == "gt" and test.inputs[0] is value and constant_value(test.inputs[1]) == 0
    is_choice = choice.op == "where" and choice.inputs[:2] == (test, value)
    is_zero = is_choice and repr(constant_value(choice.inputs[2])) in ("0", "0.0")
    return choice if is_test and is_zero and len(uses.users[test]) == 1 else None


def _absorb(parts: dict[str, Any], user: Node, value: Node, axis: int, uses: _Uses) -> bool:
    if len(user.inputs) != 2 or user.op not in ("add", "sub", "mul", "div", "maximum", "minimum"):
        return False
    is_first = user.inputs[0] is value
    other = user.inputs[is_first]
    if user.op in ("maximum", "minimum"):
        bound, name = constant_value(other), "low" if user.op == "maximum" else "high"
        if bound is None or math.isnan(bound) or name in parts or "high" in parts:
            return False
        parts[name] = float(bound)
        return True
    if parts.keys() - {"scale", "bias"} or (user.op in ("sub", "div") and not is_first):
        return False
    column = _per_column(other, axis)
    if column is None:
        source = beneath_views(other)
        is_stored = source.op in (*ALWAYS_IN_MEMORY, "input") or len(uses.users[source]) > 1
        if user.op != "add" or other.op == "broadcast" or not is_stored:
            return False
        parts["addend"] = other
    elif user.op in ("add", "sub"):
        term = column if user.op == "add" else -column
        parts["bias"] = parts["bias"] + term if "bias" in parts else term
    elif user.op == "mul":
        parts["scale"] = parts["scale"] * column if "scale" in parts else column
        if "bias" in parts:
            parts["bias"] = parts["bias"] * column
    else:
        return False
    return True


def _per_column(node: Node, axis: int) -> Node | None:
    """The vector that a node repeats along every other axis."""
    source = node.inputs[0] if node.op == "broadcast" else node
    if not same(source.size, source.shape[axis]):
        return None
    return ir.broadcast(ir.reshape(source, [source.size]), [node.shape[axis]])
