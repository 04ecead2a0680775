"""Paddle's static mode, PIR or legacy, entered briefly and without a trace."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import paddle
from paddle.base import framework, unique_name

from sot_core.ops.shapes.probe import silenced_warnings

_lock = threading.RLock()


@contextlib.contextmanager
def exclusive_static_mode() -> Iterator[None]:
    """Inside, this thread may switch to static mode without other threads noticing.

    Paddle starts each new thread in the mode that any thread last switched to, and leaves it there.
    """
    with _lock:
        owner, publish = threading.get_ident(), framework.GlobalThreadLocal.__setattr__

        def keep_private(state: Any, name: str, value: Any) -> None:
            if name == "_dygraph_tracer_" and threading.get_ident() == owner:
                paddle.base.core._switch_tracer(value)
                vars(state)[name] = value
            else:
                publish(state, name, value)

        framework.GlobalThreadLocal.__setattr__ = keep_private
        try:
            yield
        finally:
            framework.GlobalThreadLocal.__setattr__ = publish


@contextlib.contextmanager
def static_program() -> Iterator[Any]:
    """Inside, Paddle's operators add to a new program. Its default programs are shared state."""
    with exclusive_static_mode(), silenced_warnings(), framework._dygraph_guard(None):
        program = paddle.static.Program()
        with unique_name.guard(), paddle.static.program_guard(program, paddle.static.Program()):
            yield program
