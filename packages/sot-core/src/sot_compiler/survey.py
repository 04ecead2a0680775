"""Finds the routines that kernels call, by compiling small functions of every kind.

So a new routine or variant is found without being listed, as long as a sample here leads to it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from sot_compiler import ir
from sot_compiler.compiler import Request, compile_function
from sot_compiler.ir import Node
from sot_compiler.ir.primitives import selections
from sot_compiler.ir.symbols import Symbol
from sot_compiler.kernels.routines import THREADS, Routine
from sot_compiler.options import Options

_WEIGHTS = None, "bfloat16", "int8", "int4"
_PRECISIONS = None, "bfloat16", "int8"


def common_routines() -> list[Routine]:
    """Those of models in float32: frozen, as they are, and in training."""
    return _routines_of([_request("float32", is_frozen=True), _request("float32", trains=True)])


def all_routines() -> list[Routine]:
    choices = itertools.product(_WEIGHTS, _PRECISIONS)
    narrow = [Options(weights=weights, precision=precision) for weights, precision in choices]
    requests = [_request("float32", is_frozen=True)._replace(options=each) for each in narrow[1:]]
    requests += [_request("float32", trains=True)._replace(options=Options(precision="bfloat16"))]
    requests += [_request("float64", trains=True)]
    return [*dict.fromkeys([*common_routines(), *_routines_of(requests)])]


def _routines_of(requests: Iterable[Request]) -> list[Routine]:
    found, steps = [THREADS], [step for each in requests for step in compile_function(each).steps]
    pending = [routine for step in steps for routine in step.routines]
    while pending:
        found.append(routine := pending.pop())
        pending += routine.needs
    return sorted(set(found), key=repr)


def _request(dtype: str, *, is_frozen: bool = False, trains: bool = False) -> Request:
    samples = _Samples(dtype, is_frozen, trains)
    smooth = [*samples.products(), *samples.convolutions(), *samples.others()]
    outputs = *smooth, *samples.without_gradients(), *samples.selections()
    function = ir.Function(tuple(samples.inputs), outputs)
    return Request(function, (), range(len(smooth)) if trains else ())


class _Samples:
    def __init__(self, dtype: str, is_frozen: bool, trains: bool) -> None:
        self._dtype, self._is_frozen, self._trains = dtype, is_frozen, trains
        self.inputs: list[Node] = []

    def _input(self, *shape: int, dtype: str = "", **facts: Any) -> Node:
        trained = self._trains and not dtype
        self.inputs.append(ir.placeholder(shape, dtype or self._dtype, trained=trained, **facts))
        return self.inputs[-1]

    def _weight(self, *shape: int) -> Node:
        return self._input(*shape, learned=True, frozen=self._is_frozen)

    def products(self) -> Iterator[Node]:
        for rows, terms, columns in (1, 256, 256), (8, 8, 8), (256, 256, 256):
            yield self._input(rows, terms) @ self._weight(terms, columns)
            yield self._input(rows, terms) @ ir.swap_last(self._weight(columns, terms))
        yield self._input(4, 128, 128) @ self._input(4, 128, 128)
        yield self._input(2, 256) @ ir.swap_last(self._input(2, 256))
        # An embedding whose table is also the output layer.
        table, tokens = self._weight(512, 256), self._input(8, dtype="int64")
        yield ir.gather(table, [tokens]) @ ir.swap_last(table)

    def convolutions(self) -> Iterator[Node]:
        kinds = [(3, 1), (64, 1), (64, 16), (64, 2), (64, 64)]
        for (channels, groups), size, stride in itertools.product(kinds, (1, 3, 5, 7), (1, 2)):
            if size <= 3 or groups == channels:
                window = ir.Window((size, size), (stride, stride), (size // 2, size // 2))
                weight = self._weight(64, channels // groups, size, size)
                image = self._input(2, channels, 32, 32)
                yield ir.conv(image, weight, window, groups, [32 // stride] * 2)
        for size in 2, 4:
            window = ir.Window((size, size), (2, 2), (size // 2 - 1, size // 2 - 1))
            image, weight = self._input(2, 64, 16, 16), self._weight(64, 64, size, size)
            yield ir.conv_input_grad(image, weight, window, 1, (2, 64, 32, 32))
        window = ir.Window((3, 3), (1, 1), (1, 1))
        yield ir.conv(self._input(1, 256, 2, 2), self._weight(256, 256, 3, 3), window, 1, [2, 2])
        spread = ir.conv(
            self._input(2, 64, 32, 32), self._weight(64, 1, 3, 3), window, 64, [32, 32]
        )
        pointwise = ir.Window((1, 1), (1, 1), (0, 0))
        yield ir.conv(spread, self._weight(64, 64, 1, 1), pointwise, 1, [32, 32])
        expanded = ir.conv(
            self._input(1, 64, 32, 32), self._weight(64, 64, 1, 1), pointwise, 1, [32, 32]
        )
        for size, stride in itertools.product((3, 5, 7), (1, 2)):
            window = ir.Window((size, size), (stride, stride), (size // 2, size // 2))
            yield ir.conv(expanded, self._weight(64, 1, size, size), window, 64, [32 // stride] * 2)
        patches = ir.Window((4, 4), (4, 4), (0, 0))
        yield ir.conv(self._input(2, 3, 32, 32), self._weight(64, 3, 4, 4), patches, 1, [8, 8])

    def others(self) -> Iterator[Node]:
        yield ir.pool(
            "max", self._input(2, 64, 32, 32), ir.Window((3, 3), (2, 2), (1, 1)), [16, 16]
        )
        yield ir.permute(self._input(2, 256, 256), [0, 2, 1])
        if self._dtype == "float32":
            heads = [self._input(2, 4, 64, 64) for _ in range(3)]
            yield ir.attention(heads[0], heads[1], heads[2], None, 0.125, False)[0]

    def without_gradients(self) -> Iterator[Node]:
        image, spans = (
            self._input(2, 64, 32, 32, dtype=self._dtype),
            self._input(4, 4, dtype=self._dtype),
        )
        yield ir.pool_regions(image, spans, self._input(4, dtype="int64"), [7, 7], 2)
        yield ir.argsort(self._input(4, 256, dtype=self._dtype), 8, "top", descending=True)

    def selections(self) -> Iterator[Node]:
        counts = (Symbol(f"count{place}", 2, minimum=0) for place in itertools.count())
        boxes, scores = (self._input(1, *shape, dtype=self._dtype) for shape in [(8, 4), (2, 8)])
        yield selections.true_places(scores, next(counts))
        yield selections.suppress([ir.reshape(boxes, [8, 4])], 0.5, -1, next(counts))
        how = selections.Detection("drop", -1, -1, -1, is_normalized=True, least_score=0.1)
        yield selections.detect(boxes, scores, how, next(counts))[0]
