"""Activations that lie between kernels in bfloat16, and residuals that are added to in place."""

import numpy as np
import pytest
from kernel_harness import running_on

from sot_compiler import ir
from sot_compiler.arrays import ArrayRunner
from sot_compiler.compiler import Request, compile_with_procedure
from sot_compiler.options import Options
from sot_compiler.schedule.tree import KernelCall

pytestmark = pytest.mark.once

MACHINES = [
    "threads",
    *(
        pytest.param(name, marks=pytest.mark.slow)
        for name in ("no-extensions", "portable-extensions", "16-bytes", "clang")
    ),
]


class Network:
    def __init__(self):
        self.inputs, self.arrays, self.random = [], [], np.random.default_rng(0)

    def input(self, *shape, scale=1.0, **facts):
        self.arrays.append((self.random.standard_normal(shape) * scale).astype("float32"))
        self.inputs.append(ir.placeholder(shape, "float32", **facts))
        return self.inputs[-1]

    def conv(self, x, filters, size=1, stride=1, groups=1):
        shape = filters, x.shape[1] // groups, size, size
        weight = self.input(*shape, scale=np.prod(shape[1:]) ** -0.5, frozen=True)
        window = ir.Window((size, size), (stride, stride), (size // 2, size // 2))
        return ir.conv(x, weight, window, groups, [-(-side // stride) for side in x.shape[2:]])

    def linear(self, x, columns):
        return x @ self.input(x.shape[1], columns, scale=x.shape[1] ** -0.5, frozen=True)

    def run(self, outputs, precision=None):
        """The results, and the calls of kernels."""
        function = ir.Function(tuple(self.inputs), tuple(outputs))
        request = Request(function, options=Options(precision=precision))
        executable, procedure = compile_with_procedure(request)
        runner = ArrayRunner(executable)
        results = runner.run("forward", [*self.arrays, *runner.constants(self.arrays)], None)
        return results, [step for step in procedure.steps if isinstance(step, KernelCall)]


def relu(x):
    return ir.where(x > 0, x, 0)


def silu(x):
    return x * ir.elementwise("sigmoid", x)


def gelu(x):
    return x * (ir.elementwise("erf", x * 0.5**0.5) * 0.5 + 0.5)


def images(net):
    """Each kernel that takes narrow images, with channels and sides that fill no tile."""
    x = relu(net.conv(net.input(2, 3, 134, 122), 40, 3))
    x = ir.pool("max", x, ir.Window((3, 3), (2, 2), (1, 1)), [67, 61])
    x = net.conv(x, 72)
    x = x + net.conv(silu(net.conv(x, 40, 3)), 72)
    x = x + net.conv(relu(net.conv(x, 72, 3, groups=72)), 72)
    x = net.conv(net.conv(x, 88), 88, 5, groups=88)
    x = net.conv(net.conv(x, 88, 3, groups=88), 136, 1, 2)
    return net.conv(net.conv(x, 24, 3, 2), 20)


def rows(net):
    return net.linear(gelu(net.linear(net.input(37, 72), 4200)), 50)


def distance(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def narrow_kernels(calls):
    """The names of those that read a narrow tensor, and of those that write one."""
    reading = {call.kernel.name for call in calls if call.inputs[0].buffer.dtype == "bfloat16"}
    return reading, {call.kernel.name for call in calls if call.node.dtype == "bfloat16"}


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(("precision", "error"), [("bfloat16", 0.012), ("int8", 0.06)])
def test_narrow_activations_stay_near_float32(machine, precision, error):
    net = Network()
    outputs = images(net), rows(net)
    wanted, _ = net.run(outputs)
    with running_on(machine):
        found, calls = net.run(outputs, precision)
    assert max(map(distance, found, wanted)) < error
    everywhere = {"packed_conv", "packed_matmul", "packed_sliding", "separable", "pool"}
    assert narrow_kernels(calls) == (everywhere, everywhere)


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_nan_and_infinity_survive_and_stay_in_their_row(precision):
    net = Network()
    output = rows(net)
    x = net.arrays[0]
    x[1, 5], x[2, 0], x.view("uint32")[3, 7] = np.nan, np.inf, 0x7FFFFFFF
    (found,), _ = net.run([output], precision)
    assert list(np.flatnonzero(~np.isfinite(found).all(1))) == [1, 2, 3]


def test_what_is_returned_or_read_by_a_loop_stays_wide():
    net = Network()
    hidden = net.linear(net.input(8, 64), 2048)
    summed = net.linear(net.linear(hidden, 64), 2048)
    outputs = hidden, net.linear(summed, 16), ir.reduce("sum", summed, [1])
    _, calls = net.run(outputs, "bfloat16")
    assert [call.node.shape[1] for call in calls if call.node.dtype == "bfloat16"] == [64]


@pytest.mark.parametrize("is_read_later", [False, True])
def test_a_residual_is_overwritten_only_by_its_last_reader(is_read_later):
    net = Network()
    x = net.linear(net.input(40, 32), 48)
    # The sum is long enough to be taken in parts.
    y = x + net.linear(relu(net.linear(x, 5000)), 48)
    (found,), calls = net.run([net.linear(y * x if is_read_later else y, 16)])
    (adding,) = (call for call in calls if "addend" in call.epilogue)
    is_in_place = adding.results[0].buffer.root is calls[0].results[0].buffer.root
    assert is_in_place != is_read_later
    given, first, up, down, last = (each.astype("float64") for each in net.arrays)
    before = given @ first
    after = before + np.maximum(before @ up, 0) @ down
    assert distance(found, (after * before if is_read_later else after) @ last) < 1e-5
