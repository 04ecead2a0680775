"""Finds the tensors that are laid out channels-last, and where they turn back for an output."""

from __future__ import annotations

import collections
from collections.abc import Container, Sequence

from sot_compiler.ir import Kind, Node, same_shape
from sot_compiler.ir.symbols import estimate, hint
from sot_compiler.kernels.choice import has_kernel, images

_FEWEST_CHANNELS = 8
_LARGE_OUTPUT, _ENLARGEMENT = 1 << 15, 4


def images_among(nodes: Sequence[Node]) -> set[Node]:
    """The nodes that are best laid out as convolutions want them: all that touch one's images."""
    neighbours: dict[Node, list[Node]] = collections.defaultdict(list)
    pending: list[Node] = []
    for node in nodes:
        if has_kernel(node):
            pending += images(node)
        elif node.primitive.keeps_axes or _only_respells(node):
            for each in node.inputs:
                neighbours[node].append(each)
                neighbours[each].append(node)
    found: set[Node] = set()
    while pending:
        node = pending.pop()
        if node not in found and hint(node.shape[1]) >= _FEWEST_CHANNELS:
            found.add(node)
            if node.op != "broadcast":  # Its users have nothing to do with each other.
                pending += neighbours[node]
    return found


def _only_respells(node: Node) -> bool:
    return node.op == "reshape" and same_shape(node.shape, node.inputs[0].shape)


def small_sources(output: Node, stored: Container[Node]) -> dict[Node, int]:
    """The tensors from whose rows an output is gathered, each with the axis that becomes its last.

    Transposing those is cheaper than transposing the output, as when a segmentation's scores are
    resized to the image. It is empty if the output reads anything large.
    """
    size, found = estimate(output.shape), {}
    pending, seen = [(output, output.ndim - 1)] if size >= _LARGE_OUTPUT else [], set()
    while pending:
        node, axis = _beneath_permutations(*pending.pop())
        if (node, axis) in seen or node.op in ("broadcast", "constant"):
            continue
        seen.add((node, axis))
        if node in stored and node is not output:
            return {}
        if node.kind is Kind.ELEMENTWISE:
            pending += [(each, axis) for each in node.inputs]
            continue
        if node.op != "gather" or axis < node.inputs[1].ndim:
            return {}
        source, axis = _beneath_permutations(node.inputs[0], axis - node.ndim + node.inputs[0].ndim)
        if estimate(source.shape) * _ENLARGEMENT > size or source.kind in (Kind.VIEW, Kind.SOURCE):
            return {}
        found[source] = axis
    return found


def _beneath_permutations(node: Node, axis: int) -> tuple[Node, int]:
    while node.op == "permute":
        node, axis = node.inputs[0], node.attrs["axes"][axis]
    return node, axis
