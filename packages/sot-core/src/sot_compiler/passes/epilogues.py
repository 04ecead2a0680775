"""Gives kernels the elementwise work that follows them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from sot_compiler import ir
from sot_compiler.ir import Node, Users, beneath_views, rewrite
from sot_compiler.ir.symbols import same
from sot_compiler.passes.simplify import constant_value
from sot_compiler.schedule.materialize import is_always_stored


def fold_epilogues(roots: Sequence[Node]) -> list[Node]:
    """Gives a product the scale, bias, addend and clamp that follow it, to apply in registers."""
    users = Users(roots)
    claimed: set[Node] = set()
    folded = {}
    for node in reversed(users.nodes):
        if node.op not in ("matmul", "conv", "conv_input_grad"):
            continue
        axis = -1 if node.op == "matmul" else 1
        parts: dict[str, Any] = {}
        last = node
        while (user := users.only(last)) is not None and user not in claimed:
            if user.op == "reshape":
                if axis == 1 or not user.ndim or not same(user.shape[-1], node.shape[-1]):
                    break
            elif not _absorb(parts, user, last, axis, users):
                break
            claimed.add(last := user)
        if not parts.keys() & {"low", "high"} and (relu := _rectifier(last, users)) is not None:
            parts["rectifies"], last = True, relu
        if parts:
            if "addend" in parts:
                parts["addend"] = ir.reshape(parts["addend"], node.shape)
            names = tuple(name for name in ("scale", "bias", "addend") if name in parts)
            inputs = *node.inputs, *(parts.pop(name) for name in names)
            folded[last] = ir.reshape(node.with_inputs(inputs, **parts, epilogue=names), last.shape)
    return rewrite(roots, folded)


def _rectifier(value: Node, users: Users) -> Node | None:
    """``where(value > 0, value, 0)``, if that is all that uses the value."""
    if len(users[value]) != 2:
        return None
    test, choice = users[value]
    if test is None or choice is None:
        return None
    is_test = test.op == "gt" and test.inputs[0] is value and constant_value(test.inputs[1]) == 0
    is_choice = choice.op == "where" and choice.inputs[:2] == (test, value)
    is_zero = is_choice and repr(constant_value(choice.inputs[2])) in ("0", "0.0")
    return choice if is_test and is_zero and len(users[test]) == 1 else None


def _absorb(parts: dict[str, Any], user: Node, value: Node, axis: int, users: Users) -> bool:
    if len(user.inputs) != 2 or user.op not in ("add", "sub", "mul", "div", "maximum", "minimum"):
        return False
    is_first = user.inputs[0] is value
    other = user.inputs[is_first]
    if user.op in ("maximum", "minimum"):
        bound, name = constant_value(other), "low" if user.op == "maximum" else "high"
        if bound is None or math.isnan(bound) or name in parts or "high" in parts:
            return False
        parts[name] = float(bound)
        return True
    if parts.keys() - {"scale", "bias"} or (user.op in ("sub", "div") and not is_first):
        return False
    column = _per_column(other, axis)
    if column is None:
        source = beneath_views(other)
        is_stored = is_always_stored(source) or source.op == "input" or len(users[source]) > 1
        if user.op != "add" or other.op == "broadcast" or not is_stored:
            return False
        parts["addend"] = other
    elif user.op in ("add", "sub"):
        term = column if user.op == "add" else -column
        parts["bias"] = parts["bias"] + term if "bias" in parts else term
    elif user.op == "mul":
        parts["scale"] = parts["scale"] * column if "scale" in parts else column
        if "bias" in parts:
            parts["bias"] = parts["bias"] * column
    else:
        return False
    return True


def _per_column(node: Node, axis: int) -> Node | None:
    """The vector that a node repeats along every other axis."""
    source = node.inputs[0] if node.op == "broadcast" else node
    if not same(source.size, source.shape[axis]):
        return None
    return ir.broadcast(ir.reshape(source, [source.size]), [node.shape[axis]])
