"""One of the two ranks of test_data_parallel.py. It writes what it found to a JSON file."""

import json
import sys
from pathlib import Path

import paddle
import paddle.distributed as dist
from interop_harness import Net, batch, new_net

import sot_core


class Branching(Net):
    """Each rank leaves other weights unused."""

    def forward(self, x):
        hidden = paddle.tanh(self.first(x))
        return self.last(self.block(hidden) if dist.get_rank() else hidden)


def translate(subject):
    return sot_core.symbolic_translate(subject, wait=True)


WRAPPINGS = {
    "eager": paddle.DataParallel,
    "inside": lambda net, **options: paddle.DataParallel(translate(net), **options),
    "outside": lambda net, **options: translate(paddle.DataParallel(net, **options)),
}


def gradients(model):
    """Of three steps, each of which accumulates two batches and synchronises once."""
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    found = []
    for step in range(3):
        x = batch(seed=2 * step + dist.get_rank())
        with model.no_sync():
            model(x * 2).square().mean().backward()
        model(x).square().mean().backward()
        found += [value for each in model.parameters() for value in each.grad.flatten().tolist()]
        optimizer.step()
        optimizer.clear_grad()
    return found


def exchange(x):
    """All of one shape, so that a collective out of its turn meets the wrong partner."""
    total, peak, unused = x.exp() + 1, x.sin() * 2, x - 1
    before = total * 1
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    dist.all_reduce(unused)
    dist.all_reduce(total)
    mixed = total * peak - before
    for source in range(2):
        dist.broadcast(mixed, source)
        mixed = mixed * 0.5 + x
    parts = []
    dist.all_gather(parts, mixed)
    return paddle.concat([*parts, before, total])


def measure(work, *args):
    sot_core.reset()
    values = work(*args)
    stats = sot_core.stats()
    names = ("native_ops", "breaks", "fallbacks", "demotions")
    return {"values": values, **{name: getattr(stats, name) for name in names}}


def main():
    dist.init_parallel_env()
    rank, report = dist.get_rank(), {}
    for name, wrap in WRAPPINGS.items():
        report[name] = measure(gradients, wrap(new_net()))
        unused = wrap(new_net(Branching), find_unused_parameters=True)
        report[f"{name}, unused"] = measure(gradients, unused)
    # The partner stays eager: two translated ranks could agree on a wrong order.
    for name, function in {
        "eager": exchange,
        "rank 0": exchange if rank else translate(exchange),
    }.items():
        report[f"{name}, collectives"] = measure(
            lambda f: [f(batch(2 * step + rank)).tolist() for step in range(3)], function
        )
    Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main()
