"""A section is as much of a block as one graph can hold, with the sizes for which it is right."""

from __future__ import annotations

import builtins
import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle

from sot_compiler.ir import symbols
from sot_compiler.ir.symbols import Expr, Symbol
from sot_core.errors import BreakGraphError
from sot_core.ops.dtypes import dtype_name
from sot_core.ops.shapes import Contents
from sot_core.ops.shapes.probe import place_of
from sot_core.reasons import (
    BreakGraphReasonBase,
    DataDependencyDynamicShapeBreak,
    DataDependencyOperationBreak,
    InferMetaBreak,
    Location,
)
from sot_core.saved.control import ControlEmitter
from sot_core.saved.operations import Array, Block, SavedProgram, Slot, Stacked
from sot_core.sir.graph import Graph, Meta, Statement, Value, free_symbols, leaves, map_leaves


class SlotItem(NamedTuple):
    """Where a section finds a tensor."""

    slot: Slot
    item: int | None
    """Its index, if the slot holds a list."""

    def of(self, held: Mapping[Slot, Any]) -> Any:
        return held[self.slot] if self.item is None else held[self.slot][self.item]


@dataclasses.dataclass(eq=False)
class Section:
    end: int
    """The index of the first operation that it leaves out."""
    reason: BreakGraphReasonBase | None
    """Why, unless the block ends there."""
    graph: Graph
    operands: dict[Value, SlotItem]
    """All that it has looked at. The graph's inputs are among them."""
    elements: dict[str, tuple[Value, int]]
    """For each symbol that is an element of a small tensor, where it is."""
    assigned: dict[Slot, Any]
    """What slots hold afterwards, in terms of the graph's outputs and the operands."""
    compiled: Any = None
    """A backend's, whose ``run`` does what the graph does."""

    def __post_init__(self) -> None:
        self._varying = [
            (operand, value.meta, getattr(paddle, value.meta.dtype, None))
            for value, operand in self.operands.items()
            if not value.is_weight
        ]
        self.narrow(())

    @property
    def is_rejected(self) -> bool:
        """Whether Paddle refuses the operation at its end, perhaps only for these operands."""
        return isinstance(self.reason, InferMetaBreak)

    def narrow(self, conditions: Sequence[str]) -> None:
        """Adds what a backend has assumed of the sizes."""
        graph = self.graph
        given = {*graph.size_symbols(), *(x.name for x in graph.inputs), "math"}
        names = {text: compile(text, "<guards>", "eval").co_names for text in conditions}
        texts = [each.text for each in graph.assumptions]
        texts += [text for text in conditions if not set(names[text]) - given - set(dir(builtins))]
        self._assumptions = compile(
            " and ".join(dict.fromkeys(texts)) or "True", "<guards>", "eval"
        )

    def arguments(self, held: Mapping[Slot, Any]) -> list[Any] | None:
        """For the graph, if the section is right for these tensors."""
        numbers: dict[str, Any] = {}
        for operand, meta, dtype in self._varying:
            tensor = operand.of(held)
            shape = tensor.shape
            is_alike = (tensor.dtype, tensor.stop_gradient) == (dtype, meta.stop_gradient)
            if not (is_alike and len(shape) == len(meta.shape)):
                return None
            for size, wanted in zip(shape, meta.shape):
                if isinstance(wanted, Symbol):
                    wanted = numbers.setdefault(wanted.name, max(size, 1))
                if size != wanted:
                    return None
        for name, (value, index) in self.elements.items():
            numbers[name] = self.operands[value].of(held).numpy().item(index)
        try:
            if not eval(self._assumptions, {"math": math}, numbers):
                return None
        except (ArithmeticError, ValueError):
            return None
        return [
            self.operands[each].of(held) if isinstance(each, Value) else numbers[each.name]
            for each in self.graph.inputs
        ]

    def finish(self, held: dict[Slot, Any], outputs: Sequence[Any]) -> None:
        made = dict(zip(self.graph.outputs, outputs))

        def real(leaf: Any) -> Any:
            if not isinstance(leaf, Value):
                return leaf
            return made[leaf] if leaf in made else self.operands[leaf].of(held)

        for slot, each in map_leaves(real, self.assigned).items():
            is_stacked = isinstance(each, Stacked)
            held[slot] = Array(paddle.unbind(each.items)[each.skipped :]) if is_stacked else each


@dataclasses.dataclass
class Translator:
    """Makes the section that begins at an operation, for the tensors that are held there."""

    program: SavedProgram
    block: Block
    start: int
    held: Mapping[Slot, Any]
    trains: bool
    grad_enabled: bool
    is_dynamic: bool = True
    may_pin: bool = True
    """Whether an operation may fix a free size. If not, the section ends before it."""
    may_measure: bool = True
    """Whether the graph may have branches, loops and sizes that come from data."""
    is_example: bool = False
    """Whether the tensors are made up, so that their contents must decide nothing."""

    def translate(self) -> Section:
        """A free size of 1 is tried as 2 first, since a symbol would take it for a broadcast."""
        section = self._with_shared_symbols(frees_ones=True)
        if self._has_ones and (section.is_rejected or section.arguments(self.held) is None):
            return self._with_shared_symbols(frees_ones=False)
        return section

    def _with_shared_symbols(self, *, frees_ones: bool) -> Section:
        """Sizes get one symbol once an operator has needed them to be equal."""
        self._frees_ones, self._has_ones = frees_ones, False
        self._joined: dict[str, str] = {}
        while (section := self._attempt()) is None:
            pass
        return section

    def _attempt(self) -> Section | None:
        self._operands: dict[Value, SlotItem] = {}
        self._elements: dict[str, tuple[Value, int]] = {}
        self._symbols: dict[str, Symbol] = {}
        contents = Contents(self._real_input, self._read_input)
        numbers = itertools.count()

        def new_symbol(hint: int, minimum: int) -> Symbol:
            return Symbol(f"u{next(numbers)}", hint, minimum)

        maker = new_symbol if self.may_measure else None
        emitter = ControlEmitter(
            self.program, contents, maker, trains=self.trains, grad_enabled=self.grad_enabled
        )
        values: dict[Slot, Any] = {}
        assigned: dict[Slot, None] = {}
        assumptions: dict[str, Expr] = {}
        end, reason = self.start, None
        for operation in self.block.operations[self.start :]:
            count, after = len(emitter.statements), {}
            try:
                with symbols.recording() as assumed:
                    for slot in operation.reads:
                        if slot not in values:
                            values[slot] = self._open(slot)
                        after[slot] = values[slot]
                    emitter.apply(operation, after)
                self._refuse_pins(assumed, operation.name)
            except BreakGraphError as error:
                reason = error.reason
                place = Location(self.program.filename, operation.number, operation.name)
                reason.location = reason.location or place
                del emitter.statements[count:]
                break
            if self._joins_symbols(assumed):
                return None
            values |= after
            assumptions |= assumed
            assigned |= dict.fromkeys(operation.assigns)
            end += 1
        live = {slot: values[slot] for slot in assigned if self.block.last_uses[slot] >= end}
        graph = self._graph(emitter.statements, live, [*assumptions.values()])
        return Section(end, reason, graph, self._operands, self._elements, live)

    def _open(self, slot: Slot) -> Any:
        real = self.held[slot]
        if isinstance(real, Array):
            raise BreakGraphError(
                DataDependencyOperationBreak("a tensor array may have any length")
            )
        if isinstance(real, list):
            return [self._open_tensor(SlotItem(slot, item)) for item in range(len(real))]
        return real if real is None else self._open_tensor(SlotItem(slot, None))

    def _open_tensor(self, operand: SlotItem) -> Value:
        real, slot, name = operand.of(self.held), operand.slot, f"x{len(self._operands)}"
        if not real._is_initialized() and 0 not in real.shape:
            raise BreakGraphError(DataDependencyOperationBreak("a tensor has no storage"))
        is_weight = slot in self.program.fixed
        declared = slot.shape if len(slot.shape) == len(real.shape) else [None] * len(real.shape)
        shape = tuple(
            size if is_weight or size == fixed else self._free_size(f"{name}_{axis}", size)
            for axis, (size, fixed) in enumerate(zip(real.shape, declared))
        )
        meta = Meta(shape, dtype_name(real.dtype), real.stop_gradient, place_of(real))
        value = Value(meta, name, origin=slot.name, is_weight=is_weight)
        self._operands[value] = operand
        return value

    def _free_size(self, name: str, size: int) -> Any:
        if not (self.is_dynamic and size) or (size == 1 and not self._frees_ones):
            return size
        self._has_ones |= size == 1
        while name in self._joined:
            name = self._joined[name]
        return self._symbols.setdefault(name, Symbol(name, max(size, 2), 1))

    def _joins_symbols(self, assumed: Mapping[str, Expr]) -> bool:
        for condition in assumed.values():
            names = sorted({each.text for each in condition.args if isinstance(each, Symbol)})
            if condition.op == "eq" and len(names) == 2 and self._symbols.keys() >= {*names}:
                self._joined[names[1]] = names[0]
                return True
        return False

    def _refuse_pins(self, assumed: Mapping[str, Expr], name: str) -> None:
        if self.may_pin:
            return
        for condition in assumed.values():
            if condition.op == "eq" and not all(isinstance(x, Expr) for x in condition.args):
                message = f"{name} needs a free size as a constant"
                raise BreakGraphError(DataDependencyDynamicShapeBreak(message))

    def _real_input(self, value: Value) -> Any:
        if value not in self._operands:  # It is a loop's state.
            return None
        real = self._operands[value].of(self.held)
        fits = tuple(real.shape) == tuple(map(symbols.hint, value.meta.shape))
        return real if fits and (value.is_weight or not self.is_example) else None

    def _read_input(self, value: Value) -> Any:
        """A few integers that stand for sizes."""
        if (real := self._real_input(value)) is None:
            return None
        array, numbers = real.numpy(), []
        for index in range(array.size):
            numbers.append(symbol := Symbol(f"{value.name}_at{index}", array.item(index)))
            self._elements[symbol.name] = value, index
        return np.array(numbers, object).reshape(array.shape)

    def _graph(self, statements: list[Statement], live: Any, assumptions: list[Expr]) -> Graph:
        for index, value in enumerate(value for each in statements for value in each.outputs):
            value.name = f"t{index}"
        used = dict.fromkeys(value for each in statements for value in each.inputs)
        results = [x for x in leaves(live) if isinstance(x, Value) and x not in self._operands]
        graph = Graph(
            tuple(value for value in used if value in self._operands),
            tuple(statements),
            tuple(dict.fromkeys(results)),
            self.program.name,
            self.grad_enabled,
            assumptions=tuple(assumptions),
        )
        graph.inputs += tuple(free_symbols(statements, graph.size_symbols()))
        graph.check()
        return graph
