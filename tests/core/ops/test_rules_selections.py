"""Operators whose sizes come from data are compiled, and give eager's results in eager's order."""

import numpy as np
import paddle
import pytest
from paddle import _C_ops, geometric
from paddle.vision import ops

import sot_core

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("fresh_translator")]


def compare(function, calls, *, translations=1, dynamic=True):
    fast = sot_core.symbolic_translate(function, wait=True, full_graph=True, dynamic=dynamic)
    for arrays in calls:
        tensors = [paddle.to_tensor(each) for each in arrays]
        found, wanted = (paddle.utils.flatten(run(*tensors)) for run in (fast, function))
        for ours, eagers in zip(found, wanted):
            assert (ours.shape, ours.dtype) == (eagers.shape, eagers.dtype)
            np.testing.assert_allclose(ours.numpy(), eagers.numpy(), rtol=1e-6, atol=1e-6)
    stats = sot_core.stats()
    assert (stats.translations, stats.demotions, stats.native_ops) == (translations, 0, stats.ops)


def numbers(rows, columns, shift):
    return (np.random.default_rng(rows).integers(-3, 4, [rows, columns]) + shift).astype("f")


SELECTIONS = {
    "nonzero": lambda x: (paddle.nonzero(x > 0), paddle.nonzero(x[:, 0])),
    "masks": lambda x: (x[x > 0] * 2, x[x[:, 0] > 0].sum(0), x[:, x[0] > 0], x[x[:, 0] > 0, 1:]),
    "masked_select": lambda x: paddle.masked_select(x, x[:1] > 0),
    "unique": lambda x: (paddle.unique(x, True, True, True), paddle.unique(x.astype("int32"))),
    "repeats": lambda x: x.repeat_interleave(x[:, 0].clip(0, 3).astype("int32"), 0),
    "twice": lambda x: (kept := x[x > 0])[kept < 3] + 1,
    "segments": lambda x: [
        getattr(geometric, f"segment_{name}")(x, x[:, 0].abs().astype("int64").cumsum() // 3)
        for name in ("sum", "mean", "max", "min")
    ],
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_one_executable_serves_every_count(name):
    sizes = (9, 4, 0), (30, 5, 0), (7, 3, -9), (1, 3, 4), (40, 7, 9)
    compare(SELECTIONS[name], [[numbers(*each)] for each in sizes])


def scene(images, size, dtype, shift=0.0):
    """With many equal scores."""
    random = np.random.default_rng(size)
    corners = random.integers(0, 30, [images, size, 2])
    boxes = np.concatenate([corners, corners + random.integers(0, 15, corners.shape)], 2)
    return boxes.astype(dtype), (random.integers(0, 9, [images, 5, size]) / 8 + shift).astype(dtype)


def greedy(boxes, scores):
    boxes, labels, scores = boxes[0] * 1, (scores[0, 1] * 8).astype("int64") % 3, scores[0, 0] * 1
    return (
        ops.nms(boxes, 0.3),
        ops.nms(boxes, 0.3, scores),
        ops.nms(boxes, 0.5, scores, labels, [2, 0, 1]),
        ops.nms(boxes, 0.5, scores, labels, [0, 1], top_k=2),
    )


SUPPRESSIONS = {
    "nms": greedy,
    "multiclass": lambda b, s: [
        _C_ops.multiclass_nms3(b, s, None, 0.3, 50, 20, 0.4, True, 1.0, -1),
        _C_ops.multiclass_nms3(b, s, None, 0.1, -1, -1, 0.9, False, 0.8, 0),
    ],
    "matrix": lambda b, s: [
        ops.matrix_nms(b, s, 0.3, 0.2, 40, 30, return_index=True),
        ops.matrix_nms(b, s, 0.1, 0.4, -1, -1, True, 2.0, -1, False, return_index=True),
    ],
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", SUPPRESSIONS)
def test_suppression_keeps_eagers_boxes_in_eagers_order(name, dtype):
    scenes = [scene(2, 40, dtype), scene(3, 300, dtype), scene(1, 3, dtype), scene(2, 9, dtype, -5)]
    compare(SUPPRESSIONS[name], scenes)


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min"])
def test_a_whole_step_differentiates_segments_and_masks(name):
    def step(x, ids):
        pooled = getattr(geometric, f"segment_{name}")(x * 2, ids)
        return paddle.grad(pooled[pooled > -2].square().sum(), x)[0]

    fast = sot_core.symbolic_translate(step, wait=True, full_graph=True, dynamic=True)
    for rows in (9, 30, 5):
        x = paddle.to_tensor(numbers(rows, 4, 0), stop_gradient=False)
        ids = paddle.arange(rows) // 3 * 2
        np.testing.assert_allclose(fast(x, ids).numpy(), step(x, ids).numpy(), rtol=1e-5)
    stats = sot_core.stats()
    assert (stats.translations, stats.native_ops) == (1, stats.ops)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, ids: geometric.segment_sum(x, ids),
        lambda x, ids: x.repeat_interleave(ids - 2, 0),
    ],
)
def test_bad_ids_raise_eagers_error(function):
    fast, x = sot_core.symbolic_translate(function, wait=True), paddle.ones([70, 2])
    fast(x, paddle.arange(70) + 2)
    with pytest.raises(Exception) as eagers:
        function(x, bad := paddle.arange(70).flip(0))
    with pytest.raises(eagers.type):
        fast(x, bad)
