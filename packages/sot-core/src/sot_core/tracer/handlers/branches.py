"""A branch on a tensor, in a function under ``paddle.jit.marker.capture_control_flow``.

The rest of the function is traced twice, and becomes one statement with two graphs. If either way
does more than compute its result, the branch breaks the graph as any other does.
"""

from __future__ import annotations

import copy
import dataclasses
import operator
from typing import TYPE_CHECKING, Any

from sot_compiler.ir.symbols import same
from sot_core.bytecode.instructions import Op
from sot_core.errors import BreakGraphError
from sot_core.reasons import DataDependencyControlFlowBreak
from sot_core.sir import graph, tapes
from sot_core.sir.aliases import looks_alike
from sot_core.sir.control import COND, cond_statement
from sot_core.sir.graph import Statement
from sot_core.tracer import budgets, devices
from sot_core.tracer.containers import items_of
from sot_core.tracer.frames import Frame, captures_branches
from sot_core.tracer.polyfills import branches as polyfills
from sot_core.tracer.registry import Outcome, handles
from sot_core.tracer.subgraphs import as_graph, reachable
from sot_core.tracer.values import Constant, Object, Tensor, Variable

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

_PLAIN = (type(None), bool, int, float, str)


@dataclasses.dataclass(eq=False)
class _Fork:
    frame: Frame
    condition: graph.Value
    first_statement: int
    objects: list[Object]
    """All that the trace had made, and that a way can get at."""
    before: Any = None
    ways: list[list[Statement]] = dataclasses.field(default_factory=list)

    def state(self, t: Tracer) -> Any:
        objects = [(t.changes[each], getattr(each, "position", 0)) for each in self.objects]
        return objects, len(t.effects), len(t.advanced), t.recorder.grad_enabled


def _refusal(cause: str) -> BreakGraphError:
    message = f"a branch needs a tensor's value, and cannot be captured, since {cause}"
    return BreakGraphError(DataDependencyControlFlowBreak(message))


def fork_at(t: Tracer, condition: Tensor) -> Outcome:
    """The frame that traces both ways, or ``None`` if the branch is not marked for capture."""
    frame = t.frames[-1]
    op, argument = frame.instructions[frame.index - 1][:2]
    is_branch = op is Op.APPLY and argument[0] in (bool, operator.truth)
    if not (is_branch and t.context and t.context.has_own_backend and captures_branches(frame)):
        return None
    if not all(same(size, 1) for size in condition.node.meta.shape):
        return None
    if frame.place.is_guarded or any(each.frames for each in t.generators):
        raise _refusal("it is inside a try, a with or a generator")
    if t.recorder.known.open_branches >= budgets.NESTED_BRANCHES:
        raise _refusal("too many follow one another")
    roots = [each for outer in t.frames for each in (*outer.slots, *outer.stack)]
    roots += [each for _, *values in t.effects for each in values]
    objects = [each for each in reachable(*roots) if isinstance(each, Object)]
    fork = _Fork(frame, condition.node, len(t.recorder.statements), objects)
    fork.before = fork.state(t)
    t.recorder.known.open_branches += 1
    both = t.inline(polyfills.both_ways, Constant(fork))
    assert isinstance(both, Frame)
    both.is_indivisible = True
    return both


@handles(polyfills.follow)
def _follow(t: Tracer, fork: Variable, answer: Variable, /) -> Outcome:
    twin: Frame = copy.copy(t.real_of(fork).frame)
    twin.slots, twin.stack = [*twin.slots], [*twin.stack, answer]
    return twin


@handles(polyfills.refuse_error)
def _refuse_error(t: Tracer, /) -> Outcome:
    raise _refusal("one of its ways raises")


@handles(polyfills.end_way)
def _end_way(t: Tracer, token: Variable, result: Variable, /) -> Outcome:
    fork: _Fork = t.real_of(token)
    statements = t.recorder.statements[fork.first_statement :]
    del t.recorder.statements[fork.first_statement :]
    made = {value for each in statements for value in each.outputs}
    if fork.state(t) != fork.before or any(
        (each.is_opaque and each.name != COND)
        or each.measures
        or tapes.takes_gradients(each)
        or any(value.storage not in made for value in each.mutates)
        for each in statements
    ):
        raise _refusal("one of its ways has side effects, or a size that depends on data")
    fork.ways.append(statements)
    return result


@handles(polyfills.join)
def _join(t: Tracer, token: Variable, first: Variable, second: Variable, /) -> Outcome:
    fork: _Fork = t.real_of(token)
    merged: dict[tuple[Tensor, Tensor], Tensor] = {}
    result = _merge(t, first, second, merged)
    ways, operands, may_alias = [], [], False
    for side, statements in enumerate(fork.ways):
        outputs = [pair[side].node for pair in merged]
        made = {value for each in statements for value in each.outputs}
        may_alias |= len(made & {value.storage for value in outputs}) < len(outputs)
        name = f"{fork.frame.program.code.co_name}.{('then', 'else')[side]}"
        part, given = as_graph(name, [], statements, outputs)
        part.grad_enabled, part.autocast = t.recorder.grad_enabled, devices.is_autocast_on()
        ways.append(part)
        operands.append(given)
    results = [each.node for each in merged.values()]
    statement = cond_statement(fork.condition, ways, operands, results)
    statement.is_opaque |= may_alias
    t.recorder.reads_modes = True
    t.recorder.append(statement, {})
    t.recorder.known.open_branches -= 1
    t.leave_through(fork.frame)
    # A result that is an older tensor in one way only: the next segment sees which it was.
    t.must_end |= may_alias
    return result


def _merge(
    t: Tracer, first: Variable, second: Variable, merged: dict[tuple[Tensor, Tensor], Tensor]
) -> Variable:
    first, second = t.look(first), t.look(second)
    if first is second:
        return first
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        one, other = first.node.meta, second.node.meta
        is_alike = looks_alike(first.node, second.node) and one[2:] == other[2:]
        if is_alike and first.cls is second.cls:
            return merged.setdefault((first, second), Tensor(graph.Value(one), first.cls))
    elif isinstance(first, Constant) and isinstance(second, Constant):
        values = first.value, second.value
        if all(type(each) in _PLAIN for each in values) and repr(values[0]) == repr(values[1]):
            return first
    elif isinstance(first, Object) and isinstance(second, Object):
        pair = [[*items_of(t, each)] for each in (first, second) if each.cls is tuple]
        if len(pair) == 2 and len(pair[0]) == len(pair[1]):
            return Object(tuple, [_merge(t, a, b, merged) for a, b in zip(*pair)])
    raise _refusal("its ways give results of different kinds, shapes or dtypes")
