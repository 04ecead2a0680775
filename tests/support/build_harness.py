"""Builds a small library, in this process or in another, with a compiler that a test controls."""

import os
import shlex
import shutil
import subprocess
import sys
import textwrap
import time
from unittest import mock

from sot_compiler import toolchain
from sot_compiler.toolchain import builder

SOURCE = "SOT_EXPORT int answer(void) { return 42; }"
REAL_COMPILER = shutil.which("cc") or shutil.which("gcc") or shutil.which("clang")
PATIENCE_SECONDS = 120

_PRELUDE = f"""
import os, signal, sys, time, types
from sot_compiler import toolchain
SOURCE = {SOURCE!r}
def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.01)
"""


class Workshop:
    """A cache folder, a temporary folder, and a compiler that notes each compilation."""

    def __init__(self, folder):
        self.folder, self.cache, self.temporary = folder, folder / "the cache", folder / "t m p"
        self.temporary.mkdir()
        self._log, self._script = folder / "log", folder / "my cc"
        self.command = str(self._script)
        self.compile_with()

    def compile_with(self, before="", always=""):
        """``before`` is shell code for each build of ``SOURCE``; ``always`` is for every run."""
        toolchain.wait_all()  # A script cannot be run while it is being written.
        self._script.write_text(f"""#!/bin/sh
            {always}
            if grep -qs 'int answer' unit.c; then
                echo >> {shlex.quote(str(self._log))}
                {before}
            fi
            exec {shlex.quote(REAL_COMPILER)} "$@"
        """)
        self._script.chmod(0o700)

    @property
    def compilations(self):
        return len(self._log.read_text()) if self._log.exists() else 0

    @property
    def entries(self):
        return sorted(self.cache.glob("*.sot"))

    def submit(self, source=SOURCE):
        with mock.patch.dict(os.environ, CC=self.command, SOT_CACHE_DIR=str(self.cache)):
            return toolchain.submit(source)

    def answer(self, source=SOURCE):
        """Builds and runs the source as a new process would, with nothing in memory."""
        builder._builder_for.cache_clear()
        try:
            return self.submit(source).result(PATIENCE_SECONDS).answer()
        finally:
            toolchain.wait_all()

    def start(self, program, launcher=()):
        environment = {"CC": self.command, "SOT_CACHE_DIR": self.cache, "TMPDIR": self.temporary}
        return subprocess.Popen(
            [*launcher, sys.executable, "-c", _PRELUDE + textwrap.dedent(program)],
            env={**os.environ, **environment, "PYTHONWARNINGS": ""},
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )


def finish(process):
    """Returns the status, the output and the errors."""
    try:
        out, errors = process.communicate(timeout=PATIENCE_SECONDS)
    finally:
        process.kill()
    return process.returncode, out.strip(), errors


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()
