"""Products whose activations are rounded too."""

import itertools

import numpy as np
import pytest
from kernel_harness import Program, machine, running_on  # noqa: F401

from sot_compiler.kernels.gemm.calls import matmul
from sot_compiler.kernels.gemm.packed import Packed, pack, packed_matmul, packed_shape

pytestmark = pytest.mark.once

SHAPES = [
    *[(1, 1, 1), (1, 300, 77), (2, 150, 33), (3, 50, 64), (7, 17, 5), (8, 80, 66), (13, 111, 600)],
    *[(61, 144, 1100), (300, 48, 171), (700, 24, 40), (9, 80, 9000), (0, 5, 3)],
]
EPILOGUES = ["", "bias", "bias scale shift addend clamp", "addend relu", "shift hardswish offset"]
ERRORS = {"bfloat16": 0.006, "bytes": 0.04, "int8": 0.02, "int4": 0.2}


def add_product(program, weights, a, b, parts=""):
    packed = program.pointer(program.output(packed_shape(weights, *b.shape), "int32"))
    program.add(pack(weights, packed, program.operand(b)))
    out = program.output((len(a), b.shape[1]))
    epilogue, apply = program.epilogue(parts.split(), out, -1)
    operands = map(program.operand, (out, a))
    program.add(packed_matmul(*operands, Packed(packed, weights, rounds=True), epilogue))
    return out, apply


@pytest.mark.usefixtures("machine")
@pytest.mark.parametrize("weights", ERRORS)
def test_a_product_is_near_the_exact_one(weights):
    program = Program()
    for (m, n, k), parts in zip(SHAPES, itertools.cycle(EPILOGUES)):
        a, b = program.normal((m, k + 3))[:, :k], program.normal((k, n)) / np.float32(k**0.5)
        out, apply = add_product(program, weights, a, b, parts)
        room = 3 if "clamp" in parts else 1
        program.expect((m, n, k), out, apply(a.astype("d") @ b), room * ERRORS[weights])
    program.check()


@pytest.mark.usefixtures("machine")
def test_bytes_do_not_overflow_at_the_ends_of_their_range():
    program = Program()
    signs = np.float32([1, -1] * 40)
    a, b = np.ones((7, 4096), "f") * signs[:7, None], np.ones((4096, 80), "f") * signs
    program.expect("extremes", add_product(program, "bytes", a, b)[0], a @ b, 1e-3)
    program.check()


@pytest.mark.parametrize("name", ["no-extensions", "neon"])
def test_bytes_are_multiplied_without_vnni_and_on_arm(name):
    with running_on(name):
        program = Program()
        a, b = program.normal((13, 90)), program.normal((90, 70))
        program.expect(name, add_product(program, "bytes", a, b)[0], a @ b, ERRORS["bytes"])
        program.check()


@pytest.mark.parametrize("weights", ["bytes", "int4"])
def test_each_row_has_a_scale_of_its_own_and_shows_its_nan(weights):
    program = Program()
    a, b = program.normal((8, 70)), program.normal((70, 20))
    a[0, 3], a[1, 69], a[2, 0], a[3] = np.nan, np.inf, -np.inf, 0
    a[4], a[5], a[6] = a[7] * 2.0**80, a[7] * 2.0**-80, -abs(a[6])
    out, _ = add_product(program, weights, a, b, "relu")
    assert program.build()() == 0
    assert np.isnan(out[:3]).all() and not out[3].any()
    np.testing.assert_array_equal(out[4:6], [out[7] * 2.0**80, out[7] * 2.0**-80])
    np.testing.assert_allclose(out[6:], np.maximum(a[6:] @ b, 0), atol=25 * ERRORS[weights])


@pytest.mark.usefixtures("machine")
def test_unpacked_operands_are_rounded_to_bfloat16_in_either_layout():
    def operand(shape, is_transposed):
        *batch, rows, columns = shape
        flipped = program.normal((*batch, columns, rows)).swapaxes(-1, -2)
        return flipped if is_transposed else program.normal(shape)

    program, epilogues = Program(), itertools.cycle(EPILOGUES)
    shapes = [((), 70, 33, 45), ((3,), 20, 130, 64), ((), 9, 300, 4100), ((), 40, 900, 700)]
    for (batch, m, n, k), flips in itertools.product(shapes, itertools.product((0, 1), repeat=2)):
        a, b = operand((*batch, m, k), flips[0]), operand((*batch, k, n), flips[1])
        b *= np.float32(k**-0.5)
        out = program.output((*batch, m, n))
        epilogue, apply = program.epilogue(next(epilogues).split(), out, -1)
        program.add(matmul("float32", *map(program.operand, (out, a, b)), epilogue, "bfloat16"))
        program.expect((m, n, k, flips), out, apply(a.astype("d") @ b), 0.01)
    assert all("sot_narrow_bfloat16" in call.code for call in program.calls)
    program.check()
