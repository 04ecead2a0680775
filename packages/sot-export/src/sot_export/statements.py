"""A statement as the line of Python that a person would have written."""

from __future__ import annotations

import keyword
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle

from sot_core import Expr, Statement, Value
from sot_export.errors import error_at
from sot_export.literals import Unwritable, dotted_name, literal

_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "div": "/", "floordiv": "//", "mod": "%",
    "pow": "**", "matmul": "@", "and": "&", "or": "|", "xor": "^",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip
_METHOD = "paddle.Tensor."
_FUNCTIONAL = "paddle.nn.functional"


class StatementWriter:
    def __init__(self, names: Mapping[Value, str], store: Callable[[Any], str]) -> None:
        """``names`` renames values; ``store`` keeps an array, and gives source that loads it."""
        self._names, self._store = names, store

    def lines(self, statement: Statement) -> list[str]:
        try:
            call = self._call(statement)
        except Unwritable as failure:
            raise error_at(statement, _complaint(statement, *failure.args)) from None
        if any(value not in dict(statement.updates).values() for value in statement.outputs):
            call = f"{self._target(statement.result, is_outermost=True)} = {call}"
        return [
            call,
            *(f"{self.source(new)} = {self.source(old)}" for old, new in statement.updates),
        ]

    def source(self, item: Any) -> str:
        return literal(item, self._other)

    def _other(self, item: Any) -> str:
        if isinstance(item, Value):
            return self._names.get(item, item.name)
        if isinstance(item, Expr):
            return item.text
        if type(item) is np.ndarray and not item.dtype.hasobject:
            return self._store(item)
        return dotted_name(item)

    def _call(self, statement: Statement) -> str:
        name, args, kwargs = statement.name, statement.args, statement.kwargs
        if statement.is_opaque and not name.startswith(_METHOD):
            name = dotted_name(statement.function)
        name = _usual_name(name, statement.function)
        if name.startswith(_METHOD) and args and isinstance(args[0], Value):
            method, receiver, args = name[len(_METHOD) :], self.source(args[0]), args[1:]
            if not kwargs and (syntax := self._syntax(method, receiver, args)):
                return syntax
            name = f"{receiver}.{method}"
        parts = [self.source(each) for each in args]
        for key, item in kwargs.items():
            is_plain = key.isascii() and key.isidentifier() and not keyword.iskeyword(key)
            parts.append(
                f"{key}={self.source(item)}" if is_plain else f"**{self.source({key: item})}"
            )
        return f"{name}({', '.join(parts)})"

    def _syntax(self, method: str, receiver: str, args: tuple[Any, ...]) -> str | None:
        """Operators and subscripts, wherever Python is sure to turn them into the same call."""
        if not method.startswith("__"):
            return None
        verb = method.strip("_")
        if verb == "getitem":
            return f"{receiver}[{self._index(args[0])}]"
        if verb == "setitem":
            return f"{receiver}[{self._index(args[0])}] = {self.source(args[1])}"
        if verb == "setattr" and args[0] == "stop_gradient":
            return f"{receiver}.stop_gradient = {self.source(args[1])}"
        if verb == "neg":
            return f"-{receiver}"
        if len(args) != 1:
            return None
        operand = self.source(args[0])
        if verb in _OPERATORS:
            return f"{receiver} {_OPERATORS[verb]} {operand}"
        is_number = type(args[0]) in (int, float) or isinstance(args[0], Expr)
        if verb[0] == "r" and verb[1:] in _OPERATORS and is_number:
            operand = f"({operand})" if operand.startswith("-") else operand
            return f"{operand} {_OPERATORS[verb[1:]]} {receiver}"
        return None

    def _index(self, index: Any) -> str:
        def part(item: Any) -> str:
            if type(item) is not slice:
                return self.source(item)
            ends = [item.start, item.stop]
            if item.step is not None:
                ends.append(item.step)
            return ":".join("" if end is None else self.source(end) for end in ends)

        if type(index) is tuple and index:
            return f"{part(index[0])}," if len(index) == 1 else ", ".join(map(part, index))
        return part(index)

    def _target(self, result: Any, *, is_outermost: bool = False) -> str:
        if not isinstance(result, (list, tuple)):
            return self.source(result) if isinstance(result, Value) else "_"
        targets = ", ".join(map(self._target, result))
        return targets if is_outermost and len(result) > 1 else f"[{targets}]"


def _usual_name(name: str, function: Any) -> str:
    """Only recent releases have aliases such as ``paddle.layer_norm``."""
    last, home = name.rpartition(".")[2], getattr(function, "__module__", None) or ""
    is_alias = (
        home.startswith(_FUNCTIONAL) and getattr(paddle.nn.functional, last, None) is function
    )
    return f"{_FUNCTIONAL}.{last}" if is_alias else name


def _complaint(statement: Statement, culprit: Any) -> str:
    if culprit is statement.function:
        what = f"the function {statement.name}"
    else:
        what = f"{reprlib.repr(culprit)} ({type(culprit).__name__}), given to {statement.name},"
    return f"{what} cannot be written in a file that needs only Paddle and NumPy"
