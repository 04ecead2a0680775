"""The exceptions that the translator lets a user see."""

from __future__ import annotations

from typing import Any

from sot_core.reasons import BreakGraphReasonBase


class SotError(Exception):
    """The base of the translator's own errors."""


class BreakGraphError(SotError):
    """The graph has to end here. A user sees it only with ``full_graph=True``."""

    def __init__(self, reason: BreakGraphReasonBase) -> None:
        if not isinstance(reason, BreakGraphReasonBase):
            raise TypeError(
                f"BreakGraphError takes a reason from sot_core.reasons, not {type(reason).__name__}"
            )
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.reason}\nHint: {self.reason.hint}"


class FallbackError(SotError):
    """CPython has to run the rest of the frame. A user sees it only under ``STRICT_MODE``.

    Unless ``recursive``, the functions that the frame goes on to call are still translated.
    """

    def __init__(self, message: str = "", *, recursive: bool = False) -> None:
        super().__init__(message)
        self.recursive = recursive


class InnerError(SotError):
    """A check made at translation time failed, or a graph was demoted under ``STRICT_MODE``."""


class StaticModeError(SotError):
    """Paddle's static mode cannot express ``statement``."""

    def __init__(self, message: str, statement: Any = None) -> None:
        super().__init__(message)
        self.statement = statement


class BundleError(SotError):
    """A graph cannot become a bundle. ``statement`` is the one at fault, if there is one."""

    def __init__(self, message: str, statement: Any = None) -> None:
        super().__init__(message)
        self.statement = statement
