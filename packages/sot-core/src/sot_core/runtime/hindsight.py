"""Keeps on disk which sizes and numbers have become symbols, so that a restart need not find out.

Its first translation is then the one whose code is in the compile cache. What is kept only chooses
between a symbol and a constant, so a stale or mistaken record cannot change a result.
"""

from __future__ import annotations

from sot_compiler import builds
from sot_core.runtime.continuations import Continuation
from sot_core.sir.graph import Graph
from sot_core.tracer.interpreter import Tracer

_FEWEST_STATEMENTS = 16
"""A smaller graph is translated again in no time."""

_is_on = True


def switch_off() -> None:
    """After ``reset()``, translations start from nothing."""
    global _is_on
    _is_on = False


def recall(continuation: Continuation) -> None:
    if continuation.history.is_first and _applies(continuation):
        stored = builds.remembers(*_key(continuation)) or b""
        continuation.history.recalled = set(stored.decode(errors="replace").splitlines())


def record(continuation: Continuation, t: Tracer, graph: Graph) -> None:
    history = continuation.history
    names = {str(source) for _, source in t.symbols.values()}
    is_new = not names <= history.recalled and len(graph.statements) >= _FEWEST_STATEMENTS
    if is_new and _applies(continuation):
        history.recalled |= names
        text = "\n".join(sorted(history.recalled))
        builds.remember(text.encode(errors="replace"), *_key(continuation))


def _applies(continuation: Continuation) -> bool:
    backend = continuation.context.options.backend
    return _is_on and continuation.history.dynamic is None and backend in ("auto", "native")


def _key(continuation: Continuation) -> list[object]:
    codes = [(place.program.code, place.position) for place in continuation.places]
    return ["symbols", *((each.co_filename, each.co_name, each.co_code, at) for each, at in codes)]
