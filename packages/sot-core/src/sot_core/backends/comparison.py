"""Whether a result agrees with the one that it should be."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import paddle

_HALF_TOLERANCE = 5e-2
_BLOCK = 1 << 16
_FLIPS = 0.005
"""The share of comparisons, indices and the like that rounding may change."""


def agrees(
    found: Any,
    wanted: Any,
    *,
    tolerance: float = 1e-3,
    floor: float = 1e-2,
    on_average: bool = False,
) -> bool:
    """Whether two tensors or arrays are equal but for rounding, with NaN in the same places.

    Args:
        found: The result in question.
        wanted: What it should be. The shapes and the dtypes have to be equal.
        tolerance: The error, as a share of the size of ``wanted``. Half precision gets 5% or more.
        floor: The least that this size counts as, since sums of ordinary numbers can cancel.
        on_average: Whether errors and sizes are root mean squares instead of maxima, and a few
            integers may differ. That suits results in which one rounding can flip a branch.
    """
    if not isinstance(found, (paddle.Tensor, np.ndarray)):
        return False
    is_half = str(wanted.dtype).endswith(("float16", "FP16", "BF16"))
    if type(found.dtype) is type(wanted.dtype) and found.dtype != wanted.dtype:
        return False
    found, wanted = as_array(found), as_array(wanted)
    limit = max(tolerance, _HALF_TOLERANCE) if is_half else tolerance
    return found.dtype == wanted.dtype and error(found, wanted, floor, on_average) <= limit


def as_array(result: Any) -> Any:
    if not isinstance(result, paddle.Tensor):
        return result
    is_half = result.dtype in (paddle.bfloat16, paddle.float16)
    return (result.astype("float32") if is_half else result).numpy()


def error(found: Any, wanted: Any, floor: float, on_average: bool) -> float:
    """Of one array relative to the other."""
    if found.shape != wanted.shape:
        return math.inf
    if wanted.dtype.kind not in "fc":
        flips = float(np.mean(found != wanted)) if wanted.size else 0
        return (flips if flips > _FLIPS else 0) if on_average else math.inf if flips else 0
    with np.errstate(all="ignore"):
        wanted = wanted.astype(found.dtype, copy=False)
        pairs = list(zip(_blocks(found), _blocks(wanted)))
        for ours, theirs in pairs:
            is_odd = ~np.isfinite(ours - theirs)
            if is_odd.any() and not np.array_equal(ours[is_odd], theirs[is_odd], equal_nan=True):
                return math.inf
        gap = _size_of_all((ours - theirs for ours, theirs in pairs), on_average)
    return gap / max(size(wanted, on_average), floor, 1e-30)


def size(array: Any, on_average: bool) -> float:
    """Of the finite elements."""
    return _size_of_all(_blocks(array), on_average)


def _blocks(array: Any) -> list[Any]:
    """Copies of a whole result would add to the first call's peak of memory."""
    flat = array.ravel()
    return [flat[start : start + _BLOCK] for start in range(0, flat.size, _BLOCK)]


def _size_of_all(blocks: Iterable[Any], on_average: bool) -> float:
    count, largests, norms = 0, [0.0], []
    for block in blocks:
        finite = np.abs(block if np.isfinite(block).all() else block[np.isfinite(block)])
        count += finite.size
        largests.append(largest := float(finite.max(initial=0)))
        if on_average and largest:
            norms.append(largest * math.sqrt(np.square(finite / largest).sum()))
    return math.hypot(*norms) / math.sqrt(count) if norms else max(largests)
