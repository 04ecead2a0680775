"""Gives kernels the elementwise work that follows them, if it comes in the order that they know.

That is ``activation((sum + bias) * scale + shift + addend) * gain + offset``, where any step may be
missing. Steps are never regrouped, so each rounds and overflows as it does in eager mode.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from sot_compiler import ir
from sot_compiler.ir import Node, Users, beneath_views, rewrite, same_shape
from sot_compiler.ir.symbols import same
from sot_compiler.passes.simplify import constant_value

_PRODUCTS = ("matmul", "conv", "conv_input_grad")
_STEPS = ("bias", "scale", "shift", "addend", "gain", "offset")


def epilogue_of(node: Node) -> dict[str, Node]:
    names = node.attrs.get("epilogue", ())
    return dict(zip(names, node.inputs[len(node.inputs) - len(names) :]))


def activation_of(node: Node) -> dict[str, Any]:
    return {name: node.attrs[name] for name in ("activation", "low", "high") if name in node.attrs}


def with_epilogue(
    node: Node, operands: Sequence[Node], steps: dict[str, Node], **more: Any
) -> Node:
    names = tuple(name for name in _STEPS if name in steps)
    return node.with_inputs((*operands, *(steps[name] for name in names)), epilogue=names, **more)


def fold_epilogues(roots: Sequence[Node]) -> list[Node]:
    users = Users(roots)
    claimed: set[Node] = set()
    folded = {}
    for node in reversed(users.nodes):
        if node.op not in _PRODUCTS or "epilogue" in node.attrs:
            continue
        axis = -1 if node.op == "matmul" else 1
        steps: dict[str, Node] = {}
        last = node
        while (user := users.only(last)) is not None and user not in claimed:
            if user.op == "reshape":
                if axis == 1 or not user.ndim or not same(user.shape[-1], node.shape[-1]):
                    break
            elif not _absorb(steps, user, last, axis, users):
                break
            claimed.add(last := user)
        last, activation = _activation(last, users)
        for name, op in (("gain", "mul"), ("offset", "add")):
            user = users.only(last)
            if not activation or user is None or user.op != op or user in claimed:
                continue
            if (column := _per_column(_other(user, last), axis)) is not None:
                steps[name], last = column, user
                claimed.add(user)
        if "addend" in steps:
            steps["addend"] = ir.reshape(steps["addend"], node.shape)
        if steps or activation:
            fused = with_epilogue(node, node.inputs, steps, **activation)
            folded[last] = ir.reshape(fused, last.shape)
    return rewrite(roots, folded)


def _absorb(steps: dict[str, Node], user: Node, value: Node, axis: int, users: Users) -> bool:
    if user.op not in ("add", "sub", "mul") or (user.op == "sub" and user.inputs[0] is not value):
        return False
    other = _other(user, value)
    column = _per_column(other, axis)
    if column is None:
        if user.op != "add" or other.op == "broadcast" or not _is_stored(other, axis, users):
            return False
        name, operand = "addend", other
    elif user.op == "mul":
        name, operand = "scale", column
    else:
        name, operand = "shift" if steps else "bias", column if user.op == "add" else -column
    if any(later in steps for later in _STEPS[_STEPS.index(name) :]):
        return False
    steps[name] = operand
    return True


def _is_stored(node: Node, axis: int, users: Users) -> bool:
    """Whether it is in memory anyway: as a projected residual is, after its own epilogue."""
    source = beneath_views(node)
    if (
        source.op in ("add", "mul")
        and len(users[source]) == 1
        and same_shape(source.shape, node.shape)
    ):
        value, column = source.inputs
        is_step = _per_column(column, axis) is not None and users.only(value) is source
        return is_step and _ends_in_product(value)
    return source.is_always_stored or source.op == "input" or len(users[source]) > 1


def _ends_in_product(node: Node) -> bool:
    while node.op in ("add", "mul", "reshape"):
        node = node.inputs[0]
    return node.op in _PRODUCTS


def _per_column(node: Node, axis: int) -> Node | None:
    """The vector that a node repeats along every other axis."""
    source = node.inputs[0] if node.op == "broadcast" else node
    if not same(source.size, source.shape[axis]):
        return None
    return ir.broadcast(ir.reshape(source, [source.size]), [node.shape[axis]])


def _activation(value: Node, users: Users) -> tuple[Node, dict[str, Any]]:
    """The result of the activation that is all that uses the value, and its attributes."""
    readers = [user for user in users[value] if user is not None]
    if len(readers) == len(users[value]) == 2:
        for name, match in _ACTIVATIONS.items():
            if (result := match(value, readers[0], readers[1], users)) is not None:
                return result, {"activation": name}
    result, limits = _clamp(value, users)
    return result, limits and {"activation": "clamp", **limits}


def _clamp(value: Node, users: Users) -> tuple[Node, dict[str, Any]]:
    limits = {}
    for name, op in (("low", "maximum"), ("high", "minimum")):
        if (user := users.only(value)) is not None and user.op == op:
            bound = constant_value(_other(user, value))
            if bound is None or math.isnan(bound):
                break
            limits[name], value = float(bound), user
    return value, limits


def _relu(value: Node, test: Node, choice: Node, users: Users) -> Node | None:
    """``where(value > 0, value, 0)``."""
    is_test = test.op == "gt" and test.inputs[0] is value and constant_value(test.inputs[1]) == 0
    is_choice = choice.op == "where" and choice.inputs[:2] == (test, value)
    is_zero = is_choice and repr(constant_value(choice.inputs[2])) in ("0", "0.0")
    return choice if is_test and is_zero and len(users[test]) == 1 else None


def _hardswish(value: Node, raised: Node, product: Node, users: Users) -> Node | None:
    """``clamp(value + 3, 0, 6) * value * (1 / 6)``."""
    if raised.op != "add" or constant_value(_other(raised, value)) != 3:
        return None
    gate, limits = _clamp(raised, users)
    if limits != {"low": 0, "high": 6} or product.op != "mul" or users.only(gate) is not product:
        return None
    result = users.only(product)
    if result is None or result.op != "mul":
        return None
    return result if constant_value(_other(result, product)) == 1 / 6 else None


def _silu(value: Node, gate: Node, product: Node, users: Users) -> Node | None:
    """``value * sigmoid(value)``."""
    is_gated = gate.op == "sigmoid" and product.op == "mul" and users.only(gate) is product
    return product if is_gated and value.dtype == "float32" else None


def _gelu(value: Node, scaled: Node, product: Node, users: Users) -> Node | None:
    """``value * (erf(value * sqrt(0.5)) * 0.5 + 0.5)``."""
    last, node = value, scaled
    for op, number in (("mul", math.sqrt(0.5)), ("erf", None), ("mul", 0.5), ("add", 0.5)):
        if node.op != op or (number and constant_value(_other(node, last)) != number):
            return None
        if (user := users.only(node)) is None:
            return None
        last, node = node, user
    return product if node is product and node.op == "mul" and value.dtype == "float32" else None


_ACTIVATIONS = {"relu": _relu, "hardswish": _hardswish, "silu": _silu, "gelu": _gelu}


def _other(user: Node, value: Node) -> Node:
    """Of two operands."""
    return user.inputs[1] if user.inputs[0] is value else user.inputs[0]
