"""Places buffers in one block of memory. Buffers that are never live together share a slot."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from sot_compiler.ir.symbols import Size, hint
from sot_compiler.schedule.steps import Call
from sot_compiler.views import Buffer

_ALIGNMENT = 64
_IN_THE_ARENA = ("scratch", "pending")


@dataclass(eq=False)
class Slot:
    sizes: dict[str, Size] = field(default_factory=dict)
    """The bytes of its buffers, of which any may be the largest once symbols have values."""
    estimate: int = 0
    is_fixed: bool = True

    def hold(self, buffer: Buffer) -> Slot:
        self.sizes[repr(buffer.bytes)] = buffer.bytes
        self.is_fixed &= isinstance(buffer.bytes, int)
        self.estimate = max(self.estimate, hint(buffer.bytes))
        return self


def side_by_side(buffers: Iterable[Buffer]) -> dict[Buffer, Slot]:
    return {buffer: Slot().hold(buffer) for buffer in buffers}


def shared(calls: Sequence[Call]) -> dict[Buffer, Slot]:
    touched = [[b for b, _ in call.pointers if b.home in _IN_THE_ARENA] for call in calls]
    last_use = {buffer: place for place, buffers in enumerate(touched) for buffer in buffers}
    slots: dict[Buffer, Slot] = {}
    free: list[Slot] = []
    for place, (call, buffers) in enumerate(zip(calls, touched)):
        dying = [buffer for buffer in dict.fromkeys(buffers) if last_use[buffer] == place]
        for buffer in sorted(dict.fromkeys(buffers), key=lambda each: -hint(each.bytes)):
            if buffer in slots:
                continue
            # Writing over what has just been read saves fetching other memory, only to replace it.
            operands = [b for b in call.overwrites.get(buffer, ()) if b in dying and b in slots]
            if operands:
                dying.remove(operands[0])
            slot = slots[operands[0]] if operands else _take(free, buffer)
            slots[buffer] = slot.hold(buffer)
        free += [slots[buffer] for buffer in dying]
    return slots


def _take(free: list[Slot], buffer: Buffer) -> Slot:
    """The slot nearest in size; of equals, the one freed last, which is still in the cache."""
    size, is_fixed = hint(buffer.bytes), isinstance(buffer.bytes, int)
    # A small buffer that lives long must not hold on to a slot that grows with the symbols.
    alike = [slot for slot in reversed(free) if slot.is_fixed == is_fixed]
    fitting = [slot for slot in alike if size <= slot.estimate <= 16 * size]
    smaller = [slot for slot in alike if slot.estimate < size]
    if not fitting and not smaller:
        return Slot()
    slot = min(fitting or smaller, key=lambda each: abs(each.estimate - size))
    free.remove(slot)
    return slot


def aligned(size: int) -> int:
    """As ``SOT_ALIGN`` in the executor."""
    return (size + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT + _ALIGNMENT * (size >= 4096)
