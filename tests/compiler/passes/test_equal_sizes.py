"""Sizes that are equal by assumption cost no copy."""

import numpy as np
import pytest

from sot_compiler import ir
from sot_compiler.arrays import ArrayRunner, Declined
from sot_compiler.compiler import Request, compile_with_procedure
from sot_compiler.ir.symbols import Symbol, recording


@pytest.mark.once
def test_an_upsampled_map_is_added_to_its_neighbour_in_one_loop():
    height, width = Symbol("h", 32, 0), Symbol("w", 48, 0)
    with recording() as assumed:
        fine = ir.placeholder([height // 2, width // 2], "float32")
        coarse = ir.placeholder([rows := height // 4, columns := width // 4], "float32")
        spread = ir.broadcast(ir.reshape(coarse, [rows, 1, columns, 1]), [rows, 2, columns, 2])
        total = fine + ir.reshape(spread, [2 * rows, 2 * columns])
    request = Request(
        ir.Function((fine, coarse), (total,)), [height, width], (), [*assumed.values()]
    )
    executable, procedure = compile_with_procedure(request)
    assert all(
        buffer is procedure.outputs[0].buffer for s in procedure.steps for buffer in s.writes
    )
    small = np.arange(6, dtype="f").reshape(2, 3)
    (found,) = ArrayRunner(executable)(np.ones([4, 6], "f"), small, h=8, w=12)
    np.testing.assert_array_equal(found, small.repeat(2, 0).repeat(2, 1) + 1)
    with pytest.raises(Declined):
        ArrayRunner(executable)(np.ones([5, 6], "f"), small, h=10, w=12)
