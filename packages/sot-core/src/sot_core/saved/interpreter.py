"""Runs a saved program with eager kernels. Subclasses record it, or run it as compiled code."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import _C_ops

from sot_core.saved.operations import Block, Kind, Operation, SavedProgram, Slot
from sot_core.sir.graph import map_leaves

Held = MutableMapping[Slot, Any]
"""What each slot holds."""


class Interpreter:
    """With ``trains``, gradients flow wherever the program lets them."""

    def __init__(self, program: SavedProgram, *, trains: bool = False) -> None:
        self.program, self.trains = program, trains

    def __call__(self, inputs: Sequence[Any], weights: Sequence[Any]) -> list[Any]:
        """The outputs. Inputs and weights that the program writes to are changed last."""
        return self.run_program([*inputs, *weights, *self.program.constants])

    def run_program(self, given: Sequence[Any]) -> list[Any]:
        program = self.program
        arguments = [
            self.detach(tensor) if self.trains and slot.stop_gradient else tensor
            for slot, tensor in zip(program.inputs, given)
        ]
        results = self.run(program.body, [*arguments, *given[len(arguments) :]])
        outputs, contents = results[: len(program.outputs)], results[len(program.outputs) :]
        for place, new in zip(program.written, contents):
            self.call(paddle.assign, self.detach(new), given[place])
        return outputs

    def run(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        held = dict(zip(block.parameters, arguments))
        for index in range(len(block.operations)):
            self.step(block, index, held)
        return [held[slot] for slot in block.yields]

    def step(self, block: Block, index: int, held: Held) -> None:
        """Runs one operation, and lets go of what nothing reads later."""
        operation = block.operations[index]
        self.apply(operation, held)
        for slot in (*operation.reads, *operation.assigns):
            if block.last_uses[slot] == index:
                held.pop(slot, None)

    def apply(self, operation: Operation, held: Held) -> None:
        arguments = map_leaves(lambda x: held[x] if type(x) is Slot else x, operation.arguments)
        _assign(held, operation.results, self.evaluate(operation, *arguments))
        if self.trains:
            for slot in operation.detached:
                held[slot] = self.detach(held[slot])

    def evaluate(self, operation: Operation, *arguments: Any) -> Any:
        kind = operation.kind
        if kind is Kind.CALL:
            given = [*arguments]
            for place in operation.attributes:
                given[place] = self.as_attribute(given[place])
            return self.call(operation.function, *given)
        if kind is Kind.MOVE:
            return arguments[0]
        if kind is Kind.ITEM:
            return arguments[0][arguments[1]]
        if kind is Kind.SELECT:
            return self.select(*arguments)
        if kind is Kind.ARRAY:
            return operation.function(self, *arguments)
        if kind is Kind.BRANCH:
            return self.branch(operation.blocks, *arguments)
        if kind is Kind.LOOP:
            return self.loop(operation.blocks[0], *arguments)
        return self.require(arguments[0])

    def require(self, condition: Any) -> None:
        if not self.truth(condition):
            raise ValueError("an assertion of the saved program does not hold")

    def select(self, choice: Any, options: Sequence[Any]) -> Any:
        return options[self.integer(choice)]

    def branch(self, sides: Sequence[Block], condition: Any, operands: list[Any]) -> list[Any]:
        return self.run(sides[0 if self.truth(condition) else 1], operands)

    def loop(self, body: Block, condition: Any, carried: list[Any], operands: list[Any]) -> Any:
        while self.truth(condition):
            condition, *carried = self.run(body, [*carried, *operands])
        return carried

    def as_attribute(self, tensor: Any) -> Any:
        """Eager kernels fail on some tensors of integers where they take the integers."""
        if tensor.dtype not in (paddle.int32, paddle.int64) or len(tensor.shape) > 1:
            return tensor
        numbers = tensor.numpy().ravel().tolist()
        return numbers[0] if len(numbers) == 1 else numbers

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)

    def detach(self, tensor: Any) -> Any:
        is_live = tensor is not None and not self.stops_gradient(tensor)
        return (
            self.call(_C_ops.assign, self.call(paddle.Tensor.detach, tensor)) if is_live else tensor
        )

    def stops_gradient(self, tensor: Any) -> bool:
        return bool(tensor.stop_gradient)

    def shape(self, tensor: Any) -> Sequence[Any]:
        return tuple(tensor.shape)

    def elements(self, tensor: Any) -> Any:
        return tensor.numpy()

    def truth(self, tensor: Any) -> bool:
        return all(self.elements(tensor).flat)

    def integer(self, given: Any) -> int:
        """Of a tensor, a list or a number."""
        numbers = np.array(given) if isinstance(given, (int, list)) else self.elements(given)
        return int(numbers.flat[0])


def _assign(held: Held, targets: Any, results: Any) -> None:
    if isinstance(targets, list):
        for target, result in zip(targets, results):
            held[target] = result
    elif targets is not None:
        held[targets] = results
