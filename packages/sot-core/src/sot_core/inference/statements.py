"""Works out what a call of an operator returns and changes, without the real tensors."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from sot_core.errors import BreakGraphError
from sot_core.inference.probe import Returned, distinct_inputs, probe, summary
from sot_core.inference.static import static_shapes
from sot_core.primitives.dtypes import is_floating
from sot_core.reasons import DataDependencyDynamicShapeBreak, InferMetaBreak
from sot_core.sir.graph import Statement, Value, map_leaves
from sot_core.sir.symbols import specialize


def infer(
    name: str,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    grad_enabled: bool,
    known: Mapping[Value, Any] = {},
) -> Statement:
    call = Statement(name, function, *map_leaves(specialize, (args, kwargs)))
    call.grad_enabled = grad_enabled
    inputs = distinct_inputs(call)
    for value in inputs:
        map_leaves(specialize, value.meta.shape)
    indexed = any(not is_floating(v.meta.dtype) and v.meta.place != "numpy" for v in inputs)
    if (indexed or re.search("nonzero|unique|nms", name)) and ".Tensor." not in name or "getitem" in name and indexed:
        try:
            if "getitem" in name:
                call.function = lambda x, i: x[i]
            shapes = static_shapes(call)
            call.function = function
        except Exception as error:
            raise BreakGraphError(InferMetaBreak(summary(error))) from None
        if any(-1 in shape for shape in shapes):
            raise BreakGraphError(DataDependencyDynamicShapeBreak(f"the shape of {name}"))
    seen = probe(call, known, is_pure=False)

    def fresh(leaf: Any) -> Any:
        if not isinstance(leaf, Returned):
            return leaf
        value = Value(leaf.meta, base=None if leaf.shares is None else inputs[leaf.shares].storage)
        if leaf.is_argument:
            call.returns_argument[value] = inputs[leaf.shares]
        return value

    call.result = map_leaves(fresh, seen.result)
    call.mutates = tuple(inputs[i] for i in seen.mutated)
    call.updates = tuple(
        (inputs[i], Value(meta, base=inputs[i].storage))
        for i, meta in seen.mutated.items()
        if meta != inputs[i].meta
    )
    call.is_random, call.is_fallible = seen.is_random, indexed
    return call
