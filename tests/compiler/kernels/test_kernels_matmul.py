import itertools

import numpy as np
import pytest
from kernel_harness import Program, machine  # noqa: F401

from sot_compiler.kernels.calls import Operand
from sot_compiler.kernels.copy import copy
from sot_compiler.kernels.gemm.calls import matmul

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("machine")]

SHAPES = [
    *[(1, 1, 1), (1, 77, 300), (1, 2100, 130), (3, 50, 33), (4, 1, 70), (90, 3, 41), (5, 16, 1)],
    *[(7, 17, 5), (8, 64, 64), (13, 111, 600), (20, 700, 90), (61, 130, 1100), (250, 333, 170)],
    *[
        (15, 37, 130),
        (17, 900, 170),
        (5, 300, 301),
        (40, 1, 70),
        (5, 120, 9),
        (7, 40, 3),
        (12, 60, 7),
        (9, 10, 5000),
        (0, 5, 3),
        (5, 0, 3),
        (9, 70, 0),
    ],
]
EPILOGUES = [
    "",
    "bias",
    "scale bias addend clamp",
    "shift hardswish",
    "scale addend",
    "bias scale shift addend hardswish",
    "clamp",
    "bias relu",
]
LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: np.ascontiguousarray(x.swapaxes(-1, -2)).swapaxes(-1, -2),
    "spread": lambda x: np.repeat(x, 2, -1)[..., ::2],
}


def add_product(program, a, b, parts=""):
    want = a.astype("float64") @ b
    out = program.output(want.shape, a.dtype)
    a, b = (np.broadcast_to(x, want.shape[:-2] + x.shape[-2:]) for x in (a, b))
    epilogue, apply = program.epilogue(parts.split(), out, -1)
    program.add(matmul(a.dtype.name, *map(program.operand, (out, a, b)), epilogue))
    label = (a.shape, a.strides, b.shape, b.strides, parts)
    program.expect(label, out, apply(want), 2e-4 if a.dtype == "float32" else 1e-12)


@pytest.mark.parametrize(("dtype", "symbolic"), [("float32", False), ("float64", True)])
def test_products_of_any_shape_and_layout_match_numpy(dtype, symbolic):
    program, epilogues = Program(symbolic), itertools.cycle(EPILOGUES)
    pairs = [*itertools.product(["rows", "columns"], repeat=2), ("spread", "spread")]
    for (m, n, k), (left, right) in itertools.product(SHAPES, pairs):
        a = LAYOUTS[left](program.normal((m, k), dtype))
        b = LAYOUTS[right](program.normal((k, n), dtype))
        add_product(program, a, b, next(epilogues))
    program.check()


def test_rows_of_whole_cache_lines_match_numpy_wherever_they_start():
    program = Program()
    a, memory = program.normal((205, 530)), program.normal(530 * 144 + 32)
    aligned = -memory.ctypes.data % 64 // memory.itemsize
    for start, layout in itertools.product((aligned, aligned + 1), ("rows", "columns")):
        b = memory[start : start + 530 * 144].reshape(530, 144)
        add_product(program, LAYOUTS[layout](a), b[:, :137], "bias addend relu")
    program.check()


@pytest.mark.parametrize("symbolic", [False, True])
def test_batches_broadcast(symbolic):
    program = Program(symbolic)
    for left, right, parts in [
        ((3, 40, 50), (3, 50, 70), "bias"),
        ((2, 3, 9, 20), (20, 33), "addend"),
        ((2, 3, 1, 40), (40, 33), "bias"),
        ((2, 1, 7, 5), (1, 3, 5, 19), "addend"),
        ((5, 1, 64), (5, 64, 9), "scale"),
        ((2, 1, 3, 1, 2, 4, 5), (1, 2, 1, 3, 1, 5, 6), "addend"),
        ((3, 50, 9), (3, 9, 1), "addend"),
        ((2, 30, 1), (1, 1), "clamp"),
        ((0, 4, 5), (0, 5, 6), ""),
    ]:
        for layout in ("rows", "columns"):
            a, b = (LAYOUTS[layout](program.normal(shape)) for shape in (left, right))
            add_product(program, a, b, parts)
            add_product(program, np.ascontiguousarray(a), b, parts)
    program.check()


def test_nan_and_infinity_reach_only_their_own_row_and_column():
    program = Program()
    for (m, n, k), layout in itertools.product([(3, 21, 45), (50, 70, 45)], ["rows", "columns"]):
        a, b = program.normal((m, k)), program.normal((k, n))
        a[1, -1], a[2, 0], b[3, -1], b[4, 2], a[0, 4] = np.nan, np.inf, -np.inf, np.inf, 0
        with np.errstate(invalid="ignore"):
            add_product(program, a, LAYOUTS[layout](b))
            add_product(program, a, LAYOUTS[layout](b), "clamp")
            add_product(program, a, LAYOUTS[layout](b), "relu")
    program.check()


@pytest.mark.parametrize("dtype", ["float32", "int64", "uint8"])
def test_copies_move_every_bit_between_layouts(dtype):
    program = Program(symbolic=dtype == "int64")
    for shape, order in [
        ((2, 35, 9, 7), (0, 2, 3, 1)),
        ((2, 3, 40, 41), (0, 2, 3, 1)),
        ((300, 270), (1, 0)),
        ((3, 5, 4, 19), (0, 2, 1, 3)),
        ((2, 3, 2, 3, 2, 3, 2, 3), (7, 6, 5, 4, 3, 2, 1, 0)),
        ((4, 0, 3), (2, 1, 0)),
        ((9,), (0,)),
        ((), ()),
    ]:
        x = np.array(program.random.integers(0, 250, shape), dtype)
        there, back = program.output(shape, dtype, order), program.output(shape, dtype)
        for out, source in ((there, x), (back, there)):
            program.add(copy(x.itemsize, program.operand(out), program.operand(source)))
            program.expect((shape, order), out, x, 0)
    program.check()


def test_unsupported_operands_are_refused_by_name():
    matrix = Operand("p", (4, 4), (4, 1))
    with pytest.raises(ValueError, match="float32 or float64, not int32"):
        matmul("int32", matrix, matrix, matrix)
    with pytest.raises(ValueError, match="contiguous rows"):
        matmul("float32", Operand("p", (4, 4), (1, 4)), matrix, matrix)
