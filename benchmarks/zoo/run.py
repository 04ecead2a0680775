"""Runs third-party models translated and eagerly, and compares results and step times.

    sh install.sh VENV/bin/python    # Python 3.11; then install this project there too
    VENV/bin/python run.py [MODEL ...] [--modes eval,train] [--translator sot|paddle-jit]

Each model gets a process of its own. It fails if a model differs from eager, if a compiled
graph is demoted, or if the set misses one of the targets below.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np
import paddle
import zoo

sys.path.append(str(Path(__file__).parents[1]))
from racing import seconds

GEOMEAN_SPEEDUP = {"eval": 2.0, "train": 1.5}
LOWEST_SPEEDUP = 0.9
SHARE_WITHOUT_FALLBACK = 0.9


def stepper(name, mode, wrap):
    """Returns a function that runs one step and gives its outputs and gradients."""
    layer, args, kwargs = zoo.MODELS[name]()
    layer.train() if mode == "train" else layer.eval()
    call, parameters = wrap(layer), layer.parameters()

    def step():
        # Some models write into the batch that they are given.
        fresh = [dict(arg) if isinstance(arg, dict) else arg for arg in args]
        layer.clear_gradients(False)
        with paddle.set_grad_enabled(mode == "train"):
            output = call(*fresh, **kwargs)
        if mode == "train":
            zoo.scalar_loss(output).backward()
        return output, parameters

    return step


def observe(step):
    paddle.seed(1), np.random.seed(1)
    output, parameters = step()
    grads = [p.grad.numpy().ravel() for p in parameters if p.grad is not None]
    return [t.numpy() for t in zoo.tensors(output)], [np.concatenate(grads)] if grads else []


def check(got, want):
    # Gradients get more room: one rounding can flip a ReLU, or a max, upstream.
    for ours, eagers, limit in zip(got, want, (2e-3, 5e-2)):
        assert [a.shape for a in ours] == [a.shape for a in eagers], "shapes differ from eager's"
        for a, b in zip(ours, eagers):
            error = np.linalg.norm(a.astype(float) - b) / (np.linalg.norm(b.astype(float)) + 1e-6)
            assert error < limit, f"differs from eager by {error:.1e}"


def measure(name, mode, translator):
    def wrap(layer):
        if translator == "paddle-jit":
            return paddle.jit.to_static(layer, full_graph=False)
        from sot_core import symbolic_translate

        return symbolic_translate(layer, wait=True)

    eager, translated = stepper(name, mode, lambda layer: layer), stepper(name, mode, wrap)
    start = time.perf_counter()
    for _ in range(3):
        check(observe(translated), observe(eager))
    row = {"ready_s": round(time.perf_counter() - start, 1)}
    row["speedup"] = statistics.median(seconds(eager) / seconds(translated) for _ in range(15))
    if translator == "sot":
        stats = sys.modules["sot_core"].stats()
        assert not stats.demotions, f"{stats.demotions} demotions"
        row |= {key: getattr(stats, key) for key in ("graphs", "breaks", "fallbacks")}
        row["native"] = f"{stats.native_ops}/{stats.ops}"
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=list(zoo.MODELS))
    parser.add_argument("--modes", default="eval,train")
    parser.add_argument("--translator", default="sot", choices=["sot", "paddle-jit"])
    parser.add_argument("--json", type=Path, help="a file for the figures")
    options = parser.parse_args()

    summaries, holds, results = [], True, {}
    for mode in options.modes.split(","):
        names, rows = [n for n in options.models if mode == "eval" or n in zoo.TRAINABLE], []
        for name in names:
            command = [sys.executable, __file__, "--serve", name, mode, options.translator]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                print(f"{name:20}{mode:6}FAILED {' '.join(done.stderr.split())[-150:]}", flush=True)
                continue
            rows.append(row := json.loads(done.stdout.splitlines()[-1]))
            results.setdefault(name, {})[mode] = row
            rest = " ".join(f"{key}={value}" for key, value in row.items() if key != "speedup")
            print(f"{name:20}{mode:6}{row['speedup']:5.2f}x {rest}", flush=True)
        if not names:
            continue
        speedups = [row["speedup"] for row in rows] or [float("nan")]
        mean, clean = (
            statistics.geometric_mean(speedups),
            sum(r.get("fallbacks") == 0 for r in rows),
        )
        summaries.append(
            f"{mode}: {len(rows)} of {len(names)} right, {clean} without fallback, "
            f"geomean {mean:.2f}x eager, lowest {min(speedups):.2f}x"
        )
        holds &= len(rows) == len(names) and clean >= SHARE_WITHOUT_FALLBACK * len(names)
        holds &= mean >= GEOMEAN_SPEEDUP[mode] and min(speedups) >= LOWEST_SPEEDUP
    print("; ".join(summaries))
    if options.json:
        options.json.write_text(json.dumps(results))
    return not holds


if __name__ == "__main__":
    if sys.argv[1:2] != ["--serve"]:
        sys.exit(main())
    print(json.dumps(measure(*sys.argv[2:])))
