"""A model from ``paddle.jit.load`` is saved as a bundle like any other."""

import json
import runpy

import numpy as np
import paddle
import pytest
from paddle import nn
from saved_harness import assert_same, noise, save

import sot_export
from sot_compiler.toolchain import targets
from sot_core import model_specs
from sot_export.__main__ import main


@pytest.mark.once
@pytest.mark.filterwarnings("ignore")
def test_a_loaded_model_becomes_a_bundle(tmp_path):
    model, spec = nn.Sequential(nn.Linear(3, 2), nn.Tanh()), [paddle.static.InputSpec([None, 3])]
    paddle.jit.save(paddle.jit.to_static(model, spec, full_graph=True), str(tmp_path / "net"))
    loaded, x = paddle.jit.load(str(tmp_path / "net")), paddle.randn([4, 3])
    folder = sot_export.save_native(loaded, (x,), tmp_path / "bundle")
    (found,) = runpy.run_path(str(folder / "model.py"))["load"]()(x.numpy())
    np.testing.assert_allclose(found, loaded(x).numpy(), atol=1e-5)


class Decoder(nn.Layer):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 4)

    def forward(self, state):
        states = []
        while state.abs().max() > 0.05:
            state = state * 0.5 + 0.01 * paddle.tanh(self.mix(state))
            states.append(state)
        result = paddle.stack(states)
        return -result if result.sum() < 0 else result


@pytest.mark.once
@pytest.mark.filterwarnings("ignore")
def test_the_command_ships_a_loop_with_its_names_and_free_axes(tmp_path, capsys):
    prefix = save(Decoder(), tmp_path / "net", paddle.static.InputSpec([None, 4], name="state.0"))
    command = [prefix, str(tmp_path / "out"), "--targets", targets.supported()[0].name]
    assert main(command) == 0
    manifest = json.loads((tmp_path / "out" / "manifest.json").read_text())
    names = [[each["name"] for each in manifest[key]] for key in ("inputs", "outputs")]
    assert names == [["state.0"], [each.name for each in model_specs(prefix)[1]]]
    run, loaded = (
        runpy.run_path(str(tmp_path / "out" / "model.py"))["load"](),
        paddle.jit.load(prefix),
    )
    for x in noise(1, 4) - 9, noise(5, 4) + 2:
        assert_same(run(x)[0], loaded(x).numpy())
    assert main(command) == 1 and "--overwrite" in capsys.readouterr().err


@pytest.mark.once
def test_the_command_names_what_is_wrong(tmp_path, capsys):
    prefix = save(nn.Linear(3, 2), tmp_path / "net", paddle.static.InputSpec([None, 3], name="x"))
    np.savez(tmp_path / "wide.npz", x=noise(2, 5))
    np.savez(tmp_path / "other.npz", y=noise(2, 3))
    for arguments, message in [
        ([str(tmp_path / "nothing")], "there is no saved model at"),
        ([prefix, "--example", str(tmp_path / "wide.npz")], "the model fails on x of [2, 5]"),
        ([prefix, "--example", str(tmp_path / "other.npz")], "has y, but the inputs are x"),
    ]:
        assert main([*arguments, str(tmp_path / "out")]) == 1
        assert message in capsys.readouterr().err
