"""Reads how far the running loops have got, to tell how much of some work is still to come."""

from __future__ import annotations

import collections
import functools
import gc
import inspect
import itertools
import operator
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType, GeneratorType
from typing import Any, NamedTuple

from sot_core.bytecode.decoding import has_for_loop
from sot_core.runtime._hook import frame_operands, type_lookup
from sot_core.tracer.frames import program_of

_SEQUENCES: tuple[Any, ...] = range(0), [], (), {}, {}.items(), {}.values()
_COUNTED: set[type] = {type(iter(each)) for each in _SEQUENCES} | {type(reversed([]))}
"""These know how many items are left, and asking them runs none of the program's code."""
_MOST_SEARCHED = 256


class _Loop(NamedTuple):
    rounds_left: int
    rounds_at_first: int
    spent_at_first: float


class Forecast:
    """For one piece of work that recurs. A loop of unknown length counts as nearly over."""

    def __init__(self) -> None:
        self._loops: dict[int, _Loop] = {}
        """By the address of the iterator, the outermost first."""

    @property
    def has_rounds_left(self) -> bool:
        return any(loop.rounds_left for loop in self._loops.values())

    def seconds_ahead(self, frames: Sequence[FrameType], spent: float) -> float:
        """``spent`` is what the work has taken so far. The innermost frame comes first."""
        earlier, self._loops, has_moved = self._loops, {}, False
        for iterator in reversed(list(_running_loops(frames))):
            left = operator.length_hint(iterator)
            loop = earlier.get(id(iterator))
            # In the next round of an outer loop, a new iterator may have the old one's address.
            if loop is None or has_moved or left > loop.rounds_left:
                loop = _Loop(left, left, spent)
            has_moved = has_moved or left < loop.rounds_left
            self._loops[id(iterator)] = loop._replace(rounds_left=left)
        ahead = 0.0
        for left, at_first, spent_at_first in reversed(self._loops.values()):
            rounds, seconds = at_first - left, spent - spent_at_first
            ahead += left * (seconds / rounds if rounds else seconds + ahead)
        return ahead


def _running_loops(frames: Sequence[FrameType]) -> Iterator[Any]:
    """The iterators that count their rounds, from the innermost loop."""
    is_resumed = False
    for frame in frames:
        code = frame.f_code
        opcode, depth = _waiting_in(code, frame.f_lasti)
        # A finaliser may run while an exception empties its caller's stack.
        if is_resumed and opcode != "FOR_ITER":
            return
        for operand in reversed(frame_operands(frame, depth)):
            if (iterator := _counted_in(operand)) is not None:
                yield iterator
        if code.co_name == "__del__":
            return
        is_resumed = bool(code.co_flags & inspect.CO_GENERATOR)


@functools.lru_cache(maxsize=256)
def _waiting_in(code: CodeType, offset: int) -> tuple[str, int]:
    """The opcode there, and how many entries of the stack it leaves alone while it calls."""
    if not has_for_loop(code):
        return "", 0
    try:
        sites = {site.opcode.start: site for site in reversed(program_of(code).sites)}
    except ValueError:  # No compiler has made this code.
        return "", 0
    for start, site in sites.items():
        name, end = site.opcode.name, site.opcode.end
        if start <= offset < end and end in sites and name.startswith(("CALL", "FOR_ITER")):
            return name, len(sites[end].layout) - 1
    return "", 0


def _counted_in(operand: Any) -> Any:
    """Looks through ``enumerate``, generators, data loaders and the like, for what they draw on."""
    queue = collections.deque([operand] if _is_iterator(operand) else [])
    for _ in range(_MOST_SEARCHED):
        if not queue:
            break
        each = queue.popleft()
        if type(each) in _COUNTED:
            return each
        if type(each) is itertools.cycle:
            continue
        parts = gc.get_referents(each)
        # Before 3.11, a generator keeps its state in a frame.
        holders = (FrameType,) if type(each) is GeneratorType else (tuple, dict)
        parts += gc.get_referents(*(part for part in parts if type(part) in holders))
        queue.extend(filter(_is_iterator, parts[:_MOST_SEARCHED]))
    return None


def _is_iterator(value: Any) -> bool:
    return type_lookup(type(value), "__next__", None) is not None
