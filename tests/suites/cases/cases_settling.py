"""Sizes, numbers and depths that keep changing, without a translation for each."""

import numpy as np
import paddle
import paddle.nn.functional as F


def ramp(*shape, dtype="float32"):
    return paddle.to_tensor(np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype))


def case_lists_of_data_do_not_recompile(jit):
    """translations<=10"""
    f = jit(lambda ids: paddle.to_tensor(ids).sum() * 2)
    return [f(list(range(n, 2 * n))) for n in range(1, 90, 4)]


def case_sizes_in_text_and_containers(jit):
    """
    whole
    translations<=3
    """

    @jit
    def f(x):
        n = x.shape[0]
        shape = [*x.shape[:-1], 2, x.shape[-1] // 2]
        assert x.shape[1] == 4, f"bad shape {x.shape}"
        return (
            x.reshape(shape),
            f"{n} rows",
            {"n": n},
            max(n, 3),
            n**0.5,
            tuple(x.shape),
            n % 2 == 0,
        )

    return [f(ramp(n, 4)) for n in range(2, 12)]


def case_masks_and_positions_from_a_size(jit):
    """
    whole
    translations<=2
    """
    table = ramp(32, 2)

    @jit
    def f(x):
        n = x.shape[0]
        mask = paddle.triu(paddle.full([n, n], -1e4), 1)
        y = F.softmax(x @ x.T / n + mask) @ (x + table[:n])
        return (
            y * paddle.arange(n, dtype="float32")[:, None],
            paddle.eye(n),
            paddle.linspace(0, 1, n),
        )

    return [f(ramp(n, 2) / 9) for n in range(3, 12)]


def case_shape_tensors_steer_without_a_break(jit):
    """
    whole
    translations<=4
    """

    @jit
    def f(x):
        size = paddle.shape(x)
        y = x.reshape([size[0] * size[1]])
        return y + 1 if size[0] > 4 else paddle.zeros(size)

    return [f(ramp(n, 3)) for n in range(2, 10)]


def case_a_growing_cache_settles(jit):
    """
    whole
    translations<=4
    """

    @jit
    def f(x, cache):
        keys = x if cache is None else paddle.concat([cache, x])
        return F.softmax(x @ keys.T) @ keys, keys

    cache, outputs = None, []
    for step in range(12):
        output, cache = f(ramp(1, 3) / (step + 3), cache)
        outputs.append(output)
    return outputs


def case_a_step_counter_schedules_a_rate(jit):
    """
    whole
    translations<=4
    """

    class Schedule:
        step = 0

        def __call__(self, x):
            self.step += 1
            return x * min(self.step / 5, 1.0) * 0.9 ** (self.step // 3)

    f = jit(Schedule())
    return [f(ramp(2)) for _ in range(20)]


def case_a_recursion_breaks_at_every_depth(jit):
    """translations<=90"""

    def descend(x):
        return x if x.sum() > 150 else descend(x + 1) * 1

    return jit(descend)(ramp(1))


def case_a_generator_function_is_translated(jit):
    @jit
    def batches(x):
        for index in range(3):
            yield scale(x, index)

    def scale(x, index):
        return x * index + 1

    return list(batches(ramp(2)))


def case_a_numpy_scalar_changes_every_call(jit):
    """translations<=6"""
    f = jit(lambda x, rate: x * rate + 1)
    return [f(ramp(2), np.float64(0.9) ** step) for step in range(20)]


def case_a_growing_log_settles(jit):
    """
    whole
    translations<=3
    """
    losses = []

    @jit
    def step(x):
        losses.append(x.mean())
        return (losses[0] + losses[-1]) / len(losses)

    return [step(ramp(3) * scale) for scale in range(8)]
