"""Calls of the standard library and of NumPy that need no graph break, and no new translation."""

import errno
import functools
import logging
import math
import warnings

import numpy as np
import paddle


def wave(*shape):
    return paddle.to_tensor(np.sin(np.arange(1, np.prod(shape) + 1)).reshape(shape), "float32")


def case_memoised_helper_of_numbers(jit):
    """whole"""

    @functools.lru_cache(maxsize=8)
    def gain(width, *, base):
        return base / math.sqrt(width)

    scaled = jit(lambda x: x.tanh() * gain(x.shape[-1], base=2))
    return [scaled(wave(2, 4)) for _ in range(3)]


def case_memoised_method_that_was_called_before(jit):
    """whole"""

    class Table:
        @functools.cache  # noqa: B019
        def positions(self, length):
            print("made", length)
            return paddle.arange(length, dtype="float32")

    table = Table()
    for length in range(2, 6):
        table.positions(length)
    shifted = jit(lambda x: x + table.positions(x.shape[0]))
    return [shifted(wave(length)) for length in range(2, 6)]


def case_memoised_helper_with_effects_runs_once_in_its_turn(jit):
    """translations<=8"""
    log = []

    @functools.lru_cache(maxsize=2)
    def noise(length):
        log.append(length)
        return paddle.rand([length])

    @jit
    def shifted(x):
        log.append("before")
        return x + paddle.rand([1]) + noise(x.shape[0])

    return [shifted(wave(length)) for length in (2, 2, 3, 2, 4, 5, 2, 6, 6, 7, 8, 9)], log


def case_memoised_result_stays_until_it_is_cleared(jit):
    settings = {"gain": 2}
    gain = functools.cache(lambda: settings["gain"])
    scaled = jit(lambda x: x * gain())
    first = scaled(wave(2))
    settings["gain"] = 3
    stale = scaled(wave(2))
    gain.cache_clear()
    return first, stale, scaled(wave(2)), scaled(wave(2))


def case_memoised_helper_sees_an_earlier_write(jit):
    settings = {"gain": 2}
    gain = functools.cache(lambda: settings["gain"])

    @jit
    def scaled(x):
        settings["gain"] = 5
        return x * gain()

    return scaled(wave(2)), scaled(wave(2))


def case_logger_that_is_switched_off(jit):
    """whole"""
    logging.getLogger("encoder.inner").setLevel(logging.ERROR)

    @jit
    def encode(x):
        logger = logging.getLogger("encoder.inner")
        logger.debug("halfway %s", x.shape)
        logging.LoggerAdapter(logger, {}).info("still")
        return x.tanh() * (logging.getLogger() is logging.root)

    return [encode(wave(3)) for _ in range(2)]


def case_logger_that_is_switched_on_later(jit):
    heard = []

    @jit
    def encode(x):
        logging.getLogger("decoder.late").info("heard")
        return x.tanh()

    encode(wave(3)), encode(wave(3))
    logger, handler = logging.getLogger("decoder.late"), logging.Handler()
    handler.emit = lambda record: heard.append(record.msg)
    logger.addHandler(handler), logger.setLevel(logging.INFO)
    try:
        return encode(wave(3)), heard
    finally:
        logger.removeHandler(handler), logger.setLevel(logging.NOTSET)


def case_numpy_arithmetic_on_changing_sizes(jit):
    """whole
    translations<=2
    """

    @jit
    def pooled(x):
        rows = x.shape[0]
        half = int(np.ceil(rows / 2))
        scale = 1 / np.sqrt(rows) + np.log(np.prod(x.shape))
        return x[:half].sum(axis=0) * scale if scale > 0 else x, scale, np.maximum(rows, 5)

    return [pooled(wave(rows, 3)) for rows in range(5, 12)]


def case_numpy_array_of_a_changing_size(jit):
    """whole
    translations<=2
    """

    @jit
    def ramp(x):
        steps = np.arange(x.shape[0], dtype="float32")
        return x * paddle.to_tensor(np.cos(steps / 3))

    return [ramp(wave(rows)) for rows in range(4, 10)]


def case_numpy_on_changing_arrays(jit):
    """whole
    translations<=4
    """

    @jit
    def shift(x, base, offset):
        total, again = np.add(base, offset), np.add(base, offset)
        return x * 2 + paddle.to_tensor(total[::-1] * 2), total, again, base[1:]

    results = []
    for n in range(8):
        base = np.arange(n, n + 2, dtype="float32")
        y, total, again, view = shift(wave(2), base, np.ones(2, "float32"))
        total[0] = view[0] = -1
        results.append((y, total, again, base))
    return results


def case_numpy_warns_of_a_later_size(jit):
    logged = jit(lambda x: x + float(np.isfinite(np.log(6 - x.shape[0]))))
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        results = [logged(wave(rows)) for rows in (2, 3, 4, 6, 5, 6)]
    return results, [str(each.message) for each in heard if each.category is RuntimeWarning]


def case_exceptions_that_take_their_arguments_apart(jit):
    """whole"""

    @jit
    def prepare(x):
        try:
            raise OSError(errno.ENOENT, "gone", "weights.bin")
        except FileNotFoundError as error:
            missing = error
        syntax = SyntaxError("bad", ("model.py", 3, 1, "x ="))
        text = UnicodeDecodeError("utf-8", b"\xff", 0, 1, "why")
        return x * syntax.lineno + text.end + missing.errno, missing, syntax, text, str(text)

    y, *errors = prepare(wave(3))
    return y, errors, list(map(str, errors)), errors[0].filename


def case_the_text_of_a_unicode_error_follows_its_fields(jit):
    @jit
    def describe(x):
        changed = UnicodeDecodeError("utf-8", b"\xff", 0, 1, "why")
        changed.reason = "because"
        return x + 1, str(changed), str(UnicodeEncodeError.__new__(UnicodeEncodeError))

    return describe(wave(3))


def doubler(jit):
    @jit
    def doublings(x, limit):
        if x.sum() > limit:
            return x * 0
        return 1 + doublings(x + 1, limit)

    return doublings


def case_recursion_with_a_break_at_every_depth(jit):
    """translations<=8"""
    doublings = doubler(jit)
    return doublings(paddle.full([1], 19.0), 20), doublings(paddle.zeros([1]), 20)


def case_recursion_with_a_break_goes_deep(jit):
    return doubler(jit)(paddle.zeros([1]), 400)


def case_tree_walk_with_a_break_at_every_node(jit):
    """translations<=16"""

    def walk(x, depth):
        if x.sum() < 1:
            return x
        return walk(x / 2, depth) + walk(x / 3, depth)

    return jit(walk)(paddle.full([1], 200.0), None)


def case_numpy_product_of_sizes_in_a_shape(jit):
    """whole
    translations<=2
    """
    flattened = jit(lambda x: x.reshape([-1, np.prod(x.shape[1:])]) * 2)
    return [flattened(wave(2, rows, 3)) for rows in range(4, 9)]
