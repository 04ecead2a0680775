"""Steps that do next to nothing are compiled without optimisation, and compute the same."""

import numpy as np
import pytest

from sot_compiler import ir
from sot_compiler.arrays import ArrayRunner
from sot_compiler.compiler import Request, compile_function

pytestmark = pytest.mark.once


def scaled(count):
    x, w = ir.placeholder([count], "float32"), ir.placeholder([count], "float32", frozen=True)
    return compile_function(Request(ir.Function((x, w), (x * ir.elementwise("exp", w * w + 1),))))


def test_only_a_small_loop_that_runs_once_is_light():
    small, large = scaled(100), scaled(1 << 24)
    assert [(step.is_light, "exp" in step.title) for step in small.steps] == [
        (True, True),
        (False, False),
    ]
    assert not any(step.is_light for step in large.steps)
    assert small.steps[0].name != small.steps[0]._replace(is_light=False).name
    x, w = np.random.default_rng(0).random((2, 100), "float32")
    np.testing.assert_allclose(ArrayRunner(small)(x, w)[0], x * np.exp(w * w + 1), 1e-6)
