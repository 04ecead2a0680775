"""Gradients that can be differentiated again, which a static program's cannot.

They come from the primitives: ``paddle.grad`` of the replay would corrupt the call that it is in.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import paddle

from sot_compiler.ir import Node, placeholder
from sot_compiler.passes.autodiff import gradients
from sot_core.backends.native import autograd, interpreter
from sot_core.backends.static.rewriting import as_if_on_cpu
from sot_core.ops import Unlowerable, lower, quirks
from sot_core.sir.graph import Graph, Statement, Value


def can_join(statement: Statement) -> bool:
    """Whether a statement that needs a gradient can hide behind a run's one autograd node."""
    makes_leaf = all(value.meta.stop_gradient for value in statement.inputs)
    if makes_leaf or not autograd.is_connected():
        return False
    # Primitives are refused for other devices, though `interpreter` runs them on any.
    (statement,) = as_if_on_cpu(Graph((), (statement,), ())).statements
    try:
        lower(statement, _placeholders(statement.inputs))
    except Unlowerable:
        return False
    return True


def differentiable_gradients(
    run: Graph, inputs: Sequence[Any], trained: Sequence[int], output: int, seed: Any
) -> list[Any]:
    """The gradients for the inputs at the places ``trained``, from that of one output."""
    run = as_if_on_cpu(run)
    nodes = _placeholders(run.inputs)
    sources = list(nodes.values())
    given = dict(zip(sources, inputs))
    # What needs no gradient may have no primitives. It is computed again, and taken as given.
    constants = [v for s in run.statements for v in s.outputs if v.meta.stop_gradient]
    recomputed = dataclasses.replace(run, outputs=tuple(constants)).replay(*inputs)
    nodes |= _placeholders(constants)
    given |= {nodes[value]: tensor for value, tensor in zip(constants, recomputed)}
    for statement in run.statements:
        if not all(value.meta.stop_gradient for value in statement.outputs):
            results = lower(statement, {value: nodes[value] for value in statement.inputs}).results
            nodes = {**results, **nodes}

    result = nodes[run.outputs[output]]
    start = placeholder(result.shape, result.dtype)
    found = gradients(
        [result], [start], [sources[place] for place in trained], quirks.conventions()
    )
    computed = iter(
        interpreter.evaluate([n for n in found if n is not None], {**given, start: seed}, {})
    )
    return [
        paddle.zeros_like(inputs[place]) if node is None else next(computed)
        for place, node in zip(trained, found)
    ]


def _placeholders(values: Sequence[Any]) -> dict[Value, Node]:
    return {value: placeholder(value.meta.shape, value.meta.dtype) for value in values}
