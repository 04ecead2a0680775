"""Built-in behaviour written as plain Python, which the tracer inlines.

A graph break can leave these frames on the stack, so they also run for real. What they do not
cover, such as most errors, they hand to ``give_up``.
"""

from __future__ import annotations

from typing import NoReturn


def give_up(cls: type[Exception], message: str) -> NoReturn:
    """Has the real built-in called instead, if it is not too late for that."""
    raise cls(message)
