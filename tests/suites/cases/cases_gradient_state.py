"""What a program can see of gradient modes, leaves and hooks."""

import threading
import traceback

import numpy as np
import paddle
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


def case_a_saved_tensor_is_changed_before_backward(jit):
    f = jit(lambda x, w: (x * w).sin().sum())
    results = []
    for _ in range(3):
        x, w = ramp(2), trainable(2)
        loss = f(x, w)
        x.add_(x)
        results.append((outcome(loss.backward), w.grad))
    return results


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
