"""Runs an executable on NumPy arrays, for those who have no Paddle."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sot_compiler import toolchain
from sot_compiler.ir.dtypes import TABLE
from sot_compiler.runtime.executable import Executable, executor_source
from sot_compiler.runtime.programs import Layout
from sot_compiler.toolchain.builder import builders
from sot_compiler.toolchain.units import Units

_ALIGNMENT = 64


class Declined(Exception):
    """The program does not apply to these sizes, or an index or a divisor was bad."""


class ArrayRunner:
    """A dtype that NumPy lacks is held as unsigned integers, and a block as bytes."""

    def __init__(self, executable: Executable) -> None:
        self._executable = executable
        self._code = Units.build(builders()[0], executable.steps).code()

    def __call__(self, *inputs: Any, **symbols: Any) -> list[Any]:
        return self.run("forward", [*inputs, *self.constants(inputs)], symbols)

    def constants(self, inputs: Sequence[Any]) -> list[Any]:
        return [
            self.run(constant.program, [inputs[place] for place in constant.sources], None)[0]
            for constant in self._executable.constants
        ]

    def run(self, name: str, inputs: Sequence[Any], symbols: Mapping[str, Any] | None) -> list[Any]:
        words, executor = self._executable.programs[name], _executor()
        layout = Layout.of(words)
        numbers = np.zeros(len(self._executable.parameters) + 1, np.int64)
        for place, (text, is_real) in enumerate(self._executable.parameters if symbols else ()):
            numbers.view(np.float64 if is_real else np.int64)[place] = eval(
                text, {"math": math}, symbols
            )
        room = np.zeros(layout.registers + 1, np.int64)
        if not (registers := executor.sot_bind(words, _address(numbers), _address(room))):
            raise Declined(f"the program does not apply to {symbols}")

        def value(register: int) -> int:
            return int(room[layout.constants + register])

        kinds = [(numpy_dtype(each.dtype), (*map(value, each.sizes),)) for each in layout.operands]
        for place, (array, (dtype, shape)) in enumerate(zip(inputs, kinds)):
            is_fit = (array.dtype, array.shape) == (dtype, shape) and array.flags.c_contiguous
            if layout.operands[place].is_used and not is_fit:
                raise TypeError(f"input {place} must be a dense {dtype}{list(shape)}")
        if len(inputs) != layout.inputs:
            raise TypeError(f"the program takes {layout.inputs} inputs, not {len(inputs)}")
        outputs = [_empty(*kind) for kind in kinds[layout.inputs :]]
        arrays = _empty(np.dtype("uint8"), (value(layout.arena),)), *inputs, *outputs
        bases = np.array([array.ctypes.data for array in arrays], np.uintp)
        arguments = words, self._code, ctypes.c_void_p(registers), _address(bases), None, None
        if executor.sot_execute(*arguments):
            raise Declined("an index or a divisor was bad")
        return outputs


def numpy_dtype(dtype: str | None) -> Any:
    if dtype is None or TABLE[dtype].computed_as:
        return np.dtype(f"u{TABLE[dtype].bytes if dtype else 1}")
    return np.dtype(dtype)


def _empty(dtype: Any, shape: Sequence[int]) -> Any:
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return room[start : start + size].view(dtype).reshape(shape)


def _address(array: Any) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.ctypes.data)


@functools.cache
def _executor() -> ctypes.CDLL:
    library = toolchain.submit(
        f"#pragma GCC visibility push(default)\n{executor_source()}"
    ).result()
    library.sot_bind.restype = ctypes.c_void_p
    return library
