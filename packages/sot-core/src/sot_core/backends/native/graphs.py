"""The life of one graph: replayed, lowered a little in each call, built elsewhere, then checked."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Container, Generator, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Optional

from sot_compiler import builds
from sot_compiler.ir import symbols
from sot_compiler.toolchain import BuildError, wait_all
from sot_core import collector, events
from sot_core.backends.bridge import probe
from sot_core.backends.native import pacing
from sot_core.backends.native.frozen import thaw
from sot_core.backends.native.plans import Part, Plan, make_plan
from sot_core.backends.native.profiles import profile
from sot_core.backends.native.runs import CompiledRun, call_of
from sot_core.backends.verification import demote, describe
from sot_core.options import Options
from sot_core.signals import is_from_signal
from sot_core.sir.control import bodies_of, inner_statements
from sot_core.sir.graph import Graph, Statement, Value
from sot_core.sir.names import naming, private_names

Keeper = Callable[[Plan], Optional[Iterator[None]]]
_Stages = Generator[Optional[Future[Any]], None, Callable[[], None]]
"""It yields wherever it can pause, with what it waits for, and returns what is to be reported."""

_SECONDS_TO_RETRY = 60.0

_living: weakref.WeakSet[NativeGraph] = weakref.WeakSet()
_unfinished: weakref.WeakSet[NativeGraph] = weakref.WeakSet()
_reported_failures: set[str] = set()


def wait_until_compiled() -> None:
    """Returns when every graph is compiled, or has failed to be."""
    done: set[NativeGraph] = set()
    while graphs := [each for each in _unfinished if each not in done]:  # Bodies come later.
        for graph in graphs:
            with collector.paused(leaves_garbage=True):
                graph.advance(in_worker=False)
        for graph in graphs:
            graph.advance(in_worker=False, wait=True)
        done.update(graphs)
    for graph in list(_living):
        graph._go_on_keeping(math.inf)
    wait_all()


def provisional_runs() -> int:
    """How often a graph has been replayed because its compiled code was still to come."""
    return NativeGraph.provisional_runs


def forget_pending() -> None:
    """Leaves every graph that is not compiled yet to replay."""
    for graph in list(_unfinished):
        graph.abandon()


def _start_afresh() -> None:
    """After a fork, since the threads that were lowering have stayed behind."""
    for graph in _living:
        graph._lock, graph._settings = threading.RLock(), graph._settings.copy()
        graph._stages = graph._keeping = None


os.register_at_fork(after_in_child=_start_afresh)


class NativeGraph:
    """``run`` is always the best function there is for the graph, so look it up for each call.

    ``keep`` is shown the graph's plan, which a later process may give to skip lowering.
    """

    provisional_runs = 0

    def __init__(
        self,
        graph: Graph,
        options: Options,
        *,
        plan: Plan | None = None,
        keep: Keeper | None = None,
    ) -> None:
        self._graph, self._options, self._plan, self._keep = graph, options, plan, keep
        self._settings, self._lock = contextvars.copy_context(), threading.RLock()
        self._stages: _Stages | None = None
        self._keeping: Iterator[None] | None = None
        """Writes the translation to the cache. That comes last, since no call waits for it."""
        self._assumed: dict[str, symbols.Expr] = {}
        self._in_worker = not options.wait
        self._quickest_replay = math.inf
        self._has_begun_to_build, self._has_free_sizes = False, bool(graph.size_symbols())
        self._retry_at, self._patience = math.inf, _SECONDS_TO_RETRY
        self._pieces: list[CompiledRun | Statement] = []
        weights = {
            v: place for place, v in enumerate(graph.inputs) if isinstance(v, Value) and v.is_weight
        }
        # Also without `freeze`, since a step may inline a Layer that is frozen elsewhere.
        is_training = self._is_training = _changes_weights(graph)
        self._frozen = weights.keys() if options.freeze and not is_training else set()
        self._thawed = list(weights.values()) if is_training else []
        self._use(self._run_meanwhile)
        _living.add(self)
        _unfinished.add(self)
        is_exiting = not threading.main_thread().is_alive()
        if options.wait or (not is_exiting and (plan or self._was_built_before())):
            self.advance(in_worker=not options.wait, wait=options.wait)

    @property
    def is_pending(self) -> bool:
        """Whether its compiled code is still to come."""
        return self in _unfinished

    @property
    def assumptions(self) -> list[str]:
        """The conditions on its symbols, as Python, outside which compiled code declines a call."""
        return list(dict.fromkeys(text for run in self._runs() for text in run.assumptions))

    def _use(self, function: Callable[..., Any]) -> None:
        places, last_turn = self._thawed, time.perf_counter()

        def thawing(*inputs: Any) -> Any:
            thaw(inputs[place] for place in places)
            return function(*inputs)

        def keeping(*inputs: Any) -> Any:
            nonlocal last_turn
            if seconds := pacing.spare_time((now := time.perf_counter()) - last_turn):
                self._go_on_keeping(now + seconds)
                last_turn = time.perf_counter()
            if not self._keeping and self.run is keeping:
                self.run = run
            return run(*inputs)

        run = thawing if places else function
        self.run = keeping if self._keeping and self._pieces else run

    def _run_meanwhile(self, *inputs: Any) -> Any:
        if time.monotonic() > self._retry_at:
            self._retry_at = math.inf
            _unfinished.add(self)
        # Many graphs never run again, so the first call spends nothing on compiling.
        if self._quickest_replay < math.inf and self in _unfinished:
            self._spend(pacing.allowance(self._quickest_replay))
            if self not in _unfinished:
                return self.run(*inputs)
        NativeGraph.provisional_runs += self in _unfinished
        started = time.perf_counter()
        outputs = self._graph.replay(*inputs)
        self._quickest_replay = min(self._quickest_replay, time.perf_counter() - started)
        return outputs

    def _spend(self, seconds: float) -> None:
        """On its own code; while that is being built, on other graphs.

        A request that replays has no time to spare for the cache.
        """
        # In training, only the time of the whole job counts.
        is_resting = pacing.is_resting() and not self._is_training
        if is_resting and not self._plan:
            return
        deadline = time.perf_counter() + seconds
        with collector.paused():
            self.advance(in_worker=True, seconds=seconds)
            if is_resting or self not in _unfinished:
                return
            for other in list(_unfinished):
                if other is not self and other._is_wanted_again():
                    other.advance(in_worker=True, seconds=deadline - time.perf_counter())
        if self._is_training:
            self._go_on_keeping(deadline)

    def _is_wanted_again(self) -> bool:
        """A graph has free sizes because calls with other sizes have come before."""
        return not self._has_begun_to_build and self._has_free_sizes

    def _go_on_keeping(self, deadline: float) -> None:
        lock, writing = self._lock, self._keeping
        if not (writing and lock.acquire(blocking=False)):
            return
        try:
            # A signal's handler may have called the graph in the midst of this.
            if not writing.gi_running and time.perf_counter() < deadline:  # type: ignore[attr-defined]
                with collector.paused(), private_names, symbols.recording():
                    if all(time.perf_counter() < deadline for _ in writing):
                        self._keeping = None
        finally:
            lock.release()

    def advance(self, *, in_worker: bool, wait: bool = False, seconds: float = math.inf) -> None:
        """Works on the build for so long, and takes it into use if it is over."""
        lock = self._lock
        if not lock.acquire(blocking=wait):
            return
        try:
            # A signal's handler may have called the graph in the midst of this.
            if self not in _unfinished or (self._stages and self._stages.gi_running):  # type: ignore[attr-defined]
                return
            self._in_worker = in_worker
            with private_names:
                report = self._advance(wait, time.perf_counter() + seconds)
        except Exception as error:
            if is_from_signal(error):
                raise
            report = self._after_failure(error)
        finally:
            lock.release()
        if report:
            report()

    def abandon(self) -> None:
        with self._lock:
            if self in _unfinished:
                _unfinished.discard(self)
                self._stages = self._keeping = None
                self._use(self._graph.replay)

    def _advance(self, wait: bool, deadline: float) -> Callable[[], None] | None:
        while time.perf_counter() < deadline and self in _unfinished:
            # An exception ends a generator, and then the next call begins again.
            if not (self._stages and self._stages.gi_frame):  # type: ignore[attr-defined]
                self._stages = self._build()
            try:
                awaited = self._settings.run(self._next_stage, self._stages)
            except StopIteration as end:
                return end.value
            if awaited and not wait:
                break
            if awaited:
                awaited.exception()
        return None

    def _next_stage(self, stages: _Stages) -> Future[Any] | None:
        with symbols.recording() as assumed:
            awaited = next(stages)
        self._assumed |= assumed
        return awaited

    def _build(self) -> _Stages:
        graph, options = self._graph, self._options
        if not self._plan:
            self._plan = yield from make_plan(graph, self._assumed, self._frozen, options)
        plan, reasons = self._plan, self._plan.reasons
        for body in (body for statement in reasons for body in bodies_of(statement)):
            if body.graph.statements and body.compiled is None:
                body.compiled = NativeGraph(body.graph, options)
        requests = {part.key: part.request for part in plan.parts}
        yield None
        build = builds.build(requests, in_worker=self._in_worker)
        if not build.done():
            # The next process goes on from here in its first call, even if this one exits now.
            builds.remember(b"", *self._identity())
        self._has_begun_to_build = True
        if self._keep and requests:
            self._keeping, self._keep = self._keep(plan), None
        while not build.done():
            if not self._in_worker:  # Whoever waits has nothing better to do.
                self._go_on_keeping(math.inf)
            yield build
        if not self._in_worker:
            self._go_on_keeping(math.inf)
        loaded = build.result()

        def compiled(part: Part) -> CompiledRun:
            run, own, request, key = part
            on_verdict = functools.partial(
                self._on_verdict, _count_compiled(run.statements, reasons)
            )
            return CompiledRun(
                run, own, request, loaded[key], on_verdict, whole=graph, wait=options.wait
            )

        probe.connect()
        self._pieces = [compiled(each) if isinstance(each, Part) else each for each in plan.pieces]
        self._assemble()
        _unfinished.discard(self)
        events.count(native_ops=_count_compiled(graph.statements, reasons))

        def report() -> None:
            if requests:
                probe.warn_of_losses(trains=any(part.run.differentiable for part in plan.parts))
            if events.has_listeners():
                source = "\n".join(each.source for each in loaded.values())
                timer = functools.partial(profile, graph, self._pieces)
                is_frozen = bool(self._frozen)
                events.emit(events.Compiled(graph, "native", source, reasons, timer, is_frozen))

        return report

    def _identity(self) -> tuple[Any, ...]:
        """Cheap, and nearly unique. A false match only has the graph lowered in its first call."""
        graph = self._graph
        inputs = [str(each.meta) for each in graph.inputs if isinstance(each, Value)]
        choices = self._options.freeze, self._options.exact
        return (
            "graph",
            [each.name for each in graph.statements],
            inputs,
            graph.grad_enabled,
            choices,
        )

    def _was_built_before(self) -> bool:
        return builds.remembers(*self._identity()) is not None

    def _after_failure(self, error: Exception) -> Callable[[], None] | None:
        self.abandon()
        if not isinstance(error, BuildError):
            return functools.partial(demote, self._graph, "native", describe(error))
        # The disk may have room again later.
        is_retry = self._patience > _SECONDS_TO_RETRY
        self._retry_at, self._patience = time.monotonic() + self._patience, 4 * self._patience
        self._use(self._run_meanwhile)
        # A missing compiler fails every graph alike, and deserves one message.
        is_new = str(error) not in _reported_failures
        _reported_failures.add(str(error))
        report = functools.partial(demote, self._graph, "native", str(error), warn=is_new)
        return None if is_retry else report

    def _on_verdict(self, statements: int, run: CompiledRun, passed: bool) -> None:
        if not passed:
            events.count(native_ops=-statements)
        # Until all are checked, each run is asked for its function at every call.
        if not passed or all(each.forward_check.passed is not None for each in self._runs()):
            self._assemble()

    def _runs(self) -> list[CompiledRun]:
        return [piece for piece in self._pieces if isinstance(piece, CompiledRun)]

    def _assemble(self) -> None:
        """Makes the graph a function, with one call for each run."""
        graph = self._graph
        statements = tuple(each for piece in self._pieces for each in _statements_of(piece))
        if len(statements) == 1 and self._runs():
            (only,) = statements
            signature = repr((only.args, only.result, only.grad_enabled))
            if signature == repr((graph.inputs, graph.outputs, graph.grad_enabled)):
                return self._use(only.function)
        return self._use(dataclasses.replace(graph, statements=statements).replay)


def _count_compiled(statements: Iterable[Statement], replayed: Container[Statement]) -> int:
    return sum(1 + len([*inner_statements(each)]) for each in statements if each not in replayed)


def _statements_of(piece: CompiledRun | Statement) -> list[Statement]:
    if isinstance(piece, Statement):
        return [piece]
    names = [] if piece.is_demoted else naming(piece.run.statements, piece.run.outputs)
    return [call_of(piece, piece.function), *names]


def _changes_weights(graph: Graph) -> bool:
    """Or has a gradient, with which an optimizer will."""
    return any(
        any(value.storage.is_weight for value in each.mutates)
        or (each.grad_enabled and not all(value.meta.stop_gradient for value in each.outputs))
        for each in graph.statements
    )
