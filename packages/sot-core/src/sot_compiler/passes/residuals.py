"""Has a kernel add to a residual where it lies, if nothing needs the old one afterwards.

Writing to other memory would first read that memory into the cache, only to replace it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from sot_compiler.ir import Kind, Node, Users, rewrite
from sot_compiler.kernels.choice import choose
from sot_compiler.passes.epilogues import epilogue_of
from sot_compiler.passes.packing import frozen_nodes


def overwrite_addends(roots: Sequence[Node]) -> list[Node]:
    users, frozen, marked = Users(roots), frozen_nodes(roots), {}
    places = {node: place for place, node in enumerate(users.nodes)}
    for node in users.nodes:
        addend = epilogue_of(node).get("addend")
        if addend is None or addend.kind is not Kind.KERNEL or addend in frozen:
            continue
        if not (kernel := choose(node)) or not kernel.may_overwrite_addend(node):
            continue
        others = [user for user in users[addend] if user is not node]
        earlier = _kernels_before(node, addend, places)
        if node.inputs.count(addend) == 1 and earlier.issuperset(others):
            marked[node] = node.with_inputs(node.inputs, overwrites_addend=True)
    return rewrite(roots, marked)


def _kernels_before(node: Node, since: Node, places: Mapping[Node, int]) -> set[Node]:
    """Those that have to run first. Other work may be done later, inside a loop that needs it."""
    seen, pending = set(), list(node.inputs)
    while pending:
        each = pending.pop()
        if each not in seen and places[each] > places[since]:
            seen.add(each)
            pending += each.inputs
    return {each for each in seen if each.kind is Kind.KERNEL}
