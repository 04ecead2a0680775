"""A backend's function is trusted only while it builds, runs and agrees with replay."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle

from sot_core import events
from sot_core.backends.demotion import demote
from sot_core.errors import SotError
from sot_core.sir.graph import Graph

# Loose enough for another order of summation, and for half precision.
_TOLERANCES = {paddle.float16: 5e-2, paddle.bfloat16: 5e-2, paddle.float64: 1e-6}
_TOLERANCE = 2e-3


class OnProbation:
    def __init__(
        self, graph: Graph, example_inputs: Sequence[Any], backend: Callable[..., Any], name: str
    ) -> None:
        self._graph, self._name = graph, name
        self.run: Callable[..., Sequence[Any]] = graph.replay
        try:
            self._function = backend(graph, example_inputs)
            if not callable(self._function):
                raise TypeError(f"it returned a {type(self._function).__name__}, not a function")
        except SotError:
            raise
        except Exception as error:
            self._demote(f"{type(error).__name__}: {error}")
            return
        # Only a graph without effects can be run a second time for comparison.
        is_pure = not any(s.mutates or s.is_random or s.is_opaque for s in graph.statements)
        self._is_repeatable = is_pure and not any("empty" in s.name for s in graph.statements)
        self.run = self._compared if self._is_repeatable else self._watched
        events.emit(events.Compiled(graph, name))

    def _compared(self, *inputs: Any) -> Sequence[Any]:
        expected, outputs = self._graph.replay(*inputs), self._watched(*inputs)
        if self.run != self._compared:
            return outputs
        if len(outputs) == len(expected) and all(map(agrees, outputs, expected)):
            self.run = self._watched
            return outputs
        self._demote("its first result disagreed with replay")
        return expected

    def _watched(self, *inputs: Any) -> Sequence[Any]:
        versions = self._versions(inputs)
        try:
            return tuple(self._function(*inputs))
        except SotError:
            raise
        except Exception as error:
            if self._versions(inputs) != versions:
                raise
            failure = f"{type(error).__name__}: {error}"
        # If replay fails too, the error is the program's own.
        outputs = self._graph.replay(*inputs)
        self._demote(failure)
        return outputs

    def _versions(self, inputs: Sequence[Any]) -> list[int]:
        """Once an input has been changed in place, the graph cannot be run again."""
        watched = () if self._is_repeatable else inputs
        return [each.inplace_version for each in watched if isinstance(each, paddle.Tensor)]

    def _demote(self, cause: str) -> None:
        self.run = self._graph.replay
        demote(self._graph, self._name, cause)


def agrees(output: Any, expected: Any) -> bool:
    if not isinstance(output, paddle.Tensor):
        return False
    if output.shape != expected.shape or output.dtype != expected.dtype:
        return False
    if not (expected.is_floating_point() or expected.is_complex()):
        return bool(np.array_equal(output.numpy(), expected.numpy()))
    tolerance = _TOLERANCES.get(expected.dtype, _TOLERANCE)
    got, wanted = (
        (each.astype("float32") if each.dtype == paddle.bfloat16 else each).numpy()
        for each in (output, expected)
    )
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-2)
    return bool(np.allclose(got, wanted, tolerance, tolerance * scale, equal_nan=True))
