"""Saves a call as a static program with its weights, PIR or legacy as the process is set."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.autograd.backward_utils import ValueDict
from paddle.base import unique_name

from sot_core import StaticModeError, Value, static_program, write_static
from sot_export.capture import Axis, Call, tensors_in
from sot_export.errors import error_at

_ONEDNN_OPERATORS = (
    "add", "subtract", "multiply", "divide", "scale", "cast", "relu", "sigmoid", "tanh", "softmax",
    "reshape", "transpose", "squeeze", "flatten",
)  # fmt: skip


def save_program(call: Call, names: Sequence[str], axes: Sequence[Axis], prefix: Path) -> None:
    """Writes the program and its weights. Every tensor that is no argument is a weight."""
    feeds = {id(real): real for real in tensors_in(call.args)}
    given = [*call.inputs, *(r for r, value in zip(call.results, call.outputs) if value is None)]
    weights = {id(real): real for real in tensors_in(given) if id(real) not in feeds}
    arrays = {key: real.numpy() for key, real in weights.items()}
    free = {(id(call.args[index]), axis) for index, axis in axes}
    _refuse_changed_weights(call)
    place, scope = paddle.CPUPlace(), paddle.static.Scope()
    with static_program() as program, paddle.static.scope_guard(scope):
        known = {}
        for name, (key, real) in zip(names, feeds.items()):
            shape = [-1 if (key, axis) in free else size for axis, size in enumerate(real.shape)]
            known[key] = paddle.static.data(name, shape, real.dtype)

        def weight(array: Any, dtype: Any) -> Any:
            name = unique_name.generate("weight")
            scope.var(name).get_tensor().set(array, place)
            zeros = paddle.nn.initializer.Constant(0)
            return paddle.static.create_parameter(
                list(array.shape), dtype, name, default_initializer=zeros
            )

        known |= {key: weight(arrays[key], real.dtype) for key, real in weights.items()}
        computed = _write(call, [known.get(id(real), real) for real in call.inputs])
        # Copies, since Paddle cannot fetch an input, nor one result twice.
        results = [
            paddle.assign(known[id(real)] if value is None else computed[value])
            for real, value in zip(call.results, call.outputs)
        ]
        if not weights:
            # Paddle would write no file of weights, and Paddle Inference asks for one.
            zero = weight(np.zeros([], "float32"), "float32")
            results[0] = paddle.where(zero == 0, results[0], results[0])
        if isinstance(program, paddle.pir.Program):
            _protect_shared_values(program)
        paddle.static.save_inference_model(
            str(prefix),
            [known[key] for key in feeds],
            results,
            paddle.static.Executor(place),
            program=program,
            # Pruning refuses an unused input, and a clipped legacy program may not load again.
            skip_prune_program=True,
            clip_extra=False,
        )


def _refuse_changed_weights(call: Call) -> None:
    arguments = {id(real) for real in tensors_in(call.args)}
    weights = {
        value
        for value, real in zip(call.graph.inputs, call.inputs)
        if isinstance(value, Value) and id(real) not in arguments
    }
    for statement in call.graph.statements:
        if statement.facts.sets_flag or (statement.is_opaque and not statement.outputs):
            continue
        for value in statement.mutates:
            if value.storage in weights:
                problem = f"{statement.name} changes {value.storage.origin}"
                raise error_at(statement, f"{problem}, and a saved model has no state. Try eval().")


def _write(call: Call, inputs: Sequence[Any]) -> dict[Value, Any]:
    """Adds the call's graph to the current program, and gives each of its results there."""
    outputs = tuple(value for value in call.outputs if value is not None)
    try:
        written = write_static(dataclasses.replace(call.graph, outputs=outputs), inputs)
    except StaticModeError as error:
        raise error_at(error.statement, str(error)) from error.__cause__
    return dict(zip(outputs, written))


def _protect_shared_values(program: Any) -> None:
    """Copies each value that is still needed after an operator that might overwrite it.

    Paddle Inference 3.3 runs an operator in place after it has changed the input's layout from
    oneDNN's, but that change makes no copy. ``y.pow(2) + y`` then adds the square twice.
    """
    operators = program.global_block().ops
    last_uses, copies = ValueDict(), ValueDict()
    for index, operator in enumerate(operators):
        for source in operator.operands_source():
            last_uses[source] = index
    for index, operator in enumerate(operators):
        name, sources = operator.name().removeprefix("pd_op."), operator.operands_source()
        for position, source in enumerate(sources):
            if source in copies:
                operator.operand(position).set_source(copies[source])
        is_risky = hasattr(paddle._C_ops, f"{name}_") and name not in _ONEDNN_OPERATORS
        first = sources[0] if is_risky and sources else None
        if first is not None and last_uses[first] > index and first.dtype == paddle.float32:
            # Later operators get the copy: two copies of one value would be merged again.
            paddle.pir.set_insertion_point(operator)
            copies[first] = paddle.scale(operator.operand_source(0), 1.0)
    paddle.pir.reset_insertion_point_to_end()
