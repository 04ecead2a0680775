"""Says what each step of a procedure computes, and how long it takes."""

from __future__ import annotations

import collections
import ctypes
import functools
import time
from array import array
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from sot_compiler import toolchain
from sot_compiler.ir import Kind, Node, topological
from sot_compiler.ir.symbols import Size, evaluate, symbols_in
from sot_compiler.schedule.procedures import Procedure
from sot_compiler.schedule.tree import KernelCall
from sot_compiler.views import Buffer

_Parallel = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 2, *[ctypes.c_void_p] * 2)
_PEAK = """
#include "real.h"

/* Sixteen independent sums keep two multipliers busy whatever their latency. */
enum { SUMS = SOT_REGISTERS > 16 ? 16 : 12 };

#define DEFINE_PEAK(name, T, terms, step)                                \\
    static double name(int64_t rounds, float factor) {                   \\
        T sums[SUMS], by = (T)vf_splat(factor);                          \\
        SOT_UNROLL for (int i = 0; i < SUMS; i++) sums[i] = (T)vf_splat(i); \\
        for (int64_t round = 0; round < rounds; round++)                 \\
            SOT_UNROLL for (int i = 0; i < SUMS; i++) sums[i] = step;    \\
        SOT_UNROLL for (int i = 1; i < SUMS; i++) sums[0] += sums[i];    \\
        volatile float kept = vf_sum((vf)sums[0]);                       \\
        return 2.0 * terms * SUMS * VF * rounds;                         \\
    }
DEFINE_PEAK(floats, vf, 1, vf_fma(sums[i], by, by))
DEFINE_PEAK(pairs, vf, 2, vf_dot_bfloat16(sums[i], (vi)by, (vi)by))
DEFINE_PEAK(plain_quads, vi, 4, vi_dot_quads(sums[i], by, by, 0))
DEFINE_PEAK(quads, vi, 4, vi_dot_quads(sums[i], by, by, SOT_POSSIBLE_EXTENSIONS & 1))

SOT_EXPORT double float32(int64_t rounds, float factor) { return floats(rounds, factor); }
SOT_EXPORT double bfloat16(int64_t rounds, float factor) {
    return (has_extension(SOT_BFLOAT16_DOTS) ? pairs : floats)(rounds, factor);
}
SOT_EXPORT double int8(int64_t rounds, float factor) {
    return (has_extension(SOT_INTEGER_DOTS) ? quads : plain_quads)(rounds, factor);
}
SOT_EXPORT int threads(void) { return sot_threads(); }
"""
_ROUNDS = 200_000


class _Arguments(ctypes.Structure):
    """The start of a ``sot_arguments``."""

    _fields_ = ("pointers", ctypes.c_void_p), ("numbers", ctypes.c_void_p), ("step", ctypes.c_int64)


class Work(NamedTuple):
    name: str
    origins: tuple[Any, ...]
    """Of the nodes that the step computes."""
    flops: float
    """Those of its products, each time that it runs. Other work is bound by memory."""
    kernel: Node | None
    """The node, if it calls a kernel."""


def work_of(procedure: Procedure, symbols: Mapping[str, Any]) -> Iterator[Work]:
    """For each step, in order."""
    written = {buffer for step in procedure.steps for buffer in step.writes}
    stored: dict[Buffer, list[Node]] = collections.defaultdict(list)
    for node, view in procedure.contents.items():
        if view.buffer in written and node.kind is not Kind.VIEW:
            stored[view.buffer].append(node)
    known = {node for nodes in stored.values() for node in nodes}
    for step in procedure.steps:
        roots = dict.fromkeys(node for buffer in step.writes for node in stored[buffer])
        parts = topological((each for root in roots for each in root.inputs), known)
        nodes = [node for node in (*parts, *roots) if node.kind not in (Kind.SOURCE, Kind.VIEW)]
        origins = dict.fromkeys(node.origin for node in nodes if node.origin is not None)
        flops = _flops(step.node) if isinstance(step, KernelCall) and step.node.inputs else 0
        is_known = all(symbol.name in symbols for symbol in symbols_in(flops))
        yield Work(
            step.name,
            tuple(origins),
            evaluate(flops, symbols) if is_known else 0,
            step.node if isinstance(step, KernelCall) else None,
        )


def _flops(node: Node) -> Size:
    count = node.primitive.flops
    return count(node, *node.inputs) if count else 0


class StepTimer:
    """``code`` is a ``sot_code`` that notes the ``seconds`` of each run of each step, by number."""

    def __init__(self, code: bytes) -> None:
        self.seconds: dict[int, list[float]] = collections.defaultdict(list)
        words = array("Q", code)
        parallel = _Parallel(words[0])

        def timed(*arguments: Any) -> None:
            started = time.perf_counter()
            parallel(*arguments)
            seconds = time.perf_counter() - started
            self.seconds[_Arguments.from_address(arguments[-1]).step].append(seconds)

        self._callback = _Parallel(timed)
        words[0] = ctypes.cast(self._callback, ctypes.c_void_p).value or 0
        self.code = words.tobytes()


def peak_flops(arithmetic: str | None = None) -> float:
    """The most operations that the threads in use can do in a second; by default, in float32."""
    return _peak_of_one_core(arithmetic or "float32") * toolchain.submit(_PEAK).result().threads()


@functools.cache
def _peak_of_one_core(arithmetic: str) -> float:
    function = getattr(toolchain.submit(_PEAK).result(), arithmetic)
    function.argtypes, function.restype = (ctypes.c_int64, ctypes.c_float), ctypes.c_double

    def measure() -> float:
        started = time.perf_counter()
        return function(_ROUNDS, 0.5) / (time.perf_counter() - started)

    # Short rounds, so that on a busy machine some of them have the core to themselves.
    return max(measure() for _ in range(50))
