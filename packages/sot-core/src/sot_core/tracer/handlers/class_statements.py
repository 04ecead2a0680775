"""Class statements. Each run of one makes a new class, on which no guard could hold twice."""

from __future__ import annotations

import builtins
import types
import weakref
from typing import TYPE_CHECKING, Any

from sot_core.bytecode.decoding import only_defines
from sot_core.errors import BreakGraphError
from sot_core.reasons import BreakGraphReasonBase, BuiltinFunctionBreak
from sot_core.tracer.budgets import BreakEarlier
from sot_core.tracer.fields import get_field
from sot_core.tracer.registry import Outcome, handles
from sot_core.tracer.values import NONE, Variable
from sot_guards import Source, holds

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer


origins: weakref.WeakKeyDictionary[type, tuple[types.CodeType, dict[str, Any], str]] = (
    weakref.WeakKeyDictionary()
)
"""For each class that stands in for those of a class statement, the arguments of ``make_class``."""


def make_class(body: types.CodeType, namespace: dict[str, Any], name: str) -> type:
    cls: type = builtins.__build_class__(types.FunctionType(body, namespace), name)
    origins[cls] = body, namespace, name
    return cls


def new_class_break() -> BreakGraphReasonBase:
    reason = BuiltinFunctionBreak("a class statement makes a new class each time")
    reason.hint = "Define the class outside the function."
    return reason


@handles(builtins.__build_class__)
def _build_class(
    t: Tracer, body: Variable, name: Variable, /, *bases: Variable, **kwargs: Variable
) -> Outcome:
    frame = t.frames[-1]
    code = t.real_of(get_field(t, t.look(body), "__code__") or NONE)
    if not (bases or kwargs or code.co_freevars) and only_defines(code):
        return _stand_in(t, code, t.real_of(frame.namespace), t.real_of(name))
    # The whole callee runs as it is, if that loses no tensor work.
    if frame.called_at is not None and t.work == frame.work_before + 1 and not frame.generator:
        raise BreakEarlier(new_class_break(), frame.called_at)
    raise BreakGraphError(new_class_break())


def _stand_in(t: Tracer, body: types.CodeType, namespace: dict[str, Any], name: str) -> Variable:
    """One class, made now, serves every call as long as nothing of it leaves the segment."""
    try:
        cls = make_class(body, namespace, name)
    except (TypeError, ValueError):
        raise BreakGraphError(new_class_break()) from None
    # Other guards hold it only weakly.
    t.guards.append(holds("{} is not {}", Source("{}", cls), None))
    stand_in = t.pin(cls)
    assert stand_in.source
    t.stand_ins[stand_in.source] = t.step - 1
    t.births[t.step - 1] = t.location
    return stand_in
