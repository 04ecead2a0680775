"""Which slots may still be read, so that a continuation need not keep or guard the others."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from sot_core.bytecode.emitter import ENDS_FLOW
from sot_core.bytecode.instructions import BytecodeProgram, Instruction, Op

__all__ = ["live_slots"]

_READS_SLOT = (Op.LOAD_LOCAL, Op.LOAD_SLOT, Op.MAKE_CELL, Op.LOAD_CELL, Op.STORE_CELL)
# In code that names one of these, any call may read every local.
_FRAME_READERS = frozenset(
    {"locals", "vars", "dir", "eval", "exec", "breakpoint", "set_trace"}
    | {"_getframe", "currentframe", "f_locals"}
)


def live_slots(program: BytecodeProgram) -> Sequence[frozenset[int]]:
    """For each index, the slots that may be read from there on, by handlers too."""
    instructions = program.instructions
    reads = list(_reads(program))
    live = [0] * len(instructions)
    changed = True
    while changed:
        changed = False
        for index in reversed(range(len(instructions))):
            instruction = instructions[index]
            mask = 0
            for successor in successors(instruction, index):
                mask |= live[successor]
            if instruction.op is Op.STORE_LOCAL:
                mask &= ~(1 << instruction.argument)
            if instruction.handler:
                mask |= live[instruction.handler.target]
            mask |= reads[index]
            if mask != live[index]:
                live[index], changed = mask, True
    slots = range(len(program.slots))
    sets = {mask: frozenset(slot for slot in slots if mask >> slot & 1) for mask in set(live)}
    return [sets[mask] for mask in live]


def successors(instruction: Instruction, index: int) -> Iterator[int]:
    """Where control can go if the instruction does not raise."""
    if instruction.op is Op.JUMP:
        yield instruction.argument
    elif instruction.op is Op.BRANCH:
        yield instruction.argument[2]
    if instruction.op not in ENDS_FLOW:
        yield index + 1


def _reads(program: BytecodeProgram) -> Iterator[int]:
    """For each instruction, a bit mask of the slots that it reads."""
    code = program.code
    everything = (1 << len(program.slots)) - 1
    by_any_call = everything if _FRAME_READERS.intersection(code.co_names) else 0
    by_super = 0
    if "__class__" in code.co_freevars:
        by_super = 1 | 1 << program.slots.index("__class__")
    for op, argument, *_ in program.instructions:
        if op in _READS_SLOT:
            yield 1 << argument
        elif op is Op.CALL:
            yield by_any_call | (0 if argument[0] else by_super)
        else:
            yield everything if op is Op.UNSUPPORTED else 0
