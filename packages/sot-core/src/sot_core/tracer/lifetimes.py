"""Objects whose end the program can see. A segment keeps all that it began with alive, so it has
to end where the program lets go of one.
"""

from __future__ import annotations

import types
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import paddle

from sot_core.runtime._hook import type_lookup

if TYPE_CHECKING:
    from sot_core.tracer.frames import Frame

# Guards and frameworks refer to these weakly, and hardly any program waits for their end.
_LONG_LIVED = (
    type,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.ModuleType,
    types.CodeType,
    paddle.nn.Layer,
)


def has_visible_end(real: Any) -> bool:
    """Whether dropping the object may run a finaliser or clear a weak reference."""
    kind = type(real)
    if kind is types.GeneratorType:
        return real.gi_frame is not None
    if issubclass(kind, _LONG_LIVED):
        return False
    return type_lookup(kind, "__del__", None) is not None or weakref.getweakrefcount(real) > 0


def is_held(real: Any, frames: Iterable[Frame]) -> bool:
    return any(
        getattr(value, "real", None) is real
        for frame in frames
        for values in (frame.slots, frame.stack)
        for value in values
    )
