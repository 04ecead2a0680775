"""A user's backend is trusted only while it builds, runs and agrees with replay."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle

from sot_core import events
from sot_core.backends.comparison import agrees
from sot_core.backends.verification import Disagreement, Verification, describe, eager_side
from sot_core.errors import SotError
from sot_core.ops.dtypes import dtype_name
from sot_core.signals import is_from_signal
from sot_core.sir.graph import Graph

# Loose enough for another order of summation.
_TOLERANCE, _FLOAT64_TOLERANCE = 4e-3, 2e-6


class CustomGraph:
    def __init__(
        self, graph: Graph, example_inputs: Sequence[Any], backend: Callable[..., Any], name: str
    ) -> None:
        self._graph, self._verification = graph, Verification(graph, name, self._settle)
        # Only a graph without effects can be run a second time for comparison.
        self._is_repeatable = not any(
            each.mutates or each.is_random or each.is_opaque or each.facts.is_uninitialised
            for each in graph.statements
        )
        self._written = {value.storage for each in graph.statements for value in each.mutates}
        self.run: Callable[..., Sequence[Any]] = (
            self._first if self._is_repeatable else self._watched
        )
        try:
            self._function = backend(graph, example_inputs)
            if not callable(self._function):
                raise TypeError(f"it returned a {type(self._function).__name__}, not a function")
        except Exception as error:
            if isinstance(error, SotError) or is_from_signal(error):
                raise
            self._verification.fail(describe(error))
        else:
            events.emit(events.Compiled(graph, name))

    def _settle(self, passed: bool) -> None:
        self.run = self._watched if passed else self._graph.replay

    def _first(self, *inputs: Any) -> Sequence[Any]:
        outputs = self._verification.attempt(self._compare, inputs)
        return self._graph.replay(*inputs) if outputs is None else outputs

    def _compare(self, inputs: Sequence[Any]) -> Sequence[Any]:
        with eager_side():
            expected = self._graph.replay(*inputs)
        outputs = self._call(*inputs)
        if len(outputs) != len(expected) or not all(map(is_close, outputs, expected)):
            raise Disagreement("its first result disagreed with replay")
        return outputs

    def _call(self, *inputs: Any) -> Sequence[Any]:
        return tuple(self._function(*inputs))

    def _watched(self, *inputs: Any) -> Sequence[Any]:
        return self._verification.watch(self._call, inputs, self._may_repeat(inputs))

    def _may_repeat(self, inputs: Sequence[Any]) -> Callable[[], bool]:
        """Whether the graph can run again, as it cannot once an input has been changed in place."""
        watched = (
            [each for each in inputs if isinstance(each, paddle.Tensor)] if self._written else []
        )
        before = [each.inplace_version for each in watched]
        # An optimizer leaves the versions as they are.
        is_told = not any(value.is_weight for value in self._written)
        return lambda: is_told and before == [each.inplace_version for each in watched]


def is_close(output: Any, expected: Any) -> bool:
    tolerance = _FLOAT64_TOLERANCE if dtype_name(expected.dtype) == "float64" else _TOLERANCE
    return isinstance(output, paddle.Tensor) and agrees(output, expected, tolerance=tolerance)
