"""Has products and convolutions read frozen weights in their kernels' own layouts.

It only adds nodes that depend on frozen inputs alone. Freezing then computes those once.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence
from typing import Any

from sot_compiler import ir
from sot_compiler.ir import Function, Node, Users, rewrite, same_shape, topological
from sot_compiler.ir.symbols import Expr, same
from sot_compiler.kernels.choice import choose
from sot_compiler.kernels.gemm.weights import pack
from sot_compiler.options import Options
from sot_compiler.passes.epilogues import epilogue_of, with_epilogue
from sot_compiler.passes.simplify import simplify

_FEWEST_NARROWED = 4096


def frozen_nodes(roots: Sequence[Node]) -> set[Node]:
    """Those that are the same in every call."""
    frozen: set[Node] = set()
    for node in topological(roots):
        is_fixed = (
            node.attrs.get("frozen") if node.op == "input" else frozen.issuperset(node.inputs)
        )
        if is_fixed and not _has_symbols((node.shape, *node.attrs.values())):
            frozen.add(node)
    return frozen


def _has_symbols(value: object) -> bool:
    if isinstance(value, (tuple, list)):
        return any(map(_has_symbols, value))
    return isinstance(value, (Expr, Function))  # A scan's body may have some.


def rounded_inputs(function: Function, options: Options) -> dict[int, list[Any]]:
    """The inputs that are stored narrow, by place, each with the arguments of ``rounded``."""
    axes = _narrowed(function.roots) if options.weights else {}
    places = enumerate(function.inputs)
    return {place: [options.weights, axes[node]] for place, node in places if node in axes}


def _narrowed(roots: Sequence[Node]) -> dict[Node, int]:
    """Frozen weights that are only multiplied by and looked up in, and the axis of their blocks.

    One that has other uses stays as it is, so that each input has one value.
    """
    users, found = Users(roots), {}

    def axes_of_uses(node: Node, axes: tuple[int, int]) -> set[int | None]:
        uses: set[int | None] = set()
        for user in users[node]:
            if user is None:
                uses.add(None)
            elif user.op == "permute":
                uses |= axes_of_uses(
                    user, (axes[user.attrs["axes"][0]], axes[user.attrs["axes"][1]])
                )
            elif user.op == "reshape" and same_shape(user.shape, node.shape):
                uses |= axes_of_uses(user, axes)
            elif user.op == "matmul" and user.inputs[0] is not node:
                uses.add(axes[0])
            else:
                uses.add(axes[1] if user.op == "gather" and len(user.inputs) == 2 else None)
        return uses

    for node in frozen_nodes(roots):
        if node.op != "input" or node.dtype != "float32" or node.size < _FEWEST_NARROWED:
            continue
        if node.ndim == 2:
            axis, *others = axes_of_uses(node, (0, 1))
            if axis is not None and not others:
                found[node] = axis
        elif node.ndim == 4 and all(_convolves_with(user, node) for user in users[node]):
            found[node] = 1
    return found


def _convolves_with(user: Node | None, filters: Node) -> bool:
    if user is None or user.op != "conv" or user.inputs[0] is filters:
        return False
    return same(user.attrs["groups"], 1)


def narrow_weights(roots: Sequence[Node], weights: str) -> list[Node]:
    """Marks the products with narrow weights, and looks embeddings up in packed tables."""
    narrowed, replacements = _narrowed(roots), {}
    for node in topological(roots):
        if node.op in ("matmul", "conv") and ir.beneath_views(node.inputs[1]) in narrowed:
            replacements[node] = node.with_inputs(node.inputs, weights=weights)
        elif node.op == "gather" and ir.beneath_views(node.inputs[0]) in narrowed:
            table, indices = node.inputs
            replacements[node] = ir.unpack(pack(ir.swap_last(table), weights), indices)
    return rewrite(roots, replacements)


def pack_weights(roots: Sequence[Node]) -> list[Node]:
    """It runs after epilogues have been folded."""
    if not any(node.attrs.get("frozen") for node in topological(roots)):
        return list(roots)
    roots = _merge_products(_scale_filters(roots))
    frozen, packed = frozen_nodes(roots), {}
    for node in topological(roots):
        if node.op not in ("matmul", "conv") or node.inputs[1] not in frozen:
            continue
        if (kernel := choose(node, packs=True)) and kernel.pack:
            operands = node.inputs[0], *kernel.pack(node)
            packed[node] = with_epilogue(node, operands, epilogue_of(node), packed_for=kernel.name)
    return simplify(rewrite(roots, packed))  # Which also makes one copy of what was packed twice.


def _scale_filters(roots: Sequence[Node]) -> list[Node]:
    """Folds a batch norm into the convolution before it."""
    frozen, scaled = frozen_nodes(roots), {}
    for node in topological(roots):
        steps = epilogue_of(node)
        # Narrow filters are rounded as the user has them, which is what the check compares with.
        if node.op != "conv" or "scale" not in steps or "weights" in node.attrs:
            continue
        x, weight = node.inputs[:2]
        if not frozen.issuperset([weight, *(steps[name] for name in steps if name != "addend")]):
            continue
        scale = steps.pop("scale")
        if "bias" in steps:
            bias = steps.pop("bias") * scale
            steps["shift"] = bias + steps["shift"] if "shift" in steps else bias
        weight = weight * ir.reshape(scale, [scale.size, 1, 1, 1])
        scaled[node] = with_epilogue(node, (x, weight), steps)
    return rewrite(roots, scaled)


def _merge_products(roots: Sequence[Node]) -> list[Node]:
    """``x @ a`` and ``x @ b`` become the two parts of ``x @ concat(a, b)``."""
    users, frozen, merged = Users(roots), frozen_nodes(roots), {}
    groups: dict[object, list[Node]] = collections.defaultdict(list)
    for node in users.nodes:
        if node.op != "matmul" or node.ndim != 2 or "addend" in epilogue_of(node):
            continue
        # Merging would make a second copy of weights that have another use.
        weight = ir.beneath_views(node.inputs[1])
        if (
            frozen.issuperset(node.inputs[1:])
            and len(users[weight]) == len(users[node.inputs[1]]) == 1
        ):
            groups[node.inputs[0], repr(node.attrs)].append(node)
    for first, *rest in groups.values():
        if not rest:
            continue
        parts = zip(first.inputs[1:], *(node.inputs[1:] for node in rest))
        joined = [ir.concat(operands, operands[0].ndim - 1) for operands in parts]
        shape = first.shape[0], joined[0].shape[1]
        with ir.attributed_to(first.origin):
            whole = Node("matmul", (first.inputs[0], *joined), shape, first.dtype, **first.attrs)
        ends = itertools.accumulate(node.shape[1] for node in (first, *rest))
        for node, end in zip((first, *rest), ends):
            merged[node] = ir.narrow(whole, 1, end - node.shape[1], node.shape[1])
    return rewrite(roots, merged)
