"""Nodes, the verifier and the printer."""

import pickle

import pytest

from sot_compiler import ir
from sot_compiler.ir.symbols import Symbol

pytestmark = pytest.mark.once


def matrix(rows=2, columns=3, dtype="float32"):
    return ir.placeholder([rows, columns], dtype)


def test_a_node_cannot_be_changed():
    node = ir.reduce("sum", matrix(), [0])
    with pytest.raises(AttributeError):
        node.inputs = ()
    with pytest.raises(TypeError):
        node.attrs["axes"] = (1,)


def test_a_function_is_printed_with_its_state():
    x, total = matrix(Symbol("s0", 5, 2)), ir.placeholder([1, 3], "float32", learned=True)
    function = ir.Function((x, total), (-x,), ((total, total + ir.reduce("sum", x, [0])),))
    assert ir.show(function).splitlines() == [
        "function(x0: float32[s0, 3], x1: float32[1, 3] learned):",
        "    v0: float32[s0, 3] = neg(x0)",
        "    v1: float32[1, 3] = sum(x0, axes=(0,))",
        "    v2: float32[1, 3] = add(x1, v1)",
        "    x1 <- v2",
        "    return v0",
    ]


def test_a_deep_function_survives_pickling():
    x = y = matrix()
    for _ in range(3000):
        y = ir.with_gradient(y * 2, [y], lambda g, y=y: [g * y])
    function = ir.Function((x,), (y,))
    assert ir.show(pickle.loads(pickle.dumps(function))) == ir.show(function)


@pytest.mark.parametrize(
    ("make", "fault"),
    [
        (lambda x: ir.Node("add", (x, ir.swap_last(x)), x.shape, x.dtype), "shapes"),
        (lambda x: ir.Node("add", (x, ir.cast(x, "int32")), x.shape, x.dtype), "dtypes"),
        (lambda x: ir.Node("reshape", (x,), (7,), x.dtype), "shapes"),
        (lambda x: ir.narrow(x, 1, 2, 2), "shapes"),
        (lambda x: ir.Node("matmul", (x, x), (2, 3), x.dtype), "shapes"),
        (lambda x: x + matrix(), "neither computed"),
    ],
)
def test_the_verifier_finds_nodes_that_do_not_go_together(make, fault):
    x = matrix()
    with pytest.raises(ir.InvalidIR, match=fault):
        ir.verify(ir.Function((x,), (make(x),)))


def test_a_replacement_may_be_made_of_replaced_nodes():
    x = matrix()
    inner = -x
    outer = abs(inner)
    (result,) = ir.rewrite([outer], {inner: x * x, outer: inner + inner})
    assert [node.op for node in ir.topological([result])] == ["input", "mul", "add"]
