"""What a bundle is made from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Union

from sot_compiler.runtime.executable import Executable

FORMAT = 1

Dimension = Union[int, str]
"""A fixed size, or the name of a free one."""


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: Sequence[Dimension]


class Variant(NamedTuple):
    """The code for some sizes of the inputs. A size of 1 has its own where it changes the graph."""

    executable: Executable
    shapes: Sequence[Sequence[Dimension]]
    """Of the bundle's inputs. Equal names mean equal sizes."""
    operands: Sequence[int | str | None]
    """For each input of the program: an input of the bundle, a weight's name, or nothing."""
    least: Mapping[str, int]
    """The least value of each free size, if that is not 0."""


class Bundle(NamedTuple):
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    variants: Sequence[Variant]
    weights: Mapping[str, Any]
    """NumPy arrays."""
