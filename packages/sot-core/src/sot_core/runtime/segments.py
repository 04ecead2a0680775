"""Turns a finished trace into a function: the graph, the side effects, and then the ending."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from paddle import profiler
from paddle.base import core

from sot_core.bytecode.instructions import UNBOUND
from sot_core.errors import SotError
from sot_core.runtime.continuations import Arrival, Context
from sot_core.runtime.pauses import REDO, Interruption, Pause, Sequel, finish_frame, raising
from sot_core.runtime.rebuilding import Writer
from sot_core.runtime.stops import Action, Stop
from sot_core.signals import is_from_signal
from sot_core.sir.graph import Graph
from sot_core.sir.selections import TooFewSelected
from sot_core.tracer.frames import Author, Frame
from sot_core.tracer.handlers.tensors import quicker_call
from sot_core.tracer.interpreter import Tracer, pop_call
from sot_core.tracer.stubs import reraise
from sot_core.tracer.values import Constant, Generator, Variable
from sot_guards import Source

# Enough for any stacklevel that a warning is given in practice.
_CALLERS_SHOWN = 4
_FILENAME = "<sot segment>"


class Script(NamedTuple):
    """A segment as Python."""

    source: str
    namespace: dict[str, Any]

    def function(self, compiled: Any) -> Callable[..., Any]:
        """``compiled.run`` runs the graph."""
        namespace = {**self.namespace, "compiled": compiled}
        exec(compile(self.source, _FILENAME, "exec"), namespace)
        function: Callable[..., Any] = namespace.pop("segment")
        return function


class Segment:
    """Raises ``Unbuildable`` if the trace cannot end where it did."""

    def __init__(self, t: Tracer, context: Context, stop: Stop | None) -> None:
        self._t, self._context = t, context
        writer = self._writer = Writer(t)
        for function, *values in t.effects:
            writer.perform(function, *map(writer.value, values))
        if t.recorder.grad_enabled != t.recorder.grad_on_entry:
            writer.lines.append(writer.call(core._set_has_grad, repr(t.recorder.grad_enabled)))
        writer.containers_are_final = True
        writer.lines.append(f"outcome = {self._pause(stop) if stop else self._result()}")
        self.graph: Graph | None = None
        self.inputs: list[Variable] = []
        if t.recorder.statements:
            self.graph, self.inputs = t.recorder.finish(list(writer.tensors), t.origin.name)
        self._checkpoint = [writer.value(each) for each in t.recorder.checkpoint.values()]
        self._arguments = ", ".join(map(writer.value, self.inputs))

    @property
    def sources(self) -> list[Source]:
        """What the function takes. All is loaded before any side effect can change it."""
        return list(self._writer.sources)

    def script(self) -> Script:
        writer, body = self._writer, []
        if self.graph:
            statements, seed = self.graph.statements, "None"
            if any(s.is_random for s in statements) and any(s.is_fallible for s in statements):
                seed = "seed"
                body.append(f"seed = {writer.call(_random_state)}")
            # No statement that may fail comes after one that cannot be undone.
            can_redo = self._t.recorder.is_pure or any(s.is_fallible for s in statements)
            copies = "()"
            if self._checkpoint:
                copies = "copies"
                body.append(f"copies = {writer.call(_copied, *self._checkpoint)}")
            targets = ", ".join(writer.tensors.values())
            redo = functools.partial(_redo, self._context)
            body += [
                "try:",
                "    run = compiled.run",
                f"    if {writer.constant(profiler.utils)}._is_profiler_used:",
                f"        run = {writer.call(_profiled, 'run', writer.constant(self.graph.name))}",
                f"    [{targets}] = run({self._arguments})",
                "except BaseException as error:",
                f"    return {writer.call(redo, 'error', repr(can_redo), seed, copies)}",
            ]
        # After a call with `*`, CPython runs signal handlers, which would lose the outcome.
        header = "def segment(loaded):"
        body.insert(0, f"[{', '.join(writer.sources.values())}] = loaded")
        first_line = len(body) + 3
        finish = functools.partial(_finish, writer.lines, writer.unrepeatable, first_line)
        body += [
            "try:",
            *(f"    {line}" for line in writer.lines),
            "except BaseException as error:",
            f"    return {writer.call(finish, 'error')}",
            f"return {writer.call(reraise, 'outcome') if self._t.exception else 'outcome'}",
        ]
        return Script("\n    ".join([header, *body]), writer.namespace)

    def _result(self) -> str:
        ending = self._t.exception or self._t.result
        assert ending
        return self._writer.value(ending)

    def _pause(self, stop: Stop) -> str:
        writer, frames = self._writer, list(self._t.frames)
        call, top = "None", frames[-1]
        if stop.action is Action.CALL:
            op, argument = top.instructions[top.index][:2]
            top.index += 1
            function, args, kwargs = pop_call(top, op, argument)
            if stop.is_branch:
                function = quicker_call(self._t, function, args)
            keywords = [f"{writer.constant(k)}: {writer.value(v)}" for k, v in kwargs.items()]
            call = f"({writer.value(function)}, {writer.values(args)}, {{{', '.join(keywords)}}})"
        elif stop.action is Action.FALL_BACK:
            # CPython's frame can be inspected, so even the locals that are never read are kept.
            for value in frames.pop().slots:
                if not isinstance(value, Generator):
                    writer.value(value)
            arguments = f"({writer.constant(top.place)}, {self._state([top])})"
            call = f"({writer.constant(finish_frame)}, {arguments}, {{}})"
        state = self._state(frames)
        return writer.call(Pause, writer.constant(self._sequel(stop, frames)), call, state)

    def _sequel(self, stop: Stop, frames: Sequence[Frame]) -> Sequel:
        arrival = Arrival.NOTHING if stop.action is Action.CUT else Arrival.RESULT
        then = self._context.continuation(tuple(frame.place for frame in frames), arrival)
        spans = then.spans if then and stop.reason and not stop.is_branch else []
        visible = [(p, start) for p, start in spans if p.author is not Author.TRANSLATOR]
        return Sequel(
            then,
            callers=tuple(visible[::-1][:_CALLERS_SHOWN]),
            fallback=stop.message if stop.action is Action.FALL_BACK else None,
            translates_callees=stop.translates_callees,
            follows_graph=bool(self._t.recorder.statements),
            refusal=stop.reason if self._context.options.full_graph else None,
        )

    def _state(self, frames: Sequence[Frame]) -> str:
        writer = self._writer
        for frame in frames:
            writer.values(
                [*(frame.slots[slot] for slot in sorted(frame.live_slots())), *frame.stack]
            )
        values: list[Variable] = []
        for frame in frames:
            # A local that is never read again may still be what keeps an object alive.
            slots = [each if writer.is_at_hand(each) else Constant(UNBOUND) for each in frame.slots]
            values += [frame.namespace, frame.handled, *slots, *frame.stack]
        return f"[{', '.join(map(writer.value, values))}]"


def is_before_segment(error: BaseException) -> bool:
    """Whether the error struck as a segment was being entered, and so before it did anything."""
    entry = error.__traceback__ and error.__traceback__.tb_next
    return bool(entry and entry.tb_frame.f_code.co_filename == _FILENAME and entry.tb_lineno <= 2)


def _profiled(run: Callable[..., Any], name: str) -> Callable[..., Any]:
    def run_as_event(*inputs: Any) -> Any:
        with profiler.RecordEvent(name, profiler.TracerEventType.Forward):
            return run(*inputs)

    return run_as_event


def _random_state() -> Any:
    return core.default_cpu_generator().get_state()


def _copied(*tensors: Any) -> list[tuple[Any, Any]]:
    return [(tensor, tensor.numpy()) for tensor in tensors]


def _redo(context: Context, error: BaseException, can_redo: bool, seed: Any, copies: Any) -> Any:
    """CPython does the segment again, so that the error comes from its line, in its turn."""
    if is_from_signal(error):
        return Interruption(error)
    if isinstance(error, (SotError, MemoryError)) or not can_redo:
        raise error
    if isinstance(error, TooFewSelected):
        context.note_small_selection()
    for tensor, contents in copies:
        tensor.set_value(contents)
    if seed is not None:
        core.default_cpu_generator().set_state(seed)
    return REDO


def _finish(lines: list[str], unrepeatable: set[int], first_line: int, error: BaseException) -> Any:
    """Completes the side effects that a signal handler's error has cut short, and then raises it.

    Otherwise the function would be at no place from which the error could reach its handlers.
    """
    entry = error.__traceback__
    if entry is None or not is_from_signal(error):
        raise error
    index = entry.tb_lineno - first_line
    if index in unrepeatable:
        index += 1
    remaining = lines[max(index, 0) :]
    variables = dict(entry.tb_frame.f_locals)
    exec("\n".join(remaining), entry.tb_frame.f_globals, variables)
    return raising(variables["outcome"], error)
