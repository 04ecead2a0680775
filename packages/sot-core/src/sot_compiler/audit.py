"""Measures what each narrow product loses, by computing it in float32 too, from the same input."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from sot_compiler import ir
from sot_compiler.arrays import ArrayRunner
from sot_compiler.compiler import Request, compile_function
from sot_compiler.ir import Node
from sot_compiler.ir.primitives.products import result
from sot_compiler.ir.symbols import recording
from sot_compiler.options import Options
from sot_compiler.passes.pipeline import narrowed

_NARROWING = ("arithmetic", "weights")


def rounding_errors(
    request: Request, inputs: Sequence[Any], symbols: Mapping[str, Any]
) -> dict[Any, float]:
    """For each origin of narrow nodes, the largest error relative to the result, in the L2 norm."""
    with recording():  # What it assumes holds for this call, which is all that is measured.
        function = narrowed(request.function, request.options)
    nodes = [
        node
        for node in ir.topological(function.roots)
        if node.primitive.flops and any(name in node.attrs for name in _NARROWING)
    ]
    if not nodes:
        return {}
    audit = dataclasses.replace(function, outputs=tuple(map(_error, nodes)), updates=())
    executable = compile_function(Request(audit, request.symbols, options=Options(exact=True)))
    errors: dict[Any, float] = {}
    for node, error in zip(nodes, ArrayRunner(executable)(*inputs, **symbols)):
        errors[node.origin] = max(error.item(), errors.get(node.origin, 0))
    return errors


def _error(narrow: Node) -> Node:
    attrs = {name: value for name, value in narrow.attrs.items() if name not in _NARROWING}
    wide = Node(narrow.op, narrow.inputs, narrow.shape, narrow.dtype, **attrs)
    if narrow.op == "attention":
        query, _, value = narrow.inputs[:3]
        narrow, wide = (result(x, 0, (*query.shape[:3], value.shape[3])) for x in (narrow, wide))
    lost, whole = (ir.reduce("sum", x * x, range(x.ndim)) for x in (narrow - wide, wide))
    return ir.elementwise("sqrt", lost / (whole + 1e-30))
