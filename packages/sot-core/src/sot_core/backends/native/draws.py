"""Makes a run's random inputs: large dropout masks with a vectorised twin of Paddle's generator."""

from __future__ import annotations

import contextlib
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
from sot_core.backends.bridge.tensors import empty
from sot_core.ops import Draw, keep_mask

_FEWEST_ELEMENTS = 1 << 15
"""Taking the generator's state and handing it back costs as much as Paddle needs for this many."""
_STATE_BYTES = 313 * 21
_generator = core.default_cpu_generator()
_faithful: set[ctypes.CDLL] = set()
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
            masks = None
            if are_masks and self._pays_for(arguments):
                library = self._library.result()
                masks = (_masks if library in _faithful else _paddles_masks)(library, arguments)
            tensors += masks or [draw.function(*each) for draw, each in zip(draws, arguments)]
        return tuple(tensors)

    def _pays_for(self, masks: Sequence[_Mask]) -> bool:
        is_large = sum(math.prod(shape) for shape, _ in masks) >= _FEWEST_ELEMENTS
        is_built = self._library.done() and not self._library.exception()
        return is_large and is_built


def _masks(library: ctypes.CDLL, masks: Sequence[_Mask]) -> list[Any]:
    """None of them if another thread has drawn meanwhile, and so has had the same numbers."""
    old = _generator.get_state()
    tensors, new = _drawn_from(old, library, masks)
    with _committing:
        if _generator.get_state().__getstate__()[-1] != old.__getstate__()[-1]:
            return []
        _generator.set_state(new)
    return tensors


def _paddles_masks(library: ctypes.CDLL, masks: Sequence[_Mask]) -> list[Any]:
    """Also finds out whether the twin draws as Paddle does, which depends on its C++ library.

    A difference proves nothing, since other threads draw too. So the next call tries again.
    """
    old = _generator.get_state()
    tensors = [keep_mask(*each) for each in masks]
    with contextlib.suppress(AttributeError, TypeError, ValueError, RuntimeError):
        ours, new = _drawn_from(old, library, masks)
        ends_alike = new.__getstate__()[-1] == _generator.get_state().__getstate__()[-1]
        if ends_alike and all(map(np.array_equal, ours, tensors)):
            _faithful.add(library)
    return tensors


def _drawn_from(state: Any, library: ctypes.CDLL, masks: Sequence[_Mask]) -> tuple[list[Any], Any]:
    """The masks, and the state after them."""
    tensors = [empty(shape, core.DataType.BOOL) for shape, _ in masks]
    rows = [
        (tensor.data_ptr() or 0, math.prod(shape), _threshold(p))
        for tensor, (shape, p) in zip(tensors, masks)
    ]
    table = np.array(rows, np.uint64)
    *settings, engine = state.__getstate__()
    text = ctypes.create_string_buffer(bytes(engine), _STATE_BYTES)
    library.sot_draw_masks(text, ctypes.c_void_p(table.ctypes.data), ctypes.c_int64(len(rows)))
    new = state.__new__(state.__class__)
    new.__setstate__((*settings, list(text.value)))
    return tensors, new


@functools.lru_cache
def _threshold(p: float) -> int:
    """The least 64-bit number whose share of the range, rounded to a float32, reaches ``p``."""
    reached = np.float32(p)
    return int((float(reached) + float(np.nextafter(reached, np.float32(0)))) * 2**63)
