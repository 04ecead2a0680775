"""Evaluates primitive nodes with NumPy, as a plain statement of what each one means."""

import math

import numpy as np
import paddle

from sot_compiler.ir import ELEMENTWISE, topological
from sot_compiler.ir.symbols import evaluate
from sot_core.sir.graph import map_leaves


class RunFailed(Exception):
    """A check, an index or a divisor was bad."""


def _fail_unless(condition):
    if not np.all(condition):
        raise RunFailed


def _divide(a, b):
    if a.dtype.kind == "f":
        return a / b
    return (a - _remainder(a, b)) // b


def _remainder(a, b):
    _fail_unless(a.dtype.kind == "f" or b != 0)
    return np.fmod(a, b)


def _checked(x, is_valid):
    _fail_unless(is_valid)
    return x


_ELEMENTWISE = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf, otypes="d"),
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "maximum": lambda a, b: np.where((a > b) | (a != a), a, b),
    "minimum": lambda a, b: np.where((a < b) | (a != a), a, b),
    "sub": lambda a, b: a ^ b if a.dtype == bool else a - b,
    "div": _divide, "rem": _remainder, "checked": _checked, "cast": lambda x: x,
    "neg": np.negative, "mul": np.multiply, "pow": np.power, "not": np.invert,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "shl": np.left_shift, "shr": np.right_shift, "eq": np.equal, "ne": np.not_equal,
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan, "atan2": np.arctan2,
    "asinh": np.arcsinh, "acosh": np.arccosh, "atanh": np.arctanh,
}  # fmt: skip


def _region(starts, shape, steps):
    return np.ix_(*(start + np.arange(n) * step for start, n, step in zip(starts, shape, steps)))


def _slice(shape, x, starts, steps):
    region = _region(starts, shape, steps)
    assert 0 in shape or all((index >= 0).all() for index in region)
    return np.zeros(shape) if 0 in shape else x[region]


def _pad(shape, x, starts, steps, value):
    result = np.full(shape, value, x.dtype)
    result[_region(starts, x.shape, steps)] = x
    return result


def _in_range(x, indices, promised):
    is_valid = all(((index >= 0) & (index < n)).all() for index, n in zip(indices, x.shape))
    assert is_valid or not promised
    _fail_unless(is_valid)
    return tuple(indices)


def _scatter(shape, x, updates, *indices, add, in_range=False):
    result, indices = x.copy(), _in_range(x, indices, in_range)
    if add:
        np.add.at(result, indices, updates)
    else:
        result[indices] = updates
    return result


def _taps(window, image_shape, output_shape):
    """Each (tap, output position, image position) that lies inside the image."""
    for tap in np.ndindex(*window.size):
        for place in np.ndindex(*output_shape[2:]):
            parts = zip(place, window.stride, window.padding, tap, window.dilation)
            source = [at * stride - pad + k * step for at, stride, pad, k, step in parts]
            if all(0 <= at < n for at, n in zip(source, image_shape[2:])):
                yield (..., *tap), (..., *place), (..., *source)


def _conv(shape, x, weight, window, groups):
    y = np.zeros(shape)
    for tap, place, source in _taps(window, x.shape, shape):
        filters = weight[tap].reshape(groups, -1, weight.shape[1])
        y[place] += np.einsum("ngi,goi->ngo", _split(x[source], groups), filters).reshape(shape[:2])
    return y


def _conv_input_grad(shape, grad, weight, window, groups):
    x = np.zeros(shape)
    for tap, place, source in _taps(window, shape, grad.shape):
        filters = weight[tap].reshape(groups, -1, weight.shape[1])
        part = np.einsum("ngo,goi->ngi", _split(grad[place], groups), filters)
        x[source] += part.reshape(shape[:2])
    return x


def _conv_weight_grad(shape, grad, x, window, groups):
    weight = np.zeros(shape)
    for tap, place, source in _taps(window, x.shape, grad.shape):
        part = np.einsum("ngo,ngi->goi", _split(grad[place], groups), _split(x[source], groups))
        weight[tap] += part.reshape(shape[:2])
    return weight


def _split(rows, groups):
    return rows.reshape(len(rows), groups, -1)


def _pool(shape, x, kind, window):
    y = np.full(shape, np.finfo("float32").min if kind == "max" else 0, "float64")
    for _, place, source in _taps(window, x.shape, shape):
        old, new = y[place], x[source]
        y[place] = np.where(old > new, old, new) if kind == "max" else old + new
    return y


def _pool_grad(shape, grad, x=None, *, kind, window):
    result, unclaimed = np.zeros(shape), np.ones(grad.shape, bool)
    largest = _pool(grad.shape, x, kind, window) if kind == "max" else None
    for _, place, source in _taps(window, shape, grad.shape):
        takes = kind == "sum" or unclaimed[place] & (x[source] == largest[place])
        result[source] += grad[place] * takes
        unclaimed[place] &= np.logical_not(takes)
    return result


def _for_each_head(x, query):
    return x.repeat(query.shape[1] // x.shape[1], 1)


def _weights(query, key, mask, keep, scale, causal, evens_masked_rows):
    scores = np.where(keep, query @ _for_each_head(key, query).swapaxes(2, 3) * scale, 0) + mask
    if causal:
        scores = np.where(np.tri(*scores.shape[2:], dtype=bool), scores, scores - 1e4)
    largest = scores.max(3, keepdims=True)
    if evens_masked_rows and scores.shape[3] % 8 == 0:
        largest = np.where(largest == -np.inf, 0, largest)
    powers = np.exp(np.maximum(scores - largest, -64))
    return powers / powers.sum(3, keepdims=True)


def _attention(shape, query, key, value, mask=0, keep=1, **how):
    weights = _weights(query, key, mask, keep, **how)
    return weights @ _for_each_head(value, query), np.zeros(query.shape[:3])


def _attention_grad(shape, grad, output, statistics, query, key, value, mask=0, keep=1, **how):
    def summed(x):
        return x.reshape(len(x), key.shape[1], -1, *x.shape[2:]).sum(2)

    weights = _weights(query, key, mask, keep, **how)
    slopes = grad @ _for_each_head(value, query).swapaxes(2, 3)
    scores = weights * (slopes - (slopes * weights).sum(3, keepdims=True))
    scores = np.where(keep, scores, 0) * how["scale"]
    by_key, by_value = scores.swapaxes(2, 3) @ query, weights.swapaxes(2, 3) @ grad
    return scores @ _for_each_head(key, query), summed(by_key), summed(by_value)


def _pool_regions(shape, x, spans, images, samples):
    y = np.zeros(shape)
    for region, row, column in np.ndindex(shape[0], *shape[2:]):
        bins = zip(
            spans[region, 1::-1], spans[region, :1:-1] / shape[2:], (row, column), x.shape[2:]
        )
        shares = []
        for start, extent, index, size in bins:
            count = samples or max(int(np.ceil(extent)), 0)
            places = start + extent * (index + (np.arange(count) + 0.5) / count)
            places = places[(places >= -1) & (places <= size)].clip(0, size - 1)
            tents = (1 - abs(places[:, None] - np.arange(size))).clip(0)
            shares.append(tents.sum(0) / np.float64(count))
        y[region, :, row, column] = shares[0] @ x[images[region]] @ shares[1]
    return y


def _argsort(shape, x, method, descending):
    """No library of NumPy's orders equal elements as eager Paddle does."""
    rows = paddle.to_tensor(np.ascontiguousarray(x))
    if method.startswith("top"):
        return rows.topk(shape[-1], largest=descending, sorted=method == "top")[1].numpy()
    return rows.argsort(descending=descending, stable=method == "stable").numpy()


_OTHERS = {
    "constant": lambda shape, value: np.array(value),
    "iota": lambda shape: np.arange(*shape),
    "reshape": lambda shape, x: x.reshape(shape),
    "permute": lambda shape, x, axes: x.transpose(axes),
    "broadcast": lambda shape, x: np.broadcast_to(x, shape),
    "concat": lambda shape, *parts, axis: np.concatenate(parts, axis),
    "gather": lambda shape, x, *indices, in_range=False: x[_in_range(x, indices, in_range)],
    "cumsum": lambda shape, x, axis: x.cumsum(axis),
    "matmul": lambda shape, left, right: left @ right,
    "result": lambda shape, results, index: results[index],
    "argmax": lambda shape, x, axes: x.argmax(*axes).reshape(shape),
    "argmin": lambda shape, x, axes: x.argmin(*axes).reshape(shape),
    **dict.fromkeys(("detach", "with_gradient"), lambda shape, x, *rest, **attrs: x),
    **{
        op: lambda shape, x, axes, op=op: getattr(x, op)(axes, keepdims=True)
        for op in ("sum", "prod", "max", "min")
    },
    **{
        function.__name__[1:]: function
        for function in (
            _slice, _pad, _scatter, _conv, _conv_input_grad, _conv_weight_grad, _pool, _pool_grad,
            _attention, _attention_grad, _pool_regions, _argsort,
        )
    },
}  # fmt: skip


def _scan(inputs, symbols, *, body, states, sequences, reverse):
    state, end, rows = inputs[:states], states + sequences, {}
    for place in range(len(inputs[states]))[:: -1 if reverse else 1]:
        given = *state, *(each[place] for each in inputs[states:end]), *inputs[end:]
        results = run(body.outputs, dict(zip(body.inputs, given)), symbols)
        rows[place], state = [*state, *results[states:]], results[:states]
    return (*state, *map(np.stack, zip(*(rows[place] for place in sorted(rows)))))


def run(roots, inputs, symbols):
    """The roots' arrays, given those of the input nodes and the symbols' values."""
    arrays = dict(inputs)
    for node in topological(roots, inputs):
        shape = tuple(evaluate(size, symbols) for size in node.shape)
        attrs = map_leaves(lambda leaf: evaluate(leaf, symbols), {**node.attrs})
        operands = [arrays[each] for each in node.inputs]
        with np.errstate(all="ignore"):
            if node.op in ELEMENTWISE:
                assert all(operand.shape == shape for operand in operands), node
                result = (_ELEMENTWISE.get(node.op) or getattr(np, node.op))(*operands)
            elif node.op == "scan":
                result = _scan(operands, symbols, **attrs)
            else:
                result = _OTHERS[node.op](shape, *operands, **attrs)
            if not isinstance(result, tuple):
                result = np.asarray(result).astype(node.dtype)
                assert result.shape == shape, node
        arrays[node] = result
    return [arrays[root] for root in roots]
