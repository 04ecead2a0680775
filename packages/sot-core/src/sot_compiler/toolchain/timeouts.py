"""A signal's handler may raise ``TimeoutError`` anywhere, and that is an ``OSError`` too."""

from __future__ import annotations


def reraise_timeout(error: Exception) -> None:
    """The system's own timeouts have a number, and pass for any other fault of the disk."""
    if isinstance(error, TimeoutError) and error.errno is None:
        raise error
