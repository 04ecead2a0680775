"""The most multiply-adds that one core can do, which no matrix product can beat."""

from __future__ import annotations

import time

from sot_compiler import toolchain

_CHAINS = 12  # Independent sums, enough to hide the latency of two multipliers.
_ROUNDS = 200_000
_SOURCE = f"""
SOT_EXPORT float spin(int rounds) {{
    vf sums[{_CHAINS}], factor = vf_splat(1.0f / rounds);
    SOT_UNROLL for (int i = 0; i < {_CHAINS}; i++) sums[i] = vf_splat(i);
    for (int round = 0; round < rounds; round++) {{
        SOT_UNROLL for (int i = 0; i < {_CHAINS}; i++) sums[i] = vf_fma(factor, factor, sums[i]);
    }}
    SOT_UNROLL for (int i = 1; i < {_CHAINS}; i++) sums[0] += sums[i];
    return vf_sum(sums[0]);
}}
"""


def peak_flops() -> float:
    """Floating-point operations a second, in float32, with the vectors that the kernels use."""
    spin = toolchain.submit(_SOURCE).result().spin

    def seconds() -> float:
        start = time.perf_counter()
        spin(_ROUNDS)
        return time.perf_counter() - start

    lanes = toolchain.vector_bytes() // 4
    return 2 * lanes * _CHAINS * _ROUNDS / min(seconds() for _ in range(300))
