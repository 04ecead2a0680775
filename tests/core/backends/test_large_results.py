"""The first-call check keeps no copy of a large result, and still sees each of its elements."""

import numpy as np
import paddle
import pytest

import sot_core
from sot_core.backends.comparison import error, sketch
from sot_core.backends.native import runs

_SIZE = 1000


def gap(found, wanted, block):
    return error(sketch(found, block), sketch(wanted, block), 1e-3, True)


@pytest.mark.parametrize("block", [7, 61])
@pytest.mark.parametrize("mean", [0, 5])
def test_an_error_in_any_element_counts_about_as_much_as_in_the_whole(block, mean):
    wanted = (np.random.default_rng(1).normal(size=_SIZE) + mean).astype("f")
    for place in range(_SIZE):
        found = wanted.copy()
        found[place] += 1
        assert 0.2 < gap(found, wanted, block) / error(found, wanted, 1e-3, True) < 10


def test_swapped_neighbours_differ():
    wanted = np.random.default_rng(1).normal(size=_SIZE).astype("f")
    assert gap(wanted.reshape(-1, 2)[:, ::-1].ravel(), wanted, 7) > 0.5


@pytest.mark.parametrize("fault", [np.nan, np.inf, 9.0])
def test_infinities_hide_nothing(fault):
    wanted = np.where(np.arange(_SIZE) % 3, 1, -np.inf).astype("f")
    found = wanted.copy()
    assert gap(found, wanted, 7) == 0
    found[4] = fault
    assert gap(found, wanted, 7) > 0.1


@pytest.mark.once
@pytest.mark.usefixtures("fresh_translator")
def test_code_with_one_wrong_element_is_demoted(monkeypatch, tmp_path):
    monkeypatch.setenv("SOT_CACHE_DIR", str(tmp_path))
    call = runs.CompiledRun.call

    def faulty(*args, **kwargs):
        (y,) = call(*args, **kwargs)
        y[-1, -2] = 100
        return (y,)

    monkeypatch.setattr(runs.CompiledRun, "call", faulty)
    x = paddle.ones([1024, 512])
    with pytest.warns(UserWarning, match="differs from replay"):
        y = sot_core.symbolic_translate(lambda x: x * 2 + 1, wait=True)(x)
    assert sot_core.stats().demotions == 1 and y.max() == 3
