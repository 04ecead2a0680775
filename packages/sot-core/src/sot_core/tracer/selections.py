"""Keeps ``nonzero``, ``x[mask]`` and their like in the graph, as long as nothing asks how many.

The count is a symbol that no guard can read. If the trace comes to depend on it, the call is made
for real after all.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from sot_compiler.ir.symbols import MIN_SIZE, Symbol, estimate, symbols_in
from sot_core.ops.shapes.selecting import infer_selection, selector_of
from sot_core.reasons import BreakGraphReasonBase
from sot_core.sir.graph import Statement, Value
from sot_guards import is_same, pinned

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer


class Selections:
    def __init__(self, t: Tracer) -> None:
        self._t = t
        self._births: dict[str, int] = {}
        self._counts: dict[Value, Symbol] = {}
        """Of the true elements of masks, so that what one mask selects has one size."""

    def infer(self, call: Statement, reason: BreakGraphReasonBase) -> Statement | None:
        """``None`` if the call has to break the graph."""
        t, selector = self._t, selector_of(call)
        if not (selector and t.context and t.context.has_own_backend and t.context.may_select):
            return None
        if (most := estimate(selector.meta.shape)) < MIN_SIZE:
            return None

        is_mask = not (call.facts.selects_distinct or call.facts.selects_boxes)

        def count() -> Symbol:
            if is_mask and selector in self._counts:
                return self._counts[selector]
            call.measures = Symbol(f"u{len(self._births)}", max(most // 2, MIN_SIZE), MIN_SIZE)
            self._births[call.measures.name] = t.recorder.postpone(reason)
            if is_mask:
                self._counts[selector] = call.measures
            return call.measures

        t.guards.append(is_same(pinned(t.context).attribute("may_select", _LABEL), True))
        return infer_selection(call, selector, count)

    def note(self, statement: Statement) -> None:
        if statement.mutates or statement.is_opaque:
            self._counts.clear()

    def birth_in(self, numbers: Iterable[Any]) -> int | None:
        """The step of the first selection whose count is a part of these numbers."""
        symbols = (s for each in numbers for s in symbols_in(each)) if self._births else ()
        return min((self._births[s.name] for s in symbols if s.name in self._births), default=None)


_LABEL = "whether selections mostly have two elements or more"
