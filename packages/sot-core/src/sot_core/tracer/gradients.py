"""Each leaf's ``grad`` while tracing, and the statements that take gradients."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import paddle

from sot_compiler.ir.symbols import hint
from sot_core.errors import BreakGraphError
from sot_core.ops.dtypes import dtype_name
from sot_core.ops.rules.optimizers import accumulate, fill
from sot_core.ops.shapes.probe import silenced_warnings, summary
from sot_core.reasons import InferMetaBreak, UnsupportedPaddleAPIBreak
from sot_core.sir import graph, leaves, sparse, tapes
from sot_core.sir.aliases import looks_alike
from sot_core.sir.graph import Statement, map_leaves
from sot_core.tracer import budgets, devices
from sot_core.tracer.saved_tensors import hooks
from sot_core.tracer.sparse_gradients import Lookups, Part, SparseGradient
from sot_core.tracer.values import NONE, Constant, Tensor
from sot_guards import Source, holds, is_equal

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

_MOST_TRIALS = 256
_trials: dict[bytes, list[bool | None]] = {}


_ONE_GRAPH = (
    "Translate the forward pass and this call together, and move whatever breaks the graph "
    "between them to after the optimizer's step."
)


def refusal(what: str, why: object, hint: str = "") -> BreakGraphError:
    reason = UnsupportedPaddleAPIBreak(f"{what} runs only eagerly: {why}")
    reason.hint = hint or reason.hint
    return BreakGraphError(reason)


class GradSlot:
    """The ``grad`` of one tensor. The segment stores what has changed, after the graph."""

    def __init__(self, t: Tracer, owner: Tensor) -> None:
        self._t, self._owner = t, owner
        self.gradient: Tensor | None = None
        self.state = leaves.PLAIN
        self._effect: tuple[Any, ...] | None = None
        self.sparse: SparseGradient | None = None
        """In place of ``gradient``."""
        self._additions: list[tuple[Any, ...]] = []
        """The effects that have added to ``sparse``."""
        self._spare: Tensor | None = None
        """The cleared tensor that a backward pass has replaced."""
        if owner.source:
            t.identify(owner)
            self.state = _state(t, owner)
            self.gradient = self._read(owner.source)
        self._at_first = self.gradient, self.state is leaves.CLEARED

    def _read(self, owner: Source) -> Tensor | None:
        t, source = self._t, owner.apply(paddle.Tensor._grad_ivar, label=f"{owner}.grad")
        found = t.read(self._owner.real._grad_ivar(), source)
        if t.is_singleton(found, None):
            return None
        gradient = t.look(found)
        may_be_sparse = t.context and t.context.runs_here and self._owner.node.meta.place == "cpu"
        if may_be_sparse and found.real.is_selected_rows():
            t.guards.append(holds("{}.is_selected_rows()", source))
            self.sparse = SparseGradient(t, gradient)
            return None
        if not (isinstance(gradient, Tensor) and gradient.node.meta.place == "cpu"):
            raise refusal("reading a gradient", "it is distributed, or not on the CPU")
        return gradient

    def add(self, term: Tensor) -> None:
        """What a backward pass does."""
        old = self.gradient
        if self.sparse:
            raise refusal("the backward pass", "it adds a dense gradient to a sparse one")
        if old and self.state is not leaves.CLEARED:
            self._t.recorder.update(accumulate, old, term)
            return
        if old and old.source and looks_alike(old.node, term.node):
            self._spare = old
        self._set(term, leaves.PLAIN)

    def add_rows(self, part: Part) -> None:
        t, old = self._t, self.sparse
        if self.gradient or self._at_first[0]:
            raise refusal("the backward pass", "it adds a sparse gradient to a dense one")
        self.sparse = SparseGradient(t, old and old.earlier, [*(old.parts if old else ()), part])
        self._additions.append((sparse.accumulate, self._owner, *part))
        t.effects.append(self._additions[-1])

    def _drop_rows(self) -> None:
        """A sparse gradient that has been cleared is ``None``."""
        for effect in self._additions:
            self._t.effects.remove(effect)
        if self.sparse and self.sparse.earlier:
            self._t.effects.append((paddle.Tensor.clear_gradient, self._owner))
        self.sparse, self._additions = None, []

    def zero(self) -> None:
        self._drop_rows()
        t, gradient = self._t, self.gradient
        if gradient is None:
            return
        t.recorder.update(fill, gradient, Constant(0.0))
        # With the first tensor back in its place, a step allocates nothing and stores nothing.
        if (spare := self._spare) and spare.source:
            is_dense = t.read(spare.real.is_contiguous(), spare.source.apply(_is_contiguous))
            if t.is_singleton(is_dense, True):
                t.recorder.update(fill, spare, Constant(0.0))
                gradient = spare
        self._spare = None
        self._set(gradient, leaves.CLEARED)

    def release(self) -> None:
        self._drop_rows()
        self._spare = None
        self._set(None, self.state)

    def _set(self, gradient: Tensor | None, state: str) -> None:
        self.gradient, self.state = gradient, state
        is_cleared, effects = state is leaves.CLEARED, self._t.effects
        if self._effect:
            effects.remove(self._effect)
        self._effect = None
        if gradient is not self._at_first[0]:
            self._effect = leaves.store, self._owner, gradient or NONE, Constant(is_cleared)
        elif is_cleared != self._at_first[1]:
            self._effect = leaves.mark, self._owner, Constant(is_cleared)
        effects += [self._effect] if self._effect else []


_is_contiguous = paddle.Tensor.is_contiguous


def slot_of(t: Tracer, tensor: Tensor) -> GradSlot:
    slots, node = t.recorder.slots, tensor.node
    if tensor not in slots:
        if node.meta.place != "cpu":
            raise refusal("reading a gradient", "the tensor is not on the CPU")
        is_subscript = not tensor.source and node.storage in t.recorder.aliases.subscripted
        if is_subscript and node.storage in t.recorder.inputs and not node.meta.stop_gradient:
            raise refusal("reading a gradient", "a subscript may share it with its source")
        slots[tensor] = GradSlot(t, tensor)
    return slots[tensor]


def _state(t: Tracer, tensor: Tensor) -> str:
    if not tensor.source:
        return leaves.PLAIN
    if not leaves.is_readable():
        raise refusal("autograd", "this build of Paddle hides the hooks of its tensors")
    label = f"what {tensor.source} is to autograd"
    state = leaves.state_of(tensor.real)
    t.guards.append(is_equal(tensor.source.apply(leaves.state_of, label=label), state))
    return state


def backward(t: Tracer, roots: list[Tensor], seeds: list[Tensor | None], retain: bool) -> None:
    if all(root.node.meta.stop_gradient for root in roots) and not any(seeds):
        _tape(t, "backward", [], [])  # Paddle does nothing then, unless there are hooks to call.
        return
    tape, owners = _tape(t, "backward", roots, seeds)

    lookups, looked_up = Lookups(t, tape), []
    if lookups.statements:
        if not (t.context and t.context.runs_here):
            raise refusal("backward", "this backend has no sparse gradients")
        if retain or not lookups.are_alone():
            raise refusal("backward", "a sparse gradient meets another one")
        tables = [t.recorder.tensor_of(table) for table in lookups.tables]
        owners, looked_up = [each for each in owners if each not in tables], lookups.detach()

    def call(targets: Sequence[Tensor]) -> Statement:
        args = _nodes(roots), _nodes(targets), _nodes(seeds), retain
        return Statement(tapes.BACKWARD, (sparse if looked_up else leaves).backward, args, {})

    slots = [slot_of(t, owner) for owner in owners]
    statement, results = _record(t, tape, call, [*owners, *looked_up], {}, allows_unused=True)
    for table, part in lookups.parts(results[len(owners) :]):
        slot_of(t, table).add_rows(part)
    if tapes.frees_its_tape(statement):
        t.recorder.freed.update(tape.statements)
    for slot, result in zip(slots, results):
        if result:
            slot.add(result)


def grad(
    t: Tracer,
    roots: list[Tensor],
    targets: list[Tensor],
    seeds: list[Tensor | None],
    *,
    create_graph: bool,
    allows_unused: bool,
) -> list[Tensor | None]:
    tape, _ = _tape(t, "paddle.grad", roots, seeds)
    t.recorder.tape_lengths.append(len(tape.statements))
    budgets.check_derivatives(t.recorder.tape_lengths)
    t.identify(*targets)

    def call(targets: Sequence[Tensor]) -> Statement:
        args = _nodes(roots), _nodes(targets), _nodes(seeds)
        keywords = {"retain_graph": True, "create_graph": create_graph}
        return Statement(tapes.GRAD, paddle.grad, args, keywords)

    return _record(t, tape, call, targets, {"allow_unused": True}, allows_unused=allows_unused)[1]


def _nodes(tensors: Sequence[Tensor | None]) -> list[graph.Value | None]:
    return [tensor.node if tensor else None for tensor in tensors]


def _tape(
    t: Tracer, what: str, roots: list[Tensor], seeds: list[Tensor | None]
) -> tuple[tapes.Tape, list[Tensor]]:
    """The tape and its leaves, provided that nothing outside the graph takes part in the pass."""
    recorder = t.recorder
    recorder.reads_modes = True
    has_final_hooks = t.read(hooks.are_final, Source("{}.are_final", hooks, label="final hooks"))
    if devices.is_autocast_on() or hooks.are_set or t.is_singleton(has_final_hooks, True):
        raise refusal(what, "auto_cast or hooks are in force")
    for root, seed in zip(roots, seeds):
        if root.node.meta.stop_gradient:
            raise refusal(what, "it starts from a tensor that needs no gradient")
        if seed and not looks_alike(root.node, seed.node):
            raise refusal(what, "a gradient that it is given has another shape or dtype")
    try:
        tape = tapes.tape_of([root.node for root in roots], recorder.statements, recorder.aliases)
    except tapes.Tangled as cause:
        raise refusal(what, cause) from None
    if not recorder.freed.isdisjoint(tape.statements):
        raise refusal(what, "an earlier backward pass has freed what it needs")
    if len(tape.sources) > budgets.PARAMETERS:
        raise refusal(what, f"it reaches more than {budgets.PARAMETERS} parameters")
    owners = [recorder.tensor_of(source) for source in tape.sources]
    t.identify(*owners)
    for owner in owners:
        name, state = owner.source or "a leaf", _state(t, owner)
        if state is leaves.DERIVED:
            raise refusal(what, f"the history of {name} began before this graph", _ONE_GRAPH)
        if state is leaves.HOOKED:
            raise refusal(what, f"{name} has a hook, or belongs to a DataParallel")
        if owner.node.meta.place != "cpu":
            raise refusal(what, f"{name} is not on the CPU")
    return tape, owners


def _record(
    t: Tracer,
    tape: tapes.Tape,
    call: Callable[[Sequence[Tensor]], Statement],
    targets: Sequence[Tensor],
    leniency: dict[str, Any],
    *,
    allows_unused: bool,
) -> tuple[Statement, list[Tensor | None]]:
    """Appends the statement for the targets that get a gradient, and returns each target's."""
    trial = call(targets)
    trial.kwargs.update(leniency)
    key = _signature([*tape.statements, trial])
    if key not in _trials:
        if len(_trials) >= _MOST_TRIALS:
            _trials.clear()
        _trials[key] = _try(t, trial)
    flags = _trials[key]
    if None in flags and not allows_unused:
        raise BreakGraphError(InferMetaBreak("an input of paddle.grad gets no gradient"))
    statement = call([target for target, flag in zip(targets, flags) if flag is not None])
    statement.result = [
        graph.Value(target.node.meta._replace(stop_gradient=flag))
        for target, flag in zip(targets, flags)
        if flag is not None
    ]
    results = iter(_tensors_in(t.recorder.append(statement, {})) if statement.result else ())
    return statement, [None if flag is None else next(results) for flag in flags]


def _tensors_in(sequence: Any) -> list[Tensor]:
    return list(sequence.contents)


def _signature(statements: Sequence[Statement]) -> bytes:
    numbers: dict[graph.Value, int] = {}

    def describe(leaf: Any) -> Any:
        if isinstance(leaf, graph.Value):
            return numbers.setdefault(leaf, len(numbers)), leaf.meta
        return leaf

    calls = [(s.name, s.args, s.kwargs, s.result, s.updates) for s in statements]
    return hashlib.sha256(repr(map_leaves(describe, calls)).encode()).digest()


def _try(t: Tracer, statement: Statement) -> list[bool | None]:
    """The ``stop_gradient`` of each result, or ``None`` if there is no such result.

    Only Paddle knows which gradients its kernels leave out, make sparse or refuse, so the call is
    made once, on stand-ins for this call's tensors.
    """
    targets = statement.args[1]
    statement.result = [graph.Value(target.meta) for target in targets]
    needed, statements = {value.storage for value in statement.inputs}, [statement]
    for each in reversed(t.recorder.statements):
        if not needed.isdisjoint(value.storage for value in (*each.outputs, *each.mutates)):
            if each.is_opaque:
                raise refusal(statement.name, f"its result depends on {each.name}")
            needed.update(value.storage for value in each.inputs)
            statements.append(each)
    part, given = t.recorder.graph_of(statements[::-1], statement.result, "trial")
    with _as_rejection(), part.rehearsal([t.real_of(value) for value in given]) as stand_ins:
        found = part.replay(*stand_ins)
    for target, gradient in zip(targets, found):
        shape, dtype = [*map(hint, target.meta.shape)], target.meta.dtype
        if gradient is not None and not (
            gradient.is_dense()
            and list(gradient.shape) == shape
            and dtype_name(gradient.dtype) == dtype
        ):
            raise refusal("the backward pass", "a gradient is sparse, or unlike its tensor")
    return [None if gradient is None else gradient.stop_gradient for gradient in found]


@contextlib.contextmanager
def _as_rejection() -> Iterator[None]:
    try:
        with silenced_warnings():
            yield
    except Exception as error:
        raise BreakGraphError(
            InferMetaBreak(f"the backward pass fails: {summary(error)}")
        ) from None
