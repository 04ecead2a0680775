"""The life of one graph: replayed, then built in the background, then checked, then trusted."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import os
import threading
import traceback
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sot_compiler.ir import symbols
from sot_compiler.toolchain import BuildError, wait_all
from sot_compiler.toolchain.units import Build
from sot_core import events
from sot_core.backends.demotion import demote
from sot_core.backends.native import autograd, checking, passes, runs, tensors
from sot_core.backends.native.partition import Run, partition
from sot_core.sir.graph import Graph, Statement

_living: weakref.WeakSet[NativeGraph] = weakref.WeakSet()
_unfinished: weakref.WeakSet[NativeGraph] = weakref.WeakSet()
_reported_failures: set[str] = set()


def wait_until_compiled() -> None:
    """Returns when every graph is compiled, or has failed to be."""
    while graphs := list(_unfinished):
        for graph in graphs:
            graph.advance(wait=False)
        for graph in graphs:
            graph.advance(wait=True)
    wait_all()


def forget_pending() -> None:
    """Leaves every graph that is not compiled yet to replay."""
    for graph in list(_unfinished):
        graph.abandon()


def _unlock_all() -> None:
    """After a fork, since the threads that were building or checking have stayed behind."""
    for graph in _living:
        graph._lock, graph._settings = threading.Lock(), graph._settings.copy()


os.register_at_fork(after_in_child=_unlock_all)


def _describe(error: Exception) -> str:
    """A fault of ours, with the place that a bug report needs."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({os.path.basename(place.filename)}:{place.lineno})"


def _report_failure(graph: Graph, error: Exception) -> None:
    if not isinstance(error, BuildError):
        demote(graph, "native", _describe(error))
        return
    # A missing compiler fails every graph alike, and deserves one message.
    is_new = str(error) not in _reported_failures
    _reported_failures.add(str(error))
    demote(graph, "native", str(error), warn=is_new)


@dataclass(eq=False)
class _Piece:
    run: Run
    graph: Graph
    plan: passes.Plan
    function: Callable[..., Any] | None = None
    """Set once the run is checked: compiled code if it passed, else replay."""


class NativeGraph:
    """``run`` is always the best function there is for the graph, so look it up for each call."""

    def __init__(self, graph: Graph) -> None:
        self.run: Callable[..., Any] = self._run_meanwhile
        self._has_run = False
        self._graph = graph
        self._settings = contextvars.copy_context()
        self._lock = threading.Lock()
        self._pieces: list[_Piece | Statement] = []
        self._build: Build | None = None
        _living.add(self)
        _unfinished.add(self)

    def _run_meanwhile(self, *inputs: Any) -> Any:
        # Many graphs never run again, so the first result does not wait for any of the compiler.
        if self._has_run:
            self.advance(wait=False)
        self._has_run = True
        return self._graph.replay(*inputs) if self in _unfinished else self.run(*inputs)

    def advance(self, *, wait: bool) -> None:
        """Starts the build, and takes it into use if it is over."""
        lock = self._lock
        if not lock.acquire(blocking=wait):
            return
        try:
            report = self._settings.run(self._advance, wait) if self in _unfinished else None
        except Exception as error:
            self._settle(self._graph.replay)
            report = functools.partial(_report_failure, self._graph, error)
        finally:
            lock.release()
        if report:
            report()

    def abandon(self) -> None:
        with self._lock:
            if self in _unfinished:
                self._settle(self._graph.replay)

    def _advance(self, wait: bool) -> Callable[[], None] | None:
        build = self._build = self._build or self._start()
        if not (wait or build.is_done()):
            return None
        build.wait()
        self._settle(self._assemble(lambda piece: self._on_probation(piece, build)))
        events.count(native_ops=len(self._graph.statements) - len(self._reasons))
        event = events.Compiled(self._graph, "native", build.source, self._reasons)
        return functools.partial(events.emit, event)

    def _start(self) -> Build:
        if not tensors.is_connected():
            raise BuildError("this build of Paddle does not export the functions of its tensors")
        with symbols.recording() as assumed:
            pieces, self._reasons = partition(self._graph, with_gradients=autograd.is_connected())
            self._pieces = [
                _Piece(each, runs.subgraph(each, self._graph), passes.plan(each))
                if isinstance(each, Run)
                else each
                for each in pieces
            ]
        self._assumptions = list(assumed.values())
        return Build(call for piece in self._runs() for call in runs.calls_of(piece.plan))

    def _settle(self, function: Callable[..., Any]) -> None:
        self.run, self._build = function, None
        _unfinished.discard(self)

    def _on_probation(self, piece: _Piece, build: Build) -> Callable[..., Any]:
        names = {each.name for each in piece.graph.inputs}
        assumptions = [
            condition
            for condition in self._assumptions
            if all(symbol.name in names for symbol in symbols.symbols_in(condition))
        ]
        compiled = runs.CompiledRun(piece.run, piece.graph, piece.plan, assumptions, build)

        def check_and_run(*arguments: Any) -> Any:
            with self._lock:
                cause = None if piece.function else self._check(piece, compiled, arguments)
            if cause:
                events.count(native_ops=-sum(s not in self._reasons for s in piece.run.statements))
                demote(self._graph, "native", cause)
            return (piece.function or piece.graph.replay)(*arguments)

        return check_and_run

    def _check(
        self, piece: _Piece, compiled: runs.CompiledRun, arguments: Sequence[Any]
    ) -> str | None:
        """Chooses the run's function for good, if the inputs allow, and returns any fault."""
        try:
            cause = checking.disagreement(piece.run, piece.graph, compiled, arguments)
        except checking.CannotReplay:
            return None
        except Exception as error:
            cause = _describe(error)
        piece.function = piece.graph.replay if cause else compiled.function
        if all(each.function for each in self._runs()):
            self.run = self._assemble(lambda each: each.function)
            self._pieces = []
        return cause

    def _runs(self) -> Sequence[_Piece]:
        return [piece for piece in self._pieces if isinstance(piece, _Piece)]

    def _assemble(self, function_of: Callable[[_Piece], Any]) -> Callable[..., Any]:
        """The graph as a function, with one call for each run."""
        graph = self._graph
        statements = tuple(
            runs.statement_for(each.run, each.graph, function_of(each))
            if isinstance(each, _Piece)
            else each
            for each in self._pieces
        )
        if len(statements) == 1 and self._runs():
            (only,) = statements
            signature = repr((only.args, only.result, only.grad_enabled))
            if signature == repr((graph.inputs, graph.outputs, graph.grad_enabled)):
                return only.function
        return dataclasses.replace(graph, statements=statements).replay
