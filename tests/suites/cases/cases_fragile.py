"""Operators that need valid integer inputs, and one-sided gradients."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn


def wave(*shape):
    return paddle.to_tensor(np.sin(np.arange(1, np.prod(shape) + 1)).reshape(shape), "float32")


def case_affine_grid_takes_the_shape_of_an_image(jit):
    @jit
    def warp(image, theta):
        return F.grid_sample(image * 2, F.affine_grid(theta, paddle.shape(image)))

    return warp(wave(1, 2, 4, 5), wave(1, 2, 3))


def case_lu_solve_with_given_pivots(jit):
    @jit
    def solve(right, factors, pivots):
        return paddle.linalg.lu_solve(right * 2, factors, pivots)

    return solve(wave(3, 1), *paddle.linalg.lu(wave(3, 3) + paddle.eye(3)))


def case_prelu_on_plain_data_without_a_backward_pass(jit):
    layer = nn.PReLU()
    return jit(lambda x: layer(x) + 1)(wave(2, 3, 4))
