"""NumPy's functions that return several views, each of which the tracer has to see being made."""

from __future__ import annotations

from typing import Any

import numpy as np

from sot_core.tracer.polyfills import for_real
from sot_core.tracer.registry import stands_for


@stands_for(np.split)
def _split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> Any:
    count = indices_or_sections
    is_plain = type(ary) is np.ndarray and type(count) is int and type(axis) is int
    if not (is_plain and count > 0 and -ary.ndim <= axis < ary.ndim) or ary.shape[axis] % count:
        return for_real(np.split, ary, count, axis)
    length, before = ary.shape[axis] // count, (slice(None),) * (axis % ary.ndim)
    return [ary[(*before, slice(n * length, (n + 1) * length))] for n in range(count)]
