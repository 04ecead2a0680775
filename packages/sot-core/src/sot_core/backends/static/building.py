"""Builds a run as one of Paddle's static programs, and calls it from eager mode."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import paddle

from sot_core.backends.static.mode import exclusive_static_mode, static_program
from sot_core.backends.static.writer import Writer
from sot_core.ops.dtypes import dtype_name
from sot_core.ops.shapes.probe import silenced_warnings
from sot_core.sir.graph import Graph, Statement, leaves

_FLAGS_TO_CLEAR = (
    # This pass writes through views and detach(), into the caller's tensors.
    "FLAGS_pir_apply_inplace_pass",
    # This one makes equal outputs share their storage.
    "FLAGS_enable_cse_in_dy2st",
)


class StaticFunction:
    """Its outputs have Paddle's own autograd node, which is good for one plain backward pass."""

    def __init__(self, graph: Graph, examples: Sequence[Any]) -> None:
        def write(placeholders: Sequence[Any]) -> list[Any]:
            return _write_exactly(graph, placeholders)

        backend = "CINN" if paddle.is_compiled_with_cinn() else None
        with exact_passes(), silenced_warnings():
            untransformed = paddle.jit.not_to_static(write)
            function = paddle.jit.to_static(untransformed, full_graph=True, backend=backend)
            self._layer = function.get_concrete_program(list(examples))[1]
        self._layer.training = graph.grad_enabled

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        with exact_passes():
            return tuple(leaves(self._layer(inputs)))


@contextlib.contextmanager
def exact_passes() -> Iterator[None]:
    """Paddle reads these flags whenever it prepares a pass, which it does lazily."""
    with exclusive_static_mode():
        previous = paddle.get_flags(list(_FLAGS_TO_CLEAR))
        paddle.set_flags(dict.fromkeys(_FLAGS_TO_CLEAR, False))
        try:
            yield
        finally:
            paddle.set_flags(previous)


def can_build(statement: Statement) -> bool:
    """Whether static mode has the operator, and gives it eager's shapes and dtypes."""
    if statement.facts.is_kernel and not paddle.framework.in_pir_mode():
        return False  # What stands in for it there may differ for other values than the first.
    inputs = tuple(dict.fromkeys(statement.inputs))
    try:
        with static_program():
            placeholders = [
                paddle.static.data(f"x{place}", value.meta.shape, value.meta.dtype)
                for place, value in enumerate(inputs)
            ]
            _write_exactly(Graph(inputs, (statement,), ()), placeholders)
    except Exception:
        return False
    return True


def _write_exactly(graph: Graph, placeholders: Sequence[Any]) -> list[Any]:
    """Each result gets eager's ``stop_gradient``, and must have eager's shape and dtype."""
    writer = Writer(graph, placeholders)
    known = writer.values
    for statement in graph.statements:
        if all(value in statement.returns_argument for value in statement.outputs):
            known.update({new: known[old] for new, old in statement.returns_argument.items()})
            continue
        writer.add(statement)
        for value in statement.outputs:
            if any(known[value] is known[argument] for argument in statement.inputs):
                known[value] = paddle.assign(known[value])
            made = known[value]
            if (tuple(made.shape), dtype_name(made.dtype)) != (value.meta.shape, value.meta.dtype):
                raise TypeError(f"static mode does not give {statement.name} the type {value.meta}")
            made.stop_gradient = value.meta.stop_gradient
    return [known[value] for value in graph.outputs]
