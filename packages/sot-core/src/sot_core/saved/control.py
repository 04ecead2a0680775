"""Puts a saved program's branches, loops and tensor arrays into the graph."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import paddle
from paddle import _C_ops

from sot_compiler.ir.symbols import Size, Symbol, bounds, has_symbols, hint, same, symbols_in
from sot_core.errors import BreakGraphError
from sot_core.reasons import DataDependencyControlFlowBreak, InferMetaBreak
from sot_core.saved.emitter import SirEmitter
from sot_core.saved.operations import Array, Block, Kind, Operation, Stacked
from sot_core.sir.bodies import as_graph
from sot_core.sir.control import cond_statement, while_statement
from sot_core.sir.graph import Graph, Meta, Statement, Value

_USUAL_ROUNDS = 16
_MOST_ATTEMPTS = 8


class ControlEmitter(SirEmitter):
    """It leaves them out where a gradient flows, since the IR has none for them."""

    @property
    def _may_nest(self) -> bool:
        return self.may_measure and not self.grad_enabled

    def _is_constant(self, tensor: Value) -> bool:
        known = self.contents.of(tensor)
        return known is not None and not has_symbols((*known.flat,))

    @contextlib.contextmanager
    def _collecting(self, statements: list[Statement]) -> Iterator[None]:
        """For a body, which the real call may not run."""
        outer, self.statements = self.statements, statements
        self.contents.open_branches += 1
        try:
            yield
        except BreakGraphError as error:
            if isinstance(error.reason, InferMetaBreak):
                raise _refusal(error.reason.message) from None
            raise
        finally:
            self.statements = outer
            self.contents.open_branches -= 1

    def _body(
        self, name: str, given: list[Value], statements: list[Statement], outputs: list[Value]
    ) -> tuple[Graph, list[Any]]:
        """With its operands. Each of its outputs is a tensor of its own."""
        made = {value for each in statements for value in each.outputs if value.base is None}
        if any(value.storage not in made for each in statements for value in each.mutates):
            raise _refusal("it changes a weight")
        own: list[Value] = []
        with self._collecting(statements):
            for value in outputs:
                is_own = value in made and value not in own
                own.append(value if is_own else self.call(_C_ops.assign, value))
        graph, operands = as_graph(f"{self.program.name}.{name}", given, statements, own)
        graph.grad_enabled = False
        return graph, operands

    def _zeros(self, shape: Sequence[Size], dtype: str) -> Value:
        zeros: Value = self.call(paddle.zeros, [*shape], dtype)
        return zeros

    # Branches

    def branch(self, sides: Sequence[Block], condition: Any, operands: list[Any]) -> list[Any]:
        if not self._may_nest or self._is_constant(condition):
            return super().branch(sides, condition, operands)
        statements: list[list[Statement]] = [[], []]
        yields = []
        for side, own in zip(sides, statements):
            with self._collecting(own):
                yields.append(self.run(side, operands))
        for place, slot in enumerate(sides[1].yields):
            if slot.is_placeholder and isinstance(real := yields[0][place], Value):
                shape = _outside(real.meta.shape, statements[0])
                with self._collecting(statements[1]):
                    yields[1][place] = self._zeros(shape, real.meta.dtype)
        return self._choose(condition, statements, yields)

    def select(self, choice: Any, options: Sequence[Any]) -> Any:
        if not self._may_nest or len(options) != 2 or self._is_constant(choice):
            return super().select(choice, options)
        condition = self.call(_C_ops.cast, choice, paddle.bool)
        return self._choose(condition, [[], []], [[options[1]], [options[0]]])[0]

    def _choose(
        self, condition: Value, statements: list[list[Statement]], yields: list[list[Any]]
    ) -> list[Any]:
        pairs: list[Sequence[Value]] = []
        results: list[Value] = []
        measures: list[Symbol] = []

        def size_for(first: Size, second: Size) -> Size:
            if same(first, second) and _outside([first], statements[0])[0] is first:
                return first
            least = min(bounds(first)[0], bounds(second)[0], 1)
            measures.append(self.new_symbol(max(hint(first), hint(second)), int(max(least, 0))))
            return measures[-1]

        def joined(first: Any, second: Any) -> Any:
            if first is second:
                return first
            if isinstance(first, Array) and isinstance(second, Array) and len(first) == len(second):
                return Array(map(joined, first, second))
            if not (isinstance(first, Value) and isinstance(second, Value)):
                stacks = self._stacked_alike(first, second, statements)
                return Stacked(joined(stacks[0].items, stacks[1].items), stacks[0].skipped)
            if _kind(first) != _kind(second):
                raise _refusal("its branches give tensors of different ranks or dtypes")
            pairs.append((first, second))
            shape = tuple(map(size_for, first.meta.shape, second.meta.shape))
            results.append(Value(Meta(shape, first.meta.dtype, True, first.meta.place)))
            return results[-1]

        merged = [*map(joined, *yields)]
        bodies = [
            self._body(name, [], statements[side], [pair[side] for pair in pairs])
            for side, name in enumerate(("then", "else"))
        ]
        graphs, operands = zip(*bodies)
        self.append(cond_statement(self._scalar(condition), graphs, operands, results, measures))
        return merged

    def _stacked_alike(
        self, first: Any, second: Any, statements: list[list[Statement]]
    ) -> list[Stacked]:
        sides, stacks = (first, second), []
        is_bare = any(x.skipped if isinstance(x, Stacked) else not x for x in sides)
        for side, array in enumerate(sides):
            with self._collecting(statements[side]):
                stacks.append(self._stacked(array, int(is_bare), like=sides[1 - side]))
        return stacks

    def _scalar(self, condition: Value) -> Value:
        if all(same(size, 1) for size in condition.meta.shape):
            return condition
        every: Value = self.call(_C_ops.all, condition, [], False)
        return every

    # Loops

    def loop(self, body: Block, condition: Any, carried: list[Any], operands: list[Any]) -> Any:
        """The body is recorded again until its states have the same types after it as before."""
        if not self._may_nest:
            return super().loop(body, condition, carried, operands)
        firsts = [self._stacked(x, 0) if isinstance(x, Array) and x else x for x in carried]
        sizes: dict[tuple[int, int], Symbol] = {}
        for _ in range(_MOST_ATTEMPTS):
            states = [_state(first, place, sizes) for place, first in enumerate(firsts)]
            with self._collecting(statements := []):  # type: ignore[var-annotated]
                goes_on, *nexts = self.run(body, [*states, *operands])
                goes_on = self._scalar(goes_on)
            used = {value for each in statements for value in each.inputs}
            used.update(x for x in nexts if isinstance(x, Value))
            is_settled = True
            for place, (state, new) in enumerate(zip(states, nexts)):
                if (first := self._first_for(state, new, statements, used, condition)) is not None:
                    firsts[place], is_settled = first, False
                elif not isinstance(state, Array):
                    is_settled &= self._settle(place, _tensor(state), _tensor(new), sizes)
            if is_settled:
                break
        else:
            raise _refusal("the types of what it carries do not settle")
        places = [place for place, state in enumerate(states) if not isinstance(state, Array)]
        results = [_state(first, place, sizes) for place, first in enumerate(firsts)]
        begins, given, ends, outputs = (
            [_tensor(each[place]) for place in places] for each in (firsts, states, nexts, results)
        )
        begins = [x if x.meta.stop_gradient else self.call(_C_ops.assign, x) for x in begins]
        graph, others = self._body("loop", given, statements, [goes_on, *ends])
        measures = [*sizes.values()]
        self.append(
            while_statement(self._scalar(condition), graph, begins, others, outputs, measures)
        )
        return results

    def _first_for(
        self, state: Any, new: Any, statements: list[Statement], used: set[Value], condition: Value
    ) -> Any:
        """Another first state, if the one given is only a placeholder for what a round makes."""
        if isinstance(state, Array):
            return self._stacked(state, 1, like=new, inner=statements) if new else None
        if type(state) is not type(new) or getattr(state, "skipped", 0) != getattr(
            new, "skipped", 0
        ):
            raise _refusal("a round replaces a tensor array")
        if _kind(_tensor(state)) == _kind(_tensor(new)):
            return None
        if not isinstance(state, Value) or state in used:
            raise _refusal("a round changes the rank or the dtype of what it carries")
        self.require(condition)  # Or the placeholder itself would be the result.
        return self._zeros(_outside(new.meta.shape, statements, self._unmeasured), new.meta.dtype)

    def _settle(self, place: int, state: Value, new: Value, sizes: dict[Any, Symbol]) -> bool:
        """Gives a symbol to each size that changes, and says whether all were right already."""
        is_settled = True
        for axis, (before, after) in enumerate(zip(state.meta.shape, new.meta.shape)):
            symbol = sizes.get((place, axis))
            if symbol is None and not self._are_equal(before, after):
                least = int(bounds(before)[0] >= 1)
                sizes[place, axis] = self.new_symbol(hint(before) + _USUAL_ROUNDS, least)
            elif symbol is not None and bounds(after)[0] < symbol.minimum:
                sizes[place, axis] = self.new_symbol(symbol.hint)
            else:
                continue
            is_settled = False
        return is_settled

    def _are_equal(self, first: Size, second: Size) -> bool:
        """Sizes of inputs that are equal now are assumed to stay so."""
        is_measured = any(each.name in self._measured_by for each in symbols_in((first, second)))
        return (
            same(first, second) if is_measured else hint(first) == hint(second) and first == second
        )

    def _is_alike(self, value: Value, shape: Sequence[Size], dtype: str) -> bool:
        is_of_a_kind = _kind(value) == (dtype, len(shape))
        return is_of_a_kind and all(map(self._are_equal, value.meta.shape, shape))

    @property
    def _unmeasured(self) -> list[str]:
        """The sizes of the states of loops that are not recorded yet."""
        return [name for name, statement in self._measured_by.items() if statement is None]

    # Tensor arrays

    def _stacked(
        self, array: Any, skipped: int, like: Any = None, inner: Sequence[Statement] = ()
    ) -> Stacked:
        """``like`` is an array with items of the same type, for when this one has none."""
        if isinstance(array, Stacked):
            if array.skipped == skipped:
                return array
            first = self.call(paddle.Tensor.__getitem__, array.items, slice(0, 1))
            return Stacked(self.call(_C_ops.concat, [first, array.items], 0), skipped)
        if not isinstance(array, Array) or None in array or not (array or like):
            raise _refusal("it carries a list, or a tensor array with gaps")
        if not array:
            item = like.items.meta if isinstance(like, Stacked) else like[0].meta
            shape = item.shape[1:] if isinstance(like, Stacked) else item.shape
            shape = _outside(shape, inner, self._unmeasured)
            return Stacked(self._zeros([1, *shape], item.dtype), skipped)
        if not all(
            self._is_alike(item, array[0].meta.shape, array[0].meta.dtype) for item in array
        ):
            raise _refusal("the items of a tensor array differ in shape")
        return Stacked(self.call(_C_ops.stack, [*array[:skipped], *array], 0), skipped)

    def evaluate(self, operation: Operation, *arguments: Any) -> Any:
        if operation.kind is not Kind.ARRAY or not arguments or not self._may_nest:
            return super().evaluate(operation, *arguments)
        name, (array, *rest) = operation.name, arguments
        is_indexed = name in ("array_read", "array_write", "slice_array_dense")
        index = rest[-1] if is_indexed else None
        is_computed = isinstance(index, Value) and not self._is_constant(index)
        if not (isinstance(array, Stacked) or is_computed):
            return super().evaluate(operation, *arguments)
        if name == "array_write":
            return [self._appended(array, *rest)]
        array = array if isinstance(array, Stacked) else self._stacked(array, 0)
        if name == "array_length":
            return [self._length(array)]
        if is_indexed:
            return [self._item(array, index, is_computed)]
        if name == "array_to_tensor":
            return self._joined(array, *rest)
        raise _refusal(f"{name} needs to know the length of a tensor array")

    def _length(self, array: Array | Stacked) -> Value:
        length = len(array) if isinstance(array, Array) else array.length
        tensor: Value = self.call(paddle.full, [1], length, "int64")
        return tensor

    def _item(self, array: Stacked, index: Any, is_computed: bool) -> Any:
        if not is_computed:
            index = self.integer(index)
            at = self.call(paddle.full, [], index + array.skipped * (index >= 0), "int64")
        else:
            at = self.call(_C_ops.cast, self.call(_C_ops.reshape, index, []), paddle.int64)
            if array.skipped:
                is_from_start = self.call(paddle.Tensor.__ge__, at, 0)
                at = self.call(_C_ops.add, at, self.call(_C_ops.cast, is_from_start, paddle.int64))
        return self.call(paddle.Tensor.__getitem__, array.items, at)

    def _appended(self, array: Array | Stacked, item: Value, index: Value) -> Array | Stacked:
        """Nearly every write is at the end. The graph checks that, unless it is sure."""
        known = self.contents.of(index)
        length = len(array) if isinstance(array, Array) else array.length
        if known is None or not same(known.flat[0], length):
            flat = self.call(_C_ops.cast, self.call(_C_ops.reshape, index, [1]), paddle.int64)
            self.require(self.call(_C_ops.equal, flat, self._length(array)))
        if isinstance(array, Array):
            return Array([*array, item])
        if not self._is_alike(item, array.items.meta.shape[1:], array.items.meta.dtype):
            raise _refusal("the items of a tensor array differ in shape")
        row = self.call(_C_ops.unsqueeze, item, [0])
        return Stacked(self.call(_C_ops.concat, [array.items, row], 0), array.skipped)

    def _joined(self, array: Stacked, axis: int, is_stacked: bool) -> list[Any]:
        items, (_, *shape) = array.items, array.items.meta.shape
        if array.skipped:
            items = self.call(paddle.Tensor.__getitem__, items, slice(array.skipped, None))
        if not array.length > 0:
            raise IndexError("a tensor array is empty")
        axis %= len(shape) + is_stacked
        order = [*range(1, axis + 1), 0, *range(axis + 1, len(shape) + 1)]
        joined = self.call(_C_ops.transpose, items, order) if axis else items
        size = 1 if is_stacked else shape[axis]
        if not is_stacked:
            merged = [*shape[:axis], array.length * size, *shape[axis + 1 :]]
            joined = self.call(_C_ops.reshape, joined, merged)
        return [joined, self.call(paddle.full, [array.length], size, "int32")]


def _refusal(cause: str) -> BreakGraphError:
    message = f"a branch or a loop cannot be part of the graph: {cause}"
    return BreakGraphError(DataDependencyControlFlowBreak(message))


def _tensor(held: Value | Stacked) -> Value:
    tensor: Value = held.items if isinstance(held, Stacked) else held
    return tensor


def _kind(value: Value) -> tuple[str, int]:
    return value.meta.dtype, len(value.meta.shape)


def _state(first: Any, place: int, sizes: dict[tuple[int, int], Symbol]) -> Any:
    """What stands for a carried value in some round. An array that is still empty stays so."""
    if isinstance(first, Array):
        return first
    if not isinstance(first, (Value, Stacked)):
        raise _refusal("it carries a list of tensors")
    meta = _tensor(first).meta
    shape = tuple(sizes.get((place, axis), size) for axis, size in enumerate(meta.shape))
    value = Value(Meta(shape, meta.dtype, True, meta.place))
    return Stacked(value, first.skipped) if isinstance(first, Stacked) else value


def _outside(shape: Sequence[Size], body: Sequence[Statement], more: Sequence[str] = ()) -> Any:
    """The shape, with 1 for each size that is known only inside the body."""
    inner = {*more, *(symbol.name for each in body for symbol in each.measures)}
    return [1 if inner & {each.name for each in symbols_in(size)} else size for size in shape]
