"""A signal's handler may raise an ``OSError`` anywhere, as a rule a ``TimeoutError``."""

from __future__ import annotations


def reraise_interruption(error: Exception) -> None:
    """The system's own errors have a number."""
    if isinstance(error, OSError) and error.errno is None:
        raise error
