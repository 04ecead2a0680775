import dataclasses
import gc
import json
import types
import weakref
from functools import partial
from pathlib import Path

import paddle
import pytest

import sot_psdb as psdb
from sot_core import allow_in_graph, disable, reasons, symbolic_translate
from sot_psdb import rehearsals, stopwatch, timers

SAMPLES = Path(__file__).parent / "samples"


def clamp(x):
    if x.max() > 100:
        x = x / 2
    return x


def troubled(x, mode):
    psdb.breakgraph()
    for _ in range(5):
        x = clamp(x + 1)
    return gives_up(x.mean() if mode == "mean" else x.sum())


def gives_up(x):
    psdb.fallback()
    return x


@pytest.fixture
def report():
    explained = psdb.explain(troubled, "replay")
    explained(paddle.ones([2]), "mean")
    return explained(paddle.ones([2]), "sum")


def test_the_break_that_runs_most_comes_first_with_its_chain(report):
    first = report.breaks[0]
    assert [each.runs for each in report.breaks] == [10, 2, 2]
    assert (first.filename, first.lineno) == (__file__, clamp.__code__.co_firstlineno + 1)
    assert isinstance(first.reason.root, reasons.DataDependencyControlFlowBreak)
    assert [call.name for call in first.reason.chain] == ["troubled", "clamp"]
    text = str(report)
    for part in ("if x.max() > 100:", "in troubled", "Hint: paddle.where", "10 runs"):
        assert part in text
    assert text.index("x.max() > 100") < text.index("psdb.breakgraph()")


def test_fallbacks_and_recompiles_say_why(report):
    [fallback], [recompile] = report.fallbacks, report.recompiles
    assert (fallback.name, fallback.runs) == ("gives_up", 2)
    assert "psdb.fallback()" in fallback.message
    assert "mode == 'mean'" in recompile.guards[0]
    assert "'sum'" in recompile.guards[0]
    assert recompile.guards[0] in str(report)
    assert report.result.item() == 12


def test_graphs_and_replayed_operators_are_ordered_by_their_time(report):
    for found in (report.graphs, report.replayed):
        seconds = [each.seconds for each in found]
        assert seconds == sorted(seconds, reverse=True)
        assert min(seconds) > 0
    [maximum] = [each for each in report.replayed if each.name == "paddle.max"]
    assert maximum.runs == 10
    assert "replay" in maximum.reason


def test_a_function_that_is_cached_already_is_explained_in_full():
    function = symbolic_translate(clamp, backend="replay")
    function(x := paddle.ones([2]))
    for _ in range(2):
        report = psdb.explain(function)(x)
        assert (len(report.graphs), len(report.breaks), report.recompiles) == (1, 1, [])
        assert report.graphs[0].backend == "replay"


def test_an_earlier_report_stays_as_it_was():
    explained = psdb.explain(clamp, "replay")
    reports = [explained(paddle.ones([2])) for _ in range(2)]
    assert [(each.breaks[0].runs, each.graphs[0].runs) for each in reports] == [(1, 1), (2, 2)]


def test_explaining_changes_no_more_than_one_call_does(capsys):
    def step(total):
        total.add_(paddle.rand([2]))
        psdb.print("once")

    totals = []
    for run in (step, psdb.explain(step, "replay")):
        paddle.seed(1)
        run(total := paddle.zeros([2]))
        totals.append([total.tolist(), paddle.rand([1]).item(), capsys.readouterr().out])
    assert totals[0] == totals[1]


def test_a_report_keeps_neither_the_model_nor_its_inputs():
    model, x = paddle.nn.Linear(2, 2), paddle.ones([1, 2])
    with paddle.no_grad():
        report = psdb.explain(model, "replay")(x)
    references = weakref.ref(model), weakref.ref(x)
    del model, x
    gc.collect()
    assert [each() for each in references] == [None, None]
    assert "linear" in str(report.graphs[0])


def test_a_backend_that_fails_is_the_reason_for_replay():
    def broken(graph, example_inputs):
        raise RuntimeError("no [bold]compiler\x1b[2J")

    with pytest.warns(UserWarning, match="compiler"):
        report = psdb.explain(lambda x: x + 1, broken)(paddle.ones([1]))
    assert r"the broken backend failed: RuntimeError: no [bold]compiler\x1b[2J" in str(report)


def test_the_terminal_gets_colour(report, capsys, monkeypatch):
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    report.show()
    assert capsys.readouterr().out == f"{report}\n"
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    report.show()
    assert "\x1b[1;31mGraph breaks" in capsys.readouterr().out


def test_a_function_without_tensors_has_an_empty_report(tmp_path):
    report = psdb.explain(lambda: 3)()
    report.save_html(tmp_path / "report.html")
    assert "No tensor work" in str(report)
    assert "No tensor work" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("kind", ["json", "html"])
def test_a_saved_report_opens_again(report, kind, tmp_path):
    getattr(report, f"save_{kind}")(path := tmp_path / "new" / f"report.{kind}")
    loaded = psdb.load_report(path)
    assert (loaded.to_json(), str(loaded)) == (report.to_json(), str(report))
    assert [repr(b.reason) for b in loaded.breaks] == [repr(b.reason) for b in report.breaks]
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("kind", ["json", "html"])
@pytest.mark.parametrize("version", range(1, psdb.REPORT_VERSION + 1))
def test_a_sample_of_every_version_still_opens(version, kind, tmp_path):
    report = psdb.load_report(SAMPLES / f"version_{version}.{kind}")
    assert all([report.graphs, report.fallbacks, report.recompiles, report.replayed])
    assert isinstance(report.breaks[0].reason.root, reasons.DataDependencyControlFlowBreak)
    assert "if x.max() > 100:" in str(report)
    report.save_html(tmp_path / "again.html")


def test_todays_json_has_every_field_of_its_versions_sample(report):
    def fields(item, path=""):
        if isinstance(item, list):
            return {field for each in item for field in fields(each, path)}
        if not isinstance(item, dict) or path == ".sources":
            return {path}
        return {field for key, each in item.items() for field in fields(each, f"{path}.{key}")}

    sample = json.loads((SAMPLES / f"version_{psdb.REPORT_VERSION}.json").read_text())
    document = json.loads(report.to_json())
    assert document["version"] == sample["version"] == psdb.REPORT_VERSION
    assert fields(sample) <= fields(document)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("<html>", "not a report"),
        ("[1]", "not a report"),
        ('{"format": "sot-psdb report", "version": 99}', "version 99"),
        ('{"format": "sot-psdb report", "version": 1}', "damaged"),
    ],
)
def test_what_is_no_report_is_refused(text, complaint, tmp_path):
    (tmp_path / "file").write_text(text)
    with pytest.raises(ValueError, match=complaint):
        psdb.load_report(tmp_path / "file")


@pytest.mark.parametrize("part", ["graphs", "breaks", "fallbacks", "recompiles"])
def test_a_report_with_a_field_of_the_wrong_type_is_refused(part):
    document = json.loads((SAMPLES / "version_1.json").read_text())
    document[part][0]["lineno"] = "seven"
    with pytest.raises(ValueError, match=r"damaged.*lineno is no int"):
        psdb.Report.from_json(json.dumps(document))


def test_a_place_that_cannot_be_written_is_a_clear_error(report, tmp_path):
    (tmp_path / "file").write_text("")
    with pytest.raises(OSError, match="file is not a folder"):
        report.save_html(tmp_path / "file" / "report.html")
    with pytest.raises(TypeError, match="Layer is needed"):
        psdb.explain(3)


@pytest.mark.once
def test_the_native_backend_tells_its_code_and_what_it_left_out():
    operator = allow_in_graph(lambda x: x + 1)
    report = psdb.explain(lambda x: paddle.tanh(operator(x) * 2) + 1)(paddle.ones([64]))
    [graph], [replayed] = report.graphs, report.replayed
    assert (graph.backend, "tanh" in graph.code) == ("native", True)
    assert "lambda" in replayed.name
    assert replayed.reason in str(report)
    assert "3 of 4 operators compiled" in str(report)


@pytest.fixture
def clock(monkeypatch):
    """Time passes only when a test adds to it."""
    now = types.SimpleNamespace(seconds=0.0)
    for module in (stopwatch, timers, rehearsals):
        clocks = dict.fromkeys(("perf_counter", "thread_time"), lambda: now.seconds)
        monkeypatch.setattr(module, "time", types.SimpleNamespace(**clocks))
    return now


@pytest.mark.once
def test_a_step_is_split_into_its_parts_and_compared_with_eager(clock):
    def take(seconds, result=None):
        clock.seconds += seconds
        return result

    slow = allow_in_graph(lambda x: take(8, x * 2))
    layer = paddle.nn.Linear(2, 2)
    layer.weight.register_hook(lambda gradient: take(3))

    class Clip(paddle.nn.ClipGradByValue):
        def __call__(self, pairs):
            return take(4, pairs)

    optimizer = paddle.optimizer.SGD(0.1, layer.parameters(), grad_clip=Clip(1.0))

    @disable
    def update(loss):
        take(1)
        loss.backward()
        optimizer.step()

    def quick(graph, inputs):
        # Functions of its own, as compiled code has.
        own = [dataclasses.replace(s, function=partial(s.function)) for s in graph.statements]
        replay = dataclasses.replace(graph, statements=tuple(own)).replay
        return lambda *inputs: take(-6, replay(*inputs))

    explained = psdb.explain(lambda x: update(slow(layer(x)).sum()), quick)
    for _ in range(5):
        report = explained(paddle.ones([1, 2]))
    parts = {"compiled": 10, "replayed": 0, "backward": 15, "optimizer": 20, "python": 5}
    assert vars(report.timing) == {"eager": 80, "load": 1, **parts}
    assert str(report).splitlines()[1].startswith("1.60x the speed of eager: 50.0 s against 80.0 s")
    assert psdb.Report.from_json(report.to_json()).timing == report.timing


@pytest.mark.once
def test_what_is_replayed_at_run_time_counts_as_replayed(clock):
    def take(x):
        clock.seconds += 2
        return x + 1

    slow = allow_in_graph(take)
    explained = psdb.explain(lambda x: slow(x), lambda graph, _: dataclasses.replace(graph).replay)
    report = [explained(paddle.ones([1])) for _ in range(3)][-1]
    assert (report.timing.compiled, report.timing.replayed, report.timing.speed_up) == (0, 6, 1)


opaque = allow_in_graph(lambda x: x + 1)


def repeated(x):
    for _ in range(len(x)):
        x = x + 1
    return x


@pytest.mark.once
@pytest.mark.parametrize(
    ("function", "cause", "hint"),
    [
        (repeated, "test_explain.py:{line} needs x.shape[0] as a constant", "That line needs"),
        (lambda x: opaque(x), "<lambda> at ", "That operator needs"),
        (lambda x: x + 1, "x.shape == [2] (found [3])", "settles by itself"),
    ],
)
def test_a_recompile_names_what_pinned_a_size_and_its_hint_fits(function, cause, hint):
    explained = psdb.explain(function, "replay")
    text = str([explained(paddle.ones([rows])) for rows in (2, 3, 4)][-1])
    assert cause.format(line=repeated.__code__.co_firstlineno + 1) in text
    assert hint in text


@pytest.mark.once
def test_an_output_that_gets_no_gradient_adds_nothing_to_eagers_time():
    passes, x = [], paddle.ones([2])
    x.stop_gradient = False

    @allow_in_graph
    def watched(y):
        y = y + 1
        if not y.stop_gradient:
            y.register_hook(passes.append)
        return y

    finish = disable(lambda used, unused: used.sum().backward())
    explained = psdb.explain(lambda x: finish(x * 2, watched(x)), "replay")
    for _ in range(3):
        explained(x)
    assert (passes, x.grad.tolist()) == ([], [6, 6])


@pytest.mark.once
def test_the_profile_ties_each_compiled_step_to_its_line(tmp_path):
    def block(x, total):
        y = x @ x
        total.add_(paddle.nn.functional.softmax(y))

    total = paddle.zeros([64, 64])
    report = psdb.explain(block)(paddle.ones([64, 64]), total)
    assert total.sum().item() == pytest.approx(64)
    [graph], first = report.graphs, block.__code__.co_firstlineno
    [product] = [step for step in graph.steps if step.flops]
    assert (product.lineno, product.flops) == (first + 1, 2 * 64**3)
    assert product.peak_share > 0
    assert {step.lineno for step in graph.steps} == {first + 1, first + 2}
    assert "of the processor's peak" in str(report)
    report.save_html(tmp_path / "report.html")
    assert psdb.load_report(tmp_path / "report.html").graphs[0].steps == graph.steps
