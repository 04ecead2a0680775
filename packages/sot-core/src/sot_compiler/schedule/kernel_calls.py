"""Puts a kernel's operands in memory, and has it write its call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sot_compiler.ir import Node
from sot_compiler.ir.symbols import Expr, Number
from sot_compiler.kernels.calls import Code, Epilogue
from sot_compiler.kernels.choice import choose
from sot_compiler.kernels.record import Layouts, Site
from sot_compiler.schedule.steps import Call
from sot_compiler.views import View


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
        views = [
            View.allocate(shape, dtype[0] if dtype else node.dtype, order)
            for shape, order, *dtype in kernel.results(node)
        ]
    else:
        views = [layouts.destination(node, kernel.order)]
    results = [call.operand(view, write=True) for view in views]
    return kernel.write(Site(node, results, inputs, Epilogue(**parts), real)), views
