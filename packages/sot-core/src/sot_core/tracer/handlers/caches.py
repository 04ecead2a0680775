"""``functools.lru_cache``: what is in a cache is read from it, without running the function."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Sequence
from typing import Any

from sot_compiler.ir import symbols
from sot_core.bytecode.instructions import UNBOUND
from sot_core.runtime._hook import call_hooked
from sot_core.tracer.folding import to_real
from sot_core.tracer.frames import Author, Frame, author_of
from sot_core.tracer.handlers.process import observe
from sot_core.tracer.history import History
from sot_core.tracer.interpreter import Tracer
from sot_core.tracer.polyfills import protocol
from sot_core.tracer.registry import Outcome, handles
from sot_core.tracer.values import Object, Symbolic, Variable, is_constant, unsupported
from sot_guards import pinned, result_of

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class _Absent(Exception):
    """Stops a cached function before its first instruction."""


@handles(functools._lru_cache_wrapper.__call__)
def _cached_call(t: Tracer, cached: Variable, /, *args: Variable, **kwargs: Variable) -> Outcome:
    cached = t.look(cached)
    real = t.real_of(cached)
    if not kwargs and getattr(real, "__module__", None) == "typing":
        # These are known to be pure.
        return observe(protocol.call_for_answer, t, cached, *args)
    if not (cached.source and _can_be_stopped(function := getattr(real, "__wrapped__", None))):
        raise unsupported("a library's function with an lru_cache")
    pairs = [_key_part(t, each) for each in (*args, *kwargs.values())]
    keywords, reals = " ".join(kwargs), [each for each, _ in pairs]
    source = result_of(_look_up, cached.source, keywords, *(operand for _, operand in pairs))
    found = _look_up(real, keywords, *reals)
    # Filling in for each new key would cost a translation each, so later ones are left to a break.
    may_fill = found is UNBOUND and t.history.is_first and not t.effects
    if may_fill and _is_pure(t, function, *_split(keywords, reals)):
        positional, named = _split(keywords, reals)
        real(*positional, **named)
        found = _look_up(real, keywords, *reals)
    result = t.read(found, source)
    if t.is_singleton(result, UNBOUND):
        t.breaks_for_now = True
        raise unsupported("a result that is not yet in its lru_cache")
    return result


def _can_be_stopped(function: Any) -> bool:
    """Whether the frame hook is sure to be offered its frame."""
    if type(function) is not types.FunctionType or function.__code__.co_flags & _SUSPENDS:
        return False
    return author_of(function.__code__, function.__globals__) is Author.USER


def _key_part(t: Tracer, value: Variable) -> tuple[Any, Any]:
    """The real argument, and what stands for it in a guard."""
    value = t.look(value)
    if isinstance(value, Symbolic):
        return value.expr.hint, t.source_of(value.expr)
    if type(value) is Object and value.source and value.cls is not tuple:
        members = [t.lookup(value.cls, name) for name in ("__hash__", "__eq__")]
        if all(getattr(getattr(each, "value", 0), "__objclass__", 0) is object for each in members):
            return value.real, value.source
    real = to_real(t, value)
    if not is_constant(real):
        raise unsupported("an lru_cache with this key")
    return real, real


def _split(keywords: str, values: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    names = keywords.split()
    count = len(values) - len(names)
    return values[:count], dict(zip(names, values[count:]))


def _look_up(cached: Any, keywords: str, *values: Any) -> Any:
    args, kwargs = _split(keywords, values)
    try:
        return call_hooked(_stop, functools.partial(cached, *args, **kwargs))
    except _Absent:
        return UNBOUND


def _stop(function: Any, parameters: Any) -> None:
    # A signal handler may run meanwhile, and is given a frame.
    if types.FrameType not in map(type, parameters):
        raise _Absent


def _is_pure(t: Tracer, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether this call only computes in Python, so that nobody can tell when it is made."""
    trial = Tracer(History(), t.origin)
    try:
        with symbols.recording():
            given = [trial.read(each, pinned(each)) for each in (function, *args, *kwargs.values())]
            positional, named = _split(" ".join(kwargs), given[1:])
            frame = trial.call(given[0], *positional, **named)
            if not isinstance(frame, Frame):
                return False
            trial.frames.append(frame)
            trial.run()
        is_idle = not (trial.effects or trial.recorder.statements or trial.recorder.reads_modes)
        return is_idle and trial.exception is None
    except Exception:
        return False
    finally:
        trial.release()
