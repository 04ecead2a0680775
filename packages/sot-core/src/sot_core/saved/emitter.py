"""Turns the operations of a saved program into SIR."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from sot_compiler.ir.symbols import symbols_in
from sot_core.errors import BreakGraphError
from sot_core.ops.rules import rule_for
from sot_core.ops.shapes import Contents, infer, operator_name
from sot_core.reasons import (
    DataDependencyControlFlowBreak,
    DataDependencyOperationBreak,
    InferMetaBreak,
    Location,
    UnsupportedPaddleAPIBreak,
)
from sot_core.saved.interpreter import Held, Interpreter
from sot_core.saved.operations import Block, Operation, SavedProgram
from sot_core.sir.graph import Statement, Value, leaves


class Emitter(Interpreter):
    """Its slots hold SIR's values. It raises ``BreakGraphError`` at what a graph cannot hold.

    Call it inside ``symbols.recording()``.
    """

    def __init__(
        self, program: SavedProgram, contents: Contents, *, trains: bool, grad_enabled: bool
    ) -> None:
        super().__init__(program, trains=trains)
        self.statements: list[Statement] = []
        self._contents, self._grad_enabled = contents, grad_enabled
        self._number = 0

    def apply(self, operation: Operation, held: Held) -> None:
        self._number = operation.number
        try:
            try:
                super().apply(operation, held)
            except (IndexError, ValueError) as error:
                raise BreakGraphError(InferMetaBreak(str(error))) from None
        except BreakGraphError as error:
            place = Location(self.program.filename, operation.number, operation.name)
            error.reason.location = error.reason.location or place
            raise

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        name = operator_name(function)
        if name is None or not (rule_for(name) or self._may_pin(arguments)):
            reason = UnsupportedPaddleAPIBreak(f"{function.__name__} has no rule")
            reason.hint = "Paddle runs this operator, between the compiled parts."
            raise BreakGraphError(reason)
        statement = infer(
            name, function, arguments, {}, grad_enabled=self._grad_enabled, contents=self._contents
        )
        return self._append(statement)

    def _may_pin(self, arguments: Sequence[Any]) -> bool:
        """An operator without a rule needs constant sizes, which free ones must not become."""
        shapes = tuple(leaf.meta.shape for leaf in leaves(arguments) if isinstance(leaf, Value))
        return not any(True for _ in symbols_in(shapes))

    def _append(self, statement: Statement) -> Any:
        statement.filename, statement.lineno = self.program.filename, self._number
        self.statements.append(statement)
        self._contents.note(statement)
        return statement.result

    def loop(self, body: Block, condition: Any, carried: list[Any], operands: list[Any]) -> Any:
        raise BreakGraphError(DataDependencyControlFlowBreak("a loop needs a tensor's value"))

    def truth(self, tensor: Any) -> bool:
        if self._contents.of(tensor) is None:
            raise BreakGraphError(DataDependencyControlFlowBreak("a test needs a tensor's value"))
        return super().truth(tensor)

    def elements(self, tensor: Any) -> Any:
        if (known := self._contents.of(tensor)) is None:
            raise BreakGraphError(DataDependencyOperationBreak("an index needs a tensor's value"))
        return known

    def stops_gradient(self, tensor: Any) -> bool:
        return bool(tensor.meta.stop_gradient)

    def shape(self, tensor: Any) -> Sequence[Any]:
        return tuple(tensor.meta.shape)
