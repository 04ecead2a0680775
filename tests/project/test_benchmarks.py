"""The scripts that write the performance page, on made-up figures."""

import importlib
from pathlib import Path
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.once


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def test_the_page_is_filled_from_a_run(script, monkeypatch, tmp_path):
    def figures(seconds):
        sizes = {"peak_bytes": 5e6, "code_bytes": 1e6, "flops": 8e7, "peak_flops": 1e11}
        return {"step_s": seconds, "ready_s": 1.0, **sizes}

    report = script("report")
    row = {"eager": figures(0.008), "torch-compile": figures(0.002), "sot": figures(0.001)}
    monkeypatch.setattr(report, "measure", lambda *_: {"a<b infer": row, "a<b train": row})
    monkeypatch.setattr(report, "describe_machine", lambda *_: "A machine.")
    monkeypatch.setattr(report.costs, "measure", lambda *_: 1.0)
    monkeypatch.setattr(report, "DOCS", tmp_path)
    sections = {name: text for part in report.PARTS.values() for name, text in part("").items()}
    page = report.fill((ROOT / "docs" / "performance.md").read_text(), sections)
    assert page.count("| a<b | 8 | 2 | 1 | 8.00x | 2.00x | 80% | 1.0 | 1.0 |") == 2
    assert "| a<b | 5.0 | 5.0 | 1.0 |" in page
    assert report.fill(page, sections) == page
    words = list(ElementTree.parse(tmp_path / "performance.svg").getroot().itertext())
    assert words.count("a<b") == words.count("2.00x") == 2


@pytest.mark.parametrize(("mode", "products"), [("infer", 6), ("train", 17)])
def test_operations_are_counted_with_their_gradients(script, mode, products):
    (reply,) = script("worker").count_flops("sot", "mlp", mode)
    assert reply["flops"] == products * 2 * 8 * 64 * 64
