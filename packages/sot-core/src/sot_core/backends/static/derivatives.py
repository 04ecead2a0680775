"""Gradients that can be differentiated again, which a static program's cannot."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from sot_compiler.ir import Function, Node, placeholder
from sot_core.backends.bridge import probe
from sot_core.backends.derivatives import Derivatives, InputTape
from sot_core.backends.static.rewriting import as_if_on_cpu
from sot_core.ops import Unlowerable, lower
from sot_core.sir.graph import Graph, Statement, Value


def can_join(statement: Statement) -> bool:
    """Whether a statement that needs a gradient can hide behind a run's one autograd node."""
    makes_leaf = all(value.meta.stop_gradient for value in statement.inputs)
    if makes_leaf or "nodes" not in probe.connect():
        return False
    # Primitives are refused for other devices, though `interpreter` runs them on any.
    (statement,) = as_if_on_cpu(Graph((), (statement,), ())).statements
    try:
        lower(statement, _placeholders(statement.inputs))
    except Unlowerable:
        return False
    return True


class StaticDerivatives:
    def __init__(self, run: Graph, output: int) -> None:
        run = as_if_on_cpu(run)
        # What needs no gradient may have no primitives. It is computed again, and taken as given.
        constants = [v for s in run.statements for v in s.outputs if v.meta.stop_gradient]
        self._constants = dataclasses.replace(run, outputs=tuple(constants))
        nodes = _placeholders([*run.inputs, *constants])
        inputs = tuple(nodes.values())
        for statement in run.statements:
            if not all(value.meta.stop_gradient for value in statement.outputs):
                operands = {value: nodes[value] for value in statement.inputs}
                nodes = {**lower(statement, operands).results, **nodes}
        self._derivatives = Derivatives(Function(inputs, (nodes[run.outputs[output]],)), ())

    def __call__(self, inputs: Sequence[Any], trained: Sequence[int], seed: Any) -> list[Any]:
        """The gradients for the inputs at the places ``trained``."""
        tape = InputTape([*inputs, *self._constants.replay(*inputs)], ())
        return self._derivatives(tape, {0: seed}, trained, create_graph=True)


def _placeholders(values: Sequence[Any]) -> dict[Value, Node]:
    return {value: placeholder(value.meta.shape, value.meta.dtype) for value in values}
