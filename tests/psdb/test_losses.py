"""A report names the work that ran outside the graphs, in the user's terms, and what to try."""

import dataclasses
import sys
import threading
import time

import paddle
import pytest
from paddle import nn

import sot_core
import sot_psdb as psdb
from sot_psdb import advice, wording
from sot_psdb.findings import Break, CapturedGraph, CompiledStep, Timing, Uncaptured


class Backbone(nn.Layer):
    def forward(self, x):
        """Long enough for the sampler, however busy the machine is."""
        end = time.thread_time() + 0.3
        while time.thread_time() < end:
            x = paddle.tanh(x)
        return x


def test_a_network_that_runs_eagerly_is_the_first_finding(tmp_path):
    backbone = Backbone()
    eagerly = sot_core.disable(lambda x: backbone(x))

    def serve(x):
        return eagerly(x + 1) * 2

    report = psdb.explain(serve, "replay")(paddle.ones([64]))
    first = report.uncaptured[0]
    assert (first.kind, first.cause, first.filename) == ("layer", "break", __file__)
    assert "Backbone" in first.work and "disabled" in first.reason and first.share > 0.5
    assert wording.sections(report)[0].entries[0].finding is first
    assert "is tensor work outside the graphs" in str(report)
    report.save_html(tmp_path / "report.html")
    assert psdb.load_report(tmp_path / "report.html").uncaptured == report.uncaptured


@pytest.mark.once
def test_a_gradient_of_a_graphs_gradient_counts_as_outside_the_graphs():
    network = nn.Sequential(*(each for _ in range(4) for each in (nn.Linear(64, 64), nn.Tanh())))
    fast = sot_core.translate_afresh(network, "native")

    @sot_core.disable
    def train(x):
        end = time.thread_time() + 1
        while time.thread_time() < end:
            (slope,) = paddle.grad(fast(x), x, create_graph=True)
            (curvature,) = paddle.grad(slope, x, create_graph=True)
            curvature.sum().backward()

    x = paddle.rand([1024, 64])
    x.stop_gradient = False
    explained = psdb.explain(lambda x: train(x), "native")
    report = [explained(x) for _ in range(2)][-1]
    assert report.graphs[0].backend == "native"
    first = report.uncaptured[0]
    assert first.kind == "backward" and first.share > 0.5
    assert report.source_line(first.filename, first.lineno) == "curvature.sum().backward()"


def test_the_sampler_frees_nothing_while_a_backward_pass_runs():
    """Paddle would crash if that were one of the pass's leaves."""
    in_pass, freed = threading.Event(), []

    class Local:
        def __del__(self):
            is_sampler = threading.current_thread() is not threading.main_thread()
            freed.append(is_sampler and in_pass.is_set())

    def work(local):
        sum(range(2000))

    def hook(gradient):
        in_pass.set()
        for _ in range(10_000):
            work(Local())
        in_pass.clear()

    @sot_core.disable
    def train(x):
        leaf = paddle.create_parameter([1], "float32")
        leaf.register_hook(hook)
        (leaf * x).backward()

    psdb.explain(lambda x: train(x + 1), "replay")(paddle.ones([1]))
    assert len(freed) == 10_000 and not any(freed)


def test_python_between_small_operators_is_not_taken_for_tensor_work():
    usual, intervals, backbone = sys.getswitchinterval(), [], Backbone()

    @sot_core.disable
    def tokenize(x):
        """Stretches long enough for a sample, however late the sampler is given a core."""
        intervals.append(sys.getswitchinterval())
        backbone(x)  # Python counts only between tensor work that the sampler has seen.
        for _ in range(8):
            end = time.thread_time() + 0.1
            while time.thread_time() < end:
                pass
            paddle.tanh(x)
        backbone(x)

    first = psdb.explain(lambda x: tokenize(x + 1), "replay")(paddle.ones([1])).uncaptured[0]
    assert first.kind == "python"
    # Short stretches rely on this, or each sample would wait for an operator to free the GIL.
    assert max(intervals) < usual / 10 and sys.getswitchinterval() == usual


def test_paddles_own_code_is_shown_as_the_line_that_called_it():
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())
    fast, update = (sot_core.translate_afresh(each, "replay") for each in (model, optimizer.step))

    @sot_core.disable
    def step(x):
        fast(x).sum().backward()
        update()

    explained = psdb.explain(lambda x: step(x), "replay")
    report = [explained(paddle.ones([1, 2])) for _ in range(4)][-1]
    assert {graph.name for graph in report.graphs} == {"Sequential.forward", "Adam.step"}
    assert [*report.sources] == [__file__]
    assert not report.recompiles


def report_of(**parts):
    empty = psdb.Report("job.py", [], [], [], [], {})
    return dataclasses.replace(empty, **parts)


def test_a_librarys_line_gets_no_hint_that_asks_for_an_edit():
    reason = sot_core.reasons.DataDependencyControlFlowBreak("a branch")
    places = "/venv/lib/site-packages/deepxde/model.py", "job.py"
    theirs, own = (str(report_of(breaks=[Break(each, 1, reason, 5)])) for each in places)
    assert "in the library deepxde" in theirs and "Hint" not in theirs
    assert "Hint: paddle.where" in own


def test_breaks_of_one_line_are_one_finding_and_those_of_warming_up_are_left_out():
    reasons = map(sot_core.reasons.BuiltinFunctionBreak, ("hstack", "vstack", "loadtxt"))
    breaks = [
        Break("job.py", line, reason, runs)
        for line, reason, runs in zip((1, 1, 2), reasons, (500, 500, 1))
    ]
    graph = CapturedGraph("job.py", 1, "step", 500, "native", [], [], [], "")
    report = report_of(breaks=breaks, graphs=[graph], timing=Timing(2, 1, 0, 0, 0, 0))
    (entry,) = wording.sections(report)[0].entries
    assert (entry.cost, entry.details) == ("1000 runs", ["also breaks here: vstack"])
    assert "loadtxt" not in str(report) and "The JSON has 1 more finding" in str(report)


def test_a_backward_pass_after_a_break_is_told_to_move_that_break():
    layer = nn.Linear(2, 2)

    def step(x):
        loss = layer(x).sum()
        if loss.isfinite():
            loss.backward()

    hints = [each.reason.hint for each in psdb.explain(step, "replay")(paddle.ones([2])).breaks]
    assert any("after the optimizer's step" in each for each in hints)


def test_the_passes_in_an_optimizers_closure_are_not_the_optimizers_time():
    backbone, weight = Backbone(), paddle.create_parameter([64], "float32")
    optimizer = paddle.optimizer.LBFGS(max_iter=1, parameters=[weight])

    def closure():
        with paddle.no_grad():
            backbone(weight)
        (loss := weight.square().sum()).backward()
        return loss

    step = sot_core.disable(lambda: optimizer.step(closure))
    report = psdb.explain(lambda x: (x + 1, step()), "replay")(paddle.ones([1]))
    assert report.uncaptured[0].kind == "layer" and report.timing.optimizer == 0


def test_a_busy_machine_is_named():
    busy, idle = (str(report_of(timing=Timing(2, 1, 0, 0, 0, 0, load))) for load in (2.0, 1.05))
    assert "The machine was busy" in busy and "busy" not in idle


def test_advice_follows_from_the_times_and_leaves_out_what_is_in_use():
    product = CompiledStep("job.py", 1, "matmul", 1.0, 1e9, 0.5, [0])
    graph = CapturedGraph("job.py", 1, "forward", 100, "native", [], [], [], "", [product])
    graph.weight_bytes, graph.translated_seconds = 10**8, 5.0
    eager = Uncaptured("job.py", 2, "layer", "", "not asked", "", 5.0, 0.5, [], "")
    found = {each.option: each.speed_up for each in advice.advise([graph], [eager], 10.0)}
    assert found["--all"] == pytest.approx(10 / 6.25) and found["--freeze"] == pytest.approx(1.25)
    assert found["--freeze --precision int8"] > found["--freeze"]
    graph.is_frozen, product.arithmetic, eager.cause = True, "int8", "outside"
    assert advice.advise([graph], [eager], 10.0) == []


@pytest.mark.once
def test_a_predictor_is_explained(tmp_path):
    model, prefix = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), str(tmp_path / "model")
    paddle.jit.save(model, prefix, [paddle.static.InputSpec([None, 8])])
    (program,) = [*tmp_path.glob("*.json"), *tmp_path.glob("*.pdmodel")]
    explained = psdb.explain(paddle.inference.Config(str(program), f"{prefix}.pdiparams"))
    x = paddle.rand([3, 8])
    report = [explained(x.numpy()) for _ in range(2)][-1]
    assert paddle.allclose(report.result[0], model(x), atol=1e-5)
    [graph] = report.graphs
    assert (graph.filename, graph.backend) == (__file__, "native")
    assert program.name in graph.name and graph.is_frozen and graph.steps
