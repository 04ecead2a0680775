"""What has happened, and what has not, when an operator fails or a warning is raised."""

import traceback
import warnings

import numpy as np
import paddle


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
