"""A loop nest over straight-line code: the form in which work is fused and then written as C."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Optional

from sot_compiler.ir import PRIMITIVES, Kind
from sot_compiler.ir.symbols import Number, Size, estimate, hint, product, same
from sot_compiler.views import Buffer, Index, dense_strides

_KINDS = {name: each.kind for name, each in PRIMITIVES.items()}
SMALL_LOOP = 4096
"""So many elements stay in the first-level cache."""

Basis = Sequence[Optional[tuple[int, Size]]]
"""For each new loop variable: the old one that it advances, and by how much."""


class Instruction(NamedTuple):
    """An elementwise primitive, a reducer, a running sum, "constant", "index", "load" or a store.

    ``args`` are earlier instructions. A load or store may have one more, which adds to ``index``.
    """

    op: str
    dtype: str
    args: tuple[int, ...] = ()
    buffer: Buffer | None = None
    index: Index | None = None  # type: ignore[assignment]
    number: Number = 0
    """A constant's."""
    sweep: int = 0
    """The first in which a load may happen."""
    if_changed: bool = False
    """For a store: memory most likely holds the value already, and writing would dirty it."""
    combine: str = "add"
    """The primitive with which "accumulate" joins its value to what is in memory."""

    @property
    def is_store(self) -> bool:
        return self.op in ("store", "accumulate")

    @property
    def is_reduction(self) -> bool:
        return _KINDS.get(self.op) is Kind.REDUCTION

    @property
    def is_cumulative(self) -> bool:
        return _KINDS.get(self.op) is Kind.CUMULATIVE

    @property
    def may_fail(self) -> bool:
        return self.op == "checked"

    @property
    def offsets(self) -> tuple[int, ...]:
        """For a load or store, the instruction that adds to ``index``, if there is one."""
        return self.args[1:] if self.is_store else self.args

    @property
    def key(self) -> tuple[object, ...]:
        # The number as text: 0.0 must not match -0.0.
        return self[:5], repr(self.number), self[6:]


@dataclass(eq=False)
class Loop:
    """The variables are in memory order, and the last one is vectorised.

    For each value of the kept variables, the reduced ones are swept as often as the chain of
    reductions needs. That covers rows (softmax) and columns (a bias gradient) alike.
    """

    sizes: list[Size]
    reduced: list[bool]
    code: list[Instruction] = field(default_factory=list)
    is_ordered: bool = False
    """Its steps depend on their order or on the command before it, so it is never fused."""
    ragged: tuple[int, int, Size] | None = None
    """Two variables that count blocks and elements within one, and the elements in all."""
    _numbers: dict[object, int] = field(default_factory=dict)

    def add(self, instruction: Instruction) -> int:
        """The instruction's number. An equal one is never added twice."""
        number = self._numbers.setdefault(instruction.key, len(self.code))
        if number == len(self.code):
            self.code.append(instruction)
        return number

    def add_zeroing(self, buffer: Buffer, *, if_changed: bool = False) -> None:
        """Has it store zeros all over a buffer that has one element for each of its steps."""
        zero = self.add(Instruction("constant", buffer.dtype, number=0))
        whole = Index(0, dense_strides(tuple(self.sizes)))
        self.add(Instruction("store", buffer.dtype, (zero,), buffer, whole, if_changed=if_changed))

    def accesses(self) -> Iterator[tuple[Instruction, Index]]:
        return ((each, each.index) for each in self.code if each.index is not None)

    @property
    def reads(self) -> list[Buffer]:
        return [each.buffer for each in self.code if each.buffer and each.op != "store"]

    @property
    def writes(self) -> list[Buffer]:
        return [each.buffer for each in self.code if each.buffer and each.is_store]

    @property
    def may_fail(self) -> bool:
        return any(each.may_fail for each in self.code)

    @property
    def name(self) -> str:
        return " ".join(dict.fromkeys(e.op for e in self.code if e.op not in ("load", "constant")))

    @property
    def zeroed(self) -> list[Buffer]:
        """The buffers that it fills with zeros, if it does nothing else."""
        for each in self.code:
            is_zero = each.op == "constant" and repr(each.number) in ("0", "0.0")
            is_whole = (
                each.op == "store" and each.buffer and same(product(self.sizes), each.buffer.size)
            )
            if not (is_zero or is_whole):
                return []
        return self.writes

    def move(self, homes: Mapping[Buffer, Buffer]) -> None:
        """Has it use other buffers in place of some."""
        self.code = [
            e._replace(buffer=homes[e.buffer]) if e.buffer and e.buffer in homes else e
            for e in self.code
        ]

    def variables(self, *, reduced: bool) -> list[int]:
        return [variable for variable, flag in enumerate(self.reduced) if flag == reduced]

    def extent(self, *, reduced: bool) -> int:
        return estimate(self.sizes[variable] for variable in self.variables(reduced=reduced))

    def sweeps(self) -> list[int]:
        """For each instruction, how many sweeps must have ended before it can run."""
        result: list[int] = []
        for each in self.code:
            ready = max((result[arg] for arg in each.args), default=0)
            if each.is_reduction:
                ready += 1
            result.append(max(ready, each.sweep))
        return result

    def dependence(self) -> list[int]:
        """For each instruction, the variables that it varies with, as bits."""
        kept = sum(1 << variable for variable in self.variables(reduced=False))
        result: list[int] = []
        for each in self.code:
            strides = each.index.strides if each.index else ()
            bits = sum(1 << v for v, stride in enumerate(strides) if not same(stride, 0))
            for arg in each.args:
                bits |= result[arg]
            if each.is_cumulative or each.op == "accumulate":
                bits = (1 << len(self.sizes)) - 1
            result.append(kept if each.is_reduction else bits)
        return result

    def rebased(self, sizes: Sequence[Size], reduced: Sequence[bool], basis: Basis) -> Loop:
        """The same code over other variables."""
        loop = Loop(list(sizes), list(reduced), is_ordered=self.is_ordered)
        for each in self.code:
            if each.index:
                old = each.index.strides
                strides = tuple(old[step[0]] * step[1] if step else 0 for step in basis)
                each = each._replace(index=Index(each.index.offset, strides))
            loop._numbers[each.key] = len(loop.code)
            loop.code.append(each)
        return loop

    def reordered(self, order: Sequence[int]) -> Loop:
        """The variables in that order, with neighbours merged wherever every access allows."""
        sizes: list[Size] = []
        kept: list[int] = []
        indices = [index.strides for _, index in self.accesses()]
        for inner in order:
            size = self.sizes[inner]
            if (
                kept
                and self.reduced[kept[-1]] == self.reduced[inner]
                and all(same(strides[kept[-1]], strides[inner] * size) for strides in indices)
            ):
                sizes[-1], kept[-1] = sizes[-1] * size, inner
            else:
                sizes.append(size)
                kept.append(inner)
        return self.rebased(sizes, [self.reduced[v] for v in kept], [(v, 1) for v in kept])

    def memory_order(self, default: Sequence[int]) -> list[int]:
        """The variables from the longest stride to the shortest. Larger operands decide first."""
        dependence, steps = self.dependence(), []
        for each, index in self.accesses():
            if each.op == "load":
                own = [abs(hint(stride)) for stride in index.strides]
                # Computed indices jump about, so they go outside any walk along neighbours.
                jumps = dependence[each.args[0]] if each.args and 1 in own else 0
                steps.append([math.inf if jumps >> v & 1 else step for v, step in enumerate(own)])
        steps.sort(key=lambda each: -estimate(n for n, step in zip(self.sizes, each) if step))

        @functools.cache
        def compare(left: int, right: int) -> int:
            pairs = ((each[left], each[right]) for each in steps if each[left] and each[right])
            gaps = ((a > b) - (a < b) for a, b in pairs)
            return next(filter(None, gaps), 0)

        order: list[int] = []
        for variable in default:
            place = len(order)
            for earlier in reversed(range(len(order))):
                if compare(variable, order[earlier]) < 0:
                    break
                if compare(variable, order[earlier]) > 0:
                    place = earlier
            order.insert(place, variable)
        return order

    def pruned(self, roots: Iterable[int]) -> Loop:
        """Only the code that the roots need."""
        live = set(roots)
        for number in reversed(range(len(self.code))):
            if number in live:
                live.update(self.code[number].args)
        loop = Loop(self.sizes, self.reduced, is_ordered=self.is_ordered, ragged=self.ragged)
        numbers: dict[int, int] = {}
        for number in sorted(live):
            each = self.code[number]
            numbers[number] = loop.add(each._replace(args=tuple(numbers[a] for a in each.args)))
        return loop

    def overwritable(self) -> dict[Buffer, list[Buffer]]:
        """For each stored buffer, the operands whose every element it may replace after use."""
        accesses = collections.Counter(each.buffer for each in self.code)
        sweeps, result = self.sweeps(), {}
        loads: list[frozenset[int]] = []
        for number, each in enumerate(self.code):
            args = () if each.is_reduction else each.args
            used = frozenset[int]().union(*(loads[arg] for arg in args))
            loads.append(used | {number} if each.op == "load" and not each.args else used)
            if each.op != "store" or len(each.args) > 1 or sweeps[number] < max(sweeps):
                continue
            assert each.buffer and each.index
            if accesses[each.buffer] == 1 and not any(same(step, 0) for step in each.index.strides):
                operands = (self.code[load] for load in sorted(used))
                result[each.buffer] = [
                    operand.buffer
                    for operand in operands
                    if operand.buffer and accesses[operand.buffer] == 1
                    if repr((operand.index, operand.dtype)) == repr((each.index, each.dtype))
                ]
        return result

    def effects(self) -> list[int]:
        return [n for n, each in enumerate(self.code) if each.is_store or each.may_fail]


def copying(source: Buffer, target: Buffer) -> Loop:
    """All of one buffer, to the start of another."""
    loop, whole = Loop([source.size], [False]), Index(0, (1,))
    value = loop.add(Instruction("load", source.dtype, (), source, whole))
    loop.add(Instruction("store", source.dtype, (value,), target, whole))
    return loop


def zeroing(*buffers: Buffer) -> Loop:
    """Fills buffers of one size with zeros."""
    loop = Loop([buffers[0].size], [False])
    for buffer in buffers:
        loop.add_zeroing(buffer)
    return loop


def cost(op: str) -> int:
    """Roughly, the cycles that one vector takes."""
    return max(1, PRIMITIVES[op].cost) if op in PRIMITIVES else 1
