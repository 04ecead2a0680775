"""``symbolic_translate``, and what steers all translated code."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

import paddle

from sot_core import backends, events
from sot_core.backends import native
from sot_core.runtime import logs
from sot_core.runtime.continuations import Context, Options
from sot_core.runtime.wrappers import translated_function, translated_layer
from sot_core.tracer.frames import forget_programs

F = TypeVar("F", bound=Callable[..., Any])

_contexts: dict[tuple[Any, ...], Context] = {}


@overload
def symbolic_translate(
    fn: F,
    backend: backends.Choice = ...,
    full_graph: bool = ...,
    dynamic: bool | None = ...,
    wait: bool = ...,
) -> F: ...


@overload
def symbolic_translate(
    *,
    backend: backends.Choice = ...,
    full_graph: bool = ...,
    dynamic: bool | None = ...,
    wait: bool = ...,
) -> Callable[[F], F]: ...


def symbolic_translate(
    fn: Any = ...,
    backend: backends.Choice = "auto",
    full_graph: bool = False,
    dynamic: bool | None = None,
    wait: bool = False,
) -> Any:
    """A function, method or Layer that behaves as ``fn`` does, and runs as compiled graphs.

    Args:
        fn: What to translate. Without it, the result is a decorator.
        backend: "auto", "native", "paddle", "replay", a registered name, or a callable that
            takes a graph and example inputs, and returns a function that runs the graph.
        full_graph: Whether a graph break raises ``BreakGraphError``.
        dynamic: When a size or number becomes a symbol: once it changes (``None``), from the
            start (``True``), or never (``False``).
        wait: Whether the first call waits for compiled code, instead of replaying meanwhile.
    """
    _check_choice("full_graph", full_graph, (True, False))
    _check_choice("dynamic", dynamic, (None, True, False))
    _check_choice("wait", wait, (True, False))
    options = Options(backends.resolve(backend), full_graph, dynamic, wait)
    if fn is ...:
        return functools.partial(symbolic_translate, **options._asdict())
    if isinstance(fn, (staticmethod, classmethod)):
        return type(fn)(symbolic_translate(fn.__func__, *options))
    if not callable(fn):
        raise TypeError(
            f"symbolic_translate needs a callable (a function, method or Layer), "
            f"not {type(fn).__name__}"
        )
    logs.refresh()
    wrap = translated_layer if isinstance(fn, paddle.nn.Layer) else translated_function
    return wrap(fn, _context(options))


def reset() -> None:
    """Empties the in-memory caches and the counters."""
    for context in list(_contexts.values()):
        context.clear()
    forget_programs()
    native.forget_pending()
    events.reset_counters()


def wait_until_compiled() -> None:
    """Returns when no compilation is pending."""
    native.wait_until_compiled()


def _check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if not any(value is choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")


def _context(options: Options) -> Context:
    """Wrappers with the same options share their caches."""
    try:
        hash(key := tuple(options))
    except TypeError:
        key = (id(options.backend), *options[1:])
    return _contexts.get(key) or _contexts.setdefault(key, Context(options))
