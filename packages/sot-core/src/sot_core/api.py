"""``symbolic_translate``, and what steers all translated code."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

import paddle

from sot_core import backends, events
from sot_core.backends import native
from sot_core.options import Options
from sot_core.runtime import recompute  # noqa: F401
from sot_core.runtime.continuations import clear_shared_contexts, shared_context
from sot_core.runtime.misses import finish_traces, forget_traces
from sot_core.runtime.persistence import keys
from sot_core.runtime.wrappers import thaw_layer, wrap
from sot_core.tracer.frames import forget_programs

F = TypeVar("F", bound=Callable[..., Any])


@overload
def symbolic_translate(
    fn: F,
    backend: backends.Choice = ...,
    full_graph: bool = ...,
    dynamic: bool | None = ...,
    wait: bool = ...,
    *,
    freeze: bool = ...,
    weights: str | None = ...,
    precision: str | None = ...,
    exact: bool = ...,
) -> F: ...


@overload
def symbolic_translate(
    *,
    backend: backends.Choice = ...,
    full_graph: bool = ...,
    dynamic: bool | None = ...,
    wait: bool = ...,
    freeze: bool = ...,
    weights: str | None = ...,
    precision: str | None = ...,
    exact: bool = ...,
) -> Callable[[F], F]: ...


def symbolic_translate(
    fn: Any = ...,
    backend: backends.Choice = "auto",
    full_graph: bool = False,
    dynamic: bool | None = None,
    wait: bool = False,
    *,
    freeze: bool = False,
    weights: str | None = None,
    precision: str | None = None,
    exact: bool = False,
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
        freeze: Whether calls that need no gradient use copies of the weights that are packed and
            folded once. They are made again when Paddle changes a weight, or on ``refresh``.
        weights: How frozen weights are stored: "bfloat16", "int8" or "int4". It implies ``wait``.
        precision: "bfloat16" or "int8", to which products and convolutions may round their
            operands. It implies ``wait``, and "int8" needs ``freeze``.
        exact: Whether to avoid algorithms, such as Winograd's, whose error at an output can come
            from terms that this output does not depend on.
    """
    options = Options(
        backends.resolve(backend), full_graph, dynamic, wait, freeze, weights, exact, precision
    ).validated()
    if fn is ...:
        return functools.partial(symbolic_translate, **options._asdict())
    if isinstance(fn, (staticmethod, classmethod)):
        return type(fn)(symbolic_translate(fn.__func__, **options._asdict()))
    if not (callable(fn) or isinstance(fn, paddle.optimizer.Optimizer)):
        raise TypeError(
            f"symbolic_translate needs a callable (a function, method or Layer), "
            f"not {type(fn).__name__}"
        )
    return wrap(fn, shared_context(options))


def refresh(translated: Callable[..., Any]) -> None:
    """Reads frozen weights again: those of a Layer, or for a function, all that are frozen."""
    if isinstance(translated, paddle.nn.Layer):
        thaw_layer(translated)
    elif callable(translated):
        backends.thaw(None)
    else:
        raise TypeError(
            f"refresh needs a translated function or Layer, not {type(translated).__name__}"
        )


def reset() -> None:
    """Empties the in-memory caches and the counters."""
    forget_traces()
    clear_shared_contexts()
    keys.switch_off()
    forget_programs()
    native.forget_pending()
    events.reset_counters()


def wait_until_compiled() -> None:
    """Returns when no compilation is pending."""
    finish_traces()
    native.wait_until_compiled()
