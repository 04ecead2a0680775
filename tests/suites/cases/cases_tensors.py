"""Storage, dtypes and numerical corners."""

import numpy as np
import paddle
import paddle.nn.functional as F

INF, NAN = float("inf"), float("nan")


def grid(rows=2, columns=3):
    return paddle.arange(rows * columns, dtype="float32").reshape([rows, columns]) - 2


def case_write_through_a_view_reaches_the_input(jit):
    @jit
    def f(x):
        before = x * 1
        x[0].scale_(10.0)
        x.reshape([-1])[-1] = 7
        return before, x + 1

    x = grid()
    return f(x), f(x), x


def case_view_sees_a_later_write_to_its_base(jit):
    @jit
    def f(x):
        base = x + 1
        column, flipped = base[:, 1], base.T
        base.add_(x)
        return column * 1, flipped * 1

    return f(grid()), f(grid() * 2)


def case_augmented_assignment_and_the_callers_tensor(jit):
    """whole"""

    @jit
    def f(x):
        alias = x
        x += 1
        x *= 2
        return x, alias, x is alias

    x = grid()
    return f(x), f(x), x


def case_inputs_overlap_on_some_calls(jit):
    @jit
    def f(a, b):
        a.scale_(2.0)
        return a + b

    x, y = grid(), grid(3)
    return f(grid(), grid()), f(x, x), f(y[:2], y[1:]), x, y


def case_non_contiguous_inputs(jit):
    """whole"""
    f = jit(lambda x: ((x * 2 + 1).sum(0), x.flatten() - 1))
    base = grid(6, 6)
    views = [grid(3, 3), grid(3, 3).T, base[::2, 1::2], base[2:5, 3:], grid(1, 3).expand([3, 3])]
    return [f(view) for view in views]


def case_returned_views_share_the_inputs_storage(jit):
    f = jit(lambda x: (x[0], x.reshape([-1]), x.T, x.detach(), x * 2))
    x = grid()
    outputs = f(x)
    x[0, 0] = 100
    return outputs


def case_earlier_outputs_stay_intact(jit):
    """
    whole
    translations<=2
    """
    f = jit(lambda x: ((x * 2).tanh() + x, paddle.zeros([2]), paddle.to_tensor([1.0, 2.0])))
    first = f(grid())
    first[1][0] = first[2][0] = 9
    return first, f(grid() + 1), f(grid() + 2)


def case_in_place_reshape_changes_the_input(jit):
    @jit
    def f(x):
        x.unsqueeze_(0)
        return x * x.ndim, list(x.shape)

    x = grid()
    return f(x), f(x), x


def case_tensor_promotion_and_zero_dimensional_operands(jit):
    """whole"""
    f = jit(lambda a, b: (a + b, b * a, (a - b).dtype))
    single, double = grid(), grid().astype("float64")
    pairs = [(single, double), (single, double.sum()), (single.sum(), double.sum())]
    return [f(a, b) for a, b in pairs + [(single, paddle.to_tensor(2))]]


def case_numpy_scalars_as_operands(jit):
    f = jit(lambda x, s: (x * s, s + s))
    scalars = np.float32(0.5), np.float64(0.5), np.int64(3), np.float32(1.5)
    return [f(grid(), scalar) for scalar in scalars]


def case_division_and_modulo_of_negatives(jit):
    """whole"""
    f = jit(lambda a, b: (a // b, a % b, a // 2, a % -3, a / b, (a / b).astype("int32")))
    a, b = paddle.to_tensor([7, -7, 7, -7, 0]), paddle.to_tensor([2, 2, -2, -2, -3])
    return f(a, b), f(a.astype("float32"), b.astype("float32"))


def case_wide_values_keep_every_bit(jit):
    """whole"""
    f = jit(
        lambda n, x: (n + 1, n * 3 - n, n // 7, n.sum(), ((x + 1e-12) - x) * 1e12, x * 0.1 == 0.1)
    )
    return f(paddle.to_tensor([2**53 + 1, 2**24 + 1]), paddle.ones([2], "float64"))


def case_nan_and_infinity_in_reductions(jit):
    """whole"""

    @jit
    def f(x):
        return (
            x.max(1),
            x.min(1),
            x.argmax(1),
            F.softmax(x),
            x.logsumexp(1),
            F.relu(x),
            x.clip(0, 1),
        )

    rows = [[1, NAN, 2], [NAN, 1, 2], [-INF, -INF, -INF], [INF, 1, -INF], [1e30, -1e30, 0]]
    return f(paddle.to_tensor(rows, "float32"))


def case_algebraic_identities_do_not_hold(jit):
    """whole"""

    @jit
    def f(x):
        zero = paddle.zeros_like(x)
        extremes = paddle.maximum(x, zero), paddle.minimum(zero, x)
        return x * 0, x - x, x / x, x == x, (x + 1e8) - 1e8, x.exp().log(), 1 / -x, extremes

    return f(paddle.to_tensor([NAN, INF, -INF, 0.0, -0.0, 1.0, 200.0]))


def case_empty_and_zero_dimensional_tensors(jit):
    """whole"""
    f = jit(lambda x: (x * 2 + 1, x.sum(), x.mean(), (x > 0).all(), x.unsqueeze(-1), x.ndim))
    return [f(x) for x in (paddle.zeros([0]), paddle.zeros([2, 0, 3]), paddle.to_tensor(3.0))]


def case_narrow_dtypes_round_and_wrap(jit):
    """whole"""

    @jit
    def f(x, small):
        rounded = x.astype("bfloat16")
        half = x.astype("float16").astype("float32")
        return rounded, rounded.astype("float32") - x, half - x, (small + small).astype("int64")

    return f(paddle.to_tensor([1.001, 257.0, 70001.0]), paddle.to_tensor([200, 7], "uint8"))


def case_complex_arithmetic(jit):
    """whole"""
    f = jit(lambda z, x: (z * z.conj(), (z / (z + 1)).real(), z.abs() + x, z + x, z * 2j))
    return f(paddle.to_tensor([1 + 2j, -3j]), paddle.ones([2]))


def case_seed_is_set_inside(jit):
    @jit
    def f(x):
        before = x + paddle.rand([3])
        paddle.seed(7)
        return before, x + paddle.rand([3])

    return f(grid()), f(grid())


def case_batch_norm_updates_running_statistics(jit):
    """
    whole
    translations<=2
    """
    norm = paddle.nn.BatchNorm1D(3, momentum=0.5)

    @jit
    def f(x):
        before = norm._mean * 1
        norm(x * 2)
        return norm(x), before, norm._mean * 1

    return [f(grid(4) * i) for i in (1, 2, 3)], norm._mean, norm._variance


def case_auto_cast_inside_and_outside(jit):
    layer = paddle.nn.Linear(3, 2)

    def mixed():
        return paddle.amp.auto_cast(dtype="bfloat16")

    @jit
    def inside(x):
        with mixed():
            y = layer(x)
        return y, y.dtype, layer(x)

    outside = jit(lambda x: layer(x))
    results = [inside(grid()), outside(grid())]
    with mixed():
        results.append(outside(grid()))
    return results, outside(grid())


def case_tensor_introspection_answers_as_in_eager(jit):
    @jit
    def f(x):
        y = x * 2
        kinds = type(y) is paddle.Tensor, paddle.is_tensor(y), paddle.in_dynamic_mode()
        return y, kinds, y.place.is_cpu_place(), y.is_leaf, y.T.is_contiguous(), y.T.strides

    return f(grid()), f(grid())


def case_python_attribute_on_a_tensor(jit):
    @jit
    def f(x):
        y = x * x.scale_hint
        y.origin = "f"
        return y

    results = []
    for hint in (2, 3):
        x = grid()
        x.scale_hint = hint
        y = f(x)
        results.append((y, getattr(y, "origin", None)))
    return results
