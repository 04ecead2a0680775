"""Sizes and integers that vary between calls."""

import math

import paddle
import paddle.nn.functional as F


def grid(*shape):
    return paddle.arange(math.prod(shape), dtype="float32").reshape(shape) / 4


def case_batch_size_becomes_dynamic(jit):
    """
    whole
    translations<=2
    """
    layer = paddle.nn.Linear(3, 2)
    f = jit(lambda x: F.softmax(layer(x)).sum(0) / x.shape[0])
    return [f(grid(n, 3)) for n in range(2, 12)]


def case_sizes_zero_and_one_after_dynamic(jit):
    """
    whole
    translations<=5
    """
    f = jit(lambda x: ((x + 1).squeeze(), x.sum(0), x.shape[0] or "empty", len(x)))
    return [f(grid(n, 3)) for n in (2, 3, 4, 1, 0, 5, 1)]


def case_sizes_equal_only_at_first(jit):
    """
    whole
    translations<=4
    """
    f = jit(lambda x: (x.T.reshape([x.shape[0], -1]) * x.shape[1], x.shape[0] == x.shape[1]))
    return [f(grid(*shape)) for shape in [(2, 2), (3, 3), (4, 4), (2, 5), (6, 3), (3, 4)]]


def case_rank_changes(jit):
    """whole"""
    f = jit(lambda x: (x.flatten() * x.ndim, list(x.shape[::-1]), int(x.size)))
    return [f(grid(*shape)) for shape in [(6,), (2, 3), (3, 2), (1, 2, 3), (), (4,)]]


def case_int_argument_becomes_dynamic(jit):
    """
    whole
    translations<=2
    """
    f = jit(lambda x, n: (x * n + (n - 1), n * 2))
    return [f(grid(3), n) for n in range(2, 12)]


def case_reflected_operators_on_a_size(jit):
    """
    whole
    translations<=3
    """

    @jit
    def f(x):
        n = x.shape[0]
        return x * (10 - n), 100 // n, 100 % n, 2**n, 1 << n, 7 / n, 6 & n, 4 < n

    return [f(grid(n)) for n in range(2, 10)]


def case_negative_size_arithmetic_floors(jit):
    """
    whole
    translations<=3
    """

    @jit
    def f(x):
        n = x.shape[0]
        return x + (-n // 3), -n % 3, n % -4, divmod(-n, 4), int(-n / 2), abs(3 - n), ~n

    return [f(grid(n)) for n in range(2, 10)]


def case_math_functions_on_a_size(jit):
    """
    whole
    translations<=3
    """

    @jit
    def f(x):
        n = x.shape[-1]
        return (
            x / math.sqrt(n),
            x * n**-0.5,
            math.ceil(n / 3),
            round(n / 2),
            math.log2(n),
            min(n, 5),
        )

    return [f(grid(n)) for n in range(2, 10)]


def case_size_is_a_real_int(jit):
    """whole"""

    @jit
    def f(x, log):
        n = x.shape[0]
        log.append(n)
        return x * 2, type(n), isinstance(n, int), f"{n} rows", {n: 1}, [0] * n, x.shape == [4]

    log = []
    return [f(grid(n), log) for n in (2, 3, 4, 5)], log


def case_branch_on_a_size(jit):
    """
    whole
    translations<=5
    """

    @jit
    def f(x):
        if x.shape[0] > 8:
            return x[:8] * 2
        return x + 1 if x.shape[0] % 2 else x - 1

    return [f(grid(n)) for n in range(2, 16)]


def case_pad_to_a_multiple(jit):
    """
    whole
    translations<=4
    """

    @jit
    def f(x):
        length = x.shape[-1]
        padded = F.pad(x, [0, -length % 4], data_format="NCL")
        return padded.reshape([1, 2, -1, 4]).sum(-1), padded[..., :length]

    return [f(grid(1, 2, n)) for n in range(5, 15)]


def case_slice_bounds_clamp_and_wrap(jit):
    """whole"""

    @jit
    def f(x, k):
        parts = x[:k] * 2, x[-k:] + 1, x[k::-2] - 1
        return parts, [part.shape[0] for part in parts]

    return [f(grid(5), k) for k in (2, 3, 4, 0, 9, -2, -9)]


def case_dynamic_int_selects_axis_and_item(jit):
    """whole"""
    f = jit(lambda x, i: (x.sum(axis=i), x[i], x.shape[i], (10, 20, 30)[i]))
    return [f(grid(3, 4, 5), i) for i in (0, 1, 2, -1, -3)]


def case_loop_over_a_dynamic_size(jit):
    @jit
    def f(x):
        total = x[0] * 0
        for i in range(x.shape[0]):
            total = total + x[i] * i
        return total, [row.sum() for row in x]

    return [f(grid(n, 2)) for n in (2, 3, 4, 1, 5)]


def case_size_depends_on_values(jit):
    """translations<=12"""

    @jit
    def f(x, threshold):
        kept = x[x > threshold]
        return kept * kept.shape[0], paddle.nonzero(x > threshold).shape[0], len(kept)

    return [f(grid(16), paddle.to_tensor(i / 4)) for i in range(16)]


def case_convolution_output_size_follows_the_input(jit):
    """
    whole
    translations<=3
    """
    conv = paddle.nn.Conv2D(1, 2, 3, stride=2, padding=1)

    @jit
    def f(x):
        y = F.max_pool2d(conv(x), 2, ceil_mode=True)
        return F.interpolate(y, size=x.shape[2:]), list(y.shape)

    return [f(grid(1, 1, h, w)) for h, w in [(8, 9), (9, 12), (13, 7), (10, 11), (15, 16)]]


def case_shape_and_size_keep_their_own_types(jit):
    """whole"""
    f = jit(lambda x: ((x + 1).shape, x.shape[1:], (x + 1).size))
    return [f(grid(n, 2)) for n in (2, 3, 4)]
