"""Writes statements into one of Paddle's static programs, PIR or legacy, and runs it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import paddle

from sot_core.backends.static.mode import exclusive_static_mode, static_program
from sot_core.ops.dtypes import dtype_name
from sot_core.ops.shapes.probe import silenced_warnings
from sot_core.sir.graph import Graph, Statement, Value, leaves, map_leaves

_FLAGS_TO_CLEAR = (
    # This pass writes through views and detach(), into the caller's tensors.
    "FLAGS_pir_apply_inplace_pass",
    # This one makes equal outputs share their storage.
    "FLAGS_enable_cse_in_dy2st",
)


class Program:
    """Its outputs have Paddle's own autograd node, which is good for one plain backward pass."""

    def __init__(self, graph: Graph, examples: Sequence[Any]) -> None:
        def write(placeholders: Sequence[Any]) -> list[Any]:
            known: dict[Any, Any] = dict(zip(graph.inputs, placeholders))
            for statement in graph.statements:
                _append(statement, known)
            return [known[value] for value in graph.outputs]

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
    try:
        with static_program():
            known = {
                value: paddle.static.data(f"x{i}", value.meta.shape, value.meta.dtype)
                for i, value in enumerate(dict.fromkeys(statement.inputs))
            }
            _append(statement, known)
    except Exception:
        return False
    return True


def _append(statement: Statement, known: dict[Value, Any]) -> None:
    if all(value in statement.returns_argument for value in statement.outputs):
        known.update({new: known[old] for new, old in statement.returns_argument.items()})
        return
    args, kwargs = map_leaves(
        lambda leaf: known[leaf] if isinstance(leaf, Value) else leaf,
        (statement.args, statement.kwargs),
    )
    owner, _, name = statement.name.rpartition(".")
    if statement.facts.detaches:
        result = args[0]
    elif name == "__truediv__" and type(args[1]) in (int, float):
        result = args[0] * (1 / args[1])  # Eager rounds so, which a later floor() can show.
    elif owner == "paddle.Tensor":
        result = getattr(args[0], name)(*args[1:], **kwargs)
    elif "_C_ops" in owner and not paddle.framework.in_pir_mode():
        raise NotImplementedError("legacy programs have no such operators")
    else:
        result = statement.function(*args, **kwargs)

    for value, made in zip(leaves(statement.result), leaves(result)):
        if not isinstance(value, Value):
            continue
        if any(made is known[argument] for argument in statement.inputs):
            made = paddle.assign(made)
        if (tuple(made.shape), dtype_name(made.dtype)) != value.meta[:2]:
            raise TypeError(f"static mode does not give {statement.name} the type {value.meta}")
        made.stop_gradient = value.meta.stop_gradient
        known[value] = made
