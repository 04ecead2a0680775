"""The handles through which a predictor takes its inputs and gives its outputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import inference
from paddle.base import core

from sot_core.backends.bridge.tensors import from_array
from sot_core.inference.threads import eager_mode
from sot_core.ops.dtypes import dtype_name
from sot_core.saved.operations import Slot


class Handle:
    """Has the interface of ``paddle.inference.Tensor``."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot
        self.tensor: Any = None
        self._shape: list[int] | None = None
        self._lod: list[list[int]] = []

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return inference.Tensor

    def reshape(self, shape: Sequence[int]) -> None:
        """As in Paddle, the array that is copied in next has the last word."""
        self._shape = [int(size) for size in shape]

    def copy_from_cpu(self, data: Any) -> None:
        if not (isinstance(data, np.ndarray) and data.dtype.kind in "biufc"):
            kind = data.dtype if isinstance(data, np.ndarray) else type(data).__name__
            raise TypeError(f"the input {self.slot.name} takes an array of numbers, not {kind}")
        dense = np.asarray(data, data.dtype.newbyteorder("="), order="C")
        with eager_mode():
            self.hold(from_array(dense))

    def share_external_data(self, data: Any) -> None:
        if not isinstance(data, (paddle.Tensor, core.DenseTensor)):
            kind = type(data).__name__
            raise TypeError(f"the input {self.slot.name} can share a tensor, not a {kind}")
        with eager_mode():
            self.hold(data.detach() if isinstance(data, paddle.Tensor) else paddle.Tensor(data))

    def hold(self, tensor: Any) -> None:
        self.tensor, self._shape = tensor, None

    def copy_to_cpu(self) -> Any:
        if self.tensor is None:
            raise ValueError(f"{self.slot.name} has no contents yet: call run() first")
        return self.tensor.numpy()

    def shape(self) -> list[int]:
        if self._shape is not None:
            return [*self._shape]
        return [0] if self.tensor is None else [*self.tensor.shape]

    def type(self) -> Any:
        dtype = self.slot.dtype if self.tensor is None else dtype_name(self.tensor.dtype)
        return getattr(inference.DataType, dtype.upper())

    def set_lod(self, lod: Sequence[Sequence[int]]) -> None:
        """A model whose inputs are declared with a LoD is left to Paddle."""
        self._lod = [[*level] for level in lod]

    def lod(self) -> list[list[int]]:
        return [[*level] for level in self._lod]
