"""Writes a pass as the table that the C extension runs (see extension/programs.c).

The C code is the same for all values of the symbols. Only the table is filled in anew.
"""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from sot_compiler.ir import item_bytes
from sot_compiler.ir.symbols import Expr, Number, hint
from sot_compiler.schedule import memory as arena
from sot_compiler.schedule.indexing import Buffer
from sot_compiler.schedule.steps import Call
from sot_compiler.toolchain.units import Build
from sot_core.backends.native import _call, tensors
from sot_core.backends.native.passes import Pass


class _InSlot(NamedTuple):
    """A word to which the offset of a slot is added."""

    slot: arena.Slot
    offset: Number


class Template:
    """A table in which each word is the sum of a number, a formula and the offset of a slot.

    ``saved`` is the block that a forward pass returns last, and a backward pass takes first.
    """

    def __init__(
        self,
        code: Pass,
        build: Build,
        saved: Mapping[Buffer, arena.Slot] | None,
        *,
        is_backward: bool,
    ) -> None:
        table = _Table(code, build, saved, is_backward)
        self._blocks = [len(block) for block in table.blocks]
        numbers = {slot: n for n, slot in enumerate(itertools.chain(*table.blocks), 1)}
        slots = [numbers[word.slot] if isinstance(word, _InSlot) else 0 for word in table.words]
        words = [word.offset if isinstance(word, _InSlot) else word for word in table.words]
        texts = {"0": 0}
        terms = [texts.setdefault(w.text, len(texts)) if isinstance(w, Expr) else 0 for w in words]
        fixed = [0 if isinstance(word, Expr) else word for word in words]
        self._words = np.array([fixed, terms, slots], np.int64)
        slot_sizes = [f"max(0, 0, {', '.join(slot.sizes)})" for slot in numbers]
        least = f"min(1, 1, {', '.join(dict.fromkeys(map(repr, table.sizes)))})"
        source = f"{least}, [{', '.join(texts)}], [{', '.join(slot_sizes)}]"
        self._formulas = compile(source, "<sot sizes>", "eval")

    def program(
        self, symbols: Mapping[str, Any], fallback: Callable[..., Any] | None
    ) -> _call.Program | None:
        """``None`` if some tensor would be empty."""
        least, terms, sizes = eval(self._formulas, _NAMESPACE, symbols)
        if least < 1:
            return None
        offsets, lengths = [0], map(arena.aligned, sizes)
        for count in self._blocks:
            offsets += [0, *itertools.accumulate(itertools.islice(lengths, count))][:-1]
        fixed, term, slot = self._words
        table = fixed + np.array(terms, np.int64)[term] + np.array(offsets, np.int64)[slot]
        return _call.Program(table.tobytes(), fallback)


class _Table:
    """The ``words`` of a pass, the slots of its two ``blocks``, and its buffers' ``sizes``."""

    def __init__(
        self, code: Pass, build: Build, saved: Mapping[Buffer, arena.Slot] | None, is_backward: bool
    ) -> None:
        scratch = arena.shared(code.calls, ("scratch", "pending"))
        self._homes = {**(saved or {}), **scratch}
        # The offset of an empty slot at the end of a block is the size of that block.
        scratch_end, saved_end = arena.Slot(), arena.Slot()
        self.blocks = [
            [*dict.fromkeys(slots.values()), end]
            for slots, end in ((scratch, scratch_end), (saved or {}, saved_end))
        ]
        operands = _descriptions(code)
        if saved is not None:
            block = tensors.block_description(_InSlot(saved_end, 0))
            operands = {None: block, **operands} if is_backward else {**operands, None: block}
        self._bases = {buffer: place for place, buffer in enumerate(operands, 1)}
        self.sizes = [buffer.size for buffer in (*self._bases, *self._homes) if buffer]

        inputs = len(code.inputs) + is_backward
        most_pointers = max((len(call.pointers) for call in code.calls), default=0)
        parallel = build.address(code.calls[0], "run_in_parallel") if code.calls else 0
        header = inputs, len(operands) - inputs, len(code.calls), _InSlot(scratch_end, 0)
        self.words: list[Any] = [*header, most_pointers, parallel]
        self.words += itertools.chain(*operands.values())
        distinct = {call.code: call for call in code.calls}
        addresses = {text: build.address(call) for text, call in distinct.items()}
        for call in code.calls:
            self.words += [addresses[call.code], *self._step(call)]

    def _step(self, call: Call) -> list[Any]:
        words: list[Any] = [call.count, call.cycles, len(call.pointers), len(call.numbers)]
        for buffer, offset in call.pointers:
            offset = offset * item_bytes(buffer.dtype)
            if buffer.home == "tensor":
                words += [self._bases[buffer], offset]
            else:
                base = self._bases[None] if buffer.home == "saved" else 0
                words += [base, _InSlot(self._homes[buffer], offset)]
        for value, is_real in call.numbers:
            if isinstance(value, Expr):
                words.append(Expr("real" if is_real else "integer", (value,), hint(value)))
            else:
                words.append(_real(value) if is_real else _integer(value))
        return words


def _descriptions(code: Pass) -> dict[Buffer | None, list[Any]]:
    written = {buffer for call in code.calls for buffer in call.writes}
    return {
        view.buffer: tensors.description(
            view.shape,
            view.buffer.dtype,
            is_written=view.buffer in written,
            needs_gradient=view.buffer in code.leaves,
        )
        for view in (*code.inputs, *code.outputs)
    }


def _real(number: float) -> int:
    """The word with the bits of a double."""
    word: int = struct.unpack("q", struct.pack("d", number))[0]
    return word


def _integer(number: float) -> int:
    """As C converts it, which wraps an integer, and makes the least one of NaN or infinity."""
    return (int(number) + 2**63) % 2**64 - 2**63 if math.isfinite(number) else -(2**63)


_NAMESPACE = {"math": math, "real": _real, "integer": _integer}
