"""Merges loops that walk the same elements, so that values pass through registers, not memory."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from sot_compiler.ir.symbols import Size, divides, estimate, hint, product, quotient, same
from sot_compiler.schedule.loops import SMALL_LOOP, Loop, cost
from sot_compiler.schedule.reductions import block_of, in_blocks
from sot_compiler.schedule.tree import Command, Control, KernelCall
from sot_compiler.views import Buffer, Home, may_be_large

_LONGEST_CODE = 200
_MOST_TEMPORARIES = 3


def fuse(steps: Sequence[Command]) -> list[Command]:
    """Steps with the same effect on every buffer that is not scratch.

        for i, j: a[i, j] = exp(x[i, j])                for i:
        for i, j: s[i] += a[i, j]               ->          for j: s += exp(x[i, j])
        for i, j: y[i, j] = a[i, j] / s[i]                  for j: y[i, j] = exp(x[i, j]) / s

    A loop joins the last one that writes what it reads, or one that reads the same. Then its
    producers are pulled into it. A value that is costly is stored and loaded between two sweeps.
    """
    fused: list[Command] = []
    for is_control, stretch in itertools.groupby(steps, lambda step: isinstance(step, Control)):
        if is_control:
            fused += stretch
            continue
        fuser = _Fuser()
        for step in stretch:
            fuser.place(step)
        fused += [position.step for position in fuser.positions]
    live = _without_dead_stores(fused)
    groups: Iterator[Iterable[Command]] = (
        in_blocks(s) if isinstance(s, Loop) else [s] for s in live
    )
    return [step for group in groups for step in group]


@dataclass(eq=False)
class _Position:
    step: Command
    place: tuple[int, ...]

    def __lt__(self, other: _Position) -> bool:
        return self.place < other.place


class _Fuser:
    def __init__(self) -> None:
        self.positions: list[_Position] = []
        self.counter = itertools.count()
        self.writer: dict[Buffer, _Position] = {}
        self.readers: dict[Buffer, list[_Position]] = {}

    def place(self, step: Command) -> None:
        is_free = isinstance(step, Loop) and not step.is_ordered
        needed = step.reads if is_free else [*step.reads, *step.writes]
        latest = max((self.writer[b] for b in needed if b in self.writer), default=None)
        position = self._join(step, latest) if isinstance(step, Loop) and is_free else None
        if position is None:
            count = next(self.counter)
            position = _Position(step, (count,))
            if isinstance(step, Loop) and is_free and latest and self._may_hurry(step, latest):
                # Early, lest it come between two large loops that could be one.
                position.place = (*latest.place, count)
            bisect.insort(self.positions, position)
        for buffer in step.writes:
            self.writer[buffer] = max(position, self.writer.get(buffer, position))
        for buffer in step.reads:
            self.readers.setdefault(buffer, []).append(position)
        for buffer in step.reads:
            if is_free and buffer in self.writer:
                self._pull(self.writer[buffer], position)

    def _pull(self, early: _Position, late: _Position) -> None:
        """Moves a plain loop into a later one that reads from it, if nothing between does."""
        producer, consumer = early.step, late.step
        if not (early < late and isinstance(producer, Loop) and isinstance(consumer, Loop)):
            return
        readers = [
            position for buffer in producer.writes for position in self.readers.get(buffer, ())
        ]
        is_awaited = any(position < late and position is not early for position in readers)
        is_followed = any(self.writer[buffer] is not early for buffer in producer.writes)
        if is_awaited or is_followed or any(producer.reduced) or _is_small(producer):
            return
        if not same(product(producer.sizes), product(consumer.sizes)):
            return
        # Its operands would have to be kept until then, and in a long sum, all terms at once.
        operands = {b for b in (*producer.reads, *consumer.reads) if self._is_large_result(b)}
        if len(operands) > _MOST_TEMPORARIES and self._has_kernel_between(early, late):
            return
        if merged := _merged(producer, consumer):
            late.step = merged
            self.positions.remove(early)
            self.writer.update(dict.fromkeys(producer.writes, late))
            for buffer in (*producer.reads, *producer.writes):
                positions = self.readers.get(buffer, ())
                self.readers[buffer] = [
                    late if position is early else position for position in positions
                ]

    def _join(self, loop: Loop, latest: _Position | None) -> _Position | None:
        """Adds the loop to one that writes or reads what it reads, if any will have it."""
        large = [b for b in loop.reads if 2 * hint(b.size) >= estimate(loop.sizes)]
        siblings = [position for buffer in large for position in self.readers.get(buffer, ())[-2:]]
        later = {position: None for position in siblings if latest is None or latest < position}
        hosts = sorted(later)[-3:]
        if latest:
            hosts.insert(0, latest)
        for position in hosts:
            # Likewise, a result that is made early has to be kept until it is used.
            results = {b for b in (*position.step.writes, *loop.writes) if _is_large_temporary(b)}
            is_early = position is not latest and self._has_kernel_between(
                position, self.positions[-1]
            )
            if is_early and len(results) >= _MOST_TEMPORARIES:
                continue
            if isinstance(position.step, Loop) and (merged := _merged(position.step, loop)):
                position.step = merged
                return position
        return None

    def _may_hurry(self, loop: Loop, latest: _Position) -> bool:
        """A loop that is small only for now must not have its result wait through kernels."""
        may_grow = any(map(_is_large_temporary, loop.writes))
        return _is_small(loop) and not (
            may_grow and self._has_kernel_between(latest, self.positions[-1])
        )

    def _is_large_result(self, buffer: Buffer) -> bool:
        is_kernels = buffer in self.writer and isinstance(self.writer[buffer].step, KernelCall)
        return is_kernels and _is_large_temporary(buffer)

    def _has_kernel_between(self, first: _Position, last: _Position) -> bool:
        span = slice(bisect.bisect(self.positions, first), bisect.bisect(self.positions, last))
        return any(isinstance(position.step, KernelCall) for position in self.positions[span])


def _is_large_temporary(buffer: Buffer) -> bool:
    return buffer.home is Home.SCRATCH and may_be_large(buffer.size)


def _is_small(loop: Loop) -> bool:
    return estimate(loop.sizes) <= SMALL_LOOP and all(
        hint(buffer.size) <= SMALL_LOOP for buffer in loop.writes
    )


def _merged(host: Loop, guest: Loop) -> Loop | None:
    if host.is_ordered or len(host.code) + len(guest.code) > _LONGEST_CODE:
        return None
    pair = _over_common_variables(host, guest)
    if pair is None:
        return None
    host, guest = pair
    written = set(host.writes)
    stored = {(e.buffer, e.index): e.args[0] for e in host.code if e.op == "store"}
    sources: dict[int, int] = {}
    for number, each in enumerate(guest.code):
        if each.op == "load" and each.buffer in written:
            if each.args or (each.buffer, each.index) not in stored:
                return None
            sources[number] = stored[each.buffer, each.index]
    sweeps, dependence = host.sweeps(), host.dependence()
    sweep = max((sweeps[source] for source in sources.values()), default=0)
    inner = sum(1 << variable for variable in host.variables(reduced=True))
    is_inner = any(bits & inner for bits in guest.dependence())
    if block_of(host) and ((is_inner and sweep) or max(sweeps) > 1):
        return None
    numbers: list[int] = []
    for number, each in enumerate(guest.code):
        source = sources.get(number)
        if source is None:
            numbers.append(host.add(each._replace(args=tuple(numbers[a] for a in each.args))))
        elif sweeps[source] < sweep and dependence[source] & inner and _is_costly(host, source):
            numbers.append(host.add(each._replace(sweep=sweep)))
        else:
            numbers.append(source)
    return host


def _is_costly(loop: Loop, number: int) -> bool:
    """Whether a later sweep had better load a value than compute it again."""
    total, pending, seen = 0, [number], {number}
    while pending:
        each = loop.code[pending.pop()]
        if not each.is_reduction:
            total += cost(each.op)
            pending += [arg for arg in each.args if arg not in seen]
            seen.update(each.args)
    return total > 12


def _over_common_variables(host: Loop, guest: Loop) -> tuple[Loop, Loop] | None:
    """Copies of both loops over one list of variables. The guest may span just the kept ones."""
    spanned = list(range(len(host.sizes)))
    if not same(product(host.sizes), product(guest.sizes)):
        spanned = host.variables(reduced=False)
        if any(guest.reduced) or not same(
            product(host.sizes[v] for v in spanned), product(guest.sizes)
        ):
            return None
    sizes: list[Size] = []
    reduced: list[bool] = []
    host_basis: list[tuple[int, Size]] = []
    guest_basis: list[tuple[int, Size] | None] = []
    theirs = len(guest.sizes) - 1
    their_step: Size = 1
    for mine in reversed(range(len(host.sizes))):
        my_step: Size = 1
        while not same(my_step, host.sizes[mine]):
            size, flag = _quotient(host.sizes[mine], my_step), host.reduced[mine]
            if mine not in spanned:
                guest_basis.append(None)
            else:
                if theirs < 0:
                    return None
                rest = _quotient(guest.sizes[theirs], their_step)
                if not (same(size, rest) or divides(size, rest)):
                    if not divides(rest, size):
                        return None
                    size = rest
                if any(host.reduced) and any(guest.reduced) and flag != guest.reduced[theirs]:
                    return None
                flag = flag or guest.reduced[theirs]
                guest_basis.append((theirs, their_step))
                theirs, their_step = (
                    (theirs - 1, 1) if same(size, rest) else (theirs, their_step * size)
                )
            sizes.append(size)
            reduced.append(flag)
            host_basis.append((mine, my_step))
            my_step = my_step * size
    if sizes and hint(sizes[0]) < min(8, *(hint(e.sizes[-1]) for e in (host, guest) if e.sizes)):
        return None
    return (
        host.rebased(sizes[::-1], reduced[::-1], host_basis[::-1]),
        guest.rebased(sizes[::-1], reduced[::-1], guest_basis[::-1]),
    )


def _quotient(size: Size, step: Size) -> Size:
    return size if same(step, 1) else quotient(size, step)


def _without_dead_stores(steps: Sequence[Command]) -> list[Command]:
    read: set[Buffer] = set()

    def is_needed(buffer: Buffer | None) -> bool:
        if buffer is None or buffer.lies_in:
            return True
        return buffer.home is not Home.SCRATCH or buffer in read

    result: list[Command] = []
    for step in reversed(steps):
        if isinstance(step, Loop):
            read.update(e.buffer for e in step.code if e.buffer and e.sweep)
            step = step.pruned(n for n in step.effects() if is_needed(step.code[n].buffer))
            is_live = bool(step.code)
        else:
            is_live = isinstance(step, Control) or any(map(is_needed, step.writes))
        if is_live:
            read.update(buffer.root for buffer in step.reads)
            result.append(step)
    return result[::-1]
