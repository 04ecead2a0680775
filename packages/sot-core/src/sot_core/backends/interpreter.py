"""Computes nodes with Paddle's own operators, so that autograd can differentiate a gradient.

``create_graph`` cannot use ``paddle.grad`` on the replay: a nested call corrupts the outer one.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F

from sot_compiler.ir import (
    COMPARISONS,
    FLOATS,
    Function,
    Kind,
    Node,
    Window,
    placeholder,
    symbols,
    topological,
)
from sot_core.ops.dtypes import dtype_name
from sot_core.sir.graph import map_leaves


def evaluate(
    roots: Sequence[Node], given: Mapping[Node, Any], values: Mapping[str, Any]
) -> list[Any]:
    """The roots as tensors, from tensors for the inputs and values for the symbols."""
    known = dict(given)
    for node in topological(roots, given):
        shape, attrs = map_leaves(
            lambda n: symbols.evaluate(n, values), (node.shape, {**node.attrs})
        )
        inputs = [known[each] for each in node.inputs]
        if node.op == "scan":
            known[node] = _scan(inputs, values, **attrs)
        elif node.op in _RULES:
            known[node] = _RULES[node.op](*inputs, shape=list(shape), dtype=node.dtype, **attrs)
        elif expand := node.primitive.expand:
            operands = [placeholder(each.shape, each.dtype) for each in node.inputs]
            with symbols.recording():
                parts = expand(node, *operands)
            results = evaluate(parts, dict(zip(operands, inputs)), values)
            known[node] = results if len(results) > 1 else results[0]
        elif node.kind is Kind.ELEMENTWISE:
            known[node] = _elementwise(node.op, node.inputs[0].dtype)(*inputs)
        else:
            known[node] = _reduce(node.op, inputs[0], attrs["axes"])
    return [known[root] for root in roots]


def _scan(
    inputs: Sequence[Any],
    values: Mapping[str, Any],
    *,
    body: Function,
    states: int,
    sequences: int,
    reverse: bool,
) -> list[Any]:
    state, end, rows = list(inputs[:states]), states + sequences, {}
    for place in sorted(range(len(inputs[states])), reverse=reverse):
        given = *state, *(each[place] for each in inputs[states:end]), *inputs[end:]
        results = evaluate(body.outputs, dict(zip(body.inputs, given)), values)
        rows[place], state = [*state, *results[states:]], results[:states]
    return [*state, *map(paddle.stack, zip(*(rows[place] for place in sorted(rows))))]


def _elementwise(op: str, dtype: str) -> Callable[..., Any]:
    if dtype == "bool":
        op = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}.get(op, op)
    if op in ("not", "and", "or", "xor"):
        return getattr(paddle, f"bitwise_{op}")
    if op == "div" and dtype not in FLOATS:
        return lambda x, y: x.abs() // y.abs() * x.sign() * y.sign()
    if op in (*COMPARISONS, "add", "sub", "mul"):
        return getattr(operator, op)
    return _SPELT_OTHERWISE.get(op) or getattr(paddle, op)


_SPELT_OTHERWISE: dict[str, Callable[..., Any]] = {
    "div": paddle.divide,
    "rem": lambda x, y: x.abs() % y.abs() * x.sign(),
    "round": lambda x: paddle.copysign(paddle.floor(x.abs() + 0.5), x),
    "rint": lambda x: paddle.to_tensor(x.numpy().round()),
    "sigmoid": F.sigmoid,
    "shl": paddle.bitwise_left_shift,
    "shr": paddle.bitwise_right_shift,
    "checked": lambda x, is_valid: x,
}


def _reduce(op: str, x: Any, axes: Sequence[int]) -> Any:
    if dtype_name(x.dtype) == "bool":
        op = {"max": "any", "sum": "any"}.get(op, "all")
    if op.startswith("arg"):
        return getattr(paddle, op)(x, axes[0], keepdim=True)
    return getattr(paddle, op)(x, list(axes), keepdim=True).astype(x.dtype)


def _positions(shape: Sequence[int], starts: Any, sizes: Any, steps: Any) -> Any:
    """Where a slice's elements are in the flattened whole."""
    positions = paddle.zeros([], "int64")
    for whole, start, size, step in zip(shape, starts, sizes, steps):
        positions = positions.unsqueeze(-1) * whole + (paddle.arange(size) * step + start)
    return positions.flatten()


def _slice(x: Any, *, shape: Any, starts: Any, steps: Any, **_: Any) -> Any:
    return paddle.gather(x.flatten(), _positions(x.shape, starts, shape, steps)).reshape(shape)


def _pad(x: Any, *, shape: Any, starts: Any, steps: Any, value: Any = 0, **_: Any) -> Any:
    filling = paddle.full([math.prod(shape)], value, x.dtype)
    positions = _positions(shape, starts, x.shape, steps)
    return paddle.scatter(filling, positions, x.flatten()).reshape(shape)


def _rows(x: Any, indices: Sequence[Any]) -> tuple[Any, Any]:
    """The tensor with its indexed axes as one, and the indices into that axis."""
    position = paddle.zeros_like(indices[0])
    for size, index in zip(x.shape, indices):
        position = position * size + index
    return x.reshape([math.prod(x.shape[: len(indices)]), -1]), position.flatten()


def _gather(x: Any, *indices: Any, shape: Any, **_: Any) -> Any:
    return paddle.gather(*_rows(x, indices)).reshape(shape)


def _scatter(
    x: Any, updates: Any, *indices: Any, shape: Any, add: bool, combine: str = "", **_: Any
) -> Any:
    rows, position = _rows(x, indices)
    updates = updates.reshape([position.shape[0], -1])
    if combine:
        # A scatter of extremes has no gradient, so it may leave Paddle.
        extremes = rows.numpy()
        getattr(np, combine).at(extremes, position.numpy(), updates.numpy())
        return paddle.to_tensor(extremes).reshape(shape)
    if add:
        return paddle.scatter_nd_add(rows, position.unsqueeze(1), updates).reshape(shape)
    return paddle.scatter(rows, position, updates).reshape(shape)


def _taps(image: Sequence[int], window: Window, output: Sequence[int]) -> tuple[Any, Any]:
    """The arguments that pad an image for a window, and that slice out each of its taps."""
    reach = zip(image[2:], output[2:], *window)
    padded = [max(n + p, (m - 1) * s + (k - 1) * d + 1) for n, m, k, s, p, d in reach]
    padding = {"shape": [*image[:2], *padded], "starts": (0, 0, *window.padding), "steps": [1] * 4}
    offsets = (range(0, k * d, d) for k, d in zip(window.size, window.dilation))
    common = {"shape": [*image[:2], *output[2:]], "steps": (1, 1, *window.stride)}
    return padding, [{**common, "starts": (0, 0, *at)} for at in itertools.product(*offsets)]


def _unfold(x: Any, window: Window, output: Sequence[int], filling: float = 0) -> Any:
    """[batch, channel, tap, height, width]."""
    padding, taps = _taps(x.shape, window, output)
    padded = _pad(x, **padding, value=filling)
    return paddle.stack([_slice(padded, **tap) for tap in taps], 2)


def _fold(parts: Any, window: Window, shape: Sequence[int]) -> Any:
    """The transpose of ``_unfold``."""
    padding, taps = _taps(shape, window, parts.shape[1:])
    spread = (_pad(x, **tap | {"shape": padding["shape"]}) for x, tap in zip(parts.unbind(2), taps))
    return _slice(sum(spread), **padding | {"shape": shape})


def _grouped(image: Any, groups: int) -> Any:
    return image.reshape([image.shape[0], groups, -1, image.shape[-2] * image.shape[-1]])


def _conv(x: Any, weight: Any, *, shape: Any, window: Window, groups: int, **_: Any) -> Any:
    filters = weight.reshape([groups, shape[1] // groups, -1]).expand([shape[0], -1, -1, -1])
    return (filters @ _grouped(_unfold(x, window, shape), groups)).reshape(shape)


def _conv_input_grad(
    grad: Any, weight: Any, *, shape: Any, window: Window, groups: int, **_: Any
) -> Any:
    filters = weight.reshape([groups, grad.shape[1] // groups, -1]).expand([shape[0], -1, -1, -1])
    parts = paddle.matmul(filters, _grouped(grad, groups), transpose_x=True)
    return _fold(parts.reshape([*shape[:2], -1, *grad.shape[2:]]), window, shape)


def _conv_weight_grad(
    grad: Any, x: Any, *, shape: Any, window: Window, groups: int, **_: Any
) -> Any:
    parts = _grouped(_unfold(x, window, grad.shape), groups)
    return paddle.matmul(_grouped(grad, groups), parts, transpose_y=True).sum(0).reshape(shape)


def _pool(x: Any, *, shape: Any, kind: str, window: Window, **_: Any) -> Any:
    if kind == "max":
        return _unfold(x, window, shape, -math.inf).max(2)
    return _unfold(x, window, shape).sum(2)


def _pool_regions(x: Any, spans: Any, images: Any, *, shape: Any, samples: int, **_: Any) -> Any:
    boxes = paddle.concat([spans[:, :2], spans[:, :2] + spans[:, 2:]], 1) + 0.5
    counts = paddle.bincount(images, minlength=x.shape[0]).astype("int32")
    return paddle.vision.ops.roi_align(x, boxes, counts, tuple(shape[2:]), sampling_ratio=samples)


def _argsort(x: Any, *, shape: Any, method: str, descending: bool, **_: Any) -> Any:
    if method.startswith("top"):
        return paddle.topk(x, shape[-1], largest=descending, sorted=method == "top")[1]
    return paddle.argsort(x, descending=descending, stable=method == "stable")


_RULES: dict[str, Callable[..., Any]] = {
    "constant": lambda *, dtype, value, **_: paddle.to_tensor(value, dtype),
    "iota": lambda *, shape, **_: paddle.arange(shape[0]),
    "cast": lambda x, *, dtype, **_: x.astype(dtype),
    "reshape": lambda x, *, shape, **_: x.reshape(shape),
    "permute": lambda x, *, axes, **_: x.transpose(list(axes)),
    "broadcast": lambda x, *, shape, **_: x.expand(shape),
    "concat": lambda *parts, axis, **_: paddle.concat(parts, axis),
    "cumsum": lambda x, *, axis, **_: x.cumsum(axis),
    "detach": lambda x, **_: x.detach(),
    "with_gradient": lambda value, *sources, **_: value,
    "matmul": lambda left, right, **_: left @ right,
    "result": lambda results, *, index, **_: results[index],
    "slice": _slice,
    "pad": _pad,
    "gather": _gather,
    "scatter": _scatter,
    "conv": _conv,
    "conv_input_grad": _conv_input_grad,
    "conv_weight_grad": _conv_weight_grad,
    "pool": _pool,
    "pool_regions": _pool_regions,
    "argsort": _argsort,
}
