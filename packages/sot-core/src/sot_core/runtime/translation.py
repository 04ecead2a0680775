"""Translates one continuation for one state: trace, find the stop, and compile."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import time
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import paddle

from sot_compiler.ir import symbols
from sot_core import collector, events, settings, signals
from sot_core.backends import Runnable, Runner, compile_graph
from sot_core.backends.bridge import probe
from sot_core.backends.native import NativeGraph, pacing
from sot_core.errors import BreakGraphError, InnerError
from sot_core.ops.rules import rule_for
from sot_core.reasons import InlineCallBreak
from sot_core.runtime import logs, setters, stops
from sot_core.runtime.checks import check_of, holds
from sot_core.runtime.continuations import Continuation
from sot_core.runtime.persistence import free_symbols, identities, keys
from sot_core.runtime.persistence.translations import Capture, Keeper, TranslationStore
from sot_core.runtime.rebuilding import Unbuildable
from sot_core.runtime.segments import Segment
from sot_core.runtime.spreading import Suspended, Turn
from sot_core.runtime.stops import Action, Stop
from sot_core.sir.names import private_names
from sot_core.tracer import (
    devices,
    handlers,  # noqa: F401
    saved_tensors,
)
from sot_core.tracer.frames import Author, program_of
from sot_core.tracer.interpreter import Tracer
from sot_core.tracer.polyfills import protocol
from sot_core.tracer.recorder import Cut
from sot_guards import Check, Guard, Source

_STEPS_BETWEEN_LOOKS = 250
_EARLY_RESTARTS = 3
_TOKEN_DTYPES = paddle.int32, paddle.int64


class _Pinned(Exception):
    """The trace has been dropped, because it needs a symbol as a constant."""


class _Trace(NamedTuple):
    t: Tracer
    stop: Stop | None
    segment: Segment
    guards: list[Guard]


@functools.cache
def prepare() -> None:
    """What the first translation would have to do, so that it is no part of a first request."""
    with collector.paused(), private_names:
        keys.releases()
        identities.listed()
        rule_for("")  # This finds the public names of all operators.
        for polyfill in vars(protocol).values():
            if type(polyfill) is types.FunctionType:
                program_of(polyfill.__code__)
        probe.connect()


def translate(
    continuation: Continuation, state: Sequence[Any], turn: Turn | None = None
) -> tuple[Check, Callable[..., Any]]:
    """With a ``turn``, it may raise ``Suspended``."""
    if continuation.context.options.freeze:
        setters.watch()
    with private_names:
        return _translate(continuation, state, turn)


def _translate(
    continuation: Continuation, state: Sequence[Any], turn: Turn | None
) -> tuple[Check, Callable[..., Any]]:
    store = TranslationStore(continuation, state) if keys.applies(continuation) else None
    # A first call often sets attributes up, and what has been kept may be for the calls after it.
    is_under_way = turn and turn.t and turn.calls > 1
    if is_under_way or not (store and (found := store.find(state))):
        return _translate_anew(continuation, state, store, turn)
    if turn:
        turn.drop()
    capture, plan = found
    graph, options = capture.graph, continuation.context.options
    events.count(translations=1, **capture.counts)
    if plan or not graph:
        compiled = graph and NativeGraph(graph, options, plan=plan)
        return capture.check(), capture.script.function(compiled)
    keeper = Keeper(store, capture)
    function = capture.script.function(compile_graph(graph, (), options, keeper.planned))
    keeper.keep_at_exit(function)
    return capture.check(), function


def _translate_anew(
    continuation: Continuation,
    state: Sequence[Any],
    store: TranslationStore | None,
    turn: Turn | None,
) -> tuple[Check, Callable[..., Any]]:
    started = time.thread_time()
    options, history = continuation.context.options, continuation.history
    if not (turn and turn.t):
        events.count(translations=1)
        history.is_first = not continuation.cache.entries
        history.fixed, history.dynamic = set(), options.dynamic
        if options.dynamic is None and not settings.ALLOW_DYNAMIC_SHAPE.get():
            history.dynamic = False
        if store:
            free_symbols.recall(continuation)
    t, stop, segment, guards = _trace_with_pins_fixed(continuation, state, turn)
    counts = _report(continuation, stop) if stop and stop.reason else {}
    graph, compiled = segment.graph, None
    inputs = [t.real_of(value) for value in segment.inputs]
    script = segment.script()
    capture = Capture(guards, [*t.implied], segment.sources, script, graph, counts, _numbers(t))
    check = capture.check()
    is_replayed = saved_tensors.hooks.are_set or devices.nan_check.value
    keeper = None
    if store and not is_replayed:
        free_symbols.record(continuation, t)
        keeper = Keeper(store, capture) if t.is_portable else None
    t.release()
    pacing.note_trace(seconds := time.thread_time() - started)
    on_run: list[Callable[[], Any]] = []
    # A listener or a compiler may take long.
    with signals.released():
        events.emit(events.Translated(continuation.location, graph, inputs, seconds, on_run))
        if graph:
            counts |= (own := {"graphs": 1, "ops": len(graph.statements)})
            events.count(**own)
            if is_replayed:
                options = options._replace(backend="replay")
            compiled = compile_graph(graph, inputs, options, keeper.planned if keeper else None)
    if not on_run:
        function = script.function(compiled)
        if keeper:
            keeper.keep_at_exit(function)
        return check, function
    if compiled:
        return check, script.function(_Watched(on_run, compiled))
    return check, functools.partial(_watched, on_run, script.function(None))


def _numbers(t: Tracer) -> dict[str, Source]:
    """The sources of the symbols that are no sizes."""
    return {name: source for name, (each, source) in t.symbols.items() if each.minimum < 0}


def translate_prelude(
    continuation: Continuation, state: Sequence[Any]
) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
    """What comes before any tensor work or break, with its arguments, if a ``try`` is at stake."""
    t = Tracer(continuation.history, continuation.location)
    steps, is_guarded = 0, False
    with symbols.recording(), contextlib.suppress(Exception):
        continuation.load(t, state)
        while t.frames and not t.recorder.statements:
            *callers, top = t.frames
            steps, handler = t.step, top.instructions[top.index].handler
            is_guarded = bool(handler) or any(frame.place.is_guarded for frame in callers)
            t.run(steps + 1)
    has_frames = bool(t.frames)
    t.release()
    if not (steps and has_frames and (is_guarded or continuation.is_guarded)):
        return None
    t, _, segment, _ = _trace(continuation, state, Stop(steps, Action.CUT))
    arguments = Check([], segment.sources).run(state)
    function = segment.script().function(None)
    t.release()
    return function, arguments or ()


def _watched(callbacks: list[Callable[[], None]], segment: Callable[..., Any], loaded: Any) -> Any:
    for callback in callbacks:
        callback()
    return segment(loaded)


class _Watched:
    """A compiled graph whose runs a listener has asked to see."""

    def __init__(self, callbacks: list[Callable[[], Any]], compiled: Runnable) -> None:
        self._callbacks, self._compiled = callbacks, compiled

    @property
    def run(self) -> Runner:
        wrappers = [callback() for callback in self._callbacks]
        run = self._compiled.run
        for wrap in wrappers:
            run = wrap(run) if callable(wrap) else run
        return run


def _trace_with_pins_fixed(
    continuation: Continuation, state: Sequence[Any], turn: Turn | None
) -> _Trace:
    """Sizes that the program needs as constants give better code as constants throughout.

    So the trace begins again, and as a rule soon after it has met one.
    """
    fixed = continuation.history.fixed
    for restarts in itertools.count():
        known = {*fixed}
        with contextlib.suppress(_Pinned):
            trace = _trace(continuation, state, heeds_pins=restarts < _EARLY_RESTARTS, turn=turn)
            if not (_pinned(trace.t) - known) & fixed or restarts >= _EARLY_RESTARTS:
                break
            trace.t.release()
    if trace.t.recorder.has_doubled_batch and not _serves_single_batch(trace, state):
        trace.t.release()
        continuation.history.may_free_batch = False
        return _trace_with_pins_fixed(continuation, state, turn)
    return trace


def _trace(
    continuation: Continuation,
    state: Sequence[Any],
    stop: Stop | None = None,
    *,
    heeds_pins: bool = False,
    turn: Turn | None = None,
) -> _Trace:
    while True:
        if not (t := turn and turn.t):
            log = None if stop else logs.tracing()
            t = Tracer(continuation.history, continuation.location, log)
            shapes = _shapes_of_tokens(continuation, state)
            t.recorder.lengths = {n for shape in shapes for n in shape if n >= symbols.MIN_SIZE}
            is_single = any(batch == 1 for batch, _ in shapes) and continuation.context.runs_here
            t.recorder.frees_batch = is_single and continuation.history.may_free_batch
        with symbols.recording() as assumed:
            assumed.update(t.assumed)
            t.assumed, t.context = assumed, continuation.context
            outcome = _attempt(t, continuation, state, stop, heeds_pins and not stop, turn)
        if turn and turn.t is t:
            is_stale, turn.t = not turn.fits(state), None
            if is_stale:  # It has used something that it had read before the program changed it.
                t.release()
                turn = None
                continue
        t.recorder.selections.defer_assumptions()
        if (born := t.recorder.selections.birth_in(assumed.values())) is not None:
            stop = stops.at_birth(t, born, None)
            t.release()
            continue
        if isinstance(outcome, Stop):
            if (outcome.is_rejected_call or t.breaks_for_now) and not stop:
                # Other arguments may well be accepted, and should not inherit the break.
                outcome = dataclasses.replace(outcome, guards=_guards(t, assumed))
            assert not stop or outcome.step < stop.step, "the trace does not get any shorter"
            stop = outcome
            t.release()
            continue
        stop, segment = outcome
        if segment.graph:
            segment.graph.assumptions = tuple(assumed.values())
        _note_pins(t, is_graph=segment.graph is not None)
        return _Trace(t, stop, segment, [*(stop.guards if stop else ()), *_guards(t, assumed)])


def _shapes_of_tokens(continuation: Continuation, state: Sequence[Any]) -> list[Sequence[int]]:
    """Under narrow formats a new size makes a request wait, and the sizes of tokens always vary."""
    options = continuation.context.options
    if not (options.freeze and (options.weights or options.precision)):
        return []
    containers = [each for each in state if type(each) in (tuple, list, dict)]
    items = [x for each in containers for x in (each.values() if type(each) is dict else each)]
    tensors = (each for each in (*state, *items) if type(each) is paddle.Tensor)
    return [each.shape for each in tensors if each.ndim == 2 and each.dtype in _TOKEN_DTYPES]


def _serves_single_batch(trace: _Trace, state: Sequence[Any]) -> bool:
    """A break may be for want of the real contents, and would give the batch a constant again."""
    is_whole = not (trace.stop or trace.t.exception or trace.t.recorder.last_backward)
    return is_whole and holds(check_of(trace.guards, trace.t.implied), state)


def _run_until_pinned(t: Tracer, turn: Turn | None) -> None:
    while t.frames:
        t.run(t.step + _STEPS_BETWEEN_LOOKS)
        # Elsewhere, a break may yet move the segment's end to before the pin.
        is_users = bool(t.frames) and t.frames[-1].author is Author.USER
        is_settled = is_users and not any(frame.is_indivisible for frame in t.frames)
        if is_settled and t.recorder.statements and _pinned(t) - t.history.fixed:
            _note_pins(t, is_graph=True)
            if turn:
                turn.t = None
            t.release()
            raise _Pinned
        if turn:
            turn.suspend_if_over(t)


def _attempt(
    t: Tracer,
    continuation: Continuation,
    state: Sequence[Any],
    stop: Stop | None,
    heeds_pins: bool,
    turn: Turn | None,
) -> Stop | tuple[Stop | None, Segment]:
    """A segment that ends at the stop; or an earlier stop to try."""
    try:
        if not t.step:
            continuation.load(t, state)
        if heeds_pins:
            _run_until_pinned(t, turn)
        t.run(stop.step if stop else None)
    except (InnerError, _Pinned, Suspended):
        raise
    except Exception as failure:
        if not t.step:
            raise
        found = stops.stop_for(t, failure)
        if outer := stops.out_of_recursion(t, found, continuation.context.break_depths):
            return outer
        # The frames are still those of the failed step, which saves one attempt.
        is_here = found.step == t.step - 1
        if earlier := is_here and stops.earlier_stop(t, found):
            return earlier
        if stop or not (is_here and t.retreat()):
            return found
        stop = found
    stop = stop if t.frames else None
    if stop and (earlier := stops.earlier_stop(t, stop)):
        return earlier
    if (born := stops.abandoned_generator(t)) is not None:
        return stops.at_birth(t, born, stop)
    stop = stop and stops.feasible(t, stop)
    try:
        return stop, Segment(t, continuation.context, stop)
    except (Unbuildable, Cut) as unmade:
        assert unmade.born is not None
        return stops.at_birth(t, unmade.born, stop)


def _guards(t: Tracer, assumed: dict[str, symbols.Expr]) -> list[Guard]:
    modes = devices.mode_guards() if t.recorder.reads_modes else []
    return [*modes, *t.guards, *map(t.guard_of, assumed.values()), *t.aliasing_guards()]


def _pinned(t: Tracer) -> set[Source]:
    """The sources of the symbols of which the trace has assumed the very value."""
    integers = (pair for pair in t.symbols.values() if type(pair[0].hint) is int)
    return {source for symbol, source in integers if repr(symbol == symbol.hint) in t.assumed}


def _note_pins(t: Tracer, *, is_graph: bool) -> None:
    if is_graph:
        t.history.fixed |= _pinned(t)
    for condition, who in zip(t.assumed.values(), t.assumers):
        if condition.op == "eq" and not isinstance(condition.args[1], symbols.Expr):
            for source in map(t.source_of, symbols.symbols_in(condition)):
                t.history.pins[source] = f"{who} needs {source} as a constant"


def _report(continuation: Continuation, stop: Stop) -> dict[str, int]:
    """Gives what it has counted."""
    reason = stop.reason
    counts: dict[str, int] = {}
    assert reason and reason.location
    if continuation.context.options.full_graph and not stop.is_rejected_call:
        raise BreakGraphError(reason)
    if stop.action is Action.FALL_BACK:
        events.count(fallbacks=counts.setdefault("fallbacks", 1))
        events.emit(events.FellBack(reason.location, reason.message, stop.stack))
    if stop.action is Action.CALL or (isinstance(reason, InlineCallBreak) and reason.calls):
        events.count(breaks=counts.setdefault("breaks", 1))
        events.emit(events.Broke(reason, stop.stack))
    return counts
