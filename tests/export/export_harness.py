import runpy
import subprocess
import sys
import textwrap

import numpy as np

from sot_core import leaves

_WITHOUT_SOT = """
import sys
sys.modules.update(dict.fromkeys(["sot_core", "sot_export", "sot_guards", "sot_psdb"]))
"""


def load(path):
    return runpy.run_path(str(path))


def results_of(path):
    module = load(path)
    return module["Model"]()(*module["example_inputs"]())


def assert_same(found, wanted, tolerance=0):
    found, wanted = list(leaves(found)), list(leaves(wanted))
    assert [(t.shape, t.dtype) for t in found] == [(t.shape, t.dtype) for t in wanted]
    for ours, eagers in zip(found, wanted):
        np.testing.assert_allclose(ours.numpy(), eagers.numpy(), tolerance, tolerance)


def run_without_sot(source, *arguments):
    """In a process in which importing any of our packages fails."""
    command = [sys.executable, "-c", _WITHOUT_SOT + textwrap.dedent(source), *map(str, arguments)]
    process = subprocess.run(command, cwd="/", capture_output=True, text=True, timeout=900)
    assert process.returncode == 0, process.stderr
    return process.stdout
