"""Measures one workload under one runner, for speed.py.

    worker.py --serve JOB RUNNER MODEL MODE THREADS

Replies are lines of JSON. Frameworks are imported late, as an environment may have only one.
"""

from __future__ import annotations

import ctypes
import gc
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import racing

THREADS = int(os.environ.get("OMP_NUM_THREADS", "1"))

Replies = Iterator[dict[str, Any]]


class PaddleWorkload:
    def __init__(self, runner: str, model: str, mode: str) -> None:
        import paddle
        from paddle_models import MODELS

        paddle.base.core.set_num_threads(THREADS)
        paddle.seed(0)
        self.name, self.trains = (model, mode), mode == "train"
        self.layer, self.inputs = MODELS[model]()
        self.layer.train() if self.trains else self.layer.eval()
        self.parameters, self.no_grad = self.layer.parameters(), paddle.no_grad
        with paddle.no_grad():
            self.seed = paddle.randn(self.layer(*self.inputs).shape)
        self.call = self.layer
        self.settle: Callable[[], object] = lambda: None
        if runner == "paddle-jit":
            self.call = paddle.jit.to_static(self.layer, full_graph=False)
        elif runner.partition(":")[0] == "sot":
            from sot_core import symbolic_translate, wait_until_compiled

            self.call = symbolic_translate(self.layer, backend=runner.partition(":")[2] or "auto")
            self.settle = wait_until_compiled
        elif runner != "eager":
            raise ValueError(f"there is no runner called {runner!r}")

    def step(self, keep: bool = False) -> list[Any]:
        """If ``keep``, returns the output and, in training, all the gradients."""
        if not self.trains:
            with self.no_grad():
                out = self.call(*self.inputs)
            return [out.numpy()] if keep else []
        out = self.call(*self.inputs)
        out.backward(self.seed)
        kept = [out.numpy(), self._gradients()] if keep else []
        for parameter in self.parameters:
            parameter.clear_gradient(False)
        return kept

    def _gradients(self) -> Any:
        import numpy as np

        grads = (parameter.grad for parameter in self.parameters)
        return np.concatenate([grad.numpy().ravel() for grad in grads if grad is not None])

    def check(self) -> None:
        from numpy.linalg import norm

        expected = PaddleWorkload("eager", *self.name).step(keep=True)
        # Gradients get more room: one rounding can flip a ReLU, or a max, upstream.
        for got, want, limit in zip(self.step(keep=True), expected, (1e-3, 5e-2)):
            if not (error := norm(got - want) / norm(want)) < limit:
                raise AssertionError(f"differs from eager by {error:.1e}")


class TorchWorkload:
    def __init__(self, runner: str, model: str, mode: str) -> None:
        import torch
        from torch_models import MODELS

        torch.set_num_threads(THREADS)
        torch.manual_seed(0)
        layer, self.inputs = MODELS[model]()
        self.trains, self.no_grad = mode == "train", torch.no_grad
        layer.train(self.trains)
        with torch.no_grad():
            self.seed = torch.randn_like(layer(*self.inputs))
        self.call = torch.compile(layer) if runner == "torch-compile" else layer
        self.parameters = list(layer.parameters())

    def step(self) -> None:
        if not self.trains:
            with self.no_grad():
                self.call(*self.inputs)
            return
        self.call(*self.inputs).backward(self.seed)
        for parameter in self.parameters:
            parameter.grad = None

    def settle(self) -> None:
        """torch.compile compiles within the first call."""

    def check(self) -> None:
        """The weights are not Paddle's, so there is nothing to compare with."""


def time_steps(runner: str, model: str, mode: str) -> Replies:
    """Warms up, then times one round for each line on standard input."""
    kind = TorchWorkload if runner.startswith("torch") else PaddleWorkload
    workload = kind(runner, model, mode)
    start = time.perf_counter()
    workload.step()
    first_call = time.perf_counter() - start
    workload.step()
    workload.settle()
    ready = time.perf_counter() - start
    workload.step()
    workload.check()
    yield {"first_call_s": first_call, "ready_s": ready}
    for _ in sys.stdin:
        yield {"step_s": racing.time_a_round(workload.step)}


def peak_memory(runner: str, model: str, mode: str) -> Replies:
    """The most memory held during warm steps, beyond the model's own. Needs Linux and glibc.

    It counts all that a runner keeps between steps. ``code_bytes`` is the part that is there
    before any compiled code has run: graphs, guards and code, but no buffers.
    """

    def status(field: str) -> int:
        return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])

    def release_free_memory() -> None:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)

    workload = PaddleWorkload(runner, model, mode)
    release_free_memory()
    before = status("RssAnon")
    workload.step()
    workload.settle()
    release_free_memory()
    code = status("RssAnon") - before
    for _ in range(2):
        workload.step()
        workload.settle()
    release_free_memory()
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
    for _ in range(3):
        workload.step()
    yield {"peak_bytes": status("VmHWM") - status("RssFile") - before, "code_bytes": code}


def count_flops(runner: str, model: str, mode: str) -> Replies:
    """The operations in a step's products and convolutions, done as the textbook does them."""
    from sot_compiler.profiling import peak_flops
    from sot_core import min_graph_size_guard, symbolic_translate

    total = 0

    def counting(graph: Any, example_inputs: Any) -> Callable[..., Any]:
        def run(*inputs: Any) -> Any:
            nonlocal total
            total += sum(map(_flops, graph.statements))
            return graph.replay(*inputs)

        return run

    workload = PaddleWorkload("eager", model, mode)
    workload.call = symbolic_translate(workload.layer, backend=counting, dynamic=False, wait=True)
    with min_graph_size_guard(0):
        workload.step()
        total = 0
        workload.step()
    yield {"flops": total, "peak_flops": peak_flops()}


def _flops(statement: Any) -> int:
    operation = statement.name.rpartition(".")[2].strip("_")
    if operation not in ("matmul", "linear", "conv2d", "depthwise_conv2d"):
        return 0
    x, weight = (value.meta for value in statement.inputs[:2])
    terms = math.prod(weight.shape[1:]) if "conv" in operation else x.shape[-1]
    gradients = statement.grad_enabled * sum(not meta.stop_gradient for meta in (x, weight))
    return 2 * terms * math.prod(statement.shapes[0]) * (1 + gradients)


JOBS = {"time": time_steps, "memory": peak_memory, "flops": count_flops}


def main(job: str, *workload: str) -> None:
    reply = racing.replier()
    try:
        for answer in JOBS[job](*workload):
            reply(answer)
    except Exception as error:
        reply({"failed": f"{type(error).__name__}: {error}"[:120]})
        raise


if __name__ == "__main__":
    _serve, *arguments, _threads = sys.argv[1:]
    main(*arguments)
