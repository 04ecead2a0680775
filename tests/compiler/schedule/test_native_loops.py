"""Fusion and code generation, on random graphs of primitives, against NumPy."""

import numpy as np
import primitive_oracle
import pytest
from random_nodes import RandomNodes, random_array

from sot_compiler.arrays import ArrayRunner
from sot_compiler.compiler import Request, compile_function
from sot_compiler.ir import Function, symbols
from sot_compiler.passes import autodiff


def compare(seed, trains):
    with symbols.recording() as assumed:
        graph = RandomNodes(seed, symbolic=seed % 3 == 0)
        function = Function(tuple(graph.inputs), tuple(graph.outputs))
        differentiable = range(len(graph.outputs)) if trains else ()
        executable = compile_function(Request(function, [graph.symbol], differentiable))
        seeded, read, reached = executable.gradient or ((), (), ())
        slopes, _ = autodiff.derivative(function, seeded, reached, autodiff.Conventions())
    assert bool(reached) == trains
    runner = ArrayRunner(executable)

    for values in ({"s0": 19}, {"s0": 2}, {"s0": 33}):
        if not all(eval(text, values.copy()) for text in (*assumed, *executable.assumptions)):
            continue
        given = {
            node: random_array(
                [symbols.evaluate(n, values) for n in node.shape], graph.dtype, place
            )
            for place, node in enumerate(slopes.inputs)
        }
        arrays, count = list(given.values()), len(graph.inputs)
        found = runner(*arrays[:count], **values)
        if trains:
            operands = [found.pop(), *(arrays[place] for place in read), *arrays[count:]]
            found += runner.run("backward", operands, values)
        wanted = primitive_oracle.run([*graph.outputs, *slopes.outputs], given, values)
        assert [each.shape for each in found] == [each.shape for each in wanted]
        for ours, theirs in zip(found, wanted):
            assert np.linalg.norm(ours - theirs) <= 2e-3 * np.linalg.norm(theirs) + 1e-3


@pytest.mark.once
@pytest.mark.parametrize("seed", range(30))
def test_a_random_graph_and_its_gradients(seed):
    compare(seed, trains=seed % 2 == 0)


@pytest.mark.slow
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("seed", range(30, 400))
def test_many_random_graphs(seed, trains):
    compare(seed, trains)
