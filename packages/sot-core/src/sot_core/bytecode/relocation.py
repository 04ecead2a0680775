"""Puts a prologue before a code object's bytecode, and moves all that refers to offsets."""

from __future__ import annotations

import dis
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

from sot_core.bytecode.decoding import (
    ABSOLUTE_JUMPS,
    JUMP_UNIT,
    JUMPS,
    VERSION,
    read_exception_table,
    read_opcodes,
)

_WIDE_JUMP = 8
"""The bytes of a jump with all three prefixes, whose size does not depend on its distance."""


class Setup(NamedTuple):
    """Before 3.11, a prologue's ``SETUP_FINALLY`` whose handler is in the original bytecode."""

    target: int


class Relocated(NamedTuple):
    fields: dict[str, Any]
    """For ``CodeType.replace``."""
    target: int
    """Where the prologue's target now lies."""


def encode(name: str, argument: int = 0, size: int = 2) -> bytes:
    """An opcode with the prefixes that it needs, or with enough to fill ``size`` bytes."""
    *prefixes, last = argument.to_bytes(max(size // 2, (argument.bit_length() + 7) // 8), "big")
    extended = (byte for prefix in prefixes for byte in (dis.EXTENDED_ARG, prefix))
    return bytes((*extended, dis.opmap[name], last))


def prepend(code: CodeType, prologue: Sequence[bytes | Setup], target: int) -> Relocated:
    """The prologue runs first, and then jumps to what was at the offset ``target``."""
    return (_shift if VERSION >= (3, 11) else _reassemble)(code, prologue, target)


# From 3.11 every jump is relative, so only the tables change.

_SAME_LINE = 0x80 | 13 << 3
_NO_LINE = 0x80 | 15 << 3


def _shift(code: Any, parts: Sequence[Any], target: int) -> Relocated:
    prologue = b"".join(parts)
    jump = encode("JUMP_FORWARD", target // 2)
    shift = len(prologue) + len(jump)
    lines = bytes((_SAME_LINE, 0)) * (len(prologue) // 2) + bytes((_NO_LINE,)) * (len(jump) // 2)
    handlers = bytearray()
    for start, end, handler, depth, lasti in read_exception_table(code):
        first = len(handlers)
        for number in (start + shift) // 2, (end - start) // 2, (handler + shift) // 2:
            handlers += _varint(number)
        handlers += _varint(depth << 1 | lasti)
        handlers[first] |= 0x80
    fields = {
        "co_code": prologue + jump + code.co_code,
        "co_linetable": lines + code.co_linetable,
        "co_exceptiontable": bytes(handlers),
    }
    return Relocated(fields, target + shift)


def _varint(number: int) -> bytes:
    shifts = reversed(range(0, number.bit_length() or 1, 6))
    return bytes(number >> shift & 0x3F | (0x40 if shift else 0) for shift in shifts)


# Before 3.11 absolute jumps move, and may outgrow their prefixes.


def _reassemble(code: Any, prologue: Sequence[bytes | Setup], target: int) -> Relocated:
    opcodes = list(read_opcodes(code))
    sizes = [_WIDE_JUMP if each.name in JUMPS else each.end - each.start for each in opcodes]
    moved: dict[int, int] = {}
    body = sum(_WIDE_JUMP if isinstance(part, Setup) else len(part) for part in prologue)
    position = body = body + _WIDE_JUMP
    for opcode, size in zip(opcodes, sizes):
        moved[opcode.start] = position
        position += size

    raw = bytearray()

    def jump(name: str, destination: int) -> bytes:
        origin = 0 if name in ABSOLUTE_JUMPS else len(raw) + _WIDE_JUMP
        return encode(name, (moved[destination] - origin) // JUMP_UNIT, _WIDE_JUMP)

    for part in prologue:
        raw += jump("SETUP_FINALLY", part.target) if isinstance(part, Setup) else part
    raw += jump("JUMP_ABSOLUTE", target)
    for opcode in opcodes:
        is_jump = opcode.name in JUMPS
        raw += (
            jump(opcode.name, opcode.target) if is_jump else code.co_code[opcode.start : opcode.end]
        )

    if VERSION >= (3, 10):
        lines = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}
        spans = [(size, lines.get(opcode.offset)) for opcode, size in zip(opcodes, sizes)]
        table = {"co_linetable": bytes(_line_table(code, [(body, None), *spans]))}
    else:
        line = next(opcode.line for opcode in opcodes if opcode.start == target)
        starts = [(moved[offset], line) for offset, line in dis.findlinestarts(code)]
        table = {"co_lnotab": bytes(_lnotab(code, [(0, line), *starts]))}
    return Relocated({"co_code": bytes(raw), **table}, moved[target])


def _line_table(code: CodeType, spans: Iterable[tuple[int, int | None]]) -> Iterator[int]:
    """3.10's format, from the size and the line of each span."""
    previous = code.co_firstlineno
    for size, line in spans:
        step = -128
        if line is not None:
            *leaps, step = _split(line - previous, 127)
            yield from (byte for leap in leaps for byte in (0, leap & 0xFF))
            previous = line
        for part in _split(size, 254):
            yield from (part, step & 0xFF)
            step = -128 if line is None else 0


def _lnotab(code: CodeType, starts: Iterable[tuple[int, int]]) -> Iterator[int]:
    """3.9's format, from the offset at which each line starts."""
    previous_offset, previous_line = 0, code.co_firstlineno
    for offset, line in starts:
        *leaps, distance = _split(offset - previous_offset, 254)
        yield from (byte for leap in leaps for byte in (leap, 0))
        for step in _split(line - previous_line, 127):
            yield from (distance, step & 0xFF)
            distance = 0
        previous_offset, previous_line = offset, line


def _split(total: int, limit: int) -> list[int]:
    """Parts that add up to ``total``, none further from zero than ``limit``."""
    whole = max(abs(total) - 1, 0) // limit
    part = limit if total > 0 else -limit
    return [part] * whole + [total - part * whole]
