"""The kernel behind ``nn.LSTM``, ``nn.GRU`` and ``nn.SimpleRNN``, unrolled in time."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from sot_compiler import ir
from sot_compiler.ir import Node, require, reshape, swap_last, where
from sot_compiler.ir import elementwise as call
from sot_core.ops.rules.activations import relu
from sot_core.ops.rules.arguments import listed
from sot_core.ops.rules.products import linear
from sot_core.ops.rules.rearranging import split, stack, unbind
from sot_core.ops.rules.table import lowers

_MOST_STEPS = 512
"""In all layers and directions together. Longer ones would take too long to compile."""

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
    directions, steps = 1 + is_bidirectional, operator.index(x.shape[0])
    count = layers * directions
    require(is_test or layers == 1 or dropout == 0, "dropout between layers is not compiled")
    require(len(weights) == 4 * count and 0 < steps * count <= _MOST_STEPS, "too long to unroll")
    states = [list(parts) for parts in zip(*map(unbind, listed(initial)))]
    for layer in range(layers):
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            own = [*weights[2 * index :][:2], *weights[2 * (count + index) :][:2]]
            order = range(steps)[:: -1 if index % directions else 1]
            output, states[index] = _run(_CELLS[mode], x, states[index], own, order, lengths)
            outputs.append(output)
        x = ir.concat(outputs, 2)
    return x, ir.scratch(), [stack(parts) for parts in zip(*states)]


def _run(
    cell: _Cell,
    x: Node,
    state: list[Node],
    weights: Sequence[Node],
    order: Sequence[int],
    lengths: Node | None,
) -> tuple[Node, list[Node]]:
    input_weight, hidden_weight, input_bias, hidden_bias = weights
    from_inputs = unbind(linear(x, swap_last(input_weight), input_bias))
    recurrence, outputs = swap_last(hidden_weight), {}
    for step in order:
        new = cell(from_inputs[step], linear(state[0], recurrence, hidden_bias), *state)
        outputs[step] = new[0]
        if lengths is not None:
            is_running = reshape(lengths > step, [x.shape[1], 1])
            outputs[step] = where(is_running, new[0], 0)
            new = [where(is_running, *pair) for pair in zip(new, state)]
        state = new
    return stack([outputs[step] for step in sorted(outputs)]), state
