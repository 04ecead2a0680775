"""Times the steps of a graph's compiled runs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from sot_compiler import profiling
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
    stopwatch = profiling.Stopwatch(loaded.code)
    loaded.code = stopwatch.code
    compiled = CompiledRun(run, graph, request, loaded, lambda *_: None, whole=graph, wait=True)

    def timed(*arguments: Any) -> Any:
        if not (run.writes or run.draws):
            compiled.call(*arguments)  # The first call pays for fresh memory.
        stopwatch.seconds.clear()  # Frozen constants have steps too.
        outputs = compiled.call(*arguments)
        symbols = dict(zip(map(repr, request.symbols), arguments[len(run.inputs) :]))
        for number, (name, origins, flops) in enumerate(profiling.work_of(procedure, symbols)):
            if laps := stopwatch.seconds.get(number):
                seconds, flops = sum(laps), flops * len(laps)
                share = flops / seconds / profiling.peak_flops() if flops else None
                times.append(StepTime(name, origins, seconds, flops, share))
        return outputs

    return timed
