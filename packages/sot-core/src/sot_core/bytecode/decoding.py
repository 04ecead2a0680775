"""Reads ``co_code`` into opcodes that stand alone: no prefixes, caches or relative jumps."""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

VERSION = sys.version_info[:2]
JUMP_UNIT = 1 if VERSION < (3, 10) else 2
"""How many bytes one step of a jump's argument is."""

JUMPS = frozenset(dis.opname[number] for number in (*dis.hasjrel, *dis.hasjabs))
ABSOLUTE_JUMPS = frozenset(dis.opname[number] for number in dis.hasjabs)


class Opcode(NamedTuple):
    name: str
    argument: int
    start: int
    """Where its first prefix lies, which is where jumps to it land."""
    offset: int
    end: int
    line: int
    keywords: tuple[str, ...] = ()

    @property
    def target(self) -> int:
        distance = self.argument * JUMP_UNIT
        if self.name in ABSOLUTE_JUMPS:
            return distance
        return self.end - distance if "BACKWARD" in self.name else self.end + distance


class Protection(NamedTuple):
    """A row of the exception table, in bytes."""

    start: int
    end: int
    target: int
    depth: int
    lasti: bool


def read_opcodes(code: CodeType) -> Iterator[Opcode]:
    """Each opcode, with its ``EXTENDED_ARG`` prefixes and inline caches folded in."""
    raw = code.co_code
    lines = dict(dis.findlinestarts(code))
    line = code.co_firstlineno
    start = argument = 0
    for offset in range(0, len(raw), 2):
        line = lines.get(offset) or line
        name = dis.opname[raw[offset]]
        if name == "CACHE":
            continue
        argument = argument << 8 | raw[offset + 1]
        if name != "EXTENDED_ARG":
            end = offset + 2
            while end < len(raw) and dis.opname[raw[end]] == "CACHE":
                end += 2
            yield Opcode(name, argument, start, offset, end, line)
            start, argument = end, 0


def decode(code: CodeType) -> dict[int, Opcode]:
    """The opcodes by their start. Those that only make sense together become one."""
    opcodes: list[Opcode] = []
    for opcode in read_opcodes(code):
        if opcode.name == "SET_FUNCTION_ATTRIBUTE":
            making = opcodes.pop()
            opcode = making._replace(argument=making.argument | opcode.argument, end=opcode.end)
        elif opcode.name == "MAKE_FUNCTION" and VERSION >= (3, 13):
            opcode = opcode._replace(argument=0)
        elif opcode.name in ("CALL", "CALL_KW", "CALL_FUNCTION_KW"):
            if opcodes[-1].name == "PRECALL":
                opcode = opcode._replace(start=opcodes.pop().start)
            if opcodes[-1].name == "KW_NAMES" or opcode.name.endswith("_KW"):
                names = opcodes.pop()
                opcode = opcode._replace(start=names.start, keywords=code.co_consts[names.argument])
        opcodes.append(opcode)
    return {opcode.start: opcode for opcode in opcodes}


def read_exception_table(code: CodeType) -> list[Protection]:
    """Empty before 3.11, where blocks are opened and closed by opcodes."""
    return [Protection(*row) for row in getattr(dis.Bytecode(code), "exception_entries", ())]


_DEFINING = """BUILD_CONST_KEY_MAP BUILD_TUPLE COPY DUP_TOP EXTENDED_ARG LOAD_CLOSURE LOAD_CONST
    LOAD_FAST MAKE_CELL MAKE_FUNCTION NOP RESUME RETURN_CONST RETURN_VALUE SET_FUNCTION_ATTRIBUTE
    STORE_NAME"""


def only_defines(body: CodeType) -> bool:
    """Whether a class body does nothing but name functions and constants."""
    return all(
        each.opname in _DEFINING.split() or (each.opname, each.argval) == ("LOAD_NAME", "__name__")
        for each in dis.get_instructions(body)
    )


@functools.lru_cache(maxsize=256)
def is_in_loop(code: CodeType, offset: int) -> bool:
    """Whether the opcode there can be reached again by a jump back."""
    end = len(code.co_code)
    if VERSION >= (3, 12):  # Handlers lie at the end of the code, and jump back from there.
        end = min((row.target for row in read_exception_table(code)), default=end)
    jumps = (each for each in read_opcodes(code) if each.name in JUMPS)
    return any(each.target <= offset < each.start < end for each in jumps)


def has_for_loop(code: CodeType) -> bool:
    return dis.opmap["FOR_ITER"] in code.co_code[::2]


@functools.lru_cache(maxsize=256)
def assigned_names(code: CodeType) -> frozenset[str]:
    """The variables that a function stores to."""
    names: set[str] = set()
    for each in dis.get_instructions(code):
        if each.opname.startswith(("STORE_FAST", "STORE_DEREF")):
            names.update(each.argval if type(each.argval) is tuple else [each.argval])
    return frozenset(names)
