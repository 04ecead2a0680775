"""Runs whole programs, unchanged, with plain Python and under ``python -m sot_core --all``.

    sh install.sh PROGRAMS/bin/python
    PROGRAMS/bin/python run.py [FILE_OR_FOLDER ...] [-k WORD] [--demand COLD WARM LOWEST]

No program knows of SOT, and the libraries do the work in their own way. Each program runs three
times on one thread: plainly; with an empty cache; and again with the cache that this left. The
figures are speed-ups over the plain run, in wall time from the end of the imports to the last lap,
so use a quiet machine with a second core for the background. "steady" compares the last third of
the warm run's laps. Results must agree: texts exactly, and numbers within 1%.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
QUIET = {
    "PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK": "True",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "DDE_BACKEND": "paddle",
    "MPLBACKEND": "Agg",
    "PYTHONPATH": str(HERE.resolve()),
    "OMP_NUM_THREADS": "1",
}


def laps_of(program, launcher, folder, verbose):
    env = {
        **os.environ,
        **QUIET,
        "SOT_CACHE_DIR": f"{folder}/cache",
        "PADDLE_PDX_CACHE_HOME": f"{folder}/paddlex",
    }
    run = subprocess.run(
        [sys.executable, *launcher, program], cwd=folder, env=env, capture_output=True, text=True
    )
    if verbose:
        print(run.stdout[-3000:], run.stderr[-3000:], sep="\n")
    if run.returncode:
        raise RuntimeError(f"exit status {run.returncode}: {run.stderr.strip()[-200:]}")
    return json.loads(run.stdout.rpartition("\nLAPS ")[2].splitlines()[0])


def difference(laps, wanted):
    if len(laps) != len(wanted):
        return f"{len(laps)} laps, where the plain run has {len(wanted)}"
    for number, ((_, got), (_, want)) in enumerate(zip(laps, wanted)):
        if not (math.isclose(got, want, rel_tol=1e-2) if isinstance(want, float) else got == want):
            return (
                f"lap {number} gives {str(got)[:60]!r}, where the plain run has {str(want)[:60]!r}"
            )
    return None


def seconds(laps):
    return sum(each for each, _ in laps)


def measure(program, options):
    launcher = ["-m", "sot_core", "--all"]
    with tempfile.TemporaryDirectory() as folder:
        plain, cold, warm = [
            laps_of(program.resolve(), how, folder, options.verbose)
            for how in ([], launcher, launcher)
        ]
    if fault := difference(cold, plain) or difference(warm, plain):
        raise RuntimeError(fault)
    late = -(len(plain) // 3)
    return (
        seconds(plain),
        seconds(plain) / seconds(cold),
        seconds(plain) / seconds(warm),
        seconds(plain[late:]) / seconds(warm[late:]),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("places", nargs="*", type=Path, default=[HERE])
    parser.add_argument("-k", default="")
    parser.add_argument("--demand", type=float, nargs=3, metavar=("COLD", "WARM", "LOWEST"), default=(0, 0, 0),
                        help="the geomeans, and the lowest row when warm; no cold row may be under 1")  # fmt: skip
    parser.add_argument(
        "--json", type=Path, help="write each program's plain seconds and speed-ups there"
    )
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    programs = [
        f
        for place in options.places
        for f in (sorted(place.glob("job_*.py")) if place.is_dir() else [place])
    ]
    programs, rows = [each for each in programs if options.k in each.stem], {}
    table = {}

    print(f"{'':22}{'plain, s':>9}{'cold':>8}{'warm':>8}{'steady':>8}")
    for program in programs:
        name = program.stem.removeprefix("job_")
        try:
            table[name] = plain, *rows[name] = measure(program, options)
            print(
                f"{name:22}{plain:9.1f}" + "".join(f"{ratio:7.2f}x" for ratio in rows[name]),
                flush=True,
            )
        except RuntimeError as error:
            print(f"{name:22}failed: {error}", flush=True)
    if options.json:
        options.json.write_text(json.dumps(table))
    if not rows:
        return "no program ran"
    cold, warm, steady = (statistics.geometric_mean(column) for column in zip(*rows.values()))
    coldest, worst = (min(rows, key=lambda name: rows[name][column]) for column in (0, 1))
    print(
        f"{len(rows)} of {len(programs)} right; geomean cold {cold:.2f}x (lowest {rows[coldest][0]:.2f}x), "
        f"warm {warm:.2f}x (lowest {rows[worst][1]:.2f}x, {worst}), steady {steady:.2f}x"
    )
    falls_short = any(
        got < wanted for got, wanted in zip((cold, warm, rows[worst][1]), options.demand)
    )
    return (
        len(rows) < len(programs) or falls_short or (any(options.demand) and rows[coldest][0] < 1)
    )


if __name__ == "__main__":
    sys.exit(main())
