"""Runs the compiler's processes, one for each core, and leaves none of them behind."""

from __future__ import annotations

import atexit
import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from sot_compiler.toolchain.cores import core_count, on_all_cpus

_MESSAGE_LIMIT = 2000
# Runs its arguments beside a watcher, which ends them if standard input closes. That covers the
# exits that run no Python: a fatal signal, and the os._exit of a multiprocessing worker.
_WATCHED = """
exec 3<&0 </dev/null
(trap '' TERM; read -r _ <&3; kill -TERM 0; rm -rf -- "$TMPDIR"; kill -KILL 0) &
"$@" 3<&-
status=$?
kill -KILL $!
wait $! 2>/dev/null
exit $status
"""


class BuildError(Exception):
    """Code could not be compiled or loaded."""


class _Running:
    """What this process, and not its parent, has to clean up."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.cores = threading.Semaphore(core_count())
        self.processes: set[subprocess.Popen[bytes]] = set()
        self.folders: set[str] = set()
        self.exiting = False


_running = _Running()


def run(
    command: Sequence[str],
    files: Mapping[str, str | bytes],
    output: str,
    seconds: float,
    *,
    role: str = "the C compiler",
) -> bytes:
    """Runs the command in a new folder that holds ``files``, and returns its ``output`` file."""
    running, who = _running, f"{role} {shlex.quote(command[0])}"
    with running.cores:
        folder = ""
        try:
            with running.lock:
                _refuse_at_exit(running)
                folder = tempfile.mkdtemp(prefix="sot-build-")
                running.folders.add(folder)
            for name, contents in files.items():
                data = contents.encode() if isinstance(contents, str) else contents
                Path(folder, name).write_bytes(data)
            _run_in(folder, command, seconds, running, who)
            return Path(folder, output).read_bytes()
        except OSError as error:
            raise BuildError(f"{who} could not build: {error}") from None
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            running.folders.discard(folder)


def _run_in(
    folder: str, command: Sequence[str], seconds: float, running: _Running, who: str
) -> None:
    # A sanitizer that is preloaded into Python has no business in the compiler.
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    with on_all_cpus(), running.lock:
        _refuse_at_exit(running)
        process = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHED, "sh", *command],
            cwd=folder,
            env={**environment, "TMPDIR": folder},
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,  # A file would lose the message that the disk is full.
            stderr=subprocess.STDOUT,
            start_new_session=True,  # So that one signal reaches the compiler's own children.
        )
        running.processes.add(process)
    timed_out = threading.Event()

    def give_up() -> None:
        timed_out.set()
        _kill(process.pid)

    # communicate(timeout) would close standard input, and so set off the watcher.
    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    with contextlib.suppress(RuntimeError):  # The process may have no more threads.
        timer.start()
    assert process.stdout
    with process.stdout:
        messages = process.stdout.read()
    status = process.wait()
    timer.cancel()
    with running.lock:
        running.processes.discard(process)
        _release_watcher(process)
    if timed_out.is_set():
        raise BuildError(f"{who} did not finish in {seconds:g} seconds")
    if status:
        text = messages.decode(errors="replace").strip()[:_MESSAGE_LIMIT]
        raise BuildError(f"{who} ended with status {status}: {text}")


def _refuse_at_exit(running: _Running) -> None:
    if running.exiting:
        raise BuildError("Python is exiting")


def _release_watcher(process: subprocess.Popen[bytes]) -> None:
    if process.stdin:
        process.stdin.close()


def _kill(group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)


@atexit.register
def _stop_all() -> None:
    with _running.lock:
        _running.exiting = True
    for process in _running.processes.copy():
        _kill(process.pid)
    for folder in _running.folders.copy():
        shutil.rmtree(folder, ignore_errors=True)


def _start_afresh() -> None:
    global _running
    for process in _running.processes:
        _release_watcher(process)  # Or it would wait for this child as well.
    _running = _Running()


# A child forked in the middle of Popen would inherit the pipe whose closing Popen waits for.
os.register_at_fork(
    before=lambda: _running.lock.acquire(),
    after_in_parent=lambda: _running.lock.release(),
    after_in_child=_start_afresh,
)
