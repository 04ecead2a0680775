"""Where a run had better end, although it could go on: for memory, or for its first check."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from sot_compiler.ir.symbols import estimate, has_symbols
from sot_core.backends.native.mutation import RunTensors
from sot_core.backends.native.uses import Uses, is_trained
from sot_core.ops import Draw
from sot_core.sir.graph import Statement, Value

_MOST_WEIGHTS = 1 << 21
_FEW_RANKS, _FEW_TESTS = 16, 1 << 12
_MOST_DRAWS, _MOST_DRAWN = 8, 1 << 20


def ranks_many(statement: Statement, computed: Collection[Value]) -> bool:
    """Whether it sorts or tests many values that the run has computed.

    Rounding may swap near ties, which the first check could not tell from a fault. In a new run,
    compiled code and replay are given the very same values.
    """
    if not any(value in computed for value in statement.inputs):
        return False
    if statement.measures and statement.facts.is_measured:
        largest = max(estimate(value.meta.shape) for value in statement.inputs)
        return largest > (_FEW_RANKS if statement.facts.ranks else _FEW_TESTS)
    return statement.facts.ranks and estimate(statement.outputs[0].meta.shape) > _FEW_RANKS


def are_enough_draws(draws: Sequence[Draw]) -> bool:
    """A run's random inputs are all made before it starts."""
    shapes = [draw.node.shape for draw in draws]
    if len(shapes) < _MOST_DRAWS:
        return False
    may_be_any_size = has_symbols(tuple(shapes))
    return may_be_any_size or sum(map(estimate, shapes)) >= _MOST_DRAWN


def has_enough_weights(contents: RunTensors, uses: Uses, statement: Statement, place: int) -> bool:
    """Whether to end the run before another layer, where that costs next to nothing.

    A run's gradients all exist at once, and only then are added to those that the weights have.
    """
    is_layer = any(
        is_trained(value) and len(value.meta.shape) > 1 and uses.first[value] == place
        for value in statement.inputs
    )
    if not is_layer:
        return False
    weights = sum(estimate(value.meta.shape) for value in contents.inputs if is_trained(value))
    if weights < _MOST_WEIGHTS:
        return False
    live = [value for value in contents.defined if uses.last[value] >= place]
    return weights >= 16 * sum(estimate(value.meta.shape) for value in live)
