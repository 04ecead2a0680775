"""``install(everything=True)``: steps, outermost Layer calls and optimizers are translated."""

from __future__ import annotations

import functools
import inspect
import sys
import time
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from paddle.base import core
from paddle.base.framework import in_dygraph_mode
from paddle.jit.dy2static.program_translator import StaticFunction
from paddle.nn import Layer
from paddle.optimizer import Optimizer

from sot_core.bytecode.transfer import variables_of
from sot_core.launcher import lbfgs
from sot_core.launcher.promotion import PromotedFunction, play, thread
from sot_core.launcher.prospects import Prospect, parameters_of, past_warming_up, prospect_for
from sot_core.launcher.steps import StepFinder
from sot_core.runtime.continuations import Context
from sot_core.runtime.driver import call
from sot_core.runtime.investment import Trial
from sot_core.runtime.twins import original_of
from sot_core.tracer.registry import handles

_OPTIMIZER_METHODS = ("__init__", "step", "minimize", "clear_grad")
# Under these, a call is either part of a translated one, or loads data, or only surveys a model.
_LEFT_ALONE = (
    *("sot_core.runtime.", "sot_core.tracer.", "sot_core.ops.", "sot_core.backends."),
    *("paddle.io.", "paddle.jit.", "paddle.hapi.model_summary", "paddle.hapi.dynamic_flops"),
)
_PASSED_OVER = ("sot_core.", "decorator", "paddle.base.", "paddle.autograd.", "paddle.utils.")
_EAGER_PASSES, _EAGER_CALLS, _EAGER_SECONDS = 3, 8, 1.0
"""A part of a training step waits for the whole step to be found, until so many backward passes
have run outside one, or until it has itself taken so many calls and seconds without any."""
_GROWTH_BETWEEN_LOOKS = 1.2

_Frames = list[FrameType]

_finder: StepFinder | None = None
_has_optimizer = False
_parts: dict[tuple[int, Any], _Part] = {}
_forwards: dict[int, PromotedFunction] = {}


def translate_everything(context: Context) -> None:
    global _finder
    is_first, _finder = _finder is None, StepFinder(context)
    if is_first:
        _replace(Layer, "__call__", _call_layer)
        _replace(core.eager, "run_backward", _run_backward)
        _replace(core.eager, "run_partial_grad", _run_partial_grad)
        _cover_optimizers(Optimizer)
        Optimizer.__init_subclass__ = classmethod(_on_subclass)


class _Part:
    """One Layer, or one method of an optimizer, where it is called outside any promoted step."""

    def __init__(self, owner: Any, key: tuple[int, Any]) -> None:
        assert _finder
        self.trial = Trial(is_final=True) if _finder.context.options.wait else None
        self._prospect: Prospect | None = None
        self._calls, self._seconds, self._next_look = 0, 0.0, 0.0
        self._wait_afresh()
        self._owner = weakref.ref(owner, functools.partial(_parts.pop, key))

    @property
    def is_resting(self) -> bool:
        """Whether its next call runs eagerly, whoever makes it."""
        return self.trial.is_lost if self.trial else self._seconds < self._next_look

    @property
    def _is_waiting_for_step(self) -> bool:
        assert _finder
        if self._claimed != _finder.claimed_passes:
            self._wait_afresh()
        calls, seconds, passes = self._before
        is_cheap = self._calls - calls < _EAGER_CALLS or self._seconds - seconds < _EAGER_SECONDS
        return is_cheap and _finder.unclaimed_passes - passes < _EAGER_PASSES

    def is_due(self, frames: _Frames, model: Any, role: str, *, trains: bool) -> bool:
        """Its time counts as the model's, of which it may be only one Layer."""
        if self.trial or self.is_resting:
            return not self.is_resting
        self._next_look = _GROWTH_BETWEEN_LOOKS * self._seconds
        if self._prospect is None:
            name = f"{type(model).__qualname__}.{role}, {trains=}"
            self._prospect = prospect_for(name, parameters_of(model))
        if trains and self._is_waiting_for_step:
            return False
        return self._prospect.is_due(frames, may_run_once=not trains)

    @property
    def horizon(self) -> float:
        return self._prospect.horizon if self._prospect else 0.0

    def begin_trial(self) -> Trial:
        return self._prospect.begin_trial() if self._prospect else Trial(is_final=True)

    def run(self, translated: Any, original: Any, args: Any, kwargs: Any) -> Any:
        self.trial = self.trial or self.begin_trial()
        return play(self.trial, translated, _call_eagerly, original, args, kwargs)

    def run_eagerly(self, original: Any, args: Any, kwargs: Any, step: Any = None) -> Any:
        """``step`` is the prospect of a step to which the time belongs as well."""
        started = time.thread_time()
        try:
            thread.is_inside = True
            return original(*args, **kwargs)
        finally:
            thread.is_inside = False
            seconds = time.thread_time() - started
            seconds = seconds if self._calls else past_warming_up(seconds)
            self._calls, self._seconds = self._calls + 1, self._seconds + seconds
            for prospect in (self._prospect, step):
                if prospect:
                    prospect.spent += seconds

    def _wait_afresh(self) -> None:
        assert _finder
        self._claimed = _finder.claimed_passes
        self._before = self._calls, self._seconds, _finder.unclaimed_passes


def _part(owner: Any, role: Any) -> _Part:
    key = id(owner), role
    return _parts.get(key) or _parts.setdefault(key, _Part(owner, key))


def _replace(owner: Any, name: str, outermost: Callable[..., Any]) -> None:
    original = vars(owner)[name]

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        if thread.is_inside or not in_dygraph_mode():
            return original(*args, **kwargs)
        return outermost(original, args, kwargs)

    handles(replacement)(lambda t, /, *args, **kwargs: t.call(t.pin(original), *args, **kwargs))
    setattr(owner, name, replacement)


def _call_eagerly(original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return original(*args, **kwargs)


def _call_translated(original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    assert _finder
    return call(_finder.context, original, args, kwargs)


def _call_layer(original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    assert _finder
    layer, has_grad = args[0], core._has_grad()
    trains, is_watched = has_grad and _has_optimizer, has_grad and not _finder.is_dozing
    part = _part(layer, trains)
    if part.is_resting and not is_watched:
        return part.run_eagerly(original, args, kwargs)
    if not (frames := _programs_frames()) or _runs_as_it_has_chosen(layer):
        return original(*args, **kwargs)
    if is_watched:
        _finder.note_forward(layer, frames)
    direct = None if part.is_resting else _direct_forward(frames)
    if not part.is_due(frames, _self_of(direct) if direct else layer, "forward", trains=trains):
        return part.run_eagerly(original, args, kwargs)
    if direct:
        code = direct.f_code
        if id(code) not in _forwards:
            trial = part.begin_trial()
            _forwards[id(code)] = PromotedFunction(_finder.context, code, trial, _note_direct)
        return part.run_eagerly(original, args, kwargs)
    if not trains:
        _finder.note_inference(frames[0], part.horizon)
    return part.run(_translate_layer, original, args, kwargs)


def _runs_as_it_has_chosen(layer: Any) -> bool:
    forward = layer.forward
    is_static = isinstance(forward, StaticFunction) and forward._program_trans.enable_to_static
    return is_static or original_of(layer) is not layer


def _translate_layer(original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    layer = args[0]
    is_built = layer._built or type(layer)._build_once is Layer._build_once
    if layer._forward_pre_hooks or layer._forward_post_hooks or not is_built:
        return _call_translated(original, args, kwargs)
    # From `forward`, each class of layer has a cache of its own.
    return _call_translated(layer.forward, args[1:], kwargs)


def _direct_forward(frames: _Frames) -> FrameType | None:
    """Nothing hears of ``model.forward(x)`` but the Layers that it calls."""
    for frame in reversed(frames):
        if frame.f_code.co_name == "forward" and _is_layers_method(frame):
            promoted = _forwards.get(id(frame.f_code))
            if not (promoted and promoted.trial.is_lost):
                return frame
    return None


def _note_direct(layer: Any) -> bool:
    """Says whether to translate a call of a promoted ``forward``."""
    assert _finder
    frames = _programs_frames()
    if frames and core._has_grad() and not _finder.is_dozing:
        _finder.note_forward(layer, frames)
    return bool(frames)


def _run_backward(original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    assert _finder
    try:
        thread.is_inside = True
        result = original(*args, **kwargs)
    finally:
        thread.is_inside = False
    if _finder.is_dozing:
        _finder.miss_backward()
    elif frames := _programs_frames():
        _finder.note_backward(frames)
    return result


def _run_partial_grad(original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    assert _finder
    _finder.derivatives += 1
    return original(*args, **kwargs)


def _note_optimizer(original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    global _has_optimizer
    _has_optimizer = _has_optimizer or bool(_programs_frames())
    return original(*args, **kwargs)


def _call_optimizer(original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    assert _finder
    optimizer, part = args[0], _part(args[0], original)
    has_closure = any(map(callable, (*args[1:], *kwargs.values())))
    if part.is_resting and _finder.is_dozing and not has_closure:
        return part.run_eagerly(original, args, kwargs, _finder.waiting)
    if not (frames := _programs_frames()):
        return original(*args, **kwargs)
    if has_closure:
        # The closure is a step of its own.
        if original is lbfgs.STEP:
            return lbfgs.step_for(_finder.context, _is_step_waiting)(*args, **kwargs)
        return original(*args, **kwargs)
    _finder.note_update(frames)
    if part.is_due(frames, optimizer, original.__name__, trains=True):
        return part.run(_call_translated, original, args, kwargs)
    return part.run_eagerly(original, args, kwargs, _finder.waiting)


def _is_step_waiting() -> bool:
    return bool(_finder and _finder.waiting)


def _cover_optimizers(cls: type) -> None:
    for each in dict.fromkeys(_family(cls)):
        if hasattr(each, "_sot_context"):  # A translated optimizer has a context of its own.
            continue
        for name in _OPTIMIZER_METHODS:
            if name in vars(each):
                _replace(each, name, _note_optimizer if name == "__init__" else _call_optimizer)


def _family(cls: Any) -> list[type]:
    return [cls, *(each for child in cls.__subclasses__() for each in _family(child))]


def _on_subclass(cls: Any, /, **kwargs: Any) -> None:
    super(Optimizer, cls).__init_subclass__(**kwargs)
    _cover_optimizers(cls)


def _programs_frames() -> _Frames:
    """The program's frames, from the innermost, or none if the call is to be left alone."""
    frames = []
    frame: Any = sys._getframe(2)
    while frame:
        module = frame.f_globals.get("__name__")
        if type(module) is str and module.startswith(_LEFT_ALONE):
            return []
        # A layer may try its parts out while it is being built, to learn their sizes.
        if frame.f_code.co_name == "__init__" and _is_layers_method(frame):
            return []
        if not (type(module) is str and module.startswith(_PASSED_OVER)):
            frames.append(frame)
        frame = frame.f_back
    return frames


def _is_layers_method(frame: FrameType) -> bool:
    code = frame.f_code
    is_plain = code.co_argcount and not code.co_flags & inspect.CO_GENERATOR
    return bool(is_plain) and isinstance(_self_of(frame), Layer)


def _self_of(frame: FrameType) -> Any:
    return variables_of(frame).get(frame.f_code.co_varnames[0])
