"""Whole training steps: custom and higher gradients, clipping and optimizers."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn


def noise(*shape, trainable=False):
    values = np.random.standard_normal(shape).astype("float32")
    return paddle.to_tensor(values, stop_gradient=not trainable)


def case_straight_through_pylayer_stays_in_the_graph(jit):
    """whole"""

    class Binarise(paddle.autograd.PyLayer):
        @staticmethod
        def forward(context, x):
            return x.sign()

        @staticmethod
        def backward(context, gradient):
            return gradient

    @jit
    def vote(x):
        return (Binarise.apply(x * 2) * x).sum()

    x = noise(4, trainable=True)
    total = vote(x)
    total.backward()
    return total, x.grad.numpy()


def small_network():
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))


def case_second_derivative_through_concat(jit):
    """whole
    compiled
    """
    model = small_network()

    @jit
    def curvature(x, t):
        u = model(paddle.concat([x, t], 1))
        (slope,) = paddle.grad(u, x, create_graph=True)
        return paddle.grad(slope, x, create_graph=True)[0].square().mean()

    seen = []
    for _ in range(3):
        model.clear_gradients()
        loss = curvature(noise(5, 1, trainable=True), noise(5, 2, trainable=True))
        loss.backward()
        seen.append((loss, model[0].weight.grad.numpy()))
    return seen


def case_translated_model_differentiated_twice_from_outside(jit):
    field = jit(lambda x, t: paddle.tanh(paddle.concat([x, t], 1)))
    seen = []
    for _ in range(3):
        x = noise(5, 1, trainable=True)
        (slope,) = paddle.grad(field(x, noise(5, 1, trainable=True)), x, create_graph=True)
        seen.append(paddle.grad(slope, x, create_graph=True)[0].numpy())
    return seen


def case_step_with_clipping_and_a_schedule(jit):
    """whole
    compiled
    translations<=4
    """
    model = small_network()
    schedule = paddle.optimizer.lr.CosineAnnealingDecay(0.05, 10)
    optimizer = paddle.optimizer.AdamW(
        schedule, parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(0.1)
    )

    @jit
    def step(x, y):
        loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    losses = []
    for _ in range(8):
        losses.append(float(step(noise(6, 3), noise(6, 1))))
        schedule.step()
    state = [each.numpy() for each in optimizer.state_dict().values() if paddle.is_tensor(each)]
    return losses, state, [(p.numpy(), p.grad.numpy()) for p in model.parameters()]


def case_gradients_accumulate_between_eager_and_translated_steps(jit):
    """whole"""
    model = small_network()
    optimizer = paddle.optimizer.Momentum(0.1, parameters=model.parameters(), weight_decay=0.01)

    @jit
    def step(x, updates):
        model(x).square().mean().backward()
        if updates:
            optimizer.step()
            optimizer.clear_grad(set_to_zero=False)

    seen = []
    for number in range(9):
        if number % 4 == 0:
            model(noise(2, 3)).sum().backward()
        step(noise(4, 3), number % 3 == 2)
        seen.append(
            [(p.numpy(), None if p.grad is None else p.grad.numpy()) for p in model.parameters()]
        )
    return seen


def case_gradient_hook_added_after_the_step_was_compiled(jit):
    model = small_network()
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())

    @jit
    def step(x):
        model(x).sum().backward()
        optimizer.step()
        optimizer.clear_grad()

    for number in range(6):
        if number == 3:
            model[0].weight.register_hook(lambda gradient: gradient * 0)
        step(noise(4, 3))
    return [p.numpy() for p in model.parameters()]


def case_block_under_recompute_is_compiled(jit):
    """compiled"""
    from paddle.distributed.fleet.utils import recompute

    block = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.3), nn.GELU(), nn.Linear(8, 3))
    x = noise(4, 3, trainable=True)
    total = jit(lambda x: recompute(block, x))(x).sum()
    total.backward()
    return total, x.grad.numpy(), block[0].weight.grad.numpy()
