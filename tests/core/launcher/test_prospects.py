"""Under ``--all``, code is translated only once the job is long enough to earn that back."""

import sys

import paddle
import pytest

from sot_core import stats, symbolic_translate
from sot_core.launcher import prospects
from sot_core.runtime.investment import Trial

MODEL = [(200, 200)] * 10


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SOT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(prospects, "_prospects", {})


def first_due_round(prospect, rounds, seconds=0.01):
    for number in rounds:
        prospect.spent += seconds
        if prospect.is_due([sys._getframe()]):
            return number
    return None


def unknown(count):
    number = 0
    while (number := number + 1) <= count:
        yield number


def test_a_short_loop_stays_eager_and_a_long_one_is_translated_at_once():
    assert first_due_round(prospects.Prospect("short", MODEL), range(80)) is None
    assert first_due_round(prospects.Prospect("long", MODEL), range(1000)) == 1


def test_a_step_with_many_derivatives_needs_a_longer_job():
    assert first_due_round(prospects.Prospect("step", MODEL, 100), range(1000)) is None
    assert first_due_round(prospects.Prospect("step", MODEL, 100), range(3000)) == 1


def test_a_loop_of_unknown_length_waits_until_the_cost_is_a_small_share():
    assert 200 < first_due_round(prospects.Prospect("step", MODEL), unknown(1000)) < 300


def test_a_loop_that_is_just_too_short_is_not_translated_near_its_end():
    assert first_due_round(prospects.Prospect("step", MODEL), range(240)) is None


def test_a_tryout_of_a_small_model_does_not_wait():
    assert first_due_round(prospects.Prospect("loop", MODEL), range(30), 0.002) == 1
    assert first_due_round(prospects.Prospect("while", MODEL), unknown(30), 0.002) == 1
    assert prospects.Prospect("one call", MODEL).is_due([], may_run_once=True)
    assert not prospects.Prospect("large", MODEL * 7).is_due([], may_run_once=True)


def test_a_librarys_tiny_job_is_no_tryout():
    library = {"__name__": "solver", "sys": sys}
    exec(compile("frame = sys._getframe()", "/env/site-packages/solver.py", "exec"), library)
    assert not prospects.Prospect("call", MODEL).is_due([library["frame"]], may_run_once=True)
    assert prospects.Prospect("call", MODEL).is_due([sys._getframe()], may_run_once=True)


def test_short_runs_add_up_and_a_run_that_has_translated_spares_the_next_its_wait():
    runs = 0
    while first_due_round(prospect := prospects.Prospect("step", MODEL), unknown(100)) is None:
        prospect.end_run()
        runs += 1
    assert runs == 3
    prospect.begin_trial()
    assert prospects.Prospect("step", MODEL).is_due([])
    assert not prospects.Prospect("step", [(300, 300)] * 10).is_due([])


def test_runs_too_short_to_gain_from_a_kept_translation_never_add_up():
    for _ in range(50):
        prospect = prospects.Prospect("step", MODEL)
        assert first_due_round(prospect, unknown(10)) is None
        prospect.end_run()


def test_what_has_not_paid_is_tried_again_only_by_a_far_longer_run():
    trial = prospects.Prospect("step", MODEL).begin_trial()
    while not trial.is_lost:
        trial.charge(1.0, 100, is_repeat=True)
    assert first_due_round(prospects.Prospect("step", MODEL), range(500)) is None
    assert first_due_round(prospects.Prospect("step", MODEL), range(10_000)) == 1


@pytest.mark.usefixtures("fresh_translator")
def test_a_trial_without_funds_leaves_what_follows_a_break_to_cpython():
    def breaking(x):
        return x * (x + 1).item() * (x + 2).item()

    trial, x = Trial(), paddle.ones([1])
    trial.funds = -100
    assert trial.run(symbolic_translate(breaking), breaking, (x,)).item() == 6
    assert stats().translations == 1


TRAINING = """
    import sys, paddle, sot_core
    from sot_core.runtime import _hook

    net = paddle.nn.Sequential(*[paddle.nn.Linear(8, 8) for _ in range(33)])
    optimizer = paddle.optimizer.SGD(0.01, parameters=net.parameters())

    def train(rounds):
        for number in range(rounds):
            net(paddle.ones([2, 8])).square().mean().backward()
            optimizer.step()
            optimizer.clear_grad()
            if sot_core.stats().cache_hits or number == 20_000:
                break
        print(bool(sot_core.stats().ops), _hook.is_installed())

    train(10)
    train(10**8)
"""


@pytest.mark.once
def test_the_launcher_leaves_a_short_job_alone_and_translates_a_long_one(run_script):
    done = run_script(TRAINING, "-m", "sot_core", "--all")
    assert done.stdout.split() == ["False", "False", "True", "False"], done.stderr


REPEATED = """
    import paddle, sot_core
    from sot_core.launcher import prospects

    prospects._TRYOUT_PARAMETERS, prospects._LEAST_RUN = 0, 0
    prospects._SHARE = 1e6 if {is_due} else 0
    net = paddle.nn.Sequential(paddle.nn.Linear(8, 8), paddle.nn.Tanh())
    with paddle.no_grad():
        for _ in range(8):
            net(paddle.ones([2, 8]))
    print(sot_core.stats().translations, sot_core.stats().native_ops)
"""


@pytest.mark.once
def test_a_repeated_job_that_ends_before_its_build_leaves_the_code_to_its_next_run(run_script):
    def counts(is_due):
        done = run_script(REPEATED.format(is_due=is_due), "-m", "sot_core", "--all")
        return [*map(int, done.stdout.split())]

    assert counts(is_due=False) == [0, 0]
    assert counts(is_due=True)[0] == 1
    assert counts(is_due=True) == [1, 2]
