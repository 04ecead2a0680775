"""Segment reductions on ids that come from outside. A guard reads how many segments there are.

That number is then a size like any other, which may be compared with the number of labels.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import paddle

from sot_core.ops.operators import operator_name
from sot_core.ops.rules.table import own_name
from sot_core.sir import segments
from sot_core.sir.graph import Statement, Value
from sot_core.tracer.registry import Outcome, handles
from sot_core.tracer.values import Object, Tensor, Variable

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer


def _reduce(function: Any, t: Tracer, /, *args: Variable, **kwargs: Variable) -> Outcome:
    given = dict(zip(("data", "segment_ids", "name"), args), **kwargs)
    data, ids = (t.look(given[key]) if key in given else None for key in ("data", "segment_ids"))
    is_plain = isinstance(data, Tensor) and isinstance(ids, Tensor) and len(args) + len(kwargs) == 2
    origin = is_plain and _fit(data.node, ids.node) and _origin(t, ids.node)  # type: ignore[union-attr]
    runs_here = t.context and t.context.runs_here
    if not (origin and runs_here) or (count := segments.count_of(origin.real)) < 1:
        return t.recorder.record(operator_name(function) or "", function, args, kwargs)
    assert isinstance(data, Tensor) and isinstance(ids, Tensor) and origin.source
    source = origin.source.apply(segments.count_of, label=f"the segments of {origin.source}")
    size, meta = t.recorder.size_from(count, source), data.node.meta
    is_cut = meta.stop_gradient or not t.recorder.grad_enabled
    statement = Statement(
        own_name(segments.pool),
        segments.pool,
        (data.node, ids.node, function.__name__.removeprefix("segment_"), size),
        {},
        Value(meta._replace(shape=(size, *meta.shape[1:]), stop_gradient=is_cut)),
        t.recorder.grad_enabled,
        is_fallible=True,
    )
    t.recorder.reads_modes = True
    return t.recorder.append(statement, {})


def _fit(data: Value, ids: Value) -> bool:
    if not (data.meta.place == ids.meta.place == "cpu" and ids.meta.dtype in ("int32", "int64")):
        return False
    has_rows = bool(data.meta.shape) and all(size > 0 for size in data.meta.shape)
    is_float = data.meta.dtype in ("float32", "float64")
    return is_float and has_rows and ids.meta.shape == data.meta.shape[:1]


def _origin(t: Tracer, ids: Value) -> Object | None:
    """The tensor or array from outside that has these very contents."""
    statements = t.recorder.statements
    if any(value.storage is ids.storage for each in statements for value in each.mutates):
        return None
    for statement in statements:
        if statement.result is ids and statement.name.endswith(".to_tensor"):
            source = statement.inputs
            is_copy = statement.args[:1] == (*source,) and source[0].meta.dtype == ids.meta.dtype
            return _origin(t, source[0]) if is_copy else None
    return t.recorder.inputs.get(ids)


for _name in ("sum", "mean", "max", "min"):
    _function = getattr(paddle.geometric, f"segment_{_name}")
    handles(_function)(functools.partial(_reduce, _function))
