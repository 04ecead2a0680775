"""The pool with 16 threads and several callers, as a program of its own."""

import shutil
import subprocess
from pathlib import Path

import pytest

from sot_compiler.kernels.routines import FOLDER, THREADS

pytestmark = pytest.mark.once


@pytest.mark.parametrize("flags", [[], ["-fsanitize=thread"]], ids=["plain", "ThreadSanitizer"])
def test_callers_share_the_pool_within_their_own_counts(tmp_path, flags):
    source, program = tmp_path / "pool.c", tmp_path / "pool"
    source.write_text(THREADS.source + Path(__file__).with_name("pool_under_load.c").read_text())
    command = ["cc", "-O1", "-g", *THREADS.flags, *flags, f"-I{FOLDER}", source, "-o", program]
    built = subprocess.run(command, capture_output=True, text=True, check=False)
    if flags and "tsan" in built.stderr:
        pytest.skip("the compiler has no ThreadSanitizer")
    assert built.returncode == 0, built.stderr

    def run(*launcher):
        return subprocess.run(
            [*launcher, program], capture_output=True, text=True, env={}, check=False
        )

    done = run()
    # Older sanitizers cannot cope with the kernel's wider choice of addresses.
    is_unplaced = "memory mapping" in done.stderr or (flags and done.returncode < 0)
    if is_unplaced and (setarch := shutil.which("setarch")):
        done = run(setarch, "-R")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
