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
from sot_compiler.runtime.programs import Port, Use, read
from sot_compiler.toolchain.builder import builders
from sot_compiler.toolchain.units import Units

_ALIGNMENT = 64
_FAULTS = {
    1: "an index or a divisor was bad",
    2: "the program does not apply to a size that it has computed",
    3: "there is no memory for a size that the program has computed",
}
"""By ``sot_status``."""


class Declined(Exception):
    """The program does not apply to these sizes, or an index or a divisor was bad."""


class _Frame(ctypes.Structure):
    """A ``sot_frame``."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("registers", "bases", "capacities")),
        ("rounds", ctypes.c_int64),
        *((name, ctypes.c_void_p) for name in ("is_interrupted", "context")),
    )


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
        header, ports = read(words)
        numbers = np.zeros(len(self._executable.parameters) + 1, np.int64)
        if symbols:
            for place, (text, is_real) in enumerate(self._executable.parameters):
                typed = numbers.view(np.float64 if is_real else np.int64)
                typed[place] = eval(text, {"math": math}, symbols)
        room = np.zeros(header.constants + header.formulas + 1, np.int64)
        if not (registers := executor.sot_bind(words, _address(numbers), _address(room))):
            raise Declined(f"the program does not apply to {symbols}")

        def value(register: int) -> int:
            return int(room[header.constants + register])

        def kind(port: Port) -> tuple[Any, tuple[int, ...]]:
            return numpy_dtype(port.dtype), (*map(value, port.sizes),)

        if len(inputs) != header.inputs:
            raise TypeError(f"the program takes {header.inputs} inputs, not {len(inputs)}")
        for place, (array, port) in enumerate(zip(inputs, ports)):
            is_fit = (array.dtype, array.shape) == kind(port) and array.flags.c_contiguous
            if port.use is not Use.UNUSED and not is_fit:
                dtype, shape = kind(port)
                raise TypeError(f"input {place} must be a dense {dtype}{list(shape)}")
        made = ports[header.inputs :]
        outputs = [None if port.use is Use.LATE else _empty(*kind(port)) for port in made]
        arena = _empty(np.dtype("uint8"), (value(header.arena),))
        arrays = arena, *inputs, *outputs, *[None] * header.slots
        bases = np.array([0 if each is None else each.ctypes.data for each in arrays], np.uintp)
        capacities = np.zeros(len(bases), np.int64)
        frame = _Frame(registers, bases.ctypes.data, capacities.ctypes.data, 2**63 - 1)
        try:
            if status := executor.sot_execute(words, self._code, ctypes.byref(frame)):
                raise Declined(_FAULTS.get(status, "memory ran out"))
            for place, port in enumerate(made):
                if port.use is Use.LATE:
                    late = outputs[place] = _empty(*kind(port))
                    source = int(bases[1 + header.inputs + place])
                    ctypes.memmove(late.ctypes.data, source, late.nbytes)
        finally:
            executor.sot_release(words, ctypes.byref(frame))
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
