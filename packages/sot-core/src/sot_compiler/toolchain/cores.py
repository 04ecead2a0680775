"""Which processors this process may use, and how much of them, as ``kernels/cores.h`` finds."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from sot_compiler.toolchain import _cores


def core_count() -> int:
    """How many threads can work at once, within the affinity and the cgroup's CPU quota."""
    return _cores.count()


@contextlib.contextmanager
def on_all_cpus() -> Iterator[None]:
    """Processes that this thread starts meanwhile do not inherit OpenMP's pin."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    pinned = os.sched_getaffinity(0)
    _move_thread_to(_cores.allowed())
    try:
        yield
    finally:
        _move_thread_to(pinned)


def _move_thread_to(cpus: set[int]) -> None:
    with contextlib.suppress(OSError):  # A sandbox may forbid it.
        if cpus != os.sched_getaffinity(0):
            os.sched_setaffinity(0, cpus)
