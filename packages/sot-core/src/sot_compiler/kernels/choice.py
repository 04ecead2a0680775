"""Chooses the kernel for a node, and has it write its call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sot_compiler.ir import Node
from sot_compiler.ir.symbols import Expr, Number
from sot_compiler.kernels import attention, conv, gemm, pool, sort
from sot_compiler.kernels.calls import Code, Epilogue
from sot_compiler.kernels.record import Kernel, Layouts, Site, channels_last, picture
from sot_compiler.schedule.indexing import CHANNELS_LAST, View
from sot_compiler.schedule.steps import Call

KERNELS = {
    kernel.name: kernel
    for family in (gemm, conv, pool, attention, sort)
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


def emit(node: Node, call: Call, layouts: Layouts) -> tuple[Code, Sequence[View]]:
    """The C that computes the node, and where each of its results then lies."""

    def real(number: Number) -> float | str:
        if isinstance(number, Expr):
            return f"n[{call.number(number, is_real=True)}].real"
        return number

    kernel = choose(node)
    assert kernel, f"no kernel computes {node}"
    own = node.inputs[: len(node.inputs) - len(node.attrs.get("epilogue", ()))]
    inputs = [call.operand(layout(each, layouts)) for layout, each in zip(kernel.inputs, own)]
    parts: dict[str, Any] = {
        name: call.address(layouts.in_order(each, kernel.order if name == "addend" else None))
        for name, each in zip(node.attrs.get("epilogue", ()), node.inputs[len(own) :])
    }
    parts |= {
        name: node.attrs[name] for name in ("activation", "low", "high") if name in node.attrs
    }
    if kernel.results:
        views = [View.allocate(shape, node.dtype, order) for shape, order in kernel.results(node)]
    else:
        views = [layouts.destination(node, kernel.order)]
    results = [call.operand(view, write=True) for view in views]
    return kernel.write(Site(node, results, inputs, Epilogue(**parts), real)), views


def images(node: Node) -> list[Node]:
    """Those of the node and its inputs that its kernel wants laid out channels-last."""
    if not (kernel := choose(node)):
        return []
    wanted = [
        x for x, layout in zip(node.inputs, kernel.inputs) if layout in (channels_last, picture)
    ]
    return [*wanted, node] if kernel.order == CHANNELS_LAST else wanted
