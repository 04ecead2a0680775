"""What the translator does, as events that anyone can listen to, and as counters."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import TYPE_CHECKING, Any

from sot_core.reasons import BreakGraphReasonBase, Location

if TYPE_CHECKING:
    from sot_core.sir.graph import Graph, Statement

__all__ = [
    "Broke",
    "Compiled",
    "Demoted",
    "Event",
    "FellBack",
    "Missed",
    "StepTime",
    "Translated",
    "listen",
]


@dataclass(frozen=True)
class Event:
    """The base of all events."""


@dataclass(frozen=True)
class Translated(Event):
    """A frame or continuation was simulated from ``location``. Its graph has not run yet."""

    location: Location
    graph: Graph | None
    example_inputs: Sequence[Any]
    """The graph's real inputs in this call. Whoever keeps them keeps the user's tensors alive."""
    seconds: float
    on_run: list[Callable[[], Any]] = field(default_factory=list)
    """A listener may add callbacks, which are called whenever this translation runs. If one returns
    a function, that is given what runs the graph, and returns what to run in its place."""


@dataclass(frozen=True)
class Broke(Event):
    reason: BreakGraphReasonBase
    stack: tuple[CodeType, ...] = ()
    """The code of each frame that was being simulated, outermost first."""


@dataclass(frozen=True)
class FellBack(Event):
    location: Location
    message: str
    stack: tuple[CodeType, ...] = ()


@dataclass(frozen=True)
class Missed(Event):
    """No cached translation fitted. ``guards`` says, for each, which guard failed and on what."""

    location: Location
    guards: tuple[str, ...]


@dataclass(frozen=True)
class StepTime:
    """One fused loop or kernel of compiled code."""

    name: str
    statements: tuple[Statement, ...]
    """Those whose work, or whose gradient, it does."""
    seconds: float
    flops: float
    """Of a product or a convolution. Other steps have 0."""
    peak_share: float | None
    """Its rate, as a share of the most that the threads in use can multiply and add."""
    arithmetic: str | None = None
    """To what it rounds its operands under ``precision=``, if it does."""
    weights: str | None = None
    """The format that its weights have under ``weights=``, if they have."""
    error: float | None = None
    """What either of those costs this step alone, as a share of its result. A graph that draws
    random numbers is not measured."""


@dataclass(frozen=True)
class Compiled(Event):
    """A backend's code for a graph is ready."""

    graph: Graph
    backend: str
    source: str = ""
    """The generated code, if the backend has any to show."""
    replayed: Mapping[Statement, str] = field(default_factory=dict)
    """The statements that were left to replay, each with the reason."""
    profile: Callable[..., Sequence[StepTime]] | None = None
    """``profile(*inputs)`` runs the graph, effects included, and times its compiled steps."""
    is_frozen: bool = False
    """Whether its weights are packed once, under ``freeze=True``."""


@dataclass(frozen=True)
class Demoted(Event):
    """Compiled code failed to build, or disagreed with replay, and was dropped."""

    graph: Graph
    backend: str
    message: str


@dataclass
class Stats:
    """Counters since ``reset()``."""

    translations: int = 0
    graphs: int = 0
    ops: int = 0
    native_ops: int = 0
    breaks: int = 0
    fallbacks: int = 0
    demotions: int = 0
    cache_hits: int = 0
    cache_misses: int = 0
    cache_faults: int = 0
    """Translations that a fault of ours kept from being written to disk, or read from there."""


counters = Stats()
_lock = threading.RLock()
_listeners: list[Callable[[Event], None]] = []


def stats() -> Stats:
    """A snapshot of the counters."""
    return dataclasses.replace(counters)


def count(**increments: int) -> None:
    with _lock:
        for name, increment in increments.items():
            setattr(counters, name, getattr(counters, name) + increment)


def reset_counters() -> None:
    with _lock:
        for name, zero in vars(Stats()).items():
            setattr(counters, name, zero)


def listen(listener: Callable[[Event], None]) -> contextlib.ExitStack:
    """Sends every event, from any thread, to ``listener``.

    Listening ends when the result is closed, or when its ``with`` block ends.
    """
    if not callable(listener):
        raise TypeError(f"a listener must be callable, not {type(listener).__name__}")
    _listeners.append(listener)
    subscription = contextlib.ExitStack()
    subscription.callback(_listeners.remove, listener)
    return subscription


def has_listeners() -> bool:
    return bool(_listeners)


def is_from_listener(error: BaseException) -> bool:
    """Whether a listener raised the error, which is then the user's to see."""
    return any(frame.f_code is emit.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))


def emit(event: Event) -> None:
    for listener in tuple(_listeners):
        listener(event)
