"""Turns a node, and everything beneath it that is not in memory, into loops.

Views cost nothing here: they only change the index. Indices stay affine because a loop is split
in two where a reshape needs it, and cut into ranges where a concatenation or padding does.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from sot_compiler.ir import Kind, Node, Shape
from sot_compiler.ir.symbols import Size, divides, estimate, hint, quotient, same, surely
from sot_compiler.schedule.loops import Instruction, Loop
from sot_compiler.views import SHORT_AXIS, Index, View, dense_strides, flatten

_MOST_REGIONS = 24


class Memory(Protocol):
    def view_of(self, node: Node) -> View | None: ...
    def in_memory(self, node: Node) -> View: ...
    def realize(self, node: Node) -> View: ...
    def reshape_by_copy(self, node: Node) -> View: ...


class LoopVariable(NamedTuple):
    axis: int
    step: Size
    size: Size


class Region(NamedTuple):
    """A box of a tensor's elements, and the loop variables that visit it."""

    starts: tuple[Size, ...]
    variables: tuple[LoopVariable, ...]

    @classmethod
    def whole(cls, shape: Shape) -> Region:
        axes = [LoopVariable(axis, 1, size) for axis, size in enumerate(shape) if not same(size, 1)]
        return cls((0,) * len(shape), tuple(axes))

    def indices(self) -> tuple[Index, ...]:
        return tuple(
            Index(start, tuple(each.step if each.axis == axis else 0 for each in self.variables))
            for axis, start in enumerate(self.starts)
        )

    def split(self, variable: int, inner: Size) -> Region:
        axis, step, size = self.variables[variable]
        pair = (
            LoopVariable(axis, step * inner, quotient(size, inner)),
            LoopVariable(axis, step, inner),
        )
        return self._with(variable, pair, 0)

    def cut(self, variable: int, points: Sequence[Size]) -> list[Region]:
        axis, step, size = self.variables[variable]
        return [
            self._with(variable, [LoopVariable(axis, step, end - begin)], begin * step)
            for begin, end in zip([0, *points], [*points, size])
        ]

    def _with(self, variable: int, parts: Sequence[LoopVariable], shift: Size) -> Region:
        starts = list(self.starts)
        starts[self.variables[variable].axis] += shift
        parts = [part for part in parts if not same(part.size, 1)]
        variables = (*self.variables[:variable], *parts, *self.variables[variable + 1 :])
        return Region(tuple(starts), variables)


@dataclass
class Draft:
    """A loop that computes some nodes in one region, and stores nothing yet."""

    region: Region
    loop: Loop
    values: list[int]
    order: list[int]
    """The variables, in the order that suits the loads."""
    unrolled: int | None
    """The short axis of which this draft covers one element."""

    def position(self, view: View) -> Index:
        return flatten(self.region.indices(), view.strides, view.offset, len(self.loop.sizes))


class _Refine(Exception):
    """The region has to be visited as these regions, or else ``node`` put in memory."""

    def __init__(self, node: Node, regions: Sequence[Region] = ()) -> None:
        self.node, self.regions = node, regions


def draft(
    memory: Memory,
    nodes: Sequence[Node],
    reduced_axes: Sequence[int] = (),
    preferred: Sequence[int] | None = None,
    *,
    may_cut: bool = True,
) -> list[Draft]:
    """Drafts that together cover nodes of one shape. ``preferred`` orders the axes."""
    rank = {axis: place for place, axis in enumerate(preferred or range(nodes[0].ndim))}
    drafts: list[Draft] = []
    pending: list[tuple[Region, int | None]] = [(Region.whole(nodes[0].shape), None)]
    while pending:
        region, unrolled = pending.pop()
        inliner = _Inliner(memory, region, reduced_axes)
        has_room = may_cut and len(drafts) + len(pending) < _MOST_REGIONS
        try:
            values = [inliner.value(node, region.indices()) for node in nodes]
        except _Refine as refine:
            if len(refine.regions) == 1 or (refine.regions and has_room):
                pending += [(part, unrolled) for part in reversed(refine.regions)]
            elif refine.node is nodes[0] and refine.node.op == "reshape":
                memory.reshape_by_copy(refine.node)
                pending.append((region, unrolled))
            else:
                memory.realize(refine.node)
                pending.append((region, unrolled))
            continue
        loop, variables = inliner.loop, region.variables
        default = sorted(range(len(variables)), key=lambda v: rank[variables[v].axis])
        order = default if preferred else loop.memory_order(default)
        short = _short_variable(loop, order) if has_room and unrolled is None else None
        if short is None:
            drafts.append(Draft(region, loop, values, order, unrolled))
        else:
            parts = region.cut(short, range(1, hint(variables[short].size)))
            pending += [(part, variables[short].axis) for part in reversed(parts)]
    return drafts


def _short_variable(loop: Loop, order: list[int]) -> int | None:
    """A short loop that stands in the way of vectors, or that earlier work was unrolled along."""
    if estimate(loop.sizes) < 256:
        return None
    for variable in loop.variables(reduced=False):
        if not surely(loop.sizes[variable] <= SHORT_AXIS):
            continue
        if variable == order[-1] and surely(loop.reordered(order).sizes[-1] <= SHORT_AXIS):
            return variable
        for each, index in loop.accesses():
            plane = each.buffer.plane if each.buffer else 0
            if not same(plane, 0) and same(plane, index.strides[variable]):
                return variable
    return None


class _Inliner:
    def __init__(self, memory: Memory, region: Region, reduced_axes: Sequence[int]) -> None:
        self.memory, self.region = memory, region
        variables = region.variables
        self.loop = Loop([v.size for v in variables], [v.axis in reduced_axes for v in variables])
        self.zero = Index(0, (0,) * len(variables))
        self.known: dict[tuple[Node, tuple[Index, ...]], int] = {}

    def value(self, node: Node, at: tuple[Index, ...]) -> int:
        if (number := self.known.get((node, at))) is None:
            number = self.known[node, at] = self._compute(node, at)
        return number

    def _compute(self, node: Node, at: tuple[Index, ...]) -> int:
        op, add = node.op, self.loop.add
        if view := self.memory.view_of(node):
            return add(Instruction("load", node.dtype, (), view.buffer, self._position(view, at)))
        if node.kind is Kind.ELEMENTWISE:
            return add(Instruction(op, node.dtype, tuple(self.value(x, at) for x in node.inputs)))
        if op == "constant":
            return add(Instruction(op, node.dtype, number=node.attrs["value"]))
        if op == "iota":
            return add(Instruction("index", node.dtype, index=at[0]))
        if op == "gather":
            return self._gather(node, at)
        if op == "concat":
            return self._concat(node, at)
        if op == "pad":
            return self._pad(node, at)
        return self.value(node.inputs[0], self._beneath(node, at))

    def _position(self, view: View, at: Sequence[Index]) -> Index:
        return flatten(at, view.strides, view.offset, len(self.loop.sizes))

    def _beneath(self, view: Node, at: tuple[Index, ...]) -> tuple[Index, ...]:
        """The index into a view's input."""
        source, attrs = view.inputs[0], view.attrs
        if view.op == "permute":
            return tuple(at[attrs["axes"].index(axis)] for axis in range(view.ndim))
        if view.op == "slice":
            return tuple(map(Index.scaled, at, attrs["steps"], attrs["starts"]))
        if view.op == "broadcast":
            return tuple(self.zero if same(n, 1) else i for n, i in zip(source.shape, at))
        flat = flatten(at, dense_strides(view.shape), 0, len(self.loop.sizes))
        result = [self.zero] * source.ndim
        axes = [axis for axis, size in enumerate(source.shape) if not same(size, 1)]
        for axis in reversed(axes[1:]):
            flat, result[axis] = self._divide(flat, source.shape[axis], view)
        if axes:
            result[axes[0]] = flat
        return tuple(result)

    def _divide(self, index: Index, divisor: Size, reshape: Node) -> tuple[Index, Index]:
        """The quotient and the remainder, if both are affine."""
        is_whole = [divides(divisor, stride) for stride in index.strides]
        offset = index.offset
        is_plain = isinstance(offset, int) and isinstance(divisor, int)
        high = quotient(offset, divisor) if is_plain or divides(divisor, offset) else 0
        pairs = list(zip(index.strides, is_whole))
        above = Index(high, tuple(quotient(s, divisor) if whole else 0 for s, whole in pairs))
        remainder = Index(offset - high * divisor, tuple(0 if whole else s for s, whole in pairs))
        least, greatest = remainder.span(self.loop.sizes)
        if surely(least >= 0) and surely(greatest < divisor):
            return above, remainder
        for variable, (stride, size) in enumerate(zip(remainder.strides, self.loop.sizes)):
            if divides(stride, divisor):
                inner = quotient(divisor, stride)
                if divides(inner, size) and not same(inner, size):
                    raise _Refine(reshape, [self.region.split(variable, inner)])
        raise _Refine(reshape)

    def _gather(self, node: Node, at: tuple[Index, ...]) -> int:
        source, *indices = node.inputs
        view, rank = self.memory.in_memory(source), indices[0].ndim
        values = [self.value(index, at[:rank]) for index in indices]
        rest = view._replace(strides=view.strides[len(indices) :])
        offset = indirect_offset(self.loop, values, view.strides)
        position = self._position(rest, at[rank:])
        return self.loop.add(Instruction("load", node.dtype, (offset,), view.buffer, position))

    def _concat(self, node: Node, at: tuple[Index, ...]) -> int:
        axis = node.attrs["axis"]
        starts = [0, *itertools.accumulate(part.shape[axis] for part in node.inputs[:-1])]
        part = sum(self._is_past(at[axis], start, node) for start in starts[1:])
        inside = at[axis].scaled(1, -starts[part])
        return self.value(node.inputs[part], (*at[:axis], inside, *at[axis + 1 :]))

    def _pad(self, node: Node, at: tuple[Index, ...]) -> int:
        source, starts = node.inputs[0], node.attrs["starts"]
        if set(node.attrs["steps"]) - {1}:
            raise _Refine(node)
        for index, start, size, padded in zip(at, starts, source.shape, node.shape):
            if same(size, padded):
                continue
            if not self._is_past(index, start, node) or self._is_past(index, start + size, node):
                return self.loop.add(
                    Instruction("constant", node.dtype, number=node.attrs["value"])
                )
        return self.value(source, tuple(i.scaled(1, -start) for i, start in zip(at, starts)))

    def _is_past(self, index: Index, border: Size, node: Node) -> bool:
        """Whether the index is always at or past the border, as against always before it."""
        least, greatest = index.span(self.loop.sizes)
        if surely(least >= border) or surely(greatest < border):
            return surely(least >= border)
        variable = max(range(len(index.strides)), key=lambda v: hint(index.strides[v]))
        stride = index.strides[variable]
        if not self.loop.reduced[variable] and divides(stride, border - least):
            point = quotient(border - least, stride)
            rest = self.loop.sizes[variable] - point
            # A part may be empty in some calls, but not in all.
            if all(surely(part >= 0) and not same(part, 0) for part in (point, rest)):
                raise _Refine(node, self.region.cut(variable, [point]))
        raise _Refine(node)


def indirect_offset(loop: Loop, indices: Sequence[int], strides: Sequence[Size]) -> int:
    """Code for the distance to the element that computed indices select."""
    total = None
    for index, stride in zip(indices, strides):
        step = loop.add(Instruction("constant", "int64", number=stride))
        term = loop.add(Instruction("mul", "int64", (index, step)))
        total = term if total is None else loop.add(Instruction("add", "int64", (total, term)))
    assert total is not None
    return total
