"""``install()``: ``paddle.jit.to_static(full_graph=False)`` runs on this translator.

Paddle still builds its own ``SymbolicStaticFunction``, and only the call of one is replaced. So
``to_static`` keeps all its conventions, whenever and under whatever name it was imported.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import paddle
from paddle.base.framework import in_dygraph_mode
from paddle.jit.dy2static.program_translator import StaticFunction, SymbolicStaticFunction

from sot_core import backends
from sot_core.api import symbolic_translate
from sot_core.inference import redirect_predictors
from sot_core.launcher.everything import translate_everything
from sot_core.launcher.paddle_sot import redirect
from sot_core.options import Options
from sot_core.runtime.continuations import shared_context
from sot_core.tracer.registry import stands_for

# paddle.jit.save rewrites a function's source, decorators included. Ours must stay as it is.
paddle.jit.not_to_static(symbolic_translate)


class _Seen(NamedTuple):
    """What an ``InputSpec`` needs of a tensor. Building one on each call would be slow."""

    shape: list[int]
    dtype: Any
    stop_gradient: bool


def install(
    *,
    backend: backends.Choice = "auto",
    dynamic: bool | None = None,
    wait: bool = False,
    freeze: bool = False,
    weights: str | None = None,
    precision: str | None = None,
    exact: bool = False,
    everything: bool = False,
) -> None:
    """Sends ``paddle.jit.to_static(full_graph=False)`` and ``paddle.jit.sot`` to this translator.

    It also reaches functions that were decorated earlier. ``full_graph=True`` stays Paddle's.
    With ``everything``, each outermost Layer call and each optimizer step is translated too, for
    the rest of the process. The other options are those of ``symbolic_translate``.
    """
    if type(everything) is not bool:
        raise ValueError(f"everything must be one of True, False, not {everything!r}")
    options = Options(
        backends.resolve(backend), False, dynamic, wait, freeze, weights, exact, precision
    )
    if everything:
        redirect_predictors(options._replace(freeze=True).validated())
    if everything and not freeze:
        # What needs frozen weights is then meant for predictors alone.
        options = options._replace(weights=None)
        if precision == "int8":
            options = options._replace(precision=None)
    translate = symbolic_translate(**options._asdict())
    redirect(translate)
    if everything:
        translate_everything(shared_context(options.validated()))

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._property or not in_dygraph_mode():
            return StaticFunction.__call__(self, *args, **kwargs)
        if not self._program_trans.enable_to_static:
            if everything:  # Not through Paddle's frames, below which nothing is translated.
                return _call_inline(self, *args, **kwargs)
            return StaticFunction.__call__(self, *args, **kwargs)
        if vars(self).get("_sot_translate") is not translate:
            self._sot_translate, self._sot_function = translate, translate(self._dygraph_function)
        if self._function_spec.input_spec is not None:
            _check_input_spec(self, args, kwargs)
        self._sot_last_call = _outline(args), _outline(kwargs)
        if self._class_instance is None:
            return self._sot_function(*args, **kwargs)
        return self._sot_function(self.class_instance, *args, **kwargs)

    stands_for(call)(_call_inline)
    SymbolicStaticFunction.__call__ = call
    SymbolicStaticFunction.__get__ = _bind
    SymbolicStaticFunction.last_call_input_spec = property(_last_input_spec, lambda *_: None)


def _check_input_spec(static: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raises as Paddle does. Its check is slow, so only a new kind of arguments gets it."""
    kinds = _kinds((args, kwargs))
    if vars(static).get("_sot_checked") != kinds:
        spec = static._function_spec
        spec.args_to_input_spec(*spec.unified_args_and_kwargs(args, dict(kwargs)))
        static._sot_checked = kinds


def _kinds(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return type(value), *map(_kinds, value)
    if isinstance(value, dict):
        return {key: _kinds(item) for key, item in value.items()}
    return len(value.shape) if isinstance(value, paddle.Tensor) else type(value)


def _call_inline(static: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Called by translated code, the function becomes part of the caller's graph."""
    if static._class_instance is None:
        return static._dygraph_function(*args, **kwargs)
    return static._dygraph_function(static._class_instance(), *args, **kwargs)


def _bind(static: Any, instance: Any, owner: Any = None, /) -> Any:
    return StaticFunction.__get__(static, instance, owner)


@stands_for(_bind)
def _bind_inline(static: Any, instance: Any, owner: Any = None, /) -> Any:
    return static if instance is None else static._dygraph_function.__get__(instance)


def _last_input_spec(static: Any) -> Any:
    """With this, ``paddle.jit.save`` needs no ``input_spec`` once the function has been called."""
    if "_sot_last_call" not in vars(static):
        return None
    args, kwargs = _map(static._sot_last_call, _Seen, _input_spec)
    return static._function_spec.unified_args_and_kwargs(args, kwargs)[0]


def _outline(value: Any) -> Any:
    """The arguments without their tensors, which must not outlive the call."""
    return value and _map(value, paddle.Tensor, _see)


def _see(tensor: Any) -> _Seen:
    return _Seen(tensor.shape, tensor.dtype, tensor.stop_gradient)


def _input_spec(seen: _Seen) -> Any:
    return paddle.static.InputSpec(seen.shape, seen.dtype, stop_gradient=seen.stop_gradient)


def _map(value: Any, leaf: type, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, leaf):
        return convert(value)
    if type(value) in (tuple, list):
        return type(value)([_map(item, leaf, convert) for item in value])
    if type(value) is dict:
        return {key: _map(item, leaf, convert) for key, item in value.items()}
    return value
