"""Paddle's static mode, PIR or legacy, entered briefly and without a trace."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import paddle
from paddle.base import framework, unique_name

from sot_core.inference.probe import distinct_inputs, restored_random_state, silenced_warnings
from sot_core.sir.graph import Statement, Value, leaves, map_leaves
from sot_core.sir.symbols import hint

_lock = threading.RLock()


@contextlib.contextmanager
def static_program() -> Iterator[Any]:
    """Inside, Paddle's operators add to a new program. Its default programs are shared state."""
    with _lock, silenced_warnings(), framework._dygraph_guard(None), unique_name.guard():
        program = paddle.static.Program()
        with paddle.static.program_guard(program, paddle.static.Program()):
            yield program


def static_shapes(call: Statement) -> list[tuple[int, ...]]:
    """The shapes of the results at the hints, with -1 for a size that contents decide."""
    function = call.function
    if call.name.endswith("_") and not call.name.endswith("__"):
        function = getattr(paddle, call.name.rpartition(".")[2][:-1], function)
    with restored_random_state(), static_program():
        placeholders = {
            value: paddle.static.data(f"x{i}", [*map(hint, value.meta.shape)], value.meta.dtype)
            for i, value in enumerate(distinct_inputs(call))
        }
        args, kwargs = map_leaves(
            lambda leaf: placeholders[leaf] if isinstance(leaf, Value) else hint(leaf),
            (call.args, call.kwargs),
        )
        result = function(*args, **kwargs)
        return [tuple(leaf.shape) for leaf in leaves(result) if hasattr(leaf, "shape")]
