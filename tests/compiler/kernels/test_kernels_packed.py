import itertools

import numpy as np
import pytest
from kernel_harness import Program, machine  # noqa: F401

from sot_compiler.kernels.gemm.packed import Packed, pack, packed_matmul, packed_shape, unpack
from sot_compiler.rounding import rounded

pytestmark = pytest.mark.once

SHAPES = [
    *[(1, 1, 1), (1, 300, 77), (1, 2100, 130), (2, 150, 33), (3, 50, 64), (5, 16, 1), (7, 17, 5)],
    *[(8, 64, 66), (13, 111, 600), (61, 130, 1100), (300, 333, 171), (9, 80, 9000), (0, 5, 3)],
]
EPILOGUES = [
    "",
    "bias",
    "bias scale shift addend clamp",
    "addend relu",
    "shift hardswish gain offset",
    "silu",
    "bias gelu gain",
]


def add_packing(program, weights, b):
    """Returns the packed matrix's pointer, and an array that will hold its columns."""
    packed = program.pointer(program.output(packed_shape(weights, *b.shape), "int32"))
    columns = program.output(b.shape[::-1])
    program.add(pack(weights, packed, program.operand(b)))
    program.add(unpack(weights, program.pointer(columns), packed, None, *columns.shape))
    return packed, columns


@pytest.mark.usefixtures("machine")
@pytest.mark.parametrize("weights", ["float32", "bfloat16", "int8", "int4"])
def test_a_product_is_that_of_the_rounded_weights(weights):
    program, products = Program(), []
    for (m, n, k), parts in zip(SHAPES, itertools.cycle(EPILOGUES)):
        a = program.normal((m, k + 3))[:, :k] * np.float32(10.0) ** (m % 3 - 1)
        b = program.normal((k, n)) if m % 2 else program.normal((n, k)).T
        packed, columns = add_packing(program, weights, b)
        out = program.output((m, n))
        epilogue, apply = program.epilogue(parts.split(), out, -1)
        program.add(
            packed_matmul(*map(program.operand, (out, a)), Packed(packed, weights), epilogue)
        )
        error = {"float32": 0, "bfloat16": 0.004, "int8": 0.01, "int4": 0.15}[weights]
        program.expect(("columns", n, k), columns, b.T, error)
        products.append((a, columns, out, apply))
    program.check()
    for a, columns, out, apply in products:
        sums = a.astype("float64") @ columns.T
        tolerance = 2e-4 * np.abs(sums).max(initial=0)
        np.testing.assert_allclose(out, apply(sums), 1e-5, tolerance, err_msg=str(out.shape))


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_hostile_row_or_column_spoils_no_other(weights):
    program = Program()
    a, b, out = program.normal((6, 70)), program.normal((70, 20)), program.output((6, 20))
    a[0, 3], a[1, 69], b[40, 0], b[0, 1], b[:, 2] = np.nan, np.inf, np.nan, -np.inf, 0
    a[2], a[3], a[4, :32] = 0, a[3] * 1e25, a[4, :32] * 1e-42
    packed, columns = add_packing(program, weights, b)
    program.add(packed_matmul(*map(program.operand, (out, a)), Packed(packed, weights)))
    assert program.build()() == 0
    assert np.isnan(out[:2]).all() and np.isnan(out[:, :2]).all()
    want = a[2:].astype("float64") @ columns[2:].T
    assert (np.abs(out[2:, 2:] - want) <= 1e-4 * np.abs(want).max(1, keepdims=True)).all()
    assert not out[2:, 2].any()


def test_bfloat16_rounds_to_the_nearest():
    x = np.random.default_rng(0).standard_normal((67, 70), "float32")
    x[0, :5] = np.nan, np.inf, -np.inf, 1 + 2**-8, 1 + 3 * 2**-8
    got = rounded(x, "bfloat16", 0)
    np.testing.assert_array_equal(got[0, :5], [np.nan, np.inf, -np.inf, 1, 1 + 2**-6])
    assert not (got.view("uint32") & 0xFFFF).any()
    assert (np.abs(got[1:] - x[1:]) <= np.abs(x[1:]) * 2**-8).all()


@pytest.mark.parametrize(("weights", "levels"), [("int8", 255), ("int4", 15)])
@pytest.mark.parametrize("axis", [0, 1])
def test_blocks_lose_no_more_than_plain_rounding(weights, levels, axis):
    random = np.random.default_rng(0)
    blocks = np.float32(
        random.standard_t(5, (50, 4, 32)) * 10.0 ** random.integers(-9, 9, (50, 4, 1))
    )
    step = np.abs(blocks).max(2, keepdims=True) / (levels // 2)
    matrix = blocks.reshape(50, -1)
    got = rounded(matrix, weights, 1) if axis else rounded(matrix.T, weights, 0).T
    errors = (got.reshape(blocks.shape) - blocks) / step
    assert np.square(errors).mean() < np.square(np.rint(blocks / step) - blocks / step).mean()
    assert np.abs(errors).max() < 1.5
