"""Writes a graph's statements into Paddle's current static program, PIR or legacy.

The ``paddle`` backend and ``sot_export`` both build their programs this way.
"""

from __future__ import annotations

import math
import types
from collections.abc import Callable, Sequence
from typing import Any

import paddle

from sot_compiler.ir.symbols import Expr, symbols_in
from sot_core.backends.static import legacy
from sot_core.errors import StaticModeError
from sot_core.ops.shapes.probe import summary
from sot_core.sir.graph import Graph, Statement, Value, leaves, map_leaves

_METHOD = "paddle.Tensor."


def write_static(graph: Graph, inputs: Sequence[Any]) -> list[Any]:
    """Adds the graph to the static program that is being built, and gives its outputs there.

    ``inputs`` has a value of that program, or a number, for each of the graph's inputs.
    Raises ``StaticModeError`` at a statement that static mode cannot express.
    """
    writer = Writer(graph, inputs)
    for statement in graph.statements:
        writer.add(statement)
    return [writer.read(value) for value in graph.outputs]


class Writer:
    def __init__(self, graph: Graph, inputs: Sequence[Any]) -> None:
        pairs = list(zip(graph.inputs, inputs))
        self.values = {value: each for value, each in pairs if isinstance(value, Value)}
        self._symbols = {value.name: each for value, each in pairs if isinstance(value, Expr)}
        self._sizes = {name: (inputs[i], axis) for name, (i, axis) in graph.size_symbols().items()}
        self._stale: dict[Value, Statement] = {}
        """Views that a write has changed. A static program has no views."""

    def add(self, statement: Statement) -> None:
        if statement.is_opaque and not statement.outputs:
            return
        if statement.facts.sets_flag:
            self.values |= {new: self.read(old) for old, new in statement.updates}
            return
        args, kwargs = map_leaves(self.read, (statement.args, statement.kwargs))
        try:
            result = self._call(statement, args, kwargs)
        except Exception as error:
            problem = f"Paddle cannot put {statement.name} in a static program: {summary(error)}"
            raise StaticModeError(problem, statement) from error
        for written in statement.mutates[:1]:
            self._write(statement, written, result)
        results = zip(leaves(statement.result), leaves(result))
        self.values |= {value: each for value, each in results if isinstance(value, Value)}
        self.values |= {new: self.values[old] for old, new in statement.updates}

    def read(self, leaf: Any) -> Any:
        if isinstance(leaf, Expr):
            symbols = {each.name: self._symbol(each.name) for each in symbols_in(leaf)}
            return eval(leaf.text, dict(_ON_SIZES), symbols)
        if isinstance(leaf, Value) and leaf in self._stale:
            problem = "this write also changes a view, which a static program cannot express"
            raise StaticModeError(problem, self._stale[leaf])
        return self.values[leaf] if isinstance(leaf, Value) else leaf

    def _symbol(self, name: str) -> Any:
        if name not in self._symbols:
            tensor, axis = self._sizes[name]
            self._symbols[name] = paddle.shape(tensor).astype("int64")[axis]
        return self._symbols[name]

    def _write(self, statement: Statement, written: Value, contents: Any) -> None:
        before = self.values[written]
        for value, each in self.values.items():
            if value is written or (each is before and value.storage is written.storage):
                self.values[value] = contents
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
        if name in _IDENTITIES or statement.facts.detaches:
            return paddle.assign(args[0])
        if name == "__truediv__" and type(args[1]) in (int, float) and args[1]:
            return args[0] * (1 / args[1])  # Eager rounds so, which a later floor() can show.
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
        if statement.facts.is_kernel and not paddle.framework.in_pir_mode():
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
