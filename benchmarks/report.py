"""Measures whole jobs, and writes the figures into the docs, their chart and the READMEs.

    python benchmarks/report.py [PART ...] --zoo-python A --torch-python B --engines-python C

Each part runs one benchmark, and writes its tables between their markers. The headlines and the
chart are made from the tables as they then stand, so a part can be measured alone. Run it on a
quiet machine.
"""

from __future__ import annotations

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

from chart import bar_chart

HERE = Path(__file__).parent
ROOT = HERE.parent
FROZEN = "sot:freeze=True"
BFLOAT16, INT8 = (f"{FROZEN}:precision='{name}'" for name in ("bfloat16", "int8"))
TITLES = {
    "eager": "Eager",
    "torch": "PyTorch",
    "jax": "JAX",
    "sot": "SOT",
    "sot-bfloat16": "SOT in bfloat16",
    "sot:precision='int8'": "SOT in int8",
    "onnxruntime": "ONNX Runtime",
    "onnxruntime:int8": "ONNX Runtime in int8",
    "openvino": "OpenVINO in float32",
    "openvino:default": "OpenVINO's default",
    "openvino:int8": "OpenVINO in int8",
    FROZEN: "SOT",
    BFLOAT16: "SOT in bfloat16",
    INT8: "SOT in int8",
}
# The rivals at each precision, and then SOT.
RACES = {
    "float32": ("onnxruntime", "openvino", FROZEN),
    "bfloat16": ("openvino:default", BFLOAT16),
    "int8": ("onnxruntime:int8", "openvino:int8", INT8),
}
OCR_RACES = {"float32": ("openvino", "sot"), "int8": ("openvino:default", "sot:precision='int8'")}

Rows = dict[str, dict[str, str]]
"""A table's cells, by the name of the row and then of the column."""


class Section(NamedTuple):
    """The text between two markers."""

    part: str
    table: Callable[[Any], str]


class Headline(NamedTuple):
    """A row of the READMEs' table."""

    section: str
    ratios: Callable[[Rows], dict[str, float]]
    """For each row of the section, SOT's speed over its rival's."""
    precision: str
    english: tuple[str, str]
    """The job and the rival."""
    chinese: tuple[str, str]


def markdown_table(heads: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    lines = [heads, ["---"] * labels + ["---:"] * (len(heads) - labels), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def milliseconds(figures: dict[str, float]) -> str:
    value = figures["step_s"] * 1e3
    return f"{value:.3g}" if value < 100 else f"{value:.0f}"


def race(table: Any, runners: Sequence[str], shown: Sequence[str] = ()) -> str:
    """The last runner against the best of the others. ``shown`` are listed too."""
    *rivals, ours = runners
    ratios = {
        name: min(row[rival]["step_s"] for rival in rivals) / row[ours]["step_s"]
        for name, row in table.items()
    }
    columns = [*shown, *runners]
    heads = ["", *(f"{TITLES[each]}, ms" for each in columns), "Over the best"]
    rows = [
        [name, *(milliseconds(row[each]) for each in columns), f"{ratios[name]:.2f}×"]
        for name, row in table.items()
    ]
    return markdown_table(heads, rows)


def memory(table: Any) -> str:
    rows = [
        [name, *(f"{row[runner]['peak_mb']:.0f}" for runner in ("eager", "sot"))]
        for name, row in table.items()
    ]
    return markdown_table(["", "Eager's peak, MB", "SOT's peak, MB"], rows)


def accuracy(table: Any) -> str:
    heads = ["", *(f"{name}, {what}" for name in table for what in ("ms", "error"))]
    rows = [
        [
            TITLES[runner],
            *(
                cell
                for row in table.values()
                for cell in (milliseconds(row[runner]), f"{row[runner]['error']:.2%}")
            ),
        ]
        for runner in (FROZEN, *RACES["bfloat16"], *RACES["int8"])
    ]
    return markdown_table(heads, rows)


def perplexity(table: Any) -> str:
    rows = [[name, f"{x:.3f}", f"{x / table['eager'] - 1:+.2%}"] for name, x in table.items()]
    return markdown_table(["", "Perplexity", "Rise"], rows)


def programs(table: Any) -> str:
    heads = ["Program", "Plain, s", "Empty cache", "Warm cache", "Steady steps"]
    rows = [[name, f"{row[0]:.1f}", *(f"{x:.2f}×" for x in row[1:])] for name, row in table.items()]
    return markdown_table(heads, rows)


def ocr(table: Any) -> str:
    rows = [
        [TITLES[runner], f"{seconds:.3f}", f"{misread:.2%}", f"{peak}"]
        for runner, (seconds, misread, peak) in table.items()
    ]
    heads = ["", "Seconds a page", "Misread characters", "Peak, MB"]
    return markdown_table(heads, rows)


def decoding(table: Any, phase: str) -> str:
    rows = [
        [name.split()[0], f"{theirs:.0f}", f"{ours:.0f}", f"{ours / theirs:.2f}×"]
        for name, (theirs, ours) in table.items()
        if name.endswith(phase)
    ]
    heads = ["Weights", "llama.cpp, tokens/s", "SOT, tokens/s", "Over llama.cpp"]
    return markdown_table(heads, rows)


def startup(table: Any) -> str:
    starts = ("cold", "warm", "no compiler")
    heads = [f"{what}, {start}" for what in ("Slowest", "All") for start in starts]
    rows = [
        [name, *(f"{max(row[at][what], 0):.2f}" for what in ("worst", "all") for at in starts)]
        for name, row in table.items()
    ]
    return markdown_table(["Service", *heads], rows)


def models(table: Any) -> str:
    def cells(row: Any) -> list[str]:
        return (
            [f"{row['graphs']}", f"{row['breaks']}", f"{row['speedup']:.2f}×"] if row else [""] * 3
        )

    heads = [
        "Model",
        "Eval: graphs",
        "Breaks",
        "Speed-up",
        "Training: graphs",
        "Breaks",
        "Speed-up",
    ]
    rows = [
        [name, *cells(row.get("eval")), *cells(row.get("train"))] for name, row in table.items()
    ]
    return markdown_table(heads, rows)


def column(head: str, rows: Rows) -> dict[str, float]:
    return {name: float(row[head].rstrip("×")) for name, row in rows.items()}


def ocr_ratio(precision: str, rows: Rows) -> dict[str, float]:
    rival, ours = (column("Seconds a page", rows)[TITLES[each]] for each in OCR_RACES[precision])
    return {precision: rival / ours}


def serving(*runners: str) -> str:
    return f"zoo/serving.py --runners={','.join(runners)} --engines-python={{engines}}"


PARTS = {
    "programs": "programs/run.py",
    "training": "steps.py --runners=eager,torch,jax,sot-bfloat16,sot --memory"
    " --torch-python={torch}",
    "serving": serving(*RACES["float32"], *RACES["bfloat16"], *RACES["int8"]),
    "threads": serving(*RACES["float32"]) + " --threads=2",
    "accuracy": serving(FROZEN, *RACES["bfloat16"], *RACES["int8"]) + " --zoo=trained",
    "perplexity": "perplexity.py --windows=5",
    "ocr": "zoo/ocr.py --engines-python={engines} --runners=onnxruntime,"
    + ",".join((*OCR_RACES["float32"], *OCR_RACES["int8"])),
    "decoding": "zoo/decoding.py --engines-python={engines}",
    "startup": "zoo/startup.py",
    "models": "zoo/run.py",
}
"""Each one's command."""

SECTIONS = {
    "programs": Section("programs", programs),
    "training": Section(
        "training", partial(race, runners=("torch", "jax", "sot"), shown=("eager",))
    ),
    "narrow training": Section("training", partial(race, runners=("sot", "sot-bfloat16"))),
    "memory": Section("training", memory),
    **{name: Section("serving", partial(race, runners=each)) for name, each in RACES.items()},
    "threads": Section("threads", partial(race, runners=RACES["float32"])),
    "accuracy": Section("accuracy", accuracy),
    "perplexity": Section("perplexity", perplexity),
    "ocr": Section("ocr", ocr),
    "prompts": Section("decoding", partial(decoding, phase="prompt")),
    "decoding": Section("decoding", partial(decoding, phase="decode")),
    "startup": Section("startup", startup),
    "models": Section("models", models),
}
PAGES = "performance.md", "precision.md", "models.md"

ENGINES, ENGINES_IN_CHINESE = "ONNX Runtime or OpenVINO", "ONNX Runtime 或 OpenVINO"
WARM, OVER_THE_BEST = partial(column, "Warm cache"), partial(column, "Over the best")
HEADLINES = [
    Headline(
        "programs",
        WARM,
        "float32",
        ("Whole programs, warm cache", "Plain `python`"),
        ("完整程序：已有缓存", "直接用 `python` 运行"),
    ),
    Headline(
        "programs",
        partial(column, "Empty cache"),
        "float32",
        ("Whole programs, empty cache", "Plain `python`"),
        ("完整程序：没有缓存", "直接用 `python` 运行"),
    ),
    Headline(
        "training",
        OVER_THE_BEST,
        "float32",
        ("Training steps", "JAX or `torch.compile`"),
        ("训练步", "JAX 或 `torch.compile`"),
    ),
    Headline(
        "float32", OVER_THE_BEST, "float32", ("Inference", ENGINES), ("推理", ENGINES_IN_CHINESE)
    ),
    Headline(
        "bfloat16",
        OVER_THE_BEST,
        "bfloat16",
        ("Inference", "OpenVINO's default"),
        ("推理", "OpenVINO 默认设置"),
    ),
    Headline(
        "int8",
        OVER_THE_BEST,
        "int8",
        ("Inference", f"{ENGINES}, quantised"),
        ("推理", f"量化后的 {ENGINES_IN_CHINESE}"),
    ),
    Headline(
        "ocr",
        partial(ocr_ratio, "float32"),
        "float32",
        ("An OCR page", "OpenVINO in float32"),
        ("一页 OCR", "float32 下的 OpenVINO"),
    ),
    Headline(
        "ocr",
        partial(ocr_ratio, "int8"),
        "int8",
        ("An OCR page", "OpenVINO's default"),
        ("一页 OCR", "OpenVINO 默认设置"),
    ),
    Headline(
        "prompts",
        partial(column, "Over llama.cpp"),
        "float32 … int4",
        ("Reading a prompt", "llama.cpp"),
        ("处理提示词", "llama.cpp"),
    ),
    Headline(
        "decoding",
        partial(column, "Over llama.cpp"),
        "float32 … int4",
        ("Decoding tokens", "llama.cpp"),
        ("逐词解码", "llama.cpp"),
    ),
]
CHARTED = {
    "Whole programs": ("programs", WARM),
    "Training steps": ("training", OVER_THE_BEST),
    "Inference in int8": ("int8", OVER_THE_BEST),
}
README_HEADS = {
    "README.md": ["Job", "Precision", "Against", "Geometric mean", "Lowest row", "Processor"],
    "README.zh-CN.md": ["任务", "精度", "对比对象", "几何平均", "最低一项", "处理器"],
}


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    name = re.search(r"^model name\s*: (.*)$", cpuinfo, re.MULTILINE)
    vectors = "AVX-512" if "avx512f" in cpuinfo else "AVX2" if "avx2" in cpuinfo else "no AVX2"
    return f"{name[1] if name else platform.machine()}, {os.cpu_count()} cores, {vectors}"


def read_section(page: str, name: str) -> tuple[Rows, str]:
    """Its table, and the vector instructions that it was measured with."""
    table, machine = page.split(f"<!-- {name} -->")[1].split("<!--")[0].strip().split("\n\n")
    heads, _, *rows = (line[2:-2].split(" | ") for line in table.splitlines())
    return {row[0]: dict(zip(heads, row)) for row in rows}, machine.rstrip(".").split(", ")[-1]


def headline(page: str, readme: str) -> str:
    rows = []
    for each in HEADLINES:
        job, rival = each.english if readme == "README.md" else each.chinese
        table, vectors = read_section(page, each.section)
        ratios = each.ratios(table).values()
        mean = f"**{geometric_mean(ratios):.2f}×**"
        lowest = f"{min(ratios):.2f}×" if len(ratios) > 1 else ""
        rows.append([job, each.precision, rival, mean, lowest, vectors])
    return markdown_table(README_HEADS[readme], rows, labels=3)


def fill(page: Path, sections: dict[str, str]) -> None:
    """Each section replaces the text between its markers, if the page has them."""
    text = page.read_text(encoding="utf-8")
    for name, section in sections.items():
        opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
        if opening in text:
            text = (
                f"{text.split(opening)[0]}{opening}\n{section}\n{closing}{text.split(closing)[1]}"
            )
    page.write_text(text, encoding="utf-8")


def write_tables(part: str, figures: Any, root: Path = ROOT) -> None:
    tables = {
        name: f"{section.table(figures)}\n\nMeasured on {describe_machine()}."
        for name, section in SECTIONS.items()
        if section.part == part
    }
    for page in PAGES:
        fill(root / "docs" / page, tables)


def write_summaries(root: Path = ROOT) -> None:
    page = (root / "docs" / "performance.md").read_text(encoding="utf-8")
    for readme in README_HEADS:
        fill(root / readme, {"headline": headline(page, readme)})
    panels = {title: ratios(read_section(page, at)[0]) for title, (at, ratios) in CHARTED.items()}
    chart = bar_chart("SOT's speed over the best alternative's", panels)
    (root / "docs" / "performance.svg").write_text(chart)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    for name in ("zoo", "torch", "engines"):
        parser.add_argument(f"--{name}-python", dest=name, default=sys.executable)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"{unknown.pop()!r} is not one of {', '.join(PARTS)}")
    for name in options.parts:
        script, *arguments = (word.format(**vars(options)) for word in PARTS[name].split())
        with tempfile.NamedTemporaryFile(suffix=".json") as output:
            command = [options.zoo, HERE / script, *arguments, f"--json={output.name}"]
            subprocess.run(command, check=True)
            write_tables(name, json.load(output))
        write_summaries()


if __name__ == "__main__":
    main()
