"""Lets the C extension read and make Paddle's tensors."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import platform
import threading
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import _C_ops
from paddle.base import core, libpaddle

from sot_compiler.ir.dtypes import TABLE
from sot_core.backends.bridge import _call
from sot_core.ops.dtypes import dtype_name
from sot_core.sir.names import private_names

_ACCESSORS = "initialized is_dense_tensor is_cpu is_contiguous dtype dims strides data place"
_EMPTY = (
    "_ZN6paddle12experimental5emptyERKNS0_12IntArrayBaseINS_6TensorEEEN3phi8DataTypeERKNS6_5PlaceE"
)
_EMPTY_ENDINGS = "", "NS_8optionalIPS2_EE"
_AUTOGRAD = (
    "_ZN3egr10EagerUtils13autograd_metaEPN6paddle6TensorE",
    "_ZN3egr20PassStopGradientIter5visitEPNS_12AutogradMetaE",
    "_ZN6paddle6Tensor23current_inplace_versionEv",
)
_MAX_RANK, _ANY_SIZE = 9, -1
_LONGEST_TENSOR = 512
_DTYPES = {int(each): each for each in core.DataType.__members__.values()}
_DTYPE_NUMBERS = {dtype_name(each): number for number, each in _DTYPES.items()}
_CPU = core.CPUPlace()
_descriptions: dict[int, tuple[Any, ...]] = {}

WORD = ctypes.sizeof(ctypes.c_void_p)
RETURNS_BY_POINTER = platform.machine() == "x86_64"
"""Whether C can call a C++ function that returns an object, by passing its address first."""


def from_array(contents: Any) -> Any:
    # With a name of its own, it uses up no automatic one.
    return paddle.Tensor(np.asarray(contents), place=_CPU, zero_copy=False, name="sot")


def view_of(tensor: Any) -> Any:
    """An array on the storage of a contiguous float32 tensor, for as long as that lives."""
    storage = (ctypes.c_float * math.prod(tensor.shape)).from_address(tensor.data_ptr())
    return np.ctypeslib.as_array(storage).reshape(tensor.shape)


def stamp(tensors: tuple[Any, ...]) -> int:
    """A number that changes when a tensor is another one, gets new storage, or has a new version.

    It also covers the first element of each vector, since a batch norm's updates count no version.
    """
    if (quick := _call.stamp(tensors)) is not None:
        return quick
    return hash(tuple(map(_marks, tensors)))


def _marks(tensor: Any) -> tuple[Any, ...]:
    first = tensor.numpy()[:1].tobytes() if tensor.ndim == 1 else None
    return id(tensor), tensor.data_ptr(), tensor.inplace_version, first


def matcher(
    shape: Sequence[int | None], dtype: str, stop_gradient: bool
) -> Callable[[Any], bool] | None:
    """A quick test for a dense CPU tensor, once ``bind`` has run. ``None`` is any size."""
    if 0 in shape or len(shape) > _MAX_RANK or dtype not in _DTYPE_NUMBERS:
        return None
    return _matcher(tuple(shape), dtype, stop_gradient)


@functools.lru_cache(maxsize=1024)
def _matcher(shape: Sequence[int | None], dtype: str, stop_gradient: bool) -> _call.Matcher:
    sizes = [_ANY_SIZE if size is None else size for size in shape]
    words = array("q", [_DTYPE_NUMBERS[dtype], 0, len(shape), *sizes])
    test = _call.Matcher(words.tobytes(), not stop_gradient)
    _descriptions[id(test)] = shape, dtype, stop_gradient
    return test


def matched_by(test: _call.Matcher) -> tuple[Any, ...]:
    """The arguments with which ``matcher`` has made it."""
    return _descriptions[id(test)]


def empty(shape: Sequence[int], dtype: Any) -> Any:
    return _C_ops.empty(list(shape), dtype, _CPU)


def _allocate(shape: list[int], dtype: int, needs_gradient: int) -> tuple[Any, int]:
    tensor = empty(shape, _DTYPES[dtype])
    if needs_gradient:
        tensor.stop_gradient = False
    return tensor, tensor.data_ptr() or 0


def _borrow(tensor: Any, shape: list[int], dtype: int, is_written: int) -> tuple[Any, ...]:
    """A tensor that holds the same storage, and its address; or 0 if it does not fit.

    A third item says that the tensor is a copy.
    """
    is_dense = isinstance(tensor, paddle.Tensor) and tensor._is_initialized() and tensor.is_dense()
    if not (is_dense and tensor.place.is_cpu_place() and list(tensor.shape) == shape):
        return None, 0
    if _DTYPE_NUMBERS[dtype_name(tensor.dtype)] != dtype:
        return None, 0
    with private_names:
        held = tensor.detach()
    if not held.is_contiguous():
        if is_written:
            return None, 0
        copy = from_array(held.numpy())
        return copy, copy.data_ptr(), True
    return held, held.data_ptr()


def _is_empty_like(tensor: Any, shape: list[int], dtype: int) -> bool:
    sizes = list(tensor.shape)
    if 0 not in sizes or len(sizes) != len(shape) or not tensor.is_dense():
        return False
    fits = all(wanted in (size, _ANY_SIZE) for size, wanted in zip(sizes, shape))
    return (
        fits and _DTYPE_NUMBERS[dtype_name(tensor.dtype)] == dtype and tensor.place.is_cpu_place()
    )


def _bind_python() -> None:
    sample, numbers = from_array(np.zeros(1)), bytes(_DTYPE_NUMBERS[name] for name in TABLE)
    _call.bind_python(
        sample, numbers, _allocate, _borrow, _is_empty_like, threading.main_thread().ident
    )


_bind_python()


def find_layout() -> list[int]:
    """Where a tensor keeps its storage. It reads Paddle's memory, and so may crash."""
    first, other = from_array(np.zeros(64)), from_array(np.zeros(64))
    view = first.reshape([8, 8])
    body, twin, stranger = (word(id(each) + object.__basicsize__) for each in (first, view, other))
    for at in range(WORD, _LONGEST_TENSOR, WORD):
        pointers = [(word(each + at), word(each + at + WORD)) for each in (body, twin, stranger)]
        is_shared = pointers[0] == pointers[1] and set(pointers[0]).isdisjoint(pointers[2])
        # Unused sizes are not initialised, and may pass for a shared pointer.
        if (
            is_shared
            and _is_readable(pointers[0][0])
            and word(pointers[0][0] + WORD) == first.data_ptr()
        ):
            strong = ctypes.c_int32.from_address(pointers[0][1] + WORD)
            with_view = strong.value
            del view
            if (with_view, strong.value) == (2, 1):
                return [at + WORD]
            break
    raise LookupError("a tensor's storage was not found")


def bind(layout: Sequence[int]) -> None:
    addresses = [exported(f"_ZNK6paddle6Tensor{len(name)}{name}Ev") for name in _ACCESSORS.split()]
    addresses += map(exported, _AUTOGRAD)
    if not all(addresses):
        raise LookupError("a function of tensors is not exported")
    empty = max(exported(_EMPTY + ending) for ending in _EMPTY_ENDINGS) if RETURNS_BY_POINTER else 0
    _call.bind_tensors(array("Q", [*addresses, empty, *layout]).tobytes())


def exported(name: str) -> int:
    """The address of a symbol in Paddle's libraries, or 0."""
    try:
        library = ctypes.CDLL(libpaddle.__file__, os.RTLD_NOLOAD)
        return ctypes.addressof(ctypes.c_char.in_dll(library, name))
    except (OSError, ValueError):
        return 0


def word(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _is_readable(address: int) -> bool:
    """The kernel refuses an address at which the process would crash."""
    reader, writer = os.pipe()
    try:
        return os.write(writer, (ctypes.c_size_t * 2).from_address(address)) == 2 * WORD
    except OSError:
        return False
    finally:
        os.close(reader)
        os.close(writer)


def fields(contents: Mapping[int, int], size: int) -> Iterator[int]:
    """The offsets at which each object, given by its address, holds its word."""
    for at in range(WORD, size, WORD):
        if all(word(address + at) == wanted for address, wanted in contents.items()):
            yield at
