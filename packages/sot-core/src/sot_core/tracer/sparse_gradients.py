"""The gradient of a table that is only read through ``embedding(sparse=True)``."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import paddle

from sot_core.ops.rules.table import own_name
from sot_core.sir import sparse, tapes
from sot_core.sir.graph import Statement, Value
from sot_core.tracer.folding import to_value
from sot_core.tracer.recorder import Unfetched
from sot_core.tracer.values import Tensor, Variable, new_list, unsupported

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

_EMBEDDING = "paddle.nn.functional.embedding"
Part = tuple[Tensor, Tensor]
"""Rows and values."""


class SparseGradient(Unfetched):
    """Only an optimizer's kernel takes it. For all else, its backward pass is made for real."""

    __slots__ = ("earlier", "parts")
    cls = property(lambda self: paddle.Tensor, lambda self, _: None)

    def __init__(self, t: Tracer, earlier: Any, parts: Sequence[Part] = ()) -> None:
        """``earlier`` is the real gradient that the segment began with, or ``None``."""
        super().__init__(parts[0][1] if parts else earlier, t.step - 1, is_float=False)
        self.earlier, self.parts = earlier, list(parts)
        if not parts:
            self.source, self.real = earlier.source, earlier.real

    def tensors(self, t: Tracer) -> Part:
        parts = list(self.parts)
        if self.earlier:
            real, source = self.earlier.real, self.earlier.source
            rows, values = (
                t.look(t.read(read(real), source.apply(read)))
                for read in (sparse.rows_of, sparse.values_of)
            )
            if not (isinstance(rows, Tensor) and isinstance(values, Tensor)):
                raise unsupported("this sparse gradient")
            parts.insert(0, (rows, values))
        if len(parts) == 1:
            return parts[0]
        rows, values = (_record(t, "concat", new_list(*column)) for column in zip(*parts))
        return rows, values


class Lookups:
    """The sparse look-ups on a tape. Their results become the backward pass's targets."""

    def __init__(self, t: Tracer, tape: tapes.Tape) -> None:
        self._t = t
        self.statements: dict[Statement, tuple[Value, Value, Any]] = {
            each: found for each in tape.statements if (found := _sparse_arguments(each))
        }
        self.tables = {t.recorder.aliases.tensor(each[1]) for each in self.statements.values()}
        """By their first names."""
        self._tape = tape

    def are_alone(self) -> bool:
        """Whether the tables are inputs that get no other gradient, and the rows stay unchanged."""
        recorder = self._t.recorder
        tensor, results = recorder.aliases.tensor, {each.result for each in self.statements}
        others = [each for each in self._tape.statements if each not in self.statements]
        read = {tensor(value) for each in others for value in each.inputs}
        first = recorder.statements.index(next(iter(self.statements)))
        changed = {v.storage for each in recorder.statements[first:] for v in each.mutates}
        kept = results | {ids.storage for ids, _, _ in self.statements.values()}
        is_plain = self.tables <= recorder.inputs.keys() and self.tables.isdisjoint(read)
        return is_plain and kept.isdisjoint(changed)

    def detach(self) -> list[Tensor]:
        """Cuts the tables off, and gives the results."""
        for statement, arguments in self.statements.items():
            statement.name, statement.function = own_name(sparse.look_up), sparse.look_up
            statement.args, statement.kwargs = arguments, {}
        return [Tensor(each.result) for each in self.statements]

    def parts(self, gradients: Sequence[Tensor | None]) -> list[tuple[Tensor, Part]]:
        """Each look-up's table, with its part of that table's gradient."""
        t, found = self._t, []
        for (ids, table, _), gradient in zip(self.statements.values(), gradients):
            if gradient:
                rows = _record(t, "flatten", _record(t, "assign", Tensor(ids)))
                values = _record(t, "reshape", gradient, [-1, table.meta.shape[1]])
                found.append((t.recorder.tensor_of(table), (rows, values)))
        return found


def _sparse_arguments(statement: Statement) -> tuple[Value, Value, Any] | None:
    if statement.name != _EMBEDDING:
        return None
    try:
        bound = inspect.signature(statement.function).bind(*statement.args, **statement.kwargs)
    except TypeError:
        return None
    given = bound.arguments
    if not given.get("sparse") or given.get("max_norm") or given["weight"].meta.stop_gradient:
        return None
    return given["x"], given["weight"], given.get("padding_idx")


def _record(t: Tracer, name: str, *args: Any) -> Tensor:
    recorder = t.recorder
    values = [each if isinstance(each, Variable) else to_value(t, each) for each in args]
    was_enabled, recorder.grad_enabled = recorder.grad_enabled, False
    result = recorder.record(f"paddle.{name}", _OPERATORS[name], values, {})
    recorder.grad_enabled = was_enabled
    assert isinstance(result, Tensor)
    return result


_OPERATORS = {name: getattr(paddle, name) for name in ("assign", "concat", "flatten", "reshape")}
