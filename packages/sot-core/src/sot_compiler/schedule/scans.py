"""Writes a scan as one step: a C loop around the code of its body's steps.

A state has a row for each round and one more. A round reads one row, and writes the next.
"""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from sot_compiler.codegen.writer import generate
from sot_compiler.ir import Node, item_bytes
from sot_compiler.ir.symbols import Size
from sot_compiler.schedule.fuse import Step
from sot_compiler.schedule.steps import Call
from sot_compiler.views import Buffer, View


class Scheduler(Protocol):
    def in_memory(self, node: Node) -> View: ...
    def in_order(self, node: Node) -> View: ...
    def copy(self, source: View, target: View) -> None: ...
    def nested(
        self, given: Mapping[Node, View], outputs: Sequence[tuple[Node, View]], kept: Sequence[Node]
    ) -> list[Step]: ...


class _Place(NamedTuple):
    """Where one of the body's tensors lies in the first round, and how far it moves in each."""

    buffer: Buffer
    offset: Size
    stride: Size


def emit_scan(node: Node, scheduler: Scheduler) -> tuple[Call, list[View]]:
    """The step, and the scan's results."""
    body, count, is_reversed = node.attrs["body"], node.attrs["states"], node.attrs["reverse"]
    length = node.inputs[count].shape[0]
    first, last, read, written = (length, 0, 1, 0) if is_reversed else (0, length, 0, 1)
    rows = [View.allocate((length + 1, *each.shape), each.dtype) for each in body.inputs[:count]]
    for view, initial in zip(rows, node.inputs):
        scheduler.copy(scheduler.in_memory(initial), _row(view, first))
    stacks = [View.allocate((length, *each.shape), each.dtype) for each in body.outputs[count:]]
    end = count + node.attrs["sequences"]
    operands = [scheduler.in_order(each) for each in node.inputs[count:]]
    sources = [
        *(_moving(view, read) for view in rows),
        *(_moving(view, 0) for view in operands[: end - count]),
        *(_Place(view.buffer, view.offset, 0) for view in operands[end - count :]),
    ]
    targets = [*(_moving(view, written) for view in rows), *(_moving(view, 0) for view in stacks)]

    given, outputs = (
        [(each, _tensor(each)) for each in part] for part in (body.inputs, body.outputs)
    )
    places = {view.buffer: place for (_, view), place in zip(given + outputs, sources + targets)}
    call = Call("scan")
    steps = scheduler.nested(dict(given), outputs, body.checks)
    blocks = [_inlined(s if isinstance(s, Call) else generate(s), call, places) for s in steps]
    rounds = f"n[{call.number(length)}].integer"
    head = (
        f"round = {rounds} - 1; round >= 0; round--"
        if is_reversed
        else f"round = 0; round < {rounds}; round++"
    )
    call.code = f"for (int64_t {head}) {{\n{textwrap.indent(''.join(blocks), '    ')}}}\nreturn 0;"
    histories = [
        v._replace(shape=(length, *v.shape[1:]), offset=_row(v, read).offset) for v in rows
    ]
    return call, [*(_row(view, last) for view in rows), *histories, *stacks]


def _inlined(inner: Call, call: Call, places: Mapping[Buffer, _Place]) -> str:
    """A block in which ``p``, ``n``, ``begin`` and ``end`` are the inner step's."""
    pointers = []
    for buffer, offset in inner.pointers:
        home, start, stride = places.get(buffer) or _Place(buffer, 0, 0)
        number = call.pointer(home, start + offset, write=buffer in inner.writes)
        step = call.number(stride * item_bytes(buffer.dtype))
        pointers.append(f"(char *)p[{number}] + round * n[{step}].integer")
    numbers = [f"n[{call.number(value, is_real=is_real)}]" for value, is_real in inner.numbers]
    call.routines |= inner.routines
    code, _, ending = inner.code.rpartition("\nreturn ")
    lines = [
        f"void *const pointers[] = {{{', '.join([*pointers, '0'])}}};",
        f"const sot_number numbers[] = {{{', '.join([*numbers, '{0}'])}}};",
        f"const int64_t begin = 0, end = n[{call.number(inner.count)}].integer;",
        "void *const *p = pointers;",
        "const sot_number *n = numbers;",
        code,
        f"if ({ending.rstrip(';')}) return 1;",
    ]
    return "{\n" + textwrap.indent("\n".join(lines), "    ") + "\n}\n"


def _tensor(node: Node) -> View:
    return View.allocate(node.shape, node.dtype, home="tensor")


def _row(view: View, row: Size) -> View:
    return View(view.buffer, view.shape[1:], view.strides[1:], view.offset + row * view.strides[0])


def _moving(view: View, row: int) -> _Place:
    return _Place(view.buffer, _row(view, row).offset, view.strides[0])
