"""Random Python programs, translated against eager.

    python tests/fuzz/programs.py --count 4000 --seed 0

Program N of a run is written from the seed plus N, so `--seed N --count 1 --show` repeats it.
"""

import argparse
import collections
import functools
import gc
import sys
import time

from program_grammar import write_program
from program_runner import judge
from program_shrinker import shrink

MOST_FAILURES = 10


def judge_seed(seed, source, backend):
    """One program in four has symbols for its numbers from the first call."""
    return judge(source, backend, dynamic=seed % 4 == 0 or None)


def fuzz(seeds, backend="replay", on_failure=None):
    """Counts of what happened. A program that is no fair test is only counted as discarded."""
    tally = collections.Counter()
    for seed in seeds:
        source = write_program(seed)
        difference, stats = judge_seed(seed, source, backend)
        if stats is None:
            tally["discarded"] += 1
            continue
        tally.update(
            programs=1,
            failures=int(bool(difference)),
            with_graph=int(stats.graphs > 0),
            no_fallback=int(not stats.fallbacks),
            whole=int(not (stats.fallbacks or stats.breaks)),
            translations=stats.translations,
            hits=stats.cache_hits,
            ops=stats.ops,
        )
        if difference and on_failure:
            on_failure(seed, source, difference)
        if tally["failures"] == MOST_FAILURES:
            break
    return tally


def summary(tally):
    shares = {name: f"{count / max(tally['programs'], 1):.1%}" for name, count in tally.items()}
    return (
        f"{tally['programs']} programs ({tally['discarded']} more discarded), "
        f"{tally['failures']} failed; {shares.get('no_fallback')} ran with no fallback, "
        f"{shares.get('whole')} with no break either, {shares.get('with_graph')} had a graph; "
        f"{tally['translations']} translations, {tally['hits']} cache hits, "
        f"{tally['ops']} operators captured"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="replay")
    parser.add_argument("--shrink", type=int, default=3, help="how many failures to shrink")
    parser.add_argument("--show", action="store_true", help="print the programs")
    options = parser.parse_args()
    seeds = range(options.seed, options.seed + options.count)

    def report(seed, source, difference):
        print(f"seed {seed}: {difference}", flush=True)
        options.shrink -= 1
        if options.shrink >= 0:
            verdict = functools.partial(judge_seed, seed, backend=options.backend)
            small = shrink(source, lambda text: bool(verdict(text).difference))
            print(f"{small}# {verdict(small).difference}\n", flush=True)

    if options.show:
        print(*map(write_program, seeds), sep="\n")
    # Paddle's own objects would make every full collection slow.
    gc.freeze()
    started = time.process_time()
    tally = fuzz(seeds, options.backend, report)
    version = "{}.{}".format(*sys.version_info)
    print(f"Python {version}: {summary(tally)}; {time.process_time() - started:.0f} s")
    return bool(tally["failures"])


if __name__ == "__main__":
    sys.exit(main())
