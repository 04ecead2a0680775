"""A slice of restarts.py."""

import pytest
from restarts import fuzz


@pytest.mark.once
def test_an_edited_program_never_meets_a_stale_translation(tmp_path):
    failures, tally = fuzz(range(100), tmp_path)
    assert not failures
    assert tally["unchanged and restored"] >= 5 and tally["edited and traced"] >= 50
