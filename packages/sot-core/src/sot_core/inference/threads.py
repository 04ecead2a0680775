"""Gives a request the mode and the count of threads that a predictor runs with."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import paddle
from paddle.base import core, dygraph, framework, libpaddle


def eager_mode() -> contextlib.AbstractContextManager[Any]:
    """Older programs call their predictors in static mode, where making a tensor would crash."""
    is_eager = framework.in_dygraph_mode()
    return contextlib.nullcontext() if is_eager else dygraph.guard(core.CPUPlace())


@contextlib.contextmanager
def serving(threads: int) -> Iterator[None]:
    """Eager mode on the CPU, without gradients or autocast, whatever the caller's mode is."""
    with eager_mode(), contextlib.ExitStack() as stack:
        if not isinstance(framework._current_expected_place_(), core.CPUPlace):
            stack.enter_context(framework._dygraph_place_guard(core.CPUPlace()))
        if core._get_amp_attrs()._amp_level != core.AmpLevel.O0:
            stack.enter_context(paddle.amp.auto_cast(False))
        stack.callback(core._set_has_grad, core._has_grad())
        core._set_has_grad(False)
        stack.callback(_set_threads, _getter()())
        _set_threads(threads)
        yield


def _set_threads(count: int) -> None:
    """Compiled code follows Paddle's count, which each calling thread has for itself."""
    if _getter()() != count:
        core.set_num_threads(count)


@functools.cache
def _getter() -> Callable[[], int]:
    try:
        return ctypes.PyDLL(libpaddle.__file__, os.RTLD_NOLOAD).omp_get_max_threads
    except (OSError, AttributeError):  # This Paddle was built without OpenMP.
        return lambda: 1
