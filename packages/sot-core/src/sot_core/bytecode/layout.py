"""How CPython's frame looks at each opcode, and which parts of it the lowered stack leaves out."""

from __future__ import annotations

import enum
from typing import NamedTuple

from sot_core.bytecode.decoding import Opcode, Protection


class Kind(enum.Enum):
    """What an entry of CPython's stack holds."""

    VALUE = "an ordinary value"
    NULLABLE = "a local that an inlined comprehension has put aside; it may be unbound"
    SAVED = "the exception that was being handled before the current handler began"
    NULL = "the empty half of a call's two callable entries"
    LASTI = "the offset at which an exception was raised"
    TYPE = "before 3.11: the type of the exception below it"
    TRACEBACK = "before 3.11: the traceback of the exception above it"
    SAVED_PART = "before 3.11: the type or the traceback of a SAVED exception"


VISIBLE = (Kind.VALUE, Kind.NULLABLE, Kind.SAVED)
"""The kinds that are on the lowered stack too."""

Layout = tuple[Kind, ...]


def count_visible(layout: Layout) -> int:
    return sum(kind in VISIBLE for kind in layout)


class BlockEntry(NamedTuple):
    """Before 3.11, an entry of the block stack: a ``try``, or with no target a running handler."""

    target: int | None
    level: int


class OpcodeSite(NamedTuple):
    """CPython's frame just before an opcode runs."""

    opcode: Opcode
    layout: Layout
    blocks: tuple[BlockEntry, ...]
    protection: Protection | None

    @property
    def kept(self) -> Layout:
        """The part of the stack that is still needed if the opcode raises."""
        if self.blocks:
            target, level = self.blocks[-1]
            return self.layout[: level + 3 if target is None else level]
        return self.layout[: self.protection.depth] if self.protection else ()
