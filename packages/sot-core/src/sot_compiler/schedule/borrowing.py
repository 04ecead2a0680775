"""Lends an input that is only ever cleared, as a leaf's gradient is, to a temporary of its size.

    gradient = x.T @ g                           grad = x.T @ g
    weight = weight - rate * gradient       ->   weight = weight - rate * grad
    grad = 0                                     grad = 0

So a training step holds its gradients once, and clears them while they are in the cache.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence

from sot_compiler.schedule.loops import SMALL_LOOP, Loop, zeroing
from sot_compiler.schedule.tree import Command, Control, may_refuse
from sot_compiler.views import Buffer, Home


def borrow_cleared(steps: Sequence[Command], targets: Mapping[Buffer, Buffer]) -> list[Command]:
    """``targets`` gives the input for each pending buffer."""
    read = {buffer for step in steps for buffer in step.reads}
    idle = {pending for pending, target in targets.items() if read.isdisjoint((pending, target))}
    clearing = {
        step: cleared
        for step in steps
        if isinstance(step, Loop) and (cleared := step.zeroed)
        if all(_is_large(buffer) and buffer in idle for buffer in cleared)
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
    last = [zeroing(buffer) for cleared in clearing.values() for buffer in cleared]
    kept = [step for step in steps if step not in clearing]
    for step in kept:
        if not isinstance(step, Control):
            step.move(homes)
    return [*kept, *last]


def _is_large(buffer: Buffer) -> bool:
    return isinstance(buffer.size, int) and buffer.size >= SMALL_LOOP


def _gradients(steps: Sequence[Command], targets: Mapping[Buffer, Buffer]) -> Iterator[Buffer]:
    """The temporaries that updates are made of, and that are born after the last check of data."""
    checks = (place for place, step in enumerate(steps) if may_refuse(step))
    start = max(checks, default=-1) + 1
    seen = {buffer for step in steps[:start] for buffer in step.writes}
    for step in steps[start:]:
        if targets.keys().isdisjoint(step.writes):
            continue
        for buffer in step.reads:
            if buffer.home is Home.SCRATCH and buffer not in seen:
                seen.add(buffer)
                yield buffer
