"""Calls of C functions. Pointers and numbers are arguments, so that equal work shares its code."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sot_compiler.ir.symbols import Number, Size
from sot_compiler.kernels.calls import Code, Operand
from sot_compiler.kernels.routines import Routine
from sot_compiler.views import Buffer, View


class Argument(NamedTuple):
    value: Number
    is_real: bool


@dataclass(eq=False)
class Call:
    """``code`` is the body of a ``STEP`` (codegen/steps.h), which runs over ``range(count)``."""

    name: str
    code: str = ""
    routines: frozenset[Routine] = frozenset()
    count: Size = 1
    cycles: Size = 0
    """A rough cost, which decides whether other threads are worth waking."""
    reads: list[Buffer] = field(default_factory=list)
    writes: list[Buffer] = field(default_factory=list)
    pointers: dict[tuple[Buffer, Size], int] = field(default_factory=dict)
    numbers: list[Argument] = field(default_factory=list)
    overwrites: dict[Buffer, list[Buffer]] = field(default_factory=dict)
    """For a buffer that it writes, those that it reads and that may lie in the same memory."""
    _places: dict[str, int] = field(default_factory=dict)

    def pointer(self, buffer: Buffer, offset: Size, *, write: bool = False) -> int:
        (self.writes if write else self.reads).append(buffer)
        return self.pointers.setdefault((buffer, offset), len(self.pointers))

    def number(self, value: Number, *, is_real: bool = False) -> int:
        argument = Argument(value, is_real)
        place = self._places.setdefault(repr(argument), len(self.numbers))
        if place == len(self.numbers):
            self.numbers.append(argument)
        return place

    # A kernel chooses its algorithm by the sizes, so it is shown those that are fixed.

    def address(self, view: View, *, write: bool = False) -> str:
        return f"p[{self.pointer(view.buffer, view.offset, write=write)}]"

    def operand(self, view: View, *, write: bool = False) -> Operand:
        address = self.address(view, write=write)
        return Operand(address, self._sizes(view.shape), self._sizes(view.strides))

    def _sizes(self, sizes: Sequence[Size]) -> tuple[int | str, ...]:
        return tuple(n if isinstance(n, int) else f"n[{self.number(n)}].integer" for n in sizes)

    def of(self, call: Code) -> Call:
        self.code, self.routines = f"{call.code}\nreturn 0;", call.routines
        return self
