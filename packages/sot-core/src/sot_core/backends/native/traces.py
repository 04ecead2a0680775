"""Statements that follow a run, and leave on its tensors the traces that eager's calls would."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from sot_core.backends.bridge import autograd
from sot_core.sir.graph import Statement, Value


def new_versions(values: Sequence[Value]) -> Statement:
    """For inputs written in place, so that a pending backward pass which has saved one raises."""
    return Statement(f"{__name__}.count_write", count_write, tuple(values), {})


def freed_history(values: Sequence[Value]) -> Statement:
    """For results through which the run has taken gradients, so that doing so again raises."""
    return Statement(f"{__name__}.free", free, tuple(values), {})


def count_write(*tensors: Any) -> None:
    for tensor in tensors:
        tensor._bump_inplace_version()


def free(*tensors: Any) -> None:
    autograd.join(_FreedTape(), [_freed_scalar()], tensors)


class _FreedTape(autograd.Tape):
    """It leads to a node of Paddle's that has been freed, whose error is then eager's own."""

    __slots__ = ()

    def gradients(self, seeds: Sequence[Any], *, create_graph: bool) -> Sequence[Any]:
        if not autograd.is_mended:
            # A plain PyLayer's node crashes if it runs again after it has returned.
            raise RuntimeError("A backward pass has freed this history. Set retain_graph=True.")
        return [_freed_scalar().detach()]


@functools.cache
def _freed_scalar() -> Any:
    leaf = paddle.Tensor(np.zeros(1, "float32"), place=paddle.CPUPlace())
    leaf.stop_gradient = False
    scalar = leaf.sum()
    scalar.backward()
    return scalar
