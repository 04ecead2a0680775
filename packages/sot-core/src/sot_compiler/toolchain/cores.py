"""Which processors this process may use, and how much of them. ``kernels/cores.h`` is its twin."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

_BINDING_SETTINGS = ("OMP_PROC_BIND", "OMP_PLACES", "KMP_AFFINITY", "GOMP_CPU_AFFINITY")


def core_count() -> int:
    """How many threads can work at once, within the affinity and the cgroup's CPU quota."""
    return max(1, min([len(allowed_cpus()), *map(math.ceil, quotas())]))


def allowed_cpus() -> set[int]:
    """Told to bind its threads, OpenMP pins ours to one of its places. The rest are ours too."""
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    cpus = os.sched_getaffinity(0)
    if any(name in os.environ for name in _BINDING_SETTINGS):
        for path in set(re.findall(r"/.*/lib[gi]?omp[^/\n]*$", _read("/proc/self/maps"), re.M)):
            with contextlib.suppress(OSError, AttributeError):
                cpus.update(_places(ctypes.CDLL(path, os.RTLD_NOLOAD)))
    return cpus


@contextlib.contextmanager
def on_all_cpus() -> Iterator[None]:
    """Processes that this thread starts meanwhile do not inherit OpenMP's pin."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    pinned = os.sched_getaffinity(0)
    _move_thread_to(allowed_cpus())
    try:
        yield
    finally:
        _move_thread_to(pinned)


def _move_thread_to(cpus: set[int]) -> None:
    with contextlib.suppress(OSError):  # A sandbox may forbid it.
        if cpus != os.sched_getaffinity(0):
            os.sched_setaffinity(0, cpus)


def _places(openmp: ctypes.CDLL) -> Iterator[int]:
    for place in range(openmp.omp_get_num_places()):
        cpus = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, cpus)
        yield from cpus


def quotas(root: Path = Path("/")) -> Iterator[float]:
    """In cores: of this process's cgroup and those above it, in either version of cgroups."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = Path(path.lstrip("/"))
        for each in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / each
            words = [word for name in files for word in _read(folder / name).split()]
            if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
                yield int(words[0]) / int(words[1])


def _read(path: Path | str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
