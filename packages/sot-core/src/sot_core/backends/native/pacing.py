"""How much of a call's time may go to translating, so that none takes much longer than eager."""

from __future__ import annotations

import time

_SHARE = 0.6
"""Of the time that the program itself takes."""
_LEAST_SECONDS = 0.04
_LEAST_TRACING = 0.05
_NEGLIGIBLE_TRACE = 0.1
_SPARE_SHARE, _SHORTEST_TURN = 0.1, 0.002

_rested_at = 0.0


def note_trace(seconds: float) -> None:
    """A request may be many calls, as in text generation, so a long trace uses up their share."""
    global _rested_at
    if seconds > _NEGLIGIBLE_TRACE:
        _rested_at = max(_rested_at, time.monotonic() + seconds / _SHARE)


def is_resting() -> bool:
    return time.monotonic() < _rested_at


def time_for_tracing(eager_seconds: float) -> float:
    return _LEAST_TRACING + _SHARE * eager_seconds


def allowance(replay_seconds: float) -> float:
    """The seconds for lowering in a call whose replay takes that long."""
    return max(_LEAST_SECONDS, _SHARE * replay_seconds)


def spare_time(since_last: float) -> float:
    """The seconds that a compiled call may give to work which is not urgent."""
    seconds = min(_SPARE_SHARE * since_last, _LEAST_SECONDS)
    return seconds if seconds > _SHORTEST_TURN else 0.0
