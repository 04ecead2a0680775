"""A long trace is spread over calls. Here each call has time for one look at the clock."""

import gc
import threading
import weakref

import numpy as np
import paddle
import pytest

import sot_core
from sot_core import stats, symbolic_translate
from sot_core.backends.native import pacing
from sot_core.runtime import spreading

_ENOUGH_CALLS = 40


@pytest.fixture(autouse=True)
def short_turns(fresh_translator, monkeypatch):
    monkeypatch.setattr(pacing, "time_for_tracing", lambda eager_seconds: -1)
    monkeypatch.setattr(spreading, "_FEWEST_STEPS", 0)
    with paddle.no_grad():
        yield
    sot_core.reset()


class Deep(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.layers = paddle.nn.LayerList([paddle.nn.Linear(4, 4) for _ in range(16)])
        self.first, self.last = 1.0, [1.0]

    def forward(self, x, mask=None, **options):
        x = x * self.first * options.pop("scale", 1)
        for layer in self.layers:
            x = layer(x) + x
        x = x * self.last[0]
        return x if mask is None else x * mask


def agree(translated, model, *args, **kwargs):
    found, wanted = translated(*args, **kwargs), model(*args, **kwargs)
    np.testing.assert_allclose(found.numpy(), wanted.numpy(), rtol=1e-3, atol=1e-3)


def call_until_hit(translated, model, make_arguments):
    hits = stats().cache_hits
    for number in range(_ENOUGH_CALLS):
        agree(translated, model, *make_arguments(number))
        if stats().cache_hits > hits:
            return number
    pytest.fail("the trace never ends")


def test_calls_run_eagerly_until_their_one_trace_is_over():
    translated = symbolic_translate(model := Deep())
    assert call_until_hit(translated, model, lambda _: [paddle.randn([3, 4])]) > 2
    assert (stats().translations, stats().graphs, stats().fallbacks) == (1, 1, 0)


def test_changing_sizes_give_one_graph_even_for_an_input_that_is_read_last():
    translated = symbolic_translate(model := Deep())
    call_until_hit(translated, model, lambda n: [paddle.randn([3 + n, 4]) for _ in "xm"])
    assert stats().graphs == 1


def test_calls_that_take_turns_both_get_translated():
    translated, x = symbolic_translate(model := Deep()), paddle.randn([3, 4])
    for _ in range(_ENOUGH_CALLS // 2):
        agree(translated, model, x)
        agree(translated, model, x[0])
    assert stats().graphs == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "first", 2.0),
        lambda model: setattr(model, "last", [3.0]),
        lambda model: model.layers.append(paddle.nn.Linear(4, 4)),
        lambda model: model.layers.__setitem__(15, paddle.nn.Tanh()),
        lambda model: model.layers.__delitem__(15),
    ],
)
@pytest.mark.parametrize("calls", [1, 2])
def test_a_model_may_change_while_its_trace_is_suspended(change, calls):
    translated, x = symbolic_translate(model := Deep()), paddle.randn([3, 4])
    for _ in range(calls):
        agree(translated, model, x)
    assert not stats().graphs
    change(model)
    call_until_hit(translated, model, lambda _: [x])
    assert (stats().graphs, stats().fallbacks, stats().breaks) == (1, 0, 0)


def test_a_function_may_change_the_containers_that_it_is_given():
    def run(model, batch):
        batch["seen"] = "seen" in batch
        return model(batch.pop("x"))

    translated, model, x = symbolic_translate(run), Deep(), paddle.randn([3, 4])
    for _ in range(3):
        assert paddle.allclose(translated(model, batch := {"x": x}), model(x), atol=1e-3)
        assert batch == {"seen": False} and not stats().graphs
    sot_core.wait_until_compiled()
    translated(model, batch := {"x": x})
    assert batch == {"seen": False} and stats().cache_hits == stats().graphs == 1


def test_a_trace_may_end_in_a_break():
    def run(model, x):
        y = model(x)
        return y * 2 if y.sum() > -1e30 else y

    translated, model, x = symbolic_translate(run), Deep(), paddle.randn([3, 4])
    call_until_hit(translated, run, lambda _: [model, x])
    assert stats().breaks == 1


def test_waiting_compiles_every_call_that_has_run_meanwhile():
    translated, x = symbolic_translate(model := Deep()), paddle.randn([3, 4])
    translated(x, scale=2), translated(x, x)
    assert not stats().graphs
    with paddle.enable_grad():
        sot_core.wait_until_compiled()
    assert stats().native_ops == stats().ops > 0
    agree(translated, model, x, scale=2)
    agree(translated, model, x, x)
    assert stats().cache_hits == 2


def test_a_call_that_needs_gradients_is_traced_at_once():
    with paddle.enable_grad():
        symbolic_translate(Deep())(paddle.randn([3, 4]))
    assert stats().graphs == 1


def test_an_argument_whose_end_the_program_can_see_is_not_held():
    x = paddle.randn([3, 4])
    reference = weakref.ref(x)
    symbolic_translate(Deep())(x)
    del x
    assert reference() is None and stats().graphs == 1


def test_a_model_that_is_called_no_more_is_let_go(monkeypatch):
    monkeypatch.setattr(spreading, "_SECONDS_HELD", 0.05)
    symbolic_translate(model := Deep())(paddle.randn([3, 4]))
    reference = weakref.ref(model)
    del model
    while timers := [each for each in threading.enumerate() if each.name == "sot-backlog"]:
        timers[0].join()
    gc.collect()
    assert reference() is None and not stats().graphs


@pytest.mark.once
def test_a_trace_is_finished_at_exit_for_the_next_process(run_script, tmp_path):
    script = """
        import paddle, sot_core
        from sot_core.backends.native import pacing
        pacing.time_for_tracing = lambda eager_seconds: -1
        model = paddle.nn.Sequential(*[paddle.nn.Linear(4, 4) for _ in range(40)])
        with paddle.no_grad():
            sot_core.symbolic_translate(model)(paddle.ones([2, 4]))
        print(sot_core.stats().graphs)
    """
    runs = [run_script(script, SOT_CACHE_DIR=str(tmp_path / "cache")) for _ in range(2)]
    assert [each.stdout.strip() for each in runs] == ["0", "1"], runs[0].stderr


@pytest.mark.once
def test_a_warm_up_leaves_the_code_after_a_break_in_the_cache(run_script, tmp_path):
    script = """
        import paddle, sot_core
        from sot_core.backends.native import pacing
        pacing.time_for_tracing = lambda eager_seconds: -1
        model = paddle.nn.Sequential(*[paddle.nn.Linear(4, 4) for _ in range(40)])

        @sot_core.symbolic_translate
        def serve(x):
            x = model(x)
            return model(x.tanh()) if x.sum() > -1e30 else x

        with paddle.no_grad():
            serve(paddle.ones([2, 4]))
            print(sot_core.stats().native_ops)
            sot_core.wait_until_compiled()
            serve(paddle.ones([2, 4]))
    """
    runs = [run_script(script, SOT_CACHE_DIR=str(tmp_path / "cache")) for _ in range(2)]
    assert [int(each.stdout) // 40 for each in runs] == [0, 2], runs[0].stderr
