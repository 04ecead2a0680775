"""Calls of C functions. Pointers and numbers are arguments, so that equal work shares its code."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sot_compiler.ir.symbols import Number, Size
from sot_compiler.kernels.routines import Routine
from sot_compiler.views import Buffer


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
    work: Sequence[Size] = ()
    """The call is skipped if all of these are 0."""
    needs: Sequence[tuple[Size, Size]] = ()
    """Where the first of a pair is not 0, the run fails if the second is."""
    pointers: dict[tuple[Buffer, Size], int] = field(default_factory=dict)
    numbers: list[Argument] = field(default_factory=list)
    _places: dict[str, int] = field(default_factory=dict)

    def pointer(self, buffer: Buffer, offset: Size) -> int:
        return self.pointers.setdefault((buffer, offset), len(self.pointers))

    def number(self, value: Number, *, is_real: bool = False) -> int:
        argument = Argument(value, is_real)
        place = self._places.setdefault(repr(argument), len(self.numbers))
        if place == len(self.numbers):
            self.numbers.append(argument)
        return place
