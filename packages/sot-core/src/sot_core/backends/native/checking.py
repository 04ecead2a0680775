"""Compares a compiled run with its replay, on real inputs, and leaves no trace of doing so."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle

from sot_compiler.ir.symbols import estimate
from sot_core.backends.native.partition import Run
from sot_core.backends.native.tensors import from_array
from sot_core.ops.shapes.probe import restored_random_state
from sot_core.sir.graph import Graph, map_leaves

# Gradients get more room: one rounding can flip a ReLU, or a maximum, upstream of many elements.
_RESULT_TOLERANCE, _GRADIENT_TOLERANCE = 1e-3, 5e-2
_NOISE, _LEAST_GRADIENT = 1e-4, 1e-5
"""Below that share of the largest gradient, or that size, one that should be 0 is all rounding."""
_LEAST_RESULT = 1e-3
"""Errors count as relative to at least this, since sums of ordinary numbers can cancel."""
_FLIPS = 0.005
"""The share of comparisons, indices and the like that rounding may change."""
_FAR_WORSE = 8
_NUDGE = 2.0**-22
_LARGEST_SAMPLE = 1 << 17
_WORTH_RELEASING = 1 << 19


class _Observed(NamedTuple):
    results: dict[str, Any]
    gradients: dict[str, Any]


class CannotReplay(Exception):
    """Eager raises on these inputs, so they prove nothing."""


def disagreement(
    run: Run, graph: Graph, compiled: Callable[..., Any], arguments: Sequence[Any]
) -> str | None:
    """What is wrong with the compiled run, if anything."""
    try:
        eager = _observe(run, graph.replay, arguments)
    except Exception as error:
        raise CannotReplay from error
    _release_heap(run)
    native = _observe(run, compiled, arguments)
    _release_heap(run)
    suspects = list(_differences(native, eager))
    if not suspects:
        return None
    # A result can be all rounding, as a mean of centred values is. Eager's then moves just as far.
    with contextlib.suppress(Exception):
        nudged = _observe(run, graph.replay, _nudged(arguments))
        suspects = _far_worse(suspects, native, nudged, eager)
    with contextlib.suppress(Exception):
        if suspects:
            exact = _observe(run, _in_float64(graph).replay, arguments, widen=True)
            suspects = _far_worse(suspects, native, eager, exact)
    return f"{suspects[0]} differs from replay's" if suspects else None


def _release_heap(run: Run) -> None:
    """glibc would keep the pages of replay's tensors for good, though compiled code has its own."""
    values = [*run.inputs, *(value for each in run.statements for value in each.outputs)]
    elements = sum(estimate(value.meta.shape) for value in values)
    if elements >= _WORTH_RELEASING and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _far_worse(
    names: list[str], found: _Observed, rival: _Observed, wanted: _Observed
) -> list[str]:
    ours, rivals = _differences(found, wanted), _differences(rival, wanted, strictness=_FAR_WORSE)
    return [name for name in names if ours.get(name, 0) > _FAR_WORSE * min(rivals.get(name, 0), 1)]


def _nudged(arguments: Sequence[Any]) -> list[Any]:
    """Each float32 tensor with its last bits changed."""
    random = np.random.default_rng(0)

    def nudge(tensor: Any) -> Any:
        return tensor * from_array(random.uniform(1 - _NUDGE, 1 + _NUDGE, tensor.shape).astype("f"))

    return [nudge(each) if _is_narrow(each) else each for each in arguments]


def _observe(
    run: Run, function: Callable[..., Any], arguments: Sequence[Any], *, widen: bool = False
) -> _Observed:
    inputs = {}
    for value, given in zip(run.inputs, arguments):
        tensor = given.detach().clone() if value in run.writes else given.detach()
        inputs[value] = tensor = _widened(tensor) if widen else tensor
        tensor.stop_gradient = value.meta.stop_gradient
    with restored_random_state() if run.draws else contextlib.nullcontext():
        outputs = dict(zip(run.outputs, function(*inputs.values(), *arguments[len(inputs) :])))
    written = {value: inputs[value] for value in run.writes}
    results = {f"the result {value}": t.numpy() for value, t in (outputs | written).items()}
    roots = [outputs[value] for value in run.differentiable]
    random = np.random.default_rng(0)
    seeds = [from_array(random.random(root.shape, "float32") - np.float32(0.3)) for root in roots]
    if roots:
        paddle.autograd.backward(roots, [seed.astype(r.dtype) for seed, r in zip(seeds, roots)])
    gradients = {
        f"the gradient of {value.origin or value}": _sample(grad.numpy())
        for value, tensor in inputs.items()
        if (grad := tensor._grad_ivar()) is not None
    }
    return _Observed(results, gradients)


def _sample(array: Any) -> Any:
    """Evenly spread elements of a large gradient, lest the check need more memory than a step."""
    return array.ravel()[:: 6 * (array.size // _LARGEST_SAMPLE) + 1].copy()


def _differences(found: _Observed, wanted: _Observed, strictness: int = 1) -> dict[str, float]:
    """The relative error of all that is out of tolerance."""

    def errors() -> Iterator[tuple[str, float, float]]:
        for name, array in wanted.results.items():
            yield name, _error(found.results[name], array, _LEAST_RESULT), _RESULT_TOLERANCE
        floor = max([_LEAST_GRADIENT, *(_NOISE * _size(g) for g in wanted.gradients.values())])
        for name in {**wanted.gradients, **found.gradients}:
            pair = found.gradients.get(name), wanted.gradients.get(name)
            is_missing = any(each is None for each in pair)
            yield name, np.inf if is_missing else _error(*pair, floor), _GRADIENT_TOLERANCE

    with np.errstate(all="ignore"):
        return {name: error for name, error, limit in errors() if not error <= limit / strictness}


def _error(found: Any, wanted: Any, floor: float) -> float:
    if found.shape != wanted.shape:
        return np.inf
    if wanted.dtype.kind != "f":
        flips = float(np.mean(found != wanted))
        return flips if flips > _FLIPS else 0
    wanted = wanted.astype(found.dtype, copy=False)
    difference = found - wanted
    if not np.isfinite(difference).all():
        is_odd = ~(np.isfinite(found) & np.isfinite(wanted))
        if not np.array_equal(found[is_odd], wanted[is_odd], equal_nan=True):
            return np.inf
    return _size(difference) / max(_size(wanted), floor, 1e-30)


def _size(array: Any) -> float:
    """The root mean square of the finite elements."""
    finite = array if np.isfinite(array).all() else array[np.isfinite(array)]
    largest = float(np.abs(finite).max(initial=0))
    return largest and largest * float(np.sqrt(np.mean(np.square(finite / largest))))


def _is_narrow(leaf: Any) -> bool:
    return isinstance(leaf, paddle.Tensor) and leaf.dtype == paddle.float32


def _widened(leaf: Any) -> Any:
    return leaf.astype("float64") if _is_narrow(leaf) else leaf


def _in_float64(graph: Graph) -> Graph:
    def widening(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: map_leaves(_widened, function(*args, **kwargs))

    statements = (dataclasses.replace(s, function=widening(s.function)) for s in graph.statements)
    return dataclasses.replace(graph, statements=tuple(statements))
