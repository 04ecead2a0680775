"""Numbers and detached values that are read from tensors."""

import numpy as np
import paddle


def noise(*shape, trainable=False):
    values = np.random.standard_normal(shape).astype("float32")
    return paddle.to_tensor(values, stop_gradient=not trainable)


def case_data_is_read_without_a_break(jit):
    """whole"""
    x = noise(4, trainable=True)
    y = jit(lambda x: x / x.data.abs().max())(x)
    y.sum().backward()
    return y, x.grad.numpy()


def case_items_that_only_feed_arithmetic(jit):
    """whole
    compiled
    translations<=1
    """

    @jit
    def standardise(x):
        low, high, count = x.min().item(), x.max().item(), (x > 0).sum().item()
        return (x - low) / (high - low + 1e-3), count / 2 * x, x / (count - count)

    x = noise(6, trainable=True)
    results = standardise(x)
    results[0].square().sum().backward()
    return results, x.grad.numpy(), standardise(noise(6, trainable=True))


def case_item_is_the_number_at_the_time_of_the_call(jit):
    """whole"""

    @jit
    def scale(total, x):
        before = total.item()
        total.add_(x.sum())
        return x * before

    total = paddle.ones([1], "float64")
    return [scale(total, noise(3).astype("float64")) for _ in range(3)], total


def case_item_that_python_needs_after_arithmetic(jit):
    uses = [
        lambda n, x: n,
        lambda n, x: (type(n).__name__, isinstance(n, int), n is None),
        lambda n, x: x if n else -x,
        lambda n, x: f"{n + 0.5:.2f}",
        lambda n, x: {n: 1},
        lambda n, x: [n, 2] == [3, 2],
        lambda n, x: x[:n],
        lambda n, x: x.astype("int64") * n,
        lambda n, x: "a" * n,
        lambda n, x: max(n, 1) * x,
        lambda n, x: (lambda: n)(),
    ]

    def run(use, x):
        count = (x > 0).sum().item()
        return x * count, use(count + 0, x)

    return [jit(run)(use, noise(6)) for use in uses for _ in range(2)]


def case_division_by_an_item_that_is_zero_raises(jit):
    @jit
    def scale(x):
        try:
            return x * (1 / x.sum().item())
        except ZeroDivisionError:
            return x - 1

    return scale(paddle.ones([2])), scale(paddle.zeros([2]))


def case_items_that_are_collected_in_a_long_loop(jit):
    """translations<=4"""

    @jit
    def collect(x):
        seen, total = [], 0.0
        for _ in range(50):
            x = x * 0.9
            total += x.sum().item()
            seen.append(total)
        return seen

    return collect(noise(3))
