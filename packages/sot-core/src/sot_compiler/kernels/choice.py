"""The primitives that hand-written kernels compute, and the layouts that those kernels want."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from sot_compiler.ir import Node
from sot_compiler.ir.symbols import Expr, same
from sot_compiler.kernels.attention.calls import attention, attention_grad
from sot_compiler.kernels.calls import Code, Epilogue, Operand
from sot_compiler.kernels.conv.calls import Window, conv, conv_input_grad, conv_weight_grad
from sot_compiler.kernels.gemm.calls import matmul
from sot_compiler.kernels.pool.calls import pool, pool_grad
from sot_compiler.schedule.indexing import CHANNELS_LAST, View
from sot_compiler.schedule.steps import Call

_HEADS_INSIDE = (0, 2, 1, 3)
"""Heads are nearly always split off a row before attention, and joined again after it."""
_OFTEN = 4


class Layouts(Protocol):
    factors: Counter[Node]
    """How many products have the node on their right."""

    def in_memory(self, node: Node) -> View: ...
    def in_order(self, node: Node, order: Sequence[int] | None = None) -> View: ...
    def destination(self, node: Node, order: Sequence[int] | None = None) -> View: ...


Results = tuple[Code, Sequence[View]]


def _epilogue(node: Node, call: Call, layouts: Layouts, order: Sequence[int] | None) -> Any:
    """The operands that ``patterns.fold_epilogues`` put after the first two."""
    pointers: dict[str, Any] = {
        name: call.address(layouts.in_order(operand, order if name == "addend" else None))
        for name, operand in zip(node.attrs.get("epilogue", ()), node.inputs[2:])
    }
    limits = {name: node.attrs[name] for name in ("low", "high", "rectifies") if name in node.attrs}
    return Epilogue(**pointers, **limits)


def _window(node: Node) -> Window:
    window = node.attrs["window"]
    return Window(*(tuple(map(int, pair)) for pair in window[1:]))  # type: ignore[arg-type]


def _matmul(node: Node, call: Call, layouts: Layouts) -> Results:
    factor = node.inputs[1]
    # A recurrence would have the kernel transpose its matrix anew in every step.
    is_reused = layouts.factors[factor] >= _OFTEN and factor.ndim == 2
    left = call.operand(layouts.in_memory(node.inputs[0]))
    right = call.operand(_in_rows(factor, layouts) if is_reused else layouts.in_memory(factor))
    epilogue, out = _epilogue(node, call, layouts, None), layouts.destination(node)
    return matmul(node.dtype, call.operand(out, write=True), left, right, epilogue), [out]


def _in_rows(node: Node, layouts: Layouts) -> View:
    """With neighbours along the last axis."""
    view = layouts.in_memory(node)
    return view if same(view.strides[-1], 1) or same(view.shape[-1], 1) else layouts.in_order(node)


def _image(node: Node, groups: int, layouts: Layouts) -> View:
    """Reading across planes is slow, unless they are as few as a picture's."""
    if groups == 1 and isinstance(node.shape[1], int) and node.shape[1] <= 4:
        return layouts.in_memory(node)
    return layouts.in_order(node, CHANNELS_LAST)


def _conv(node: Node, call: Call, layouts: Layouts) -> Results:
    (x, weight), groups = node.inputs[:2], int(node.attrs["groups"])
    is_forward = node.op == "conv"
    image = _image(x, groups, layouts) if is_forward else layouts.in_order(x, CHANNELS_LAST)
    out = layouts.destination(node, CHANNELS_LAST)
    operands = call.operand(image), call.operand(layouts.in_order(weight))
    epilogue = _epilogue(node, call, layouts, CHANNELS_LAST)
    function = conv if is_forward else conv_input_grad
    result = call.operand(out, write=True)
    return function(node.dtype, result, *operands, _window(node), groups, epilogue), [out]


def _conv_weight_grad(node: Node, call: Call, layouts: Layouts) -> Results:
    groups, out = int(node.attrs["groups"]), layouts.destination(node)
    grad = call.operand(layouts.in_order(node.inputs[0], CHANNELS_LAST))
    x, result = call.operand(_image(node.inputs[1], groups, layouts)), call.operand(out, write=True)
    return conv_weight_grad(node.dtype, result, x, grad, _window(node), groups), [out]


def _pool(node: Node, call: Call, layouts: Layouts) -> Results:
    first, *rest = (call.operand(layouts.in_order(each, CHANNELS_LAST)) for each in node.inputs)
    out = layouts.destination(node, CHANNELS_LAST)
    head = node.dtype, node.attrs["kind"], call.operand(out, write=True), first
    height, width = map(int, node.attrs["window"].size)
    if node.op == "pool":
        return pool(*head, (height, width), _window(node)), [out]
    return pool_grad(*head, next(iter(rest), None), (height, width), _window(node)), [out]


def _attention(node: Node, call: Call, layouts: Layouts) -> Results:
    def rows(operand: Node) -> Operand:
        return call.operand(_in_rows(operand, layouts))

    is_forward = node.op == "attention"
    query, key, value, *masks = node.inputs[0 if is_forward else 3 :]
    mask = call.operand(layouts.in_memory(masks[0])) if masks else None
    scale = node.attrs["scale"]
    if isinstance(scale, Expr):
        scale = f"n[{call.number(scale, is_real=True)}].real"
    tail: Any = rows(query), rows(key), rows(value), mask, scale, node.attrs["causal"]
    if is_forward:
        out = View.allocate((*query.shape[:3], value.shape[3]), node.dtype, _HEADS_INSIDE)
        # The kernel keeps two numbers for each row, which only its gradient reads.
        stats = View.allocate((*query.shape[:3], 2), node.dtype)
        head = call.operand(out, write=True), call.address(stats, write=True)
        return attention(*head, *tail), [out, stats]
    grads = [View.allocate(each.shape, node.dtype, _HEADS_INSIDE) for each in (query, key, value)]
    dq, dk, dv = (call.operand(grad, write=True) for grad in grads)
    saved = (
        rows(node.inputs[0]),
        rows(node.inputs[1]),
        call.address(layouts.in_memory(node.inputs[2])),
    )
    return attention_grad(dq, dk, dv, *saved, *tail), grads


_EMITTERS: dict[str, Callable[[Node, Call, Layouts], Results]] = {
    "matmul": _matmul,
    "conv": _conv,
    "conv_input_grad": _conv,
    "conv_weight_grad": _conv_weight_grad,
    "pool": _pool,
    "pool_grad": _pool,
    "attention": _attention,
    "attention_grad": _attention,
}


KERNEL_OPS = frozenset(_EMITTERS)
"""The primitives that kernels compute, and generated loops do not."""


def has_kernel(node: Node) -> bool:
    return node.op in _EMITTERS


def emit(node: Node, call: Call, layouts: Layouts) -> Results:
    """The C that computes the node, and where each of its results then lies."""
    return _EMITTERS[node.op](node, call, layouts)


def images(node: Node) -> list[Node]:
    """Those of the node and its inputs that its kernel wants laid out channels-last."""
    if node.op == "conv_weight_grad":
        return list(node.inputs)
    if node.op in ("pool", "pool_grad"):
        return [*node.inputs, node]
    return [node.inputs[0], node] if node.op in ("conv", "conv_input_grad") else []
