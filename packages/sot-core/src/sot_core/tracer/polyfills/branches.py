"""Both ways of a branch on a tensor, one after the other. The helpers have handlers only."""

from __future__ import annotations

from typing import Any


def both_ways(fork: Any) -> None:
    try:
        first = end_way(fork, follow(fork, True))
        second = end_way(fork, follow(fork, False))
    except BaseException:
        refuse_error()
    join(fork, first, second)


def follow(fork: Any, answer: bool) -> Any:
    """Runs the rest of the function that has branched, and gives its result."""


def end_way(fork: Any, result: Any) -> Any:
    """Takes the way's statements out of the graph."""


def refuse_error() -> None:
    """Only CPython can raise an error in just one of the ways."""


def join(fork: Any, first: Any, second: Any) -> None:
    """Records the branch, and returns from the function that has branched."""
