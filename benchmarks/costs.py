"""What translation costs, beside eager Paddle and paddle.jit.sot in the same run.

    python costs.py [overhead] [first_call] [growth] [shapes] [memory] [--only paddle-jit]

Prints each figure with its limit, and fails if one is past it.
"""

import argparse
import gc
import json
import os
import subprocess
import sys
import tempfile

from racing import seconds


def overhead(jit, settle):
    """Microseconds for a cached call of x + 1."""
    x, call = paddle.ones([4]), jit(lambda x: x + 1)
    call(x), settle(), call(x)
    return min(seconds(lambda: [call(x) for _ in range(1000)]) for _ in range(20)) * 1e3


def first_call(jit, settle):
    """Seconds until the first results of four models, with nothing cached."""
    from paddle_models import MODELS

    total = 0
    for name in ("lstm", "llama_short", "branchy", "mobilenet_v2"):
        layer, inputs = MODELS[name]()
        total += seconds(jit(lambda layer, inputs: layer(*inputs)), layer, inputs)
        settle()
    return total


def growth(jit, settle):
    """Time to translate and compile 3,000 operators over the time for 300."""

    def chain(x, steps):
        for _ in steps:
            x = (x * 0.5).sin()
        return x

    def ready(length):
        own_code = type(chain)(chain.__code__.replace(co_name=f"chain{length}"), globals())
        return seconds(lambda: (jit(own_code)(paddle.ones([8]), (0,) * (length // 2)), settle()))

    ready(30)
    return ready(3000) / ready(300)


def shapes(jit, settle):
    """Time over eager's for 40 sequence lengths never seen before, compilation included."""
    layer = paddle.nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0)
    layer.eval()
    call = jit(lambda x: layer(x))
    with paddle.no_grad():
        for length in (5, 6, 7, 8):
            call(paddle.randn([2, length, 64])), settle()
        batches = [paddle.randn([2, length, 64]) for length in range(10, 90, 2)]
        spent = seconds(lambda: ([call(x) for x in batches], settle()))
        assert paddle.allclose(call(batches[7]), layer(batches[7]), atol=1e-4)
        return spent / min(seconds(lambda: [layer(x) for x in batches]) for _ in range(3))


def memory(jit, settle):
    """Megabytes kept after 100 models of 1 MB each were translated, run and dropped."""

    def resident():
        gc.collect()
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6

    def live_and_die():
        net = paddle.nn.Sequential(*(paddle.nn.Linear(128, 128) for _ in range(16)))
        jit(lambda net, x: net(x))(net, paddle.ones([2, 128])).sum().backward()
        settle()
        gc.collect()

    for _ in range(5):
        live_and_die()
    before = resident()
    for _ in range(100):
        live_and_die()
    return resident() - before


# Each limit is a function of paddle.jit.sot's figure in the same run.
LIMITS = {
    "overhead": lambda peer: peer / 10,
    "first_call": lambda peer: peer / 2,
    "growth": lambda peer: 12,
    "shapes": lambda peer: 0.8,
    "memory": lambda peer: 15,
}


def measure(name, runner):
    with tempfile.TemporaryDirectory() as cache:
        done = subprocess.run(
            [sys.executable, "-W", "ignore", __file__, "--serve", name, runner],
            env={
                **os.environ,
                "OMP_NUM_THREADS": "1",
                "MIN_GRAPH_SIZE": "0",
                "SOT_CACHE_DIR": cache,
            },
            capture_output=True,
            text=True,
        )
    if done.returncode:
        print(f"{name} under {runner} failed: {done.stderr.strip()[-300:]}")
        return float("nan")
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("figures", nargs="*", default=list(LIMITS))
    parser.add_argument("--only", choices=["paddle-jit"], help="measure just the peer")
    options = parser.parse_args()
    missed = []
    for name in options.figures:
        peer = measure(name, "paddle-jit")
        ours = float("nan") if options.only else measure(name, "sot")
        limit = LIMITS[name](peer)
        print(f"{name:11} sot {ours:7.2f}  limit {limit:7.2f}  paddle-jit {peer:7.2f}", end="  ")
        print(globals()[name].__doc__, flush=True)
        if not ours <= limit:
            missed.append(f"{name} {ours:.2f} > {limit:.2f}")
    print("; ".join(missed) or "all within their limits")
    return bool(missed)


if __name__ == "__main__":
    if sys.argv[1:2] != ["--serve"]:
        sys.exit(main())
    import paddle

    if sys.argv[3] == "sot":
        from sot_core import symbolic_translate, wait_until_compiled
    else:
        from paddle.jit.sot import symbolic_translate

        wait_until_compiled = tuple
    print(globals()[sys.argv[2]](symbolic_translate, wait_until_compiled))
