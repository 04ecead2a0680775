"""Guards on a tensor's kind, and on the modes of Paddle that decide what an operator does."""

from __future__ import annotations

import ctypes
import os
from typing import Any

import paddle
from paddle.base import core, framework, libpaddle
from paddle.base.layer_helper_base import LayerHelperBase

from sot_core.backends.native.tensors import matcher
from sot_core.sir.graph import Meta
from sot_core.tracer.saved_tensors import hooks
from sot_guards import Guard, Source, equals, holds

UNSET = "unset"
"""The place of a tensor that has no storage yet."""

_HAS_DEVICES = bool(
    core.is_compiled_with_cuda() or core.is_compiled_with_xpu() or core.get_all_custom_device_type()
)
# In legacy mode each dtype is a fresh object, and only the slower == can compare two.
_SAME_DTYPE = "is" if (_sample := paddle.Tensor()).dtype is _sample.dtype else "=="


class _NanCheck:
    @property
    def value(self) -> bool:
        return bool(core.globals()["FLAGS_check_nan_inf"])


def _find_nan_check() -> Any:
    """The flag's own variable is many times quicker to read, where Paddle exports it."""
    try:
        library = ctypes.CDLL(libpaddle.__file__, os.RTLD_NOLOAD)
        return ctypes.c_bool.in_dll(library, "_ZN12paddle_flags19FLAGS_check_nan_infE")
    except (OSError, ValueError):
        return _NanCheck()


nan_check = _find_nan_check()
"""Its ``value`` is ``FLAGS_check_nan_inf``, which the tensor checker sets too."""


def place_name(place: Any) -> str:
    return str(place)[len("Place(") : -1]


def place_called(name: str) -> Any:
    """The object that a tensor on that device has as its ``place``."""
    return paddle.to_tensor(0, place=name).place


def tensor_guards(source: Source, real: Any) -> list[Guard]:
    dtype = source.attribute("dtype")
    guards = [
        holds("{}.is_dense()", source),
        holds(f"{{}} {_SAME_DTYPE} {{}}", dtype, real.dtype, shown=f"{{}} == {real.dtype}"),
        holds("{} is {}", source.attribute("stop_gradient"), real.stop_gradient),
    ]
    if _HAS_DEVICES:
        guards.append(holds("{} == {}", Source("str({}.place)", source), str(real.place)))
    return guards


def quick_guard(source: Source, meta: Meta) -> Guard | None:
    """One test in C for a tensor's kind, dtype, flag, rank and constant sizes, if there is one."""
    shape = [size if type(size) is int else None for size in meta.shape]
    test = matcher(shape, meta.dtype, meta.stop_gradient) if meta.place == "cpu" else None
    return test and Guard(
        Source("{}({})", test, source, shown="{1} has storage on the CPU"), source
    )


def is_autocast_on() -> bool:
    return bool(core._get_amp_attrs()._amp_level != core.AmpLevel.O0)


def mode_guards() -> list[Guard]:
    grad = Source("{}()", core._has_grad, label="paddle.is_grad_enabled()")
    dtype = Source("{}()", LayerHelperBase.get_default_dtype, label="paddle.get_default_dtype()")
    autocast = Source("{}()", _autocast_state, label="the state of paddle.amp.auto_cast")
    saving = Source("{}.are_set", hooks, label="whether saved_tensors_hooks are set")
    guards = [
        holds("{}", Source("{}()", framework.in_dygraph_mode, label="paddle.in_dynamic_mode()")),
        holds("{} is {}", grad, core._has_grad()),
        equals(dtype, LayerHelperBase.get_default_dtype()),
        holds("{} == {}" if is_autocast_on() else "{} is {}", autocast, _autocast_state()),
        holds("{} is {}", saving, hooks.are_set),
        holds(
            "{} is {}", Source("{}.value", nan_check, label="FLAGS_check_nan_inf"), nan_check.value
        ),
    ]
    if _HAS_DEVICES:
        device = Source(
            "str({}())", framework._current_expected_place_, label="paddle.get_device()"
        )
        guards.append(holds("{} == {}", device, str(framework._current_expected_place_())))
    return guards


def _autocast_state() -> Any:
    state = core._get_amp_attrs()
    # Paddle sets the dtype to float32 whenever it switches autocast off, and it is quick to read.
    dtype = state._amp_dtype
    if dtype == "float32":
        return None
    return dtype, int(state._amp_level), state._use_promote, core._get_amp_op_list()
