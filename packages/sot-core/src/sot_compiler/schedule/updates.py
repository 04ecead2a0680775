"""Has a function's updates written straight into its inputs, after everything that can fail.

Until now, each update has had a pending buffer of its own:

    pending = weight - rate * gradient          other = g @ weight.T
    other = g @ weight.T                   ->   weight = weight - rate * gradient

Where the input's old contents are still needed, the pending buffer stays, and is copied at the end.
A scatter into an input changes only its own elements.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence

from sot_compiler.ir.symbols import product, same
from sot_compiler.schedule.loops import Loop, copying
from sot_compiler.schedule.tree import Command, Control, Copy, KernelCall, may_refuse
from sot_compiler.views import Buffer, Index, dense_strides


def in_place(steps: Sequence[Command], targets: Mapping[Buffer, Buffer]) -> list[Command]:
    """``targets`` gives the input for each pending buffer."""
    if not targets:
        return list(steps)
    final = _final_loops(steps, targets)
    # A kernel may run out of memory.
    is_fallible = [isinstance(step, KernelCall) or may_refuse(step) for step in steps]
    barrier = max((place + 1 for place, flag in enumerate(is_fallible) if flag), default=0)
    early = [step for step in steps[:barrier] if step not in final]
    late = [*(step for step in steps[:barrier] if step in final), *steps[barrier:]]
    late = _with_clearing_last(late, targets)

    writers = collections.Counter(b for step in (*early, *late) for b in set(step.writes))
    last_read = {buffer: place for place, step in enumerate(late) for buffer in step.reads}
    moved: dict[Buffer, Buffer] = {}
    changed_in_place: set[Command] = set()
    for place, step in enumerate(late):
        if step not in final:
            continue
        for pending in targets.keys() & step.writes:
            target = targets[pending]
            if last_read.get(target, place) > place:
                continue
            if isinstance(step, Copy):  # The loops that change the copy change the input instead.
                moved[pending] = target
                changed_in_place.add(step)
            elif (
                isinstance(step, Loop)
                and writers[pending] == 1
                and _may_share(step, pending, target)
            ):
                moved[pending] = target
    late = [step for step in late if step not in changed_in_place]
    for step in late:
        if not isinstance(step, Control):
            step.move(moved)
    copies = [
        copying(pending, target) for pending, target in targets.items() if pending not in moved
    ]
    return [*early, *late, *copies]


def _final_loops(steps: Sequence[Command], targets: Mapping[Buffer, Buffer]) -> set[Command]:
    """The loops that write updates, and that only other such loops wait for."""
    final: set[Command] = set()
    awaited: set[Buffer] = set()
    for step in reversed(steps):
        is_update = any(buffer in targets for buffer in step.writes)
        if isinstance(step, Copy):
            is_movable = targets.get(step.target) is step.source
        else:
            is_movable = isinstance(step, Loop) and not step.may_fail
        if is_update and is_movable and awaited.isdisjoint(step.writes):
            final.add(step)
        else:
            awaited.update(step.reads, step.writes)
    return final


def _may_share(loop: Loop, pending: Buffer, target: Buffer) -> bool:
    """Whether the loop is done with each element of the target by the time that it stores there."""
    accesses = [each for each in loop.code if each.buffer in (pending, target)]
    if all(each.buffer is pending for each in accesses):
        return True
    is_plain = all(len(each.args) == (each.buffer is pending) for each in accesses)
    indices = {repr(each.index) for each in accesses}
    assert accesses[0].index
    is_one_to_one = not any(same(stride, 0) for stride in accesses[0].index.strides)
    return is_plain and len(indices) == 1 and is_one_to_one and not any(loop.reduced)


def _with_clearing_last(
    steps: Sequence[Command], targets: Mapping[Buffer, Buffer]
) -> list[Command]:
    """An input that is set to zero, as a gradient is, is cleared by the loop that reads it last."""
    readers = {buffer: step for step in steps for buffer in step.reads}
    writers = collections.Counter(buffer for step in steps for buffer in set(step.writes))
    result: list[Command] = []
    last: list[Command] = []
    for step in steps:
        cleared = step.zeroed if isinstance(step, Loop) else []
        if (
            len(cleared) != 1
            or cleared[0] not in targets
            or cleared[0] in readers
            or writers[cleared[0]] > 1
        ):
            result.append(step)
        elif not _adopt_clearing(readers.get(targets[cleared[0]]), cleared[0], targets):
            assert isinstance(step, Loop)
            step.code[-1] = step.code[-1]._replace(if_changed=True)
            last.append(step)
    return result + last


def _adopt_clearing(
    reader: Command | None, pending: Buffer, targets: Mapping[Buffer, Buffer]
) -> bool:
    if (
        not isinstance(reader, Loop)
        or any(reader.reduced)
        or targets.keys().isdisjoint(reader.writes)
    ):
        return False
    whole = Index(0, dense_strides(tuple(reader.sizes)))
    if not same(product(reader.sizes), pending.size):
        return False
    if any(repr(index) != repr(whole) for index in _indices(reader, targets[pending])):
        return False
    reader.add_zeroing(pending, if_changed=True)
    return True


def _indices(loop: Loop, buffer: Buffer) -> Iterator[Index]:
    return (index for each, index in loop.accesses() if each.buffer is buffer)
