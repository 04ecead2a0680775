"""What to try next, with an estimate of its gain from the times that were measured."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from sot_psdb.findings import Advice, CapturedGraph, Uncaptured

_LEAST_GAIN = 1.05
_COMPILING = 4.0
"""What compiling is taken to gain on eager tensor work: about what whole programs gain."""
_PRODUCTS = {"bfloat16": 1.7, "int8": 2.5}
"""What each precision gains on products and convolutions."""
_PACKED_BYTES_A_SECOND = 5e9
_MOST_SPENT_PACKING = 0.5
"""As a share of the products' time."""


def advise(
    graphs: Sequence[CapturedGraph], uncaptured: Sequence[Uncaptured], total: float
) -> list[Advice]:
    """``total`` is the time of the whole job. The best comes first."""
    found = [
        Advice(option, effect, total / max(total - saved, total / 10))
        for option, effect, saved in _savings(graphs, uncaptured)
        if total
    ]
    return sorted((a for a in found if a.speed_up >= _LEAST_GAIN), key=lambda a: -a.speed_up)


def _savings(
    graphs: Sequence[CapturedGraph], uncaptured: Sequence[Uncaptured]
) -> Iterator[tuple[str, str, float]]:
    unasked = sum(each.seconds for each in uncaptured if each.cause == "not asked")
    effect = "translates the Layers, training steps and predictors that run eagerly"
    yield "--all", effect, unasked * (1 - 1 / _COMPILING)

    serving = [each for each in graphs if not each.trains]
    unfrozen = [each for each in serving if each.weight_bytes and not each.is_frozen]
    packing = sum(
        min(g.runs * g.weight_bytes / _PACKED_BYTES_A_SECOND, _MOST_SPENT_PACKING * _products([g]))
        for g in unfrozen
    )
    yield "--freeze", "packs the weights once instead of in each call", packing

    if _has_bfloat16():
        effect = "rounds the operands of products to bfloat16, which changes results a little"
        yield "--precision bfloat16", effect, _products(graphs) * (1 - 1 / _PRODUCTS["bfloat16"])
    effect = "rounds the operands of products to 8 bits; check the accuracy"
    option = "--freeze --precision int8" if unfrozen else "--precision int8"
    yield option, effect, packing + (_products(serving) - packing) * (1 - 1 / _PRODUCTS["int8"])


def _products(graphs: Sequence[CapturedGraph]) -> float:
    """The seconds of the products and convolutions that do not round yet."""
    return sum(
        graph.profiled_runs * step.seconds
        for graph in graphs
        for step in graph.steps
        if step.flops and not step.arithmetic
    )


def _has_bfloat16() -> bool:
    with contextlib.suppress(OSError):
        return "bf16" in Path("/proc/cpuinfo").read_text()
    return False
