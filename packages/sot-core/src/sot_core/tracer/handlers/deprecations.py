"""An operator that warns of its deprecation is simulated, so that the warning is a side effect.

Recorded as one call, it would have to be replayed, and no backward pass could be compiled over it.
"""

from __future__ import annotations

import functools
import inspect
import types
from typing import TYPE_CHECKING, Any

import paddle

from sot_core.tracer import calls
from sot_core.tracer.registry import Outcome, handles
from sot_core.tracer.values import Variable

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer


def _warns(function: Any) -> bool:
    if type(function) is not types.FunctionType:
        return False
    is_wrapper = function.__globals__.get("__name__") == "paddle.utils.deprecated"
    return is_wrapper and inspect.getclosurevars(function).nonlocals.get("level") == 1


def _inline(function: Any, t: Tracer, /, *args: Variable, **kwargs: Variable) -> Outcome:
    return calls.inline(t, t.pin(function), args, kwargs)


for _function in filter(_warns, vars(paddle.incubate.nn.functional).values()):
    handles(_function)(functools.partial(_inline, _function))
