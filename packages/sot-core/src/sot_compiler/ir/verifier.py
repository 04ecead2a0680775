"""Checks that a function is well formed. The tests run it after every pass."""

from __future__ import annotations

from sot_compiler.ir.dtypes import TABLE
from sot_compiler.ir.functions import Function
from sot_compiler.ir.nodes import Kind, Node, sizes_of, topological
from sot_compiler.ir.primitives.elementwise import COMPARISONS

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
    if node.kind is Kind.SOURCE and node.op not in ("constant", "iota"):
        return "it is neither computed nor one of the function's inputs"
    if node.dtype not in TABLE:
        return "its dtype is unknown"
    if not node.primitive.fits(node, *node.inputs):
        return "the shapes do not fit"
    return None if len(set(_alike(node))) < 2 else "the dtypes do not fit"


def _alike(node: Node) -> list[str]:
    """The dtypes that have to be equal."""
    dtypes = [each.dtype for each in node.inputs]
    if node.kind in _KEEP_THE_DTYPE or node.op == "checked":
        return [node.dtype, dtypes[0]]
    if node.kind is not Kind.ELEMENTWISE or node.op == "cast":
        return []
    if node.op in COMPARISONS:
        return dtypes
    if node.op == "where":
        return [node.dtype, *dtypes[1:]]
    return [node.dtype, *dtypes]
