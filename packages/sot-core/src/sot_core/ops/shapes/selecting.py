"""The shapes of operators that select by value, in terms of how many they select."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from sot_compiler.ir.symbols import Symbol, hint, same
from sot_core.ops.shapes.observing import observe_without_rule
from sot_core.ops.shapes.probe import Returned, distinct_inputs, with_numbers
from sot_core.ops.shapes.statements import completed
from sot_core.sir.graph import Statement, Value, map_leaves


def selector_of(call: Statement) -> Value | None:
    """The operand whose contents decide the first size of every result, and nothing else."""
    tensors = call.inputs
    if any(same(size, 0) for value in tensors for size in value.meta.shape):
        return None
    if call.facts.is_subscript:
        mask = call.args[1]
        is_mask = isinstance(mask, Value) and mask.meta.dtype == "bool" and mask.meta.shape
        return mask if is_mask else None
    if call.facts.selects_by_mask and len(tensors) == 2 and call.args[:1] == (tensors[0],):
        data, mask = (value.meta.shape for value in tensors)
        return tensors[1] if len(data) == len(mask) and all(map(same, data, mask)) else None
    if call.facts.selects_nonzeros and len(tensors) == 1 and tensors[0].meta.shape:
        return tensors[0]
    if call.facts.selects_boxes:
        return tensors[0]
    # An inverse has the operand's size, and with an axis, the count is another size.
    is_flat = len(call.args) < 3 and not call.kwargs.get("return_inverse")
    is_flat &= call.kwargs.get("axis") is None
    is_flat &= len(tensors) == 1 and not call.facts.is_kernel
    return tensors[0] if call.facts.selects_distinct and is_flat else None


def infer_selection(call: Statement, selector: Value, count: Callable[[], Symbol]) -> Statement:
    """Dtypes and ranks come from a call that selects everything."""
    constant = with_numbers(call, hint)
    twin = distinct_inputs(constant)[distinct_inputs(call).index(selector)]
    ones = paddle.Tensor(np.ones(twin.meta.shape, "bool")).astype(twin.meta.dtype)
    seen = observe_without_rule(constant, {twin: ones}, None)
    size, kept = count(), None
    if call.facts.is_subscript:
        kept = call.args[0].meta.shape[len(selector.meta.shape) :]

    def resize(leaf: Any) -> Any:
        if not isinstance(leaf, Returned):
            return leaf
        shape = size, *(leaf.meta.shape[1:] if kept is None else kept)
        return dataclasses.replace(leaf, meta=leaf.meta._replace(shape=shape))

    return completed(call, seen._replace(result=map_leaves(resize, seen.result), is_fallible=True))
