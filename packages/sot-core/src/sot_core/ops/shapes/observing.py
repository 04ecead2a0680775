"""Observes calls whose sizes are all constant: cheaply, and once for each signature."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from sot_compiler.ir import Node, Shape, Unlowerable, require
from sot_compiler.ir.symbols import hint
from sot_core.errors import BreakGraphError
from sot_core.ops.binding import RuleFault
from sot_core.ops.dtypes import is_floating
from sot_core.ops.lowering import template_of
from sot_core.ops.shapes import kept
from sot_core.ops.shapes.probe import Observation, Returned, distinct_inputs, probe, with_numbers
from sot_core.ops.signatures import once
from sot_core.reasons import DataDependencyDynamicShapeBreak
from sot_core.sir.graph import Statement, Value, leaves, map_leaves

_MOST_ELEMENTS = 1 << 13
"""A call with a larger tensor is observed in miniature."""
_LARGEST_KEPT = 8

Operands = Callable[[], Sequence[Any]]
"""Gives a call's real tensors, as ordered by ``distinct_inputs``. It costs, so it is asked late."""


class Shapes(NamedTuple):
    """What a rule says of a call."""

    results: list[Shape | None]
    written: dict[int, Shape]
    is_fallible: bool
    may_draw: bool


def rule_shapes(call: Statement) -> Shapes:
    """Raises ``Unlowerable``. A placeholder is named by its place in ``distinct_inputs``."""
    for value in call.inputs:
        require(value.meta.place != "numpy" or call.facts.takes_arrays, "it is given an array")
    applied = template_of(call).applied
    results = [
        leaf.shape if isinstance(leaf, Node) and leaf.op != "scratch" else None
        for leaf in leaves(applied.result)
    ]
    written = {int(old.attrs["name"]): new.shape for old, new in applied.writes.items()}
    may_draw = bool(applied.draws) or any(node.op == "opaque" for node in applied.nodes)
    return Shapes(results, written, applied.is_fallible, may_draw)


def with_shapes(seen: Observation, shapes: Shapes) -> Observation:
    """The observation of a like call, with the sizes of this one."""
    require(len(list(leaves(seen.result))) == len(shapes.results), "the results differ in number")
    require(seen.mutated.keys() == shapes.written.keys(), "other arguments are written")
    remaining = iter(shapes.results)

    def resize(leaf: Any) -> Any:
        if (shape := next(remaining)) is None:
            return leaf
        require(isinstance(leaf, Returned), "the results differ in kind")
        return dataclasses.replace(leaf, meta=leaf.meta._replace(shape=shape))

    mutated = {i: meta._replace(shape=shapes.written[i]) for i, meta in seen.mutated.items()}
    result = map_leaves(resize, seen.result)
    return seen._replace(result=result, mutated=mutated, is_fallible=shapes.is_fallible)


def observe(call: Statement, shapes: Shapes | None = None) -> Observation:
    """For a call that has a rule; otherwise it raises ``Unlowerable``.

    ``shapes`` saves applying the rule, if the caller knows what it says.
    """

    def compute(call: Statement) -> Observation:
        return kept.recalled(call, lambda: _observe(call, shapes or rule_shapes(call)))

    return once(compute, call)


def observe_for_real(call: Statement, operands: Operands) -> Observation:
    """As ``observe``, for an operator that must not get made-up values."""

    def compute(call: Statement) -> Observation:
        shapes = rule_shapes(call)
        return _observe_in_full(call, shapes, dict(zip(distinct_inputs(call), operands())))

    return once(compute, call)


def _observe(call: Statement, shapes: Shapes) -> Observation:
    every = [*(value.meta.shape for value in call.inputs), *filter(None, shapes.results)]
    if any(math.prod(shape) > _MOST_ELEMENTS for shape in every):
        with contextlib.suppress(Unlowerable, RuleFault, BreakGraphError):
            if (seen := once(_observe_in_full, _miniature(call))).follows_rule:
                return with_shapes(seen, shapes)
    return _observe_in_full(call, shapes)


def _observe_in_full(
    call: Statement, shapes: Shapes | None = None, real: Mapping[Value, Any] | None = None
) -> Observation:
    shapes = shapes or rule_shapes(call)
    seen = probe(call, real or {}, written=shapes.written, may_draw=shapes.may_draw)
    with contextlib.suppress(Unlowerable):
        if (expected := with_shapes(seen, shapes))[:2] == seen[:2]:
            return expected._replace(follows_rule=True)
    return seen._replace(is_fallible=True)


def _miniature(call: Statement) -> Statement:
    """With small ints in place of large ones, in the same order, so equal sizes stay equal."""
    numbers = leaves((call.args, call.kwargs, [value.meta.shape for value in call.inputs]))
    large = sorted({abs(n) for n in numbers if type(n) is int and abs(n) > _LARGEST_KEPT})
    small = {n: place for place, n in enumerate(large, _LARGEST_KEPT + 1)}
    small |= {-n: -place for n, place in small.items()}
    return with_numbers(call, lambda leaf: small.get(leaf, leaf) if type(leaf) is int else leaf)


def observe_without_rule(
    call: Statement, known: Mapping[Value, Any], operands: Operands | None
) -> Observation:
    """``known`` has the tensors that decide shapes. Without ``operands``, the rest are made up."""

    def compute(call: Statement) -> Observation:
        real = dict(zip(distinct_inputs(call), operands())) if operands else {}
        seen = probe(call, {**real, **known})
        has_integers = any(not is_floating(v.meta.dtype) for v in call.inputs if v not in known)
        return seen._replace(is_fallible=has_integers or call.facts.rejects_floats)

    numbers = [(distinct_inputs(call).index(v), t.numpy().tobytes()) for v, t in known.items()]
    return once(compute, call, *numbers)


def observe_users_function(call: Statement, known: Mapping[Value, Any]) -> Observation:
    """Whoever allows a function in the graph agrees to have it called on made-up values."""
    seen = probe(call, known)
    if any(may_be_sizes(value) for value in call.inputs if value not in known):
        try:
            others = [probe(call, known, fillings=[each]) for each in (0, 1)]
        except BreakGraphError:
            raise data_dependent(call, "a tensor may be one of its sizes") from None
        if others[0][:2] != others[1][:2]:
            raise data_dependent(call, "a tensor is one of its sizes")
    return seen._replace(is_fallible=True)


def may_be_sizes(value: Value) -> bool:
    """A few integers may be sizes or axes, and then other contents give other shapes."""
    shape, dtype = value.meta.shape, value.meta.dtype
    return "int" in dtype and len(shape) < 2 and hint(math.prod(shape)) <= _LARGEST_KEPT


def data_dependent(call: Statement, cause: str) -> BreakGraphError:
    message = f"the shape that {call.name} returns depends on a tensor's contents: {cause}"
    return BreakGraphError(DataDependencyDynamicShapeBreak(message))
