"""Reads a program in PIR as operations that call the same kernels eagerly."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import _C_ops
from paddle.base import core

from sot_core.ops.dtypes import dtype_name, is_floating
from sot_core.ops.operators import operator_name
from sot_core.saved import arrays
from sot_core.saved.operations import (
    Block,
    Kind,
    Operation,
    SavedProgram,
    Slot,
    Unsupported,
    prune,
)
from sot_core.signals import is_from_signal

_MOST_LITERALS = 64
_IGNORED = ("data", "feed", "fetch", "shadow_output", "set_persistable_value", "yield")
_IDENTITIES = """assign assign_out assign_array share_data shadow_feed memcpy memcpy_d2h
    memcpy_h2d"""
_OWN_WRITES = ("batch_norm", "rnn")
"""Their eager kernels change the statistics or the state that they are given, too."""
_DRAWS = """bernoulli binomial dirichlet exponential gaussian gaussian_inplace gumbel_softmax
    multinomial poisson randint randperm standard_gamma top_p_sampling truncated_gaussian_random
    uniform uniform_inplace uniform_random_batch_size_like"""


def read(
    pir: Any,
    filename: str,
    ends: tuple[Sequence[Any], Sequence[Any]] | None = None,
    *,
    place: Any = None,
    sets_training: bool = False,
) -> SavedProgram:
    """Raises ``Unsupported``.

    Args:
        pir: The program.
        filename: For reports.
        ends: The input and the output values, if no operators name them.
        place: Where the program makes tensors, if not on the current device.
        sets_training: Whether to turn each ``is_test`` off, as a legacy Layer's ``train()`` does.
    """
    place = place or paddle.framework._current_expected_place()
    reader = _Reader(place, sets_training)
    try:
        return reader.program(pir.global_block(), filename, ends)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        if is_from_signal(error):
            raise
        # Releases and exporters spell operators in many ways, and Paddle knows them all.
        raise Unsupported(f"its {reader._name} cannot be read: {error!r}") from None


def draws(operation: Operation) -> bool:
    """Whether its result is random."""
    is_dropout = operation.name == "dropout" and not operation.arguments[3]
    return is_dropout or operation.name in _DRAWS.split()


def weights_of(block: Any) -> dict[str, Any]:
    """The values that a file of parameters fills, by name."""
    return {op.result(0).name: op.result(0) for op in block.ops if _is_weight(op)}


class _Reader:
    def __init__(self, place: Any, sets_training: bool) -> None:
        self._place, self._sets_training = place, sets_training
        self._slots: dict[int, Slot] = {}
        self._lists: dict[int, list[Any]] = {}
        self._literals: dict[int, Any] = {}
        """Operators that make constants, by their result. Each is repeated where it is used."""
        self._constants: dict[Slot, Any] = {}
        self._weights: dict[str, Slot] = {}
        self._rewritten: set[int] = set()
        self._operations: list[Operation] = []
        self._name, self._number = "", 0

    def program(self, block: Any, filename: str, ends: Any) -> SavedProgram:
        given, results, names = _ends_of(block)
        if ends is not None:
            given, results, names = ends[0], ends[1], [""] * len(ends[1])
        for value in (*given, *results):
            if not value.is_dense_tensor_type():
                raise Unsupported("an input or an output is no dense tensor")
        self._rewritten = _rewritten_in(block)
        inputs = [self._slot(value, value.get_defining_op().attrs()["name"]) for value in given]
        self._weights = {name: self._slot(v, name) for name, v in weights_of(block).items()}
        self._read_all(block)
        parameters = [*inputs, *self._weights.values()]
        assigned = {slot for each in self._operations for slot in each.assigns}
        written = [place for place, slot in enumerate(parameters) if slot in assigned]
        # Copies, since a slot may hold an input, a weight, or a view of another result.
        self._name, sources = "assign", [*map(self._tensor, results)]
        yields = [self._made(_C_ops.assign, s) for s in sources + [parameters[p] for p in written]]
        operations = prune(self._operations, set(yields))
        body = Block([*parameters, *self._constants], operations, yields)
        outputs = [_declared(value, name) for value, name in zip(results, names)]
        weights, constants = [*self._weights.values()], [*self._constants.values()]
        return SavedProgram(filename, body, inputs, weights, constants, outputs, written)

    def _slot(self, value: Any, name: str = "") -> Slot:
        if (key := value.hash()) not in self._slots:
            self._slots[key] = _declared(value, name)
        return self._slots[key]

    def _add(self, kind: Kind, arguments: Sequence[Any], results: Any, **more: Any) -> Operation:
        operation = Operation(self._name, kind, (*arguments,), results, number=self._number, **more)
        self._operations.append(operation)
        return operation

    def _made(self, function: Callable[..., Any], *arguments: Any) -> Slot:
        """The result of a call that the program does not spell out."""
        self._add(Kind.CALL, arguments, slot := Slot(), function=function)
        return slot

    def _define(self, op: Any, kind: Kind, arguments: Sequence[Any], **more: Any) -> Operation:
        """Eager calls do not return what a kernel keeps only for its gradient."""
        values = op.results()
        for result, operand in _written_in_place(op).items():
            self._slots[values[result].hash()] = self._slot(op.operand_source(operand))
        if len(values) > 1 and op.name().startswith("pd_op."):
            hidden = op.get_output_intermediate_status()
            values = [value for value, is_hidden in zip(values, hidden) if not is_hidden]
        slots = [self._slot(value) for value in values]
        detached = tuple(slot for slot, value in zip(slots, values) if _stops_gradient(value))
        results = slots[0] if len(slots) == 1 else slots or None
        return self._add(kind, arguments, results, detached=detached, **more)

    def _tensor(self, value: Any) -> Any:
        """An operand as a slot, a list of them or ``None``."""
        if not value.initialized():
            return None
        if (key := value.hash()) in self._lists:
            return [self._tensor(part) for part in self._lists[key]]
        if key in self._literals:
            return self._literal_tensor(self._literals[key])
        if key not in self._slots:
            raise Unsupported(f"a result of {value.get_defining_op().name()} has no eager form")
        return self._slots[key]

    def _numbers(self, value: Any) -> Any:
        """An operand that stands for an attribute, as plain numbers if they are constant."""
        if not value.initialized():
            return None
        if (parts := self._lists.get(value.hash())) is None:
            numbers = self._plain(value)
            return self._tensor(value) if numbers is None else numbers
        if all(type(self._plain(part)) is int for part in parts):
            return [*map(self._plain, parts)]
        # Eager kernels are choosy about the tensors in such a list, but take a single one.
        wide = [self._made(_C_ops.cast, self._tensor(part), paddle.int64) for part in parts]
        return self._made(_C_ops.concat, [self._made(_C_ops.reshape, p, [-1]) for p in wide], 0)

    def _plain(self, value: Any) -> Any:
        op = self._literals.get(value.hash())
        name, attrs = (op.name(), op.attrs()) if op is not None else ("", {})
        if name == "pd_op.full_int_array":
            return [*attrs["value"]]
        if name == "pd_op.full" and attrs["shape"] in ([], [1]):
            number = attrs["value"]
            return number if is_floating(dtype_name(attrs["dtype"])) else int(number)
        return None

    def _attribute(self, item: Any) -> Any:
        if isinstance(item, (list, tuple)):
            return [self._attribute(part) for part in item]
        if isinstance(item, core.DataType):
            return None if item == core.DataType.UNDEFINED else getattr(paddle, dtype_name(item))
        return self._place if isinstance(item, core.Place) else item

    def _literal_tensor(self, op: Any) -> Slot:
        attrs = op.attrs()
        if _short_name(op) == "full":
            keys = "shape", "value", "dtype", "place"
            return self._made(_C_ops.full, *(self._attribute(attrs[key]) for key in keys))
        numbers, dtype = attrs.get("values", attrs.get("value")), dtype_name(attrs["dtype"])
        array = np.array(numbers, "float32" if dtype == "bfloat16" else dtype)
        array = array.reshape(attrs.get("shape", [-1]))
        if 0 < array.size <= _MOST_LITERALS:
            return self._made(paddle.to_tensor, array.tolist(), dtype, self._place)
        slot = Slot(array.shape, dtype, name=f"constant{len(self._constants)}")
        self._constants[slot] = paddle.to_tensor(array, dtype, self._place)
        return slot

    def _read_all(self, block: Any) -> None:
        for op in block.ops:
            self._name, self._number = _short_name(op), self._number + 1
            if self._name not in _IGNORED:
                special = _SPECIAL.get(op.name()) or _SPECIAL.get(self._name, _Reader._kernel)
                special(self, op)

    def _inner(self, block: Any) -> Block:
        """With only its own arguments as parameters, so far."""
        outer, self._operations, place = self._operations, [], (self._name, self._number)
        parameters = [self._slot(value) for value in block.args()]
        self._read_all(block)
        last = [op for op in block.ops[-1:] if op.name() == "cf.yield"]
        yields = [self._tensor(value) for op in last for value in op.operands_source()]
        inner, self._operations, self._name = self._operations, outer, place[0]
        return Block(parameters, inner, yields)

    def _nested(self, op: Any) -> tuple[list[Block], list[Slot], list[Slot], bool]:
        """The blocks, the outer slots that they use and those that they assign, and any effects."""
        before = set(self._slots.values())
        blocks = [self._inner(block) for block in op.blocks()]
        before.update(self._constants)
        operations = [each for block in blocks for each in block.operations]
        assigned = [slot for each in operations for slot in each.assigns]
        mentioned = [slot for each in operations for slot in each.reads]
        mentioned += [*assigned, *(slot for block in blocks for slot in block.yields)]
        used, changed = (
            [*dict.fromkeys(s for s in x if s in before)] for x in (mentioned, assigned)
        )
        return blocks, used, changed, any(each.has_effects for each in operations)

    def _if(self, op: Any) -> None:
        condition = self._tensor(op.operand_source(0))
        blocks, used, changed, has_effects = self._nested(op)
        if op.attrs().get("fake_false_branch"):
            for slot in set(blocks[1].yields) - set(used):
                slot.is_placeholder = True
        sides = tuple(Block(used, each.operations, each.yields + changed) for each in blocks)
        results = [*map(self._slot, op.results()), *changed]
        self._add(Kind.BRANCH, [condition, used], results, blocks=sides, has_effects=has_effects)

    def _while(self, op: Any) -> None:
        condition, *firsts = map(self._tensor, op.operands_source())
        (block,), used, changed, has_effects = self._nested(op)
        operands = [slot for slot in used if slot not in changed]
        body = Block(
            block.parameters + changed + operands, block.operations, block.yields + changed
        )
        arguments = condition, firsts + changed, operands
        results = [*map(self._slot, op.results()), *changed]
        self._add(Kind.LOOP, arguments, results, blocks=(body,), has_effects=has_effects)

    def _pylayer(self, op: Any) -> None:
        """Only its forward pass is saved."""
        (block,) = op.blocks()
        for argument, operand in zip(block.args(), op.operands_source()):
            self._add(Kind.MOVE, [self._tensor(operand)], self._slot(argument))
        inner = self._inner(block)
        self._operations += inner.operations
        self._add(Kind.MOVE, [inner.yields], [*map(self._slot, op.results())])

    def _literal(self, op: Any) -> None:
        is_changed = op.result(0).hash() in self._rewritten
        if is_changed or (op.num_operands() and not _fills_own(op)):
            self._define(op, Kind.MOVE, [self._literal_tensor(op)])
        else:
            self._literals[op.result(0).hash()] = op

    def _parameter(self, op: Any) -> None:
        """One that is not stored is a recurrent layer's state for dropout."""
        if not _is_weight(op):
            slot = self._slot(op.result(0))
            shape, dtype = [size or 1 for size in slot.shape], getattr(paddle, slot.dtype)
            self._add(Kind.CALL, [shape, 0, dtype, self._place], slot, function=_C_ops.full)

    def _combine(self, op: Any) -> None:
        self._lists[op.result(0).hash()] = op.operands_source()

    def _split(self, op: Any) -> None:
        self._add(Kind.MOVE, [self._tensor(op.operand_source(0))], [*map(self._slot, op.results())])

    def _item(self, op: Any) -> None:
        self._define(op, Kind.ITEM, [self._tensor(op.operand_source(0)), op.attrs()["index"]])

    def _identity(self, op: Any) -> None:
        source, result = op.operand_source(0), op.result(0)
        if self._name == "share_data" and self._rewritten & {source.hash(), result.hash()}:
            raise Unsupported("share_data joins two tensors of which one is changed in place")
        move = self._define(op, Kind.MOVE, [self._tensor(source)])
        if self._name == "share_data":  # A legacy program does not mark what it has detached.
            move.detached = (move.results,)

    def _set_parameter(self, op: Any) -> None:
        if weight := self._weights.get(op.attrs()["parameter_name"]):
            self._add(Kind.MOVE, [self._tensor(op.operand_source(0))], weight)

    def _select(self, op: Any) -> None:
        choice, *options = map(self._tensor, op.operands_source())
        self._add(Kind.SELECT, [choice, options], self._slot(op.result(0)))

    def _assert(self, op: Any) -> None:
        self._add(Kind.ASSERT, [self._tensor(op.operand_source(0))], None, has_effects=True)

    def _array(self, op: Any) -> None:
        operands, attrs = [*map(self._tensor, op.operands_source())], op.attrs()
        function, keys = arrays.OPERATORS[self._name]
        if self._name.startswith("slice"):
            operands[1:] = map(self._numbers, op.operands_source()[1:])
        for result, operand in _written_in_place(op).items():
            self._slots[op.result(result).hash()] = operands[operand]
        results = [*map(self._slot, op.results())]
        arguments = [*operands, *(attrs[key] for key in keys if key in attrs)]
        self._add(Kind.ARRAY, arguments, results, function=function)

    def _arange(self, op: Any) -> None:
        bounds = [*map(self._numbers, op.operands_source()), self._attribute(op.attrs()["dtype"])]
        self._define(op, Kind.CALL, bounds, function=paddle.arange)

    def _place_of_extreme(self, op: Any) -> None:
        """From Paddle 3.3 on, the kernel's eager function has the public one's parameters."""
        (x, axis), attrs = op.operands_source(), op.attrs()
        arguments = [self._tensor(x), None if attrs["flatten"] else self._numbers(axis)]
        arguments += [attrs["keepdims"], dtype_name(attrs["dtype"])]
        self._define(op, Kind.CALL, arguments, function=getattr(paddle, self._name))

    def _kernel(self, op: Any) -> None:
        name = self._name
        if "quantize" in name:
            raise Unsupported(f"{name} belongs to a quantised model")
        if not op.name().startswith("pd_op.") or not hasattr(core.eager.ops, name):
            raise Unsupported(f"{op.name().removeprefix('pd_op.')} has no eager form")
        operands, attrs = dict(zip(op.get_input_names(), op.operands_source())), op.attrs()
        if self._sets_training and "is_test" in attrs:
            attrs["is_test"] = False
        arguments, attributes = [], []
        for key, is_attribute in _parameters_of(op):
            if key in operands:
                arguments.append((self._numbers if is_attribute else self._tensor)(operands[key]))
                if is_attribute and type(arguments[-1]) is Slot:
                    attributes.append(len(arguments) - 1)
            elif key in attrs:
                arguments.append(self._attribute(attrs[key]))
            else:
                raise Unsupported(f"{name} was saved without its {key}")
        function = getattr(_C_ops, name)
        operation = self._define(op, Kind.CALL, arguments, function=function)
        operation.attributes = tuple(attributes)
        is_training = name in _OWN_WRITES and not attrs.get("is_test")
        operation.has_effects = is_training or draws(operation) or not operator_name(function)


_SPECIAL: dict[str, Callable[[_Reader, Any], None]] = {
    "builtin.parameter": _Reader._parameter,
    "builtin.combine": _Reader._combine,
    "builtin.split": _Reader._split,
    "builtin.slice": _Reader._item,
    "builtin.set_parameter": _Reader._set_parameter,
    "full": _Reader._literal,
    "full_int_array": _Reader._literal,
    "assign_value": _Reader._literal,
    "if": _Reader._if,
    "while": _Reader._while,
    "pylayer": _Reader._pylayer,
    "select_input": _Reader._select,
    "assert": _Reader._assert,
    "arange": _Reader._arange,
    "argmax": _Reader._place_of_extreme,
    "argmin": _Reader._place_of_extreme,
    **dict.fromkeys(_IDENTITIES.split(), _Reader._identity),
    **dict.fromkeys(arrays.OPERATORS, _Reader._array),
}


def _ends_of(block: Any) -> tuple[list[Any], list[Any], list[str]]:
    """The inputs, the outputs and their names."""

    def ordered(*names: str) -> list[Any]:
        ops = [op for op in block.ops if op.name() in names and not _is_weight(op)]
        return sorted(ops, key=lambda op: op.attrs().get("col", 0))

    fetches = ordered("pd_op.fetch")
    inputs = [op.result(0) for op in ordered("pd_op.feed", "pd_op.data")]
    return inputs, [op.operand_source(0) for op in fetches], [op.attrs()["name"] for op in fetches]


def _is_weight(op: Any) -> bool:
    is_given = op.name() in ("builtin.parameter", "pd_op.data")
    return is_given and bool(op.result(0).persistable)


def _declared(value: Any, name: str) -> Slot:
    slot = Slot(name=name, stop_gradient=_stops_gradient(value))
    if not (value.initialized() and value.is_dense_tensor_type()):
        return slot
    shape = tuple(None if size < 0 else size for size in value.shape)
    return dataclasses.replace(slot, shape=shape, dtype=dtype_name(value.dtype))


def _stops_gradient(value: Any) -> bool:
    return bool(value.initialized() and value.is_dense_tensor_type() and value.stop_gradient)


@functools.cache
def _signatures() -> dict[str, list[tuple[str, str]]]:
    """Each eager kernel's parameters, with a kind that is empty unless it takes tensors."""
    names = core.eager.ops.get_core_ops_args_info()
    kinds = core.eager.ops.get_core_ops_args_type_info()
    return {name: list(zip(names[name], kinds[name])) for name in names}


def _parameters_of(op: Any) -> list[tuple[str, bool]]:
    """The eager call's parameters in order, and whether each is an attribute.

    Some attributes are operands in a program, and only the eager signature says where those go.
    Paddle's table of signatures lacks a few kernels, and has a sparse namesake for some.
    """
    inputs = op.get_input_names()
    every = [*inputs, *(key for key in op.get_attr_names() if key not in inputs)]
    listed = [key for key, kind in _signatures().get(_short_name(op), ()) if not kind]
    listed = listed if {*listed} <= {*every} else []
    tensors = [(key, False) for key in inputs if key not in listed]
    rest = [key for key in every[len(inputs) :] if key not in listed]
    return tensors + [(key, True) for key in listed + rest]


def _short_name(op: Any) -> str:
    return str(op.name().partition(".")[2].rstrip("_"))


def _written_in_place(op: Any) -> dict[int, int]:
    """For each result that is an operand with new contents, that operand."""
    name = _short_name(op)
    if name in ("array_pop", "array_write"):
        return {0: 0}
    if not op.name().endswith("_") or name in ("share_data", *_OWN_WRITES) or _fills_own(op):
        return {}
    return dict(core.pir.get_op_inplace_info(op)) or {0: 0}


def _fills_own(op: Any) -> bool:
    """A list of numbers is usually put into a tensor that was made for it alone."""
    if op.name() != "pd_op.assign_value_":
        return False
    target = op.operand_source(0)
    maker = target.get_defining_op()
    return len(target.all_used_ops()) == 1 and bool(maker) and maker.name() == "pd_op.full"


def _rewritten_in(block: Any) -> set[int]:
    """The values that are changed in place."""
    ops = _all_ops(block)
    return {op.operand_source(n).hash() for op in ops for n in _written_in_place(op).values()}


def _all_ops(block: Any) -> Iterator[Any]:
    for op in block.ops:
        yield op
        for inner in op.blocks():
            yield from _all_ops(inner)
