"""Operators that need valid integers, sizes and options in tensors, and numbers that change."""

import math

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import _C_ops, nn


def wave(*shape, trained=False):
    values = np.sin(np.arange(1, math.prod(shape) + 1)).reshape(shape)
    return paddle.to_tensor(values, "float32", stop_gradient=not trained)


def ints(values, dtype="int64"):
    return paddle.to_tensor(values, dtype)


def case_ctc_loss_of_a_model_over_changing_lengths(jit):
    """whole
    translations<=2
    """
    head = nn.Linear(3, 5)

    @jit
    def loss(lines, labels, letters):
        frames = paddle.full([2], lines.shape[0], "int64")
        return F.ctc_loss(head(lines), labels, frames, letters)

    seen = []
    for length in (6, 8, 9):
        value = loss(wave(length, 2, 3), ints([[1, 4], [3, 0]], "int32"), ints([2, 1]))
        value.backward()
        seen.append((value, head.weight.grad.numpy()))
    return seen


def case_rnnt_loss_gets_its_real_lengths(jit):
    """whole"""
    loss = jit(lambda scores, *rest: F.rnnt_loss(scores * 2, *rest))
    return loss(wave(1, 4, 3, 5), ints([[3, 1]], "int32"), ints([4], "int32"), ints([2], "int32"))


def case_pivots_that_were_computed_in_the_graph(jit):
    """whole"""

    @jit
    def factors(x):
        return paddle.linalg.lu_unpack(*paddle.linalg.lu(x + paddle.eye(3)))

    return factors(wave(3, 3))


def case_boxes_are_pooled_with_their_real_counts(jit):
    """whole"""
    boxes = paddle.to_tensor([[0.0, 0, 3, 3], [1, 1, 4, 5], [0, 2, 2, 4]])

    @jit
    def pooled(x, counts):
        x, ops = x.tanh(), paddle.vision.ops
        return ops.roi_align(x, boxes, counts, 2), ops.roi_pool(x, boxes, counts, 2)

    return [pooled(wave(2, 3, 6, 6), ints(counts, "int32")) for counts in ([1, 2], [3, 0])]


def case_trying_an_operator_repeats_no_write_and_no_draw(jit):
    """whole"""
    norm = nn.BatchNorm1D(3)

    @jit
    def middle(x):
        return paddle.median(F.dropout(norm(x), 0.5).detach(), 0)

    return middle(wave(5, 3)), norm._mean.numpy(), paddle.rand([2])


def case_sizes_in_an_input_tensor_become_symbols(jit):
    """whole
    translations<=2
    """
    regroup = jit(lambda x, rows: (x + 1).reshape([rows * 2, -1]).sum(1))
    rows, seen = ints(2), []
    for count in (2, 3, 6, 4):
        rows.set_value(ints(count))
        seen.append(regroup(wave(4, 12), rows))
    return seen


def case_a_size_that_the_graph_has_changed_is_not_read_early(jit):
    @jit
    def grown(x, sizes, view):
        view.add_(ints([1]))
        return x.tile(sizes) * 2

    sizes = ints([1, 1])
    return [grown(wave(2, 2), sizes, sizes[1:]) for _ in range(3)]


def case_kernel_takes_its_axis_and_rate_from_constant_tensors(jit):
    """whole
    compiled
    """

    @jit
    def joined(x):
        axis = _C_ops.full([1], 1.0, paddle.int32, paddle.CPUPlace())
        rate = _C_ops.full([1], 0.25, paddle.float32, paddle.CPUPlace())
        x = _C_ops.concat([x, x * 2], axis)
        return _C_ops.dropout(x, None, rate, False, "upscale_in_train", 0, False)

    return [joined(wave(2, 3)) for _ in range(2)]


def case_clip_between_a_number_and_a_tensor(jit):
    """whole"""
    return jit(lambda x, top: paddle.clip(x * 4, 1, top) + 1)(wave(2, 3), paddle.to_tensor([2.0]))


def case_accuracy_beside_the_loss(jit):
    """whole"""
    judge = jit(lambda x, y: (paddle.metric.accuracy(F.softmax(x), y), F.cross_entropy(x, y)))
    return judge(wave(3, 4), ints([[1], [3], [0]]))


def case_a_changing_option_is_still_checked(jit):
    smoothed = jit(lambda x, y, share: F.cross_entropy(x, y, label_smoothing=share) * 2)
    seen = []
    for share in (0.1, 0.2, 0.9, 2.0, 0.3):
        try:
            seen.append(smoothed(wave(3, 4), ints([1, 3, 0]), share))
        except ValueError:
            seen.append("rejected")
    return seen


def case_an_ignored_row_and_a_missing_target_have_no_gradient(jit):
    """whole"""

    @jit
    def loss(x, labels, guess, target):
        errors = F.smooth_l1_loss(guess, target, "none").masked_fill(target.isnan(), 0.0)
        return F.cross_entropy(x, labels) + errors.sum()

    seen = []
    for logit, reading in [(0.0, 2.0), (-math.inf, math.nan)]:
        x = paddle.to_tensor([[1.0, 2.0], [logit, logit]], stop_gradient=False)
        guess = wave(2, trained=True)
        value = loss(x, ints([1, -100]), guess, paddle.to_tensor([0.5, reading]))
        value.backward()
        seen.append((value, x.grad.numpy(), guess.grad.numpy()))
    return seen


def case_batch_norm_without_a_bias_or_a_weight(jit):
    """whole"""
    seen = []
    for options in ({"bias_attr": False}, {"weight_attr": False}):
        model = nn.Sequential(nn.Conv2D(2, 3, 1), nn.BatchNorm2D(3, **options))
        output = jit(model)(wave(2, 2, 4, 4))
        (output * wave(2, 3, 4, 4)).sum().backward()
        seen += [output, *(None if p.grad is None else p.grad.numpy() for p in model.parameters())]
    return seen
