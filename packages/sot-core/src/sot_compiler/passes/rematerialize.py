"""Chooses what the forward pass keeps for the backward pass, which recomputes the rest."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Sequence
from typing import NamedTuple

from sot_compiler.ir import (
    Function,
    Kind,
    Node,
    beneath_views,
    item_bytes,
    placeholder,
    rewrite,
    same_elements,
    topological,
)
from sot_compiler.ir.symbols import estimate
from sot_compiler.passes.simplify import simplify

_MOST_CYCLES, _CYCLES_OF_A_STORE, _CYCLES_OF_A_MOVE = 96, 12, 16
_LARGE_OPERAND = 1 << 14


class _Choice(NamedTuple):
    saved: list[Node]
    direct: list[Node]
    """The inputs that the backward pass reads where they are."""
    recomputed: list[Node]


def read_by(gradients: Sequence[Node], outputs: Sequence[Node]) -> set[Node]:
    """What the gradients' formulas read, as eager's do. Once simplified, ``x * 1`` would count."""
    formulas = topological(gradients, set(topological(outputs)))
    return {same_elements(each) for node in formulas for each in node.inputs}


def split(
    joint: Function, gradients: int, seeds: int, read: Container[Node]
) -> tuple[Function, Function]:
    """A function whose last outputs are gradients, and whose last inputs seeds, as two passes.

    The forward pass gives what it saves after its own outputs. The backward pass takes that, then
    the inputs that it reads where they are, then the seeds.
    """
    inputs, outputs = joint.inputs[:-seeds], joint.outputs[:-gradients]
    forward = dataclasses.replace(joint, inputs=inputs, outputs=outputs)
    draws = {node for node in inputs if node.attrs.get("drawn")}
    grads = joint.outputs[-gradients:]
    saved, direct, recomputed = _choose_saved([*inputs, *forward.roots], grads, read, draws)
    stand_ins = {node: placeholder(node.shape, node.dtype) for node in saved}
    twins = {node: stand_ins[node] for node in stand_ins.keys() - direct}
    twins.update(zip(recomputed, simplify(recomputed, stand_ins.get)))
    backward = Function(
        (*stand_ins.values(), *direct, *joint.inputs[-seeds:]),
        tuple(_inline_activations(simplify(grads, twins.get))),
    )
    return dataclasses.replace(forward, outputs=(*outputs, *saved)), backward


def _choose_saved(
    outputs: Sequence[Node],
    gradients: Sequence[Node],
    read: Container[Node],
    draws: Container[Node],
) -> _Choice:
    """What is recomputed from an input needs a copy of it, unless it is one of the ``draws``.

    An optimizer or ``set_value`` may change an input without a trace. A gradient's own formula
    then gets the new contents, so an input that is ``read`` may be both saved and direct.
    """
    forward = dict.fromkeys(topological(outputs))
    needed: set[Node] = set()
    operands: set[Node] = set()
    for node in topological(gradients, forward):
        for each in map(beneath_views, node.inputs):
            (operands if node.kind is Kind.KERNEL else needed).add(each)
    needed.update(map(beneath_views, gradients))
    # An attention's statistics are used by nothing else, yet only the forward pass can give them.
    late = [
        n
        for n in topological(gradients, forward)
        if n.kind is Kind.RESULT and n.inputs[0] in forward
    ]
    wanted = [node for node in (*forward, *late) if node in needed or node in operands]
    direct = {node for node in wanted if node.op == "input" and (node in read or node in draws)}

    saved = dict.fromkeys(node for node in wanted if node.is_always_stored)
    recomputed: list[Node] = []
    for node in wanted:
        if node in saved or node in direct:
            continue
        sources, cycles = _sources(node, saved)
        new = [each for each in sources if each not in saved and each not in draws]
        if node in operands and node.inputs:
            is_worthwhile = _is_quick_operand(node, sources, cycles) and not _large(new, node)
        else:
            is_worthwhile = cycles <= _MOST_CYCLES and sum(map(_bytes, new)) <= 1.25 * _bytes(node)
        if is_worthwhile:
            recomputed.append(node)
            saved.update(dict.fromkeys(new))
            direct.update(each for each in sources if each in draws and each not in saved)
        else:
            saved[node] = None
    return _Choice(list(saved), [node for node in forward if node in direct], recomputed)


def _inline_activations(gradients: Sequence[Node]) -> list[Node]:
    """Has loops compute a recomputed operand yet again, so that it can go when its kernel is done.

    They have to load what it came from in any case.
    """
    nodes = topological(gradients)
    operands = {
        beneath_views(each) for node in nodes if node.kind is Kind.KERNEL for each in node.inputs
    }
    origins = {node: _sources(node, ()) for node in operands if node.kind is Kind.ELEMENTWISE}
    activations = {
        node: sources
        for node, (sources, cycles) in origins.items()
        if _is_quick_operand(node, sources, cycles) and _large(sources, node)[0].op == "input"
    }

    def twin(node: Node) -> Node:
        twins: dict[Node, Node] = {}
        for each in topological([node], activations[node]):
            twins[each] = each.with_inputs(twins.get(part, part) for part in each.inputs)
        return twins[node]

    readers = {
        node: node.with_inputs(twin(each) if each in activations else each for each in node.inputs)
        for node in nodes
        if node.kind is Kind.ELEMENTWISE and any(each in activations for each in node.inputs)
    }
    return rewrite(gradients, readers)


def _is_quick_operand(node: Node, sources: Sequence[Node], cycles: int) -> bool:
    """So it is for the activation after a norm, which is half of what a convnet would save."""
    is_quick = len(_large(sources, node)) == 1 and cycles <= _CYCLES_OF_A_STORE
    return is_quick and estimate(node.shape) >= _LARGE_OPERAND


def _large(sources: Sequence[Node], node: Node) -> list[Node]:
    return [each for each in sources if 2 * estimate(each.shape) > estimate(node.shape)]


def _sources(node: Node, saved: Container[Node]) -> tuple[list[Node], int]:
    """What a node can be recomputed from, and at what cost for each of its elements."""
    sources: list[Node] = []
    seen, pending, cycles = {node}, [node], 0
    while pending and cycles <= _MOST_CYCLES:
        each = pending.pop()
        is_work = each.kind in (Kind.ELEMENTWISE, Kind.MOVE)
        is_small = is_work and 16 * estimate(each.shape) <= estimate(node.shape)
        if each in saved or each.is_always_stored or each.op == "input" or is_small:
            sources.append(each)
            continue
        if is_work:
            cycles += each.primitive.cost or _CYCLES_OF_A_MOVE
        pending += [part for part in dict.fromkeys(each.inputs) if part not in seen]
        seen.update(each.inputs)
    return sources, cycles


def _bytes(node: Node) -> int:
    return estimate(node.shape) * item_bytes(node.dtype)
