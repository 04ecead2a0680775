"""Finds the first statement at which a backend departs from eager."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from sot_core import (
    Graph,
    Statement,
    Value,
    agrees,
    events,
    get_backend,
    listen,
    min_graph_size_guard,
    translate_afresh,
)

Backend = Callable[[Graph, Sequence[Any]], Callable[..., Sequence[Any]]]

# One rounding can flip a ReLU, or a maximum, upstream of many elements.
_GRADIENT_TOLERANCE = 5e-2
_SMALLEST_SCALE = 0.1
"""A result near 0 is often a difference of larger numbers, and carries their rounding."""


def bisect(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    backend: str | Backend,
    tolerance: float = 2e-4,
) -> Statement | None:
    """Calls ``fn`` once, and gives the first statement that the backend gets wrong, if any.

    A backend is wrong if it raises, is demoted, or gives other results than eager. If all results
    are right, gradients are compared too.

    Args:
        fn: A function, method or Layer. The call itself runs on eager's results.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        backend: As in ``symbolic_translate``.
        tolerance: The error to allow in a tensor, as a share of its largest element.
    """
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple or list of arguments, not {type(args).__name__}")
    if not (isinstance(tolerance, (int, float)) and tolerance >= 0):
        raise ValueError(f"tolerance must be a number, 0 or more, not {tolerance!r}")
    suspect = get_backend(backend)
    in_results: list[Statement] = []
    in_gradients: list[Statement] = []

    def examine(graph: Graph, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        search = _Search(graph, suspect, tolerance)

        # On every run: in a loop, one graph sees many inputs.
        def run(*inputs: Any) -> Any:
            if not in_results:
                in_results.extend(search.culprits(inputs, of_gradients=False))
            if not (in_results or in_gradients):
                in_gradients.extend(search.culprits(inputs, of_gradients=True))
            return graph.replay(*inputs)

        return run

    translate_afresh(fn, examine)(*args, **(kwargs or {}))
    return next(iter(in_results or in_gradients), None)


class _Search:
    """Compiles ever shorter beginnings of a graph, so that statements still fuse as they did."""

    def __init__(self, graph: Graph, backend: Backend, tolerance: float) -> None:
        # What only looks at its arguments, such as a print, must not happen again and again.
        kept = tuple(each for each in graph.statements if each.outputs or not each.is_opaque)
        self._graph = dataclasses.replace(graph, statements=kept)
        self._backend, self._tolerance = backend, tolerance
        self._beginning = functools.cache(functools.partial(_beginning, self._graph))
        self._compiled: dict[Graph, Callable[..., Sequence[Any]]] = {}

    def culprits(self, inputs: Sequence[Any], *, of_gradients: bool) -> list[Statement]:
        """None, or the first."""

        def departs(length: int) -> bool:
            # Returning every value shows a fault that is masked later, but can hide one of fusion.
            views = (False,) if of_gradients else (False, True)
            graphs = (self._beginning(length, shows_all) for shows_all in views)
            return any(self._departs(graph, inputs, of_gradients) for graph in graphs)

        good, bad = 0, len(self._graph.statements)
        if not (bad and departs(bad)):
            return []
        while bad - good > 1:
            middle = (good + bad) // 2
            good, bad = (good, middle) if departs(middle) else (middle, bad)
        return [self._graph.statements[bad - 1]]

    def _departs(self, graph: Graph, inputs: Sequence[Any], of_gradients: bool) -> bool:
        observe = _gradients if of_gradients else _results
        try:
            wanted = observe(graph, graph.replay, inputs)
        except Exception:
            # The program's own error, which the real call is about to raise.
            return False
        if of_gradients and not wanted:
            return False
        heard: list[events.Event] = []
        with listen(heard.append), min_graph_size_guard(0), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                if graph not in self._compiled:
                    with graph.rehearsal(inputs) as stand_ins:
                        self._compiled[graph] = self._backend(graph, stand_ins)
                found = observe(graph, self._compiled[graph], inputs)
            except Exception:
                return True
        # A backend that notices its own fault replays, and its results would then look right.
        if any(isinstance(event, events.Demoted) and event.graph is graph for event in heard):
            del self._compiled[graph]
            return True
        if len(found) != len(wanted):
            return True
        if of_gradients:
            return not _gradients_agree(found, wanted)
        options: Any = {"tolerance": self._tolerance, "floor": _SMALLEST_SCALE}
        return not all(agrees(*pair, **options) for pair in zip(found, wanted))


def _beginning(graph: Graph, length: int, shows_all: bool) -> Graph:
    """The first statements. They return every value, or only those that are needed later."""
    head, tail = graph.statements[:length], graph.statements[length:]
    if not (tail or shows_all):
        return graph
    needed = {*graph.outputs, *(value for each in tail for value in each.inputs)}
    outdated = {old for each in head for old, _ in each.updates}
    outdated |= {v for each in head if each.facts.is_uninitialised for v in each.outputs}
    outputs = [
        value
        for each in head
        for value in each.outputs
        if (shows_all or value in needed) and value not in outdated
    ]
    return dataclasses.replace(graph, statements=head, outputs=tuple(outputs))


def _results(graph: Graph, run: Callable[..., Sequence[Any]], inputs: Sequence[Any]) -> list[Any]:
    """The outputs, and the inputs that are changed in place."""
    written = {value.storage for each in graph.statements for value in each.mutates}
    with graph.rehearsal(inputs) as stand_ins:
        outputs = list(run(*stand_ins))
    pairs = zip(graph.inputs, stand_ins)
    return outputs + [
        real for value, real in pairs if isinstance(value, Value) and value in written
    ]


def _gradients(graph: Graph, run: Callable[..., Sequence[Any]], inputs: Sequence[Any]) -> list[Any]:
    """For each input that needs a gradient, that of a fixed random mixture of the outputs."""
    random = np.random.default_rng(0)
    with graph.rehearsal(inputs) as stand_ins:
        sources = [t for t in stand_ins if _is_differentiable(t) and t.is_leaf]
        roots = list(filter(_is_differentiable, run(*stand_ins))) if sources else []
    if not roots:
        return []
    seeds = [paddle.to_tensor(random.normal(size=t.shape), t.dtype, t.place) for t in roots]
    with paddle.set_grad_enabled(True):
        sum((root * seed).sum().astype("float64") for root, seed in zip(roots, seeds)).backward()  # type: ignore[union-attr]
    return [_array(paddle.zeros_like(t) if t.grad is None else t.grad) for t in sources]


def _is_differentiable(item: Any) -> bool:
    return isinstance(item, paddle.Tensor) and item.is_floating_point() and not item.stop_gradient


def _array(tensor: Any) -> Any:
    return tensor.astype("complex128" if tensor.is_complex() else "float64").numpy()


def _gradients_agree(found: Sequence[Any], wanted: Sequence[Any]) -> bool:
    # Far below the largest gradient, one that should be 0 is all rounding.
    largest = max(np.abs(each[np.isfinite(each)]).max(initial=0) for each in wanted)
    options: Any = {"tolerance": _GRADIENT_TOLERANCE, "floor": 1e-3 * largest + 1e-6}
    return all(agrees(*pair, **options, on_average=True) for pair in zip(found, wanted))
