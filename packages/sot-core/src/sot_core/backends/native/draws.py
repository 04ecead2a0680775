"""Makes a run's random inputs: large dropout masks with a vectorised twin of Paddle's generator."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import math
import os
import sys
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
_State: Any = type(_generator.get_state())
_BOOL = core.DataType.BOOL
_faithful: set[ctypes.CDLL] = set()
_drawing = threading.RLock()
os.register_at_fork(after_in_child=_drawing._at_fork_reinit)  # type: ignore[attr-defined]


class _Group:
    """Draws that follow one another, all masks or all something else, for certain sizes."""

    def __init__(self, draws: Sequence[Draw], symbols: Mapping[str, Any]) -> None:
        self.calls = [(draw.function, draw.arguments(symbols)) for draw in draws]
        masks = [arguments for function, arguments in self.calls if function is keep_mask]
        self.shapes = [shape for shape, _ in masks]
        rows = [(0, math.prod(shape), _threshold(p)) for shape, p in masks]
        self.table = np.array(rows, np.uint64)
        """The ``mask`` records of masks.c, without their addresses."""
        self.is_large = sum(size for _, size, _ in rows) >= _FEWEST_ELEMENTS

    def by_paddle(self) -> list[Any]:
        return [function(*arguments) for function, arguments in self.calls]


class Draws:
    def __init__(self, draws: Sequence[Draw]) -> None:
        runs = itertools.groupby(draws, lambda draw: draw.function is keep_mask)
        self._runs = [list(run) for _, run in runs]
        self._names = sorted({symbol.name for draw in draws for symbol in draw.symbols})
        self._latest: tuple[str, Sequence[_Group]] = "", ()
        if any(draw.function is keep_mask for draw in draws):
            self._library = toolchain.submit(Routine("masks").source)

    def make(self, symbols: Mapping[str, Any]) -> tuple[Any, ...]:
        """The tensors, in order. The generator ends up as it would in eager mode."""
        tensors: list[Any] = []
        with _drawing:
            for group in self._groups_for(symbols):
                masks = None
                if group.is_large and self._library.done() and not self._library.exception():
                    library = self._library.result()
                    masks = (_masks if library in _faithful else _paddles_masks)(library, group)
                tensors += masks or group.by_paddle()
        return tuple(tensors)

    def _groups_for(self, symbols: Mapping[str, Any]) -> Sequence[_Group]:
        # Compared as text: 0.0 must not match -0.0.
        (known, groups), wanted = self._latest, repr([symbols[name] for name in self._names])
        if known != wanted:
            groups = [_Group(run, symbols) for run in self._runs]
            self._latest = wanted, groups
        return groups


def _masks(library: ctypes.CDLL, group: _Group) -> list[Any]:
    """None of them if another thread has drawn meanwhile, and so has had the same numbers."""
    old = _state()
    tensors, new = _drawn_from(old, library, group)
    if _may_another_thread_be_drawing() or _state() != old:
        return []
    _generator.set_state(new)
    return tensors


def _may_another_thread_be_drawing() -> bool:
    """Paddle draws without the GIL, and a draw that has only begun does not show in the state."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    modules = [str(frame.f_globals.get("__name__")) for frame in frames.values()]
    # A data loader's thread spends its life waiting in there.
    return any(name.startswith("paddle.") and not name.startswith("paddle.io.") for name in modules)


def _paddles_masks(library: ctypes.CDLL, group: _Group) -> list[Any]:
    """Also finds out whether the twin draws as Paddle does, which depends on its C++ library.

    A difference proves nothing, since other threads draw too. So the next call tries again.
    """
    old = _generator.get_state()
    tensors = group.by_paddle()
    with contextlib.suppress(AttributeError, TypeError, ValueError, RuntimeError):
        ours, new = _drawn_from(old.__getstate__(), library, group)
        if new.__getstate__()[-1] == _state()[-1] and all(map(np.array_equal, ours, tensors)):
            _faithful.add(library)
    return tensors


def _state() -> Sequence[Any]:
    """The generator's settings, and then its engine as a list of characters."""
    state: Sequence[Any] = _generator.get_state().__getstate__()
    return state


def _drawn_from(state: Sequence[Any], library: ctypes.CDLL, group: _Group) -> tuple[list[Any], Any]:
    """The masks, and the ``GeneratorState`` after them."""
    tensors = [empty(shape, _BOOL) for shape in group.shapes]
    table = group.table.copy()
    table[:, 0] = [tensor.data_ptr() or 0 for tensor in tensors]
    *settings, engine = state
    text = ctypes.create_string_buffer(bytes(engine), _STATE_BYTES)
    library.sot_draw_masks(text, ctypes.c_void_p(table.ctypes.data), ctypes.c_int64(len(table)))
    new = _State.__new__(_State)
    new.__setstate__((*settings, list(text.value)))
    return tensors, new


@functools.lru_cache
def _threshold(p: float) -> int:
    """The least 64-bit number whose share of the range, rounded to a float32, reaches ``p``."""
    reached = np.float32(p)
    return int((float(reached) + float(np.nextafter(reached, np.float32(0)))) * 2**63)
