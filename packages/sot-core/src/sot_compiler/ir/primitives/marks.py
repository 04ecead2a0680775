"""Primitives that have the value of their first input, and only steer its gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from sot_compiler import ir
from sot_compiler.ir.dtypes import is_float
from sot_compiler.ir.functions import closed_over
from sot_compiler.ir.nodes import (
    Kind,
    Node,
    define,
    no_gradient,
    sizes_of,
)


def detach(x: Node) -> Node:
    return Node("detach", (x,), x.shape, x.dtype)


def with_gradient(
    value: Node,
    sources: Sequence[Node],
    backward: Callable[[Node], Sequence[Node | None]],
    **marks: Any,
) -> Node:
    """``value``, whose gradient goes only to ``sources``, as ``backward(gradient)`` says.

    The node holds ``backward`` as a function, whose other arguments are the nodes that it closes
    over. They follow the value and the sources among the inputs. ``marks`` tell the passes what
    the value is: ``softmax=axis``.
    """
    if not is_float(value.dtype):
        return value
    seed = ir.placeholder(value.shape, value.dtype)
    found = [pair for pair in zip(sources, backward(seed)) if pair[1] is not None]
    gradients = [gradient for _, gradient in found if gradient is not None]
    function, closure = closed_over([seed], gradients)
    inputs = value, *(source for source, _ in found), *closure
    return Node("with_gradient", inputs, value.shape, value.dtype, backward=function, **marks)


def gradient_sources(node: Node) -> Sequence[Node]:
    """The inputs to which the node's gradient may go."""
    if node.op == "with_gradient":
        return node.inputs[1 : 1 + len(node.attrs["backward"].outputs)]
    return () if node.primitive.gradient is no_gradient else node.inputs


def same_elements(node: Node) -> Node:
    """Beneath views, and beneath what only steers gradients."""
    while node.kind in (Kind.VIEW, Kind.MARK):
        node = node.inputs[0]
    return node


def _own_gradient(g: Node, y: Node, value: Node, *rest: Node) -> list[Node | None]:
    backward = y.attrs["backward"]
    return [None, *backward(g, *rest[len(backward.outputs) :])]


def _fits(y: Node, value: Node, *rest: Node) -> bool:
    return (sizes_of(y), y.dtype) == (sizes_of(value), value.dtype)


define("detach", Kind.MARK, _fits, no_gradient)
define("with_gradient", Kind.MARK, _fits, _own_gradient)
