"""A quick slice for each instruction set. The slow tests run every kernel on all of them."""

import numpy as np
import pytest
from kernel_harness import Program, running_on

from sot_compiler.kernels.calls import Code
from sot_compiler.kernels.gemm.calls import matmul
from sot_compiler.kernels.routines import Routine
from sot_compiler.toolchain import targets
from sot_compiler.toolchain.compiler import find_compiler

pytestmark = pytest.mark.once


@pytest.mark.parametrize("name", ["16-bytes", "clang", "neon"])
def test_a_product_and_the_operations_of_an_instruction_set_match_numpy(name):
    program = Program()
    a, b, out = program.normal((13, 37)), program.normal((37, 43)), program.output((13, 43))
    epilogue, apply = program.epilogue(["bias", "clamp"], out, -1)
    program.add(matmul("float32", *map(program.operand, (out, a, b)), epilogue))
    program.expect("product", out, apply(a @ b))

    x, y = np.float32([4, np.nan, 0.25]), np.float32([1, 2, np.nan])
    pairs = np.int16([[-32767, 255], [3, -4], [32767, 32767]])
    for expression, operands, want in [
        ("vf_max(a, b)", (x, y), np.where(x > y, x, y)),
        ("vf_min(a, b)", (x, y), np.where(x < y, x, y)),
        ("vf_tanh(vf_sqrt(a))", (x, y), np.tanh(np.sqrt(x))),
        ("vf_splat(vi_any(a > 3) + 2 * vi_any(b > 3))", (x, y), np.ones(3)),
        (
            "vf_from_vi(vi_dot_pairs(vi_splat(1), (vi)a, (vi)b, 0))",
            (pairs, pairs[::-1].copy()),
            (pairs.astype("int64") * pairs[::-1]).sum(1) + 1,
        ),
    ]:
        got = program.output((3,))
        first, second = (f"vf_load_n({program.pointer(each)}, 3)" for each in operands)
        store = f"vf_store_n({program.pointer(got)}, {expression}, 3);"
        program.add(Code(f"{{ vf a = {first}, b = {second}; {store} }}", frozenset()))
        program.expect(expression, got, want, 1e-7)
    with running_on(name):
        program.check()


@pytest.mark.skipif(targets.machine() != "x86_64", reason="needs x86-64")
def test_avx512_compiles_on_any_x86_processor():
    routine = Routine("gemm/quantized", ("int8",))
    compiler = find_compiler("", targets.named("x86-64-v4"))
    assert compiler.compile(routine.source, routine.flags).startswith(b"\x7fELF")
