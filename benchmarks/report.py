"""Measures whole jobs, and writes the figures into docs/performance.md, its chart and the README.

    python benchmarks/report.py [PART ...] --zoo-python A --torch-python B --engines-python C

Each part runs one benchmark, keeps its figures in ``--figures``, and fills the text between its
markers. ``--reuse`` writes the pages from the figures that are there. Run it on a quiet machine.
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
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

from chart import bar_chart

HERE = Path(__file__).parent
ROOT = HERE.parent
ENGINES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
FROZEN = "sot:freeze=True"


class Result(NamedTuple):
    table: str
    ratios: dict[str, float]
    """For each row, SOT's speed over its rival's."""


class Part(NamedTuple):
    job: str
    rival: str
    command: str
    describe: Callable[[Any], Result]


def markdown_table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heads, ["---", *["---:"] * (len(heads) - 1)], *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def milliseconds(figures: dict[str, float]) -> str:
    value = figures["step_s"] * 1e3
    return f"{value:.3g}" if value < 100 else f"{value:.0f}"


def training(table: Any) -> Result:
    ratios = {name: row["torch"]["step_s"] / row["sot"]["step_s"] for name, row in table.items()}
    heads = ["Workload", "Eager, ms", "PyTorch, ms", "SOT, ms", "Over PyTorch"]
    rows = [
        [
            name,
            *(milliseconds(row[runner]) for runner in ("eager", "torch", "sot")),
            f"{ratios[name]:.2f}×",
            *(f"{row[runner]['peak_mb']:.0f}" for runner in ("eager", "sot")),
        ]
        for name, row in table.items()
    ]
    return Result(markdown_table([*heads, "Eager's peak, MB", "SOT's peak, MB"], rows), ratios)


def serving(table: Any) -> Result:
    ratios = {
        name: min(row[engine]["step_s"] for engine in ENGINES) / row[FROZEN]["step_s"]
        for name, row in table.items()
    }
    heads = ["Model", *(f"{title}, ms" for title in ENGINES.values()), "SOT, ms", "Over the best"]
    rows = [
        [name, *(milliseconds(row[each]) for each in (*ENGINES, FROZEN)), f"{ratios[name]:.2f}×"]
        for name, row in table.items()
    ]
    return Result(markdown_table(heads, rows), ratios)


def decoding(table: Any) -> Result:
    ratios = {name: ours / theirs for name, (theirs, ours) in table.items()}
    rows = [
        [name, *(f"{speed:.0f}" for speed in speeds), f"{ratios[name]:.2f}×"]
        for name, speeds in table.items()
    ]
    heads = ["Weights and phase", "llama.cpp, tokens/s", "SOT, tokens/s", "Over llama.cpp"]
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


PARTS = {
    "training": Part(
        "Training steps",
        "`torch.compile`, fused optimizer",
        "steps.py --runners=eager,torch,sot --memory --torch-python={torch}",
        training,
    ),
    "serving": Part(
        "Inference",
        "ONNX Runtime or OpenVINO",
        f"zoo/serving.py --runners={','.join(ENGINES)},{FROZEN} --engines-python={{engines}}",
        serving,
    ),
    "decoding": Part(
        "Text generation", "llama.cpp", "zoo/decoding.py --engines-python={engines}", decoding
    ),
    "startup": Part("A restarted service", "Eager Paddle", "zoo/startup.py", startup),
}


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    name = re.search(r"^model name\s*: (.*)$", cpuinfo, re.MULTILINE)
    vectors = "AVX-512" if "avx512f" in cpuinfo else "AVX2" if "avx2" in cpuinfo else "no AVX2"
    return f"{name[1] if name else platform.machine()}, {os.cpu_count()} cores, {vectors}"


def headline(results: dict[str, Result]) -> str:
    rows = [
        [
            PARTS[name].job,
            PARTS[name].rival,
            f"**{geometric_mean(result.ratios.values()):.2f}×**",
            f"{min(result.ratios.values()):.2f}×",
        ]
        for name, result in results.items()
    ]
    return markdown_table(["Job", "Against", "Geometric mean", "Lowest row"], rows)


def fill(page: Path, sections: dict[str, str]) -> None:
    text = page.read_text()
    for name, section in sections.items():
        opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
        if opening not in text or closing not in text:
            raise ValueError(f"{page} lacks {opening} or {closing}")
        text = f"{text.split(opening)[0]}{opening}\n{section}\n{closing}{text.split(closing)[1]}"
    page.write_text(text)


def write_pages(figures: Path, root: Path = ROOT) -> None:
    results = {
        name: part.describe(json.loads(path.read_text()))
        for name, part in PARTS.items()
        if (path := figures / f"{name}.json").exists()
    }
    machine = f"Measured on one thread ({describe_machine()})."
    tables = {name: result.table for name, result in results.items()}
    fill(root / "docs" / "performance.md", {**tables, "machine": machine})
    fill(root / "README.md", {"headline": f"{headline(results)}\n\n{machine}"})
    panels = {PARTS[name].job: each.ratios for name, each in results.items() if name != "startup"}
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
    for name in () if options.reuse else options.parts:
        script, *arguments = (word.format(**vars(options)) for word in PARTS[name].command.split())
        output = f"--json={options.figures / name}.json"
        subprocess.run([options.zoo, HERE / script, *arguments, output], check=True)
    write_pages(options.figures)


if __name__ == "__main__":
    main()
