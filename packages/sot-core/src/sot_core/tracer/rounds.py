"""Finds the loop that a branch may leave, and makes one round of it a program of its own.

    while x.max() > 1:                 head: x = x / 2
        x = x / 2             ->             parts = appended(parts, x)
        parts.append(x)                      return x.max() > 1, x, parts

The instructions keep their places, so that the program can be entered wherever the frame stands.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from sot_core.bytecode.instructions import EXHAUSTED, BytecodeProgram, Instruction, Op
from sot_core.bytecode.liveness import live_slots, successors
from sot_core.bytecode.operations import advance
from sot_core.tracer.polyfills import branches as polyfills

_Code = Sequence[Instruction]
_PUSHES = (Op.CONST, Op.LOAD_LOCAL, Op.LOAD_SLOT, Op.LOAD_CELL, Op.LOAD_GLOBAL, Op.GLOBALS)


class BytecodeLoop(NamedTuple):
    head: int
    """Where a round begins."""
    inside: frozenset[int]
    """The instructions from which the head can be reached."""
    staying: bool
    """The answer with which the branch stays in the loop."""
    ends: frozenset[int]
    """Where the ways out of the loop have met. Python may have made copies of that code."""
    is_for: bool


def loop_at(program: BytecodeProgram, index: int) -> BytecodeLoop | None:
    """For the index of a ``BRANCH`` on a truth, one of whose sides leaves a loop."""
    code = program.instructions
    if code[index].op is not Op.BRANCH or code[index].argument[0] is not True:
        return None
    _, jumps_if, target = code[index].argument
    sides = {jumps_if: target, not jumps_if: index + 1}
    own = enumerate(code[: len(program.sites)])  # What `as_round` has added is in no loop.
    heads = {to: at for at, each in own for to in successors(each, at) if to <= at}
    for head, last in sorted(heads.items(), key=lambda pair: pair[1] - pair[0]):
        # Python 3.10 and later repeat a while's test before its first round.
        lines = {each.line for each in code[head : last + 1]}
        first = head
        while first and code[first - 1].line in lines and code[first - 1].op is not Op.STORE_LOCAL:
            first -= 1
        if not first <= index <= last or any(first <= h < head and heads[h] > last for h in heads):
            continue
        if code[head].op is Op.JUMP and code[head].argument >= len(program.sites):
            continue  # This program is a round of that loop.
        inside = _reaching(code, head, range(first, last + 1))
        staying = [answer for answer, side in sides.items() if side in inside]
        exits = {to for at in inside for to in successors(code[at], at)} - inside
        if len(staying) == 1 and (ends := _meeting(code, exits)):
            is_for = code[head + 1].op is Op.APPLY and code[head + 1].argument[0] is advance
            return BytecodeLoop(head, inside, staying[0], ends, is_for)
    return None


def _reaching(code: _Code, head: int, span: range) -> frozenset[int]:
    found = {head}
    while more := {
        at for at in span if at not in found and not found.isdisjoint(successors(code[at], at))
    }:
        found |= more
    return frozenset(found)


def _straight_from(code: _Code, index: int) -> list[int]:
    """Up to the first instruction that has not just one successor."""
    path = [index]
    while len(after := [*successors(code[path[-1]], path[-1])]) == 1 and after[0] not in path:
        path += after
    return path


def _meeting(code: _Code, exits: Collection[int]) -> frozenset[int]:
    """For each way out, the first place from which on all do the same."""

    def futures(start: int) -> dict[Any, int]:
        path = [at for at in _straight_from(code, start) if code[at].op is not Op.JUMP]
        if not path or code[path[-1]].op is not Op.RETURN:
            return {at: at for at in path}
        return {repr([code[at][:2] for at in path[n:]]): path[n] for n in range(len(path))}

    ways = [*map(futures, exits)]
    for future, at in ways[0].items():
        is_settled = code[at].op not in (Op.SHUFFLE, Op.RETURN)  # A for's iterator is gone.
        if is_settled and all(future in way for way in ways):
            return frozenset(way[future] for way in ways)
    return frozenset()


def _region(code: _Code, loop: BytecodeLoop) -> set[int]:
    """The loop, and the ways out of it up to their ends."""
    found, pending = set(loop.inside), [*loop.inside]
    while pending:
        at = pending.pop()
        new = set(successors(code[at], at)) - found - loop.ends
        found |= new
        pending += new
    return found


def appends_in(program: BytecodeProgram, loop: BytecodeLoop) -> dict[int, list[tuple[int, int]]]:
    """For each slot that the loop only appends to or indexes: each append's start and its call."""
    code, found, others = program.instructions, dict[int, list[tuple[int, int]]](), set()
    for at in sorted(_region(code, loop)):
        op, slot = code[at][:2]
        if op not in (Op.LOAD_LOCAL, Op.LOAD_SLOT, Op.STORE_LOCAL):
            continue
        following = [each[:2] for each in code[at + 1 : at + 3]]
        is_load = op is Op.LOAD_LOCAL
        is_append = is_load and following[0] == (Op.APPLY, (getattr, 1, ("append",)))
        is_indexed = is_load and following[0][0] is Op.CONST and type(following[0][1]) is int
        is_indexed = is_indexed and following[1] == (Op.APPLY, (operator.getitem, 2, ()))
        is_counted = code[at - 1][:2] == (Op.LOAD_GLOBAL, "len") and following[0] == (
            Op.CALL,
            (1, ()),
        )
        if is_append and (call := _call_as_statement(code, at + 2)):
            found.setdefault(slot, []).append((at + 1, call))
        elif not (is_indexed or (is_load and is_counted)):
            others.add(slot)
    return {slot: places for slot, places in found.items() if slot not in others}


def _call_as_statement(code: _Code, start: int) -> int | None:
    """The call that takes the one argument which begins there, if its result is dropped."""
    depth = 0
    for at in range(start, len(code) - 1):
        op, argument = code[at][:2]
        if op is Op.CALL and argument[0] == depth:
            is_dropped = code[at + 1][:2] == (Op.SHUFFLE, (1, ()))
            return at if argument == (1, ()) and is_dropped else None
        if op in _PUSHES:
            depth += 1
        elif op is Op.APPLY:
            depth += 1 - argument[1]
        elif op is Op.CALL:
            depth -= argument[0]
        elif op is Op.SHUFFLE:
            depth += len(argument[1]) - argument[0]
        else:
            break
    return None


def carried_slots(program: BytecodeProgram, loop: BytecodeLoop) -> tuple[list[int], frozenset[int]]:
    """The slots that a round changes and that are read later; and those read after the loop."""
    code, live = program.instructions, live_slots(program)
    stored = {code[at].argument for at in _region(code, loop) if code[at].op is Op.STORE_LOCAL}
    after = live[min(loop.ends)]
    return sorted(stored & (live[loop.head] | after)), after


def with_decisions(program: BytecodeProgram) -> BytecodeProgram:
    """In which a test of a number that only running the graph tells is a branch on a tensor."""
    code = [
        each._replace(argument=(polyfills.decide, 1, ()))
        if each.op is Op.APPLY and each.argument == (operator.truth, 1, ())
        else each
        for each in program.instructions
    ]
    return dataclasses.replace(program, instructions=tuple(code))


def as_round(
    program: BytecodeProgram,
    loop: BytecodeLoop,
    slots: Sequence[int],
    lists: Collection[int],
    numbers: range | None,
) -> tuple[BytecodeProgram, int]:
    """A program that returns whether the loop goes on, and those slots; and where a round starts.

    A ``for`` counts through ``numbers`` in one more slot, which is the last of the ``slots``.
    """
    code = list(with_decisions(program).instructions)
    model = code[loop.head]._replace(handler=None)

    def added(*parts: tuple[Op, Any]) -> int:
        code.extend(model._replace(op=op, argument=argument) for op, argument in parts)
        return len(code) - len(parts)

    def put(index: int, op: Op, argument: Any) -> None:
        code[index] = code[index]._replace(op=op, argument=argument)

    def ending(goes_on: bool) -> int:
        loads = [(Op.LOAD_SLOT, slot) for slot in slots]
        call = Op.APPLY, (polyfills.end_round, len(slots) + 1, ())
        return added((Op.CONST, goes_on), *loads, call, (Op.RETURN, None))

    appends = appends_in(program, loop)
    for slot in lists:
        for method, call in appends[slot]:
            put(method, Op.SHUFFLE, (0, ()))
            put(call, Op.APPLY, (polyfills.appended, 2, ()))
            put(call + 1, Op.STORE_LOCAL, slot)
    if numbers is not None:
        counter = Op.LOAD_SLOT, slots[-1]
        exhausted = added((Op.CONST, EXHAUSTED), (Op.JUMP, loop.head + 2))
        counting = added(
            *((Op.SHUFFLE, (1, ())), counter, (Op.APPLY, (operator.lt, 1, (numbers.stop,)))),
            *((Op.APPLY, (polyfills.decide, 1, ())), (Op.BRANCH, (True, False, exhausted))),
            *(counter, counter, (Op.APPLY, (operator.add, 1, (numbers.step,)))),
            *((Op.STORE_LOCAL, slots[-1]), (Op.JUMP, loop.head + 2)),
        )
        put(loop.head + 1, Op.JUMP, counting)
    code.append(code[loop.head])
    start = added((Op.JUMP, loop.head + 1)) - 1
    put(loop.head, Op.JUMP, ending(True))
    last = ending(False)
    for end in loop.ends:
        put(end, Op.JUMP, last)
    names = program.slots if numbers is None else (*program.slots, "<counter>")
    return dataclasses.replace(program, slots=names, instructions=tuple(code)), start
