"""What the polyfills leave to the tracer itself."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from sot_core.tracer import budgets, folding
from sot_core.tracer.containers import items_of
from sot_core.tracer.meanings.numbers import symbolic_call
from sot_core.tracer.polyfills import builtins, containers, give_up, itertools
from sot_core.tracer.registry import Outcome, means
from sot_core.tracer.values import Symbolic, Value, unsupported

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer


@means(give_up, containers.dict_entry)
def _give_up(t: Tracer, /, *args: Value) -> Outcome:
    raise unsupported("a built-in function with these arguments")


@means(builtins.on_numbers)
def _on_numbers(t: Tracer, function: Value, /, *args: Value) -> Outcome:
    real = t.real_of(function)
    if real is sum and any(isinstance(t.look(item), Symbolic) for item in items_of(t, args[0])):
        return folding.deferred(t, _sum, [args[1], *items_of(t, args[0])])
    return symbolic_call(t, real, *args) or folding.fold(t, real, args)


def _sum(start: Any, *numbers: Any) -> Any:
    return sum(numbers, start)


@means(builtins.sort_order)
def _sort_order(t: Tracer, /, *args: Value) -> Outcome:
    return folding.fold(t, builtins.sort_order, args)


@means(itertools.index_patterns)
def _index_patterns(t: Tracer, /, *args: Value) -> Outcome:
    function, *pools = (folding.to_real(t, arg) for arg in args)
    try:
        patterns = [pattern for pattern, _ in zip(function(*pools), range(budgets.LOOP_ROUNDS))]
    except (TypeError, ValueError, OverflowError, MemoryError):
        raise unsupported(f"{function.__name__} with these arguments") from None
    if len(patterns) == budgets.LOOP_ROUNDS:
        raise unsupported(f"so long a {function.__name__}")
    return folding.to_value(t, patterns)
