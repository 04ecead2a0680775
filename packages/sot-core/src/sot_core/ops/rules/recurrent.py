"""The kernel behind ``nn.LSTM``, ``nn.GRU`` and ``nn.SimpleRNN``."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from sot_compiler import ir
from sot_compiler.ir import Node, require, reshape, swap_last, where
from sot_compiler.ir import elementwise as call
from sot_core.ops.rules.activations import keep_mask, relu
from sot_core.ops.rules.arguments import listed
from sot_core.ops.rules.products import linear
from sot_core.ops.rules.rearranging import split, stack, unbind
from sot_core.ops.rules.table import lowers

_MOST_UNROLLED = 64
"""Cells, in all layers and directions. A few fuse better than a scan; many compile slowly."""

_Cell = Callable[..., list[Node]]
"""``cell(from_input, from_hidden, *state)`` gives the next state, the hidden one first."""


def _lstm(from_input: Node, from_hidden: Node, hidden: Node, memory: Node) -> list[Node]:
    admit, keep, update, show = split(from_input + from_hidden, 4, 1)
    memory = call("sigmoid", keep) * memory + call("sigmoid", admit) * call("tanh", update)
    return [call("sigmoid", show) * call("tanh", memory), memory]


def _gru(from_input: Node, from_hidden: Node, hidden: Node) -> list[Node]:
    given, own = split(from_input, 3, 1), split(from_hidden, 3, 1)
    reset, keep = (call("sigmoid", given[part] + own[part]) for part in (0, 1))
    update = call("tanh", given[2] + reset * own[2])
    return [(hidden - update) * keep + update]


_CELLS: dict[str, _Cell] = {
    "LSTM": _lstm,
    "GRU": _gru,
    "RNN_TANH": lambda given, own, hidden: [call("tanh", given + own)],
    "RNN_RELU": lambda given, own, hidden: [relu(given + own)],
}


@lowers("_C_ops.rnn")
def rnn(
    x: Node,
    initial: Any,
    weights: Sequence[Node],
    lengths: Node | None,
    dropout_state: Any,
    dropout: float,
    is_bidirectional: bool,
    input_size: int,
    hidden_size: int,
    layers: int,
    mode: str,
    seed: int,
    is_test: bool,
) -> tuple[Node, Node, list[Node]]:
    """``weights`` has two matrices for each layer and direction, and then two biases for each."""
    directions, steps = 1 + is_bidirectional, x.shape[0]
    count = layers * directions
    is_kept = None
    if not is_test and layers > 1 and dropout != 0:
        require(0 < dropout < 1, "dropping everything is not compiled")
        # The kernel draws one mask, and uses it between all the layers.
        shape = (*x.shape[:2], directions * hidden_size)
        is_kept = ir.drawn(shape, "bool", keep_mask, shape, dropout)
    require(len(weights) == 4 * count and steps > 0, "there are no steps, or no biases")
    loop = _unrolled if isinstance(steps, int) and steps * count <= _MOST_UNROLLED else ir.scan
    states = [list(parts) for parts in zip(*map(unbind, listed(initial)))]
    for layer in range(layers):
        if layer and is_kept is not None:
            x = x * ir.cast(is_kept, x.dtype) / (1 - dropout)
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            own = [*weights[2 * index :][:2], *weights[2 * (count + index) :][:2]]
            scan = functools.partial(loop, reverse=bool(index % directions))
            output, states[index] = _run(_CELLS[mode], x, states[index], own, scan, lengths)
            outputs.append(output)
        x = ir.concat(outputs, 2)
    return x, ir.scratch(), [stack(parts) for parts in zip(*states)]


def _run(
    cell: _Cell,
    x: Node,
    state: list[Node],
    weights: Sequence[Node],
    scan: Callable[..., Any],
    lengths: Node | None,
) -> tuple[Node, list[Node]]:
    input_weight, hidden_weight, input_bias, hidden_bias = weights
    sequences, recurrence = (
        [linear(x, swap_last(input_weight), input_bias)],
        swap_last(hidden_weight),
    )
    if lengths is not None:
        times = reshape(ir.iota(x.shape[0], lengths.dtype), [x.shape[0], 1, 1])
        sequences.append(reshape(lengths, [x.shape[1], 1]) > times)

    def step(state: list[Node], elements: list[Node]) -> tuple[list[Node], list[Node]]:
        new = cell(elements[0], linear(state[0], recurrence, hidden_bias), *state)
        if lengths is None:
            return new, new[:1]
        is_running = elements[1]
        return [where(is_running, *pair) for pair in zip(new, state)], [
            where(is_running, new[0], 0)
        ]

    state, _, (outputs,) = scan(step, state, sequences)
    return outputs, state


def _unrolled(
    step: Callable[..., Any], state: list[Node], sequences: Sequence[Node], *, reverse: bool
) -> tuple[list[Node], None, list[Node]]:
    """As ``ir.scan``, for one output."""
    rounds, outputs = list(zip(*map(unbind, sequences))), []
    for elements in reversed(rounds) if reverse else rounds:
        state, (output,) = step(state, list(elements))
        outputs.append(output)
    return state, None, [stack(outputs[:: -1 if reverse else 1])]
