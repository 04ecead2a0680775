"""What a caller may choose about a compilation."""

from __future__ import annotations

from typing import NamedTuple


class Conventions(NamedTuple):
    """What a gradient is where calculus gives none. Paddle's releases differ in this."""

    splits_ties: bool = True
    """Otherwise the second operand of ``maximum`` or ``minimum`` gets the whole gradient."""
    pow_has_slope_at_zero: bool = True
    """Whether ``0 ** y`` has a gradient of 0 for ``y``, and ``x ** 0`` for ``x``, and not NaN."""


class Options(NamedTuple):
    conventions: Conventions = Conventions()
    exact: bool = False
    """Whether to avoid algorithms, such as Winograd's, that spread one term's error to others."""
    weights: str | None = None
    """How frozen weights are stored, if not as they are."""
    precision: str | None = None
    """To what products may round their operands."""
    has_bfloat16: bool = True
    """Whether the processors that the code is for gain by that arithmetic."""
