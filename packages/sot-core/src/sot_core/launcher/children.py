"""Keeps the compiler's processes from a program that waits for any child, as servers do."""

from __future__ import annotations

import functools
import os
import resource
import sys
import time
from typing import Any

_ANY_CHILD = -1
_wait4 = os.wait4


def hide_own_children() -> None:
    """Replaces the functions of ``os`` that wait for any child."""
    replacements: dict[str, Any] = {
        "wait": lambda: _wait(_ANY_CHILD, 0)[:2],
        "waitpid": lambda pid, options, /: _wait(pid, options)[:2],
        "wait3": lambda options: _wait(_ANY_CHILD, options),
        "wait4": lambda pid, options: _wait(pid, options),
    }
    for name, replacement in replacements.items():
        setattr(os, name, functools.wraps(getattr(os, name))(replacement))


def _wait(pid: int, options: int) -> tuple[int, int, Any]:
    if pid != _ANY_CHILD:
        return _wait4(pid, options)
    while True:
        # This only looks, and leaves the child to be waited for.
        found = os.waitid(os.P_ALL, 0, options | os.WEXITED | os.WNOWAIT)
        if found is None:
            return 0, 0, resource.struct_rusage([0] * resource.struct_rusage.n_fields)
        if _is_ours(found.si_pid):
            time.sleep(0.001)  # The thread that started it is about to wait for it.
            continue
        try:
            return _wait4(found.si_pid, options)
        except ChildProcessError:  # Another thread was quicker.
            continue


def _is_ours(pid: int) -> bool:
    processes = sys.modules.get("sot_compiler.toolchain.processes")
    return processes is not None and any(p.pid == pid for p in processes._running.processes.copy())
