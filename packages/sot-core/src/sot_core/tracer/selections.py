"""Keeps ``nonzero``, ``x[mask]`` and their like in the graph, as long as nothing asks how many.

The count is a symbol that no guard can read. If the trace assumes only that it is not 0 or 1, the
graph checks that when it runs. If it depends on the count in any other way, the call is made for
real after all.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from sot_compiler.ir.symbols import (
    Expr,
    Symbol,
    least_sufficient,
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
        self.may_be: dict[Value, set[Value]] = {}
        """For a branch's or a loop's result, the older storage that it may turn out to be."""
        self.assured: collections.Counter[object] = collections.Counter()
        """For each loop, how many of its tests the trace has taken to stay in it."""
        self._counts: dict[Value, Symbol] = {}
        """Of the true elements of masks, so that what one mask selects has one size."""

    @property
    def may_expect(self) -> bool:
        """Whether the graph may raise for unusual data, and so have Python do its work again."""
        context = self._t.context
        return bool(context and context.has_own_backend and context.may_select)

    def guard_expecting(self) -> None:
        t = self._t
        t.guards.append(is_same(pinned(t.context).attribute("may_select", _LABEL), True))

    def infer(self, call: Statement, reason: BreakGraphReasonBase) -> Statement | None:
        """``None`` if the call has to break the graph."""
        t, selector = self._t, selector_of(call)
        if not (selector and self.may_expect):
            return None
        is_mask = counts_a_mask(call, selector)
        count = self._counts.get(selector) if is_mask else None
        if count is None:
            count = self.new_symbol(likely_count(call, selector), t.recorder.postpone(reason))
        if not infer_selection(call, count):
            return None
        self.guard_expecting()
        self._measured_by.setdefault(count.name, call)
        if is_mask:
            self._counts[selector] = count
        return call

    def new_symbol(self, hint: int, born: int, minimum: int = 0) -> Symbol:
        """A size that only running the graph tells, unless the step ``born`` is done for real."""
        symbol = Symbol(f"u{len(self._births)}", hint, minimum)
        self._births[symbol.name] = born
        return symbol

    def note_measured(self, statement: Statement) -> None:
        for symbol in statement.measures:
            self._measured_by[symbol.name] = statement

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
            if counts and _is_plain_arithmetic(condition):
                del t.assumed[text], t.assumers[place : place + 1]
                continue
            least = least_sufficient(condition, counts) if counts else None
            if least is None:
                continue
            for count in counts:
                statement = self._measured_by[count.name]
                statement.expects += (condition if len(symbols) == 1 else count >= least,)
            del t.assumed[text], t.assumers[place : place + 1]

    def take_assumptions(self, start: int) -> list[Expr]:
        """Removes the bounds on such symbols that the trace has assumed since it had that many."""
        t, taken = self._t, []
        for place, (text, condition) in reversed([*enumerate(t.assumed.items())][start:]):
            if _is_bound(condition) and self.birth_in([condition]) is not None:
                taken.append(condition)
                del t.assumed[text], t.assumers[place : place + 1]
        return taken[::-1]

    def birth_in(self, numbers: Iterable[Any]) -> int | None:
        """The step of the first selection whose count is a part of these numbers."""
        symbols = (s for each in numbers for s in symbols_in(each)) if self._births else ()
        return min((self._births[s.name] for s in symbols if s.name in self._births), default=None)


def _is_plain_arithmetic(condition: Expr) -> bool:
    """Whether it only says that some arithmetic does not raise, which on a size it never does."""
    if condition.op != "isinstance":
        return False
    op, operands = condition.args[0].op, condition.args[0].args
    return op in _ARITHMETIC or (op == "truediv" and not isinstance(operands[1], Expr))


def _is_bound(condition: Expr) -> bool:
    """An equation holds only for the hint, which is made up."""
    if condition.op == "isinstance":
        return _is_plain_arithmetic(condition)
    if condition.op == "not_":
        return getattr(condition.args[0], "op", "") in ("lt", "le", "gt", "ge", "eq")
    return condition.op in ("lt", "le", "gt", "ge", "ne")


_ARITHMETIC = ("add", "sub", "mul", "float")
_LABEL = "whether the graph mostly takes the counts of its selections"
