"""Statements that follow a run, and leave on its tensors the traces that eager's calls would."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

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
    _Freed.apply(_freed_scalar(), _Box(tensors))


class _Box:
    """Hides tensors from ``PyLayer``, which would take them for inputs."""

    __slots__ = ("tensors",)

    def __init__(self, tensors: tuple[Any, ...]) -> None:
        self.tensors = tensors


class _Freed(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context: Any, freed: Any, box: _Box) -> Any:
        return box.tensors

    @staticmethod
    def backward(context: Any, *seeds: Any) -> Any:
        return _freed_scalar().detach()


@functools.cache
def _freed_scalar() -> Any:
    leaf = paddle.Tensor(np.zeros(1, "float32"), place=paddle.CPUPlace())
    leaf.stop_gradient = False
    scalar = leaf.sum()
    scalar.backward()
    return scalar
