"""Runs a function as segment after segment, and translates the callees of CPython's frames."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import paddle

from sot_core import settings
from sot_core.errors import BreakGraphError, FallbackError, SotError
from sot_core.events import counters
from sot_core.runtime import logs
from sot_core.runtime._hook import call_handling, call_hooked, skip_code
from sot_core.runtime.continuations import Arrival, Context, Continuation
from sot_core.runtime.misses import give_up, interrupt, miss
from sot_core.runtime.pauses import REDO, Interruption, Pause, Sequel, hand_over
from sot_core.runtime.segments import is_before_segment
from sot_core.signals import is_from_signal
from sot_core.tracer import budgets, stubs
from sot_core.tracer.frames import Author, author_of
from sot_core.tracer.polyfills.protocol import call_root
from sot_core.tracer.registry import handler_of, handles, may_have_handler

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_LONGEST_SEARCHED = 64
_TOO_IDLE = f"{budgets.IDLE_SEGMENTS} graph breaks in a row have no tensor work between them"


def call(context: Context, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """``function(*args, **kwargs)``, translated."""
    if type(function) is not types.FunctionType:
        if type(function) is types.MethodType:
            return call(context, function.__func__, (function.__self__, *args), kwargs)
        function, args, kwargs = call_root, (function, args, kwargs), {}
    entry = context.entries.get(id(function.__code__))
    if entry is None:
        if function.__code__.co_flags & _SUSPENDS:
            return _with_callees_translated(context, function(*args, **kwargs))
        if handler_of(function) or handler_of(function.__code__):
            return call(context, _root_for(function.__code__), (function, args, kwargs), {})
        entry = context.entry(function)
    if kwargs or len(args) != entry.plain_count:
        try:
            args = entry.bind(function, args, kwargs)
        except TypeError as error:
            if is_from_signal(error):
                raise
            entry = None
        if entry is None:
            return function(*args, **kwargs)
    return run(entry, (function, *args))


@functools.cache
def _root_for(code: types.CodeType) -> types.FunctionType:
    """A ``call_root`` under that name, so that it has a cache of its own, and reports name it."""
    place = {name: getattr(code, name) for name in ("co_filename", "co_firstlineno", "co_name")}
    return types.FunctionType(call_root.__code__.replace(**place), call_root.__globals__)


@handles(call)
def _inline_call(t: Any, context: Any, *parts: Any) -> Any:
    """A translated function that another one calls becomes part of the caller's graph."""
    return t.inline(call_root, *parts)


def run(continuation: Any, state: Any) -> Any:
    """``continuation`` is ``None`` whenever the function is not at rest there, with ``state``."""
    idle_segments, outcome = 0, None
    while True:
        try:
            while True:
                if outcome is None:
                    found = continuation.cache.lookup(state)
                    if found is None:
                        found = miss(continuation, state)
                    elif idle_segments > budgets.IDLE_SEGMENTS:
                        found, idle_segments = give_up(continuation, state, _TOO_IDLE), 0
                    else:
                        counters.cache_hits += 1
                        continuation.account.hits += 1
                        if logs.shows_cache:
                            logs.hit(continuation.location)
                    start, continuation = continuation, None
                    outcome = found if type(found) is Pause else found[0](found[1])
                    if outcome is REDO:
                        outcome = hand_over(start, state)
                    elif type(outcome) is Interruption:
                        outcome = interrupt(start, state, outcome.error)
                    elif type(outcome) is not Pause:
                        return outcome
                sequel, pending, state = outcome
                continuation = sequel.then
                # What the program has dropped must be gone by the time that the real call looks.
                found = outcome = None
                idle_segments = 0 if sequel.follows_graph else idle_segments + 1
                if pending is None:
                    continue
                if sequel.fallback and settings.STRICT_MODE.get():
                    raise FallbackError(sequel.fallback)
                hook = (
                    functools.partial(_offer, start.context) if sequel.translates_callees else None
                )
                if continuation is None:
                    return call_hooked(hook, pending[0], *pending[1])
                if not _perform(sequel, hook, pending, state):
                    pending = continuation = None
                    continuation = _unwind(sequel, state)
                pending = None
        except BaseException as error:
            if continuation is None and is_before_segment(error):
                continuation = start
            if continuation is None or not is_from_signal(error):
                raise
            start, outcome = continuation, interrupt(continuation, state, error)


def _perform(sequel: Sequel, hook: Any, pending: stubs.PendingCall, state: list[Any]) -> bool:
    """Makes the real call, and adds its result or error to the state. Says if it returned."""
    assert sequel.then
    if sequel.callers:
        pending = stubs.called_from([(at, state[index]) for at, index in sequel.callers], pending)
    function, args = (call_root, pending) if pending[2] else pending[:2]
    try:
        if (handled := sequel.then.handled_at) is None:
            state.append(call_hooked(hook, function, *args))
        else:
            state.append(call_handling(state[handled], call_hooked, hook, function, *args))
    except SotError:
        raise
    except BaseException as error:
        stubs.drop_own_entries(error)
        # A signal handler may have raised it just after the result was added.
        state[sequel.then.frames_end :] = [error]
        # The traceback still leads back to this frame.
        del state, pending, function, args
        return False
    if sequel.refusal:
        raise BreakGraphError(sequel.refusal)
    return True


def _unwind(sequel: Sequel, state: list[Any]) -> Continuation | None:
    """Where the error at the end of the state is handled. It is raised if that is nowhere."""
    continuation = sequel.then
    assert continuation
    if continuation.is_guarded:
        return continuation.context.continuation(continuation.places, Arrival.ERROR)
    for place, start in reversed(continuation.spans):
        if place.author is not Author.TRANSLATOR:
            entry = stubs.traceback_entry(place, state[start], state[-1].__traceback__)
            BaseException.with_traceback(state[-1], entry)
    del state[:-1]
    stubs.reraise(state.pop())


def _with_callees_translated(context: Context, suspended: Any) -> Any:
    """CPython runs the body of a generator or coroutine. What a generator calls is translated."""
    if type(suspended) is not types.GeneratorType:
        return suspended

    def relay() -> Any:
        return (yield from _Hooked(suspended, functools.partial(_offer, context)))

    generator = relay()
    generator.__name__, generator.__qualname__ = suspended.__name__, suspended.__qualname__
    return generator


class _Hooked:
    def __init__(self, generator: Any, hook: Any) -> None:
        for name in ("send", "throw", "close"):
            setattr(self, name, functools.partial(call_hooked, hook, getattr(generator, name)))

    def __iter__(self) -> _Hooked:
        return self

    def __next__(self) -> Any:
        return vars(self)["send"](None)


def _offer(context: Context, function: Any, parameters: Sequence[Any]) -> Callable[[], Any] | None:
    """The frame hook's callback: what to run in place of a frame, if it is worth translating."""
    code = function.__code__
    if context.is_superseded:
        return None
    # Our checks call Paddle's methods, which a library may have replaced with its own.
    caller = sys._getframe().f_back
    if caller and str(caller.f_globals.get("__name__")).startswith("sot_core.backends."):
        return None
    if author_of(code, function.__globals__) is not Author.USER:
        skip_code(code)
        return None
    state = (function, *parameters)
    # Building a layer happens once, and that goes for all that its constructor calls.
    builds_layer = code.co_name == "__init__" and parameters and _is_layer(parameters[0])
    if builds_layer or may_have_handler(code):
        finish, args, _ = hand_over(context.entry(function), state).call  # type: ignore[misc]
        return functools.partial(finish, *args)
    if not _has_tensors(parameters, depth=2):
        return None
    return functools.partial(run, context.entry(function), state)


def _is_layer(value: Any) -> bool:
    return issubclass(type(value), paddle.nn.Layer)


def _has_tensors(values: Any, depth: int) -> bool:
    for value in values:
        kind = type(value)
        if issubclass(kind, (paddle.Tensor, paddle.nn.Layer)):
            return True
        is_searched = depth and kind in (list, tuple, dict) and len(value) <= _LONGEST_SEARCHED
        if is_searched and _has_tensors(value.values() if kind is dict else value, depth - 1):
            return True
    return False
