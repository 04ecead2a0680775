"""Makes a run's random inputs: large dropout masks with a vectorised twin of Paddle's generator."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from paddle.base import core

from sot_compiler import toolchain
from sot_compiler.kernels.routines import Routine
from sot_core.backends.bridge.tensors import from_array
from sot_core.ops import Draw, keep_mask
from sot_core.ops.shapes.probe import restored_random_state

_FEWEST_ELEMENTS = 1 << 15
"""Taking the generator's state and handing it back costs as much as Paddle needs for this many."""
_STATE_BYTES = 313 * 21
_committing = threading.RLock()
os.register_at_fork(after_in_child=_committing._at_fork_reinit)  # type: ignore[attr-defined]

_Mask = Sequence[Any]
"""The arguments of ``keep_mask``: a shape and a probability."""


class Draws:
    def __init__(self, draws: Sequence[Draw]) -> None:
        groups = itertools.groupby(draws, lambda draw: draw.function is keep_mask)
        self._groups = [(are_masks, list(group)) for are_masks, group in groups]
        if any(are_masks for are_masks, _ in self._groups):
            self._library = toolchain.submit(Routine("masks").source)

    def make(self, symbols: Mapping[str, Any]) -> tuple[Any, ...]:
        """The tensors, in order. The generator ends up as it would in eager mode."""
        tensors: list[Any] = []
        for are_masks, draws in self._groups:
            arguments = [draw.arguments(symbols) for draw in draws]
            is_quick = are_masks and self._pays_for(arguments)
            masks = _masks(self._library.result(), arguments) if is_quick else None
            tensors += masks or [draw.function(*each) for draw, each in zip(draws, arguments)]
        return tuple(tensors)

    def _pays_for(self, masks: Sequence[_Mask]) -> bool:
        is_large = sum(math.prod(shape) for shape, _ in masks) >= _FEWEST_ELEMENTS
        is_built = self._library.done() and not self._library.exception()
        return is_large and is_built and _is_faithful(self._library.result())


def _masks(library: ctypes.CDLL, masks: Sequence[_Mask]) -> list[Any]:
    """None of them if another thread has drawn meanwhile, and so has had the same numbers."""
    arrays = [np.empty(shape, bool) for shape, _ in masks]
    rows = [(a.ctypes.data, a.size, _threshold(p)) for a, (_, p) in zip(arrays, masks)]
    table = np.array(rows, np.uint64)
    generator = core.default_cpu_generator()
    old = generator.get_state()
    *settings, engine = old.__getstate__()
    text = ctypes.create_string_buffer(bytes(engine), _STATE_BYTES)
    library.sot_draw_masks(text, ctypes.c_void_p(table.ctypes.data), ctypes.c_int64(len(rows)))
    new = old.__new__(old.__class__)
    new.__setstate__((*settings, list(text.value)))
    with _committing:
        if generator.get_state().__getstate__()[-1] != engine:
            return []
        generator.set_state(new)
    return [from_array(array) for array in arrays]


@functools.lru_cache
def _threshold(p: float) -> int:
    """The least 64-bit number whose share of the range, rounded to a float32, reaches ``p``."""
    reached = np.float32(p)
    return int((float(reached) + float(np.nextafter(reached, np.float32(0)))) * 2**63)


@functools.cache
def _is_faithful(library: ctypes.CDLL) -> bool:
    """Whether this build of Paddle draws as the twin does: that depends on its C++ library."""
    masks = [([1001], 0.3), ([7, 5], 0.9)]

    def outcome(is_twin: bool) -> list[Any]:
        with restored_random_state():
            tensors = _masks(library, masks) if is_twin else [keep_mask(*each) for each in masks]
            return [tensor.tolist() for tensor in (*tensors, keep_mask([400], 0.5))]

    try:
        return outcome(True) == outcome(False)
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return False
