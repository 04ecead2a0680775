"""The scripts that write the performance page, on made-up figures."""

import importlib
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.once


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def test_the_pages_are_filled_from_a_run(script, tmp_path):
    def row(**seconds):
        return {runner: {"step_s": each, "peak_mb": 5} for runner, each in seconds.items()}

    report, start = script("report"), {"worst": 1.5, "all": 0.25}
    figures = {
        "training": {"a<b": row(eager=0.008, torch=0.002, sot=0.001)},
        "serving": {"net": row(onnxruntime=0.3, openvino=0.6, **{report.FROZEN: 0.2})},
        "decoding": {"int8 prompt": [100, 400], "int8 decode": [50, 50]},
        "startup": {"chat": dict.fromkeys(["cold", "warm", "no compiler"], start)},
    }
    for name, table in figures.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(table))
    (tmp_path / "docs").mkdir()
    for page in ("README.md", "docs/performance.md"):
        shutil.copy(ROOT / page, tmp_path / page)
    report.write_pages(tmp_path, tmp_path)
    page, readme = ((tmp_path / each).read_text() for each in ("docs/performance.md", "README.md"))
    assert "| a<b | 8 | 2 | 1 | 2.00× | 5 | 5 |" in page
    assert "| net | 300 | 600 | 200 | 1.50× |" in page
    assert "| llama.cpp | **2.00×** | 1.00× |" in readme and "| **4.00×** | 4.00× |" in readme
    words = list(ElementTree.parse(tmp_path / "docs" / "performance.svg").getroot().itertext())
    assert words.count("a<b") == words.count("2.00x") == 1


@pytest.mark.parametrize(("mode", "products"), [("infer", 6), ("train", 17)])
def test_operations_are_counted_with_their_gradients(script, mode, products):
    (reply,) = script("worker").count_flops("sot", "mlp", mode)
    assert reply["flops"] == products * 2 * 8 * 64 * 64
