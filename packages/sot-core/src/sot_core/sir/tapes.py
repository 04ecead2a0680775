"""The statements that take gradients, and the part of a graph that each of them walks back through.

Both kinds are pure: ``backward`` returns the leaves' gradients, and what happens to ``grad`` is up
to other statements. Their first three arguments are the roots, the targets and the roots' seeds.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sot_core.sir.aliases import Aliases
from sot_core.sir.graph import Statement, Value

BACKWARD, GRAD = "sot_core.sir.leaves.backward", "paddle.grad"


class Tape(NamedTuple):
    statements: list[Statement]
    """Those that eager autograd has recorded on the way to the roots, in their order."""
    sources: list[Value]
    """The tensors at which the way begins: inputs of the graph, and leaves that it has made."""


class Tangled(Exception):
    """Only eager autograd can tell what the gradients are, for the reason given."""


def takes_gradients(statement: Statement) -> bool:
    return statement.name in (BACKWARD, GRAD)


def frees_its_tape(statement: Statement) -> bool:
    """Then a later backward pass through any part of that tape raises."""
    if statement.name != BACKWARD:
        return False
    _roots, _leaves, _seeds, retain_graph = statement.args
    return not retain_graph


def tape_of(roots: Sequence[Value], earlier: Sequence[Statement], aliases: Aliases) -> Tape:
    """For roots as they are after the ``earlier`` statements."""
    wanted: dict[Value, Value] = {}
    recorded: list[Statement] = []
    made: dict[Value, Value] = {}
    # What the statements that the walk has passed, and that are not on the tape, have changed.
    reflagged: set[Value] = set()
    overwritten: set[Value] = set()

    def want(values: Iterable[Value]) -> None:
        for value in values:
            if not value.meta.stop_gradient:
                if aliases.tensor(value) in reflagged:
                    raise Tangled("a tensor's stop_gradient has changed since it was used")
                wanted.setdefault(aliases.tensor(value), value)

    want(roots)
    for statement in reversed(earlier):
        outputs = statement.outputs
        changed = [aliases.tensor(value) for value in (*outputs, *statement.mutates)]
        is_wanted = not wanted.keys().isdisjoint(changed)
        born = [value for value in outputs if aliases.tensor(value) is value]
        if statement.facts.sets_flag:
            if is_wanted:
                made[changed[0]] = wanted.pop(changed[0])
            reflagged.add(changed[0])
        elif any(not v.meta.stop_gradient for v in outputs if aliases.tensor(v) in made):
            raise Tangled("a tensor with a history has its stop_gradient set and unset")
        elif is_wanted and is_recorded(statement):
            read = [value for value in statement.inputs if value not in statement.mutates]
            if not overwritten.isdisjoint(value.storage for value in (*read, *outputs)):
                raise Tangled("a tensor is changed between the forward and the backward pass")
            if statement.is_opaque or statement.name == BACKWARD:
                raise Tangled(f"the gradient passes through {statement.name}")
            for value in born:
                wanted.pop(value, None)
            want(statement.inputs[:1] if statement.facts.reads_first_only else statement.inputs)
            recorded.append(statement)
        else:
            # Such as `to_tensor(data, stop_gradient=False)`.
            made.update((value, wanted.pop(value)) for value in born if value in wanted)
            overwritten.update(value.storage for value in statement.mutates)
    return Tape(recorded[::-1], [*wanted.values(), *made.values()])


def is_recorded(statement: Statement) -> bool:
    return statement.grad_enabled and any(not v.meta.stop_gradient for v in statement.inputs)


def tapes_in(statements: Sequence[Statement], aliases: Aliases) -> dict[Statement, Tape]:
    """For each statement of a captured graph that takes gradients."""
    return {
        statement: tape_of(statement.args[0], statements[:place], aliases)
        for place, statement in enumerate(statements)
        if takes_gradients(statement)
    }
