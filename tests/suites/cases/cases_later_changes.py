"""What changes after a first call has been captured, compiled and checked."""

import collections
import random
import sys

import numpy as np
import paddle
from paddle import nn
from paddle.autograd import PyLayer


def noise(*shape, trainable=False, dtype="float32"):
    values = np.random.standard_normal(shape).astype(dtype)
    return paddle.to_tensor(values, stop_gradient=not trainable)


def gradients(function, between=lambda round, x: None, rounds=3):
    """Of ``function``, with ``between`` called after each forward pass."""
    seen = []
    for round in range(rounds):
        x = noise(3, trainable=True)
        total = function(x * (1 + 4 * round)).sum()
        between(round, x)
        total.backward()
        seen.append(x.grad.numpy())
    return seen


def case_caller_differentiates_a_returned_derivative(jit):
    # No cache has seen this constant, so the code is checked here.
    unseen = 1 + random.SystemRandom().random() * 1e-9

    @jit
    def slope(x):
        return paddle.grad((x * x * x.tanh()).sum() * unseen, x, create_graph=True)[0]

    points = [noise(4, trainable=True, dtype="float64") for _ in range(3)]
    return [paddle.grad(slope(x).sum(), x)[0].numpy() for x in points]


def scaling_by(factor):
    class Scale(PyLayer):
        @staticmethod
        def forward(context, x, *held):
            context.held = held
            return x.clone()

        @staticmethod
        def backward(context, seed):
            return (
                seed * factor(*context.held),
                *[None] * sum(map(paddle.is_tensor, context.held)),
            )

    return Scale.apply


def case_custom_backward_reads_what_is_replaced_after_forward(jit):
    class Settings:
        weights, switch, names, table = paddle.ones([3]), None, [], {}

    def change(round, x):
        Settings.weights, Settings.switch = noise(3), round or None
        Settings.names.append("a")
        Settings.table[round] = 0

    readers = (
        lambda: Settings.weights,
        lambda: 1 if Settings.switch is None else 2,
        lambda: len(Settings.names),
        lambda: 1 + (1 in Settings.table),
    )
    seen = []
    for reader in readers:
        Settings.switch, Settings.table, scale = None, {}, scaling_by(reader)
        seen += gradients(jit(lambda x: scale(x.sin()) * Settings.weights), change)  # noqa: B023
    return seen


def case_custom_backward_asks_whether_it_is_recorded(jit):
    scale = scaling_by(lambda: 3 if paddle.is_grad_enabled() else 0.5)
    return gradients(jit(lambda x: scale(x.sin()).square()))


def case_tensor_on_the_context_changes_before_backward(jit):
    scale, gate, made = scaling_by(lambda gate: gate), paddle.ones([3]), []

    def returned(x):
        made.append(x.detach().cos())
        return scale(x, made[-1]).square()

    return [
        gradients(jit(lambda x: scale(x, gate).square()), lambda round, x: gate.scale_(0.5)),
        gradients(jit(returned), lambda round, x: made[-1].scale_(round)),
    ]


def case_list_on_the_context_is_filled_after_apply(jit):
    scale = scaling_by(len)

    def forward(x):
        y = scale(x.sin(), later := [0])
        later.append(1)
        return y.square()

    return gradients(jit(forward))


def case_layer_behind_a_withheld_gradient_gets_zeros(jit):
    scale, gain = scaling_by(lambda other: 2), nn.Linear(3, 3)
    return gradients(jit(lambda x: scale(x.sin(), gain(x.detach())))), gain.weight.grad


def case_custom_backward_that_reads_its_result_has_every_derivative(jit):
    class Exp(PyLayer):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(y := x.exp())
            return y

        @staticmethod
        def backward(context, seed):
            return seed * context.saved_tensor()[0]

    x = noise(3, trainable=True)
    total = jit(lambda x: Exp.apply(x * 0.5).sum())(x)
    return paddle.grad(total, x, create_graph=True)


def case_sizes_and_axes_come_in_tensors(jit):
    calls = (
        lambda x, n: paddle.histogram(x, n),
        lambda x, n: paddle.histogram(x, bins=n.reshape([1, 1])),
        lambda x, n: paddle.vander(x[0, 0], n),
        lambda x, n: paddle.combinations(x[0, 0], n),
        lambda x, n: paddle.median(x, n),
        lambda x, n: paddle.nansum(x, n),
        lambda x, n: paddle.mode(x, n)[0],
        lambda x, n: paddle.diag_embed(x, n),
    )
    seen = []
    for call in calls:
        shape_of = jit(lambda x, n: list(call(x + 1, n).shape))  # noqa: B023
        for n in (1, 1, 2):
            try:
                seen.append(shape_of(noise(2, 3, 4), paddle.to_tensor(n)))
            except (TypeError, ValueError, AssertionError):
                seen.append("refused")
    return seen


def case_strided_view_of_a_weight_follows_its_update(jit):
    model = nn.Linear(8, 8)
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    whole = model.weight.detach()

    @jit
    def step(x, view):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
        return view * 2

    views = whole[:, :4], whole.T, whole[5:, ::2]
    return [step(noise(2, 8), view) for view in views for _ in range(3)]


def case_sets_keep_their_order(jit):
    """whole"""

    @jit
    def orders(x, left, right, known):
        grown = set()
        for key in left:
            grown.add(key)
        made = [
            *(left.keys() & right.keys(), left.keys() | right.keys(), left.keys() - right.keys()),
            *(left.keys() ^ known, list(right) & left.keys(), known | grown, known.copy()),
            *(grown, frozenset(grown), known - {2}),
        ]
        return x + 1, [list(each) for each in made], made

    seen = []
    for size in (3, 5, 7, 22):
        left, right, known = (random.sample(range(2, 400, 8), size + more) for more in (1, 0, 9))
        known = set(known)
        known.difference_update(list(known)[:7])
        right = dict.fromkeys([*right[:1], *left[:0:-1]])
        _, inside, made = orders(noise(2), dict.fromkeys(left), right, known)
        seen += [inside, [list(each) for each in made]]
    return seen


def case_set_changes_after_another_is_made_of_it(jit):
    @jit
    def unseen(x, seen, names):
        new = set(names) - seen
        seen |= new
        return x * len(new), new

    seen = {1}
    return [unseen(noise(2), seen, names) for names in ([1, 2], [2, 3, 4])], seen


def case_bases_are_replaced(jit):
    class Root:
        pass

    class Small(Root):
        def size(self):
            return 2

    class Large(Root):
        def size(self):
            return 5

    class Model(Small):
        def size(self):
            return super().size()

    calls = jit(lambda x, m: x * isinstance(m, Large)), jit(lambda x, m: x * m.size())
    before = [call(noise(2), Model()) for call in calls]
    Model.__bases__ = (Large,)
    return before, [call(noise(2), Model()) for call in calls]


def case_code_that_could_tell_a_rebuilt_object(jit):
    def hidden_order(x):
        queue = collections.OrderedDict(a=1, b=2)
        queue.move_to_end("a")
        return x + 1, list(dict.keys(queue))

    def size(x):
        table = dict.fromkeys(range(40))
        for key in range(39):
            del table[key]
        return x + 1, sys.getsizeof(table)

    def one_dict(x):
        first = locals()
        return x + 1, first is locals()

    return [jit(each)(noise(2)) for each in (hidden_order, size, one_dict, lambda x: x + 1)]
