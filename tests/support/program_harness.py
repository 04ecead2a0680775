"""The program fuzzer's modules, for the tests that compare a program with eager."""

import sys
import textwrap
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "fuzz"))

from program_runner import judge
from programs import fuzz

__all__ = ["assert_as_eager", "fuzz"]


def assert_as_eager(source, **options):
    """Returns the counters of the translated run."""
    difference, stats = judge(textwrap.dedent(source), **options)
    assert stats, "the program does not run eagerly"
    assert not difference
    assert stats.translations
    return stats
