"""Whether a result agrees with the one that it should be."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import paddle

from sot_core.ops.dtypes import dtype_name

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
    is_half = dtype_name(result.dtype) in ("bfloat16", "float16")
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


def sketch(flat: Any, block: int) -> Any:
    """An array that is ``block`` times as short, and still depends on every element and its place.

    Each block becomes a sum with weights of both signs, which keeps the root mean square of the
    elements and of their errors. A block that is not finite stays whole, and so does the rest.
    """
    if block == 1 or flat.dtype.kind != "f":
        return flat.copy()
    random = np.random.default_rng(0)
    # A few more are positive, so that equal elements keep their size too.
    signs = np.where(random.permutation(block) < (block + math.sqrt(block)) / 2, 1, -1)
    weights = signs * random.uniform(0.5, 1.5, block)
    weights = (weights / np.linalg.norm(weights)).astype(flat.dtype)
    blocks = flat[: flat.size // block * block].reshape(-1, block)
    with np.errstate(all="ignore"):
        sums = np.einsum("ij,j->i", blocks, weights)
    is_odd = ~np.isfinite(sums)
    return np.concatenate([sums, blocks[is_odd].ravel(), flat[blocks.size :]])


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
