"""Puts a kernel's operands in memory, as its record wants them."""

from __future__ import annotations

from sot_compiler import ir
from sot_compiler.ir import Node, item_bytes
from sot_compiler.kernels.calls import Code
from sot_compiler.kernels.copy import copy
from sot_compiler.kernels.record import Kernel, Layouts, Site, strided
from sot_compiler.schedule.tree import KernelCall
from sot_compiler.views import View


def call_of(kernel: Kernel, node: Node, layouts: Layouts) -> KernelCall:
    names = node.attrs.get("epilogue", ())
    own = node.inputs[: len(node.inputs) - len(names)]
    inputs = [layout(each, layouts) for layout, each in zip(kernel.inputs, own)]
    epilogue = {
        name: layouts.in_order(each, kernel.order if name == "addend" else None)
        for name, each in zip(names, node.inputs[len(own) :])
    }
    if kernel.results:
        results = [
            View.allocate(shape, dtype[0] if dtype else node.dtype, order)
            for shape, order, *dtype in kernel.results(node)
        ]
    else:
        results = [layouts.destination(node, kernel.order)]
    return KernelCall(kernel, node, inputs, results, epilogue)


def transposition(source: View, target: View) -> KernelCall:
    node = ir.placeholder(source.shape, source.buffer.dtype)
    return KernelCall(_TRANSPOSE, node, [source], [target])


def _write_copy(site: Site) -> Code:
    return copy(item_bytes(site.node.dtype), site.results[0], site.inputs[0])


_TRANSPOSE = Kernel("transpose", "transpose", _write_copy, (strided,))
