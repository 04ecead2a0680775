"""Lets a tool run a graph without the program noticing."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np
import paddle

from sot_core.sir.graph import Graph, Value


@contextlib.contextmanager
def rehearse(
    graph: Graph, inputs: Sequence[Any], restored: Container[Value] = ()
) -> Iterator[list[Any]]:
    """The inputs that the caller will see ``restored`` are not copied, but really changed."""
    written = {value.storage for each in graph.statements for value in each.mutates}
    recorded = {
        value.storage
        for each in graph.statements
        if each.grad_enabled and not each.facts.sets_flag
        for value in each.mutates
    }

    def copy(value: Any, real: Any) -> Any:
        if not isinstance(real, paddle.Tensor):
            return real.copy() if isinstance(real, np.ndarray) else real
        assert isinstance(value, Value)
        is_copied = value in written and value not in restored
        tensor = real.detach().clone() if is_copied else real.detach()
        tensor.stop_gradient = value.meta.stop_gradient
        # Autograd records no write to a leaf that needs a gradient.
        return tensor.clone() if value in recorded and not tensor.stop_gradient else tensor

    with paddle.set_grad_enabled(True):
        copies = [copy(value, real) for value, real in zip(graph.inputs, inputs)]
    # Putting the generator back also undoes what other threads have drawn meanwhile.
    may_draw = any(each.is_random or each.is_opaque for each in graph.statements)
    state = paddle.get_rng_state() if may_draw else None
    try:
        with paddle.set_grad_enabled(graph.grad_enabled):
            yield copies
    finally:
        if may_draw:
            paddle.set_rng_state(state)
