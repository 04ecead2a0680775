"""Runs a saved program as compiled sections, and eagerly what lies between them."""

from __future__ import annotations

import os
import threading
import time
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from paddle.base import core

from sot_core import collector, events, settings
from sot_core.backends import compile_graph
from sot_core.backends.native import NativeGraph
from sot_core.errors import BreakGraphError
from sot_core.options import Options
from sot_core.reasons import Location
from sot_core.saved.interpreter import Interpreter
from sot_core.saved.operations import Block, Operation, SavedProgram, Slot
from sot_core.saved.sections import Section, Translator
from sot_core.sir.graph import leaves
from sot_core.sir.selections import TooFewSelected

_MOST_PINNED = 2
"""Once a place has so many sections, its later ones leave to Paddle what would fix a free size."""
_MOST_SECTIONS = 12

_living: weakref.WeakSet[CompiledProgram] = weakref.WeakSet()


class CompiledProgram(Interpreter):
    """For one gradient mode, and for weights that keep their shapes, dtypes and flags."""

    def __init__(self, program: SavedProgram, options: Options, *, trains: bool = False) -> None:
        super().__init__(program, trains=trains)
        self._options, self._lock = options, threading.RLock()
        self._sections: dict[tuple[Block, int], list[Section]] = {}
        self._on_run: dict[Section, list[Callable[[], Any]]] = {}
        self._unmeasured: set[tuple[Block, int]] = set()
        """The places whose graph has expected more of the data than the program does."""
        self._building: set[Section] = set()
        _living.add(self)

    @property
    def is_dynamic(self) -> bool:
        """Whether free axes become symbols."""
        dynamic = self._options.dynamic
        return settings.ALLOW_DYNAMIC_SHAPE.get() if dynamic is None else dynamic

    def prepare(self, given: Sequence[Any], *, is_example: bool) -> Section | None:
        """Begins to compile the first section, unless these arguments of the body are rejected."""
        body = self.program.body
        held = dict(zip(body.parameters, given))
        with self._lock:
            started = time.perf_counter()
            section = self._translated(body, 0, held, is_example=is_example)
            if section.is_rejected:
                return None
            self._keep(section, body, 0, held, started)
        return section

    def run(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        held, index = dict(zip(block.parameters, arguments)), 0
        while index < len(block.operations):
            index = self._advance(block, index, held)
        return [held[slot] for slot in block.yields]

    def _advance(self, block: Block, start: int, held: dict[Slot, Any]) -> int:
        """Runs a section and the operation after it, and gives the index of the next one."""
        section, arguments = self._find(block, start, held)
        if section is not None:
            try:
                return self._run_section(section, arguments, block, held)
            except TooFewSelected:
                with self._lock:
                    self._unmeasured.add((block, start))
                    known = self._sections[block, start]
                    self._sections[block, start] = [each for each in known if each is not section]
                return start
        if _has_empty_operand(block.operations[start], held):
            self.step(block, start, held)
            return start + 1
        with self._lock:
            is_new = self._find(block, start, held)[0] is None
            return self._advance_anew(block, start, held) if is_new else start

    def _find(self, block: Block, start: int, held: dict[Slot, Any]) -> tuple[Any, Any]:
        for section in self._sections.get((block, start), ()):
            if section in self._building and not section.compiled.is_pending:
                # Code that declines a size would replay it for ever.
                section.narrow(section.compiled.assumptions)
                self._building.discard(section)
            if (arguments := section.arguments(held)) is not None:
                return section, arguments
        return None, None

    def _advance_anew(self, block: Block, start: int, held: dict[Slot, Any]) -> int:
        known, started = self._sections.get((block, start), ()), time.perf_counter()
        section = self._translated(block, start, held) if len(known) < _MOST_SECTIONS else None
        arguments = section and section.arguments(held)
        if section and arguments is not None and not section.is_rejected:
            self._keep(section, block, start, held, started)
            return start
        # Paddle has the last word. What it does reject must not cost a compilation.
        before, end = dict(held), section.end + 1 if section else len(block.operations)
        for index in range(start, min(end, len(block.operations))):
            self.step(block, index, held)
        if section and arguments is not None:
            self._keep(section, block, start, before, started)
        return end

    def _translated(
        self, block: Block, start: int, held: dict[Slot, Any], *, is_example: bool = False
    ) -> Section:
        may_pin = not is_example and len(self._sections.get((block, start), ())) < _MOST_PINNED
        may_measure = self._options.runs_here and (block, start) not in self._unmeasured
        choices = self.trains, core._has_grad(), self.is_dynamic, may_pin, may_measure, is_example
        with collector.paused():
            return Translator(self.program, block, start, held, *choices).translate()

    def _keep(
        self, section: Section, block: Block, start: int, held: dict[Slot, Any], started: float
    ) -> None:
        graph, inputs, reason = section.graph, section.arguments(held) or (), section.reason
        if reason and self._options.full_graph:
            raise BreakGraphError(reason)
        known = self._sections.setdefault((block, start), [])
        location = Location(self.program.filename, block.operations[start].number, graph.name)
        events.count(translations=1, breaks=bool(reason), cache_misses=1)
        if known:
            events.emit(events.Missed(location, ("its inputs have other sizes",) * len(known)))
        if reason:
            events.emit(events.Broke(reason))
        seconds, on_run = time.perf_counter() - started, []  # type: ignore[var-annotated]
        shown = graph if graph.statements else None
        events.emit(events.Translated(location, shown, inputs, seconds, on_run))
        if on_run:
            self._on_run[section] = on_run
        section.compiled = types.SimpleNamespace(run=graph.replay) if not shown else None
        if shown:
            events.count(graphs=1, ops=len(graph.statements))
            with collector.paused():
                section.compiled = compile_graph(graph, inputs, self._options)
        if isinstance(section.compiled, NativeGraph):
            self._building.add(section)
        known.append(section)

    def _run_section(
        self, section: Section, arguments: list[Any], block: Block, held: dict[Slot, Any]
    ) -> int:
        run = section.compiled.run
        for wrap in [callback() for callback in self._on_run.get(section, ())]:
            run = wrap(run) if callable(wrap) else run
        section.finish(held, run(*arguments))
        if section.end < len(block.operations):
            arguments.clear()
            for slot in [slot for slot in held if block.last_uses.get(slot, -1) < section.end]:
                del held[slot]
            self.step(block, section.end, held)
        return section.end + 1


def _has_empty_operand(operation: Operation, held: dict[Slot, Any]) -> bool:
    """Such a call is rare and cheap, so it gets no section."""
    operands = leaves([held[slot] for slot in operation.reads])
    return any(each is not None and 0 in each.shape for each in operands)


def _start_afresh() -> None:
    for program in _living:
        program._lock = threading.RLock()


os.register_at_fork(after_in_child=_start_afresh)
