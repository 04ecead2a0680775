"""Simplifying, merging sums, rematerialising and freezing, each from IR to IR."""

import pytest

from sot_compiler import ir
from sot_compiler.ir.symbols import Symbol, recording
from sot_compiler.options import Options
from sot_compiler.passes.freeze import freeze
from sot_compiler.passes.pipeline import optimize
from sot_compiler.passes.simplify import simplify
from sot_compiler.passes.sums import merge_sums, transpose_products

pytestmark = pytest.mark.once


def tensor(*shape, dtype="float32", **facts):
    return ir.placeholder(shape, dtype, **facts)


def work(roots):
    """What is computed, in order."""
    idle = ir.Kind.SOURCE, ir.Kind.VIEW
    return [node.op for node in ir.topological(roots) if node.kind not in idle]


def test_equal_work_is_shared_and_marks_are_dropped():
    x = tensor(3)
    assert work(simplify([ir.detach(-x) + -x * 1])) == ["neg", "add"]


def test_nothing_is_dropped_that_nan_or_a_zeros_sign_would_show():
    x = tensor(3)
    assert work(simplify([x * 0, x + 0, x - x])) == ["mul", "add", "sub"]


def test_a_lookup_gets_a_check():
    assert "checked" in work(simplify([ir.gather(tensor(5, 2), [tensor(3, dtype="int64")])]))


def test_a_dtype_for_storage_is_widened_around_arithmetic():
    x = tensor(3, dtype="bfloat16")
    (result,) = simplify([x + x])
    assert [(n.op, n.dtype) for n in ir.topological([result])[1:]] == [
        ("cast", "float32"),
        ("add", "float32"),
        ("cast", "bfloat16"),
    ]


@pytest.mark.parametrize(("is_symbolic", "trains", "products"), [(0, 0, 1), (1, 1, 1), (1, 0, 5)])
def test_short_products_are_merged_unless_that_may_take_much_memory(is_symbolic, trains, products):
    depth = Symbol("s0", 4, 2) if is_symbolic else 4
    with recording():
        first, *rest = (tensor(8, depth) @ tensor(depth, 8) for _ in range(5))
        assert work(merge_sums([sum(rest, first)], trains=trains)).count("matmul") == products


def test_a_transposed_product_is_computed_in_its_final_layout():
    product = ir.swap_last(tensor(3, 4)) @ tensor(3, 5)
    assert simplify(transpose_products([ir.swap_last(product)]))[0].op == "matmul"


def test_the_backward_pass_recomputes_cheap_work_and_loads_a_product():
    x, weight = tensor(64, 64), tensor(64, 64, trained=True)
    hidden = x @ weight
    function = ir.Function((x, weight), (ir.elementwise("sin", hidden * hidden),))
    forward, backward, gradient, saved, _ = optimize(function, [0], Options())
    assert [node.op for node in forward.outputs[-saved:]] == ["matmul"]
    assert (gradient.read, gradient.reached, work(backward.roots).count("matmul")) == ([0], [1], 1)


def test_only_what_is_the_same_in_every_call_is_hoisted():
    rows = Symbol("s0", 4, 2)
    x, weight = tensor(rows, 3), tensor(3, frozen=True)
    with recording():
        result = x * ir.elementwise("exp", weight) + ir.reshape(ir.iota(rows, "float32"), [rows, 1])
    rest, [(constant, sources)] = freeze(ir.Function((x, weight), (result,)))
    ir.verify(rest)
    assert (work(constant.roots), sources) == (["exp"], [1])
    assert work(rest.roots) == ["mul", "cast", "add"]
