"""How much of a call's time may go to lowering, so that no request takes much longer than eager."""

from __future__ import annotations

import time

_SHARE = 0.6
"""Of the time that the program itself takes."""
_LEAST_SECONDS = 0.04
_NEGLIGIBLE_TRACE = 0.1

_rested_at = 0.0


def note_trace(seconds: float) -> None:
    """A request may be many calls, as in text generation, so a long trace uses up their share."""
    global _rested_at
    if seconds > _NEGLIGIBLE_TRACE:
        unpaid = max(_rested_at - (time.monotonic() - seconds), 0)
        _rested_at = time.monotonic() + unpaid + seconds / _SHARE


def is_resting() -> bool:
    return time.monotonic() < _rested_at


def allowance(replay_seconds: float) -> float:
    """The seconds for lowering in a call whose replay takes that long."""
    return max(_LEAST_SECONDS, _SHARE * replay_seconds)
