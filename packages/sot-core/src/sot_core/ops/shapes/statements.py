"""Works out what a call of an operator returns and changes, without the real tensors.

Sizes come from the operator's rule, so they stay symbolic. All else comes from eager Paddle, which
makes the same call on small tensors. An operator without a rule has its sizes made constant.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from sot_compiler.ir import Unlowerable
from sot_compiler.ir.symbols import Expr, hint, specialize
from sot_core.errors import BreakGraphError
from sot_core.ops.rules import DataDependent, NeedsContents
from sot_core.ops.shapes.observing import (
    data_dependent,
    observe,
    observe_without_rule,
    rule_shapes,
    with_shapes,
)
from sot_core.ops.shapes.probe import Observation, Returned, distinct_inputs, with_numbers
from sot_core.reasons import InferMetaBreak
from sot_core.sir.graph import Statement, Value, leaves, map_leaves

Known = Mapping[Value, Any]


def infer(
    name: str,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    grad_enabled: bool,
    known: Known | None = None,
) -> Statement:
    """The statement for a call, or ``BreakGraphError``.

    ``known`` gives the contents of small tensors, as arrays that may hold symbolic numbers. One
    that stands for sizes is replaced by them in the statement.
    """
    call, known = Statement(name, function, args, kwargs, grad_enabled=grad_enabled), known or {}
    try:
        return _completed(call, _symbolically(call) if _has_symbols(call) else observe(call))
    except NeedsContents as need:
        return _with_contents(call, need, known)
    except DataDependent as cause:
        deciding = [value for value in call.inputs if "float" not in value.meta.dtype]
        if not deciding or not all(value in known for value in deciding):
            raise data_dependent(call, str(cause)) from None
    except Unlowerable:
        pass
    return _with_constants(call, known)


def _has_symbols(call: Statement) -> bool:
    numbers = leaves((call.args, call.kwargs, [value.meta.shape for value in call.inputs]))
    return any(isinstance(number, Expr) for number in numbers)


def _symbolically(call: Statement) -> Observation:
    shapes = rule_shapes(call)
    seen = observe(with_numbers(call, hint))
    if not seen.follows_rule:
        raise Unlowerable("Paddle departs from the rule")
    # Empty tensors behave differently in many ways, so a size is either always 0 or never.
    results = map_leaves(lambda size: size if size is None or size > 0 else 0, shapes.results)
    return with_shapes(seen, shapes._replace(results=results))


def _with_constants(call: Statement, known: Known) -> Statement:
    constant = with_numbers(call, specialize)
    contents = {
        new: map_leaves(specialize, known[old].tolist())
        for old, new in zip(distinct_inputs(call), distinct_inputs(constant))
        if old in known
    }
    call.args, call.kwargs = map_leaves(specialize, (call.args, call.kwargs))
    return _completed(call, observe_without_rule(constant, contents))


def _with_contents(call: Statement, need: NeedsContents, known: Known) -> Statement:
    """For a call that has a tensor where a number could be."""
    value = distinct_inputs(call)[int(need.node.attrs["name"])]
    if value not in known:
        if need.role == "an axis":
            raise BreakGraphError(InferMetaBreak(f"{call.name} needs its axis as an int"))
        if need.role == "a size":
            raise data_dependent(call, str(need))
        return _with_constants(call, known)
    numbers = known[value].ravel().tolist()
    is_list = len(numbers) != 1 or (need.is_list and known[value].ndim > 0)
    if call.name == "paddle.arange" and value.meta.dtype != "int64":
        return _with_constants(call, known)  # The result takes the tensor's dtype.
    plain = numbers if is_list else numbers[0]
    args, kwargs = map_leaves(
        lambda leaf: plain if leaf is value else leaf, (call.args, call.kwargs)
    )
    try:
        return infer(
            call.name, call.function, args, kwargs, grad_enabled=call.grad_enabled, known=known
        )
    except BreakGraphError:
        if not all(each in known for each in call.inputs if "float" not in each.meta.dtype):
            raise
        return _with_constants(call, known)


def _completed(call: Statement, seen: Observation) -> Statement:
    inputs = distinct_inputs(call)

    def fresh(leaf: Any) -> Any:
        if not isinstance(leaf, Returned):
            return leaf
        value = Value(leaf.meta, base=None if leaf.shares is None else inputs[leaf.shares].storage)
        if leaf.shares is not None and leaf.is_argument:
            call.returns_argument[value] = inputs[leaf.shares]
        return value

    call.result = map_leaves(fresh, seen.result)
    call.mutates = tuple(inputs[index] for index in seen.mutated)
    call.updates = tuple(
        (inputs[index], Value(meta, base=inputs[index].storage))
        for index, meta in seen.mutated.items()
        if meta != inputs[index].meta
    )
    call.is_fallible = seen.is_fallible
    call.is_random, call.is_opaque = seen.is_random, seen.warns
    return call
