"""Made-up inputs, so that a model is compiled before its first request."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from sot_core.backends.bridge.tensors import from_array
from sot_core.ops.dtypes import is_floating
from sot_core.saved.operations import Slot


def typical_inputs(slots: Sequence[Slot]) -> list[Any]:
    """Their sizes guide the compiler's choices. Networks halve an image up to six times."""
    return [
        _filled(slot, (2, 128, 192) if len(slot.shape) < 4 else (2, 8, 512, 640)) for slot in slots
    ]


def small_inputs(slots: Sequence[Slot]) -> list[Any]:
    random = np.random.default_rng(0)
    return [_filled(s, (2, 16, 24) if len(s.shape) < 4 else (2, 8, 64, 128), random) for s in slots]


def _filled(slot: Slot, free: Sequence[int], random: Any = None) -> Any:
    shape = [
        free[min(axis, len(free) - 1)] if n is None else n for axis, n in enumerate(slot.shape)
    ]
    dtype = slot.dtype.replace("bfloat16", "float32")
    is_random = random is not None and is_floating(dtype)
    array = random.uniform(0.1, 1, shape).astype(dtype) if is_random else np.ones(shape, dtype)
    return from_array(array).astype(slot.dtype)
