"""Keeps ``nonzero``, ``x[mask]`` and their like in the graph, as long as nothing asks how many.

The count is a symbol that no guard can read. If the trace assumes only that it is not 0 or 1, the
graph checks that when it runs. If it depends on the count in any other way, the call is made for
real after all.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from sot_compiler.ir.symbols import (
    MIN_SIZE,
    Expr,
    Symbol,
    recording,
    replace_symbols,
    surely,
    symbols_in,
)
from sot_core.ops.shapes.selecting import counts_a_mask, infer_selection, likely_count, selector_of
from sot_core.reasons import BreakGraphReasonBase
from sot_core.sir.graph import Statement, Value
from sot_guards import is_same, pinned

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer


class Selections:
    def __init__(self, t: Tracer) -> None:
        self._t = t
        self._births: dict[str, int] = {}
        self._measured_by: dict[str, Statement] = {}
        """The statements that can check a condition on their symbols."""
        self._counts: dict[Value, Symbol] = {}
        """Of the true elements of masks, so that what one mask selects has one size."""

    def infer(self, call: Statement, reason: BreakGraphReasonBase) -> Statement | None:
        """``None`` if the call has to break the graph."""
        t, selector = self._t, selector_of(call)
        if not (selector and t.context and t.context.has_own_backend and t.context.may_select):
            return None
        is_mask = counts_a_mask(call, selector)
        count = self._counts.get(selector) if is_mask else None
        if count is None:
            count = self.new_symbol(likely_count(call, selector), t.recorder.postpone(reason))
        if not infer_selection(call, count):
            return None
        t.guards.append(is_same(pinned(t.context).attribute("may_select", _LABEL), True))
        self._measured_by.setdefault(count.name, call)
        if is_mask:
            self._counts[selector] = count
        return call

    def new_symbol(self, hint: int, born: int, minimum: int = 0) -> Symbol:
        """A size that only running the graph tells, unless the step ``born`` is done for real."""
        symbol = Symbol(f"u{len(self._births)}", hint, minimum)
        self._births[symbol.name] = born
        return symbol

    def note(self, statement: Statement) -> None:
        if statement.mutates or statement.is_opaque:
            self.forget_masks()

    def forget_masks(self) -> None:
        self._counts.clear()

    def defer_assumptions(self) -> None:
        """Has the graph check those that only exclude the smallest counts."""
        t = self._t
        for place, (text, condition) in reversed([*enumerate(t.assumed.items())]):
            symbols = {each.name: each for each in symbols_in(condition)}
            counts = [each for name, each in symbols.items() if name in self._measured_by]
            least = _least_sufficient(condition, counts) if counts else None
            if least is None:
                continue
            for count in counts:
                statement = self._measured_by[count.name]
                statement.expects += (condition if len(symbols) == 1 else count >= least,)
            del t.assumed[text], t.assumers[place : place + 1]

    def birth_in(self, numbers: Iterable[Any]) -> int | None:
        """The step of the first selection whose count is a part of these numbers."""
        symbols = (s for each in numbers for s in symbols_in(each)) if self._births else ()
        return min((self._births[s.name] for s in symbols if s.name in self._births), default=None)


def _least_sufficient(condition: Expr, counts: Iterable[Symbol]) -> int | None:
    """A count from which on the condition is sure to hold."""
    for least in range(1, MIN_SIZE + 1):
        larger = {each.name: Symbol(each.name, each.hint, least) for each in counts}
        with recording():
            if surely(replace_symbols(condition, larger)):
                return least
    return None


_LABEL = "whether the graph mostly takes the counts of its selections"
