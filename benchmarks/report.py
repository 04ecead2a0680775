"""Measures whole jobs, and writes the figures into the docs, their chart and the READMEs.

    python benchmarks/report.py [PART ...] --zoo-python A --torch-python B --engines-python C

Each part runs one benchmark, keeps its figures in ``--figures``, and fills the text between the
markers of its sections. ``--reuse`` writes the pages from the figures that are there. Run it on a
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


class Result(NamedTuple):
    table: str
    ratios: dict[str, float]
    """For each row, SOT's speed over its rival's."""


class Section(NamedTuple):
    """The text between two markers, and perhaps a row of the headline."""

    part: str
    describe: Callable[[Any], Result]
    english: tuple[str, str, str] | None = None
    """The job, the precision and the rival."""
    chinese: tuple[str, str] | None = None
    """The job and the rival."""


def markdown_table(heads: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    lines = [heads, ["---"] * labels + ["---:"] * (len(heads) - labels), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def milliseconds(figures: dict[str, float]) -> str:
    value = figures["step_s"] * 1e3
    return f"{value:.3g}" if value < 100 else f"{value:.0f}"


def race(table: Any, runners: Sequence[str], shown: Sequence[str] = ()) -> Result:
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
    return Result(markdown_table(heads, rows), ratios)


def memory(table: Any) -> Result:
    rows = [
        [name, *(f"{row[runner]['peak_mb']:.0f}" for runner in ("eager", "sot"))]
        for name, row in table.items()
    ]
    return Result(markdown_table(["", "Eager's peak, MB", "SOT's peak, MB"], rows), {})


def accuracy(table: Any) -> Result:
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
    return Result(markdown_table(heads, rows), {})


def perplexity(table: Any) -> Result:
    rows = [[name, f"{x:.3f}", f"{x / table['eager'] - 1:+.2%}"] for name, x in table.items()]
    return Result(markdown_table(["", "Perplexity", "Rise"], rows), {})


def programs(table: Any, column: int = 2) -> Result:
    heads = ["Program", "Plain, s", "Empty cache", "Warm cache", "Steady steps"]
    rows = [[name, f"{row[0]:.1f}", *(f"{x:.2f}×" for x in row[1:])] for name, row in table.items()]
    return Result(markdown_table(heads, rows), {name: row[column] for name, row in table.items()})


def ocr(table: Any, precision: str) -> Result:
    rows = [
        [TITLES[runner], f"{seconds:.3f}", f"{misread:.2%}", f"{peak}"]
        for runner, (seconds, misread, peak) in table.items()
    ]
    rival, ours = (table[runner][0] for runner in OCR_RACES[precision])
    heads = ["", "Seconds a page", "Misread characters", "Peak, MB"]
    return Result(markdown_table(heads, rows), {precision: rival / ours})


def decoding(table: Any, phase: str) -> Result:
    table = {name.split()[0]: row for name, row in table.items() if name.endswith(phase)}
    ratios = {name: ours / theirs for name, (theirs, ours) in table.items()}
    rows = [
        [name, *(f"{speed:.0f}" for speed in speeds), f"{ratios[name]:.2f}×"]
        for name, speeds in table.items()
    ]
    heads = ["Weights", "llama.cpp, tokens/s", "SOT, tokens/s", "Over llama.cpp"]
    return Result(markdown_table(heads, rows), ratios)


def startup(table: Any) -> Result:
    starts = ("cold", "warm", "no compiler")
    heads = [f"{what}, {start}" for what in ("Slowest", "All") for start in starts]
    rows = [
        [name, *(f"{max(row[at][what], 0):.2f}" for what in ("worst", "all") for at in starts)]
        for name, row in table.items()
    ]
    ratios = {name: 1 / row["warm"]["all"] for name, row in table.items()}
    return Result(markdown_table(["Service", *heads], rows), ratios)


def models(table: Any) -> Result:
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
    return Result(f"{markdown_table(heads, rows)}\n\nMeasured on {describe_machine()}.", {})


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

ENGINES, ENGINES_IN_CHINESE = "ONNX Runtime or OpenVINO", "ONNX Runtime 或 OpenVINO"
SECTIONS = {
    "programs": Section(
        "programs",
        programs,
        ("Whole programs, warm cache", "float32", "Plain `python`"),
        ("完整程序：已有缓存", "直接用 `python` 运行"),
    ),
    "cold programs": Section(
        "programs",
        partial(programs, column=1),
        ("Whole programs, empty cache", "float32", "Plain `python`"),
        ("完整程序：没有缓存", "直接用 `python` 运行"),
    ),
    "training": Section(
        "training",
        partial(race, runners=("torch", "jax", "sot"), shown=("eager",)),
        ("Training steps", "float32", "JAX or `torch.compile`"),
        ("训练步", "JAX 或 `torch.compile`"),
    ),
    "narrow training": Section("training", partial(race, runners=("sot", "sot-bfloat16"))),
    "memory": Section("training", memory),
    "float32": Section(
        "serving",
        partial(race, runners=RACES["float32"]),
        ("Inference", "float32", ENGINES),
        ("推理", ENGINES_IN_CHINESE),
    ),
    "bfloat16": Section(
        "serving",
        partial(race, runners=RACES["bfloat16"]),
        ("Inference", "bfloat16", "OpenVINO's default"),
        ("推理", "OpenVINO 默认设置"),
    ),
    "int8": Section(
        "serving",
        partial(race, runners=RACES["int8"]),
        ("Inference", "int8", f"{ENGINES}, quantised"),
        ("推理", f"量化后的 {ENGINES_IN_CHINESE}"),
    ),
    "threads": Section("threads", partial(race, runners=RACES["float32"])),
    "accuracy": Section("accuracy", accuracy),
    "perplexity": Section("perplexity", perplexity),
    "ocr": Section(
        "ocr",
        partial(ocr, precision="float32"),
        ("An OCR page", "float32", "OpenVINO in float32"),
        ("一页 OCR", "float32 下的 OpenVINO"),
    ),
    "narrow ocr": Section(
        "ocr",
        partial(ocr, precision="int8"),
        ("An OCR page", "int8", "OpenVINO's default"),
        ("一页 OCR", "OpenVINO 默认设置"),
    ),
    "prompts": Section(
        "decoding",
        partial(decoding, phase="prompt"),
        ("Reading a prompt", "float32 … int4", "llama.cpp"),
        ("处理提示词", "llama.cpp"),
    ),
    "decoding": Section(
        "decoding",
        partial(decoding, phase="decode"),
        ("Decoding tokens", "float32 … int4", "llama.cpp"),
        ("逐词解码", "llama.cpp"),
    ),
    "startup": Section("startup", startup),
    "models": Section("models", models),
}
CHARTED = {"programs": "Whole programs", "training": "Training steps", "int8": "Inference in int8"}
# Each README's column heads, and its words for the machine.
READMES = {
    "README.md": (
        ["Job", "Precision", "Against", "Geometric mean", "Lowest row"],
        "Measured on one thread ({}).",
    ),
    "README.zh-CN.md": (["任务", "精度", "对比对象", "几何平均", "最低一项"], "单线程测得：{}。"),
}


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    name = re.search(r"^model name\s*: (.*)$", cpuinfo, re.MULTILINE)
    vectors = "AVX-512" if "avx512f" in cpuinfo else "AVX2" if "avx2" in cpuinfo else "no AVX2"
    return f"{name[1] if name else platform.machine()}, {os.cpu_count()} cores, {vectors}"


def headline(results: dict[str, Result], readme: str) -> str:
    rows = []
    for name, result in results.items():
        if not (labels := SECTIONS[name].english):
            continue
        if (chinese := SECTIONS[name].chinese) and readme != "README.md":
            labels = chinese[0], labels[1], chinese[1]
        ratios = result.ratios.values()
        lowest = f"{min(ratios):.2f}×" if len(ratios) > 1 else ""
        rows.append([*labels, f"**{geometric_mean(ratios):.2f}×**", lowest])
    heads, machine = READMES[readme]
    return f"{markdown_table(heads, rows, labels=3)}\n\n{machine.format(describe_machine())}"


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


def write_pages(figures: Path, root: Path = ROOT) -> None:
    results = {
        name: section.describe(json.loads(path.read_text()))
        for name, section in SECTIONS.items()
        if (path := figures / f"{section.part}.json").exists()
    }
    tables = {name: result.table for name, result in results.items()}
    for page in ("performance.md", "precision.md", "models.md"):
        fill(root / "docs" / page, {**tables, "machine": f"Measured on {describe_machine()}."})
    for readme in READMES:
        fill(root / readme, {"headline": headline(results, readme)})
    panels = {title: results[name].ratios for name, title in CHARTED.items() if name in results}
    if panels:
        chart = bar_chart("SOT's speed over the best alternative's", panels)
        (root / "docs" / "performance.svg").write_text(chart)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    for name in ("zoo", "torch", "engines"):
        parser.add_argument(f"--{name}-python", dest=name, default=sys.executable)
    parser.add_argument("--figures", type=Path, default=ROOT / ".nox" / "figures")
    parser.add_argument("--reuse", action="store_true", help="measure nothing")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"{unknown.pop()!r} is not one of {', '.join(PARTS)}")
    options.figures.mkdir(parents=True, exist_ok=True)
    measured = [] if options.reuse else options.parts
    for name in measured:
        script, *arguments = (word.format(**vars(options)) for word in PARTS[name].split())
        output = f"--json={options.figures / name}.json"
        subprocess.run([options.zoo, HERE / script, *arguments, output], check=True)
    write_pages(options.figures)


if __name__ == "__main__":
    main()
