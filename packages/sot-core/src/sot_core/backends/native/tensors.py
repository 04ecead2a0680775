"""Connects the C extension to Paddle's tensors, and describes tensors to it."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import _C_ops
from paddle.base import core, libpaddle

from sot_compiler.ir import DTYPES, item_bytes
from sot_core.backends.native import _call
from sot_core.ops.dtypes import dtype_name

_ACCESSORS = "initialized is_dense_tensor is_cpu is_contiguous dtype dims strides data place"
_EMPTY = (
    "_ZN6paddle12experimental5emptyERKNS0_12IntArrayBaseINS_6TensorEEEN3phi8DataTypeERKNS6_5PlaceE"
)
_EMPTY_ENDINGS = "", "NS_8optionalIPS2_EE"
_AUTOGRAD = (
    "_ZN3egr10EagerUtils13autograd_metaEPN6paddle6TensorE",
    "_ZN3egr20PassStopGradientIter5visitEPNS_12AutogradMetaE",
)
_MAX_RANK, _ANY_SIZE = 9, -1
_DTYPES = {int(each): each for each in core.DataType.__members__.values()}
_DTYPE_NUMBERS = {dtype_name(each): number for number, each in _DTYPES.items()}

RETURNS_BY_POINTER = platform.machine() == "x86_64"
"""Whether C can call a C++ function that returns an object, by passing its address first."""


def matcher(
    shape: Sequence[int | None], dtype: str, stop_gradient: bool
) -> Callable[[Any], bool] | None:
    """A quick test for a dense CPU tensor, if there is one. ``None`` is any size but 0."""
    if 0 in shape or len(shape) > _MAX_RANK or dtype not in _DTYPE_NUMBERS or not is_connected():
        return None
    return _matcher(tuple(shape), dtype, stop_gradient)


@functools.lru_cache(maxsize=1024)
def _matcher(shape: Sequence[int | None], dtype: str, stop_gradient: bool) -> _call.Matcher:
    sizes = [_ANY_SIZE if size is None else size for size in shape]
    words = description(sizes, dtype, needs_gradient=not stop_gradient)
    return _call.Matcher(array("q", words).tobytes())


def description(
    shape: Sequence[Any], dtype: str, *, is_written: bool = False, needs_gradient: bool = False
) -> list[Any]:
    """The words of a ``Description`` (see extension.h)."""
    flags = int(is_written), int(needs_gradient)
    return [
        _DTYPE_NUMBERS[dtype],
        item_bytes(dtype) if dtype in DTYPES else 0,
        *flags,
        len(shape),
        *shape,
    ]


def block_description(size: Any) -> list[Any]:
    return [-1, 1, 0, 0, 1, size]


def from_array(contents: Any) -> Any:
    return paddle.Tensor(np.asarray(contents), place=core.CPUPlace(), zero_copy=False)


def exported(name: str) -> int:
    """The address of a symbol in Paddle's libraries, or 0."""
    try:
        library = ctypes.CDLL(libpaddle.__file__, os.RTLD_NOLOAD)
        return ctypes.addressof(ctypes.c_char.in_dll(library, name))
    except (OSError, ValueError):
        return 0


@functools.cache
def is_connected() -> bool:
    """Whether this build of Paddle exports what the extension calls, and it works as expected."""
    addresses = [exported(f"_ZNK6paddle6Tensor{len(name)}{name}Ev") for name in _ACCESSORS.split()]
    addresses += map(exported, _AUTOGRAD)
    if not all(addresses):
        return False
    empty = max(exported(_EMPTY + ending) for ending in _EMPTY_ENDINGS) * RETURNS_BY_POINTER
    sample, place = from_array(np.zeros((2, 3, 5), "int16")), core.CPUPlace()

    def allocate(shape: list[int], dtype: int) -> Any:
        return _C_ops.empty(shape, _DTYPES[dtype], place)

    _call.bind_tensors(array("Q", [*addresses, empty]).tobytes(), sample, allocate)
    return _matcher((2, 3, 5), "int16", True)(sample)
