"""How a branch or a loop on a tensor is traced. The helpers have handlers only."""

from __future__ import annotations

from typing import Any


def both_sides(fork: Any) -> None:
    try:
        first = end_side(fork, follow(fork, True))
        second = end_side(fork, follow(fork, False))
    except BaseException:
        refuse_error()
    join(fork, first, second)


def follow(fork: Any, answer: bool) -> Any:
    """Runs the rest of the function that has branched, and gives its result."""


def end_side(fork: Any, result: Any) -> Any:
    """Takes the side's statements out of the graph."""


def refuse_error() -> None:
    """Only CPython can raise an error on just one side, or in just one round."""


def join(fork: Any, first: Any, second: Any) -> None:
    """Records the branch, and returns from the function that has branched."""


def whole_loop(loop: Any) -> None:
    try:
        begin_rounds(loop, finish_first_round(loop))
        while not is_settled(loop, general_round(loop)):
            pass
    except BaseException:
        refuse_error()
    leave_loop(loop)


def finish_first_round(loop: Any) -> Any:
    """Runs from the test that was met to the end of its round, and gives the states there."""


def begin_rounds(loop: Any, states: Any) -> None:
    """Chooses what stands for those states in any round."""


def general_round(loop: Any) -> Any:
    """Runs a round on what stands for the states."""


def is_settled(loop: Any, states: Any) -> Any:
    """Whether the round has given states that are like those it took. If not, they are widened."""


def leave_loop(loop: Any) -> None:
    """Records the loop, and has its function go on after it."""


def end_round(goes_on: bool, *states: Any) -> Any:
    """A tuple of them all, with the first as a tensor."""


def appended(items: Any, item: Any) -> Any:
    """The items and one more, stacked."""


def decide(value: Any) -> Any:
    """Its truth."""
