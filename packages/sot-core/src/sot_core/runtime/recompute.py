"""Paddle's ``recompute`` is called for real, but with a function that is translated.

So both of its passes are compiled, and between them it keeps no more than it does in eager mode.
"""

from __future__ import annotations

import functools
from typing import Any

from paddle.distributed import fleet

from sot_core.runtime.continuations import Context
from sot_core.runtime.wrappers import wrap
from sot_core.tracer.containers import new_dict
from sot_core.tracer.gradients import refusal
from sot_core.tracer.interpreter import Tracer
from sot_core.tracer.registry import Outcome, handles
from sot_core.tracer.values import NONE, Constant, Variable, new_tuple

_OWN_KEYWORDS = ("preserve_rng_state", "use_reentrant", "offload_indices")


def _recompute(
    original: Any, t: Tracer, function: Variable, /, *args: Variable, **kwargs: Variable
) -> Outcome:
    t.recorder.reads_modes = True
    if not t.recorder.grad_enabled:
        return t.call(
            function, *args, **{k: v for k, v in kwargs.items() if k not in _OWN_KEYWORDS}
        )
    parts = Constant(original), Constant(t.context), function, new_tuple(*args)
    return t.inline(_traced, *parts, new_dict(t, kwargs.items()))


def _traced(*call: Any) -> Any:
    _keep_frame()
    return _for_real(*call)


def _keep_frame() -> None:
    """Counts as work, or the break would move out to the call as the program wrote it."""


def _for_real(original: Any, context: Context, function: Any, args: Any, kwargs: Any) -> Any:
    # The other kind pairs up the tensors that eager operators save, and so needs those operators.
    is_reentrant = kwargs.get("use_reentrant", True) and callable(function)
    return original(wrap(function, context) if is_reentrant else function, *args, **kwargs)


@handles(_keep_frame)
def _count_work(t: Tracer, /) -> Outcome:
    t.count_work()
    return NONE


@handles(_for_real)
def _break(t: Tracer, /, *args: Variable) -> Outcome:
    raise refusal("recompute", "it calls its function, translated, in the backward pass too")


for _function in {fleet.utils.recompute, fleet.recompute.recompute}:
    handles(_function)(functools.partial(_recompute, _function))
