import logging

import paddle
import pytest

import sot_core
from sot_core import events, reasons, stats, symbolic_translate
from sot_core.runtime import logs
from sot_core.tracer import budgets
from sot_core.tracer.registry import handles

pytestmark = pytest.mark.usefixtures("fresh_translator")

ONE = paddle.ones([1])


def replayed(function, **options):
    return symbolic_translate(function, backend="replay", **options)


@pytest.mark.parametrize(
    ("variable", "value", "choice"),
    [
        ("STRICT_MODE", "maybe", "on/off"),
        ("SOT_ALLOW_DYNAMIC_SHAPE", "2", "yes/no"),
        ("SOT_LOG_LEVEL", "loud", "0, 1, 2"),
        ("SOT_COLLECT_INFO", "graphs", "subgraph_info"),
    ],
)
def test_a_bad_setting_names_the_variable_and_the_choices(variable, value, choice, monkeypatch):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=f"{variable}.*{choice}.*{value}"):
        replayed(lambda x: x + 1)(ONE)


@pytest.mark.parametrize("option", [{"dynamic": "yes"}, {"wait": 1.0}, {"full_graph": None}])
def test_a_bad_option_names_the_choices(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be one of .*True, False"):
        symbolic_translate(abs, **option)


@pytest.mark.parametrize(
    ("level", "shown", "hidden"),
    [("1", "[Break]", "[Cache]"), ("2", "[Cache] Cache hit", "[SIR]"), ("3", "paddle.sin(", "\0")],
)
def test_each_log_level_adds_to_the_last(level, shown, hidden, monkeypatch, capsys):
    monkeypatch.setattr(logging.getLogger("sot_core"), "handlers", [])
    with monkeypatch.context() as patch:
        patch.setenv("SOT_LOG_LEVEL", level)
        translated = replayed(lambda x: paddle.sin(x).item())
        translated(ONE), translated(ONE)
    logs.refresh()
    log = capsys.readouterr().err
    assert shown in log
    assert hidden not in log


@pytest.mark.parametrize(("dynamic", "translations"), [(True, 1), (None, 2), (False, 4)])
def test_dynamic_decides_when_sizes_become_symbols(dynamic, translations):
    translated = replayed(lambda x: x.sum() * x.shape[0], dynamic=dynamic)
    assert [translated(paddle.ones([n])).item() for n in (2, 3, 4, 5)] == [4, 9, 16, 25]
    assert stats().translations == translations


def test_past_the_limit_one_warning_names_the_guard(monkeypatch):
    monkeypatch.setattr(budgets, "TRANSLATIONS", 3)
    translated = replayed(lambda x, name: x * len(name))
    with pytest.warns(UserWarning, match="name == ") as caught:
        assert [translated(ONE, "a" * n).item() for n in range(8)] == list(range(8))
    assert (len(caught), stats().translations, stats().fallbacks) == (1, 3, 1)


def counts(x, rounds):
    total = 0
    for index in range(rounds):
        total += index
    return x + total


def descends(x, depth):
    return descends(x + 1, depth - 1) if depth else x


def lengthens(x, rounds):
    for _ in range(rounds):
        x = x + 1
    return x


@pytest.mark.parametrize(
    ("budget", "function", "words"),
    [
        ("LOOP_ROUNDS", counts, "rounds"),
        ("STEPS", counts, "instructions"),
        ("IDLE_STEPS", counts, "no tensor work"),
        ("CALL_DEPTH", descends, "deep"),
        ("STATEMENTS", lengthens, "statements"),
        ("IDLE_SEGMENTS", lambda x, n: x + len([paddle.seed(0) for _ in range(n)]), "in a row"),
    ],
)
def test_past_a_budget_cpython_takes_over_and_says_why(budget, function, words, monkeypatch):
    monkeypatch.setattr(budgets, budget, 20)
    seen = []
    with sot_core.listen(seen.append):
        assert replayed(function)(ONE, 50).item() == function(ONE, 50).item()
    [message] = [event.message for event in seen if isinstance(event, events.FellBack)]
    assert words in message


@pytest.mark.parametrize("limit", range(40, 52))
def test_an_idle_caller_is_handed_over_wherever_its_budget_ends(limit, monkeypatch):
    def function(x):
        x = x * 2
        for _ in range(50):
            (lambda: None)()
        return x + 1

    monkeypatch.setattr(budgets, "IDLE_STEPS", limit)
    assert replayed(function)(ONE).item() == 3
    assert (stats().translations, stats().ops, stats().fallbacks) == (1, 1, 1)


@pytest.mark.once
def test_ten_million_rounds_do_not_hang_under_a_cap_on_time_and_memory(run_script):
    done = run_script("""
        import resource, paddle, sot_core
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, used + 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
        def counts(x):
            total = 0
            for index in range(10_000_000):
                total += index & 1
            return x + total
        result = sot_core.symbolic_translate(counts)(paddle.zeros([1]))
        sot_core.wait_until_compiled()  # Finishes the trace, which the call has only begun.
        print(result.item(), sot_core.stats().fallbacks)
    """)
    assert done.stdout.split() == ["5000000.0", "1"], done.stderr


def test_a_fault_of_ours_is_a_counted_fallback():
    def helper(x):
        return x * 2

    @handles(helper)
    def faulty(t, x):
        raise KeyError("our own mistake")

    def callee(x):
        return helper(x + 1) + 1

    seen = []
    with sot_core.listen(seen.append):
        assert replayed(lambda x: callee(x) * 10)(ONE).item() == 50
    [broke] = [event for event in seen if isinstance(event, events.Broke)]
    assert isinstance(broke.reason, reasons.OtherInlineCallBreak)
    assert "our own mistake" in str(broke.reason)
    assert (stats().fallbacks, stats().ops) == (1, 2)


def peeks():
    return eval("1")


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.item(), reasons.DataDependencyOperationBreak),
        (lambda x: paddle.nonzero(x).shape, reasons.DataDependencyDynamicShapeBreak),
        (lambda x: x.grad_fn, reasons.DygraphInconsistentWithStaticBreak),
        (lambda x: paddle.seed(1), reasons.UnsupportedPaddleAPIBreak),
        (lambda x: print(), reasons.SideEffectBreak),
        (lambda x: __import__("time").time(), reasons.BuiltinFunctionBreak),
        (lambda x: (x for _ in "ab"), reasons.UnsupportedIteratorBreak),
        (lambda x: paddle.nn.functional.softmax(x, x.argmax()), reasons.InferMetaBreak),
        (lambda x: peeks(), reasons.FallbackInlineCallBreak),
    ],
)
def test_each_reason_is_raised_where_it_applies(function, reason):
    with pytest.raises(sot_core.BreakGraphError, match="Hint") as caught:
        replayed(function, full_graph=True)(ONE)
    assert type(caught.value.reason) is reason
    assert caught.value.reason.location.filename == __file__


def test_with_full_graph_the_users_own_error_comes_first():
    with pytest.raises(ValueError, match="InvalidArgument"):
        replayed(lambda x: x @ paddle.ones([3, 3]), full_graph=True)(ONE)


def test_an_allowed_function_is_one_statement():
    @sot_core.allow_in_graph
    def through_numpy(x):
        return paddle.to_tensor(x.numpy() * 3)

    translated = replayed(lambda x: through_numpy(through_numpy(x) + 1), full_graph=True)
    assert [translated(ONE * n).item() for n in (1, 2)] == [12, 21]
    assert (stats().graphs, stats().ops) == (1, 3)


def test_an_allowed_function_sees_what_was_set_before_its_call():
    state = {"scale": 1}
    scale = sot_core.allow_in_graph(lambda x: x * state["scale"])

    def twice(x):
        first = scale(x)
        state["scale"] += 1
        return first + scale(x)

    translated = replayed(twice, full_graph=True)
    assert [translated(ONE).item() for _ in range(3)] == [3, 5, 7]


def test_a_backend_is_found_by_name_and_demoted_if_it_disagrees():
    sot_core.register_backend("off_by_one", lambda graph, _: lambda x: [graph.replay(x)[0] + 1])
    translated = symbolic_translate(lambda x: x * 2, backend="off_by_one")
    with pytest.warns(UserWarning, match="disagreed"):
        assert [translated(ONE).item() for _ in range(2)] == [2, 2]
    assert stats().demotions == 1
    with sot_core.strict_mode_guard(True), pytest.raises(sot_core.InnerError):
        symbolic_translate(lambda x: x * 3, backend="off_by_one")(ONE)


def test_a_backend_is_found_through_an_entry_point(tmp_path, monkeypatch):
    info = tmp_path / "plugin-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[sot_core.backends]\nplugged = plugged_in:backend\n")
    (tmp_path / "plugged_in.py").write_text(
        "seen = []\ndef backend(graph, inputs):\n    seen.append(graph)\n    return graph.replay\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert symbolic_translate(lambda x: x + 1, backend="plugged")(ONE).item() == 2
    assert len(__import__("plugged_in").seen) == 1
