"""What can be learnt of a tensor's contents while a graph is being recorded."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle

from sot_compiler.ir import Unlowerable
from sot_compiler.ir.symbols import hint, specialize, symbols_in
from sot_core.ops.operators import operator_name
from sot_core.ops.shapes.folding import fold
from sot_core.ops.shapes.observing import may_be_sizes
from sot_core.ops.shapes.probe import grad_mode, restored_random_state, silenced_warnings
from sot_core.signals import is_from_signal
from sot_core.sir.graph import Statement, Value, leaves, map_leaves

_LARGEST = 64
_DEEPEST = 40
_DTYPES = ("int32", "int64", "bool", "float32", "float64")


class Contents:
    """``real_input`` gives the tensor or array that a graph's input is in the traced call.

    ``read_input`` gives an input's elements as guarded numbers, which may be symbols.
    """

    def __init__(
        self,
        real_input: Callable[[Value], Any] = lambda value: None,
        read_input: Callable[[Value], Any] = lambda value: None,
    ) -> None:
        self._real_input, self._read_input = real_input, read_input
        self._statements: list[Statement] = []
        self._producers: dict[Value, Statement] = {}
        self._mutated: set[Value] = set()
        self._known: dict[tuple[Value, bool], Any] = {}
        self._inputs_are_intact = True
        self.open_branches = 0
        """While there are any, the statements may be ones that the traced call does not run."""

    def note(self, statement: Statement) -> None:
        self._statements.append(statement)
        for value in statement.outputs:
            self._producers[value] = statement
        if not (statement.mutates or statement.is_opaque):
            return
        written = [value.storage for value in statement.mutates]
        self._mutated.update(written)
        # Inputs may overlap, so a write to any integers among them could reach the others.
        given = [value for value in written if value not in self._producers]
        if statement.is_opaque or any("int" in value.meta.dtype for value in given):
            self._inputs_are_intact = False

    def of(self, value: Value) -> Any:
        """The contents in every call, if they follow from sizes and constants; else ``None``.

        They come as an array that may hold symbolic numbers.
        """
        return self._of(value, False, 0)

    def sizes_in(self, value: Value) -> Any:
        """As ``of``, but the contents may also follow from a few integers that are passed in."""
        found = self.of(value)
        return self._of(value, True, 0) if found is None and self._inputs_are_intact else found

    def _of(self, value: Value, reads_inputs: bool, depth: int) -> Any:
        if value.storage in self._mutated or depth > _DEEPEST or not _is_small(value):
            return None
        if (value, reads_inputs) not in self._known:
            self._known[value, reads_inputs] = self._derive(value, reads_inputs, depth + 1)
        return self._known[value, reads_inputs]

    def _derive(self, value: Value, reads_inputs: bool, depth: int) -> Any:
        statement = self._producers.get(value)
        if statement is None:
            return self._read_input(value) if reads_inputs and may_be_sizes(value) else None
        if not _is_repeatable(statement):
            return None
        with contextlib.suppress(Unlowerable):
            return fold(statement, value, lambda given: self._of(given, reads_inputs, depth))
        # What follows pins every symbol. That suits sizes, but not what may change in each call.
        numbers = leaves((statement.args, statement.kwargs))
        if "float" in value.meta.dtype and any(map(_is_symbolic, numbers)):
            return None
        inputs = {}
        for given in statement.inputs:
            found = self._of(given, False, depth)
            if found is None and reads_inputs:
                found = self._of(given, True, depth)
                found = None if found is None or any(map(_is_symbolic, found.flat)) else found
            if found is None:
                return None
            inputs[given] = found
        return _computed(statement, inputs, value)

    def real(self, wanted: Sequence[Value]) -> list[Any] | None:
        """The tensors of the traced call, or ``None`` if computing them now would leave a trace.

        Whatever is drawn at random is a draw that the program might have made.
        """
        if self.open_branches:
            return None
        statements = self._leading_to(wanted)
        if not all(operator_name(each.function) or each.facts.sets_flag for each in statements):
            return None
        written = {value.storage for each in statements for value in each.mutates}
        last_uses = {value: each for each in statements for value in each.inputs}
        tensors: dict[Value, Any] = {}
        for value in (*last_uses, *wanted):
            if value not in self._producers:
                real = self._real_input(value)
                if real is None:
                    return None
                tensors[value] = _stand_in(real, is_written=value in written)
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(grad_mode(False))
                stack.enter_context(silenced_warnings())
                if any(each.is_random for each in statements):
                    stack.enter_context(restored_random_state())
                for statement in statements:
                    _run(statement, tensors)
                    for value in {*statement.inputs} - {*wanted}:
                        if last_uses[value] is statement:
                            del tensors[value]
        except Exception as error:
            if is_from_signal(error):
                raise
            return None
        return [tensors[value] for value in wanted]

    def _leading_to(self, wanted: Sequence[Value]) -> list[Statement]:
        needed, found = {*wanted, *(value.storage for value in wanted)}, []
        for statement in reversed(self._statements):
            changed = [*statement.outputs, *(value.storage for value in statement.mutates)]
            if not needed.isdisjoint(changed):
                found.append(statement)
                needed.update(statement.inputs, (value.storage for value in statement.inputs))
        return found[::-1]


def as_tensor(contents: Any, value: Value) -> Any:
    """A real tensor, on the assumption that the symbols keep their values."""
    numbers = [specialize(number) for number in contents.ravel().tolist()]
    return paddle.Tensor(np.array(numbers, value.meta.dtype).reshape(contents.shape))


def _is_repeatable(statement: Statement) -> bool:
    if statement.is_random or statement.is_opaque or statement.mutates:
        return False
    return statement.facts.is_operator and not statement.facts.is_uninitialised


def _is_small(value: Value) -> bool:
    shape = value.meta.shape
    is_small = not any(map(_is_symbolic, shape)) and math.prod(shape) <= _LARGEST
    return is_small and value.meta.dtype in _DTYPES and value.meta.stop_gradient


def _is_symbolic(number: Any) -> bool:
    return next(symbols_in(number), None) is not None


def _computed(statement: Statement, inputs: dict[Value, Any], wanted: Value) -> Any:
    def real(leaf: Any) -> Any:
        return as_tensor(inputs[leaf], leaf) if isinstance(leaf, Value) else specialize(leaf)

    try:
        args, kwargs = map_leaves(real, (statement.args, statement.kwargs))
        results = zip(leaves(statement.result), leaves(statement.function(*args, **kwargs)))
        return next(found for result, found in results if result is wanted).numpy()
    except Exception as error:
        if is_from_signal(error):
            raise
        return None


def _stand_in(real: Any, *, is_written: bool) -> Any:
    if isinstance(real, np.ndarray):
        return real.copy()
    if 0 in real.shape:
        return paddle.empty(real.shape, real.dtype)
    if not real._is_initialized():
        return paddle.base.framework._create_tensor(dtype=real.dtype, shape=[])
    return real.detach().clone() if is_written else real.detach()


def _run(statement: Statement, tensors: dict[Value, Any]) -> None:
    args, kwargs = map_leaves(
        lambda leaf: tensors[leaf] if isinstance(leaf, Value) else hint(leaf),
        (statement.args, statement.kwargs),
    )
    for value, tensor in zip(leaves(statement.result), leaves(statement.function(*args, **kwargs))):
        if isinstance(value, Value):
            tensors[value] = tensor
    tensors.update((new, tensors[old]) for old, new in statement.updates)
