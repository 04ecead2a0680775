import math

import numpy as np
import pytest
from kernel_harness import Program, machine  # noqa: F401

from sot_compiler.kernels.calls import Code

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("machine")]

# Each function's reference in float64, and its greatest error in units in the last place.
FUNCTIONS = {
    "exp": (np.exp, 1.5),
    "exp2": (np.exp2, 1.5),
    "expm1": (np.expm1, 2.5),
    "log": (np.log, 1.5),
    "log2": (np.log2, 2.5),
    "log10": (np.log10, 3),
    "log1p": (np.log1p, 2.5),
    "tanh": (np.tanh, 3),
    "sigmoid": (lambda x: np.where(x < -88.7228, 0, 1 / (1 + np.exp(-x))), 3),
    "erf": (np.vectorize(math.erf), 7),
    "sin": (np.sin, 3),
    "cos": (np.cos, 3),
    "sqrt": (np.sqrt, 0.5),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 1.5),
    "floor": (np.floor, 0),
    "ceil": (np.ceil, 0),
    "trunc": (np.trunc, 0),
    "rint": (np.rint, 0),
    "round": (lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x), 0),
}
EDGES = [0, 1e-45, 1e-39, 1e-20, 0.49999997, 0.5, 1, 1.5, 2, 2.5, 3, 88.7, 88.8, 103.9, 104.1]
EDGES += [2**23 - 0.5, 2**23 + 1, 2**24 + 2, 1e10, 3.4e38, np.inf, np.nan, np.pi, np.pi / 2]
EDGES = np.float32([*EDGES, *(-np.float32(EDGES))])


def evaluate(name, x, y):
    program, out = Program(), np.empty_like(x)
    program.sizes.append(len(x))
    to, first, second = (f"(float *){program.pointer(array)} + i" for array in (out, x, y))
    code = f"""for (int i = 0; i < sizes[0]; i += VF) {{
        int n = sizes[0] - i < VF ? sizes[0] - i : VF;
        vf a = vf_load_n({first}, n), b = vf_load_n({second}, n);
        vf_store_n({to}, vf_{name}({"a, b" if name == "pow" else "a"}), n);
    }}"""
    program.add(Code(code, frozenset()))
    assert program.build()() == 0
    return out


def assert_within(ulps, got, want, inputs):
    rounded = want.astype("float32")
    special = ~np.isfinite(rounded) | (want == 0)
    np.testing.assert_array_equal(got[special], rounded[special])
    signed = ~np.isnan(want)
    np.testing.assert_array_equal(np.signbit(got[signed]), np.signbit(want[signed]))
    errors = np.where(special, 0, np.abs(got - want) / np.spacing(np.abs(rounded)))
    assert errors.max() <= ulps, inputs[errors.argmax()]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_accurate_everywhere(name):
    random = np.random.default_rng(0)
    any_bits = random.integers(0, 2**32, 30_000, "uint32").view("float32")
    usual = (random.uniform(-size, size, 20_000).astype("float32") for size in (1, 5, 110, 2e5))
    x = np.concatenate([EDGES, any_bits, *usual])
    reference, ulps = FUNCTIONS[name]
    with np.errstate(all="ignore"):
        assert_within(ulps, evaluate(name, x, x), reference(x.astype("float64")), x)


def test_pow_is_accurate_everywhere():
    random = np.random.default_rng(0)
    pairs = [
        [grid.ravel() for grid in np.meshgrid(EDGES, EDGES)],
        (random.uniform(0, 4, 20_000), random.uniform(-150, 150, 20_000)),
        (random.uniform(-9, 9, 20_000), random.integers(-40, 40, 20_000)),
        (2 ** random.uniform(-149, 127, 20_000), random.uniform(-2, 2, 20_000)),
    ]
    x, y = (np.concatenate(column).astype("float32") for column in zip(*pairs))
    with np.errstate(all="ignore"):
        assert_within(2, evaluate("pow", x, y), x.astype("float64") ** y, np.stack([x, y], 1))


def test_exact_values_stay_exact():
    for name, x, want in [("exp", 0, 1), ("cos", 0, 1), ("tanh", 11, 1), ("erf", -4, -1)]:
        assert evaluate(name, np.float32([x]), np.float32([x])) == want
    assert evaluate("pow", np.float32([2, 7]), np.float32([10, 0])).tolist() == [1024, 1]
