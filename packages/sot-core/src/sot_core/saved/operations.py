"""A saved program as plain data: blocks of operations that read and assign slots.

Eager tensors may be views of each other where a program's values are not. So no tensor is ever
changed here. An operator that would write in place assigns a new tensor to its operand's slot:

    %2 = pd_op.reshape(%0, %1)          b = reshape(a, [1, -1])
    %3 = pd_op.relu_(%2)                b = relu(b)
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from sot_core.sir.graph import leaves, map_leaves

REJECTIONS = ValueError, IndexError, RuntimeError, OSError, TypeError
"""What Paddle's operators raise for operands that do not fit."""


class Unsupported(Exception):
    """Only Paddle can run the program, for the reason given."""


@dataclass(eq=False)
class Slot:
    """Holds a tensor, a list of tensors or an ``Array``, of the type that the program declares."""

    shape: tuple[int | None, ...] = ()
    """``None`` is a free axis."""
    dtype: str = ""
    stop_gradient: bool = True
    name: str = ""
    """Of an input or a weight."""
    is_placeholder: bool = False
    """Whether a branch yields it only to have something to yield, so that nothing reads it."""

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join('?' if n is None else str(n) for n in self.shape)}]"


class Array(tuple):
    """A tensor array. Unlike a list that an operator returns, it may have any length."""


class Stacked(NamedTuple):
    """A tensor array whose length only running the graph tells, as one tensor."""

    items: Any
    skipped: int
    """1 if the first row is no item, so that the tensor is never empty."""

    @property
    def length(self) -> Any:
        return self.items.meta.shape[0] - self.skipped


class Kind(enum.Enum):
    CALL = "results = function(*arguments)"
    MOVE = "results = arguments[0]"
    ITEM = "results = arguments[0][arguments[1]]"
    SELECT = "results = arguments[1][int(arguments[0])]"
    ASSERT = "raises unless arguments[0]"
    ARRAY = "results = function(interpreter, *arguments), for an operator of tensor arrays"
    BRANCH = "arguments: the condition, and the operands of both blocks"
    LOOP = "arguments: the condition, what is carried, and what is only read"


@dataclass(eq=False)
class Operation:
    name: str
    """As the program spells it, without its dialect."""
    kind: Kind
    arguments: tuple[Any, ...]
    """Slots and plain values, nested in lists."""
    results: Any
    """A slot, or a list of them. ``None`` stands for one that nothing reads."""
    function: Callable[..., Any] = lambda: None
    blocks: tuple[Block, ...] = ()
    number: int = 0
    """Its place among the program's operators, which serves as a line number."""
    detached: tuple[Slot, ...] = ()
    """The results at which the program stops gradients."""
    attributes: tuple[int, ...] = ()
    """The places of the arguments that are tensors, but stand for numbers."""
    has_effects: bool = False
    """Whether it has to run even if nothing reads its results."""

    @property
    def reads(self) -> list[Slot]:
        return slots_in(self.arguments)

    @property
    def assigns(self) -> list[Slot]:
        return slots_in(self.results)


@dataclass(eq=False)
class Block:
    """A function of its parameters alone. A loop's body yields its condition first."""

    parameters: list[Slot]
    operations: list[Operation]
    yields: list[Slot]

    @functools.cached_property
    def last_uses(self) -> dict[Slot, int]:
        """For each slot, the index of the last operation that mentions it."""
        mentions = [*((each.reads + each.assigns) for each in self.operations), self.yields]
        return {slot: index for index, slots in enumerate(mentions) for slot in slots}

    def walk(self) -> Iterator[Operation]:
        for operation in self.operations:
            yield operation
            for block in operation.blocks:
                yield from block.walk()


@dataclass(eq=False)
class SavedProgram:
    """Its body takes the inputs, weights and constants, and yields the outputs and new contents."""

    filename: str
    body: Block
    inputs: list[Slot]
    weights: list[Slot]
    constants: list[Any]
    """Tensors that are spelled out in the program."""
    outputs: list[Slot]
    """With their names, and as they are declared."""
    written: list[int] = field(default_factory=list)
    """The places, among the body's parameters, of the inputs and weights that it changes."""

    @property
    def name(self) -> str:
        """With its folder, since most models' files have the same name."""
        return "/".join(Path(self.filename).with_suffix("").parts[-2:])

    @functools.cached_property
    def fixed(self) -> frozenset[Slot]:
        """The weights and constants that keep their tensors throughout."""
        given = enumerate(self.body.parameters)
        return frozenset(s for p, s in given if p >= len(self.inputs) and p not in self.written)

    def outline(self) -> Any:
        """All that it does, as plain values. Slots are numbered, since loaders rename them."""
        numbers: dict[Slot, int] = {}

        def plain(leaf: Any) -> Any:
            if type(leaf) is Slot:
                return numbers.setdefault(leaf, len(numbers)), str(leaf), leaf.stop_gradient
            if type(leaf) is Block:
                return map_leaves(plain, [leaf.parameters, leaf.operations, leaf.yields])
            if type(leaf) is Operation:
                parts = [leaf.arguments, leaf.results, leaf.blocks, leaf.detached]
                return leaf.kind.name, leaf.function.__name__, map_leaves(plain, parts)
            return repr(leaf)

        return map_leaves(plain, [self.body, self.outputs, self.written])


def slots_in(structure: Any) -> list[Slot]:
    return [leaf for leaf in leaves(structure) if type(leaf) is Slot]


def prune(operations: Iterable[Operation], live: set[Slot]) -> list[Operation]:
    """The operations that matter. ``live`` goes from what is read after them to what they read."""
    kept = []
    for operation in reversed([*operations]):
        if not operation.has_effects and live.isdisjoint(operation.assigns):
            continue
        if operation.kind is Kind.BRANCH:
            operation = _pruned_branch(operation, live)
        elif operation.kind is Kind.LOOP:
            operation = _pruned_loop(operation, live)
        live.difference_update(operation.assigns)
        live.update(operation.reads)
        kept.append(operation)
    return kept[::-1]


def _pruned_branch(branch: Operation, live: set[Slot]) -> Operation:
    wanted = [place for place, slot in enumerate(branch.results) if slot in live]
    sides, read = [], set()
    for block in branch.blocks:
        yields = [block.yields[place] for place in wanted]
        sides.append((prune(block.operations, inside := set(yields)), yields))
        read |= inside
    operands = [slot for slot in branch.arguments[1] if slot in read]
    return replace(
        branch,
        arguments=(branch.arguments[0], operands),
        results=[branch.results[place] for place in wanted],
        blocks=tuple(Block(operands, *side) for side in sides),
    )


def _pruned_loop(loop: Operation, live: set[Slot]) -> Operation:
    """A value is carried if it is read after the loop, or by a round that makes one which is."""
    (body,), (condition, firsts, operands) = loop.blocks, loop.arguments
    needed = {place for place, slot in enumerate(loop.results) if slot in live}
    while True:
        wanted = sorted(needed)
        yields = [body.yields[0], *(body.yields[1 + place] for place in wanted)]
        operations = prune(body.operations, read := set(yields))
        needed |= {place for place in range(len(firsts)) if body.parameters[place] in read}
        if len(needed) == len(wanted):
            break
    operands = [slot for slot in operands if slot in read]
    parameters = [*(body.parameters[place] for place in wanted), *operands]
    return replace(
        loop,
        arguments=(condition, [firsts[place] for place in wanted], operands),
        results=[loop.results[place] for place in wanted],
        blocks=(Block(parameters, operations, yields),),
    )
