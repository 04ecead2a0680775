"""Lends an input that is only ever cleared, as a leaf's gradient is, to a temporary of its size.

    gradient = x.T @ g                           grad = x.T @ g
    weight = weight - rate * gradient       ->   weight = weight - rate * grad
    grad = 0                                     grad = 0

So a training step holds its gradients once, and clears them while they are in the cache.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence

from sot_compiler.ir.symbols import product, same
from sot_compiler.schedule.fuse import Step
from sot_compiler.schedule.loops import SMALL_LOOP, Instruction, Loop
from sot_compiler.views import Buffer, Index


def borrow_cleared(steps: Sequence[Step], targets: Mapping[Buffer, Buffer]) -> list[Step]:
    """``targets`` gives the input for each pending buffer."""
    read = {buffer for step in steps for buffer in step.reads}
    idle = {pending for pending, target in targets.items() if read.isdisjoint((pending, target))}
    clearing = {
        step: cleared
        for step in steps
        if (cleared := _zeroed_by(step)) and all(_is_large(b) and b in idle for b in cleared)
    }
    lenders: dict[tuple[str, object], list[Buffer]] = collections.defaultdict(list)
    for pending in (buffer for cleared in clearing.values() for buffer in cleared):
        lenders[pending.dtype, pending.size].append(targets[pending])
    homes = {
        buffer: lenders[buffer.dtype, buffer.size].pop()
        for buffer in _gradients(steps, targets)
        if _is_large(buffer) and lenders[buffer.dtype, buffer.size]
    }
    if not homes:
        return list(steps)
    # One loop for each, so that each can join the last loop that reads its input.
    last = [_zeroing(buffer) for cleared in clearing.values() for buffer in cleared]
    return [*(_moved(step, homes) for step in steps if step not in clearing), *last]


def _is_large(buffer: Buffer) -> bool:
    return isinstance(buffer.size, int) and buffer.size >= SMALL_LOOP


def _zeroed_by(step: Step) -> list[Buffer]:
    """The buffers that the step fills with zeros, if it does nothing else."""
    if not isinstance(step, Loop):
        return []
    for each in step.code:
        is_zero = each.op == "constant" and repr(each.value) in ("0", "0.0")
        is_whole = (
            each.op == "store" and each.buffer and same(product(step.sizes), each.buffer.size)
        )
        if not (is_zero or is_whole):
            return []
    return step.writes


def _gradients(steps: Sequence[Step], targets: Mapping[Buffer, Buffer]) -> Iterator[Buffer]:
    """The temporaries that updates are made of, and that are born after the last check of data."""
    checks = (place for place, step in enumerate(steps) if isinstance(step, Loop) and step.may_fail)
    start = max(checks, default=-1) + 1
    seen = {buffer for step in steps[:start] for buffer in step.writes}
    for step in steps[start:]:
        for buffer in () if targets.keys().isdisjoint(step.writes) else step.reads:
            if buffer.home == "scratch" and buffer not in seen:
                seen.add(buffer)
                yield buffer


def _moved(step: Step, homes: Mapping[Buffer, Buffer]) -> Step:
    if isinstance(step, Loop):
        step.code = [
            each._replace(buffer=homes[each.buffer])
            if each.buffer and each.buffer in homes
            else each
            for each in step.code
        ]
    else:
        step.reads, step.writes = (
            [homes.get(b, b) for b in each] for each in (step.reads, step.writes)
        )
        step.pointers = {(homes.get(b, b), offset): n for (b, offset), n in step.pointers.items()}
    return step


def _zeroing(buffer: Buffer) -> Loop:
    loop = Loop([buffer.size], [False])
    zero = loop.add(Instruction("constant", buffer.dtype, value=0))
    loop.add(Instruction("store", buffer.dtype, (zero,), buffer, Index(0, (1,))))
    return loop
