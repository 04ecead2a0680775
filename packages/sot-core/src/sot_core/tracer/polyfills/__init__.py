"""Built-in behaviour written as plain Python, which the tracer inlines.

A graph break can leave these frames on the stack, so they also run for real. They hand most
errors to ``give_up``, and what they do not cover to ``for_real``.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn


def give_up(cls: type[Exception], message: str) -> NoReturn:
    """Has the real built-in called instead, if it is not too late for that."""
    raise cls(message)


def for_real(function: Callable[..., Any], *args: Any) -> Any:
    """Ends the graph and calls the real built-in, for arguments that are not simulated."""
    return function(*args)
