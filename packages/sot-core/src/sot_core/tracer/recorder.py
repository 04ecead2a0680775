"""Records tensor work as a graph, and guards the tensors that go in."""

from __future__ import annotations

import os
from collections.abc import Callable, Container, Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any

import numpy as np
import paddle
from paddle.base import core

from sot_compiler.ir import require
from sot_compiler.ir.symbols import MIN_SIZE, Expr, Size, Symbol, estimate, specialize, symbols_in
from sot_core.errors import BreakGraphError
from sot_core.ops import Unlowerable
from sot_core.ops.dtypes import dtype_name
from sot_core.ops.shapes import infer
from sot_core.ops.shapes.contents import as_tensor
from sot_core.ops.shapes.probe import place_of
from sot_core.ops.training import infer_update
from sot_core.reasons import (
    BreakGraphInlineCallBreak,
    BreakGraphReasonBase,
    DataDependencyDynamicShapeBreak,
    DataDependencyOperationBreak,
    DygraphInconsistentWithStaticBreak,
    InferMetaBreak,
    UnsupportedOperationBreak,
    UnsupportedPaddleAPIBreak,
)
from sot_core.sir import graph
from sot_core.sir.aliases import Aliases, looks_alike
from sot_core.sir.graph import Graph, Meta, Statement, leaves
from sot_core.sir.tapes import BACKWARD, is_recorded, takes_gradients
from sot_core.tracer import devices, numpy_calls
from sot_core.tracer.containers import (
    base_of,
    items_of,
    length_source,
    scalar_of,
    slice_parts,
    table_of,
)
from sot_core.tracer.folding import to_real, to_value
from sot_core.tracer.known import contents_for
from sot_core.tracer.selections import Selections
from sot_core.tracer.values import SCALARS, Constant, Object, Symbolic, Tensor, Variable, number
from sot_guards import Source, holds, is_equal

if TYPE_CHECKING:
    from sot_core.tracer.gradients import GradSlot
    from sot_core.tracer.interpreter import Tracer

_LONGEST_SETTING = 64
_LARGEST_CHECKPOINT = 1 << 13


class Cut(Exception):
    """The segment has to end before this instruction, and the next one can simply do it.

    If an iterator is in the way, it has to be made for real at step ``born``. An earlier ``step``
    may be a better place to end.
    """

    def __init__(self, born: int | None = None, *, step: int | None = None) -> None:
        self.born, self.step = born, step


class Unfetched(Object):
    """What ``item()`` would return, as a tensor of float64.

    All but arithmetic starts by asking for its class, and so has the call made for real after all.
    """

    __slots__ = ("born", "is_float", "tensor")

    def __init__(self, tensor: Tensor, born: int, *, is_float: bool) -> None:
        super().__init__(float)
        self.tensor, self.born, self.is_float = tensor, born, is_float

    @property
    def cls(self) -> type:
        raise Cut(self.born)

    @cls.setter
    def cls(self, _: type) -> None:
        pass


class Recorder:
    def __init__(self, t: Tracer) -> None:
        self._t = t
        self.statements: list[Statement] = []
        self.inputs: dict[graph.Value, Object] = {}
        self.buffers: set[Source] = set()
        self.grad_enabled: bool = core._has_grad()
        self.reads_modes = False
        """Whether the trace depends on the gradient mode, the default dtype and so on."""
        self.grad_on_entry = self.grad_enabled
        self.known = contents_for(t, self.inputs)
        self._arrays: dict[Object, graph.Value] = {}
        self._sizes: dict[int, Symbol] = {}
        self.lengths: Container[int] = ()
        """Sizes that are taken to be changing wherever they occur, but in weights."""
        self.frees_batch = False
        """Whether a first axis of 1 is a symbol too. Rules would broadcast it, so its hint is 2."""
        self.last_step = 0
        self.last_backward = 0
        """The step of the last statement that takes gradients."""
        self.can_redo = True
        """Whether the statements so far could run again after a failure, from a checkpoint."""
        self.checkpoint: dict[graph.Value, Object] = {}
        """The inputs to put back first: small buffers written before a statement that may fail."""
        self._undoable: dict[graph.Value, Object] = {}
        self._last_change = 0
        """The step of the last statement that cannot be undone."""
        self._fresh_start: int | None = None
        """The step of the outermost call that has begun a forward pass since then."""
        self.selections = Selections(t)
        self.postponed: dict[int, tuple[BreakGraphReasonBase, tuple[CodeType, ...]]] = {}
        """By step, what to report if an ``item()`` or a selection has to be made for real."""
        self.unused_items: set[int] = set()
        self.aliases = Aliases()
        self.slots: dict[Tensor, GradSlot] = {}
        self.freed: set[Statement] = set()
        """The statements whose autograd nodes a backward pass has used up."""
        self.tape_lengths: list[int] = []
        """One for each call of ``paddle.grad``."""
        self._made: dict[graph.Value, Tensor] = {}
        """The leaves that the graph has made, by their first names."""

    def open_tensor(self, real: Any, source: Source) -> Object:
        """A tensor that existed before the segment, or a plain object if it is of a rare kind."""
        t = self._t
        if not real.is_dense():
            return Object(type(real))
        is_weight = source in self.buffers or isinstance(real, paddle.base.framework.EagerParamBase)
        first_guard = len(t.guards)
        shape = self._open_shape(real.shape, source, is_weight)
        place = place_of(real)
        if not real._is_initialized() and 0 not in shape:
            t.guards.append(holds("not {}._is_initialized()", source))
            place = devices.UNSET
        t.guards += devices.tensor_guards(source, real)
        meta = Meta(shape, dtype_name(real.dtype), real.stop_gradient, place)
        if quick := devices.quick_guard(source, meta):
            details = [guard.condition for guard in t.guards[first_guard:]]
            t.implied.update(details[-3:] if Symbol in map(type, shape) else details)
            t.guards.append(quick)
        tensor = Tensor(graph.Value(meta, origin=str(source), is_weight=is_weight), type(real))
        self.inputs[tensor.node] = tensor
        return tensor

    def _open_shape(self, shape: Sequence[int], owner: Source, is_fixed: bool) -> tuple[Size, ...]:
        t, source = self._t, owner.attribute("shape")
        sources = [source.item(axis) for axis in range(0 if is_fixed else len(shape))]
        if self.lengths:
            t.history.marked.update(x for x, size in zip(sources, shape) if size in self.lengths)
        may_change = [size >= MIN_SIZE for size in shape]
        if self.frees_batch and len(sources) > 1 and shape[0] == 1:
            t.history.marked.add(sources[0])
            may_change[0] = True
        changing = [
            t.history.is_changing(part, size, is_size=True) and may
            for part, size, may in zip(sources, shape, may_change)
        ]
        if not any(changing):
            t.guards.append(is_equal(source, shape))
            return tuple(shape)
        t.guards.append(is_equal(source.length(), len(shape)))
        return tuple(map(self._open_size, shape, sources, changing))

    @property
    def has_doubled_batch(self) -> bool:
        return 1 in self._sizes

    def size_from(self, size: int, source: Source) -> Size:
        """A size that a guard computes."""
        is_changing = self._t.history.is_changing(source, size, is_size=True)
        return self._open_size(size, source, is_changing and size >= MIN_SIZE)

    def _open_size(self, size: int, source: Source, is_changing: bool) -> Size:
        t = self._t
        if not is_changing:
            t.guards.append(is_equal(source, size))
            return size
        # Sizes that are equal now most likely belong together, and one symbol fuses better.
        if size in self._sizes:
            t.guards.append(holds("{} == {}", source, t.source_of(self._sizes[size])))
        else:
            # A size that has been 1 has quicker code of its own, as a decoding step.
            if size != 1 and t.history.has_been(source, 1):
                t.guards.append(holds("{} != 1", source))
            self._sizes[size] = t.new_symbol(max(size, MIN_SIZE), source, 0)
        return self._sizes[size]

    def record(
        self,
        name: str,
        function: Callable[..., Any],
        args: Sequence[Variable],
        kwargs: dict[str, Variable],
        *,
        is_opaque: bool = False,
    ) -> Variable:
        """Infers and appends a call of an operator, and returns its result."""
        if is_opaque and self._t.effects:
            # Effects come after the graph, and an unknown function might read what they change.
            raise Cut
        tensors: dict[graph.Value, Tensor] = {}
        call = self.to_arguments(args, kwargs, tensors)
        self.reads_modes = True
        try:
            statement = infer(
                name, function, *call, grad_enabled=self.grad_enabled, contents=self.known
            )
        except BreakGraphError as error:
            plain = Statement(name, function, *call, grad_enabled=self.grad_enabled)
            is_shaped_by_data = isinstance(error.reason, DataDependencyDynamicShapeBreak)
            if not (is_shaped_by_data and self.selections.infer(plain, error.reason)):
                raise
            statement = plain
        if is_opaque:
            statement.is_opaque = statement.is_fallible = True
        return self.append(statement, tensors)

    def postpone(self, reason: BreakGraphReasonBase) -> int:
        """Keeps the reason for a break that this step may turn out to need, and gives the step."""
        t = self._t
        places = [each.place.location for each in t.frames if each.is_users] or [t.location]
        *calls, reason.location = places
        wrapped = BreakGraphInlineCallBreak(reason, calls) if calls else reason
        self.postponed[t.step - 1] = wrapped, tuple(frame.program.code for frame in t.frames)
        return t.step - 1

    def update(self, function: Callable[..., Any], *args: Variable, name: str = "") -> None:
        """Appends a call that changes tensors behind autograd's back, such as an optimizer's."""
        tensors: dict[graph.Value, Tensor] = {}
        name = name or f"{function.__module__}.{function.__name__}"
        self.reads_modes = True
        try:
            # Then any operator may raise, and a redo would repeat the updates before it.
            require(not devices.nan_check.value, "FLAGS_check_nan_inf is set")
            statement = infer_update(name, function, self.to_arguments(args, {}, tensors)[0])
        except Unlowerable as cause:
            reason = UnsupportedPaddleAPIBreak(f"{name} runs only eagerly: {cause}")
            raise BreakGraphError(reason) from None
        self.append(statement, tensors)

    def append(self, statement: Statement, tensors: dict[graph.Value, Tensor]) -> Variable:
        self._t.count_work()
        if statement.mutates:
            self._refuse_writes_to_leaves(statement)
        self._keep_redoable(statement)
        statement.filename, statement.lineno, _ = self._t.location
        self.statements.append(statement)
        self.last_step = self._t.step
        if takes_gradients(statement):
            self.last_backward = self._t.step
        self.known.note(statement)
        self.aliases.note(statement)
        self.selections.note(statement)
        for old, new in statement.updates:
            has_twin = tensors[old].source is not None or self.aliases.may_have_twin(old)
            self._t.must_end |= has_twin and not looks_alike(old, new)
            tensors[old].node = new
            if tensors[old].source:
                self._t.written.add(tensors[old])
            elif statement.facts.sets_flag:
                self._made[self.aliases.tensor(old)] = tensors[old]
        result = statement.result
        if type(result) is graph.Value and result.meta.stop_gradient:
            return tensors.get(statement.returns_argument.get(result)) or Tensor(result)  # type: ignore[arg-type]
        returned = {
            result: tensors[given]
            for result, given in statement.returns_argument.items()
            if given in tensors
        }
        result = self._to_value(statement.result, returned)
        if statement.name == BACKWARD or not is_recorded(statement):
            for value, tensor in returned.items():
                if not value.meta.stop_gradient and self.aliases.tensor(value) is value:
                    self._made[value] = tensor
        return result

    def tensor_of(self, leaf: graph.Value) -> Tensor:
        """The object for an input, or for a leaf that the graph has made."""
        first = self.aliases.tensor(leaf)
        tensor = self.inputs.get(first) or self._made[first]
        assert isinstance(tensor, Tensor)
        return tensor

    def is_leaf(self, value: graph.Value) -> bool:
        """Whether the graph has made it, as a leaf that needs a gradient."""
        return not value.meta.stop_gradient and self.aliases.tensor(value) in self._made

    def _keep_redoable(self, statement: Statement) -> None:
        """A failed graph is redone by CPython, which must not repeat what cannot be undone."""
        if statement.is_fallible:
            if not self.can_redo:
                # Not in the middle of a forward pass, whose backward pass could then not follow.
                raise Cut(step=self._fresh_start)
            self.checkpoint.update(self._undoable)
        written = [value.storage for value in statement.mutates if value.storage in self.inputs]
        is_shown = statement.is_opaque and not statement.is_fallible
        if is_shown or (written and not all(self._can_undo(statement, each) for each in written)):
            self.can_redo, self._last_change, self._fresh_start = False, self._t.step, None
        elif self._fresh_start is None and self.slots and is_recorded(statement):
            calls = [frame.called_at or 0 for frame in self._t.frames]
            later = [step for step in calls if step >= self._last_change]
            self._fresh_start = min(later, default=self._t.step - 1)
        for value in written:
            self._undoable[value] = self.inputs[value]

    @property
    def is_pure(self) -> bool:
        """Whether the statements change no input, and show nothing."""
        return self.can_redo and not self._undoable

    def _can_undo(self, statement: Statement, written: graph.Value) -> bool:
        """Such as a batch norm's statistics, of which a copy costs less than another segment."""
        meta = written.meta
        is_buffer = written.is_weight and meta.stop_gradient and meta.place == "cpu"
        is_small = 0 < estimate(meta.shape) <= _LARGEST_CHECKPOINT
        return is_buffer and is_small and written in statement.mutates and not statement.updates

    def _refuse_writes_to_leaves(self, statement: Statement) -> None:
        """Paddle raises for a leaf that needs a gradient, but only after it has written to it."""
        writes_contents = statement.grad_enabled and not statement.facts.sets_flag
        if writes_contents:
            for value in statement.mutates:
                if value.meta.stop_gradient:
                    continue
                given, is_leaf = self.inputs.get(value.storage), False
                if given and given.source:
                    answer = self._t.read(given.real.is_leaf, given.source.attribute("is_leaf"))
                    is_leaf = self._t.is_singleton(answer, True)
                if is_leaf or self.is_leaf(value):
                    raise BreakGraphError(InferMetaBreak("a leaf that needs a gradient is changed"))

    def to_arguments(
        self,
        args: Sequence[Variable],
        kwargs: dict[str, Variable],
        tensors: dict[graph.Value, Tensor],
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Arguments as a statement holds them. ``tensors`` receives those among them."""
        positional = tuple([self._to_argument(arg, tensors) for arg in args])
        return positional, {key: self._to_argument(arg, tensors) for key, arg in kwargs.items()}

    def _to_argument(self, value: Variable, tensors: dict[graph.Value, Tensor]) -> Any:
        t = self._t
        if type(value) is not Tensor:
            value = scalar_of(t, value)
        if type(value) is Constant and type(value.value) in SCALARS:
            return value.value
        if isinstance(value, Tensor):
            tensors[value.node] = value
            return value.node
        if isinstance(value, Symbolic):
            return specialize(value.expr) if type(value.expr.hint) is bool else value.expr
        if isinstance(value, Object):
            base = base_of(value.cls)
            if base in (list, tuple):
                self._refuse_data(value)
                items = (numpy_calls.as_size(t, item) for item in items_of(t, value))
                return base(self._to_argument(item, tensors) for item in items)
            if value.cls is dict:
                entries = table_of(t, value).items()
                return {to_real(t, key): self._to_argument(item, tensors) for key, item in entries}
            if value.cls is slice:
                return slice(*(self._to_argument(part, tensors) for part in slice_parts(t, value)))
            if value.cls is np.ndarray and value.source and value.real.dtype.kind in "biufc":
                return self._array_input(value)
            if value.cls is np.ndarray:
                # It may be a view of the caller's array, which can change after this call.
                return to_real(t, value).copy("K")
            if issubclass(value.cls, paddle.Tensor):
                reason = "sparse and distributed tensors are not captured"
                raise BreakGraphError(DygraphInconsistentWithStaticBreak(reason))
        return to_real(t, value)

    def _refuse_data(self, sequence: Object) -> None:
        """Numbers in a long or growing list are data: a guard on each costs more than a break."""
        if sequence.source and sequence.contents is None and sequence.cls in (list, tuple):
            items = sequence.real
            is_numeric = items and type(items[0]) in (int, float, bool, list)
            is_steady = self._t.history.is_steady(length_source(sequence), b"%d" % len(items))
            if is_numeric and (len(items) > _LONGEST_SETTING or not is_steady):
                reason = UnsupportedOperationBreak("an operator is given a list of data")
                reason.hint = "Make it a tensor or a NumPy array outside the translated function."
                raise BreakGraphError(reason)

    def _array_input(self, array: Object) -> graph.Value:
        if array not in self._arrays:
            assert array.source
            self._t.guards.append(holds("{}.dtype == {}", array.source, array.real.dtype))
            shape = self._open_shape(array.real.shape, array.source, is_fixed=False)
            meta = Meta(shape, array.real.dtype.name, place="numpy")
            node = self._arrays[array] = graph.Value(meta, origin=str(array.source))
            self.inputs[node] = array
        return self._arrays[array]

    def _to_value(self, result: Any, tensors: dict[graph.Value, Tensor]) -> Variable:
        if isinstance(result, graph.Value):
            return tensors.get(result) or tensors.setdefault(result, Tensor(result))
        if isinstance(result, (list, tuple)):
            return Object(type(result), [self._to_value(item, tensors) for item in result])
        return number(result) if isinstance(result, Expr) else to_value(self._t, result)

    def contents(self, tensor: Tensor, purpose: str) -> Any:
        """A real tensor with the same contents, if those follow from shapes and constants."""
        known = self.known.of(tensor.node)
        if known is None:
            raise BreakGraphError(DataDependencyOperationBreak(f"{purpose} needs its value"))
        return as_tensor(known, tensor.node)

    def finish(self, outputs: Sequence[graph.Value], name: str) -> tuple[Graph, list[Variable]]:
        """The graph, and the tracer's value for each of its inputs."""
        return self.graph_of(self.statements, outputs, name)

    def graph_of(
        self, statements: Sequence[Statement], outputs: Sequence[graph.Value], name: str
    ) -> tuple[Graph, list[Variable]]:
        """The same for some of the statements. The values keep their names until the next call."""
        used = dict.fromkeys(value for each in statements for value in each.inputs)
        tensors = [value for value in used if value in self.inputs]
        sizes = {
            size.name for value in tensors for size in value.meta.shape if isinstance(size, Symbol)
        }
        sizes |= {symbol.name for each in statements for symbol in each.measures}
        mentioned = leaves([(each.args, each.kwargs, each.shapes) for each in statements])
        numbers = {leaf.text: leaf for leaf in mentioned if isinstance(leaf, Expr)}
        symbols = {s.name: s for s in symbols_in((*numbers.values(),)) if s.name not in sizes}
        for index, value in enumerate(tensors):
            value.name = f"x{index}"
        for index, value in enumerate(value for each in statements for value in each.outputs):
            value.name = f"t{index}"
        captured = Graph(
            (*tensors, *symbols.values()),
            tuple(statements),
            tuple(outputs),
            name,
            grad_enabled=self.grad_on_entry,
            autocast=devices.is_autocast_on(),
        )
        if os.environ.get("SOT_VERIFY_IR"):
            captured.check()
        # By source, since a tensor's node may have moved on from the input that it began as.
        given = [self.inputs[value] for value in tensors]
        return captured, [*given, *(Symbolic(symbol) for symbol in symbols.values())]
