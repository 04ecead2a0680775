"""What the polyfills leave to the tracer itself."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from sot_core.errors import BreakGraphError
from sot_core.tracer import budgets, folding
from sot_core.tracer.containers import items_of
from sot_core.tracer.handlers.numbers import symbolic_call
from sot_core.tracer.polyfills import builtins, for_real, give_up, itertools, library
from sot_core.tracer.registry import Outcome, handles
from sot_core.tracer.values import Constant, Symbolic, Tensor, Variable, unsupported

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

_MERGED_FROM = 64
"""The length from which CPython's sort does more than insert."""


@handles(give_up, for_real)
def _give_up(t: Tracer, /, *args: Variable) -> Outcome:
    raise unsupported("a built-in function with these arguments")


@handles(builtins.on_numbers)
def _on_numbers(t: Tracer, function: Variable, /, *args: Variable) -> Outcome:
    real = t.real_of(function)
    if real is sum and any(isinstance(t.look(item), Symbolic) for item in items_of(t, args[0])):
        return folding.deferred(t, _sum, [args[1], *items_of(t, args[0])])
    return symbolic_call(t, real, *args) or folding.fold(t, real, args)


def _sum(start: Any, *numbers: Any) -> Any:
    return sum(numbers, start)


@handles(builtins.sort_order)
def _sort_order(t: Tracer, ranks: Variable, reverse: Variable, /) -> Outcome:
    try:
        return folding.fold(t, builtins.sort_order, [ranks, reverse])
    except BreakGraphError:
        items = items_of(t, ranks)
        # Each comparison of tensors would be a break of its own.
        if len(items) >= _MERGED_FROM or any(isinstance(t.look(each), Tensor) for each in items):
            raise
    return t.inline(builtins.insertion_order, ranks, reverse)


@handles(library.has_plain_state)
def _has_plain_state(t: Tracer, cls: Variable) -> Outcome:
    return Constant(library.has_plain_state(t.real_of(cls)))


@handles(itertools.index_patterns)
def _index_patterns(t: Tracer, /, *args: Variable) -> Outcome:
    function, *pools = (folding.to_real(t, arg) for arg in args)
    try:
        patterns = [pattern for pattern, _ in zip(function(*pools), range(budgets.LOOP_ROUNDS))]
    except (TypeError, ValueError, OverflowError, MemoryError):
        raise unsupported(f"{function.__name__} with these arguments") from None
    if len(patterns) == budgets.LOOP_ROUNDS:
        raise unsupported(f"so long a {function.__name__}")
    return folding.to_value(t, patterns)
