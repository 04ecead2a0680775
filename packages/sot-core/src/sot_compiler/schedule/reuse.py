"""Drops each copy of a buffer that nothing reads afterwards, so that the copy's change is in place.

    b = copy(a)                          b lies in a
    b[indices] = updates         ->      b[indices] = updates

A loop's state has memory of its own, which can grow. So an append to one is in place too.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from sot_compiler.ir.symbols import same
from sot_compiler.schedule.loops import copying
from sot_compiler.schedule.tree import Allocate, Command, Copy, HandOver, If, While, walk
from sot_compiler.views import Buffer, Home


def without_copies(commands: Sequence[Command]) -> list[Command]:
    if not any(isinstance(command, Copy) for command in walk(commands)):
        return list(commands)
    return _in_body(commands, ())


def _in_body(commands: Sequence[Command], given_up: Collection[Buffer]) -> list[Command]:
    """``given_up`` has the buffers from outside that nothing reads after this body."""
    last_read = {b.root: place for place, command in enumerate(commands) for b in command.reads}
    own: set[Buffer] = set()
    result: list[Command] = []
    for place, command in enumerate(commands):
        dead = [
            root
            for root in {buffer.root for buffer in command.reads}
            if last_read.get(root, place) <= place and (root in own or root in given_up)
        ]
        if isinstance(command, If):
            command.then, command.otherwise = (_in_body(body, dead) for body in command.bodies)
        elif isinstance(command, While):
            command.body = _in_body(
                command.body, {b.root for b in command.results if b.home is Home.CARRIED}
            )
        if not isinstance(command, Copy):
            result.append(command)
        elif dead and _share(command.source, command.target, is_own=dead[0] in own):
            source, target = command.source, command.target
            last_read[target.root] = max(
                last_read.get(target, place), last_read.get(target.root, 0)
            )
            if not same(source.size, target.size):
                result.append(Allocate(target, keeps=True))
            continue
        else:
            result.append(copying(command.source, command.target))
        own.update(_born_in(command))
    return result


def _born_in(command: Command) -> Iterable[Buffer]:
    """What it writes, short of the memory that a body around it has been lent."""
    if isinstance(command, HandOver):
        return ()
    if isinstance(command, (If, While)):
        return command.results
    return (buffer for buffer in command.writes if not buffer.lies_in)


def _share(source: Buffer, target: Buffer, *, is_own: bool) -> bool:
    """Puts one of the two in the other's memory, if their homes allow that."""
    root = source.root
    if not same(source.start_in_root, 0):
        return False
    if root.home is Home.CARRIED:
        if target.lies_in or target.home not in (Home.SCRATCH, Home.CARRIED):
            return False
        target.lies_in = root
    elif root.home is not Home.SCRATCH or not same(root.size, target.size):
        return False
    elif target.home is Home.SCRATCH and not target.lies_in:
        target.lies_in = root
    elif is_own:
        root.lies_in = target
    else:
        return False
    return True
