"""Chooses the kernel for a node."""

from __future__ import annotations

from sot_compiler.ir import Node
from sot_compiler.kernels import attention, conv, gemm, pool, selection, sort
from sot_compiler.kernels.record import Kernel, channels_last, picture
from sot_compiler.views import CHANNELS_LAST

KERNELS = {
    kernel.name: kernel
    for family in (gemm, conv, pool, attention, sort, selection)
    for kernel in family.KERNELS
}
"""Of those that apply to a node, the first is taken."""


def choose(node: Node, *, packs: bool = False) -> Kernel | None:
    """If it ``packs``, among the kernels for frozen weights. A packed node names its own."""
    if "packed_for" in node.attrs:
        return KERNELS[node.attrs["packed_for"]]
    for kernel in KERNELS.values():
        if kernel.op == node.op and bool(kernel.pack) == packs and kernel.applies(node):
            return kernel
    return None


def has_kernel(node: Node) -> bool:
    return choose(node) is not None


def images(node: Node) -> list[Node]:
    """Those of the node and its inputs that its kernel wants laid out channels-last."""
    if not (kernel := choose(node)):
        return []
    wanted = [
        x for x, layout in zip(node.inputs, kernel.inputs) if layout in (channels_last, picture)
    ]
    return [*wanted, node] if kernel.order == CHANNELS_LAST else wanted
