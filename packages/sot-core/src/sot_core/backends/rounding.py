"""How far rounding may move a result, so that a check can tell it from a fault.

No fixed tolerance can: one layer in bfloat16 is off by 0.2%, and a deep network with random
weights by 10%. So a check replays on inputs that are nudged a few times more than the arithmetic
rounds them. Compiled code may be as far from eager as that moves eager itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle

from sot_compiler.options import Options
from sot_compiler.toolchain import targets
from sot_core import options
from sot_core.backends.bridge.tensors import from_array
from sot_core.ops.dtypes import dtype_name

_PERIOD = 65_537
"""Of the noise, which for a whole language model would take seconds to draw."""


class Rounding(NamedTuple):
    tolerance: float
    """The relative error that needs no second look."""
    nudge: float
    """The most by which an input's element is changed, as a share of it."""
    room: float = 1
    """How many times as far as the nudged replay compiled code may be."""
    tries: int = 2
    """How many nudges there may be, since one can happen to move a single number little."""
    spared: float = 0
    """Tensors with this share of all elements may differ. A gradient that cancels exactly, as that
    of the bias of attention's keys does, is all rounding, and no nudge of the inputs shows that."""
    flips_integers: bool = False
    """Whether indices and comparisons may well come out otherwise."""

    def tolerance_of(self, wanted: Any) -> float:
        return 1.0 if self.flips_integers and wanted.dtype.kind != "f" else self.tolerance

    def nudged(self, arguments: Sequence[Any], seed: int = 0) -> list[Any]:
        random = np.random.default_rng(seed)

        def nudge(tensor: Any) -> Any:
            noise = random.uniform(1 - self.nudge, 1 + self.nudge, min(int(tensor.size), _PERIOD))
            return tensor.detach() * from_array(np.resize(noise.astype("f"), tensor.shape))

        return [nudge(each) if is_float32(each) else each for each in arguments]


FLOAT32 = Rounding(1e-3, 2.0**-22, room=8)
_BESIDE_NARROW_WEIGHTS = Rounding(1e-3, 2.0**-12)
"""The activations that they multiply have 16 bits."""
_NARROW = {
    "bfloat16": Rounding(4e-3, 2.0**-7, tries=4, spared=0.01, flips_integers=True),
    "int8": Rounding(2e-2, 2.0**-4, tries=4, spared=0.01, flips_integers=True),
}


def rounding_under(how: Options) -> Rounding:
    if how.precision:
        return _NARROW[how.precision]
    return _BESIDE_NARROW_WEIGHTS if how.weights else FLOAT32


def narrowing(chosen: options.Options) -> dict[str, Any]:
    """The compiler's options for the user's, on this processor."""
    features = targets.processor_features() if chosen.precision else set()
    # As sot_find_extensions of the kernels decides it.
    has_bfloat16 = "avx512_bf16" in features and "amx_bf16" not in features
    has_bfloat16 = has_bfloat16 and targets.selected().name == "x86-64-v4"
    precision = chosen.precision if has_bfloat16 or chosen.precision == "int8" else None
    return {"weights": chosen.weights, "precision": precision, "has_bfloat16": has_bfloat16}


def is_float32(leaf: Any) -> bool:
    return isinstance(leaf, paddle.Tensor) and dtype_name(leaf.dtype) == "float32"
