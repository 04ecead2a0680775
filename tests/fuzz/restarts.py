"""Edits programs between two processes that share a compile cache, and compares each with eager.

    python tests/fuzz/restarts.py [--first SEED] [--count N] [--show SEED]

Each pair of processes has two hash seeds, and runs many programs, since importing Paddle takes
longer than they do.
"""

import argparse
import collections
import json
import os
import pathlib
import re
import subprocess
import sys
import tempfile
import warnings

from restart_programs import PRELUDE, SECRET, pair_for

PROGRAMS_IN_A_PROCESS = 250


def outcome(source, seed, jit):
    import numpy as np
    import paddle

    scope = {"__name__": f"program_{seed}"}
    try:
        with np.printoptions():
            exec(compile(source, f"program_{seed}.py", "exec"), scope)
            x, facts = jit(scope["main"])(paddle.ones([2]), SECRET, scope["options"])
    except Exception as error:
        return type(error).__name__
    plain = [
        each.numpy().round(3).tolist() if paddle.is_tensor(each) else each for each in (x, *facts)
    ]
    return re.sub(r" at 0x\w+", "", repr(plain))


def run_programs(seeds, version):
    """Prints a line for each program."""
    import sot_core
    from sot_core.runtime import translation

    warnings.simplefilter("ignore")
    traces, trace = [], translation.Tracer
    translation.Tracer = lambda *args: traces.append(0) or trace(*args)
    for seed in seeds:
        source, faults = pair_for(seed)[version], sot_core.stats().cache_faults
        traces.clear()
        wanted = outcome(source, seed, lambda function: function)
        found = outcome(source, seed, sot_core.symbolic_translate(wait=True))
        if sot_core.stats().cache_faults > faults:
            found = "a fault in keeping or restoring"
        print(json.dumps([seed, found, wanted, len(traces)]), flush=True)


def fuzz(seeds, cache):
    """Gives the failures, and how many of the second runs were traced or restored."""
    failures, tally = [], collections.Counter()
    for start in range(seeds.start, seeds.stop, PROGRAMS_IN_A_PROCESS):
        count = min(PROGRAMS_IN_A_PROCESS, seeds.stop - start)
        for version in (0, 1):
            arguments = [f"--first={start}", f"--count={count}", f"--version={version}"]
            settings = {"SOT_CACHE_DIR": str(cache), "PYTHONHASHSEED": str(start + version + 1)}
            command = [sys.executable, __file__, *arguments]
            done = subprocess.run(command, env={**os.environ, **settings}, capture_output=True)
            lines = [json.loads(line) for line in done.stdout.splitlines()]
            if len(lines) < count:
                failures.append(
                    f"seed {start + len(lines)} ended the process: {done.stderr[-500:]}"
                )
            for seed, found, wanted, traces in lines:
                if found != wanted:
                    failures.append(f"seed {seed}, run {version + 1}: {found}, eager has {wanted}")
                kind = "unchanged" if len({*pair_for(seed)}) == 1 else "edited"
                tally[f"{kind} and {'traced' if traces else 'restored'}"] += version
    words = re.compile("|".join(SECRET.split()[-2:]).encode(), re.IGNORECASE)
    telling = [path for path in pathlib.Path(cache).iterdir() if words.search(path.read_bytes())]
    return [*failures, *(f"{path.name} holds the request" for path in telling)], tally


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--show", type=int, help="print the two programs of this seed")
    parser.add_argument("--version", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.count)
    if options.show is not None:
        return print(*(each.removeprefix(PRELUDE) for each in pair_for(options.show)))
    if options.version is not None:
        return run_programs(seeds, options.version)
    with tempfile.TemporaryDirectory() as cache:
        failures, tally = fuzz(seeds, cache)
    print(*failures, f"{len(seeds)} pairs, {len(failures)} failures: {dict(tally)}", sep="\n")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
