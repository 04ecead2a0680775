"""Stores the activations between kernels in bfloat16, under ``precision=``.

That halves their traffic, and a product in bfloat16 no longer has to round its operand.

    a: float32 = conv(x, ...)                a: bfloat16 = conv(x, ...)
    b: float32 = conv(a, ...)         ->     b: float32 = conv(a, ...)

It runs after the passes that rewrite, which expect all the operands of a kernel in one dtype.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

from sot_compiler import ir
from sot_compiler.ir import Kind, Node, Users, rewrite
from sot_compiler.ir.symbols import estimate
from sot_compiler.kernels.choice import choose
from sot_compiler.kernels.record import WIDE, Storage
from sot_compiler.passes.epilogues import epilogue_of
from sot_compiler.passes.packing import frozen_nodes

_CHANNEL_MULTIPLE = 8
# Less than this stays in the cache anyway. The batch is not counted, or it would change results.
_LARGE_IMAGE, _LONG_ROW = 64 << 10, 1024
_LARGE_RESIDUAL = 256 << 10
"""A residual's rounding adds up from block to block, which shows beside that of bfloat16."""


def narrow_activations(roots: Sequence[Node]) -> list[Node]:
    users, frozen = Users(roots), frozen_nodes(roots)
    narrow = {node for node in users.nodes if node not in frozen and _may_be_narrow(node, users)}
    partners = collections.defaultdict(list)
    for one, other in _pairs_stored_alike(users.nodes):
        partners[one].append(other)
        partners[other].append(one)
    pending = [node for node in partners if node not in narrow]
    while pending:
        demoted = narrow.intersection(partners[pending.pop()])
        narrow -= demoted
        pending += demoted
    return rewrite(roots, {node: _in_bfloat16(node) for node in narrow})


def _storage(node: Node) -> Storage:
    kernel = choose(node) if node.kind is Kind.KERNEL else None
    return kernel.storage(node) if kernel else WIDE


def _may_be_narrow(node: Node, users: Users) -> bool:
    if node.dtype != "float32" or node.ndim not in (2, 4):
        return False
    if not isinstance(channels := node.shape[1], int) or channels % _CHANNEL_MULTIPLE:
        return False
    if not _storage(node).writes or None in users[node]:
        return False
    readers = [user for user in users[node] if user is not None]
    if not all(_reads_narrow(user, node) for user in readers):
        return False
    if all(_rounds_anyway(user, node) for user in readers):
        return True
    size = estimate(node.shape[1:])
    if "addend" in epilogue_of(node) and node.attrs.get("arithmetic") != "int8":
        return size >= _LARGE_RESIDUAL
    return size >= (_LARGE_IMAGE if node.ndim == 4 else _LONG_ROW)


def _reads_narrow(user: Node, node: Node) -> bool:
    storage, addend = _storage(user), epilogue_of(user).get("addend")
    uses = (storage.reads and user.inputs[0] is node) + (storage.writes and addend is node)
    return uses == user.inputs.count(node)


def _rounds_anyway(user: Node, node: Node) -> bool:
    is_plain = "depthwise" not in user.attrs and node not in user.inputs[1:]
    return is_plain and user.attrs.get("arithmetic") == "bfloat16"


def _pairs_stored_alike(nodes: Sequence[Node]) -> Iterator[tuple[Node, Node]]:
    for node in nodes:
        if (addend := epilogue_of(node).get("addend")) is not None:
            yield node, addend
        if _storage(node).is_tied:
            yield node, node.inputs[0]


def _in_bfloat16(node: Node) -> Node:
    with ir.attributed_to(node.origin):
        return Node(node.op, node.inputs, node.shape, "bfloat16", **node.attrs)
