"""Which tensors with known contents Python can take for numbers."""

from __future__ import annotations

import contextlib
import warnings

import numpy as np

from sot_core.sir.graph import Value


def converts_to_number(value: Value) -> bool:
    """Whether ``int`` and ``float`` may take it. Paddle asks NumPy, which has become stricter."""
    return not value.meta.shape or _NUMPY_CONVERTS_ARRAYS


def _numpy_converts_arrays() -> bool:
    with warnings.catch_warnings(), contextlib.suppress(TypeError):
        warnings.simplefilter("ignore")
        return int(np.ones(1)) == 1
    return False


_NUMPY_CONVERTS_ARRAYS = _numpy_converts_arrays()
