"""``PyLayer``, whose backward pass is traced right after its forward pass."""

from __future__ import annotations

import collections
import enum
import functools
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import paddle
from paddle.base import core

from sot_core.sir import custom, graph, tapes
from sot_core.sir.aliases import looks_alike
from sot_core.sir.bodies import as_graph
from sot_core.sir.graph import Statement
from sot_core.tracer.containers import items_of, new_dict
from sot_core.tracer.frames import Frame
from sot_core.tracer.gradients import refusal
from sot_core.tracer.handlers.tensors import dense_tensor
from sot_core.tracer.polyfills import custom_gradients as polyfills
from sot_core.tracer.purity import SIZE
from sot_core.tracer.registry import Outcome, handles
from sot_core.tracer.subgraphs import reachable
from sot_core.tracer.values import (
    NONE,
    SCALARS,
    Constant,
    Object,
    Tensor,
    Unread,
    Variable,
    new_tuple,
)
from sot_guards import Source

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

_refusal = functools.partial(refusal, "this PyLayer")
_UNCHANGING = (math.pi, math.e, math.inf, -math.inf)
_DATA = (*SCALARS, paddle.Tensor, np.generic, enum.Enum)
_CONTAINERS = (list, dict, set, collections.deque, np.ndarray)
_WATCHED = ("look", "is_singleton", "type_of")


@handles(vars(core.eager.PyLayer)["apply"])
def _apply(t: Tracer, layer: Variable, /, *args: Variable, **kwargs: Variable) -> Outcome:
    parts = layer, new_tuple(*args), new_dict(t, kwargs.items())
    frame = t.inline(polyfills.apply_layer, *parts)
    assert isinstance(frame, Frame)
    frame.is_indivisible = True
    return frame


class _Pending(NamedTuple):
    """What is known before the backward pass is traced."""

    results: list[graph.Value]
    attached: list[graph.Value]
    sources: list[graph.Value]
    plain_seeds: list[graph.Value]
    seeds: list[graph.Value]
    constant: tuple[int, ...]
    first_statement: int
    effects: int
    changes: dict[Object, int]
    """Of all that the context leads to."""
    held: set[Variable]
    """What the context leads to."""
    plain_pass: list[Any]
    """What the backward pass does without ``create_graph``, once that has been traced."""


def _tensors_among(t: Tracer, values: Iterable[Variable]) -> list[Tensor]:
    tensors = []
    for value in values:
        cls = t.type_of(value)
        if issubclass(cls, paddle.Tensor):
            tensors.append(dense_tensor(t, value))
        elif issubclass(cls, (list, tuple)) and _tensors_among(t, items_of(t, value)):
            raise _refusal("it has a list of tensors among its arguments or results")
    return tensors


@handles(polyfills.begin_backward)
def _begin_backward(
    t: Tracer,
    context: Variable,
    given: Variable,
    returned: Variable,
    constant: Variable,
    copied: Variable,
    /,
) -> Outcome:
    """Gives the results their history, and returns them with their seeds, if they need any."""
    recorder, items = t.recorder, list(items_of(t, returned))
    sources, results = _tensors_among(t, items_of(t, given)), _tensors_among(t, items)
    if not results or len(set(results)) < len(results):
        raise _refusal("it returns no tensor, or one tensor twice")
    if not recorder.grad_enabled or all(each.node.meta.stop_gradient for each in sources):
        if any(not each.node.meta.stop_gradient for each in results):
            raise _refusal("it returns a tensor with a history")
        return NONE
    constants, copies = (_tensors_among(t, items_of(t, each)) for each in (constant, copied))
    pending = _Pending(
        [each.node for each in results],
        [
            graph.Value(
                each.node.meta._replace(stop_gradient=each in constants), base=each.node.storage
            )
            for each in results
        ],
        [each.node for each in sources],
        [graph.Value(each.node.meta._replace(stop_gradient=True)) for each in results],
        [
            graph.Value(each.node.meta._replace(stop_gradient=not _is_float(each)))
            for each in results
        ],
        tuple(place for place, each in enumerate(results) if each in constants),
        len(recorder.statements),
        len(t.effects),
        {each: t.changes[each] for each in reachable(context) if isinstance(each, Object)},
        set(reachable(context)),
        [],
    )
    attributes = {each.fields.get("__dict__") for each in pending.held if isinstance(each, Tensor)}
    if any(map(_may_change, pending.held.intersection(reachable(given)) - attributes)):
        raise _refusal("its context holds an argument that may change")
    for result, node in zip(results, pending.attached):
        if result in copies and result in sources:
            items[[*map(t.look, items)].index(result)] = Tensor(node)
        elif result.source or recorder.is_leaf(result.node):
            raise _refusal("it returns a tensor that it did not make")
        else:
            result.node = node
    del pending.changes[t.look(context)]  # type: ignore[arg-type]
    _refuse_late_reads(t, pending.held)
    seeds = (new_tuple(*map(Tensor, each)) for each in (pending.plain_seeds, pending.seeds))
    return new_tuple(Constant(pending), new_tuple(*items), *seeds)


def _may_change(value: Variable) -> bool:
    """Whether it is a container or an instance that this trace has made."""
    if type(value) is not Object or value.source or (SIZE is not list and value.cls is SIZE):
        return False
    return issubclass(value.cls, _CONTAINERS) or "__dict__" in value.fields


def _is_float(tensor: Tensor) -> bool:
    return "float" in tensor.node.meta.dtype


def _refuse_late_reads(t: Tracer, held: set[Variable]) -> None:
    """What the context does not hold may be replaced before the real backward pass runs."""

    def watching(method: Any) -> Any:
        def watched(value: Variable, *more: Any) -> Any:
            is_late = type(value) is Unread and _may_be_replaced(value, held)
            if is_late and t.visible_frames and t.visible_frames[-1].is_users:
                raise _refusal(f"its backward pass reads {value.source}, which may change")
            return method(value, *more)

        return watched

    if "look" in vars(t):
        raise _refusal("it is used in the backward pass of another")
    vars(t).update({name: watching(getattr(t, name)) for name in _WATCHED})


def _may_be_replaced(value: Unread, held: set[Variable]) -> bool:
    real, kind = value.real, type(value.real)
    if not issubclass(kind, (*_DATA, *_CONTAINERS)):
        return False
    # Namespaces, defaults and the like are parts of the code.
    if _is_special(value.source) or (kind is dict and "__name__" in real):
        return False
    if issubclass(kind, _CONTAINERS):
        return True
    return value not in held and not (kind is float and real in _UNCHANGING)


def _is_special(source: Source) -> bool:
    return "defaults__" in (text := str(source)) or text.endswith(("__", "__)"))


def _take_pass(t: Tracer, pending: _Pending, returned: Variable) -> tuple[list[Statement], Any]:
    """Takes the backward pass out of the graph. Gives its statements, and what it has returned."""
    statements = t.recorder.statements[pending.first_statement :]
    del t.recorder.statements[pending.first_statement :]
    has_changed = any(t.changes[each] != count for each, count in pending.changes.items())
    if has_changed or len(t.effects) != pending.effects or not _are_pure(statements):
        raise _refusal("its backward pass has side effects, draws numbers or may fail")
    items = items_of(t, returned)
    found = [None if t.is_singleton(each, None) else dense_tensor(t, each).node for each in items]
    return statements, found


def _outline(seeds: list[graph.Value], statements: Sequence[Statement], found: Any) -> list[Any]:
    """Equal for two passes that make the same calls."""
    own = [*seeds, *(value for each in statements for value in each.outputs)]
    numbers = {value: number for number, value in enumerate(own)}

    def describe(leaf: Any) -> Any:
        if isinstance(leaf, graph.Value):
            return numbers.get(leaf, leaf)
        return leaf.tobytes() if isinstance(leaf, np.ndarray) else repr(leaf)

    calls = [(each.name, each.args, each.kwargs) for each in statements]
    return [graph.map_leaves(describe, (calls, found))]


@handles(polyfills.end_plain_backward)
def _end_plain_backward(t: Tracer, state: Variable, returned: Variable, /) -> Outcome:
    pending = t.real_of(state)
    pending.plain_pass.extend(_outline(pending.plain_seeds, *_take_pass(t, pending, returned)))
    return NONE


@handles(polyfills.end_backward)
def _end_backward(t: Tracer, state: Variable, name: Variable, returned: Variable, /) -> Outcome:
    pending, recorder = t.real_of(state), t.recorder
    statements, found = _take_pass(t, pending, returned)
    for method in _WATCHED:
        del vars(t)[method]
    if _outline(pending.seeds, statements, found) != pending.plain_pass:
        raise _refusal("its backward pass depends on whether it is recorded")
    if len(found) > len(pending.sources) or not all(
        map(_fits, pending.sources, [*found, *[...] * len(pending.sources)])
    ):
        raise _refusal("its backward pass does not return a gradient for each tensor")
    found += [None] * (len(pending.sources) - len(found))
    gradients = [gradient for gradient in found if gradient]
    part, saved = as_graph(
        f"{t.real_of(name)}.backward", [*pending.seeds, *pending.attached], statements, gradients
    )
    held = (each.seen if type(each) is Unread else each for each in pending.held)
    nodes = {each.node for each in held if isinstance(each, Tensor)}
    if not nodes.issuperset(each for each in saved if isinstance(each, graph.Value)):
        raise _refusal("its backward pass reads a tensor that its context does not hold")
    rule = custom.Backward(part, tuple(each is not None for each in found), pending.constant)
    args = pending.results, pending.sources, saved, rule
    statement = Statement(custom.ATTACH, custom.attach, args, {}, tuple(pending.attached))
    recorder.append(statement, {})
    return NONE


def _fits(source: graph.Value, gradient: Any) -> bool:
    """The gradient is ``...`` if the backward pass has returned too few."""
    if source.meta.stop_gradient or gradient is None:
        return gradient is None or gradient is ...
    return gradient is not ... and looks_alike(source, gradient)


def _are_pure(statements: Sequence[Statement]) -> bool:
    made = {value for each in statements for value in each.outputs}
    return not any(
        each.is_random
        or each.is_opaque
        or each.is_fallible
        or tapes.takes_gradients(each)
        or any(value.storage not in made for value in each.mutates)
        for each in statements
    )
