"""Has a kernel's record write its call in C."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sot_compiler.codegen.calls import Call
from sot_compiler.ir.symbols import Expr, Number, Size, product
from sot_compiler.kernels.calls import Epilogue, Operand
from sot_compiler.kernels.record import Site
from sot_compiler.schedule.tree import KernelCall
from sot_compiler.views import View


def write_call(step: KernelCall) -> Call:
    call, attrs = Call(step.name), step.node.attrs

    def real(number: Number) -> float | str:
        if isinstance(number, Expr):
            return f"n[{call.number(number, is_real=True)}].real"
        return number

    def address(view: View) -> str:
        return f"p[{call.pointer(view.buffer, view.offset)}]"

    def sizes(numbers: Sequence[Size]) -> tuple[int | str, ...]:
        # A kernel chooses its algorithm by the sizes, so it is shown those that are fixed.
        return tuple(n if isinstance(n, int) else f"n[{call.number(n)}].integer" for n in numbers)

    def operand(view: View) -> Operand:
        is_narrow = view.buffer.dtype == "bfloat16"
        return Operand(address(view), sizes(view.shape), sizes(view.strides), is_narrow)

    inputs = [*map(operand, step.inputs)]
    parts: dict[str, Any] = {name: address(view) for name, view in step.epilogue.items()}
    parts |= {name: attrs[name] for name in ("activation", "low", "high") if name in attrs}
    parts["is_rough"] = "arithmetic" in attrs
    results = [*map(operand, step.results)]
    written = step.kernel.write(Site(step.node, results, inputs, Epilogue(**parts), real))
    call.code, call.routines = f"{written.code}\nreturn 0;", written.routines
    call.work = [product(view.shape) for view in step.results]
    if not step.node.primitive.takes_empty:
        views = *step.inputs, *step.results
        call.needs = [(work, product(view.shape)) for work in call.work for view in views]
    return call
