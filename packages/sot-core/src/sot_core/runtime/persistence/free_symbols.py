"""Keeps on disk which sizes and numbers have become symbols.

A restart that has to trace then begins with the graph whose code is in the compile cache. What is
kept only chooses between a symbol and a constant, so a stale record cannot change a result.
"""

from __future__ import annotations

from sot_compiler import builds
from sot_core.runtime.continuations import Continuation
from sot_core.runtime.persistence import keys
from sot_core.tracer.history import digest_of
from sot_core.tracer.interpreter import Tracer


def recall(continuation: Continuation) -> None:
    if continuation.history.dynamic is None:
        stored = builds.remembers("symbols", keys.place_of(continuation)) or b""
        continuation.history.recalled.update(stored.decode().splitlines())


def record(continuation: Continuation, t: Tracer) -> None:
    history = continuation.history
    names = {digest_of(source) for _, source in t.symbols.values()}
    if history.dynamic is None and not names <= history.recalled:
        history.recalled |= names
        text = "\n".join(sorted(history.recalled))
        builds.remember(text.encode(), "symbols", keys.place_of(continuation))
