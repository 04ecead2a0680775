"""Paddle's static mode, PIR or legacy, entered briefly and without a trace."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import paddle
from paddle.base import framework, unique_name

from sot_core.inference.probe import silenced_warnings

static_mode_lock = threading.RLock()


@contextlib.contextmanager
def static_program() -> Iterator[Any]:
    """Inside, Paddle's operators add to a new program. Its default programs are shared state."""
    with static_mode_lock, silenced_warnings(), framework._dygraph_guard(None), unique_name.guard():
        program = paddle.static.Program()
        with paddle.static.program_guard(program, paddle.static.Program()):
            yield program
