"""Observes calls whose sizes are all constant: cheaply, and once for each signature."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from paddle.base import core, framework

from sot_compiler.ir import DTYPES, Node, Shape, Unlowerable, placeholder, require
from sot_compiler.ir.symbols import Expr, assume, hint, recording
from sot_core.errors import BreakGraphError
from sot_core.ops.binding import RuleFault
from sot_core.ops.dtypes import default_float, is_floating
from sot_core.ops.lowering import apply_rule
from sot_core.ops.rules import rule_for
from sot_core.ops.shapes import kept
from sot_core.ops.shapes.probe import Observation, Returned, distinct_inputs, probe, with_numbers
from sot_core.reasons import DataDependencyDynamicShapeBreak
from sot_core.signals import is_from_signal
from sot_core.sir.graph import Statement, Value, leaves, map_leaves

_MOST_ELEMENTS = 1 << 13
"""A call with a larger tensor is observed in miniature."""
_LARGEST_KEPT = 8
_MOST_CACHED = 1 << 13

Operands = Callable[[], Sequence[Any]]
"""Gives a call's real tensors, as ordered by ``distinct_inputs``. It costs, so it is asked late."""

_T = TypeVar("_T")
_observations: dict[Hashable, Any] = {}
_last_place: tuple[Any, str] = None, ""


class Shapes(NamedTuple):
    """What a rule says of a call."""

    results: list[Shape | None]
    written: dict[int, Shape]
    is_fallible: bool
    may_draw: bool


def rule_shapes(call: Statement) -> Shapes:
    """Raises ``Unlowerable``. A placeholder is named by its place in ``distinct_inputs``."""
    return once(_shapes_by_rule, call)


def once(compute: Callable[[Statement], _T], call: Statement) -> _T:
    """What it gave for the last call with this signature, under the same assumptions."""

    def recorded(call: Statement) -> tuple[_T, list[Expr]]:
        assumed: dict[str, Expr] = {}
        try:
            with recording() as assumed:
                return compute(call), list(assumed.values())
        except Exception:
            for condition in assumed.values():
                assume(condition)
            raise

    result, assumed = _cached(recorded, call, compute.__code__)
    for condition in assumed:
        assume(condition)
    return result


def _shapes_by_rule(call: Statement) -> Shapes:
    nodes = {}
    for index, value in enumerate(distinct_inputs(call)):
        require(value.meta.place != "numpy" or call.facts.takes_arrays, "it is given an array")
        dtype = value.meta.dtype if value.meta.dtype in DTYPES else "float32"
        nodes[value] = placeholder(value.meta.shape, dtype, str(index))
    applied = apply_rule(call, nodes)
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
    return _cached(lambda call: _observe(call, shapes or rule_shapes(call)), call, is_kept=True)


def observe_for_real(call: Statement, operands: Operands) -> Observation:
    """As ``observe``, for an operator that must not get made-up values."""

    def compute(call: Statement) -> Observation:
        shapes = rule_shapes(call)
        return _observe_in_full(call, shapes, dict(zip(distinct_inputs(call), operands())))

    return _cached(compute, call)


def _observe(call: Statement, shapes: Shapes) -> Observation:
    every = [*(value.meta.shape for value in call.inputs), *filter(None, shapes.results)]
    if any(math.prod(shape) > _MOST_ELEMENTS for shape in every):
        with contextlib.suppress(Unlowerable, RuleFault, BreakGraphError):
            if (seen := _cached(_observe_in_full, _miniature(call))).follows_rule:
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
    return _cached(compute, call, *numbers)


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


def _cached(
    compute: Callable[[Statement], _T], call: Statement, *more: Hashable, is_kept: bool = False
) -> _T:
    # Under autocast, dtypes depend on lists of operators that the user can change.
    if core._get_amp_attrs()._amp_level != core.AmpLevel.O0:
        return compute(call)
    numbers: dict[Value, int] = {}
    arguments = _signature(call.args, numbers), _signature(call.kwargs.items(), numbers)
    modes = call.grad_enabled, default_float(), _place_name()
    key = compute.__code__, call.function, rule_for(call.name), modes, arguments, more
    try:
        return _observations[key]
    except (TypeError, KeyError) as error:
        if is_from_signal(error):
            raise
        if isinstance(error, TypeError):
            return compute(call)  # An argument cannot be hashed.
    if len(_observations) >= _MOST_CACHED:
        _observations.clear()
    if is_kept:
        signature = call.name, getattr(call.function, "__qualname__", ""), modes, arguments
        seen: Any = kept.recalled(signature, lambda: compute(call))
    else:
        seen = compute(call)
    _observations[key] = seen
    return seen


def _place_name() -> str:
    global _last_place
    place, last = framework._current_expected_place_(), _last_place
    if place is not last[0]:
        last = _last_place = place, str(place)
    return last[1]


def _signature(items: Iterable[Any], numbers: dict[Value, int]) -> tuple[Any, ...]:
    parts: list[Any] = []
    for item in items:
        kind = type(item)
        if kind is int or kind is str or item is None:
            parts.append(item)
        elif kind is Value:
            shape, *rest = item.meta
            sizes = [size.identity if isinstance(size, Expr) else size for size in shape]
            parts.append((numbers.setdefault(item, len(numbers)), *rest, *sizes))
        elif isinstance(item, (list, tuple)):
            parts.append((kind, *_signature(item, numbers)))
        elif isinstance(item, Expr):
            parts.append((Expr, item.identity))
        elif isinstance(item, dict):
            parts.append((dict, *_signature(item.items(), numbers)))
        elif kind is slice:
            parts.append((slice, *_signature((item.start, item.stop, item.step), numbers)))
        else:
            is_text = isinstance(item, (float, core.Place, core.CPUPlace))
            parts.append((kind, repr(item) if is_text else item))
    return tuple(parts)
