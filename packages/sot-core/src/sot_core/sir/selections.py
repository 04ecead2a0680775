"""Sizes that come from data. A statement that selects by value gives its count a symbol."""

from __future__ import annotations

from typing import Any

import paddle

SIZED = f"{__name__}.sized"


class TooFewSelected(Exception):
    """An operator treats a size of 0 or 1 in a way of its own, which the graph lacks."""


def expect(condition: bool) -> None:
    if not condition:
        raise TooFewSelected


def sized(count: Any) -> Any:
    """An empty tensor whose first size is that tensor's value, for a symbol to measure."""
    return paddle.empty([int(count), 0], "bool")
