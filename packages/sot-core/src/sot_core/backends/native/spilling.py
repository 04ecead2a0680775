"""Keeps large tensors' contents in a file, so that a check can change them and put them back.

Copies in memory would double a large model and its optimizer's state, for one call.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import tempfile
from collections.abc import Iterator, Mapping
from typing import IO, Any, Generic, TypeVar

import paddle

from sot_compiler.toolchain.interruptions import is_interruption, reraise_interruption

K = TypeVar("K")

_LEAST_TOTAL, _LEAST_TENSOR = 128 << 20, 1 << 20
"""Bytes."""


class Spill(Generic[K]):
    def __init__(self, file: IO[bytes] | None, tensors: Mapping[K, Any]) -> None:
        self._file, self.tensors = file, tensors
        """Those that may be changed."""

    def restore(self) -> None:
        """Completes its work even if a signal's handler raises."""
        if self._file is None:
            return
        try:
            self._file.seek(0)
            for tensor in self.tensors.values():
                self._file.readinto(_bytes_of(tensor))  # type: ignore[attr-defined]
        except OSError as error:
            if is_interruption(error):
                self.restore()
            raise
        except BaseException:
            self.restore()
            raise


NO_SPILL = Spill[Any](None, {})


@contextlib.contextmanager
def spilled(tensors: Mapping[K, Any]) -> Iterator[Spill[K]]:
    """Takes the large ones if that is worth it, and none if the disk has no room."""
    large = {key: each for key, each in tensors.items() if _is_large_and_plain(each)}
    with contextlib.ExitStack() as stack:
        spill = NO_SPILL
        if sum(len(_bytes_of(each)) for each in large.values()) >= _LEAST_TOTAL:
            try:
                file = stack.enter_context(tempfile.TemporaryFile())
                for tensor in large.values():
                    file.write(_bytes_of(tensor))
                file.flush()
                spill = Spill(file, large)
            except OSError as error:
                reraise_interruption(error)
                with contextlib.suppress(OSError):
                    stack.close()
        yield spill


def _bytes_of(tensor: Any) -> Any:
    """The storage of a contiguous tensor."""
    count = math.prod(tensor.shape) * tensor.element_size()
    return (ctypes.c_char * count).from_address(tensor.data_ptr())


def _is_large_and_plain(tensor: Any) -> bool:
    if not (isinstance(tensor, paddle.Tensor) and tensor.is_dense() and tensor._is_initialized()):
        return False
    is_plain = tensor.place.is_cpu_place() and tensor.is_contiguous()
    return is_plain and len(_bytes_of(tensor)) >= _LEAST_TENSOR
