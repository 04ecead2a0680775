"""Gives the rest of a frame to CPython.

CPython can only take over between two of its own opcodes. Up to the next such point, the few
lowered instructions that remain are carried out here.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, TracebackType
from typing import Any

from sot_core.bytecode import composites, operations, patterns
from sot_core.bytecode.instructions import UNBOUND, BytecodeProgram, Op, pop_many
from sot_core.bytecode.prologue import rebuild_frame
from sot_core.runtime._hook import call_handling, call_hooked, skip_code

__all__ = ["resume"]


def resume(
    program: BytecodeProgram,
    namespace: dict[str, Any],
    index: int,
    slots: list[Any],
    stack: list[Any],
    handled: BaseException | None,
    error: BaseException | None = None,
) -> Any:
    """Runs a frame, which must not be a generator's, from ``index`` on and returns its result.

    ``slots`` and ``stack`` are emptied, so that the frame holds the only references. A dead slot
    may be ``UNBOUND``. With ``error``, the instruction before ``index`` has raised it, and it
    already has its context and this frame's traceback entry.
    """
    frame = _Frame(program, namespace, index, slots, stack, handled, error)
    del handled, error
    rest: Callable[[], Any] | None
    try:
        while frame.is_between_opcodes():
            frame.step()
        # With the hook off, as it would be offered every function that the assembler calls.
        rest = call_hooked(None, frame.rest)
        slots.clear()
        stack.clear()
        return call_handling(frame.handled, rest)
    finally:
        # A traceback keeps this function's locals alive.
        slots.clear()
        stack.clear()
        frame.error = frame.handled = rest = None


class _Frame:
    def __init__(
        self,
        program: BytecodeProgram,
        namespace: dict[str, Any],
        index: int,
        slots: list[Any],
        stack: list[Any],
        handled: BaseException | None,
        error: BaseException | None,
    ) -> None:
        self.program, self.namespace, self.index = program, namespace, index
        self.slots, self.stack, self.handled, self.error = slots, stack, handled, error

    def is_between_opcodes(self) -> bool:
        instructions = self.program.instructions
        if self.error is not None:
            return instructions[self.index - 1].handler is not None
        is_done = instructions[self.index].op is Op.RETURN
        return not is_done and self.index not in self.program.entries

    def rest(self) -> Callable[[], Any]:
        if self.error is not None:
            self.handled = self.error
            return _reraise
        if self.index not in self.program.entries:
            return [self.stack.pop()].pop
        return rebuild_frame(
            self.program, self.namespace, self.index, self.slots, self.stack, self.handled
        )

    def step(self) -> None:
        stack, slots = self.stack, self.slots
        if self.error is not None:
            handler = self.program.instructions[self.index - 1].handler
            assert handler
            stack[handler.depth :] = [self.error]
            self.index, self.error = handler.target, None
            return
        op, argument, *_ = self.program.instructions[self.index]
        self.index += 1
        if op is Op.CONST:
            stack.append(argument)
        elif op is Op.GLOBALS:
            stack.append(self.namespace)
        elif op in (Op.LOAD_SLOT, Op.LOAD_LOCAL):
            # A load that can fail is always the first instruction of its opcode.
            stack.append(slots[argument])
        elif op is Op.STORE_LOCAL:
            slots[argument] = stack.pop()
        elif op is Op.MAKE_CELL:
            slots[argument] = (
                CellType() if slots[argument] is UNBOUND else CellType(slots[argument])
            )
        elif op is Op.STORE_CELL:
            # Likewise, only the store that ends a `del` is not the first.
            stack.pop()
            del slots[argument].cell_contents
        elif op is Op.SHUFFLE:
            stack += map(pop_many(stack, argument[0]).__getitem__, argument[1])
        elif op is Op.SPREAD:
            stack += reversed(stack.pop())
        elif op is Op.APPLY:
            function, count, constants = argument
            operands = (*pop_many(stack, count), *constants)
            is_call = function is operations.call_unpacked
            self._run(_call, *(operands if is_call else (function, operands, {})))
        elif op is Op.CALL:
            # A call with keywords is always an opcode of its own.
            function, *args = pop_many(stack, argument[0] + 1)
            self._run(_call, function, args, {})
        elif op is Op.JUMP:
            self.index = argument
        elif op is Op.BRANCH:
            if (stack.pop() is argument[0]) == argument[1]:
                self.index = argument[2]
        elif op is Op.RAISE:
            self._run(_raise, stack.pop())
        elif op is Op.RERAISE:
            self.error = stack.pop()
        elif op is Op.LOAD_HANDLED:
            stack.append(self.handled)
        elif op is Op.STORE_HANDLED:
            self.handled = stack.pop()
        else:
            raise ValueError(f"{self.program.code!r} cannot be resumed at {op.name}")

    def _run(self, action: Callable[..., Any], *args: Any) -> None:
        """Runs foreign code below a frame that has the user's file, name, line and globals."""
        code, line = self.program.code, self.program.instructions[self.index - 1].line
        disguised = call_hooked(None, _disguise, action, code.co_filename, code.co_name, line)
        try:
            stand_in = FunctionType(disguised, self.namespace)
            self.stack.append(call_handling(self.handled, stand_in, *args))
        except BaseException as error:
            self.error = error.with_traceback(_without_own_frames(error.__traceback__))


def _call(function: Any, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _raise(error: BaseException) -> None:
    raise error


def _reraise() -> None:
    raise  # Unlike `raise error`, this adds neither a context nor a traceback entry.


@functools.lru_cache(maxsize=1024)
def _disguise(action: Callable[..., Any], filename: str, name: str, line: int) -> CodeType:
    """The action's body is the one line after its ``def``."""
    first = max(line - 1, 0)
    code = action.__code__.replace(co_filename=filename, co_name=name, co_firstlineno=first)
    skip_code(code)
    return code


def _without_own_frames(entry: TracebackType | None) -> TracebackType | None:
    kept = []
    while entry:
        if entry.tb_frame.f_globals.get("__package__") != __package__:
            kept.append(entry)
        entry = entry.tb_next
    for outer in reversed(kept):
        outer.tb_next, entry = entry, outer
    return entry


def _hide_from_hook(*scopes: dict[str, Any]) -> None:
    for scope in scopes:
        for value in scope.values():
            if isinstance(value, FunctionType):
                skip_code(value.__code__)


_hide_from_hook(globals(), dict(vars(_Frame)), vars(composites), vars(operations), vars(patterns))
