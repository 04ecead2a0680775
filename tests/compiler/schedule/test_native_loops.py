"""Fusion and code generation, on random graphs of primitives, against Paddle's operators."""

import numpy as np
import paddle
import pytest
from random_nodes import CompiledNodes, RandomNodes, random_tensor

from sot_compiler.ir import symbols
from sot_core.backends.native import autograd, interpreter, tensors


def observe(function, graph, length, trains):
    shapes = [[symbols.evaluate(size, {"s0": length}) for size in x.shape] for x in graph.inputs]
    inputs = [random_tensor(shape, graph.dtype, n, trains=trains) for n, shape in enumerate(shapes)]
    outputs = function(inputs)
    if not trains:
        return [output.numpy() for output in outputs]
    seeds = [random_tensor(each.shape, graph.dtype, 99 + n) for n, each in enumerate(outputs)]
    paddle.autograd.backward([output * 1 for output in outputs], seeds)
    grads = [x * 0 if x.grad is None else x.grad for x in inputs]
    return [each.numpy() for each in (*outputs, *grads)]


def compare(seed, trains):
    assert tensors.is_connected() and autograd.is_connected()
    with symbols.recording() as assumed:
        graph = RandomNodes(seed, symbolic=seed % 3 == 0)
        compiled = CompiledNodes(graph.inputs, graph.outputs, [graph.symbol], trains=trains)

    def compare_at(length):
        def interpreted(inputs):
            given = dict(zip(graph.inputs, inputs))
            return interpreter.evaluate(graph.outputs, given, {"s0": length})

        found = observe(lambda inputs: compiled(*inputs, length), graph, length, trains)
        wanted = observe(interpreted, graph, length, trains)
        assert len(found) == len(wanted)
        for ours, theirs in zip(found, wanted):
            assert ours.shape == theirs.shape
            assert np.linalg.norm(ours - theirs) <= 2e-3 * np.linalg.norm(theirs) + 1e-3

    for length in (19, 2, 33):
        if all(symbols.evaluate(condition, {"s0": length}) for condition in assumed.values()):
            compare_at(length)


@pytest.mark.once
@pytest.mark.parametrize("seed", range(30))
def test_a_random_graph_and_its_gradients(seed):
    compare(seed, trains=seed % 2 == 0)


@pytest.mark.slow
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("seed", range(30, 400))
def test_many_random_graphs(seed, trains):
    compare(seed, trains)


def test_what_memory_held_before_does_not_mislead_the_search_for_a_nodes_fields():
    generator = np.random.default_rng(0)
    for _ in range(200):
        litter = [generator.integers(0, 40, size) for size in generator.integers(130, 420, 10)]
        del litter
        assert autograd.is_connected.__wrapped__()
