"""Places buffers in memory. Buffers that are never live together share a slot.

Most slots lie in the arena, which is laid out before the first command. A buffer whose size is set
later has a slot on the heap instead, as does each carried one.
"""

from __future__ import annotations

import collections
import enum
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sot_compiler.ir.symbols import Size, hint, symbols_in
from sot_compiler.schedule.loops import Loop
from sot_compiler.schedule.tree import (
    Allocate,
    Command,
    HandOver,
    If,
    While,
    roots_of,
    symbols_set_by,
    walk,
)
from sot_compiler.views import Buffer, Home

_ALIGNMENT = 64


class Known(enum.Enum):
    """When a size is."""

    ALWAYS = enum.auto()
    AT_THE_START = enum.auto()
    LATER = enum.auto()


@dataclass(eq=False)
class Slot:
    known: Known
    sizes: dict[str, Size] = field(default_factory=dict)
    """The bytes of its buffers, of which any may be the largest once symbols have values."""
    estimate: int = 0

    def hold(self, buffer: Buffer) -> Slot:
        self.sizes[repr(buffer.bytes)] = buffer.bytes
        self.estimate = max(self.estimate, hint(buffer.bytes))
        return self


def when_known(buffer: Buffer, late: Container[str]) -> Known:
    """``late`` has the names of the symbols that commands set."""
    if buffer.home is Home.CARRIED or any(s.name in late for s in symbols_in(buffer.size)):
        return Known.LATER
    return Known.ALWAYS if isinstance(buffer.size, int) else Known.AT_THE_START


def with_allocations(commands: Sequence[Command]) -> list[Command]:
    """With an ``Allocate`` before the first write to each buffer on the heap."""
    late, seen = symbols_set_by(commands), set[Buffer]()

    def in_body(body: Sequence[Command]) -> Iterator[Command]:
        for command in body:
            written = command.writes
            if isinstance(command, (If, While)):
                written = [each for each in command.results if each.home is not Home.CARRIED]
            for buffer in dict.fromkeys(each.root for each in written):
                is_given = isinstance(command, (HandOver, Allocate))
                if buffer not in seen and not is_given and when_known(buffer, late) is Known.LATER:
                    yield Allocate(buffer)
                seen.add(buffer)
            if isinstance(command, (If, While)):
                for inner in command.bodies:
                    inner[:] = [*in_body(inner)]
            yield command

    return [*in_body(commands)] if late else list(commands)


def side_by_side(buffers: Iterable[Buffer]) -> dict[Buffer, Slot]:
    return {buffer: Slot(when_known(buffer, ())).hold(buffer) for buffer in buffers}


def shared(commands: Sequence[Command]) -> dict[Buffer, Slot]:
    """A slot for each root that is neither a tensor nor saved."""
    late, moments = symbols_set_by(commands), [*_moments(commands, _count_uses(commands))]
    last_use = {buffer: place for place, moment in enumerate(moments) for buffer in moment.buffers}
    slots: dict[Buffer, Slot] = {}
    free: list[Slot] = []
    for place, (buffers, overwrites) in enumerate(moments):
        buffers = [each for each in buffers if each.home not in (Home.TENSOR, Home.SAVED)]
        dying = [b for b in buffers if last_use[b] == place and b.home is not Home.CARRIED]
        for buffer in sorted(buffers, key=lambda each: -hint(each.bytes)):
            if buffer in slots:
                continue
            known = when_known(buffer, late)
            # Writing over what has just been read saves fetching other memory, only to replace it.
            operands = [
                each
                for each in overwrites.get(buffer, ())
                if each in dying and each in slots and slots[each].known is not Known.LATER
            ]
            if buffer.home is Home.CARRIED:
                slot = Slot(known)
            elif operands and known is not Known.LATER:
                dying.remove(operands[0])
                slot = slots[operands[0]]
                slot.known = known if known is Known.AT_THE_START else slot.known
            else:
                slot = _take(free, buffer, known)
            slots[buffer] = slot.hold(buffer)
        free += [slots[buffer] for buffer in dying]
    return slots


class _Moment(NamedTuple):
    buffers: Sequence[Buffer]
    overwrites: Mapping[Buffer, Sequence[Buffer]]
    """For a buffer that is written, those that are read and may lie in the same memory."""


def _moments(commands: Sequence[Command], uses: Mapping[Buffer, int]) -> Iterator[_Moment]:
    """What a body shares with the commands around it is live from its start to its end."""
    for command in commands:
        if isinstance(command, (If, While)):
            inside = [each for body in command.bodies for each in body]
            outer = [b for b, count in _count_uses(inside).items() if count < uses[b]]
            lasting = _Moment([*dict.fromkeys([*outer, *(b.root for b in command.results)])], {})
            yield from (lasting, *_moments(inside, uses), lasting)
        else:
            overwrites = command.overwritable() if isinstance(command, Loop) else {}
            yield _Moment(roots_of(command), overwrites)


def _count_uses(commands: Sequence[Command]) -> collections.Counter[Buffer]:
    simple = (each for each in walk(commands) if not isinstance(each, (If, While)))
    return collections.Counter(buffer for command in simple for buffer in roots_of(command))


def _take(free: list[Slot], buffer: Buffer, known: Known) -> Slot:
    """The slot nearest in size; of equals, the one freed last, which is still in the cache."""
    size = hint(buffer.bytes)
    # A small buffer that lives long must not hold on to a slot that grows with the symbols.
    alike = [slot for slot in reversed(free) if slot.known is known]
    fitting = [slot for slot in alike if size <= slot.estimate <= 16 * size]
    smaller = [slot for slot in alike if slot.estimate < size]
    if not fitting and not smaller:
        return Slot(known)
    slot = min(fitting or smaller, key=lambda each: abs(each.estimate - size))
    free.remove(slot)
    return slot


def aligned(size: int) -> int:
    """As ``SOT_ALIGN`` in the executor."""
    return (size + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT + _ALIGNMENT * (size >= 4096)
