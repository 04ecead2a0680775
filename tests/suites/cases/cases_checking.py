"""Paddle's own check for NaN and infinity, and corners that once went wrong beside it."""

import paddle
from paddle.amp import debugging


def outcome(function, x):
    try:
        return function(x)
    except RuntimeError as error:
        return "NAN or INF" in str(error)


def case_nan_check_that_is_switched_on_later(jit):
    @jit
    def score(x):
        return paddle.where(x > 0, paddle.log(x * 2), x) + 1

    negative = -paddle.ones([3])
    unchecked = [score(negative) for _ in range(2)]
    paddle.set_flags({"FLAGS_check_nan_inf": True})
    try:
        checked = [outcome(score, x) for x in (-negative, negative)]
    finally:
        paddle.set_flags({"FLAGS_check_nan_inf": False})
    return unchecked, checked, score(negative)


def case_tensor_checker_around_a_call(jit):
    ratio, zeros = jit(lambda x: (x / x).isnan().any()), paddle.zeros([3])
    unchecked = ratio(zeros)
    debugging.enable_tensor_checker(debugging.TensorCheckerConfig(enable=True))
    try:
        return unchecked, outcome(ratio, zeros)
    finally:
        debugging.disable_tensor_checker()


def case_contents_of_an_emptied_cell(jit):
    """whole"""

    @jit
    def scaled(x):
        factor = 3
        cell = (lambda: factor).__closure__[0]
        y = x * cell.cell_contents
        del cell.cell_contents
        try:
            return y, cell.cell_contents
        except ValueError as error:
            return y, str(error), getattr(cell, "other", None)

    return scaled(paddle.ones([3]))


def case_isinstance_with_ever_deeper_tuples(jit):
    """translations<=8"""

    @jit
    def search(x):
        classes = (int,)
        for _ in range(300):
            classes = (classes,)
            x = x + isinstance(1, classes)
        return x

    return search(paddle.ones([3]))
