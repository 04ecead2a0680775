"""Writes symbolic numbers as the registers that the executor computes (see executable.h)."""

from __future__ import annotations

import enum
import functools
import math
import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from sot_compiler.ir import Unlowerable
from sot_compiler.ir.symbols import Expr, Number, Symbol, hint, symbols_in

Op = enum.IntEnum(
    "Op",
    """PARAMETER VARIABLE REQUIRE ALIGN ADD SUB MUL FLOORDIV MOD MIN MAX EQ LT LE TO_REAL TO_INTEGER
    REAL_ADD REAL_SUB REAL_MUL REAL_TRUEDIV REAL_POW REAL_SQRT REAL_FLOOR REAL_CEIL
    REAL_EQ REAL_LT REAL_LE""",
    start=0,
)
_MIRRORED = {"gt": "lt", "ge": "le"}


class Parameter(NamedTuple):
    """A number that the caller gives: a symbol, or arithmetic on symbols that C does not know."""

    text: str
    is_real: bool


class Registers:
    """The constants and formulas of one program. It adds to ``parameters`` what it cannot do."""

    def __init__(self, parameters: list[Parameter]) -> None:
        self._parameters = parameters
        self._constants: dict[int, int] = {}
        self._formulas: dict[tuple[int, int, int], int] = {}
        self._known: dict[str, int] = {}
        self._stages: dict[int, int] = {}
        """For each late register, the last group of variables that it depends on."""
        self._groups = 0

    def words(self) -> tuple[list[int], list[int]]:
        """The constants, and the formulas."""
        rows = (
            (*formula, register in self._stages) for formula, register in self._formulas.items()
        )
        return [*reversed(self._constants)], [word for row in rows for word in row]

    def declare(self, symbols: Sequence[Symbol]) -> None:
        """Makes them variables, which one instruction sets together. Earlier ones come first."""
        if symbols[0].name in self._known:
            return
        self._groups += 1
        for symbol in symbols:
            register = self._known[symbol.name] = len(self._formulas)
            self._formulas[Op.VARIABLE, register, register] = register
            self._stages[register] = self._groups

    def stage(self, register: int) -> int:
        """The group of variables whose instruction computes the register; 0 if it is not late."""
        return self._stages.get(register, 0)

    def computed_at(self, stage: int) -> list[int]:
        formulas = ((formula[0], register) for formula, register in self._formulas.items())
        return [r for op, r in formulas if op != Op.VARIABLE and self._stages.get(r) == stage]

    def integer(self, number: Number) -> int:
        if not isinstance(number, Expr):
            # As C converts: an integer wraps, and NaN or infinity gives the least one.
            whole = int(number) if type(number) is int or math.isfinite(number) else -(2**63)
            return self._constant((whole + 2**63) % 2**64 - 2**63)
        register = self._value(number)
        return self.apply("to_integer", register) if _is_real(number) else register

    def real(self, number: Number) -> int:
        if not isinstance(number, Expr):
            return self._constant(struct.unpack("q", struct.pack("d", number))[0])
        register = self._value(number)
        return register if _is_real(number) else self.apply("to_real", register)

    def apply(self, op: str, left: int, right: int | None = None) -> int:
        formula = Op[op.upper()], left, left if right is None else right
        register = self._formulas.setdefault(formula, len(self._formulas))
        if self._stages and op != "parameter" and (stage := max(map(self.stage, formula[1:]))):
            self._stages[register] = stage
        return register

    def _constant(self, word: int) -> int:
        return self._constants.setdefault(word, ~len(self._constants))

    def _value(self, number: Expr) -> int:
        if number.text not in self._known:
            register = None if isinstance(number, Symbol) else self._computed(number)
            self._known[number.text] = self._parameter(number) if register is None else register
        return self._known[number.text]

    def _parameter(self, number: Expr) -> int:
        if any(self.stage(self._known.get(each.name, -1)) for each in symbols_in(number)):
            raise Unlowerable(f"{number} depends on a tensor's values, and cannot be computed in C")
        parameter = Parameter(number.text, _is_real(number))
        if parameter not in self._parameters:
            self._parameters.append(parameter)
        return self.apply("parameter", self._parameters.index(parameter))

    def _computed(self, number: Expr) -> int | None:
        op, args = number.op.removeprefix("math."), number.args
        if op == "polynomial":
            return self._fold("add", (self._term(*term) for term in args))
        if op == "isinstance":
            # The executor declines whatever would raise, and has one type for each result.
            self._value(args[0])
            return None if args[0].text in dict(self._parameters) else self.integer(1)
        if not all(map(_fits_a_word, args)):
            return None
        if op in _MIRRORED:
            op, args = _MIRRORED[op], args[::-1]
        is_real = _is_real(number) or any(map(_is_real, args))
        if op in ("ne", "not_"):
            equal = self._operation("eq", args if op == "ne" else (*args, 0), is_real)
            assert equal is not None
            return self.apply("eq", equal, self.integer(0)) if op == "ne" else equal
        if op == "neg":
            return self._operation("mul", (*args, -1), is_real)
        if op == "abs" and not is_real:
            return self.apply("max", self.integer(args[0]), self.integer(-args[0]))
        if op in ("int", "trunc", "float"):
            return self.real(*args) if op == "float" else self.integer(*args)
        register = self._operation(op, args, is_real)
        is_rounded = register is not None and op in ("floor", "ceil")
        return self.apply("to_integer", register) if is_rounded else register  # type: ignore[arg-type]

    def _operation(self, op: str, args: tuple[Number, ...], is_real: bool) -> int | None:
        name = f"real_{op}" if is_real else op
        if name.upper() not in Op.__members__ or len(args) > 2:
            return None
        return self.apply(name, *map(self.real if is_real else self.integer, args))

    def _term(self, factors: Iterable[Expr], coefficient: int) -> int:
        numbers: list[Number] = [*factors]
        if coefficient != 1 or not numbers:
            numbers.append(coefficient)
        return self._fold("mul", map(self.integer, numbers))

    def _fold(self, op: str, registers: Iterable[int]) -> int:
        return functools.reduce(functools.partial(self.apply, op), registers)


def _is_real(number: Any) -> bool:
    return isinstance(hint(number), float)


def _fits_a_word(number: Any) -> bool:
    value = hint(number)
    return isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**63)
