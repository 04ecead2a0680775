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
have run outside one, or until it has itself taken so many calls and seconds."""

_Frames = list[FrameType]

_finder: StepFinder | None = None
_has_optimizer = False
_passes = 0
"""The backward passes that were no part of a promoted step."""
_parts: dict[tuple[int, Any], _Part] = {}
_forwards: dict[int, PromotedFunction] = {}


def translate_everything(context: Context) -> None:
    global _finder
    is_first, _finder = _finder is None, StepFinder(context)
    if is_first:
        _replace(Layer, "__call__", _call_layer)
        _replace(core.eager, "run_backward", _run_backward)
        _cover_optimizers(Optimizer)
        Optimizer.__init_subclass__ = classmethod(_on_subclass)


class _Part:
    """One Layer, or one method of an optimizer, where it is called outside any promoted step."""

    def __init__(self, owner: Any, key: tuple[int, Any]) -> None:
        assert _finder
        self.trial = Trial(is_final=_finder.context.options.wait)
        self._calls, self._seconds, self._passes_before = 0, 0.0, _passes
        self._owner = weakref.ref(owner, functools.partial(_parts.pop, key))

    @property
    def is_waiting(self) -> bool:
        is_cheap = self._calls < _EAGER_CALLS or self._seconds < _EAGER_SECONDS
        return is_cheap and _passes - self._passes_before < _EAGER_PASSES and not self.trial.is_won

    def run(self, translated: Any, original: Any, args: Any, kwargs: Any, *, trains: bool) -> Any:
        if not (trains and self.is_waiting):
            return play(self.trial, translated, _call_eagerly, original, args, kwargs)
        started = time.perf_counter()
        try:
            thread.is_inside = True
            return original(*args, **kwargs)
        finally:
            thread.is_inside = False
            self._calls += 1
            self._seconds += time.perf_counter() - started


def _part(owner: Any, role: Any) -> _Part:
    key = id(owner), role
    return _parts.get(key) or _parts.setdefault(key, _Part(owner, key))


def _replace(owner: Any, name: str, outermost: Callable[..., Any]) -> None:
    original = vars(owner)[name]

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        if thread.is_inside or not (in_dygraph_mode() and (frames := _programs_frames())):
            return original(*args, **kwargs)
        return outermost(frames, original, args, kwargs)

    handles(replacement)(lambda t, /, *args, **kwargs: t.call(t.pin(original), *args, **kwargs))
    setattr(owner, name, replacement)


def _call_eagerly(original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return original(*args, **kwargs)


def _call_translated(original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    assert _finder
    return call(_finder.context, original, args, kwargs)


def _call_layer(frames: _Frames, original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    assert _finder
    layer = args[0]
    forward = layer.forward
    is_static = isinstance(forward, StaticFunction) and forward._program_trans.enable_to_static
    if original_of(layer) is not layer or is_static:
        # The program has chosen for itself how this one runs.
        return original(*args, **kwargs)
    trains = _has_optimizer and core._has_grad()
    if core._has_grad():
        _finder.note_forward(layer, frames)
    if not trains:
        _finder.note_inference(frames[0])
    _promote_direct_forward(frames)
    part = _part(layer, trains)
    return part.run(_translate_layer, original, args, kwargs, trains=trains)


def _translate_layer(original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    layer = args[0]
    is_built = layer._built or type(layer)._build_once is Layer._build_once
    if layer._forward_pre_hooks or layer._forward_post_hooks or not is_built:
        return _call_translated(original, args, kwargs)
    # From `forward`, each class of layer has a cache of its own.
    return _call_translated(layer.forward, args[1:], kwargs)


def _promote_direct_forward(frames: _Frames) -> None:
    """Nothing hears of ``model.forward(x)`` but the Layers that it calls."""
    assert _finder
    for frame in reversed(frames):
        code = frame.f_code
        if code.co_name == "forward" and id(code) not in _forwards and _is_layers_method(frame):
            trial = Trial(is_final=_finder.context.options.wait)
            _forwards[id(code)] = PromotedFunction(_finder.context, code, trial, _note_direct)
            return


def _note_direct(layer: Any) -> bool:
    """Says whether to translate a call of a promoted ``forward``."""
    assert _finder
    frames = _programs_frames()
    if not (frames and core._has_grad()):
        return bool(frames)
    _finder.note_forward(layer, frames)
    return not (_has_optimizer and _part(layer, True).is_waiting)


def _run_backward(frames: _Frames, original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    global _passes
    assert _finder
    _passes += 1
    try:
        thread.is_inside = True
        result = original(*args, **kwargs)
    finally:
        thread.is_inside = False
    _finder.note_backward(frames)
    return result


def _note_optimizer(frames: _Frames, original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    global _has_optimizer
    _has_optimizer = True
    return original(*args, **kwargs)


def _call_optimizer(frames: _Frames, original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    assert _finder
    if any(map(callable, (*args[1:], *kwargs.values()))):
        # The closure is a step of its own.
        if original is lbfgs.STEP:
            return lbfgs.step(_finder.context, *args, **kwargs)
        return original(*args, **kwargs)
    _finder.note_update(frames)
    return _part(args[0], original).run(_call_translated, original, args, kwargs, trains=True)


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
    return bool(is_plain) and isinstance(variables_of(frame).get(code.co_varnames[0]), Layer)
