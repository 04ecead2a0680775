"""Checks that a function is well formed. The tests run it after every pass."""

from __future__ import annotations

from collections.abc import Sequence

from sot_compiler.ir.dtypes import TABLE
from sot_compiler.ir.functions import Function
from sot_compiler.ir.nodes import Kind, Node, sizes_of, topological

_KEEP_THE_DTYPE = (Kind.VIEW, Kind.MOVE, Kind.SCATTER, Kind.CUMULATIVE, Kind.MARK)


class InvalidIR(Exception):
    """A rule or a pass has made nodes that do not go together."""


def verify(function: Function) -> None:
    inputs = set(function.inputs)
    if len(inputs) < len(function.inputs) or any(node.op != "input" for node in inputs):
        raise InvalidIR("a function's inputs must be distinct placeholders")
    for node in topological(function.roots, inputs):
        if fault := _fault(node):
            raise InvalidIR(f"{node} of {list(node.inputs)}: {fault}")
        for inner in node.attrs.values():
            if isinstance(inner, Function):
                verify(inner)
    for target, new in function.updates:
        if target not in inputs or (sizes_of(target), target.dtype) != (sizes_of(new), new.dtype):
            raise InvalidIR(f"{new} cannot be the new contents of {target}")


def _fault(node: Node) -> str | None:
    if not node.primitive.is_computed:
        return "it is neither computed nor one of the function's inputs"
    if node.dtype not in TABLE:
        return "its dtype is unknown"
    if not node.primitive.fits(node, *node.inputs):
        return "the shapes do not fit"
    if len({each.dtype for each in _of_one_dtype(node)}) > 1:
        return "the dtypes do not fit"
    return None


def _of_one_dtype(node: Node) -> Sequence[Node]:
    if node.kind in _KEEP_THE_DTYPE:
        return node, node.inputs[0]
    rule = node.primitive.same_dtype
    return rule(node, *node.inputs) if rule else ()
