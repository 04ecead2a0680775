"""``paddle._C_ops``, in which saved programs are written, in terms of the public operators' rules.

A kernel takes all its arguments by position, and may take a tensor for any number.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Sequence
from typing import Any

import paddle
from paddle import _C_ops

from sot_compiler import ir
from sot_compiler.ir import Node, require, reshape
from sot_core.ops.rules import (
    activations,
    arithmetic,  # noqa: F401
    composites,  # noqa: F401
    creation,
    indexing,
    losses,
    norms,
    products,
    rearranging,
    reductions,
    resizing,
    sampling,
    sorting,  # noqa: F401
    volumes,
    windows,
)
from sot_core.ops.rules.arguments import (
    axes_of,
    axis_of,
    dtype_or,
    integer,
    integers,
    number,
    shape_of,
)
from sot_core.ops.rules.table import Rule, Written, lowers, respells, rule_at
from sot_core.sir.graph import Statement, Value

_SAME_NAME = """abs acos acosh add add_n addmm all amax amin any asin asinh assign atan atan2 atanh
    bitwise_and bitwise_not bitwise_or bitwise_xor bmm broadcast_tensors cast ceil clip concat
    copysign cos cosh divide dot equal erf exp expand expm1 flatten flip floor floor_divide full
    full_like gather gather_nd greater_equal greater_than index_sample index_select isfinite isinf
    isnan lerp less_equal less_than log log10 log1p log2 logical_and logical_not logical_or
    logical_xor masked_fill matmul max maximum mean meshgrid min minimum multiply mv not_equal numel
    pow reciprocal remainder reshape roll round rsqrt scale scatter scatter_nd_add searchsorted
    sigmoid sign sin sinh split sqrt square squeeze stack stanh strided_slice subtract sum tan tanh
    tile topk trace transpose tril triu trunc unbind unsqueeze unstack where index_put diag diagonal
    F.affine_grid F.celu F.channel_shuffle F.elu F.gelu F.grid_sample F.hardshrink F.hardsigmoid
    F.hardswish F.hardtanh F.label_smooth F.leaky_relu F.linear F.log_softmax F.one_hot
    F.pixel_shuffle F.pixel_unshuffle F.relu F.relu6 F.selu F.silu F.softmax F.softplus F.softshrink
    F.softsign F.swiglu F.swish F.thresholded_relu F.unfold"""
_OTHER_NAME = {
    "elementwise_pow": "pow", "split_with_num": "split", "shape64": "shape", "mean_all": "mean",
    "logsigmoid": "F.log_sigmoid", "tanh_shrink": "F.tanhshrink",
}  # fmt: skip

for _path in _SAME_NAME.split():
    lowers(f"_C_ops.{_path.removeprefix('F.')}")(rule_at(_path))
for _name, _path in _OTHER_NAME.items():
    lowers(f"_C_ops.{_name}")(rule_at(_path))
lowers("_legacy_C_ops.relu")(activations.relu)


def _kernel(*names: str) -> Any:
    return lowers(" ".join(f"_C_ops.{name}" for name in names))


_REORDERED: dict[str, Rule] = {
    "shape": lambda x: creation.literal(list(x.shape), "int32"),
    "full_with_tensor": lambda value, shape, dtype: creation.full(shape, value, dtype),
    "eye": lambda rows, columns, dtype, place: creation.eye(
        rows, None if integer(columns) == -1 else columns, dtype
    ),
    "uniform": lambda shape, dtype, low, high, seed, place: creation.uniform(
        shape, dtype, low, high, seed
    ),
    "randint": lambda low, high, shape, dtype, place: creation.randint(low, high, shape, dtype),
    "expand_as": lambda x, y, shape: ir.broadcast(x, integers(shape) if y is None else y.shape),
    "repeat_interleave": lambda x, repeats, axis, size=-1: rearranging.repeat_interleave(
        x, repeats, axis
    ),
    "take_along_axis": lambda x, index, axis: indexing.take_along_axis(x, index, axis, False),
    "pad": lambda x, widths, value: rearranging.pad(x, widths, value=value),
    "index_add": lambda x, index, value, axis: indexing.index_add(x, index, axis, value),
    "kldiv_loss": losses.kl_div,
    "pad3d": rearranging.pad,
    "prod": lambda x, axis, keepdim, is_all: reductions.prod(x, None if is_all else axis, keepdim),
    "logsumexp": lambda x, axis, keepdim, is_all: reductions.logsumexp(
        x, None if is_all else axis, keepdim
    ),
    "mish": lambda x, limit: x * ir.elementwise("tanh", activations.softplus(x, 1, limit)),
    "layer_norm": lambda x, weight, bias, epsilon, first: norms.layer_norm(
        x, x.shape[first:], weight, bias, number(epsilon, "an option")
    ),
    "group_norm": lambda x, weight, bias, epsilon, groups, data_format: norms.group_norm(
        x, groups, epsilon, weight, bias, data_format
    ),
    "instance_norm": lambda x, weight, bias, epsilon, *, trained: norms.instance_norm(
        x, weight=weight, bias=bias, eps=epsilon, trained=trained
    ),
    "bce_loss": lambda x, label: losses.binary_cross_entropy(x, label, None, "none"),
    "huber_loss": lambda x, label, delta: losses.smooth_l1_loss(x, label, "none", delta),
    "roi_align": lambda x, boxes, counts, height, width, *how, trained: sampling.roi_align(
        x, boxes, counts, [height, width], *how, trained=trained
    ),
}
for _name, _rule in _REORDERED.items():
    _kernel(_name)(_rule)


@_kernel("gaussian")
def gaussian(shape: Any, mean: float, std: float, seed: int, dtype: Any, place: Any) -> Node:
    shape, dtype = shape_of(shape), dtype_or(dtype)
    return ir.drawn(shape, dtype, _gaussian, shape, mean, std, seed, dtype)


def _gaussian(shape: Sequence[int], mean: float, std: float, seed: int, dtype: str) -> Any:
    return _C_ops.gaussian(shape, mean, std, seed, getattr(paddle, dtype), paddle.CPUPlace())


@_kernel("assign_value_")
def assign_value_(x: Node, shape: Any, dtype: Any, values: Any, place: Any) -> Written:
    filled = reshape(creation.literal(values, dtype_or(dtype)), shape_of(shape))
    require(filled.shape == x.shape and filled.dtype == x.dtype, "the target changes its shape")
    return Written(filled, {x: filled})


@_kernel("slice")
def slice_(x: Node, axes: Any, starts: Any, ends: Any, flags: Any, dropped: Any) -> Node:
    y = indexing.slice_(x, axes, starts, ends)
    dropped = [axis_of(axis, x.ndim) for axis in dropped]
    return reshape(y, [size for axis, size in enumerate(y.shape) if axis not in dropped])


@_kernel("set_value_with_tensor")
def set_slice(
    x: Node, value: Node, starts: Any, ends: Any, steps: Any, axes: Any, dropped: Any, added: Any
) -> Node:
    require(not added, "a write through a new axis is not compiled")
    parts: list[Any] = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, integers(starts), integers(ends), integers(steps)):
        require(step > 0, "Paddle reads the bounds of a reversal in its own way")
        parts[axis] = start if axis in dropped else slice(start, end, step)
    return indexing.setitem(x, tuple(parts), value).writes[x]


@_kernel("set_value")
def set_slice_to_numbers(
    x: Node, starts: Any, ends: Any, steps: Any, axes: Any, dropped: Any, added: Any, *value: Any
) -> Node:
    shape, numbers = value
    part = reshape(creation.literal(numbers, x.dtype), shape_of(shape))
    return set_slice(x, part, starts, ends, steps, axes, dropped, added if part.size > 1 else [])


@_kernel("embedding")
def embedding(x: Node, weight: Node, padding: int, is_sparse: bool) -> Node:
    require(not is_sparse and padding >= -1, "this embedding is not compiled")
    return indexing.embedding(x, weight, None if padding == -1 else padding)


@_kernel("dropout")
def dropout(
    x: Node, seeds: None, p: float, is_test: bool, mode: str, seed: int, is_seeded: bool
) -> Node:
    is_upscaled = mode == "upscale_in_train"
    if is_test:
        return x if is_upscaled else x * (1 - p)
    require(not is_seeded, "dropout with a seed of its own is not compiled")
    return activations.dropped(x, p, is_upscaled=is_upscaled)


@_kernel("prelu")
def prelu(x: Node, slopes: Node, data_format: str, mode: str) -> Node:
    require(mode != "element", "a slope for each element is not compiled")
    return activations.prelu(x, slopes, data_format)


@_kernel("cumsum")
def cumsum(x: Node, axis: int, is_flat: bool, is_exclusive: bool, is_reversed: bool) -> Node:
    require(not is_exclusive and not is_reversed, "this running sum is not compiled")
    return reductions.cumsum(x, None if is_flat else axis, x.dtype)


@_kernel("p_norm")
def p_norm(x: Node, p: float, axis: int, epsilon: float, keepdim: bool, is_flat: bool) -> Node:
    axes = axes_of(None if is_flat else axis, x.ndim)
    return reductions.finish(reductions.p_norm(x, p, axes, epsilon), axes, keepdim)


@_kernel("einsum")
def einsum(operands: Sequence[Node], equation: str) -> list[Node]:
    return [products.einsum(equation, *operands), *(ir.scratch() for _ in 2 * [*operands])]


@_kernel("sigmoid_cross_entropy_with_logits")
def logit_loss(x: Node, label: Node, emphasis: Node | None, is_mean: bool, ignored: int) -> Node:
    require(not is_mean and emphasis is None, "this loss is not compiled")
    return losses.with_logits(x, label, ignored=ignored)


@_kernel("cross_entropy_with_softmax")
def cross_entropy(
    x: Node, label: Node, is_soft: bool, is_logits: bool, is_stable: bool, ignored: int, axis: int
) -> list[Node]:
    require(label.ndim == x.ndim, "the label lacks an axis")
    loss = losses.cross_entropy(x, label, None, ignored, "none", is_soft, axis, is_logits)
    # The kernel's gradient takes no account of its first result.
    return [
        ir.detach(ir.elementwise("exp", activations.log_of_softmax(x, axis_of(axis, x.ndim)))),
        loss,
    ]


@_kernel("batch_norm")
def batch_norm(
    x: Node,
    mean: Node,
    variance: Node,
    weight: Node | None,
    bias: Node | None,
    is_test: bool,
    momentum: float,
    epsilon: float,
    data_format: str,
    use_global_stats: bool,
    trainable_statistics: bool,
    *,
    trained: Container[Node],
) -> Written:
    is_global = bool(use_global_stats or (is_test and not trainable_statistics))
    options = not is_test, momentum, epsilon, data_format, is_global
    done = norms.batch_norm(x, mean, variance, weight, bias, *options, trained=trained)
    y, writes = done if isinstance(done, Written) else (done, {})
    return Written([y, *(ir.scratch() for _ in range(5))], writes)


def _padding(widths: Any, algorithm: str) -> Any:
    return widths if algorithm == "EXPLICIT" else algorithm


@_kernel("conv2d")
def conv2d(x: Node, weight: Node, stride: Any, padding: Any, algorithm: str, *how: Any) -> Node:
    return windows.conv(x, weight, None, stride, _padding(padding, algorithm), *how)


@_kernel("depthwise_conv2d")
def depthwise(x: Node, weight: Node, stride: Any, padding: Any, algorithm: str, *how: Any) -> Node:
    groups, dilation, data_format = how
    return conv2d(x, weight, stride, padding, algorithm, dilation, groups, data_format)


@_kernel("conv3d")
def conv3d(x: Node, weight: Node, stride: Any, padding: Any, algorithm: str, *how: Any) -> Node:
    require(algorithm == "EXPLICIT", "this padding of a volume is not compiled")
    groups, dilation, data_format = how
    return volumes.conv3d(x, weight, None, stride, padding, dilation, groups, data_format)


@_kernel("conv2d_transpose", "depthwise_conv2d_transpose")
def conv2d_transpose(
    x: Node, weight: Node, stride: Any, padding: Any, extra: Any, size: Any, *how: Any
) -> Node:
    algorithm, groups, dilation, data_format = how
    options = {"dilation": dilation, "groups": groups, "data_format": data_format}
    padding, size = _padding(padding, algorithm), integers(size) or None
    return windows.conv_transpose(
        x, weight, None, stride, padding, extra, output_size=size, **options
    )


@_kernel("deformable_conv")
def deformable_conv(x: Node, offset: Node, weight: Node, mask: Node | None, *how: Any) -> Node:
    stride, padding, dilation, parts, groups, _ = how
    return sampling.deform_conv2d(
        x, offset, weight, None, stride, padding, dilation, parts, groups, mask
    )


@_kernel("pool2d")
def pool2d(x: Node, size: Any, stride: Any, padding: Any, *how: Any) -> Node:
    ceil_mode, is_exclusive, data_format, kind, is_global, is_adaptive, algorithm = how
    size = integers(size)
    if is_global or is_adaptive:
        bins = 1 if is_global else size
        if kind == "avg":
            return windows.adaptive_avg_pool(x, bins, data_format)
        x = rearranging.channels_first(x, data_format)
        return rearranging.as_format(windows.even_max_pool(x, bins), data_format)
    window = size, stride, _padding(padding, algorithm)
    if kind == "avg":
        return windows.avg_pool(x, *window, ceil_mode, is_exclusive, None, data_format)
    return windows.max_pool(x, *window, False, ceil_mode, data_format)


_INTERPOLATIONS = [
    f"{mode}_interp" for mode in ["nearest", "linear", "bilinear", "bicubic", "trilinear"]
]


@_kernel(*_INTERPOLATIONS)
def interpolate(x: Node, size: Any, sizes: Any, scales: Any, data_format: str, *how: Any) -> Node:
    *wanted, factors, mode, align_corners, align_mode = how
    for given in (sizes, size, scales):
        if given is not None:
            integers(given)  # This asks for the contents of a tensor.
    require(size is None and not sizes and scales is None, "the sizes are given twice")
    require(not (mode == "nearest" and align_corners), "this resizing is not compiled")
    has_factors = bool(factors) and all(factor > 0 for factor in factors)
    size, factors = (None, factors) if has_factors else (wanted[5 - x.ndim :], None)
    return resizing.interpolate(x, size, factors, mode, align_corners, align_mode, data_format)


@respells(" ".join(f"_C_ops.{name}" for name in _INTERPOLATIONS))
def _with_plain_sizes(call: Statement, replaced: Value) -> Statement | None:
    """These kernels take numbers in other places than tensors."""
    x, size, sizes, scales, data_format, *wanted, factors, mode, corners, align_mode = call.args
    if sizes and any(isinstance(each, Value) for each in sizes):
        return call  # The rule asks for the next one.
    if scales is not None or (factors and not sizes):
        return None
    given = sizes or size
    wanted = [-1, -1, *(given if isinstance(given, list) else [given])][-3:]
    args: Any = x, None, None, None, data_format, *wanted, [], mode, corners, align_mode
    return dataclasses.replace(call, args=args)
