"""A loop that accumulates needs a few buffers, as it does in eager mode, however long it is."""

import functools

import pytest

from sot_compiler import ir
from sot_compiler.ir.symbols import Symbol, recording
from sot_compiler.options import Options
from sot_compiler.passes.pipeline import optimize
from sot_compiler.schedule import memory
from sot_compiler.schedule.procedures import schedule

SCALAR = ir.elementwise("exp", OFFSET := ir.placeholder([], "float32"))
TERMS = {
    "running maximum": lambda x, w, n: ("maximum", x @ w),
    "ensemble": lambda x, w, n: ("add", ir.elementwise("tanh", x @ w)),
    "sum of products": lambda x, w, n: ("add", ir.swap_last(x * (n + 2)) @ x),
    "with a computed scalar": lambda x, w, n: ("add", ir.swap_last(x * (n + 2) + SCALAR) @ x),
}


@pytest.mark.once
@pytest.mark.parametrize("rows", [Symbol("s0", 4, 2), 8192], ids=["symbolic", "large"])
@pytest.mark.parametrize("name", TERMS)
def test_the_terms_are_not_in_memory_at_once(name, rows):
    x = ir.placeholder([rows, 64], "float32")
    weights = [ir.placeholder([64, 64], "float32") for _ in range(40)]
    with recording():
        ops, terms = zip(*(TERMS[name](x, w, n) for n, w in enumerate(weights)))
        total = functools.reduce(functools.partial(ir.elementwise, ops[0]), terms)
        function = optimize(ir.Function((x, OFFSET, *weights), (total,)), (), Options()).forward
        slots = memory.shared(schedule(function)[0].commands)
    assert len({slot for buffer, slot in slots.items() if repr(buffer.size) == repr(x.size)}) <= 4
