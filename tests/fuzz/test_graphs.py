"""A seeded slice of the tensor-graph fuzzer, and proof that it notices and shrinks a fault."""

import graphs
import pytest

pytestmark = pytest.mark.once


def test_random_graphs_agree_with_eager_when_compiled():
    reports = []
    tally = graphs.fuzz(40, seed=0, report=reports.append)
    assert not reports, "\n".join(reports)
    assert tally["captured"] >= 20 and tally["native_ops"] > 0.6 * tally["ops"]
    assert all(tally[kind] for kind in ("branches", "loops", "selections", "small"))


def test_a_few_random_graphs_with_control_flow_agree_with_eager():
    """Few enough for the sanitizers, under which they take long to compile."""
    reports = []
    tally = graphs.fuzz(8, seed=4, batch_size=4, report=reports.append)
    assert not reports, "\n".join(reports)
    assert tally["native_ops"] and tally["branches"] + tally["loops"] + tally["selections"]


def test_a_wrong_backend_is_caught_and_its_program_shrunk():
    def wrong_at_sums(graph, example_inputs):
        is_wrong = any(statement.name == "paddle.sum" for statement in graph.statements)

        def run(*inputs):
            return [t + 1 if is_wrong else t for t in graph.replay(*inputs)]

        return run

    reports = []
    graphs.fuzz(10, seed=0, backend=wrong_at_sums, report=reports.append)
    (report,) = reports
    assert ".sum(" in report and report.count(" = ") <= 2
