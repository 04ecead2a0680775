"""Writes a PIR program as Python that calls the same kernels eagerly.

    %1 = pd_op.full_int_array() {value: [1, -1]}
    %2 = pd_op.reshape(%0, %1)                       v1 = C.reshape(v0, [1, -1])
    %3 = pd_op.relu_(%2)                             v2 = v1 = C.relu(v1)

Eager tensors may be views of each other where a program's values are not. So nothing is written in
place: an operator that would do so gives its operand's variable a new tensor.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import _C_ops
from paddle.base import core

from sot_core.ops.dtypes import dtype_name, is_floating

_MOST_LITERALS = 64
_IGNORED = ("data", "feed", "fetch", "shadow_output")
_IDENTITIES = ("assign", "share_data", "memcpy", "memcpy_d2h", "memcpy_h2d")


class Unwritable(Exception):
    """Python cannot stand in for the program, for the reason given."""


class ProgramWriter:
    """``weight`` gives the expression for a parameter, by its name in the program."""

    def __init__(self, weight: Callable[[str], str]) -> None:
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {"__name__": "saved", "paddle": paddle, "C": _C_ops}
        self._weight, self._depth = weight, 0
        self._names: dict[int, str] = {}
        self._constants: dict[int, Any] = {}
        """Operators that make constants, by their result. Each is written where it is used."""
        self._lists: dict[int, list[Any]] = {}
        self._given: set[int] = set()
        self._rewritten: set[int] = set()

    def function(
        self, block: Any, inputs: Sequence[Any], outputs: Sequence[Any], leaves: Sequence[bool]
    ) -> None:
        """``leaves`` says which outputs Paddle marks as needing a gradient, though none flows."""
        writes = [op for op in _all_ops(block) if _is_in_place(op) and not _fills_own(op)]
        self._rewritten = {_target(op).hash() for op in writes}
        self._given.update(value.hash() for value in inputs)
        parameters = [self._name(value) for value in inputs]
        results = [f"output{index}" for index in range(len(outputs))]
        with self._suite(f"def forward({', '.join(['layer', *parameters])}):"):
            with self._suite("with paddle.no_grad():"):
                for name in parameters:
                    self._line(
                        f"if not paddle.is_tensor({name}): {name} = paddle.to_tensor({name})"
                    )
                self._block(block)
                for name, value in zip(results, outputs):
                    self._line(f"{name} = C.assign({self._tensor(value)})")
                # Still under no_grad, so that the call counts as one that needs no gradient.
                for name, is_leaf in zip(results, leaves):
                    if is_leaf:
                        self._line(f"{name}.stop_gradient = False")
            self._line(f"return {results[0] if len(results) == 1 else _listed(results)}")

    def _line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    @contextlib.contextmanager
    def _suite(self, header: str) -> Iterator[None]:
        self._line(header)
        self._depth += 1
        length = len(self.lines)
        yield
        if len(self.lines) == length:
            self._line("pass")
        self._depth -= 1

    def _name(self, value: Any) -> str:
        return self._names.setdefault(value.hash(), f"v{len(self._names)}")

    def _assign(self, values: Sequence[Any], sources: Sequence[str]) -> None:
        if values:
            self._line(f"{', '.join(map(self._name, values))} = {', '.join(sources)}")

    def _literal(self, item: Any) -> str:
        if isinstance(item, (list, tuple)):
            return _listed([self._literal(part) for part in item])
        if isinstance(item, core.DataType):
            return "None" if item == core.DataType.UNDEFINED else f"paddle.{dtype_name(item)}"
        if isinstance(item, core.Place):
            return "paddle.framework._current_expected_place()"
        if item is None or type(item) in (bool, int, str):
            return repr(item)
        if type(item) is float and math.isfinite(item):
            return repr(item)
        name = f"constant{len(self.namespace)}"
        self.namespace[name] = item
        return name

    def _tensor(self, value: Any) -> str:
        """An operand as a tensor, a list of them or ``None``."""
        if not value.initialized():
            return "None"
        if value.hash() in self._lists:
            return _listed([self._tensor(part) for part in self._lists[value.hash()]])
        if value.hash() in self._constants:
            return self._made(self._constants[value.hash()])
        if value.hash() not in self._names:
            raise Unwritable(f"a result of {value.get_defining_op().name()} is not at hand")
        return self._name(value)

    def _numbers(self, value: Any) -> str:
        """An operand that stands for an attribute, as plain numbers if they are constant."""
        if value.hash() in self._lists:
            # Eager kernels are choosy about the tensors in such a list, but take a single one.
            parts = map(self._tensor, self._lists[value.hash()])
            flat = [f"C.reshape(C.cast({part}, paddle.int64), [-1])" for part in parts]
            return f"C.concat({_listed(flat)}, 0)"
        op = self._constants.get(value.hash())
        if op is not None and op.name() == "pd_op.full_int_array":
            return self._literal(op.attrs()["value"])
        if op is not None and op.name() == "pd_op.full" and op.attrs()["shape"] in ([], [1]):
            number, dtype = op.attrs()["value"], dtype_name(op.attrs()["dtype"])
            return self._literal(number if is_floating(dtype) else int(number))
        return self._tensor(value)

    def _made(self, op: Any) -> str:
        attrs = op.attrs()
        if op.name() == "pd_op.full":
            arguments = [self._literal(attrs[key]) for key in ("shape", "value", "dtype", "place")]
            return f"C.full({', '.join(arguments)})"
        numbers, dtype = attrs.get("values", attrs.get("value")), dtype_name(attrs["dtype"])
        array = np.array(numbers, dtype).reshape(attrs.get("shape", [-1]))
        if array.size > _MOST_LITERALS:
            return self._literal(paddle.to_tensor(array))
        return f"paddle.to_tensor({self._literal(array.tolist())}, {dtype!r})"

    def _block(self, block: Any) -> list[str]:
        """Writes the operators, and gives what the block yields."""
        for op in block.ops:
            if op.name() == "cf.yield":
                return [self._tensor(value) for value in op.operands_source()]
            name = _short_name(op)
            if name not in _IGNORED:
                special = _SPECIAL.get(op.name()) or _SPECIAL.get(name, ProgramWriter._kernel)
                special(self, op)
        return []

    def _parameter(self, op: Any) -> None:
        self._given.add(op.result(0).hash())
        self._assign(op.results(), [self._weight(op.attrs()["parameter_name"])])

    def _constant(self, op: Any) -> None:
        (result,) = op.results()
        if result.hash() in self._rewritten or (_is_in_place(op) and not _fills_own(op)):
            self._define(op, self._made(op))
        else:
            self._constants[result.hash()] = op

    def _combine(self, op: Any) -> None:
        self._lists[op.result(0).hash()] = op.operands_source()

    def _split(self, op: Any) -> None:
        names = [self._name(value) for value in op.results()]
        self._line(f"{_listed(names)} = {self._tensor(op.operand_source(0))}")

    def _item(self, op: Any) -> None:
        self._define(op, f"{self._tensor(op.operand_source(0))}[{op.attrs()['index']:d}]")

    def _identity(self, op: Any) -> None:
        self._define(op, self._tensor(op.operand_source(0)))

    def _if(self, op: Any) -> None:
        headers = f"if {self._tensor(op.operand_source(0))}:", "else:"
        for header, block in zip(headers, op.blocks()):
            with self._suite(header):
                self._assign(op.results(), self._block(block))

    def _while(self, op: Any) -> None:
        (body,) = op.blocks()
        condition = f"goes_on{len(self.lines)}"
        variables = ", ".join([condition, *map(self._name, body.args())])
        self._line(f"{variables} = {', '.join(map(self._tensor, op.operands_source()))}")
        with self._suite(f"while {condition}:"):
            self._line(f"{variables} = {', '.join(self._block(body))}")
        self._assign(op.results(), [self._name(value) for value in body.args()])

    def _select(self, op: Any) -> None:
        choice, *options = map(self._tensor, op.operands_source())
        if len(options) != 2:
            raise Unwritable("a choice among more than two values has no eager form")
        self._define(op, f"{options[1]} if {choice} else {options[0]}")

    def _assert(self, op: Any) -> None:
        with self._suite(f"if not {self._tensor(op.operand_source(0))}:"):
            self._line("raise ValueError('an assertion of the saved program does not hold')")

    def _arange(self, op: Any) -> None:
        bounds = ", ".join(map(self._numbers, op.operands_source()))
        self._define(op, f"paddle.arange({bounds}, {self._literal(op.attrs()['dtype'])})")

    def _place_of_extreme(self, op: Any) -> None:
        """From Paddle 3.3 on, the kernel's eager function has the public one's parameters."""
        (x, axis), attrs = op.operands_source(), op.attrs()
        arguments = [self._tensor(x), "None" if attrs["flatten"] else self._numbers(axis)]
        arguments += map(self._literal, (attrs["keepdims"], dtype_name(attrs["dtype"])))
        self._define(op, f"paddle.{_short_name(op)}({', '.join(arguments)})")

    def _kernel(self, op: Any) -> None:
        name = _short_name(op)
        if not op.name().startswith("pd_op.") or not hasattr(core.eager.ops, name):
            raise Unwritable(f"{op.name()} has no eager form")
        operands, attrs = dict(zip(op.get_input_names(), op.operands_source())), op.attrs()
        arguments = []
        for key, is_attribute in _parameters_of(op):
            if key in operands:
                arguments.append((self._numbers if is_attribute else self._tensor)(operands[key]))
            elif key in attrs:
                arguments.append(self._literal(attrs[key]))
            else:
                raise Unwritable(f"{op.name()} was saved without its {key}")
        self._define(op, f"C.{name}({', '.join(arguments)})")

    def _define(self, op: Any, expression: str) -> None:
        """Eager calls do not return what a kernel keeps only for its gradient."""
        results = op.results()
        if len(results) > 1:
            hidden = op.get_output_intermediate_status()
            results = [value for value, is_hidden in zip(results, hidden) if not is_hidden]
        targets = [", ".join(map(self._name, results))] if results else []
        if _is_in_place(op) and _short_name(op) != "batch_norm":
            if _target(op).hash() in self._given or len(results) != 1:
                raise Unwritable(f"{op.name()} changes a weight or an input")
            targets.append(self._name(_target(op)))
        self._line(" = ".join([*targets, expression]))


_SPECIAL: dict[str, Callable[[ProgramWriter, Any], None]] = {
    "builtin.parameter": ProgramWriter._parameter,
    "builtin.combine": ProgramWriter._combine,
    "builtin.split": ProgramWriter._split,
    "builtin.slice": ProgramWriter._item,
    "full": ProgramWriter._constant,
    "full_int_array": ProgramWriter._constant,
    "assign_value": ProgramWriter._constant,
    "assign_out": ProgramWriter._identity,
    "if": ProgramWriter._if,
    "while": ProgramWriter._while,
    "select_input": ProgramWriter._select,
    "assert": ProgramWriter._assert,
    "arange": ProgramWriter._arange,
    "argmax": ProgramWriter._place_of_extreme,
    "argmin": ProgramWriter._place_of_extreme,
    **dict.fromkeys(_IDENTITIES, ProgramWriter._identity),
}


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


def _is_in_place(op: Any) -> bool:
    return bool(op.name().endswith("_")) and op.name() != "pd_op.share_data_"


def _fills_own(op: Any) -> bool:
    """A list of numbers is usually put into a tensor that was made for it alone."""
    return bool(op.name() == "pd_op.assign_value_") and len(_target(op).all_used_ops()) == 1


def _target(op: Any) -> Any:
    return op.operand_source(1 if op.name() in ("pd_op.assign_out_", "pd_op.where_") else 0)


def _all_ops(block: Any) -> Iterator[Any]:
    for op in block.ops:
        yield op
        for inner in op.blocks():
            yield from _all_ops(inner)


def _listed(items: Sequence[str]) -> str:
    return f"[{', '.join(items)}]"
