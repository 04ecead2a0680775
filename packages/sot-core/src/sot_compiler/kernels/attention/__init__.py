"""Fused attention."""

from __future__ import annotations

from collections.abc import Sequence

from sot_compiler.ir import Node, Shape
from sot_compiler.kernels.attention.calls import Scores, attention, attention_grad
from sot_compiler.kernels.calls import Code, Operand
from sot_compiler.kernels.record import Kernel, Order, Site, in_rows, strided

_HEADS_INSIDE = (0, 2, 1, 3)
"""Heads are nearly always split off a row before attention, and joined again after it."""
_INPUTS = (in_rows, in_rows, in_rows, strided, strided)


def _scores(site: Site, operands: Sequence[Operand]) -> tuple[Scores, Operand]:
    """And the values."""
    (q, k, v, *masks), attrs = operands, site.node.attrs
    mask, keep = [*masks, None, None][:2]
    scale = site.real(attrs["scale"])
    return Scores(q, k, scale, mask, keep, attrs["causal"], attrs["evens_masked_rows"]), v


def _forward(site: Site) -> Code:
    out, stats = site.results
    return attention(
        out, stats.pointer, *_scores(site, site.inputs), site.node.attrs.get("arithmetic")
    )


def _forward_results(node: Node) -> list[tuple[Shape, Order]]:
    """The kernel keeps two numbers for each row, which only its gradient reads."""
    rows, depth = node.inputs[0].shape[:3], node.inputs[2].shape[3]
    return [((*rows, depth), _HEADS_INSIDE), ((*rows, 2), None)]


def _backward(site: Site) -> Code:
    dout, out, stats, *operands = site.inputs
    return attention_grad(tuple(site.results), dout, out, stats.pointer, *_scores(site, operands))


KERNELS = (
    Kernel("attention", "attention", _forward, _INPUTS, results=_forward_results),
    Kernel(
        "attention_grad",
        "attention_grad",
        _backward,
        (in_rows, in_rows, strided, *_INPUTS),
        results=lambda node: [(each.shape, _HEADS_INSIDE) for each in node.inputs[3:6]],
    ),
)
