"""What happens when no cached segment fits: a translation, or else a fallback."""

from __future__ import annotations

import atexit
import contextlib
import functools
import math
import os
import threading
import time
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from paddle.base import framework

from sot_core import collector, events, settings, signals
from sot_core.backends import native
from sot_core.errors import BreakGraphError, SotError
from sot_core.ops.shapes.probe import grad_mode
from sot_core.reasons import FallbackInlineCallBreak
from sot_core.runtime import logs
from sot_core.runtime._hook import call_hooked
from sot_core.runtime.continuations import Arrival, Continuation, FunctionEntry
from sot_core.runtime.investment import may_translate
from sot_core.runtime.pauses import Pause, hand_over, raising, raising_at
from sot_core.runtime.persistence import keys
from sot_core.runtime.spreading import Backlog, Call, Suspended, Turn
from sot_core.runtime.translation import translate, translate_prelude
from sot_core.tracer import budgets
from sot_core.tracer.stubs import reraise
from sot_guards import Check, Miss, argument

_UNPAID = "translating it again takes more time than it saves"
_SECONDS_AT_EXIT = 0.5

# Calls that race wait for one translation, instead of each making their own.
_translating = threading.RLock()
os.register_at_fork(after_in_child=_translating._at_fork_reinit)  # type: ignore[attr-defined]
_backlogs: weakref.WeakKeyDictionary[Continuation, Backlog] = weakref.WeakKeyDictionary()
_owes_code = False
"""Whether the program has waited for calls whose segments after a break were not known yet."""


def miss(continuation: Continuation, state: Sequence[Any]) -> Any:
    """A segment and its arguments, as a cache hit gives them; or else a ``Pause``."""
    is_after_break = type(continuation) is not FunctionEntry
    if not (framework.in_dygraph_mode() and may_translate(is_after_break=is_after_break)):
        return hand_over(continuation, state)
    with _exclusively(continuation):
        if continuation.is_being_translated:
            # By this very thread, which a signal handler or a listener has borrowed.
            return hand_over(continuation, state)
        try:
            continuation.is_being_translated = True
            return call_hooked(None, _find_or_translate, continuation, state)
        finally:
            continuation.is_being_translated = False


def interrupt(continuation: Continuation, state: Sequence[Any], error: BaseException) -> Pause:
    """Raises a signal handler's error inside the function, whose segment has had no effect yet.

    It strikes at the first tensor operation, where eager would have been spending its time. So it
    reaches a ``try`` that the segment would have entered before that.
    """
    has_arrived = continuation.arrival is Arrival.NOTHING or len(state) > continuation.frames_end
    with _exclusively(continuation):
        found = has_arrived and call_hooked(None, translate_prelude, continuation, state)
    if found:
        return raising(found[0](found[1]), error)
    if type(continuation) is FunctionEntry:
        reraise(error)
    return raising_at(continuation, state, error)


@contextlib.contextmanager
def _exclusively(continuation: Continuation) -> Iterator[None]:
    # Whoever waits has the compiler's passes run here too.
    pause = collector.paused(leaves_garbage=continuation.context.options.wait)
    with _translating, signals.held(), pause:
        yield


def _find_or_translate(continuation: Continuation, state: Sequence[Any]) -> Any:
    if found := continuation.cache.lookup(state):
        events.count(cache_hits=1)
        return found
    if continuation.refused.is_about_another_model(state):
        _backlog_of(continuation).clear()
        continuation.start_afresh()
    cache, account = continuation.cache, continuation.account
    events.count(cache_misses=1)
    logs.refresh()
    if cache.is_full:
        why = f"it has been translated {cache.limit} times"
        if why not in continuation.reported:
            _warn(continuation, why, cache.commonest_miss(state))
        continuation.refused.note(state)
        return give_up(continuation, state, why)
    may_refuse = not (continuation.context.options.full_graph or settings.STRICT_MODE.get())
    is_entry = type(continuation) is FunctionEntry
    is_hurried = may_refuse and not continuation.context.options.wait
    if is_hurried and is_entry and account.postpones(state[0], state[1:]):
        why = f"its optimizer has more than {budgets.PARAMETERS_AT_ONCE} parameters"
        return give_up(continuation, state, why, spares=False)
    if may_refuse and account.refuses(lambda: cache.explain(state)):
        if _UNPAID not in continuation.reported:
            _warn(continuation, _UNPAID, account.culprit)
        continuation.refused.note(state)
        # A function's callees would only meet the same changing value, each in its turn.
        return give_up(continuation, state, _UNPAID, spares=not is_entry)
    if not cache.entries and _is_deep_in_recursion(continuation):
        return give_up(continuation, state, "a recursion breaks the graph at every depth")
    if cache.entries and events.has_listeners():
        failures = tuple(_explained(continuation, each) for each in cache.explain(state))
        events.emit(events.Missed(continuation.location, failures))
    backlog, turn = _backlog_of(continuation), None
    if is_hurried and is_entry and _may_spread(continuation):
        turn = backlog.next_turn(state)
    else:
        backlog.drop_trace()
    try:
        why = _add_translation(continuation, turn.call.state if turn else state, turn)
    except Suspended:
        return _run_meanwhile(continuation, state)
    backlog.forget_served(cache.lookup)
    if not why and (found := cache.lookup(state)):
        return functools.partial(account.timed, found[0]), found[1]
    if not why and turn and turn.call.state is not state:
        return _run_meanwhile(continuation, state)
    why = why or f"a guard failed at once: {next(iter(cache.explain(state)), 'a load raised')}"
    return give_up(continuation, state, why)


def _add_translation(continuation: Continuation, state: Sequence[Any], turn: Turn | None) -> str:
    """Gives the reason if the translator has failed."""
    cache, backlog = continuation.cache, _backlog_of(continuation)
    started, operators = time.thread_time(), events.counters.ops
    # Whatever else ends the turn, a signal's error included, ends its trace too.
    backlog.turn = None
    try:
        cache.add(*translate(continuation, state, turn))
    except Suspended:
        backlog.turn = turn
        raise
    except SotError:
        raise
    except Exception as failure:
        if events.is_from_listener(failure) or signals.is_from_signal(failure):
            raise
        why = f"the translator failed: {failure!r}"
        # A fault of ours would only happen again, unless it was for want of stack.
        if not isinstance(failure, RecursionError):
            everything = [argument(index, "") for index in range(len(state))]
            cache.add(Check([], everything), lambda state: give_up(continuation, state, why))
        return why
    seconds = time.thread_time() - started + (turn.spent if turn else 0)
    continuation.account.charge(seconds, events.counters.ops - operators)
    return ""


def _backlog_of(continuation: Continuation) -> Backlog:
    return _backlogs.get(continuation) or _backlogs.setdefault(continuation, Backlog(_translating))


def _may_spread(continuation: Continuation) -> bool:
    """A listener, or another backend, expects the graph in the call that it belongs to."""
    is_native = continuation.context.options.backend in ("auto", "native")
    return is_native and not (events.has_listeners() or continuation.account.is_on_trial)


def _run_meanwhile(continuation: Continuation, state: Sequence[Any]) -> Pause:
    backlog = _backlog_of(continuation)
    backlog.add(state)
    pause = hand_over(continuation, state)
    assert pause.call
    function, args, kwargs = pause.call
    return pause._replace(call=(backlog.timed, (function, *args), kwargs))


def finish_traces(seconds: float = math.inf) -> None:
    """Translates the calls that have run eagerly while a trace was spread over them."""
    global _owes_code
    deadline, fallbacks, has_breaks = time.monotonic() + seconds, events.counters.fallbacks, False
    with _translating:
        waiting = [(each, backlog) for each, backlog in _backlogs.items() if backlog.calls]
    for continuation, backlog in waiting:
        with _exclusively(continuation):
            if continuation.is_being_translated:
                continue
            try:
                continuation.is_being_translated = True
                # The newest come first, since their sizes may be symbols that serve the others.
                for call in [
                    *([backlog.turn.call] if backlog.turn else ()),
                    *[*backlog.calls][::-1],
                ]:
                    if time.monotonic() < deadline:
                        with contextlib.suppress(Suspended):
                            call.settings.run(_catch_up, continuation, call, deadline)
            finally:
                continuation.is_being_translated = False
                backlog.clear()
        has_breaks |= continuation.context.has_breaks or events.counters.fallbacks > fallbacks
    if seconds == math.inf:
        _owes_code = has_breaks


def _catch_up(continuation: Continuation, call: Call, deadline: float) -> None:
    backlog, cache = _backlog_of(continuation), continuation.cache
    with grad_mode(call.has_grad):
        if not (backlog.turn and call.has_these_modes() and backlog.turn.fits(call.state)):
            backlog.drop_trace()
        if call.has_these_modes() and not (cache.is_full or cache.lookup(call.state)):
            turn = backlog.turn or Turn(call)
            turn.begin(deadline - time.monotonic())
            call_hooked(None, _add_translation, continuation, call.state, turn)
        backlog.drop_trace()


def forget_traces() -> None:
    global _owes_code
    with _translating:
        _owes_code = False
        for backlog in _backlogs.values():
            backlog.clear()


@atexit.register
def _finish_for_the_next_process() -> None:
    """It runs before translations are kept, since that was registered earlier."""
    if keys.is_on() and _translating.acquire(blocking=False):
        try:
            finish_traces(_SECONDS_AT_EXIT)
            if _owes_code:  # The program may be filling the cache for a machine with no compiler.
                native.wait_until_compiled()
        finally:
            _translating.release()


def _explained(continuation: Continuation, miss: Miss) -> str:
    cause = continuation.history.pin_of(miss.guard.subject)
    return f"{miss}, since {cause}" if cause else str(miss)


def _warn(continuation: Continuation, why: str, miss: Miss | None) -> None:
    culprit = f"This guard keeps failing: {miss and _explained(continuation, miss)}"
    warnings.warn(f"{continuation.location} runs eagerly: {why}. {culprit}", stacklevel=2)


def _is_deep_in_recursion(continuation: Continuation) -> bool:
    """Each depth is a continuation of its own, so there would be no end to translating."""
    *callers, place = continuation.places
    if all(caller.program is not place.program for caller in callers):
        return False
    continuation.context.recursions[place] += 1
    return continuation.context.recursions[place] > budgets.RECURSIVE_BREAKS


def give_up(
    continuation: Continuation, state: Sequence[Any], why: str, *, spares: bool = True
) -> Pause:
    """A fallback that is decided at run time. If it ``spares`` callees, they are translated."""
    if continuation.context.options.full_graph:
        reason = FallbackInlineCallBreak(why)
        reason.location = continuation.location
        raise BreakGraphError(reason)
    if why not in continuation.reported:
        stack = tuple(place.program.code for place in continuation.places)
        events.emit(events.FellBack(continuation.location, why, stack))
        events.count(fallbacks=1)
        continuation.reported.add(why)
    return hand_over(continuation, state, why if spares else None)
