"""Turns the operations of a saved program into SIR. ``control.py`` adds branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import paddle
from paddle import _C_ops

from sot_compiler.ir import symbols
from sot_compiler.ir.symbols import Expr, Symbol, symbols_in
from sot_core import settings
from sot_core.errors import BreakGraphError
from sot_core.ops.rules import rule_for
from sot_core.ops.shapes import Contents, infer, operator_name, selecting
from sot_core.reasons import (
    BreakGraphReasonBase,
    DataDependencyControlFlowBreak,
    DataDependencyDynamicShapeBreak,
    DataDependencyOperationBreak,
    InferMetaBreak,
    Location,
    UnsupportedOperationBreak,
    UnsupportedPaddleAPIBreak,
)
from sot_core.saved.interpreter import Held, Interpreter
from sot_core.saved.operations import Block, Operation, SavedProgram
from sot_core.signals import is_from_signal
from sot_core.sir.graph import Meta, Statement, Value, leaves
from sot_core.sir.selections import SIZED, sized

NewSymbol = Callable[[int, int], Symbol]
"""Gives a size that only running the graph tells, from a hint and a minimum."""


class SirEmitter(Interpreter):
    """Its slots hold SIR's values. It raises ``BreakGraphError`` at what a graph cannot hold.

    Without ``new_symbol``, no size may depend on data. Call it inside ``symbols.recording()``.
    """

    def __init__(
        self,
        program: SavedProgram,
        contents: Contents,
        new_symbol: NewSymbol | None,
        *,
        trains: bool,
        grad_enabled: bool,
    ) -> None:
        super().__init__(program, trains=trains)
        self.statements: list[Statement] = []
        self.contents, self.grad_enabled, self._new_symbol = contents, grad_enabled, new_symbol
        self._number = 0
        self._measured_by: dict[str, Statement | None] = {}
        """``None`` for the size of a loop's state, while its body is being recorded."""
        self._counts: dict[Value, Symbol] = {}
        """Of the true elements of masks, so that what one mask selects has one size."""

    @property
    def may_measure(self) -> bool:
        return self._new_symbol is not None

    def new_symbol(self, hint: int, minimum: int = 0) -> Symbol:
        assert self._new_symbol
        symbol = self._new_symbol(max(hint, 2), minimum)
        self._measured_by[symbol.name] = None
        return symbol

    def apply(self, operation: Operation, held: Held) -> None:
        self._number = operation.number
        assumed: Mapping[str, Expr] = {}
        try:
            with symbols.recording() as assumed:
                super().apply(operation, held)
            for condition in assumed.values():
                self._rely_on(condition, operation.name)
        except Exception as error:
            if is_from_signal(error):
                raise
            reason = _reason_for(error)
            place = Location(self.program.filename, operation.number, operation.name)
            reason.location = reason.location or place
            raise BreakGraphError(reason) from None

    def _rely_on(self, condition: Expr, name: str) -> None:
        """Guards can check the sizes of inputs. For the others, the graph has to."""
        every = {each.name: each for each in symbols_in(condition)}
        measured = {name: each for name, each in every.items() if name in self._measured_by}
        if not measured:
            return symbols.assume(condition)
        expected = [condition]
        if len(every) > 1:
            least = symbols.least_sufficient(condition, [*measured.values()])
            expected = [each >= least for each in measured.values()] if least else []
        statements = [self._measured_by[name] for name in measured]
        if not expected or condition.op == "eq" or None in statements:
            message = f"{name} needs {condition}, of a size that depends on data"
            raise BreakGraphError(DataDependencyDynamicShapeBreak(message))
        for statement, each in zip(statements, expected):
            assert statement
            if isinstance(each, Expr) and each.text not in map(repr, statement.expects):
                statement.expects += (each,)
        return None

    def evaluate(self, operation: Operation, *arguments: Any) -> Any:
        if operation.name == "slice" and operation.function is _C_ops.slice:
            x, axes, starts, _, _, dropped = arguments
            if item := self._subscript(x, axes, starts, dropped):
                return self.call(paddle.Tensor.__getitem__, x, item)
        if operation.function is _C_ops.set_value_with_tensor:
            x, value, starts, _, _, axes, dropped, added = arguments
            if not added and (item := self._subscript(x, axes, starts, dropped)):
                copy = self.call(_C_ops.assign, x)
                self.call(paddle.Tensor.__setitem__, copy, item, value)
                return copy
        return super().evaluate(operation, *arguments)

    def _subscript(self, x: Value, axes: list[int], starts: Any, dropped: list[int]) -> Any:
        """For ``x[:, i]``, saved as a slice from ``i`` to ``i + 1`` that drops its axis."""
        is_computed = isinstance(starts, Value) and self.contents.of(starts) is None
        if not is_computed or len(axes) != 1 or dropped != axes:
            return None
        axis = axes[0] % len(x.meta.shape)
        return (*[slice(None)] * axis, self.call(_C_ops.reshape, starts, []))

    def as_attribute(self, tensor: Any) -> Any:
        return tensor  # Inference puts numbers in its place, if it can know them.

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        name = operator_name(function)
        if name is None or not (rule_for(name) or _has_constant_sizes(arguments)):
            reason = UnsupportedPaddleAPIBreak(f"{function.__name__} has no rule")
            reason.hint = "Paddle runs this operator, between the compiled parts."
            raise BreakGraphError(reason)
        how: Any = {"grad_enabled": self.grad_enabled}
        try:
            statement = infer(name, function, arguments, {}, contents=self.contents, **how)
        except BreakGraphError as error:
            statement = Statement(name, function, arguments, {}, **how)
            is_by_data = isinstance(error.reason, DataDependencyDynamicShapeBreak)
            if not (is_by_data and self.may_measure and self._is_selection(statement)):
                raise
        return self.append(statement)

    def _is_selection(self, call: Statement) -> bool:
        """If so, the call has been given its results."""
        if (selector := selecting.selector_of(call)) is None:
            return False
        is_mask = selecting.counts_a_mask(call, selector) and not self.contents.open_branches
        count = self._counts.get(selector) if is_mask else None
        if count is None:
            count = self.new_symbol(selecting.likely_count(call, selector))
        if not selecting.infer_selection(call, count):
            return False
        if is_mask:
            self._counts[selector] = count
        return True

    def append(self, statement: Statement) -> Any:
        statement.filename, statement.lineno = self.program.filename, self._number
        self.statements.append(statement)
        self.contents.note(statement)
        for symbol in statement.measures:
            self._measured_by[symbol.name] = self._measured_by[symbol.name] or statement
        return statement.result

    def require(self, condition: Value) -> None:
        """Has the graph fail unless the condition holds, so that the program is run otherwise."""
        if not self.may_measure or self.contents.of(condition) is not None:
            return super().require(condition)
        count = self.call(_C_ops.cast, self.call(_C_ops.all, condition, [], False), paddle.int64)
        one = self.new_symbol(1, 1)
        empty = Value(Meta((one, 0), "bool"))
        expects = (Expr("ge", (one, 1), True),)
        how: Any = {"is_fallible": True, "measures": (one,), "expects": expects}
        self.append(Statement(SIZED, sized, (count,), {}, empty, self.grad_enabled, **how))
        return None

    def loop(self, body: Block, condition: Any, carried: list[Any], operands: list[Any]) -> Any:
        raise BreakGraphError(DataDependencyControlFlowBreak("a loop needs a tensor's value"))

    def truth(self, tensor: Any) -> bool:
        if self.contents.of(tensor) is None:
            raise BreakGraphError(DataDependencyControlFlowBreak("a test needs a tensor's value"))
        return super().truth(tensor)

    def elements(self, tensor: Any) -> Any:
        if (known := self.contents.of(tensor)) is None:
            raise BreakGraphError(DataDependencyOperationBreak("an index needs a tensor's value"))
        return known

    def stops_gradient(self, tensor: Any) -> bool:
        return bool(tensor.meta.stop_gradient)

    def shape(self, tensor: Any) -> Sequence[Any]:
        return tuple(tensor.meta.shape)


def _reason_for(error: Exception) -> BreakGraphReasonBase:
    if isinstance(error, BreakGraphError):
        return error.reason
    if isinstance(error, (IndexError, ValueError)):
        return InferMetaBreak(str(error))
    if settings.STRICT_MODE.get():
        raise error
    return UnsupportedOperationBreak(f"the translator failed: {error!r}")


def _has_constant_sizes(arguments: Sequence[Any]) -> bool:
    """An operator without a rule needs that, and would fix a free size."""
    shapes = tuple(leaf.meta.shape for leaf in leaves(arguments) if isinstance(leaf, Value))
    return not symbols.has_symbols(shapes)
