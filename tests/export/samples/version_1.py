"""A graph that SOT captured. It needs only Paddle, NumPy and the .npz file beside it.

Run it as a program to check it against the outputs that were recorded with it.
"""

import math
import sys
from pathlib import Path

import numpy as np
import paddle

FORMAT_VERSION = 1
DATA = Path(__file__).resolve().with_suffix(".npz")


class Model(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        data = load_data()
        self.register_buffer("calls", paddle.to_tensor(data["weight.calls"]))
        self.fc_weight = parameter(data["weight.fc_weight"])
        self.fc_bias = parameter(data["weight.fc_bias"])

    def forward(self, features):
        # features: float32[s0, 4]
        s0 = features.shape[0]
        with paddle.no_grad():
            # net.py:11: self.calls.add_(paddle.ones([1]))
            t0 = paddle.ones([1])
            t1 = self.calls.add_(t0)

        # net.py:12: hidden = F.relu(self.fc(features))[..., 1::2]
        t2 = paddle.nn.functional.linear(x=features, weight=self.fc_weight, bias=self.fc_bias, name=None)
        t3 = paddle.nn.functional.relu(t2)
        t4 = t3[..., 1::2]

        # net.py:13: return hidden.reshape([features.shape[0] * 3]).clip(max=float("inf"))
        t5 = paddle.reshape(t4, [(3 * s0)])
        t6 = paddle.clip(t5, max=float("inf"))
        return (t6,)


def example_inputs():
    data = load_data()
    return (
        paddle.to_tensor(data["input.features"]),
    )


def load_data():
    with np.load(DATA, allow_pickle=False) as archive:
        data = dict(archive)
    if data.get("format_version") != FORMAT_VERSION:
        raise ValueError(f"{DATA} is not in version {FORMAT_VERSION} of the format")
    return data


def parameter(array, trainable=True):
    value = paddle.to_tensor(array)
    zeros = paddle.nn.initializer.Constant(0)
    weight = paddle.create_parameter(value.shape, value.dtype, default_initializer=zeros)
    weight.set_value(value)
    weight.stop_gradient = not trainable
    return weight


def difference(found, recorded):
    """How a result differs from the recorded one, beyond what rounding explains."""
    wanted = paddle.to_tensor(recorded)
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return f"is {found.dtype} {list(found.shape)}, not {wanted.dtype} {list(wanted.shape)}"
    tolerance = {paddle.float16: 1e-2, paddle.bfloat16: 5e-2, paddle.float64: 1e-7}
    tolerance = tolerance.get(wanted.dtype, 1e-4)
    if wanted.dtype == paddle.bfloat16:
        found, wanted = found.astype("float32"), wanted.astype("float32")
    found, wanted = found.numpy(), wanted.numpy()
    is_close = found == wanted
    if wanted.dtype.kind in "fc":
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-3)
        is_close = np.isclose(found, wanted, tolerance, tolerance * scale, equal_nan=True)
    return None if is_close.all() else f"differs in {np.sum(~is_close)} of {wanted.size} elements"


def check():
    data, model, inputs = load_data(), Model(), example_inputs()
    paddle.seed(0)
    outputs = model(*inputs)
    results = {
        "output.0": outputs[0],
        "changed.calls": model.calls,
    }
    faults = {name: difference(found, data[name]) for name, found in results.items()}
    if any(faults.values()):
        sys.exit("\n".join(f"FAILED: {name} {fault}" for name, fault in faults.items() if fault))
    print(f"OK: {len(results)} of {len(results)} results match the recording")


if __name__ == "__main__":
    check()
