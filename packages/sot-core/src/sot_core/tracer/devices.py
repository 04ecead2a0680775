"""Guards on a tensor's kind, and on the modes of Paddle that decide what an operator does."""

from __future__ import annotations

import ctypes
import os
from typing import Any

import paddle
from paddle.base import core, framework, libpaddle
from paddle.base.layer_helper_base import LayerHelperBase

from sot_core.backends.bridge.probe import matcher
from sot_core.sir.graph import Meta
from sot_core.tracer.saved_tensors import hooks
from sot_guards import Guard, Source, equals, holds, is_equal, is_same, pinned, result_of

UNSET = "unset"
"""The place of a tensor that has no storage yet."""

_HAS_DEVICES = bool(
    core.is_compiled_with_cuda() or core.is_compiled_with_xpu() or core.get_all_custom_device_type()
)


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
        is_equal(dtype, real.dtype),
        is_same(source.attribute("stop_gradient"), real.stop_gradient),
    ]
    if _HAS_DEVICES:
        guards.append(holds("{} == {}", Source("str({}.place)", source), str(real.place)))
    return guards


def quick_guard(source: Source, meta: Meta) -> Guard | None:
    """One test in C for a tensor's kind, dtype, flag, rank and constant sizes, if there is one."""
    shape = [size if type(size) is int else None for size in meta.shape]
    test = matcher(shape, meta.dtype, meta.stop_gradient) if meta.place == "cpu" else None
    return test and Guard(result_of(test, source, shown="{1} has storage on the CPU"), source)


def is_autocast_on() -> bool:
    return bool(core._get_amp_attrs()._amp_level != core.AmpLevel.O0)


def mode_guards() -> list[Guard]:
    grad = result_of(core._has_grad, label="paddle.is_grad_enabled()")
    dtype = result_of(LayerHelperBase.get_default_dtype, label="paddle.get_default_dtype()")
    autocast = result_of(_autocast_state, label="the state of paddle.amp.auto_cast")
    saving = pinned(hooks).attribute("are_set", label="whether saved_tensors_hooks are set")
    guards = [
        is_same(result_of(framework.in_dygraph_mode, label="paddle.in_dynamic_mode()"), True),
        is_same(grad, core._has_grad()),
        equals(dtype, LayerHelperBase.get_default_dtype()),
        is_equal(autocast, _autocast_state()),
        is_same(saving, hooks.are_set),
        is_same(pinned(nan_check).attribute("value", label="FLAGS_check_nan_inf"), nan_check.value),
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
