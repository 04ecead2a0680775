"""Tensors as Python objects: their facts, items, identity and storage."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn


def ramp(*shape, dtype="float32"):
    return paddle.to_tensor(np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype))


def trainable(*shape):
    tensor = ramp(*shape) / 4
    tensor.stop_gradient = False
    return tensor


def case_tensor_facts(jit):
    """whole"""

    @jit
    def f(x):
        y = x.astype("float64").T
        facts = y.ndim, y.dim(), len(y), y.dtype == paddle.float64, str(y.dtype), str(y.place)
        kinds = (
            paddle.is_tensor(y),
            y.is_floating_point(),
            paddle.is_complex(y),
            y.place.is_cpu_place(),
        )
        return y, facts, kinds, list(y.shape), int(y.numel()), y.element_size(), paddle.get_device()

    return f(ramp(2, 3))


def case_rows_are_unpacked_and_iterated(jit):
    """whole"""

    @jit
    def f(x):
        first, *rest = x
        a, b, c = x.unbind()
        return [row * index for index, row in enumerate(x)], first + rest[-1], a + b + c, sum(x)

    return f(ramp(3, 2))


def case_tensors_as_keys_and_members(jit):
    """whole"""

    @jit
    def f(x, y):
        scores = {x: 1, y: 2}
        return x * scores[x], len({x, y}), x is y, any(x is each for each in [y])

    a = ramp(2)
    return f(a, ramp(2)), f(a, a)


def case_items_are_set_in_every_way(jit):
    """whole"""

    @jit
    def f(x, index):
        y = x.clone()
        y[0] = 0
        y[:, -1] *= 2
        y[index] = x[0]
        y[y > 8] = -1.0
        y[..., None, 1] += 1
        return y

    return f(ramp(4, 3), paddle.to_tensor([2])), f(ramp(4, 3), paddle.to_tensor([1]))


def case_an_operator_returns_its_own_argument(jit):
    """whole"""

    @jit
    def f(x):
        made = [x.astype("float32"), x.contiguous(), F.dropout(x, 0.0), +x, x.cast("float32")]
        return [each is x for each in made], made, x + 1

    x = ramp(2)
    flags, made, _ = f(x)
    x.add_(x)
    return flags, made


def case_contiguity_decides_whether_a_reshape_is_a_view(jit):
    @jit
    def f(x):
        flat = x.reshape([-1])
        flat[0] = -1
        return x + 0, x.is_contiguous()

    return f(ramp(2, 2)), f(ramp(2, 2).T), f(ramp(2, 2))


def case_contiguous_is_the_tensor_itself_only_at_times(jit):
    @jit
    def f(x):
        y = x.contiguous()
        y.add_(y)
        return y

    inputs = ramp(2, 2), ramp(2, 2).T
    return [(f(x), f(x) is x, x) for x in inputs]


def case_an_array_changes_between_two_uses(jit):
    @jit
    def f(array):
        first = paddle.to_tensor(array)
        array[0] += 10
        return first + paddle.to_tensor(array), first

    array = np.ones(2, "float32")
    return f(array), f(array), array


def case_the_base_of_a_strided_view_is_changed_after_its_use(jit):
    """whole"""

    @jit
    def f(x):
        copy = x.clone()
        y = F.gelu(copy.unbind(1)[-1])
        copy[1:2, -1] = 0
        return y

    inputs = [trainable(3, 2) for _ in range(3)]
    for x in inputs:
        f(x).sum().backward()
    return [x.grad for x in inputs]


def case_a_result_that_is_all_rounding_is_no_disagreement(jit):
    """whole"""
    net = nn.Sequential(
        nn.BatchNorm2D(8), nn.Conv2D(8, 16, 1, bias_attr=False), nn.BatchNorm2D(16, 0.0)
    )
    f = jit(lambda x: (net(x), (x - x.mean()).mean()))
    return [f(paddle.randn([2, 8, size, size])) for size in (2, 2, 2)], net[2]._mean


def case_a_tensor_is_given_new_data_between_calls(jit):
    """whole"""
    weight = paddle.create_parameter([2], "float32")
    f = jit(lambda x: x * weight + 1)
    first = f(ramp(2))
    weight.set_value(ramp(2))
    second = f(ramp(2))
    weight.stop_gradient = True
    return first, second, f(ramp(2))


def case_reshaping_in_place_reshapes_a_detached_twin(jit):
    """whole"""

    @jit
    def made_here(x):
        y, z = x * 2, x * 3
        y.detach().unsqueeze_(0)
        twin = z.detach()
        z.flatten_()
        return list(y.shape), y.sum(0), twin.ndim, twin.sum(0)

    @jit
    def given(x, twin):
        twin.unsqueeze_(0)
        return list(x.shape), x.sum(0)

    x = ramp(2, 3)
    return made_here(x), given(ramp(2, 3), ramp(2, 3)), given(x, x.detach())


def case_contiguous_parts_a_view_from_its_base(jit):
    """whole"""

    @jit
    def made_here(x):
        y = x.T.contiguous()
        y.scale_(2.0)
        return y, x[:, 1:].contiguous(), (x + 1).T.contiguous()

    @jit
    def given(view):
        return view.contiguous() + 1

    @jit
    def through_a_twin(view):
        return view.detach().contiguous() + 1

    seen = []
    for _ in range(3):
        x = ramp(2, 3)
        results = made_here(x)
        views = x[:, ::2], x.T
        seen += [x.clone(), given(views[0]), through_a_twin(views[1])]
        seen += [each.is_contiguous() for each in (*results, *views)]
        x.zero_()
        seen += [results, views]
    return seen


def case_the_output_of_assign_keeps_its_history(jit):
    """whole"""

    @jit
    def f(x, other):
        y = x * 2
        paddle.assign(other, y)
        return y

    inputs = [trainable(3) for _ in range(3)]
    for x in inputs:
        f(x, ramp(3)).sum().backward()
    return [x.grad for x in inputs]


def case_an_operator_saves_a_copy_of_what_is_changed_later(jit):
    """whole"""

    @jit
    def f(x):
        y = x.abs()
        gated = F.glu(y)
        y.scale_(2.0).flatten_()
        return gated

    inputs = [trainable(2, 4) for _ in range(3)]
    for x in inputs:
        f(x).sum().backward()
    return [x.grad for x in inputs]


def case_glu_keeps_a_copy_of_its_operand(jit):
    """whole"""
    f, leaves = jit(lambda y: F.glu(y, 0)), [trainable(2, 4) for _ in range(3)]
    for x in leaves:
        gated = f(y := x * 2)
        y.scale_(2.0)
        gated.sum().backward()
    return [x.grad for x in leaves]


def case_a_write_to_a_strided_tensor_does_not_repeat_a_draw(jit):
    """whole"""

    @jit
    def f(x, target):
        dropped = F.dropout(x, 0.5)
        paddle.assign(x, target)
        return dropped

    base = paddle.zeros([4, 8])
    return [f(ramp(4, 4), base[:, ::2]) for _ in range(3)], base, paddle.rand([2])


def case_what_only_lends_its_shape_gets_no_gradient(jit):
    """whole"""

    @jit
    def f(x, other):
        model = x - other
        return x.expand_as(model), model

    pairs = [(trainable(3), trainable(3)) for _ in range(3)]
    for pair in pairs:
        f(*pair)[0].sum().backward()
    return [(x.grad, other.grad) for x, other in pairs]


def case_arithmetic_on_a_size_gives_a_plain_int(jit):
    """whole"""
    f = jit(lambda x: (type(1 | x.size).__name__, type(x.size).__name__, x + 1))
    return f(ramp(3))
