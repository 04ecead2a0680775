"""Background work that never delays the exit, and that a forked child can take up again."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from sot_compiler.toolchain import progress

T = TypeVar("T")
_THREAD_NAME = "sot-build"

_unfinished: set[Job[Any]] = set()
# Jobs whose threads stayed behind in the parent. They restart only when the child asks for a
# result, because most children, such as a data loader's, never do.
_orphans: list[Job[Any]] = []


class Job(Future[T]):
    """The result of ``work``, which runs on a thread of its own."""

    def __init__(self, work: Callable[[], T]) -> None:
        super().__init__()
        self._work = work
        self._over, self._began = threading.Event(), time.monotonic()
        _unfinished.add(self)
        self._start()

    def cancel(self) -> bool:
        return False

    def done(self) -> bool:
        _adopt_orphans()
        return super().done()

    def result(self, timeout: float | None = None) -> T:
        self._wait_in_view(timeout)
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait_in_view(timeout)
        return super().exception(timeout)

    def _wait_in_view(self, timeout: float | None) -> None:
        """Only the program's own threads show progress."""
        is_users = threading.current_thread().name != _THREAD_NAME
        if not self.done() and timeout is None and is_users:
            progress.wait(self._over, self._began, _unfinished.__len__)

    def _start(self) -> None:
        try:
            threading.Thread(target=self._run, name=_THREAD_NAME, daemon=True).start()
        except RuntimeError:  # The process may have no more threads.
            self._run()

    def _run(self) -> None:
        try:
            if not super().done():
                self.set_result(self._work())
        except Exception as error:
            self.set_exception(error)
        finally:
            _unfinished.discard(self)
            del self._work  # A job is kept for its result; the source need not be.
            self._over.set()


def wait_all() -> None:
    """Returns when every job has ended and its callbacks have run."""
    _adopt_orphans()
    while jobs := _unfinished.copy():
        for job in jobs:
            progress.wait(job._over, job._began, _unfinished.__len__)


def _adopt_orphans() -> None:
    while _orphans:
        try:
            job = _orphans.pop()
        except IndexError:  # Another thread took the last one.
            return
        job._start()


def _orphan_jobs() -> None:
    _orphans[:] = _unfinished
    for job in _orphans:
        # A thread that no longer exists may have held their locks.
        job._condition, job._over = threading.Condition(), threading.Event()


os.register_at_fork(after_in_child=_orphan_jobs)
