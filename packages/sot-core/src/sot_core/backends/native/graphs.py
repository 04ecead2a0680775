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

from sot_core import events
from sot_core.backends.demotion import demote
from sot_core.backends.native import autograd, checking, passes, runs, tensors
from sot_core.backends.native.partition import Run, partition
from sot_core.backends.native.toolchain import BuildError
from sot_core.backends.native.units import Build
from sot_core.sir import symbols
from sot_core.sir.graph import Graph, Statement

_unfinished: weakref.WeakSet[NativeGraph] = weakref.WeakSet()
_reported_failures: set[str] = set()


def wait_until_compiled() -> None:
    """Returns when every graph is compiled, or has failed to be."""
    while graphs := list(_unfinished):
        for graph in graphs:
            graph.advance(wait=False)
        for graph in graphs:
            graph.advance(wait=True)


def _describe(error: Exception) -> str:
    """A fault of ours, with the place that a bug report needs."""
    place = traceback.extract_tb(error.__traceback__)[-2:][0]
    return f"{type(error).__name__}: {error} ({os.path.basename(place.filename)}:{place.lineno})"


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
        _unfinished.add(self)

    def _run_meanwhile(self, *inputs: Any) -> Any:
        # Many graphs never run again, so the first result does not wait for any of the compiler.
        if self._has_run:
            self.advance(wait=False)
        self._has_run = True
        return self._graph.replay(*inputs) if self in _unfinished else self.run(*inputs)

    def advance(self, *, wait: bool) -> None:
        """Starts the build, and takes it into use if it is over."""
        if not self._lock.acquire(blocking=wait):
            return
        try:
            if self in _unfinished:
                self._build = self._build or self._settings.run(self._start)
                if not (wait or self._build.is_done()):
                    return
                self._finish(self._build)
            return
        except BuildError as error:
            cause = str(error)
        except Exception as error:
            cause = _describe(error)
        finally:
            self._lock.release()
        self._settle(self._graph.replay)
        is_new = cause not in _reported_failures
        _reported_failures.add(cause)
        demote(
            self._graph, "native", cause, warn=is_new or not self._build and tensors.is_connected()
        )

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

    def _finish(self, build: Build) -> None:
        build.wait()
        checks = {}
        for piece in self._runs():
            names = {each.name for each in piece.graph.inputs}
            assumptions = [
                condition
                for condition in self._assumptions
                if all(symbol.name in names for symbol in symbols.symbols_in(condition))
            ]
            compiled = runs.CompiledRun(piece.run, piece.graph, piece.plan, assumptions, build)
            checks[piece] = functools.partial(self._check_and_run, piece, compiled)
        self._settle(self._assemble(checks.__getitem__))
        events.count(native_ops=len(self._graph.statements) - len(self._reasons))
        events.emit(events.Compiled(self._graph, "native", build.source, self._reasons))

    def _settle(self, function: Callable[..., Any]) -> None:
        self.run = function
        _unfinished.discard(self)

    def _check_and_run(self, piece: _Piece, compiled: runs.CompiledRun, *arguments: Any) -> Any:
        if piece.function is None:
            try:
                cause = checking.disagreement(piece.run, piece.graph, compiled, arguments)
            except checking.CannotReplay:
                cause = ""
            except Exception as error:
                cause = _describe(error)
            if cause != "":
                self._conclude(piece, compiled, cause)
        return (piece.function or piece.graph.replay)(*arguments)

    def _conclude(self, piece: _Piece, compiled: runs.CompiledRun, cause: str | None) -> None:
        piece.function = piece.graph.replay if cause else compiled.function
        if all(each.function for each in self._runs()):
            self.run = self._assemble(lambda each: each.function)
            self._pieces = []
        if cause:
            events.count(native_ops=-sum(s not in self._reasons for s in piece.run.statements))
            demote(self._graph, "native", cause)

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
