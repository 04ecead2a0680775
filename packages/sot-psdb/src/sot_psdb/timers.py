"""Wraps Paddle's backward passes and optimizers, and graphs' replay, while a stopwatch runs."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import paddle
from paddle.base import core

from sot_core import Graph, translates
from sot_psdb import places
from sot_psdb.rehearsals import Run
from sot_psdb.watches import operators_of

if TYPE_CHECKING:
    from sot_psdb.stopwatch import Stopwatch

_running: list[Stopwatch] = []


@contextlib.contextmanager
def parts_timed(stopwatch: Stopwatch) -> Iterator[None]:
    methods = [("backward", core.eager, name) for name in ("run_backward", "run_partial_grad")]
    for cls in _family(paddle.optimizer.Optimizer):
        own = [name for name in places.OPTIMIZER_METHODS if name in vars(cls)]
        methods += [("optimizer", cls, name) for name in own]
    with contextlib.ExitStack() as undo:
        if not _running:
            for part, owner, name in methods:
                original = vars(owner)[name]
                undo.callback(setattr, owner, name, original)
                setattr(owner, name, _timed(part, original))
            undo.callback(setattr, Graph, "replay", _REPLAY)
            Graph.replay = _TIMED_REPLAY  # type: ignore[assignment]
        _running.append(stopwatch)
        undo.callback(_running.remove, stopwatch)
        yield


@functools.lru_cache(maxsize=256)
def _timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """The same one each time, so that guards go on holding. Translated code looks through it."""

    @functools.wraps(function)
    def timed(*args: Any, **kwargs: Any) -> Any:
        if not _running:
            return function(*args, **kwargs)
        return _running[-1].time(part, function, args, kwargs)

    translates(timed)(lambda translation, /, *a, **k: translation.call(function, *a, **k))
    return timed


def _timed_replay(graph: Graph) -> Run:
    """A backend may decide at run time to replay a graph, or a piece of it."""
    replay, operators = _REPLAY.func(graph), operators_of(graph)

    def timed(*inputs: Any) -> Any:
        started = time.thread_time()
        outputs = replay(*inputs)
        if _running:
            _running[-1].note_replay(operators, time.thread_time() - started)
        return outputs

    return timed


_REPLAY = vars(Graph)["replay"]
_TIMED_REPLAY = functools.cached_property(_timed_replay)
_TIMED_REPLAY.__set_name__(Graph, "replay")


def _family(cls: Any) -> dict[type, None]:
    return dict.fromkeys(
        [cls, *(each for child in cls.__subclasses__() for each in _family(child))]
    )
