"""A segment reduction whose number of segments is known before the graph runs."""

from __future__ import annotations

from typing import Any

from paddle import _C_ops


def pool(data: Any, ids: Any, operation: str, count: int) -> Any:
    return _C_ops.segment_pool(data, ids, operation.upper())


def count_of(ids: Any) -> int:
    """Of a tensor or an array. The ids ascend."""
    return int(ids.item(ids.shape[0] - 1)) + 1
