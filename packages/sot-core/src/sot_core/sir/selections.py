"""Sizes that come from data. A statement that selects by value gives its count a symbol."""

from __future__ import annotations

from typing import Any

from sot_compiler.ir.symbols import MIN_SIZE


class TooFewSelected(Exception):
    """Sizes of 0 and 1 broadcast and index in ways of their own, so no symbol stands for them."""


def measure(selected: Any) -> int:
    count: int = selected.shape[0]
    if count < MIN_SIZE:
        raise TooFewSelected
    return count
