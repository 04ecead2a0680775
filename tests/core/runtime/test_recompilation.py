import gc
import itertools
import math
import types
import warnings
import weakref

import numpy as np
import paddle
import pytest

from sot_core import allow_dynamic_shape_guard, stats, symbolic_translate
from sot_core.runtime import investment, misses

pytestmark = pytest.mark.usefixtures("fresh_translator")


@pytest.mark.once
def test_guards_need_no_paddle(run_script):
    done = run_script("import sys, sot_guards; print('paddle' in sys.modules)")
    assert done.stdout.strip() == "False", done.stderr


def test_each_dtype_gets_its_own_translation():
    translated = symbolic_translate(lambda x: x + 1)
    for dtype in ("float32", "int32", "float32"):
        x = paddle.ones([2], dtype)
        assert translated(x).dtype == x.dtype
    assert stats().translations == 2


@pytest.mark.parametrize("shape", [(2,), (1024, 1024, 2)])
def test_an_array_that_only_feeds_tensors_is_an_input(shape):
    translated = symbolic_translate(lambda array: paddle.to_tensor(array) * 2)
    array = np.ones(shape, "float32")
    for _ in range(3):
        np.testing.assert_array_equal(translated(array).numpy(), array * 2)
        array += 1
    assert (stats().translations, stats().fallbacks) == (1, 0)


def test_an_array_that_steers_the_program_is_guarded_exactly():
    def function(x, array):
        return x * len(array) + (1 if array[0] > 0 else -1), str(array.dtype)

    translated, x, array = symbolic_translate(function), paddle.ones([1]), np.array([1.0, 1.0])
    for other in (array, array[:1], array.astype("int32"), np.array([np.nan, 1.0]), array):
        assert translated(x, other) == function(x, other)
    array[0] = -1
    assert translated(x, array) == function(x, array)


def test_sizes_that_change_become_symbols():
    def function(x):
        rows = x.shape[0]
        return paddle.nn.functional.pad(x.reshape([rows * 2, -1]), [0, rows, 0, 0]) / rows

    translated = symbolic_translate(function, wait=True)
    for rows in range(2, 30):
        x = paddle.randn([rows, 4])
        assert paddle.allclose(translated(x), function(x))
    assert stats().translations <= 2
    assert stats().breaks + stats().fallbacks + stats().demotions == 0


def test_dynamic_shapes_can_be_switched_off():
    translated = symbolic_translate(lambda x: x + 1)
    with allow_dynamic_shape_guard(False):
        for rows in range(2, 6):
            translated(paddle.ones([rows]))
    assert stats().translations == 4


def test_a_symbolic_int_mixes_with_floats_from_either_side():
    def function(n):
        return math.sin(n * 0.5), 0.5 * n, 7.5 // n, 2.0**n, n < 2.5, n / 2

    translated = symbolic_translate(function)
    with allow_dynamic_shape_guard(True):
        for n in range(1, 30):
            assert repr(translated(n)) == repr(function(n))
    assert stats().translations <= 5


def test_a_float_that_changes_every_step_does_not_recompile():
    translated, x = symbolic_translate(lambda x, rate: x * rate + 1, wait=True), paddle.ones([4])
    for step in range(50):
        assert paddle.allclose(translated(x, 0.99**step), x * 0.99**step + 1)
    assert stats().translations <= 2


def test_the_cache_keeps_no_model_alive():
    model = paddle.nn.Linear(4, 4)
    symbolic_translate(lambda layer, x: layer(x), wait=True)(model, paddle.ones([1, 4]))
    watched = weakref.ref(model), weakref.ref(model.weight)
    del model
    gc.collect()
    assert [reference() for reference in watched] == [None, None]


@pytest.mark.once
def test_the_log_says_which_guard_failed(run_script):
    source = """
        import paddle, sot_core
        scale = sot_core.symbolic_translate(lambda x, mode: x.mean() if mode == "mean" else x.sum())
        for mode in ("mean", "mean", "sum"):
            scale(paddle.ones([1]), mode)
    """
    log = run_script(source, SOT_LOG_LEVEL="2").stderr
    assert "[Cache] Cache hit" in log
    miss = log[log.index("[Cache] Cache miss") :]
    assert "mode == 'mean'" in miss
    assert "'sum'" in miss


@pytest.fixture
def slow_translator(monkeypatch):
    """Each translation takes ten seconds, and each run one."""
    for module, seconds in ((misses, 10), (investment, 1)):
        clock = types.SimpleNamespace(thread_time=itertools.count(0, seconds).__next__)
        monkeypatch.setattr(module, "time", clock)


def unrolled(x):
    for _ in range(x.shape[0]):
        x = x + 1
    return x


@pytest.mark.once
@pytest.mark.usefixtures("slow_translator")
def test_translating_stops_while_it_does_not_pay_and_says_why():
    function = symbolic_translate(unrolled, backend="replay")
    line = unrolled.__code__.co_firstlineno + 1
    with pytest.warns(UserWarning, match=rf"more time.*py:{line} needs x.shape\[0\]") as warned:
        for rows in range(2, 30):
            assert function(paddle.zeros([rows])).tolist() == [rows] * rows
    assert (stats().translations, stats().fallbacks, len(warned)) == (4, 1, 1)
    for rows in [2] * 60 + [50]:
        function(paddle.zeros([rows]))
    assert stats().translations == 5
    for _ in range(200):
        function(paddle.zeros([60]))
    assert stats().translations == 6


@pytest.mark.once
@pytest.mark.usefixtures("slow_translator")
def test_a_slow_warm_up_is_no_reason_to_stop():
    function = symbolic_translate(lambda x, flag: x + flag, backend="replay")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for flag, dtype, *shape in itertools.product(
            (True, False), ("float32", "float64"), (1, 5, 7), (9, 1, 3, 4)
        ):
            function(paddle.ones(shape, dtype), flag)
    assert stats().translations > 8
    assert stats().fallbacks == 0


def test_the_length_of_a_prompt_is_a_symbol_in_its_cache_at_once():
    @symbolic_translate(backend="replay")
    def decode(tokens, cache):
        return tokens + 1 if cache is None else paddle.concat([cache, tokens + 1])

    cache = decode(paddle.ones([5, 3]), None)
    for _ in range(4):
        cache = decode(paddle.ones([1, 3]), cache)
    assert (cache.shape, stats().translations) == ([9, 3], 2)


@pytest.mark.once
@pytest.mark.slow
def test_a_restart_knows_which_sizes_change(run_script, tmp_path):
    source = """
        import paddle, sot_core

        def deep(x):
            for _ in range(8):
                x = x.sin() * 2
            return x

        for rows in (3, 4, 5):
            x = paddle.randn([rows, 7])
            y = sot_core.symbolic_translate(deep, wait=True)(x)
            assert paddle.allclose(y, deep(x), atol=1e-3)
        print(sot_core.stats().translations)
    """
    runs = [run_script(source, SOT_CACHE_DIR=str(tmp_path / "cache")) for _ in range(2)]
    assert [each.stdout.strip() for each in runs] == ["2", "1"], runs[0].stderr


def test_a_large_translation_leaves_no_work_for_the_cycle_collector(run_script):
    done = run_script("""
        import gc, paddle, sot_core
        layers = [paddle.nn.TransformerEncoderLayer(8, 2, 8) for _ in range(6)]
        fast = sot_core.symbolic_translate(paddle.nn.Sequential(*layers), "replay")
        gc.collect()
        gc.set_threshold(10**6)
        fast(paddle.ones([1, 2, 8]))
        young, garbage = len(gc.get_objects(0)), gc.collect()
        gc.freeze()
        fast(paddle.ones([1, 3, 8]))
        print(young < 3000, garbage < 1000, gc.get_freeze_count() > 10**4, gc.isenabled())
    """)
    assert done.stdout.split() == ["True"] * 4, done.stderr
