"""What a program can see of tensors, autograd, layers and Paddle's modes."""

import threading
import traceback
import warnings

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


def outcome(function, *args):
    try:
        return function(*args)
    except Exception as error:
        lines = [
            each.lineno
            for each in traceback.extract_tb(error.__traceback__)
            if each.filename == __file__
        ]
        return type(error).__name__, lines


def case_gradient_modes_nest_and_decorate(jit):
    """whole"""

    @paddle.no_grad()
    def frozen(x):
        with paddle.enable_grad():
            live = x * 2
        return live, x * 3, paddle.is_grad_enabled()

    @jit
    def f(x, flag):
        with paddle.set_grad_enabled(flag):
            y = x + 1
        return frozen(x), y, x - 1

    return f(trainable(2), True), f(trainable(2), False), paddle.is_grad_enabled()


def case_gradient_mode_is_restored_when_an_operator_fails(jit):
    @jit
    def f(x, index):
        with paddle.no_grad():
            return paddle.gather(x * 2, index)

    results = [outcome(f, trainable(3), paddle.to_tensor([i])) for i in (0, 7, 1)]
    return results, paddle.is_grad_enabled()


def case_gradient_mode_is_left_changed(jit):
    """whole"""

    @jit
    def f(x):
        y = x * 2
        paddle.set_grad_enabled(False)
        return y, x * 3

    try:
        return f(trainable(2)), paddle.is_grad_enabled()
    finally:
        paddle.set_grad_enabled(True)


def case_leaves_and_gradients_are_read_inside(jit):
    @jit
    def f(x):
        y = x * 2
        return x.is_leaf, y.is_leaf, x.grad is None, y + (0 if x.grad is None else x.grad)

    x = trainable(2)
    first = f(x)
    first[-1].sum().backward()
    return first, f(x)


def case_a_fresh_leaf_gets_its_gradient(jit):
    """whole"""

    @jit
    def f(x):
        leaf = (x + 1).detach()
        leaf.stop_gradient = False
        return leaf, (leaf * leaf).sum()

    results = []
    for _ in range(3):
        leaf, loss = f(ramp(3))
        loss.backward()
        results.append((leaf.grad, leaf.is_leaf))
    return results


def case_an_input_is_made_trainable(jit):
    """whole"""

    @jit
    def f(x, y):
        x.stop_gradient = False
        return (x * y).sum(), y.stop_gradient

    a, b, both = ramp(2), ramp(2), ramp(2)
    results = f(a, b), f(both, both)
    for loss, _ in results:
        loss.backward()
    return results, a.grad, both.grad


def case_a_parameter_is_updated_by_hand(jit):
    layer = nn.Linear(2, 2)

    @jit
    def step(x):
        layer(x).square().sum().backward()
        with paddle.no_grad():
            for parameter in layer.parameters():
                parameter.subtract_(parameter.grad * 0.01)
                parameter.clear_gradient()
        return layer(x)

    return [step(ramp(1, 2)) for _ in range(4)]


def case_parameters_are_walked_inside(jit):
    """whole"""
    net = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))

    @jit
    def f(x):
        names = [name for name, _ in net.named_parameters()]
        return net(x) + sum(p.square().sum() for p in net.parameters()), names

    return f(ramp(1, 2)), f(ramp(1, 2))


def case_mode_of_a_layer_is_switched_inside(jit):
    net = nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.5))

    @jit
    def f(x):
        net.eval()
        steady = net(x)
        net.train()
        return steady, net(x)

    return f(ramp(1, 2)), f(ramp(1, 2)), net.training


def case_layer_containers(jit):
    """
    whole
    translations<=2
    """

    class Net(nn.Layer):
        def __init__(self):
            super().__init__()
            self.blocks = nn.LayerList(nn.Linear(2, 2) for _ in range(3))
            self.heads = nn.LayerDict({"a": nn.ReLU(), "b": nn.Tanh()})
            self.scales = nn.ParameterList([self.create_parameter([2])])
            self.register_buffer("total", paddle.zeros([2]))

        def forward(self, x):
            for block in reversed(self.blocks):
                x = block(x) * self.scales[0]
            self.total += self.blocks[-1](x).sum(0).detach()
            return {name: head(x) for name, head in self.heads.items()}, len(self.blocks)

    net = Net()
    f = jit(net)
    return f(ramp(1, 2)), f(ramp(1, 2)), net.total


def case_weight_norm_and_spectral_norm(jit):
    first = nn.utils.weight_norm(nn.Linear(2, 3))
    second = nn.utils.spectral_norm(nn.Linear(3, 2))
    f = jit(lambda x: second(first(x)))
    results = [f(ramp(1, 2)) for _ in range(3)]
    results[-1].sum().backward()
    return results, first.weight_g.grad


def case_recurrent_layers_with_default_states(jit):
    """
    whole
    translations<=1
    """
    cell, lstm = nn.RNN(nn.GRUCell(2, 3)), nn.LSTM(2, 3)
    f = jit(lambda x: (cell(x)[0] * 2, lstm(x)[0]))
    return [f(ramp(1, 4, 2)) for _ in range(10)]


def case_a_class_made_in_every_call_settles(jit):
    """translations<=12"""

    @jit
    def f(x):
        class Box:
            def __init__(self, item):
                self.item = item + x

        return Box(x + 1).item * 2

    with warnings.catch_warnings(record=True) as caught:
        return [f(ramp(2)) for _ in range(80)][-1], len(caught)


def case_a_helper_class_stays_inside_the_graph(jit):
    """whole"""

    @jit
    def f(x):
        class Box:
            scale = 2

            def __init__(self, item):
                self.item = item * self.scale

        return Box(x + 1).item

    return f(ramp(2)), f(ramp(2))


def case_whatever_leaves_of_a_helper_class_is_new_in_each_call(jit):
    @jit
    def f(x, part):
        class Box:
            count = 0

            def open(self):
                pass

        if part == "count":
            Box.count += 1
            return x * Box.count
        return x + 1, {"class": Box, "instance": Box(), "method": Box.open}[part]

    pairs = [[f(ramp(1), part)[1] for _ in range(2)] for part in ("class", "instance", "method")]
    same = [(one is other, type(one) is type(other)) for one, other in pairs]
    return same, f(ramp(1), "count"), f(ramp(1), "count")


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


def case_random_operators_keep_their_order_around_a_failure(jit):
    @jit
    def f(x, index):
        noise = paddle.rand([2])
        try:
            return paddle.gather(x, index) + noise + paddle.randn([1])
        except Exception:
            return noise, paddle.rand([1])

    return [f(ramp(3), paddle.to_tensor([i])) for i in (0, 9, 1)], paddle.rand([1])


def case_a_write_before_a_failure_happens_once(jit):
    @jit
    def f(total, x, index, log):
        total += 1
        log.append("before")
        picked = paddle.index_select(x, index)
        log.append("after")
        return picked

    total, log = ramp(1), []
    return [outcome(f, total, ramp(3), paddle.to_tensor([i]), log) for i in (0, 9, 1)], total, log


def case_a_write_to_a_leaf_fails_only_on_a_later_call(jit):
    @jit
    def f(total, x, log):
        total += 1
        log.append(1)
        x.scale_(2.0)
        log.append(2)
        return x + total

    total, log = ramp(1), []
    return [outcome(f, total, x, log) for x in (trainable(1) * 1, trainable(1))], total, log


def case_a_saved_tensor_is_changed_before_backward(jit):
    f = jit(lambda x, w: (x * w).sin().sum())
    results = []
    for _ in range(3):
        x, w = ramp(2), trainable(2)
        loss = f(x, w)
        x.add_(x)
        results.append((outcome(loss.backward), w.grad))
    return results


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


def case_a_hook_inside_sees_the_gradient(jit):
    seen = []

    @jit
    def f(x):
        y = x * 2
        y.register_hook(lambda grad: seen.append(grad * 1) or grad * 3)
        y.retain_grads()
        return y, (y * y).sum()

    results = []
    for _ in range(3):
        x = trainable(2)
        y, loss = f(x)
        loss.backward()
        results.append((x.grad, y.grad))
    return results, seen


def case_warnings_follow_the_filters(jit):
    @jit
    def f(x, log):
        log.append("before")
        warnings.warn("careful", RuntimeWarning, stacklevel=1)
        log.append("after")
        return x + 1

    results, log = [], []
    for action in ("always", "error", "ignore", "always"):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter(action, RuntimeWarning)
            results.append((outcome(f, ramp(1), log), [(w.lineno, str(w.message)) for w in caught]))
    return results, log


def case_gradient_mode_is_each_threads_own(jit):
    f, results = jit(lambda x: x * 2 + 1), {}

    def work(enabled):
        with paddle.set_grad_enabled(enabled):
            results[enabled] = {f(trainable(2)).stop_gradient for _ in range(30)}

    threads = [threading.Thread(target=work, args=(flag,)) for flag in (True, False)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return sorted(results.items())


def case_a_tensor_is_given_new_data_between_calls(jit):
    """whole"""
    weight = paddle.create_parameter([2], "float32")
    f = jit(lambda x: x * weight + 1)
    first = f(ramp(2))
    weight.set_value(ramp(2))
    second = f(ramp(2))
    weight.stop_gradient = True
    return first, second, f(ramp(2))


def case_a_distribution_is_sampled(jit):
    @jit
    def f(mean):
        normal = paddle.distribution.Normal(mean, mean * 0 + 1)
        sample = normal.sample([2])
        return sample, normal.log_prob(sample), paddle.multinomial(F.softmax(mean))

    return f(ramp(3)), f(ramp(3))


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
