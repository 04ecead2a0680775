"""Which values of a graph are one tensor object, and which share more than their storage."""

from __future__ import annotations

from collections.abc import Iterable

from sot_compiler.ir.symbols import same
from sot_core.sir.graph import Statement, Value


class Aliases:
    """Follows statements in their order. ``Value.storage`` says who shares the elements."""

    def __init__(self, statements: Iterable[Statement] = ()) -> None:
        self.made_dense: dict[Statement, frozenset[Value]] = {}
        """For each ``contiguous()``, the tensors that stop being views if they are strided.

        It works in place, on its argument and on all that ``detach()`` has made twins of that.
        """
        self.subscripted: set[Value] = set()
        """Storage of which a subscript was taken: ``x[:]`` shares its flags with ``x``."""
        self._first_names: dict[Value, Value] = {}
        self._twins: dict[Value, set[Value]] = {}
        self._look_alikes: set[Value] = set()
        for statement in statements:
            self.note(statement)

    def note(self, statement: Statement) -> None:
        facts, pairs = statement.facts, list(statement.updates)
        for old, new in pairs:
            self._first_names[new] = self.tensor(old)
        for new, old in statement.returns_argument.items():
            self._first_names[new] = self.tensor(old)
        if facts.detaches:
            pairs.append((statement.args[0], statement.result))
        for old, new in pairs:
            self._twins[new] = self._twins.setdefault(old, {old})
            self._twins[new].add(new)
        if facts.makes_dense:
            twins = self._twins.get(statement.args[0], statement.inputs)
            self.made_dense[statement] = frozenset(twins)
        if facts.is_subscript:
            self.subscripted.add(statement.inputs[0].storage)
        if statement.mutates:
            return
        for view in statement.outputs:
            if view.base and view.base not in self._look_alikes:
                for source in statement.inputs:
                    if source.storage is view.base and looks_alike(view, source):
                        self._look_alikes.add(view.base)

    def tensor(self, value: Value) -> Value:
        """The first name of the tensor object."""
        return self._first_names.get(value, value)

    def may_have_twin(self, value: Value) -> bool:
        """``x`` and ``x.detach()`` share their shape, so reshaping one in place reshapes both."""
        return value.storage in self._look_alikes


def looks_alike(one: Value, other: Value) -> bool:
    left, right = one.meta, other.meta
    is_of_a_kind = (left.dtype, len(left.shape)) == (right.dtype, len(right.shape))
    return is_of_a_kind and all(map(same, left.shape, right.shape))
