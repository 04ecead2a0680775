"""Has a function's updates written straight into its inputs, after everything that can fail.

Until now, each update has had a pending buffer of its own:

    pending = weight - rate * gradient          other = g @ weight.T
    other = g @ weight.T                   ->   weight = weight - rate * gradient

Where the input's old contents are still needed, the pending buffer stays, and is copied at the end.
"""

from __future__ import annotations

import collections
from collections.abc import Container, Iterator, Mapping, Sequence

from sot_compiler.ir.symbols import product, same
from sot_compiler.schedule.fuse import Step
from sot_compiler.schedule.loops import Instruction, Loop
from sot_compiler.views import Buffer, Index, dense_strides


def in_place(steps: Sequence[Step], targets: Mapping[Buffer, Buffer]) -> list[Step]:
    """``targets`` gives the input for each pending buffer."""
    if not targets:
        return list(steps)
    final = _final_loops(steps, targets)
    # A kernel may run out of memory.
    is_fallible = [not isinstance(step, Loop) or step.may_fail for step in steps]
    barrier = max((place + 1 for place, flag in enumerate(is_fallible) if flag), default=0)
    early = [step for step in steps[:barrier] if step not in final]
    late = [*(step for step in steps[:barrier] if step in final), *steps[barrier:]]
    late = _with_clearing_last(late, targets)

    writers = collections.Counter(b for step in (*early, *late) for b in set(step.writes))
    last_read = {buffer: place for place, step in enumerate(late) for buffer in step.reads}
    moved: dict[Buffer, Buffer] = {}
    for place, step in enumerate(late):
        for pending in set(step.writes) & targets.keys() if step in final else ():
            assert isinstance(step, Loop)
            target = targets[pending]
            is_last = writers[pending] == 1 and last_read.get(target, place) <= place
            if is_last and _may_share(step, pending, target):
                moved[pending] = target
    for step in late:
        if isinstance(step, Loop) and step in final:
            step.code = [
                each._replace(buffer=moved[each.buffer]) if each.buffer in moved else each
                for each in step.code
            ]
    copies = [_copy(pending, target) for pending, target in targets.items() if pending not in moved]
    return [*early, *late, *copies]


def _final_loops(steps: Sequence[Step], pending: Container[Buffer]) -> set[Step]:
    """The loops that write updates, and that only other such loops wait for."""
    final: set[Step] = set()
    awaited: set[Buffer] = set()
    for step in reversed(steps):
        is_update = any(buffer in pending for buffer in step.writes)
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


def _with_clearing_last(steps: Sequence[Step], targets: Mapping[Buffer, Buffer]) -> list[Step]:
    """An input that is set to zero, as a gradient is, is cleared by the loop that reads it last."""
    readers = {buffer: step for step in steps for buffer in step.reads}
    result, last = [], []
    for step in steps:
        pending = _cleared_by(step)
        if pending is None or pending not in targets or pending in readers:
            result.append(step)
        elif not _adopt_clearing(readers.get(targets[pending]), pending, targets):
            assert isinstance(step, Loop)
            step.code[-1] = step.code[-1]._replace(value="if changed")
            last.append(step)
    return result + last


def _cleared_by(step: Step) -> Buffer | None:
    if not isinstance(step, Loop) or [each.op for each in step.code] != ["constant", "store"]:
        return None
    constant, store = step.code
    assert store.buffer
    is_whole = same(product(step.sizes), store.buffer.size)
    return store.buffer if is_whole and repr(constant.value) in ("0", "0.0") else None


def _adopt_clearing(reader: Step | None, pending: Buffer, targets: Mapping[Buffer, Buffer]) -> bool:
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
    zero = reader.add(Instruction("constant", pending.dtype, value=0))
    reader.add(Instruction("store", pending.dtype, (zero,), pending, whole, value="if changed"))
    return True


def _indices(loop: Loop, buffer: Buffer) -> Iterator[Index]:
    return (index for each, index in loop.accesses() if each.buffer is buffer)


def _copy(source: Buffer, target: Buffer) -> Loop:
    loop, whole = Loop([source.size], [False]), Index(0, (1,))
    value = loop.add(Instruction("load", source.dtype, (), source, whole))
    loop.add(Instruction("store", source.dtype, (value,), target, whole))
    return loop
