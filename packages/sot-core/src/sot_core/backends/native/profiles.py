"""Times the steps of a graph's compiled runs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from sot_compiler import profiling
from sot_compiler.audit import rounding_errors
from sot_compiler.builds import Loaded
from sot_compiler.compiler import Request, compile_with_procedure
from sot_compiler.toolchain.builder import builders
from sot_compiler.toolchain.units import Units
from sot_core.backends.native.partition import Run
from sot_core.backends.native.runs import CompiledRun, call_of
from sot_core.events import StepTime
from sot_core.sir.graph import Graph, Statement


def profile(
    graph: Graph, pieces: Sequence[CompiledRun | Statement], *inputs: Any
) -> list[StepTime]:
    times: list[StepTime] = []
    statements = [
        call_of(each, _timed(each.run, each.graph, each.request, times))
        if isinstance(each, CompiledRun)
        else each
        for each in pieces
    ]
    dataclasses.replace(graph, statements=tuple(statements)).replay(*inputs)
    return times


def _timed(run: Run, graph: Graph, request: Request, times: list[StepTime]) -> Callable[..., Any]:
    """It is compiled again, since an executable does not say where its steps came from."""
    executable, procedure = compile_with_procedure(request)
    loaded = Loaded(executable, Units.build(builders()[0], executable.steps))
    stopwatch = profiling.StepTimer(loaded.code)
    loaded.code = stopwatch.code
    compiled = CompiledRun(run, graph, request, loaded, lambda *_: None, whole=graph, wait=True)

    def timed(*arguments: Any) -> Any:
        symbols = dict(zip(map(repr, request.symbols), arguments[len(run.inputs) :]))
        errors = _errors(run, request, arguments, symbols)
        if not (run.writes or run.draws):
            compiled.call(*arguments)  # The first call pays for fresh memory.
        stopwatch.seconds.clear()  # Frozen constants have steps too.
        outputs = compiled.call(*arguments)
        for number, work in enumerate(profiling.work_of(procedure, symbols)):
            if laps := stopwatch.seconds.get(number):
                times.append(_step_time(work, laps, errors))
        return outputs

    return timed


def _errors(
    run: Run, request: Request, arguments: Sequence[Any], symbols: Mapping[str, Any]
) -> Mapping[Any, float]:
    is_narrow = request.options.precision or request.options.weights
    if not is_narrow or run.draws or any(value.meta.place == "unset" for value in run.inputs):
        return {}
    arrays = [np.asarray(each.numpy(), order="C") for each in arguments[: len(run.inputs)]]
    return rounding_errors(request, arrays, symbols)


def _step_time(
    work: profiling.Work, laps: Sequence[float], errors: Mapping[Any, float]
) -> StepTime:
    seconds, flops = sum(laps), work.flops * len(laps)
    attrs = work.kernel.attrs if work.kernel is not None and flops else {}
    arithmetic, weights = attrs.get("arithmetic"), attrs.get("weights")
    share = flops / seconds / profiling.peak_flops(arithmetic) if flops else None
    error = (
        errors.get(work.kernel.origin)
        if work.kernel is not None and (arithmetic or weights)
        else None
    )
    return StepTime(work.name, work.origins, seconds, flops, share, arithmetic, weights, error)
