"""Measures the figures of docs/performance.md, and writes them into the page and its chart.

    python benchmarks/report.py --torch-python VENV/bin/python [speed] [threads] [costs]

Each part fills the sections of the page that lie between its markers. Run it on a quiet machine.
"""

from __future__ import annotations

import argparse
import os
import platform
import re
import shlex
import statistics
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import costs
import speed
from chart import bar_chart
from speed import Row

DOCS = Path(__file__).parent.parent / "docs"
HEAVY_MODELS = "llama,encoder,resnet18,mobilenet_v2"
MODES = {"infer": "Inference", "train": "Training"}
TORCH = "torch-compile"

Sections = dict[str, str]


def markdown_table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heads, ["---", *["---:"] * (len(heads) - 1)], *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def rows_of(table: dict[str, Row], mode: str) -> dict[str, Row]:
    return {name.split()[0]: row for name, row in table.items() if name.endswith(mode)}


def speedup(rows: Iterable[Row], baseline: str) -> float:
    return statistics.geometric_mean(speed.speedups(list(rows), "sot", baseline))


def milliseconds(row: Row, runner: str) -> str:
    value = row[runner]["step_s"] * 1e3
    return f"{value:.3g}" if value < 100 else f"{value:.0f}"


def step_table(rows: dict[str, Row]) -> str:
    def cells(model: str, row: Row) -> list[str]:
        return [
            model,
            *(milliseconds(row, runner) for runner in ("eager", TORCH, "sot")),
            *(f"{speedup([row], baseline):.2f}x" for baseline in ("eager", TORCH)),
            f"{speed.fma_share(row['sot']):.0%}",
            *(f"{row[runner]['ready_s']:.1f}" for runner in (TORCH, "sot")),
        ]

    heads = ["Model", "Eager, ms", "`torch.compile`, ms", "SOT, ms", "Over eager"]
    heads += ["Over `torch.compile`", "FMA peak", "`torch.compile` ready, s", "SOT ready, s"]
    means = [f"**{speedup(rows.values(), baseline):.2f}x**" for baseline in ("eager", TORCH)]
    last = ["Geometric mean", "", "", "", *means, "", "", ""]
    return markdown_table(heads, [*(cells(*item) for item in rows.items()), last])


def memory_table(rows: dict[str, Row]) -> str:
    def cells(model: str, row: Row) -> list[str]:
        sizes = row["eager"]["peak_bytes"], row["sot"]["peak_bytes"], row["sot"]["code_bytes"]
        return [model, *(f"{size / 1e6:.1f}" for size in sizes)]

    heads = ["Model", "Eager, MB", "SOT, MB", "Of which graphs, guards and code"]
    return markdown_table(heads, (cells(*item) for item in rows.items()))


def describe_machine(torch_python: str, peak_flops: float) -> str:
    def output(*command: str) -> str:
        return subprocess.check_output(command, text=True).strip()

    def version(python: str, package: str) -> str:
        return output(python, "-c", f"import {package}; print({package}.__version__)")

    cpuinfo = Path("/proc/cpuinfo").read_text()
    name = re.search(r"^model name\s*: (.*)$", cpuinfo, re.MULTILINE)
    vectors = "AVX-512" if "avx512f" in cpuinfo else "AVX2" if "avx2" in cpuinfo else "no AVX2"
    compiler = output(*shlex.split(os.environ.get("CC") or "cc"), "--version").splitlines()[0]
    return (
        f"- {name[1] if name else platform.machine()}, {os.cpu_count()} cores, {vectors}. "
        f"The measured FMA peak of one core is {peak_flops / 1e9:.0f} GFLOP/s.\n"
        f"- Python {platform.python_version()}, Paddle {version(sys.executable, 'paddle')}, "
        f"PyTorch {version(torch_python, 'torch')}, {compiler}."
    )


def measure(torch_python: str, *arguments: str) -> dict[str, Row]:
    table = speed.run(speed.parse(["--torch-python", torch_python, *arguments]))
    for name, row in table.items():
        for runner, figures in row.items():
            if "failed" in figures:
                sys.exit(f"{name} failed under {runner}: {figures['failed']}")
    return table


def speed_sections(torch_python: str) -> Sections:
    table = measure(torch_python, f"--runners={TORCH},eager,sot", "--cold", "--memory", "--fma")
    # The peak is the best that the core ever did, or a busy moment would flatter its row.
    peak = max(row["sot"]["peak_flops"] for row in table.values())
    for row in table.values():
        row["sot"]["peak_flops"] = peak
    panels = {
        heading: {model: speedup([row], TORCH) for model, row in rows_of(table, mode).items()}
        for mode, heading in MODES.items()
    }
    (DOCS / "performance.svg").write_text(bar_chart("SOT's speed over torch.compile's", panels))
    return {
        **{mode: step_table(rows_of(table, mode)) for mode in MODES},
        "memory": memory_table(rows_of(table, "train")),
        "machine": describe_machine(torch_python, peak),
    }


def thread_sections(torch_python: str) -> Sections:
    arguments = f"--runners={TORCH},sot", f"--models={HEAVY_MODELS}", "--threads=2"
    lines = [
        [name, milliseconds(row, TORCH), milliseconds(row, "sot"), f"{speedup([row], TORCH):.2f}x"]
        for name, row in measure(torch_python, *arguments).items()
    ]
    heads = ["Model", "`torch.compile`, ms", "SOT, ms", "Over `torch.compile`"]
    return {"threads": markdown_table(heads, lines)}


def cost_sections(torch_python: str) -> Sections:
    lines = [
        [
            getattr(costs, name).__doc__.rstrip("."),
            *(f"{costs.measure(name, runner):.2f}" for runner in ("paddle-jit", "sot")),
        ]
        for name in costs.LIMITS
    ]
    return {"costs": markdown_table(["Cost", "`paddle.jit.sot`", "SOT"], lines)}


def fill(page: str, sections: Sections) -> str:
    for name, text in sections.items():
        opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
        if opening not in page or closing not in page:
            raise ValueError(f"the page lacks {opening} or {closing}")
        page = f"{page.split(opening)[0]}{opening}\n{text}\n{closing}{page.split(closing)[1]}"
    return page


PARTS = {"speed": speed_sections, "threads": thread_sections, "costs": cost_sections}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--torch-python", default=sys.executable, help="a Python with PyTorch")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"{unknown.pop()!r} is not one of {', '.join(PARTS)}")
    page = DOCS / "performance.md"
    for part in options.parts:
        sections = PARTS[part](options.torch_python)
        page.write_text(fill(page.read_text(), sections))


if __name__ == "__main__":
    main()
