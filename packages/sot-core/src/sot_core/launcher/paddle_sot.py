"""Sends the names of Paddle's own translator, ``paddle.jit.sot``, to this one.

A program may have imported them before ``install()``, so each function is redirected in place.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from sot_core.extension import disable
from sot_core.launcher.imports import after_import
from sot_core.plugins import entry_point
from sot_core.tracer.registry import handles

_DEBUGGER = """assert_true breakgraph breakpoint check_no_breakgraph check_no_fallback fallback
    in_sot print"""

_translate: Callable[..., Any] | None = None


def redirect(translate: Callable[..., Any]) -> None:
    """Now, or whenever the program imports that package."""
    global _translate
    is_first, _translate = _translate is None, translate
    if is_first:
        after_import("paddle.jit.sot", _redirect_package)


def _redirect_package(package: types.ModuleType) -> None:
    _forward(package, "symbolic_translate", _symbolic_translate)
    try:
        debugger = entry_point("sot_core.debuggers", "psdb")
    except ImportError:
        debugger = None
    for name in _DEBUGGER.split():
        _forward(package.psdb, name, getattr(debugger, name, _lacks_debugger))
    # What `paddle.jit.marker.force_dynamic` calls, and has filled so far.
    marked = package.utils.paddle_api_config
    _forward(marked, "add_break_graph_function", disable)
    _forward(marked, "add_break_graph_layer_class", _disable_layer)
    for function in getattr(marked, "break_graph_functions", ()):
        disable(function)
    for cls in getattr(marked, "break_graph_layer_classes", ()):
        _disable_layer(cls)


def _symbolic_translate(
    fn: Any, *, training: Any = None, build_strategy: Any = None, backend: Any = None
) -> Any:
    """Guards follow the mode of each layer, and the other two steer Paddle's compiler."""
    assert _translate
    return _translate(fn)


def _lacks_debugger(*args: Any, **kwargs: Any) -> None:
    raise ImportError("paddle.jit.sot.psdb needs a debugger for this translator: install sot-psdb")


def _disable_layer(cls: Any) -> None:
    if "forward" not in vars(cls):
        # The inherited one also serves other classes.
        inherited = cls.forward
        cls.forward = functools.wraps(inherited)(lambda *args, **kwargs: inherited(*args, **kwargs))
    disable(cls.forward)


def _forward(module: types.ModuleType, name: str, target: Callable[..., Any]) -> None:
    function = getattr(module, name, None)
    if inspect.isfunction(function) and not function.__closure__:
        function.__code__, function.__defaults__ = _forwarder.__code__.replace(), None
        function.__kwdefaults__ = {"_sot_target": target}
        handles(function)(lambda t, /, *args, **kwargs: t.call(t.pin(target), *args, **kwargs))
    setattr(module, name, target)


def _forwarder(*args: Any, _sot_target: Any, **kwargs: Any) -> Any:
    return _sot_target(*args, **kwargs)
