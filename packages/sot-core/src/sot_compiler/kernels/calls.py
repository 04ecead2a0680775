"""What a call of a hand-written routine is made of, and how it is written in C."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Union

from sot_compiler.kernels.routines import Routine

Size = Union[int, str]
"""A size or a stride: a number, or a C expression if it is known only at run time."""

ITEM_SIZES = {"float32": 4, "float64": 8}


@dataclass(frozen=True)
class Operand:
    """A tensor in memory. Strides count elements, and a stride of 0 broadcasts."""

    pointer: str
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    is_narrow: bool = False
    """Whether it is stored in bfloat16."""

    @property
    def word_strides(self) -> tuple[Size, ...]:
        """As the kernels that take narrow tensors count them: see kernels.h."""
        return tuple(map(_halved, self.strides)) if self.is_narrow else self.strides

    @property
    def data(self) -> str:
        return f"(void *)({self.pointer})"

    @property
    def transposed(self) -> Operand:
        """With the last two axes swapped."""
        shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (self.shape, self.strides))
        return Operand(self.pointer, shape, strides)


def _halved(stride: Size) -> Size:
    """The innermost stride stays 1."""
    return (stride + 1) // 2 if isinstance(stride, int) else f"({stride}) / 2"


def storage(x: Operand, out: Operand) -> dict[str, object] | None:
    """As a ``sot_storage``."""
    return {"in": x.is_narrow, "out": out.is_narrow} if x.is_narrow or out.is_narrow else None


@dataclass(frozen=True)
class Code:
    """One C statement, which returns 1 if memory runs out, and the routines that it needs."""

    code: str
    routines: frozenset[Routine]


@dataclass(frozen=True)
class Epilogue:
    """``activation((sum + bias[column]) * scale[column] + shift[column] + addend[row, column])``,
    and after an activation, ``* gain[column] + offset[column]``.

    The first six are C pointers. ``addend`` is laid out as the result.
    """

    bias: str | None = None
    scale: str | None = None
    shift: str | None = None
    addend: str | None = None
    gain: str | None = None
    offset: str | None = None
    activation: str | None = None
    """Is "relu", "hardswish", "silu", "gelu", or "clamp", which keeps to ``low`` and ``high``."""
    low: float = -math.inf
    high: float = math.inf
    is_rough: bool = False
    """Whether the activation needs only the accuracy of bfloat16."""

    @property
    def has_columns(self) -> bool:
        return bool(self.bias or self.scale or self.shift or self.gain or self.offset)

    def fields(self) -> dict[str, object]:
        fields = asdict(self) | {"activation": self.activation and f"SOT_{self.activation.upper()}"}
        fields["is_rough"] = self.is_rough or None
        return fields if self.activation == "clamp" else fields | {"low": None, "high": None}


NO_EPILOGUE = Epilogue()


def typed(file: str, dtype: str, *needs: Routine, variants: tuple[str, ...] = ()) -> Routine:
    if dtype not in ITEM_SIZES:
        raise ValueError(f"the {file} kernel takes float32 or float64, not {dtype}")
    return Routine(file, (*variants, dtype), needs)


def call(routine: Routine, struct: str, fields: Mapping[str, object], *also: Routine) -> Code:
    code = f"if ({routine.name}(&({struct}){_initialiser(fields)})) return 1;"
    return Code(code, frozenset((routine, *also)))


def _initialiser(value: object) -> str:
    if isinstance(value, Mapping):
        items = [f".{k} = {_initialiser(v)}" for k, v in value.items() if v not in (None, (), [])]
        return f"{{{', '.join(items) or '0'}}}"
    if isinstance(value, (list, tuple)):
        return f"{{{', '.join(map(_initialiser, value))}}}"
    if isinstance(value, float) and math.isnan(value):
        return '__builtin_nan("")'
    if isinstance(value, float) and math.isinf(value):
        return "__builtin_inf()" if value > 0 else "-__builtin_inf()"
    return str(int(value) if isinstance(value, bool) else value)


def product(*sizes: Size) -> Size:
    number = math.prod(size for size in sizes if isinstance(size, int))
    symbols = [size for size in sizes if isinstance(size, str)]
    if not number or not symbols:
        return number
    if number == 1 and len(symbols) == 1:
        return symbols[0]
    return " * ".join([f"(int64_t){number}", *(f"({symbol})" for symbol in symbols)])


Axis = tuple[Size, ...]
"""A size, followed by each operand's stride."""


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """Drops axes of size 1, and joins neighbours that every operand steps through evenly."""
    result: list[Axis] = []
    for size, *strides in axes:
        if size == 1:
            continue
        if result and list(result[-1][1:]) == [product(size, stride) for stride in strides]:
            size = product(result.pop()[0], size)
        result.append((size, *strides))
    return result


def offsets_in_loops(axes: Sequence[Axis], operands: int) -> tuple[str, list[str]]:
    """Returns the heads of C loops over the axes, and each operand's offset inside them."""
    heads, offsets = "", [""] * operands
    for depth, (size, *strides) in enumerate(axes):
        index = f"outer{depth}"
        heads += f"for (int64_t {index} = 0; {index} < ({size}); {index}++) "
        offsets = [f"{offset} + {index} * ({stride})" for offset, stride in zip(offsets, strides)]
    return heads, offsets
