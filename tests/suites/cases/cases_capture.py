"""Ordinary code that needs no graph break, and sizes that need no new translation."""

import numpy as np
import paddle
import paddle.nn.functional as F


def noise(*shape, trainable=False):
    values = np.random.standard_normal(shape).astype("float32")
    return paddle.to_tensor(values, stop_gradient=not trainable)


def wave(*shape):
    return paddle.to_tensor(np.sin(np.arange(1, np.prod(shape) + 1)).reshape(shape), "float32")


def case_uniform_noise_drawn_in_place(jit):
    """whole"""

    @jit
    def dither(x):
        return x + paddle.zeros_like(x).uniform_(-0.5, 0.5)

    return [dither(noise(4)) for _ in range(2)]


def case_recurrent_layer_over_changing_lengths(jit):
    """whole
    translations<=3
    """
    layer = jit(paddle.nn.GRU(2, 2))
    with paddle.no_grad():
        return [layer(noise(1, steps, 2))[1] for steps in range(2, 7)]


def case_resize_by_a_decimal_factor_over_changing_sizes(jit):
    """whole
    translations<=3
    """

    @jit
    def enlarge(image):
        return F.interpolate(image, scale_factor=1.3, mode="bilinear")

    return [enlarge(noise(1, 1, height, 6)) for height in range(7, 13)]


def case_diagonal_of_a_matrix_of_changing_size(jit):
    """whole
    translations<=3
    """

    @jit
    def matched(left, right):
        return F.log_softmax(left @ right.T).diagonal().mean()

    return [matched(noise(rows, 3), noise(rows, 3)) for rows in range(4, 10)]


def case_size_given_as_a_tensor(jit):
    """whole"""
    return jit(lambda x, rows: (x + 1).reshape([rows, -1]) * 2)(wave(2, 6), paddle.to_tensor(3))
