"""Tells a person at a terminal why a call is taking long."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable

QUIET_SECONDS = 2.0
_TICK_SECONDS = 0.25
_CLEAR_LINE = "\r\x1b[K"
_lock = threading.Lock()


def wait(over: threading.Event, since: float, jobs_left: Callable[[], int]) -> None:
    """Waits for work that began at that monotonic time. The line is erased afterwards."""
    if not (_is_terminal() and _lock.acquire(blocking=False)):
        over.wait()
        return
    is_shown = False
    try:
        while not over.wait(_TICK_SECONDS):
            if (seconds := time.monotonic() - since) >= QUIET_SECONDS:
                is_shown = True
                _show(f"SOT is compiling: {seconds:.0f} s, jobs left: {jobs_left()}")
    finally:
        if is_shown:
            _show("")
        _lock.release()


def _is_terminal() -> bool:
    with contextlib.suppress(AttributeError, ValueError, OSError):
        return sys.stderr.isatty()
    return False


def _show(text: str) -> None:
    with contextlib.suppress(ValueError, OSError):
        print(_CLEAR_LINE + text, end="", file=sys.stderr, flush=True)
