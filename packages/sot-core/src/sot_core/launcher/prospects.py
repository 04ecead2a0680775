"""Decides when code that nobody has asked to translate has become worth it.

Translating costs a job some tenths of a second at least, which a short one never earns back. So the
code runs eagerly until it has several times as much work ahead or behind it. The compile cache
passes what has been learned on to the program's next run.
"""

from __future__ import annotations

import atexit
import json
import sys
import time
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any

from paddle.nn import Layer

from sot_compiler import builds
from sot_compiler.toolchain import wait_all
from sot_core.launcher.progress import Forecast
from sot_core.runtime.investment import Trial

_LEAST_COST, _COST_OF_A_PARAMETER, _COST_OF_A_DERIVATIVE = 0.45, 0.004, 0.03
"""Seconds in the caller, for tracing, lowering and checking."""
_SHARE = 0.2
"""Of the eager time, what may be invested."""
_COST_AFTER_LOSS = 4
"""How many times as much work it takes to try again what has not paid in an earlier run."""
_LEAST_RUN = 0.3
"""As a share of the cost. A shorter run would not even earn back reading its translation."""
_BUILDING = 5.0
"""A run that is over so soon after translating may never see its compiled code."""
_WARMING_UP = 0.25
"""So many seconds of a first call say nothing of later ones."""
_TRYOUT_PARAMETERS, _TRYOUT_SECONDS, _TRYOUT_CALLS, _TRYOUT_HORIZON = 64, 0.3, 100, 20.0
"""A try-out is translated at once: whoever runs one wants to see what happens to it, and loses
little beside the import of Paddle. Outside any known loop, it is taken to have so many calls."""

_prospects: dict[tuple[Any, ...], Prospect] = {}


def prospect_for(name: str, parameters: Iterable[Any], derivatives: int = 0) -> Prospect:
    """Models of one shape share it, since they share their compiled code too."""
    key = name, tuple(tuple(each.shape) for each in parameters)
    return _prospects.get(key) or _prospects.setdefault(key, Prospect(*key, derivatives))


def parameters_of(owner: Any) -> list[Any]:
    """Those of a Layer or an optimizer, found without running any of the program's code."""
    if not isinstance(owner, Layer):
        groups = vars(owner).get("_param_groups") or ()
        return [p for each in groups for p in (each["params"] if type(each) is dict else [each])]
    layers, seen, parameters = [owner], {id(owner), id(None)}, []
    for layer in layers:
        parameters += vars(layer).get("_parameters", {}).values()
        inner = {id(each): each for each in vars(layer).get("_sub_layers", {}).values()}
        layers += [each for key, each in inner.items() if key not in seen]
        seen.update(inner)
    return [each for each in parameters if each is not None]


def past_warming_up(seconds: float) -> float:
    """What counts of the time of a first call."""
    return max(seconds - _WARMING_UP, 0.0)


class Prospect:
    """Whoever runs the code eagerly adds the thread's processor time to ``spent``."""

    def __init__(self, name: str, shapes: Sequence[Sequence[int]], derivatives: int = 0) -> None:
        self.spent, self._ahead, self._forecast = 0.0, 0.0, Forecast()
        self.parameters = len(shapes)
        self._facts = "prospect", _program(), name, shapes
        self._first_cost = _LEAST_COST + _COST_OF_A_PARAMETER * len(shapes)
        self._first_cost += _COST_OF_A_DERIVATIVE * derivatives
        record = builds.remembers(*self._facts)
        known: list[float] = json.loads(record) if record else [self._first_cost, 0.0]
        self._cost, self._earlier = known
        self._is_tryout = False
        self.began: float | None = None

    def is_due(self, frames: Sequence[FrameType], *, may_run_once: bool = False) -> bool:
        """The frames are those around the code, from the innermost."""
        if not self._is_funded:
            self._ahead = self._forecast.seconds_ahead(frames, self.spent)
            self._is_tryout = not any(map(_is_library, frames[:1])) and self._is_tiny(may_run_once)
        return self._is_funded

    @property
    def horizon(self) -> float:
        """The eager time that the job is expected to spend in the code."""
        return _TRYOUT_HORIZON if self._is_tryout else max(self._earlier, self.spent + self._ahead)

    def begin_trial(self, eager_seconds: float = 0.0) -> Trial:
        if self.began is None:
            self.began, self._cost = time.monotonic(), 0.0
            if not self._is_tryout:
                self._record(0.0, self.horizon)
        trial = Trial(eager_seconds, horizon=self.horizon)
        trial.on_loss.append(lambda: self._record(_COST_AFTER_LOSS * self._first_cost, 0.0))
        return trial

    def end_run(self) -> None:
        """Leaves the next run this one's time, or else its compiled code."""
        if self.began is None:
            if self.spent > _LEAST_RUN * self._first_cost:
                self._record(self._cost, self._earlier + self.spent)
        elif self._earlier and time.monotonic() < self.began + _BUILDING:
            wait_all()

    @property
    def _is_funded(self) -> bool:
        # These do not add up, or a job just too short would be translated near its end.
        return self._is_tryout or _SHARE * max(self._earlier, self.spent, self._ahead) >= self._cost

    def _is_tiny(self, may_run_once: bool) -> bool:
        """Whether a small model's whole job is over in a moment."""
        if not 0 < self.parameters <= _TRYOUT_PARAMETERS or self._cost > self._first_cost:
            return False
        is_in_loop = self._forecast.has_rounds_left
        if not (self._ahead if is_in_loop else self.spent or may_run_once):
            return False
        ahead = self._ahead if is_in_loop else _TRYOUT_CALLS * self.spent
        return ahead + max(each.spent for each in (self, *_prospects.values())) < _TRYOUT_SECONDS

    def _record(self, cost: float, seconds: float) -> None:
        builds.remember(json.dumps([cost, seconds]).encode(), *self._facts)


def are_all_waiting() -> bool:
    """Whether there is code that could have been translated, and none of it has been."""
    return bool(_prospects) and all(each.began is None for each in _prospects.values())


def _is_library(frame: FrameType) -> bool:
    """An installed package other than Paddle, whose model or loop is nobody's first experiment."""
    is_installed = any(f"{kind}-packages" in frame.f_code.co_filename for kind in ("site", "dist"))
    return is_installed and not str(frame.f_globals.get("__name__")).startswith("paddle.")


def _program() -> tuple[Any, ...]:
    return getattr(sys.modules.get("__main__"), "__file__", None), *sys.argv[:1]


@atexit.register
def _end_run() -> None:
    if not hasattr(sys, "last_value"):  # After a crash or Ctrl-C, nobody is to be kept waiting.
        for prospect in list(_prospects.values()):
            prospect.end_run()
