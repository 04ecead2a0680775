"""What a caller may choose about a compilation."""

from __future__ import annotations

from typing import NamedTuple

from sot_compiler.passes.autodiff import Conventions


class Options(NamedTuple):
    conventions: Conventions = Conventions()
    exact: bool = False
    """Whether to avoid algorithms, such as Winograd's, that spread one term's error to others."""
    weights: str | None = None
    """How frozen weights are stored, if not as they are."""
    precision: str | None = None
    """To what products may round their operands."""
