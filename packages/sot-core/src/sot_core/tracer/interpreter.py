"""Simulates lowered bytecode on an explicit stack of frames."""

from __future__ import annotations

import builtins
import sys
import types
from collections.abc import Callable
from typing import Any

from sot_compiler.ir import symbols
from sot_core import signals
from sot_core.bytecode.instructions import UNBOUND, Op, pop_many
from sot_core.errors import BreakGraphError, FallbackError
from sot_core.reasons import (
    DataDependencyControlFlowBreak,
    DataDependencyOperationBreak,
    Location,
    SideEffectBreak,
)
from sot_core.tracer import budgets, calls, exceptions, lifetimes
from sot_core.tracer.containers import items_of, table_of
from sot_core.tracer.fields import get_field, set_field
from sot_core.tracer.frames import Author, Frame, program_of
from sot_core.tracer.heap import Heap
from sot_core.tracer.history import History
from sot_core.tracer.polyfills import protocol
from sot_core.tracer.recorder import Cut, Recorder
from sot_core.tracer.registry import Outcome
from sot_core.tracer.values import (
    FINISHED,
    NONE,
    NOTHING,
    Constant,
    Generator,
    Object,
    Raised,
    Unread,
    Variable,
    error,
    unsupported,
)
from sot_guards import Source

_LOOK_ONLY = (DataDependencyControlFlowBreak, DataDependencyOperationBreak, SideEffectBreak)
"""The commonest breaks. Their handlers give up before they change anything."""
_DELEGATE = protocol.delegate.__code__


class Tracer(Heap):
    """One attempt at one segment. It changes nothing outside itself, so it can be thrown away."""

    def __init__(
        self, history: History, origin: Location, log: Callable[[str], None] | None = None
    ) -> None:
        self.recorder = Recorder(self)
        super().__init__(history, self.recorder.open_tensor)
        self.frames: list[Frame] = []
        self.generators: list[Generator] = []
        self.step = 0
        """How many instructions have begun. A second attempt takes the same steps."""
        self.work = 0
        """Grows with each statement and user's frame: what a coarser break would lose."""
        self.advanced: list[Object] = []
        self.result: Variable | None = None
        self.exception: Variable | None = None
        self.callers_exception = self.observe(_current_exception)
        self.origin = origin
        self.sealed: Frame | None = None
        """The outermost frame of a part of Paddle in which no work may be captured."""
        self.parameters: frozenset[Variable] = frozenset()
        self.births: dict[int, Location] = {}
        """Where each generator and class was made, by step."""
        self.stand_ins: dict[Source, int] = {}
        """The classes that were made at translation time, each with its step."""
        self.callees: dict[Variable | int, calls.Callee] = {}
        """The functions that have been inlined. A constant is known by its address."""
        self.assumed: dict[str, symbols.Expr] = {}
        """The conditions on symbols that are being recorded for this trace."""
        self.assumers: list[str] = []
        """For each of them, the operator or line that assumed it."""
        self.context: Any = None
        """The runtime's, for a function that Paddle is to call later and that is translated too."""
        self._log = log
        self._stack_before: list[Variable] | None = None

    def run(self, stop: int | None = None) -> None:
        """Runs until the outermost frame is left, or until ``stop`` steps are done."""
        frames, handlers, log = self.frames, _HANDLERS, self._log
        while frames and self.step != stop:
            if signals.pending:
                # A handler may call translated code, whose assumptions are not this trace's.
                with symbols.recording():
                    signals.deliver()
            frame = frames[-1]
            op, argument, _, _, _ = frame.instructions[frame.index]
            frame.index += 1
            self.step += 1
            if self.must_end or (self.watched_objects and self._has_dropped_watched()):
                raise Cut
            if log and frame.author is Author.USER:
                log(f"{frame.place.location}: {op.name} {argument}")
            try:
                handlers[op](self, frame, argument)
            except Raised as raised:
                chain = op is not Op.RERAISE
                if raised.thrown_into:
                    # It is chained only to what the generator itself is handling.
                    chain = any(each.handled is not NONE for each in raised.thrown_into.frames)
                elif op is Op.RAISE and frame.program.code is _DELEGATE:
                    # What `yield from` could not pass on was thrown in too.
                    chain = frames[-2].handled is not NONE
                self.throw(raised.exception, chain=chain)
            if len(self.assumed) > len(self.assumers):
                self._note_assumer()

    def release(self) -> None:
        vars(self.recorder).clear()
        super().release()

    def call(self, function: Variable, /, *args: Variable, **kwargs: Variable) -> Outcome:
        return calls.call(self, function, args, kwargs)

    def inline(
        self, polyfill: Callable[..., Any], /, *args: Variable, **kwargs: Variable
    ) -> Outcome:
        return calls.inline(self, Constant(polyfill), args, kwargs)

    def throw(self, exception: Variable, *, chain: bool) -> None:
        """Unwinds to the nearest handler."""
        if chain:
            exceptions.set_context(self, exception)
        top = self.frames[-1]
        while self.frames:
            frame = self.frames[-1]
            last = frame.instructions[frame.index - 1] if frame.index else None
            if not (frame is top and last and last.op is Op.RERAISE):
                exceptions.extend_traceback(self, exception, frame)
            if last and last.handler:
                frame.stack[last.handler.depth :] = [exception]
                frame.index = last.handler.target
                return
            if frame.generator and frame.generator.cls is not types.GeneratorType:
                # The built-in iterator that it stands for would live on after the error.
                raise Cut(frame.generator.born)
            self._leave()
            if frame.looks_up:
                exceptions.name_attribute(exception, *frame.looks_up)
            if frame.generator and issubclass(self.type_of(exception), StopIteration):
                exception = exceptions.generator_leak(self, exception)
        self.exception = exception

    def resume(self, generator: Generator, sent: Variable | None, *, wants_marker: bool) -> None:
        """Pushes a generator's frames; ``sent`` is ``None`` if an exception is to be thrown in."""
        if generator.running:
            raise error(ValueError, "generator already executing")
        top = generator.frames[-1]
        if top.index and sent:
            top.stack.append(sent)
        generator.running, generator.wants_marker = True, wants_marker
        self._push(*generator.frames)

    @property
    def visible_frames(self) -> list[Frame]:
        """The frames that eager execution would have too."""
        return [frame for frame in self.frames if frame.author is not Author.TRANSLATOR]

    @property
    def location(self) -> Location:
        """The innermost line that a user would recognise as their own."""
        for frame in reversed(self.frames):
            if frame.is_users:
                return frame.location
        visible = self.visible_frames
        return visible[-1].place.location if visible else self.origin

    def source_of(self, expr: symbols.Expr) -> Source:
        if (born := self.recorder.selections.birth_in([expr])) is not None:
            raise Cut(born)
        return super().source_of(expr)

    def leave_through(self, frame: Frame) -> None:
        """Drops the frame and those above it. The step's result goes to the frame's caller."""
        del self.frames[self.frames.index(frame) :]

    def count_work(self) -> None:
        if self.sealed:
            raise unsupported("tensor work")
        self.work += 1

    def _note_assumer(self) -> None:
        filename, lineno, _ = self.location
        who = f"{filename}:{lineno}"
        if self.recorder.last_step == self.step:
            who = f"{self.recorder.statements[-1].name} at {who}"
        self.assumers += [who] * (len(self.assumed) - len(self.assumers))

    def _has_dropped_watched(self) -> bool:
        return self.step > 1 and not all(
            lifetimes.is_held(m, self.frames) for m in self.watched_objects
        )

    def _push(self, *frames: Frame) -> None:
        for frame in frames:
            frame.called_at, frame.work_before = self.step - 1, self.work
            if frame.author is Author.USER:
                self.count_work()
            elif frame.author is Author.SEALED and not self.sealed:
                self.sealed = None if any(f.is_indivisible for f in self.frames) else frame
        self.frames += frames
        budgets.check_call(self)

    def _leave(self) -> None:
        if self.frames[-1] is self.sealed:
            self.sealed = None
        if generator := self.frames.pop().generator:
            generator.frames, generator.running = [], False

    def _deliver(self, outcome: Outcome) -> None:
        if type(outcome) is Frame:
            self._push(outcome)
        elif not self.frames:
            self.result = outcome  # type: ignore[assignment]
        elif outcome is not None:
            self.frames[-1].stack.append(outcome)  # type: ignore[arg-type]

    def _const(self, frame: Frame, value: Any) -> None:
        frame.stack.append(Constant(value))

    def _globals(self, frame: Frame, _: None) -> None:
        frame.stack.append(frame.namespace)

    def _load_local(self, frame: Frame, slot: int) -> None:
        value = frame.slots[slot]
        kind = type(value)
        if (kind is Unread or kind is Constant) and self.is_unbound(value):
            raise Raised(exceptions.unbound(frame, slot))
        frame.stack.append(value)

    def is_unbound(self, value: Variable) -> bool:
        if type(value) is Unread:
            # Only a slot that was carried over from another segment can turn out to be empty.
            is_carried = not value.source.operands and value not in self.parameters
            return is_carried and self.is_singleton(value, UNBOUND)
        return type(value) is Constant and value.value is UNBOUND

    def _load_slot(self, frame: Frame, slot: int) -> None:
        frame.stack.append(frame.slots[slot])

    def _store_local(self, frame: Frame, slot: int) -> None:
        frame.slots[slot] = frame.stack.pop()

    def _make_cell(self, frame: Frame, slot: int) -> None:
        contents = NOTHING if self.is_unbound(frame.slots[slot]) else frame.slots[slot]
        frame.slots[slot] = Object(types.CellType, fields={"cell_contents": contents})

    def _load_cell(self, frame: Frame, slot: int) -> None:
        cell = self.look(frame.slots[slot])
        value = get_field(self, cell, "cell_contents", label=frame.program.slots[slot])
        if value is None:
            raise Raised(exceptions.unbound(frame, slot))
        frame.stack.append(value)

    def _store_cell(self, frame: Frame, slot: int) -> None:
        set_field(self, self.look(frame.slots[slot]), "cell_contents", frame.stack.pop())

    def _load_global(self, frame: Frame, name: str) -> None:
        if frame.author is Author.TRANSLATOR:
            namespace = frame.namespace.value  # type: ignore[attr-defined]
            frame.stack.append(Constant((namespace if name in namespace else vars(builtins))[name]))
            return
        scope = self.look(frame.namespace)
        if not isinstance(scope, Object) or scope.cls is not dict or not scope.source:
            raise FallbackError("the function's globals are no ordinary dict")
        value = table_of(self, scope, prefix="").get(name)
        if value is None:
            if scope.real.get("__builtins__", builtins) not in (builtins, vars(builtins)):
                raise FallbackError("the function has builtins of its own")
            value = table_of(self, self.pin(vars(builtins)), prefix="").get(name)
        if value is None:
            raise Raised(exceptions.undefined(name))
        frame.stack.append(value)

    def _shuffle(self, frame: Frame, argument: tuple[int, tuple[int, ...]]) -> None:
        popped = pop_many(frame.stack, argument[0])
        frame.stack += map(popped.__getitem__, argument[1])

    def _spread(self, frame: Frame, _: int) -> None:
        frame.stack += reversed(items_of(self, frame.stack.pop()))

    def _apply(self, frame: Frame, argument: Any) -> None:
        function, count, constants = argument
        args = pop_many(frame.stack, count)
        if constants:
            args += map(Constant, constants)
        try:
            self._deliver(calls.apply(self, function, args))
        except BreakGraphError as failure:
            self._note_retreat(frame, [*frame.stack, *args[:count]], failure)
            raise

    def _call(self, frame: Frame, argument: Any) -> None:
        stack = frame.stack[:]
        function, args, kwargs = pop_call(frame, Op.CALL, argument)
        function = self.look(function)
        try:
            self._deliver(calls.call(self, function, args, kwargs))
        except BreakGraphError as failure:
            self._note_retreat(frame, stack, failure, calls.is_opaque(function))
            raise

    def _note_retreat(
        self, frame: Frame, stack: list[Variable], failure: BreakGraphError, is_opaque: bool = False
    ) -> None:
        has_only_looked = type(failure) is BreakGraphError and type(failure.reason) in _LOOK_ONLY
        has_only_looked |= is_opaque
        is_unmoved = self.frames[-1] is frame and self.recorder.last_step != self.step
        if has_only_looked and is_unmoved and not (self.sealed or self.breaks_for_now):
            self._stack_before = stack

    def retreat(self) -> bool:
        """Takes the failed step back, if it has changed nothing. That saves tracing up to it."""
        if self._stack_before is None:
            return False
        frame = self.frames[-1]
        frame.stack, frame.index, self.step = self._stack_before, frame.index - 1, self.step - 1
        return True

    def _jump(self, frame: Frame, target: int) -> None:
        if target < frame.index:
            frame.rounds += 1
            budgets.check_loop(self, frame)
        frame.index = target

    def _branch(self, frame: Frame, argument: tuple[Any, bool, int]) -> None:
        if self.is_singleton(frame.stack.pop(), argument[0]) == argument[1]:
            self._jump(frame, argument[2])

    def _return(self, frame: Frame, _: None) -> None:
        result = frame.stack.pop()
        self._leave()
        if frame.generator:
            if not frame.generator.wants_marker:
                raise error(StopIteration, *([] if self.is_singleton(result, None) else [result]))
            result = FINISHED
        self._deliver(result)

    def _yield(self, frame: Frame, _: None) -> None:
        base = len(self.frames) - 1
        while not (generator := self.frames[base].generator):
            base -= 1
        generator.frames, generator.running = self.frames[base:], False
        del self.frames[base:]
        self.sealed = None if self.sealed in generator.frames else self.sealed
        self._deliver(frame.stack.pop())

    def _delegate(self, frame: Frame, _: None) -> None:
        if frame.generator and self.lookup(self.type_of(frame.stack[-1]), "__getattr__"):
            # CPython reports an error in looking up `close` as unraisable, which Python cannot do.
            raise Cut(frame.generator.born)
        # Pushed as a plain frame, so that its yields suspend the generator that it serves.
        program = program_of(_DELEGATE)
        slots = [frame.stack.pop(), *[NOTHING] * (len(program.slots) - 1)]
        self._push(Frame(program, Constant(vars(protocol)), slots, Author.TRANSLATOR))

    def _raise(self, frame: Frame, _: None) -> None:
        raise Raised(frame.stack.pop())

    def _load_handled(self, frame: Frame, _: None) -> None:
        frame.stack.append(frame.handled)

    def _store_handled(self, frame: Frame, _: None) -> None:
        value = frame.stack.pop()
        frame.handled = NONE if self.is_singleton(value, None) else value

    def _unsupported(self, frame: Frame, name: str) -> None:
        raise FallbackError(f"the opcode {name} is not simulated")


_HANDLERS: dict[Op, Callable[[Tracer, Frame, Any], None]] = {
    op: getattr(Tracer, "_raise" if op is Op.RERAISE else f"_{op.name.lower()}") for op in Op
}


def pop_call(
    frame: Frame, op: Op, argument: Any
) -> tuple[Variable, list[Variable], dict[str, Variable]]:
    """Takes the function and the arguments of an ``APPLY`` or ``CALL`` off the stack."""
    if op is Op.APPLY:
        function, count, constants = argument
        return Constant(function), [*pop_many(frame.stack, count), *map(Constant, constants)], {}
    count, keywords = argument
    kwargs = dict(zip(keywords, pop_many(frame.stack, len(keywords)))) if keywords else {}
    args = pop_many(frame.stack, count - len(kwargs))
    return frame.stack.pop(), args, kwargs


def _current_exception() -> BaseException | None:
    return sys.exc_info()[1]
