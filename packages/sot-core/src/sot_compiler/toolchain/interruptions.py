"""A signal's handler may raise an ``OSError`` anywhere, as a rule a ``TimeoutError``."""

from __future__ import annotations


def is_interruption(error: Exception) -> bool:
    """The system's own errors have a number."""
    return isinstance(error, OSError) and error.errno is None


def reraise_interruption(error: Exception) -> None:
    if is_interruption(error):
        raise error
