"""Times the workloads under eager Paddle, paddle.jit, this project and torch.compile.

    python benchmarks/speed.py --runners eager,paddle-jit,sot [--models mlp,llama] [--threads 1]
    python benchmarks/speed.py --runners torch-compile,sot --torch-python VENV/bin/python

Each runner lives in a process of its own. The processes take turns in short rounds, so that a
noisy machine slows them alike, and the median round counts. ``sot:NAME`` picks a backend. "infer"
is eval() under no_grad; "train" is forward, backward and clearing the gradients. A Paddle runner
whose outputs or gradients differ from eager's is reported as failed and gets no time.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import racing

MODELS = "mlp,lstm,branchy,box_loss,llama_short,llama,encoder,resnet18,mobilenet_v2"

Row = dict[str, dict[str, Any]]
"""Each runner's figures for one model in one mode."""

CRASHED = {"failed": "crashed"}


class Worker:
    """A process of worker.py. ``figures`` is its first reply."""

    def __init__(self, options: argparse.Namespace, job: str, runner: str, *workload: str) -> None:
        python = options.torch_python if runner.startswith("torch") else sys.executable
        script, arguments = Path(__file__).with_name("worker.py"), [job, runner, *workload]
        self._process = racing.Contestant(
            python, script, arguments, options.threads, options.verbose
        )
        self.figures = self._process.hear() or CRASHED.copy()
        self._rounds: list[float] = []

    def time_round(self) -> None:
        if "failed" not in self.figures:
            reply = self._process.ask() or CRASHED
            self.figures |= reply
            self._rounds.append(reply.get("step_s", 0))

    def finish(self) -> dict[str, Any]:
        self._process.dismiss()
        if "failed" in self.figures:
            return {"failed": self.figures["failed"]}
        return self.figures | ({"step_s": statistics.median(self._rounds)} if self._rounds else {})


def measure(model: str, mode: str, options: argparse.Namespace) -> Row:
    workers = {runner: Worker(options, "time", runner, model, mode) for runner in options.runners}
    for _ in range(options.rounds):
        for worker in workers.values():
            worker.time_round()
    row = {runner: worker.finish() for runner, worker in workers.items()}
    for runner, figures in row.items():
        if "failed" in figures or runner.startswith("torch"):
            continue
        if options.memory and mode == "train":
            figures |= Worker(options, "memory", runner, model, mode).finish()
        if options.fma and runner.startswith("sot"):
            figures |= Worker(options, "flops", runner, model, mode).finish()
    return row


def fma_share(figures: dict[str, Any]) -> float:
    return figures["flops"] / figures["step_s"] / figures["peak_flops"]


def speedups(rows: Sequence[Row], runner: str, baseline: str) -> list[float]:
    """For the rows in which both ran."""
    pairs = [(row[baseline].get("step_s"), row[runner].get("step_s")) for row in rows]
    return [theirs / ours for theirs, ours in pairs if theirs and ours]


def describe(row: Row, runner: str, baseline: str) -> str:
    figures = row[runner]
    if "failed" in figures:
        return f"FAILED {figures['failed']}"
    speedup = "".join(f"{ratio:5.2f}x" for ratio in speedups([row], runner, baseline))
    text = f"{figures['step_s'] * 1e3:9.3f} ms {speedup:6} {figures['ready_s']:5.1f} s"
    if "peak_bytes" in figures:
        text += f" {figures['peak_bytes'] / 1e6:6.1f} MB"
    if "flops" in figures:
        text += f" {fma_share(figures):4.0%} of the FMA peak"
    return text


@contextlib.contextmanager
def empty_caches() -> Iterator[None]:
    before = dict(os.environ)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SOT_CACHE_DIR"] = os.path.join(folder, "sot")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(folder, "torch")
        yield
    os.environ.clear()
    os.environ.update(before)


def run(options: argparse.Namespace) -> dict[str, Row]:
    """Prints each row as it is measured, and returns them by "MODEL MODE"."""
    first, table = options.runners[0], {}
    print(f"per step, speed-up over {first}, time until compiled; {options.threads} thread(s)")
    print(" " * 19 + " | ".join(f"{runner:^27}" for runner in options.runners))
    with empty_caches() if options.cold else contextlib.nullcontext():
        for mode in options.modes:
            for model in options.models:
                row = table[f"{model} {mode}"] = measure(model, mode, options)
                cells = (describe(row, runner, first) for runner in options.runners)
                print(f"{model:13}{mode:6}" + " | ".join(cells), flush=True)
    for mode in options.modes:
        rows = [row for name, row in table.items() if name.endswith(mode)]
        for runner in options.runners[1:]:
            if ratios := speedups(rows, runner, first):
                mean, ran = statistics.geometric_mean(ratios), f"{len(ratios)} of {len(rows)} ran"
                print(f"geomean {mode} {runner}: {mean:.2f}x {first} ({ran})")
    return table


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    def names(text: str) -> list[str]:
        return text.split(",")

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runners", type=names, default="eager,paddle-jit,sot")
    parser.add_argument("--models", type=names, default=MODELS)
    parser.add_argument("--modes", type=names, default="infer,train")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--torch-python", default=sys.executable)
    parser.add_argument("--cold", action="store_true", help="start with empty disk caches")
    parser.add_argument("--memory", action="store_true", help="add the peak memory in training")
    parser.add_argument("--fma", action="store_true", help="add the share of the FMA peak")
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    parser.add_argument("--verbose", action="store_true", help="show the runners' output")
    options = parser.parse_args(arguments)
    if options.rounds < 1 or options.threads < 1:
        parser.error("--rounds and --threads must be at least 1")
    if not set(options.modes) <= {"infer", "train"}:
        parser.error("--modes takes infer, train or both")
    return options


def main() -> bool:
    options = parse()
    table = run(options)
    if options.json:
        options.json.write_text(json.dumps(table, indent=1))
    return any("failed" in figures for row in table.values() for figures in row.values())


if __name__ == "__main__":
    sys.exit(main())
