"""Connectionist temporal classification: a scan over time, whose gradient follows from it."""

from __future__ import annotations

from sot_compiler import ir
from sot_compiler.ir import Node, cast, iota, require, where
from sot_compiler.ir import elementwise as call
from sot_core.ops.rules.activations import log_of_softmax
from sot_core.ops.rules.arguments import along
from sot_core.ops.rules.reductions import mean, sum_
from sot_core.ops.rules.table import lowers

_NEVER = -1e30
"""The logarithm of no chance. Infinity would put NaN into the gradient."""


def _log_of_sum(*terms: Node) -> Node:
    peak = terms[0]
    for term in terms[1:]:
        peak = call("maximum", peak, term)
    first, *rest = (call("exp", term - ir.detach(peak)) for term in terms)
    return ir.detach(peak) + call("log", sum(rest, first))


def _shifted(x: Node, by: int, filler: float) -> Node:
    """Later along the second axis."""
    batch, length = x.shape
    longer = ir.concat([ir.constant(filler, x.dtype, (batch, by)), x], 1)
    return ir.narrow(longer, 1, 0, length)


@lowers("F.ctc_loss")
def ctc_loss(
    log_probs: Node,
    labels: Node,
    input_lengths: Node,
    label_lengths: Node,
    blank: int = 0,
    reduction: str = "mean",
    norm_by_times: bool = False,
    zero_infinity: bool = False,
) -> Node:
    """The states are the labels, with a blank before, between and after them."""
    (times, batch, classes), dtype = log_probs.shape, log_probs.dtype
    require(labels.ndim == 2 and labels.shape[0] == batch and labels.size > 0, "no labels fit")
    require(input_lengths.shape == label_lengths.shape == (batch,), "the lengths do not fit")
    require(0 <= blank < classes and times > 0, "the blank is out of range")
    longest = labels.shape[1]
    frames = ir.checked(input_lengths, (input_lengths >= 1) & (input_lengths <= times))
    lengths = ir.checked(label_lengths, (label_lengths >= 0) & (label_lengths <= longest))
    states, rows = along(iota(2 * longest + 1), 1, 2), along(iota(batch), 0, 2)
    is_label = (states / 2 * 2 < states) & (states < 2 * along(lengths, 0, 2))
    places = call("minimum", states / 2, longest - 1)
    symbols = where(
        is_label, cast(ir.gather(labels, [rows, places], in_range=True), "int64"), blank
    )
    repeats = is_label & (states > 1) & symbols.eq(_shifted(symbols, 2, 0))
    may_skip = is_label & (states > 1) & ~repeats

    scores = log_probs
    if norm_by_times:  # It scales the gradient alone.
        share = 1 / along(cast(frames, dtype), 1, 3)
        scores = ir.with_gradient(scores, [scores], lambda g: [g * share])
    indices = [
        along(iota(times), 0, 3),
        along(iota(batch), 1, 3),
        ir.reshape(symbols, (1, *symbols.shape)),
    ]
    emitted = ir.gather(log_of_softmax(scores, 2), indices)
    is_running = along(iota(times), 0, 3) < along(frames, 1, 3)

    def step(state: list[Node], now: list[Node]) -> tuple[list[Node], list[Node]]:
        (before,) = state
        skipping = where(may_skip, _shifted(before, 2, _NEVER), _NEVER)
        after = _log_of_sum(before, _shifted(before, 1, _NEVER), skipping) + now[0]
        return [where(now[1], after, before)], []

    start = where(states.eq(0), ir.constant(0, dtype, symbols.shape), _NEVER)
    (final,) = ir.scan(step, [start], [emitted, is_running]).states
    ends = [iota(batch), 2 * lengths]
    last = (ir.gather(each, ends, in_range=True) for each in (final, _shifted(final, 1, _NEVER)))
    needed = lengths + ir.reduce("sum", cast(repeats, "int64"), [1], keepdim=False)
    # Labels that cannot fit into their frames cost nothing.
    losses = where(needed <= frames, -_log_of_sum(*last), 0)
    # A loss that is not finite is left to eager.
    losses = ir.checked(losses, losses < -_NEVER / 2)
    if reduction == "none":
        return losses
    return mean(losses / cast(lengths, dtype)) if reduction == "mean" else sum_(losses)
