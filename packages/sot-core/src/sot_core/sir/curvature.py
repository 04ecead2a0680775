"""The two loops of L-BFGS, each as one operator. Row ``i`` of each matrix is the ``i``-th pair."""

from __future__ import annotations

from typing import Any

import paddle


def backward_loop(vector: Any, steps: Any, changes: Any, weights: Any) -> list[Any]:
    """From the newest pair to the oldest. It also gives each pair's share."""
    shares = []
    for step, change, weight in reversed([*zip(*map(paddle.unbind, (steps, changes, weights)))]):
        shares.append((step * vector).sum() * weight)
        vector = vector - change * shares[-1]
    return [vector, paddle.stack(shares[::-1])]


def forward_loop(vector: Any, steps: Any, changes: Any, weights: Any, shares: Any) -> list[Any]:
    for step, change, weight, share in zip(*map(paddle.unbind, (steps, changes, weights, shares))):
        vector = vector + step * (share - (change * vector).sum() * weight)
    return [vector]
