"""A model from ``paddle.jit.load`` is saved as a bundle like any other."""

import runpy

import numpy as np
import paddle
import pytest
from paddle import nn

import sot_export


@pytest.mark.once
@pytest.mark.filterwarnings("ignore")
def test_a_loaded_model_becomes_a_bundle(tmp_path):
    model, spec = nn.Sequential(nn.Linear(3, 2), nn.Tanh()), [paddle.static.InputSpec([None, 3])]
    paddle.jit.save(paddle.jit.to_static(model, spec, full_graph=True), str(tmp_path / "net"))
    loaded, x = paddle.jit.load(str(tmp_path / "net")), paddle.randn([4, 3])
    folder = sot_export.save_native(loaded, (x,), tmp_path / "bundle")
    (found,) = runpy.run_path(str(folder / "model.py"))["load"]()(x.numpy())
    np.testing.assert_allclose(found, loaded(x).numpy(), atol=1e-5)
