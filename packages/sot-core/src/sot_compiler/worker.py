"""Compiles in a process of its own, since a thread would fight the caller's for the GIL."""

from __future__ import annotations

import gc
import json
import os
import pickle
import sys
from collections.abc import Sequence
from pathlib import Path

from sot_compiler.compiler import Request, compile_function
from sot_compiler.runtime.executable import Executable
from sot_compiler.toolchain import processes

_SECONDS = 1800.0
_NICENESS = 10
# Without `site`, and so without whatever else the environment starts in every Python.
_START = "import sys; sys.path[:] = sys.argv[1:]; import sot_compiler.worker as w; w._main()"


def compile_elsewhere(requests: bytes) -> list[Executable]:
    """Takes a pickled list of requests. Raises ``BuildError`` if the worker fails."""
    folders = [Path(__file__).parents[1], *map(os.path.abspath, sys.path)]
    command = [sys.executable or "python", "-S", "-c", _START, *map(str, folders)]
    files = {"requests": requests}
    answer = processes.run(command, files, "executables", _SECONDS, role="the compiler's worker")
    return [Executable.from_bytes(each.encode()) for each in json.loads(answer)]


def _main() -> None:
    os.nice(_NICENESS)  # The caller's requests come first.
    gc.disable()  # Nearly all that the passes make lives until the process ends.
    sys.tracebacklimit = -1  # A warning has room for the error, but not for its stack.
    requests: Sequence[Request] = pickle.loads(Path("requests").read_bytes())
    executables = [compile_function(request).to_bytes().decode() for request in requests]
    Path("executables").write_text(json.dumps(executables))
    os._exit(0)  # Without freeing it all.
