import pytest

import sot_core


@pytest.fixture(autouse=True)
def fresh_translator():
    sot_core.reset()
