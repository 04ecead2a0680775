"""Builds a graph again in Paddle's static mode, PIR or legacy as the process is set."""

from __future__ import annotations

import contextlib
import math
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.autograd.backward_utils import ValueDict
from paddle.base import framework, unique_name

from sot_core import Expr, Statement, Value, leaves, map_leaves
from sot_export import legacy
from sot_export.capture import Axis, Call, tensors_in
from sot_export.errors import error_at, summary
from sot_export.source import symbol_names

_METHOD = "paddle.Tensor."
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
    place = paddle.CPUPlace()
    with _new_program() as (program, scope):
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
        builder = _Builder(call, [known.get(id(real), real) for real in call.inputs])
        for statement in call.graph.statements:
            builder.add(statement)
        # Copies, since Paddle cannot fetch an input, nor one result twice.
        results = [
            paddle.assign(known[id(real)] if value is None else builder.read(value))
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


@contextlib.contextmanager
def _new_program() -> Iterator[tuple[Any, Any]]:
    """Static mode, with a program and a scope that the user's own never meet."""
    scope = paddle.static.Scope()
    with warnings.catch_warnings(), framework._dygraph_guard(None), unique_name.guard():
        warnings.simplefilter("ignore")
        program, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.scope_guard(scope), paddle.static.program_guard(program, startup):
            yield program, scope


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


class _Builder:
    def __init__(self, call: Call, inputs: Sequence[Any]) -> None:
        graph = call.graph
        pairs = list(zip(graph.inputs, inputs))
        self._values = {value: each for value, each in pairs if isinstance(value, Value)}
        self._symbols = {value.name: each for value, each in pairs if isinstance(value, Expr)}
        self._sizes = {name: (inputs[i], axis) for name, (i, axis) in graph.size_symbols().items()}
        arguments = {id(real) for real in tensors_in(call.args)}
        self._state = {
            value
            for value, real in zip(graph.inputs, call.inputs)
            if isinstance(value, Value) and id(real) not in arguments
        }
        self._stale: dict[Value, Statement] = {}
        """Views that a write has changed. A static program has no views."""

    def add(self, statement: Statement) -> None:
        if statement.is_opaque and not statement.outputs:
            return
        if statement.facts.sets_flag:
            self._values |= {new: self.read(old) for old, new in statement.updates}
            return
        for value in statement.mutates:
            if value.storage in self._state:
                problem = f"{statement.name} changes {value.storage.origin}"
                raise error_at(statement, f"{problem}, and a saved model has no state. Try eval().")
        args, kwargs = map_leaves(self.read, (statement.args, statement.kwargs))
        try:
            result = self._call(statement, args, kwargs)
        except Exception as error:
            problem = f"Paddle cannot put {statement.name} in a static program: {summary(error)}"
            raise error_at(statement, problem) from error
        for written in statement.mutates[:1]:
            self._write(statement, written, result)
        results = zip(leaves(statement.result), leaves(result))
        self._values |= {value: each for value, each in results if isinstance(value, Value)}
        self._values |= {new: self._values[old] for old, new in statement.updates}

    def read(self, leaf: Any) -> Any:
        if isinstance(leaf, Expr):
            return eval(
                leaf.text, dict(_ON_SIZES), {n: self._symbol(n) for n in symbol_names(leaf)}
            )
        if isinstance(leaf, Value) and leaf in self._stale:
            problem = "this write also changes a view, which a static program cannot express"
            raise error_at(self._stale[leaf], problem)
        return self._values[leaf] if isinstance(leaf, Value) else leaf

    def _symbol(self, name: str) -> Any:
        if name not in self._symbols:
            tensor, axis = self._sizes[name]
            self._symbols[name] = paddle.shape(tensor).astype("int64")[axis]
        return self._symbols[name]

    def _write(self, statement: Statement, written: Value, contents: Any) -> None:
        before = self._values[written]
        for value, each in self._values.items():
            if value is written or (each is before and value.storage is written.storage):
                self._values[value] = contents
            elif value.storage is written.storage:
                self._stale[value] = statement

    def _call(self, statement: Statement, args: Any, kwargs: dict[str, Any]) -> Any:
        name = statement.name.rpartition(".")[2]
        is_method = statement.name.startswith(_METHOD)
        if name == "__setitem__":
            return paddle.static.setitem(*args)
        if name == "view" and isinstance(statement.args[-1], (list, tuple, int, Expr)):
            return paddle.reshape(args[0], list(leaves(args[1:])))
        if name == "view_as":
            return paddle.reshape(args[0], paddle.shape(args[1]))
        if name == "shape":
            # A legacy program would give int32.
            return paddle.shape(*args, **kwargs).astype(statement.result.meta.dtype)
        if name in _IDENTITIES:
            return paddle.assign(args[0])
        if name.startswith("__") and name != "__getitem__" and len(args) == 2:
            args = args[0], _like(args[1], args[0], statement.args[1])
        if name.endswith("_") and not name.endswith("__"):
            if name in _FILLS:
                return _FILLS[name](*args, **kwargs)
            for module in (paddle, paddle.nn.functional):
                if hasattr(module, name[:-1]):
                    return getattr(module, name[:-1])(*args, **kwargs)
        if is_method:
            return getattr(args[0], _RENAMED.get(name, name))(*args[1:], **kwargs)
        if statement.facts.is_kernel and not framework.in_pir_mode():
            return legacy.stand_in(name)(*args, **kwargs)
        return statement.function(*args, **kwargs)


def _is_static(item: Any) -> bool:
    return isinstance(item, (paddle.pir.Value, paddle.static.Variable))


def _like(operand: Any, tensor: Any, original: Any) -> Any:
    """A size is a tensor here, but must combine with others as the Python number did."""
    if not (isinstance(original, Expr) and _is_static(operand)):
        return operand
    keeps_dtype = paddle.is_floating_point(tensor) or type(original.hint) is int
    return operand.astype(tensor.dtype if keeps_dtype else paddle.get_default_dtype())


def _on_sizes(plain: Callable[..., Any], operator: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*numbers: Any) -> Any:
        sample = next(filter(_is_static, numbers), None)
        if sample is None:
            return plain(*numbers)
        return operator(*(n if _is_static(n) else paddle.full_like(sample, n) for n in numbers))

    return apply


def _real_function(name: str, dtype: str = "float64") -> Callable[..., Any]:
    def operator(number: Any) -> Any:
        return getattr(paddle, name)(number.astype("float64")).astype(dtype)

    return _on_sizes(getattr(math, name), operator)


_IDENTITIES = ("clone", "contiguous", "cpu", "detach")
_RENAMED = {"__abs__": "abs", "__div__": "__truediv__", "__rdiv__": "__rtruediv__"}
_FILLS: dict[str, Callable[..., Any]] = {
    "zero_": lambda x: paddle.zeros_like(x),
    "fill_": lambda x, value: paddle.full_like(x, value),
}
_ON_SIZES = {
    "min": _on_sizes(min, paddle.minimum),
    "max": _on_sizes(max, paddle.maximum),
    "abs": _on_sizes(abs, paddle.abs),
    "int": _on_sizes(int, lambda number: number.astype("int64")),
    "float": _on_sizes(float, lambda number: number.astype("float64")),
    "math": types.SimpleNamespace(
        **{name: _real_function(name) for name in ("sqrt", "exp", "log", "log2", "sin", "cos")},
        **{name: _real_function(name, "int64") for name in ("ceil", "floor", "trunc")},
    ),
}
"""What the text of a symbolic number may call, for sizes that are tensors."""
