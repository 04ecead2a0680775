"""Compiled sorting gives eager's very indices, also among equal elements and NaN."""

import numpy as np
import paddle
import pytest

import sot_core

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("fresh_translator")]


def orders(x, k):
    return [
        *(x.argsort(descending=d, stable=s) for d in (False, True) for s in (False, True)),
        *(
            part
            for largest in (False, True)
            for is_sorted in (False, True)
            for part in x.topk(k, largest=largest, sorted=is_sorted)
        ),
        x.sort(0),
    ]


def worst_case(length):
    """Medians of three that split off next to nothing, until quicksort gives way to heapsort."""
    half, row = length // 2, np.zeros(length)
    row[0:half:2] = np.arange(1, half + 1, 2)
    row[1:half:2] = half + np.arange(1, half + 1, 2)
    row[half:] = np.arange(2, length + 1, 2)
    return np.stack([row, row // 3, -row, -row // 3])


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
def test_ties_fall_as_in_eager_mode(dtype):
    random = np.random.default_rng(0)
    fast = sot_core.symbolic_translate(orders, wait=True, dynamic=True, full_graph=True)
    arrays = [worst_case(2048)]
    for length in (5, 16, 17, 100, 1000):
        arrays += [random.integers(-spread, spread, (3, length)) for spread in (1, 4, 300)]
        if "float" in dtype:
            arrays.append(random.choice([np.nan, np.inf, -np.inf, 0.0, -0.0, -1.5], (3, length)))
    for array in arrays:
        x = paddle.to_tensor(array.astype(dtype))
        for k in {2, 4, array.shape[1] // 2, array.shape[1]}:
            for found, wanted in zip(fast(x, k), orders(x, k)):
                assert found.numpy().tobytes() == wanted.numpy().tobytes()
    stats = sot_core.stats()
    assert (stats.native_ops, stats.demotions) == (stats.ops, 0)


def test_the_gradient_goes_to_the_chosen_elements():
    def loss(x):
        return (x.topk(3, axis=0)[0] * x.sort(0, descending=True)[1:4]).sum()

    gradients = []
    for function in (loss, sot_core.symbolic_translate(loss, wait=True)):
        x = paddle.to_tensor(np.random.default_rng(0).integers(0, 5, (40, 3)), "float32")
        x.stop_gradient = False
        function(x).backward()
        gradients.append(x.grad.numpy())
    np.testing.assert_array_equal(*gradients)
    assert sot_core.stats().native_ops == sot_core.stats().ops


def test_near_ties_after_a_product_demote_nothing():
    x, weight = paddle.rand([1, 300]), 1 + paddle.rand([300, 2000]) * 1e-4
    sot_core.symbolic_translate(lambda x: (x @ weight).topk(500)[1] + 1, wait=True)(x)
    assert (sot_core.stats().native_ops, sot_core.stats().demotions) == (3, 0)


@pytest.mark.parametrize("options", [{}, {"top_k": 4}])
def test_suppression_stays_in_the_graph(options):
    def detect(boxes, logits):
        kept = paddle.vision.ops.nms(boxes, 0.3, logits.sigmoid(), **options)
        return paddle.gather(boxes, kept) * 2

    fast = sot_core.symbolic_translate(detect, wait=True, full_graph=True)
    for _ in range(3):
        corners = paddle.rand([30, 2]) * 40
        arguments = paddle.concat([corners, corners + 10], 1), paddle.randn([30])
        np.testing.assert_array_equal(fast(*arguments), detect(*arguments))
    assert (sot_core.stats().translations, sot_core.stats().native_ops) == (1, 4)
