"""The ``paddle`` backend: a graph's pure runs become static programs, and the rest is replayed."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from sot_core import events
from sot_core.backends.static.partition import partition
from sot_core.backends.static.rewriting import specialised
from sot_core.backends.static.runs import StaticRun
from sot_core.backends.verification import demote
from sot_core.ops.shapes.probe import summary
from sot_core.signals import is_from_signal
from sot_core.sir.graph import Graph, Runner, Statement, Value

__all__ = ["compile_static"]

_MOST_VARIANTS = 16
_MOST_SIGHTINGS = 1024


def compile_static(graph: Graph, example_inputs: Sequence[Any]) -> Runner:
    """A function from the graph's inputs to its outputs. It checks and demotes each run itself."""
    events.emit(events.Compiled(graph, "paddle"))
    if graph.autocast:
        return graph.replay  # Static programs choose their precisions by other rules.
    has_symbols = graph.size_symbols() or not all(isinstance(v, Value) for v in graph.inputs)
    return _Variants(graph) if has_symbols else _compile(graph)


def _compile(graph: Graph) -> Runner:
    try:
        pieces = partition(graph)
    except Exception as error:
        if is_from_signal(error):
            raise
        demote(graph, "paddle", summary(error))
        return graph.replay
    statements = [
        Statement("static", StaticRun(piece), piece.inputs, {}, piece.outputs, piece.grad_enabled)
        if isinstance(piece, Graph)
        else piece
        for piece in pieces
    ]
    return dataclasses.replace(graph, statements=tuple(statements)).replay


class _Variants:
    """Programs for each set of the symbols' values that comes first, or comes a second time.

    Paddle's API computes with shapes in Python, where a dynamic size of -1 silently goes wrong.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph, self._sizes = graph, graph.size_symbols()
        self._numbers = {v.name: i for i, v in enumerate(graph.inputs) if not isinstance(v, Value)}
        self._compiled: dict[str, Runner] = {}
        self._sighted: set[str] = set()

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        values = {name: inputs[index].shape[axis] for name, (index, axis) in self._sizes.items()}
        values |= {name: inputs[index] for name, index in self._numbers.items()}
        key = repr(values)  # As text, because 0.0 == -0.0.
        if key not in self._compiled and len(self._compiled) < _MOST_VARIANTS:
            if not self._compiled or key in self._sighted:
                # A number that cannot be computed is the user's error, which replay raises.
                with contextlib.suppress(ArithmeticError, ValueError):
                    self._compiled[key] = _compile(specialised(self._graph, values))
            elif len(self._sighted) < _MOST_SIGHTINGS:
                self._sighted.add(key)
        return self._compiled.get(key, self._graph.replay)(*inputs)
