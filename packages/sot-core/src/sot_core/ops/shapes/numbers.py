"""Keeps Paddle's checks of an argument in force once that argument has become a symbol.

Compiled code never calls Paddle, so nothing would reject a later value. Instead the symbol is
guarded to a range at whose ends Paddle has been seen to accept the call. Outside it, the call is
translated again, and Paddle has its say.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from sot_compiler.ir import Unlowerable
from sot_compiler.ir.symbols import Expr, assume, hint, specialize
from sot_core.errors import BreakGraphError
from sot_core.ops.binding import RuleFault
from sot_core.ops.shapes.observing import observe, rule_shapes
from sot_core.ops.shapes.probe import with_numbers
from sot_core.sir.graph import Statement, leaves

_POSITIVE = (1e-30, 1e-3, 1 - 1e-6, 1.0, 1 + 1e-6, 1e30)
_LANDMARKS = (*(-each for each in reversed(_POSITIVE)), 0.0, *_POSITIVE)
"""Paddle draws its lines at these: an epsilon ends at 1e-3, a rate at 1, and much begins at 0."""


def guard_arguments(call: Statement) -> None:
    """For a call that Paddle accepts with the traced values, as its rule foretells."""
    if call.facts.takes_any_number:
        return
    numbers = leaves((call.args, call.kwargs))
    for number in {each.text: each for each in numbers if isinstance(each, Expr)}.values():
        if type(number.hint) is int:
            # A rule checks an int against sizes. Paddle's other checks single out -1, 0 and 1.
            is_small = abs(number.hint) <= 1
            assume(
                number == number.hint
                if is_small
                else number > 1
                if number.hint > 0
                else number < -1
            )
        elif call.facts.needs_valid_integers or not math.isfinite(number.hint):
            specialize(number)
        else:
            lower = [each for each in reversed(_LANDMARKS) if each < number.hint]
            higher = [each for each in _LANDMARKS if each > number.hint]
            assume(number >= _last_accepted(call, number, lower))
            assume(number <= _last_accepted(call, number, higher))


def _last_accepted(call: Statement, number: Expr, landmarks: Iterable[float]) -> float:
    def at(value: float) -> Statement:
        def convert(leaf: Any) -> Any:
            return value if isinstance(leaf, Expr) and leaf.text == number.text else hint(leaf)

        return with_numbers(call, convert)

    last: float = number.hint
    for landmark in landmarks:
        try:
            shapes, seen = rule_shapes(at(last)).results, observe(at(last))
            # The shapes come first: a number that decides a size must not be tried at 1e30.
            if rule_shapes(at(landmark)).results != shapes or observe(at(landmark)) != seen:
                break
        except (BreakGraphError, RuleFault, Unlowerable):
            break
        last = landmark
    return last
