"""Inputs that stand in for a request: to compile before the first one, and to check cheaply."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from sot_core.backends.bridge.tensors import from_array
from sot_core.ops.dtypes import is_floating
from sot_core.saved.operations import Slot

# The size for each free axis of a sequence, and of an image. Networks halve one up to six times.
_TYPICAL = (2, 128, 192), (2, 8, 512, 640)
_SMALL = (2, 16, 24), (2, 8, 64, 128)


def typical_inputs(slots: Sequence[Slot]) -> list[Any]:
    """Their sizes guide the compiler's choices."""
    return [_tensor(np.ones(_shape(slot, _TYPICAL), "bool"), slot) for slot in slots]


def small_inputs(slots: Sequence[Slot]) -> list[Any]:
    random = np.random.default_rng(0)
    arrays = [random.uniform(0.1, 1, _shape(slot, _SMALL)) for slot in slots]
    return [_tensor(x if is_floating(s.dtype) else np.ceil(x), s) for x, s in zip(arrays, slots)]


def excerpt(slots: Sequence[Slot], arrays: Sequence[Any]) -> list[Any] | None:
    """The middle of a large request. One with integers has none, since they may be indices."""
    if not all(is_floating(slot.dtype) for slot in slots):
        return None
    parts = []
    for slot, array in zip(slots, arrays):
        starts = [max(n - most, 0) // 2 for n, most in zip(array.shape, _shape(slot, _SMALL))]
        spans = [slice(at, at + most) for at, most in zip(starts, _shape(slot, _SMALL))]
        parts.append(np.array(array[(*spans, ...)], order="C"))
    return parts if 8 * sum(x.size for x in parts) <= sum(x.size for x in arrays) else None


def _shape(slot: Slot, sizes: tuple[Sequence[int], Sequence[int]]) -> list[int]:
    free = sizes[len(slot.shape) >= 4]
    return [free[min(axis, len(free) - 1)] if n is None else n for axis, n in enumerate(slot.shape)]


def _tensor(array: Any, slot: Slot) -> Any:
    wide = slot.dtype.replace("bfloat16", "float32")
    return from_array(np.asarray(array, wide)).astype(slot.dtype)
