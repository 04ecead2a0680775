"""The shapes of operators that select by value, in terms of how many they select."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

import numpy as np
import paddle

from sot_compiler.ir import DTYPES, Node, Shape, Unlowerable, placeholder
from sot_compiler.ir.symbols import MIN_SIZE, Symbol, estimate, hint, same
from sot_core.ops.lowering import apply_rule
from sot_core.ops.shapes.observing import observe_without_rule
from sot_core.ops.shapes.probe import Returned, distinct_inputs, with_numbers
from sot_core.ops.shapes.statements import completed
from sot_core.sir.graph import Statement, Value, leaves, map_leaves

_USUAL_DETECTIONS = 100


def selector_of(call: Statement) -> Value | None:
    """The operand whose contents decide the size, if a symbol can stand for that."""
    tensors = call.inputs
    if not call.facts.is_measured or any(same(n, 0) for v in tensors for n in v.meta.shape):
        return None
    if call.facts.is_subscript:
        masks = [value for value in tensors[1:] if value.meta.dtype == "bool"]
        return masks[0] if len(tensors) == 2 and masks and masks[0].meta.shape else None
    return tensors[0] if call.facts.ranks else tensors[-1]


def counts_a_mask(call: Statement, selector: Value) -> bool:
    """Whether the size is the selector's number of true elements, and so alike in other calls."""
    shape, others = selector.meta.shape, [value.meta.shape for value in call.inputs]
    is_spread = not all(len(each) == len(shape) and all(map(same, each, shape)) for each in others)
    return call.facts.selects_by_mask and (call.facts.is_subscript or not is_spread)


def likely_count(call: Statement, selector: Value) -> int:
    """A hint for the symbol, which steers only heuristics."""
    most = estimate(selector.meta.shape)
    return max(MIN_SIZE, min(most // 8, _USUAL_DETECTIONS) if call.facts.ranks else most // 2)


def infer_selection(call: Statement, count: Symbol) -> Statement | None:
    """The call with its results, or ``None`` if it is not known where the count is in them.

    Dtypes and ranks come from a call whose selector is all ones.
    """
    if (selector := selector_of(call)) is None:
        return None
    constant = with_numbers(call, hint)
    twin = distinct_inputs(constant)[distinct_inputs(call).index(selector)]
    ones = paddle.Tensor(np.ones(twin.meta.shape, "bool")).astype(twin.meta.dtype)
    seen = observe_without_rule(constant, {twin: ones}, None)
    observed = [leaf.meta.shape for leaf in leaves(seen.result) if isinstance(leaf, Returned)]
    shapes = _shapes_by_rule(dataclasses.replace(call, measures=(count,)))
    if shapes is None or not _agree(shapes, observed, count):
        shapes = _first_sizes(call, selector, observed, count)
    if shapes is None:
        return None
    remaining = iter(shapes)

    def resize(leaf: Any) -> Any:
        if not isinstance(leaf, Returned):
            return leaf
        return dataclasses.replace(leaf, meta=leaf.meta._replace(shape=next(remaining)))

    call.measures = (count,)
    return completed(call, seen._replace(result=map_leaves(resize, seen.result), is_fallible=True))


def _shapes_by_rule(call: Statement) -> list[Shape] | None:
    nodes = {
        value: placeholder(value.meta.shape, dtype if dtype in DTYPES else "float32")
        for value in call.inputs
        for dtype in [value.meta.dtype]
    }
    with contextlib.suppress(Unlowerable):
        result = apply_rule(call, nodes).result
        return [leaf.shape for leaf in leaves(result) if isinstance(leaf, Node)]
    return None


def _agree(shapes: list[Shape], observed: list[Shape], count: Symbol) -> bool:
    if [*map(len, shapes)] != [*map(len, observed)]:
        return False
    pairs = [pair for ours, eagers in zip(shapes, observed) for pair in zip(ours, eagers)]
    is_held = any(size is count for size, _ in pairs)
    return is_held and all(size is count or hint(size) == other for size, other in pairs)


def _first_sizes(
    call: Statement, selector: Value, observed: list[Shape], count: Symbol
) -> list[Shape] | None:
    """Releases differ in whether ``nonzero`` gives vectors or columns for a tuple."""
    is_plain = len(call.inputs) == 1 and call.facts.selects_by_mask and selector.meta.shape
    return [(count, *shape[1:]) for shape in observed] if is_plain else None
