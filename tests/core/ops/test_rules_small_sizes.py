"""Code that was compiled for larger sizes serves 0 and 1, wherever its guards let those in."""

import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from rule_cases import ELEMENTWISE, GENERAL, eager_takes, function_of, tensors_for

import sot_core

pytestmark = pytest.mark.usefixtures("fresh_translator")


@pytest.mark.slow
@pytest.mark.parametrize("expression", ELEMENTWISE + GENERAL)
def test_compiled_code_agrees_with_eager_at_sizes_zero_and_one(expression):
    function = function_of(expression)[0]
    fast = sot_core.symbolic_translate(function, wait=True, dynamic=True)
    with paddle.no_grad():
        for sizes in ((7, 11), (1, 11), (7, 1), (1, 1), (0, 11)):
            if not eager_takes(expression, *sizes):
                continue
            seen = []
            for run in (fast, function):
                paddle.seed(0)
                seen.append(paddle.utils.flatten(run(*tensors_for(expression, *sizes))))
            for ours, eagers in zip(*seen):
                ours, eagers = np.array(ours), np.array(eagers)
                assert ours.shape == eagers.shape, sizes
                np.testing.assert_allclose(ours, eagers, 2e-3, 2e-4, err_msg=str(sizes))
    assert not sot_core.stats().demotions


@pytest.mark.once
def test_a_batch_of_one_or_none_needs_no_compilation_of_its_own():
    layers = (
        paddle.nn.Conv2D(3, 8, 3),
        paddle.nn.ReLU(),
        paddle.nn.Flatten(),
        paddle.nn.Linear(32, 4),
    )
    model = paddle.nn.Sequential(*layers, paddle.nn.Softmax())
    fast = sot_core.symbolic_translate(model, wait=True)
    with paddle.no_grad():
        fast(paddle.randn([5, 3, 4, 4])), fast(paddle.randn([6, 3, 4, 4]))
        before = sot_core.stats().translations
        for batch in (1, 0):
            wanted = model(x := paddle.randn([batch, 3, 4, 4])).numpy()
            files = set()
            sys.setprofile(lambda frame, *_, files=files: files.add(frame.f_code.co_filename))
            try:
                found = fast(x)
            finally:
                sys.setprofile(None)
            np.testing.assert_allclose(found.numpy(), wanted, rtol=1e-4, atol=1e-6)
            assert not any("conv" in Path(name).name for name in files), "it was replayed"
    assert sot_core.stats().translations == before
