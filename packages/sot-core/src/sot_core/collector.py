"""Keeps Python's cycle collector from stalling a call over the objects that translation makes."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_MANY = 2000
_FROZEN_BY_PYTHON = 1000
"""Python 3.12 keeps a few hundred objects of its own frozen."""


@contextlib.contextmanager
def paused(*, leaves_garbage: bool = False) -> Iterator[None]:
    """For work in the midst of which no finaliser should run.

    Its objects go straight to the oldest generation, after one search if it ``leaves_garbage``. On
    the usual way there they would be searched twice, and then set off a search of the whole heap.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            try:
                if gc.get_count()[0] > _MANY and gc.get_freeze_count() < _FROZEN_BY_PYTHON:
                    if leaves_garbage:
                        gc.collect(0)
                    gc.freeze()
                    gc.unfreeze()
            finally:
                gc.enable()
