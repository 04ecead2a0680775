"""A gradient lives in the input that is cleared afterwards, once nothing can fail any more."""

import pytest

from sot_compiler import ir
from sot_compiler.ir.symbols import recording
from sot_compiler.schedule import memory
from sot_compiler.schedule.procedures import schedule
from sot_compiler.views import Home

pytestmark = pytest.mark.once

SHAPE = 128, 64


def scheduled(*, reads_old=False, is_checked=False):
    x, g, weight, old = (
        ir.placeholder(each, "float32") for each in [(128, 8), (8, 64), SHAPE, SHAPE]
    )
    gradient = x @ g
    gradient = ir.checked(gradient, gradient.eq(gradient)) if is_checked else gradient
    new = weight - (gradient + old if reads_old else gradient) * 0.1
    updates = (weight, new), (old, ir.constant(0, "float32", SHAPE))
    with recording():
        return schedule(ir.Function((x, g, weight, old), (), updates))[0]


def test_the_gradient_needs_no_memory_and_its_clearing_no_pass_of_its_own():
    procedure = scheduled()
    assert not memory.shared(procedure.steps)
    assert len(procedure.steps) == 2


@pytest.mark.parametrize("how", [{"reads_old": True}, {"is_checked": True}])
def test_an_input_is_not_lent_if_it_is_read_or_a_check_may_still_fail(how):
    procedure = scheduled(**how)
    (product,) = (call for call in procedure.steps if call.name == "matmul")
    assert [buffer.home for buffer in product.writes] == [Home.SCRATCH]
