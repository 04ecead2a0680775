"""Times the hand-written kernels alone, as a share of the peak of their own arithmetic.

    python benchmarks/kernels.py [PATTERN] [--threads 2]

Each call meets a different copy of its weights, as the layers of a network do, so they are not in
the caches. Operations are counted as the textbook algorithm does them, which lets
Winograd's convolution and causal attention pass 100%.
"""

from __future__ import annotations

import argparse
import ctypes
import itertools
import math
import mmap
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from sot_compiler import toolchain
from sot_compiler.kernels.attention.calls import Scores, attention, attention_grad
from sot_compiler.kernels.calls import NO_EPILOGUE, Code, Operand
from sot_compiler.kernels.conv.calls import (
    Method,
    Stepping,
    conv,
    conv_input_grad,
    conv_weight_grad,
    packed_conv,
    sliding_conv,
)
from sot_compiler.kernels.gemm.calls import matmul
from sot_compiler.kernels.gemm.packed import FORMATS, Packed, packed_matmul, packed_shape
from sot_compiler.profiling import peak_flops

WEIGHT_BYTES = 64 << 20
CHANNELS_LAST, HEADS_INSIDE = (0, 2, 3, 1), (0, 2, 1, 3)


class Memory:
    """The arrays of one case."""

    def __init__(self, weight_bytes: int) -> None:
        self.weight_bytes = weight_bytes
        self.arrays: list[np.ndarray] = []

    def __call__(
        self, *shape: int, order: Sequence[int] | None = None, is_weight: bool = False
    ) -> Operand:
        """``order`` lists the axes from the outermost in memory."""
        size = -(-math.prod(shape) // 16) * 16
        copies = min(max(self.weight_bytes // (4 * size), 1), 128) if is_weight else 1
        # NumPy would ask for huge pages, which Paddle's tensors do not have.
        array = np.frombuffer(mmap.mmap(-1, 4 * copies * size, mmap.MAP_PRIVATE), "float32")
        self.arrays.append(np.random.default_rng(0).standard_normal(dtype="float32", out=array))
        strides, stride = [0] * len(shape), 1
        for axis in reversed(order or range(len(shape))):
            strides[axis], stride = stride, stride * shape[axis]
        pointer = f"p[{len(self.arrays) - 1}] + turn % {copies} * {size}"
        return Operand(pointer, shape, tuple(strides))


Work = tuple[Code, int]
"""A call, and its multiply-adds."""


def matmul_work(arithmetic: str | None, layout: str, m: int, n: int, k: int, new: Memory) -> Work:
    """``layout`` has T for each operand that is transposed."""
    left, right = ((1, 0) if letter == "T" else None for letter in layout)
    a, b = new(m, k, order=left), new(k, n, order=right, is_weight=not left)
    return matmul(
        "float32", new(m, n, is_weight=bool(left)), a, b, NO_EPILOGUE, arithmetic
    ), m * n * k


def packed(weights: str, arithmetic: str | None, k: int, n: int, new: Memory) -> Packed:
    b = new(*packed_shape(weights, k, n), is_weight=True)
    if weights != "float32":  # Words of two harmless halves, whatever they are taken for.
        new.arrays[-1].view("uint32")[:] = 0x3C233C45
    factors = new(k).pointer if weights == "bytes" else None
    return Packed(b.pointer, weights, bool(arithmetic), factors)


def packed_work(weights: str, arithmetic: str | None, m: int, n: int, k: int, new: Memory) -> Work:
    return packed_matmul(new(m, n), new(m, k), packed(weights, arithmetic, k, n, new)), m * n * k


def frozen_conv_work(
    weights: str, arithmetic: str | None, sizes: Sequence[int], new: Memory
) -> Work:
    batch, inputs, outputs, side, size, stride, _ = sizes
    out_side, depth = (side - 1) // stride + 1, inputs * size * size
    x = new(batch, inputs, side, side, order=CHANNELS_LAST if inputs > 4 else None)
    y = new(batch, outputs, out_side, out_side, order=CHANNELS_LAST)
    spare = -inputs % FORMATS[weights].rows * (size > 1)
    filters, planes = (
        packed(weights, arithmetic, (inputs + spare) * size * size, outputs, new),
        None,
    )
    if (size, stride, arithmetic) == (3, 1, None) and inputs >= 16:
        planes = new(36, *packed_shape("float32", inputs, outputs), is_weight=True).pointer
    window = Stepping((stride, stride), (size // 2, size // 2))
    code = packed_conv(y, x, (size, size), window, NO_EPILOGUE, filters, planes)
    return code, batch * out_side**2 * depth * outputs


def conv_work(direction: str, sizes: Sequence[int], new: Memory) -> Work:
    batch, inputs, outputs, side, size, stride, groups = sizes
    out_side = (side - 1) // stride + 1
    x = new(batch, inputs, side, side, order=CHANNELS_LAST if inputs > 4 else None)
    y = new(batch, outputs, out_side, out_side, order=CHANNELS_LAST)
    weight = new(outputs, inputs // groups, size, size, is_weight=True)
    function, *operands = {
        "y": (conv, y, x, weight),
        "dx": (conv_input_grad, x, y, weight),
        "dw": (conv_weight_grad, weight, x, y),
    }[direction]
    window = Stepping((stride, stride), (size // 2, size // 2))
    count = batch * out_side**2 * math.prod(weight.shape)
    if direction == "y" and groups == inputs == outputs and out_side >= 7:
        return sliding_conv(y, x, (size, size), window, NO_EPILOGUE, weight.pointer, False), count
    method = Method(winograd=(size, stride, groups) == (3, 1, 1) and min(inputs, outputs) >= 32)
    return function("float32", *operands, window, groups, method=method), count


def attention_work(direction: str, causal: bool, sizes: Sequence[int], new: Memory) -> Work:
    batch, heads, queries, keys, depth = sizes

    def rows(*counts: int) -> list[Operand]:
        return [new(batch, heads, count, depth, order=HEADS_INSIDE) for count in counts]

    out, q, k, v = rows(queries, queries, keys, keys)
    stats = new(batch, heads, queries, 2).pointer
    arguments = (out, stats, Scores(q, k, depth**-0.5, causal=causal), v)
    call, count = attention(*arguments), 2 * math.prod(sizes)
    if direction == "y":
        return call, count
    grad = attention_grad(tuple(rows(queries, keys, keys)), *rows(queries), *arguments)
    code = f"if (!turn) {{ {call.code} }} {grad.code}"
    return Code(code, call.routines | grad.routines), 2 * count


PRODUCTS = [
    *[(256, 768, 256), (256, 256, 768), (512, 1024, 256), (512, 256, 1024), (1024, 1024, 1024)],
    *[(200, 300, 500), (64, 512, 512), (24, 128, 64), (32, 1024, 1024), (8, 256, 128)],
    *[(8, 64, 64), (4, 384, 128), (4, 1000, 1280), (1, 2048, 512)],
]
# The format of the weights, and to what the activations are rounded.
PAIRINGS = [("float32", None), ("bfloat16", "bfloat16"), ("bytes", "int8")]
BLOCKS = [("bfloat16", None), ("int8", None), ("int8", "int8"), ("int4", None), ("int4", "int8")]
FROZEN_PRODUCTS = [
    *[(1, 3072, 576), (1, 576, 1536), (4, 3072, 576), (16, 1536, 384), (16, 384, 1536)],
    *[(128, 3072, 768), (128, 768, 3072), (49, 2048, 512), (3136, 256, 64), (3136, 24, 72)],
    *[(3136, 64, 256), (784, 512, 128), (196, 256, 1024), (12672, 240, 240), (87296, 48, 48)],
]
# Batch, input channels, output channels, side of the image, side of the filter, stride, groups.
CONVOLUTIONS = [
    *[(4, 3, 64, 112, 7, 2, 1), (4, 3, 32, 112, 3, 2, 1), (4, 64, 64, 28, 3, 1, 1)],
    *[(4, 128, 128, 14, 3, 1, 1), (4, 256, 256, 7, 3, 1, 1), (4, 512, 512, 4, 3, 1, 1)],
    *[(4, 64, 128, 28, 3, 2, 1), (4, 256, 512, 7, 3, 2, 1), (4, 128, 256, 14, 1, 2, 1)],
    *[(1, 64, 64, 56, 3, 1, 1), (1, 96, 24, 176, 3, 1, 1), (1, 32, 48, 208, 3, 2, 1)],
    *[(2, 16, 16, 64, 3, 1, 1), (2, 24, 40, 32, 5, 1, 1), (2, 512, 512, 2, 3, 1, 1)],
    *[(4, 16, 96, 56, 1, 1, 1), (4, 32, 16, 56, 1, 1, 1), (4, 144, 24, 28, 1, 1, 1)],
    *[(4, 32, 192, 14, 1, 1, 1), (4, 576, 96, 7, 1, 1, 1), (4, 160, 960, 4, 1, 1, 1)],
    *[(4, 128, 128, 14, 3, 1, 32), (4, 32, 32, 56, 3, 1, 32), (4, 96, 96, 56, 3, 2, 96)],
    *[(4, 144, 144, 28, 3, 1, 144), (4, 384, 384, 7, 3, 1, 384), (4, 960, 960, 4, 3, 1, 960)],
    *[(2, 96, 96, 28, 7, 1, 96), (4, 152, 152, 14, 3, 1, 19), (4, 32, 64, 28, 3, 1, 32)],
]
# Batch, heads, queries, keys, depth.
ATTENTIONS = [
    *[(4, 4, 128, 128, 64), (1, 4, 512, 512, 64), (2, 8, 49, 49, 32), (2, 4, 12, 12, 16)],
    *[(1, 4, 4, 4, 32), (1, 8, 1, 256, 64)],
]


def cases() -> Iterator[tuple[str, str | None, Callable[[Memory], Work]]]:
    """A name, the arithmetic if it is narrow, and what makes the call."""
    for sizes in PRODUCTS:
        for layout, order in {"NN": (0, 1, 2), "NT": (0, 2, 1), "TN": (2, 1, 0)}.items():
            m, n, k = (sizes[i] for i in order)
            for arithmetic in (None, "bfloat16") if min(sizes) >= 32 else (None,):
                work = partial(matmul_work, arithmetic, layout, m, n, k)
                yield f"matmul {layout} {m}x{n}x{k}", arithmetic, work
    for (weights, arithmetic), (m, n, k) in itertools.product(PAIRINGS + BLOCKS, FROZEN_PRODUCTS):
        work = partial(packed_work, weights, arithmetic, m, n, k)
        yield f"frozen matmul {weights} {m}x{n}x{k}", arithmetic, work
    for sizes in CONVOLUTIONS:
        name = "{}x{}>{} side {} filter {} stride {} groups {}".format(*sizes)
        for direction in ("y", "dx", "dw") if sizes[1] > 4 else ("y", "dw"):
            yield f"conv {direction:2} {name}", None, partial(conv_work, direction, sizes)
        for weights, arithmetic in PAIRINGS if sizes[-1] == 1 else ():
            work = partial(frozen_conv_work, weights, arithmetic, sizes)
            yield f"frozen conv {name}", arithmetic, work
    for sizes in ATTENTIONS:
        for causal in (False, True) if sizes[2] > 100 else (False,):
            for direction in ("y", "dx"):
                name = f"attention {direction:2} {'x'.join(map(str, sizes))}{' causal' * causal}"
                yield name, None, partial(attention_work, direction, causal, sizes)


def seconds_for(call: Code, count: int, memory: Memory, duration: float) -> float:
    """The least time for one call."""
    source = f"""SOT_EXPORT int run(float **p, long turn, long end) {{
        for (; turn < end; turn++) {{ {call.code} }}
        return 0;
    }}"""
    run = toolchain.submit(source, call.routines).result().run
    pointers = (ctypes.c_void_p * len(memory.arrays))(*(a.ctypes.data for a in memory.arrays))
    calls, times, end = 1 + 10**7 // (count + 10**4), [], time.perf_counter() + duration
    while len(times) < 5 or time.perf_counter() < end:
        start, turn = time.perf_counter(), len(times) * calls
        if run(pointers, ctypes.c_long(turn), ctypes.c_long(turn + calls)):
            raise MemoryError
        times.append((time.perf_counter() - start) / calls)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression of names")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.1, help="for each case")
    parser.add_argument("--hot", action="store_true", help="reuse the weights, as a loop does")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(options.threads)
    peaks = {each: peak_flops(each) for each in (None, "bfloat16", "int8")}
    print(
        "Peaks in Gop/s:",
        *(f"{each or 'float32'} {peak / 1e9:.0f}" for each, peak in peaks.items()),
    )
    for work, arithmetic, make in cases():
        name, peak = f"{work}, in {arithmetic or 'float32'}", peaks[arithmetic]
        if re.search(options.pattern, name):
            call, count = make(memory := Memory(0 if options.hot else WEIGHT_BYTES))
            seconds = seconds_for(call, count, memory, options.seconds)
            print(f"{name:72}{seconds * 1e6:9.1f} us {2 * count / seconds / peak:5.0%}", flush=True)


if __name__ == "__main__":
    main()
