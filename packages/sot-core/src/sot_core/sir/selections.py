"""Sizes that come from data. A statement that selects by value gives its count a symbol."""

from __future__ import annotations

from typing import Any

import paddle

SIZED, EXPECT, ASSURE = (f"{__name__}.{name}" for name in ("sized", "expect", "assure"))


class TooFewSelected(Exception):
    """The data has taken a turn that the graph lacks: mostly, a selection is empty."""


def expect(condition: bool) -> None:
    if not condition:
        raise TooFewSelected


def assure(condition: Any, wanted: bool) -> Any:
    """Raises unless the tensor's truth is as wanted. Its result only keeps it in compiled code."""
    expect(bool(condition) is wanted)
    return paddle.full([], wanted, "bool")


def sized(count: Any) -> Any:
    """An empty tensor whose first size is that number, or that tensor's value."""
    return paddle.empty([int(count), 0], "bool")
