"""The scripts that write the performance page, on made-up figures."""

import importlib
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


@pytest.fixture
def copy(tmp_path):
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    for readme in ROOT.glob("README*.md"):
        shutil.copy(readme, tmp_path)
    return tmp_path


def test_the_headlines_and_the_chart_agree_with_the_tables(script, copy):
    script("report").write_summaries(copy)
    for name in ("README.md", "README.zh-CN.md", "docs/performance.svg"):
        assert (copy / name).read_bytes() == (ROOT / name).read_bytes()


def test_measuring_one_part_keeps_the_other_rows(script, copy, monkeypatch):
    report = script("report")
    monkeypatch.setattr(report, "describe_machine", lambda: "a chip, 8 cores, NEON")
    report.write_tables("programs", {"loop": [9, 2, 5, 8]}, copy)
    report.write_summaries(copy)
    before, after = ((root / "README.md").read_text("utf-8").splitlines() for root in (ROOT, copy))
    assert len(before) == len(after)
    assert [line.split(" | ", 3)[3] for line in after if line not in before] == [
        "**5.00×** |  | NEON |",
        "**2.00×** |  | NEON |",
    ]


def test_the_pages_are_filled_from_a_run(script, copy):
    def row(**seconds):
        rest = {"peak_mb": 5, "error": 0.02}
        return {runner: {"step_s": each, **rest} for runner, each in seconds.items()}

    report, start = script("report"), {"worst": 1.5, "all": 0.25}
    engines = {"onnxruntime": 0.3, "openvino": 0.6, "openvino:default": 0.15}
    engines |= {"onnxruntime:int8": 0.1, "openvino:int8": 0.2}
    served = row(**engines, **{report.FROZEN: 0.2, report.BFLOAT16: 0.1, report.INT8: 0.08})
    pages = ["onnxruntime", "openvino", "sot", "openvino:default", "sot:precision='int8'"]
    figures = {
        "programs": {"loop": [9, 2, 5, 8]},
        "training": {"a<b": row(eager=8e-3, torch=4e-3, jax=2e-3, sot=1e-3, **{"sot-bfloat16": 1})},
        **{part: {"net": served} for part in ("serving", "threads", "accuracy")},
        "perplexity": {"eager": 10, "int8": 10.1},
        "ocr": {runner: [1 / place, 0.01, 900] for place, runner in enumerate(pages, 1)},
        "decoding": {"int8 prompt": [100, 400], "int8 decode": [50, 50]},
        "models": {"bert": {"eval": {"graphs": 2, "breaks": 0, "speedup": 5.5}}},
        "startup": {"chat": dict.fromkeys(["cold", "warm", "no compiler"], start)},
    }
    assert figures.keys() == report.PARTS.keys()
    for part, table in figures.items():
        report.write_tables(part, table, copy)
    report.write_summaries(copy)
    names = "README.md", "README.zh-CN.md", "docs/performance.md", "docs/precision.md"
    readme, chinese, page, precision = ((copy / each).read_text("utf-8") for each in names)
    assert "| a<b | 8 | 4 | 2 | 1 | 2.00× |" in page and "| net | 300 | 600 | 200 | 1.50× |" in page
    assert "| SOT in int8 | 80 | 2.00% |" in precision and "| int8 | 10.100 | +1.00% |" in precision
    assert "| Plain `python` | **5.00×** |" in readme and "| llama.cpp | **4.00×** |" in readme
    assert "| 推理 | bfloat16 | OpenVINO 默认设置 | **1.50×** |" in chinese
    assert "| bert | 2 | 0 | 5.50× |  |  |  |" in (copy / "docs/models.md").read_text("utf-8")
    words = list(ElementTree.parse(copy / "docs" / "performance.svg").getroot().itertext())
    assert words.count("a<b") == words.count("5.00x") == 1


@pytest.mark.parametrize(("mode", "products"), [("infer", 6), ("train", 17)])
def test_operations_are_counted_with_their_gradients(script, mode, products):
    (reply,) = script("worker").count_flops("sot", "mlp", mode)
    assert reply["flops"] == products * 2 * 8 * 64 * 64
