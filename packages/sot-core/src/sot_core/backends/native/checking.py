"""Compares a compiled run with its replay, on real inputs, and leaves no trace of doing so."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import math
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle

from sot_compiler.ir.symbols import estimate
from sot_core.backends.bridge.tensors import from_array, view_of
from sot_core.backends.comparison import as_array, error, size, sketch
from sot_core.backends.native.partition import Run
from sot_core.backends.native.spilling import NO_SPILL, Spill, spilled
from sot_core.backends.rounding import FLOAT32, Rounding, is_float32
from sot_core.backends.verification import Disagreement, Inconclusive, eager_side
from sot_core.sir.graph import Graph, Value, map_leaves
from sot_core.sir.rehearsal import rehearse

# Gradients get more room: one rounding can flip a ReLU, or a maximum, upstream of many elements.
GRADIENT_TOLERANCE = 5e-2
_NOISE, _LEAST_GRADIENT = 1e-4, 1e-5
"""Below that share of the largest gradient, or that size, one that should be 0 is all rounding."""
_LEAST_RESULT = 1e-3
"""Errors count as relative to at least this, since sums of ordinary numbers can cancel."""
_FAR_WORSE = 8
_LARGE_GRADIENT, _BLOCK_OF_RESULT = 1 << 17, 7
_HUGE_RESULT = _WORTH_RELEASING = 1 << 19


class _Observed(NamedTuple):
    results: dict[str, Any]
    gradients: dict[str, Any]
    """And the state that an optimizer has made of gradients."""
    outputs: Sequence[Any]


@dataclasses.dataclass
class Comparison:
    run: Run
    graph: Graph
    backward: bool = False
    """Only a program that has begun a backward pass may be made to run eager's kernels for one."""
    rounding: Rounding = FLOAT32

    def __call__(
        self,
        compiled: Callable[..., Any],
        arguments: Sequence[Any],
        for_replay: Sequence[Any] | None = None,
    ) -> Sequence[Any]:
        """The compiled outputs, unless it raises ``Disagreement``."""
        for_replay = for_replay or arguments
        given = zip(self.run.inputs, arguments, for_replay)
        written = {value: x for value, x, same in given if value in self.run.writes and x is same}
        with spilled(written) as spill:
            with eager_side():
                eager = self._observe(self.graph.replay, for_replay, spill)._replace(outputs=())
            self._release_heap()
            native = self._observe(compiled, arguments, spill)
        self._release_heap()
        suspects = list(self._differences(native, eager))
        # A result can be all rounding, as a mean of centred values is. Eager's then moves as far.
        for seed in range(self.rounding.tries):
            with contextlib.suppress(Inconclusive), eager_side():
                if suspects:
                    moved = self._observe(self.graph.replay, self.rounding.nudged(for_replay, seed))
                    suspects = self._far_worse(suspects, native, moved, eager, self.rounding.room)
        if _share_of(suspects, eager) < self.rounding.spared:
            suspects = []
        if suspects and self.rounding is not FLOAT32 and not all(map(_is_finite, arguments)):
            raise Inconclusive  # Integer arithmetic spreads NaN further than eager does.
        with contextlib.suppress(Inconclusive), eager_side():
            if suspects:
                exact = self._observe(_in_float64(self.graph).replay, _widened(for_replay))
                suspects = self._far_worse(suspects, native, eager, exact, _FAR_WORSE)
        if suspects:
            raise Disagreement(f"{suspects[0]} differs from replay's")
        return native.outputs

    def _release_heap(self) -> None:
        """glibc would keep the pages of replay's tensors, though compiled code has its own."""
        run = self.run
        values = [*run.inputs, *(value for each in run.statements for value in each.outputs)]
        is_large = sum(estimate(value.meta.shape) for value in values) >= _WORTH_RELEASING
        if is_large and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)

    def _observe(
        self, function: Callable[..., Any], arguments: Sequence[Any], spill: Spill[Value] = NO_SPILL
    ) -> _Observed:
        try:
            return self._rehearse(function, arguments, spill.tensors)
        finally:
            spill.restore()

    def _rehearse(
        self, function: Callable[..., Any], arguments: Sequence[Any], restored: Container[Value]
    ) -> _Observed:
        run = self.run
        with rehearse(self.graph, arguments, restored) as stand_ins:
            outputs = dict(zip(run.outputs, function(*stand_ins)))
        inputs = dict(zip(run.inputs, stand_ins))
        results = {f"the result {value}": _result(tensor) for value, tensor in outputs.items()}
        gradients = {
            f"the new {value.origin or value}": _gradient(inputs[value]) for value in run.writes
        }
        if self.backward:
            roots, random = (
                [outputs[value] for value in run.differentiable],
                np.random.default_rng(0),
            )
            seeds = [random.random(root.shape, "float32") - np.float32(0.3) for root in roots]
            paddle.autograd.backward(
                roots, [from_array(s).astype(r.dtype) for s, r in zip(seeds, roots)]
            )
            gradients = {
                f"the gradient of {value.origin or value}": _gradient(grad)
                for value, tensor in inputs.items()
                if tensor.is_leaf and (grad := tensor._grad_ivar()) is not None
            }
        return _Observed(results, gradients, tuple(outputs.values()))

    def _far_worse(
        self, names: list[str], found: _Observed, rival: _Observed, wanted: _Observed, room: float
    ) -> list[str]:
        ours, rivals = (
            self._differences(found, wanted),
            self._differences(rival, wanted, room),
        )
        return [n for n in names if ours.get(n, 0) > min(room * rivals.get(n, 0), _FAR_WORSE)]

    def _differences(
        self, found: _Observed, wanted: _Observed, strictness: float = 1
    ) -> dict[str, float]:
        """The relative error of all that is out of tolerance."""

        def errors() -> Iterator[tuple[str, float, float]]:
            for name, array in wanted.results.items():
                gap = error(found.results[name], array, _LEAST_RESULT, True)
                yield name, gap, self.rounding.tolerance_of(array)
            largest = max((size(each, True) for each in wanted.gradients.values()), default=0)
            floor = max(_LEAST_GRADIENT, _NOISE * largest)
            for name in {**wanted.gradients, **found.gradients}:
                ours, eagers = found.gradients.get(name), wanted.gradients.get(name)
                is_missing = ours is None or eagers is None
                gap = np.inf if is_missing else error(ours, eagers, floor, True)
                yield name, gap, GRADIENT_TOLERANCE

        return {name: gap for name, gap, limit in errors() if not gap <= limit / strictness}


def _result(tensor: Any) -> Any:
    is_huge = math.prod(tensor.shape) >= _HUGE_RESULT
    return _sketch_of(tensor, _BLOCK_OF_RESULT) if is_huge else as_array(tensor)


def _gradient(tensor: Any) -> Any:
    return _sketch_of(tensor, 6 * (math.prod(tensor.shape) // _LARGE_GRADIENT) + 1)


def _sketch_of(tensor: Any, block: int) -> Any:
    """Copies of large tensors would make the check need more memory than the call."""
    is_plain = is_float32(tensor) and tensor.is_dense() and tensor.is_contiguous()
    is_viewed = block > 1 and is_plain and tensor.place.is_cpu_place()
    return sketch((view_of(tensor) if is_viewed else as_array(tensor)).ravel(), block)


def _share_of(names: Sequence[str], observed: _Observed) -> float:
    """Of all the elements that were compared."""
    sizes = {name: x.size for name, x in {**observed.results, **observed.gradients}.items()}
    return sum(sizes.get(name, np.inf) for name in names) / max(sum(sizes.values()), 1)


def _is_finite(leaf: Any) -> bool:
    return not is_float32(leaf) or bool(leaf.isfinite().all())


def _widened(structure: Any) -> Any:
    return map_leaves(lambda leaf: leaf.astype("float64") if is_float32(leaf) else leaf, structure)


def _in_float64(graph: Graph) -> Graph:
    def widening(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: _widened(function(*args, **kwargs))

    statements = (dataclasses.replace(s, function=widening(s.function)) for s in graph.statements)
    return dataclasses.replace(graph, statements=tuple(statements))
