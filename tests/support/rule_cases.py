"""Expressions that exercise every rule, and the tensors that they are written in."""

import functools
import math

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import _C_ops as C
from paddle.vision import ops as V  # noqa: F401

SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, 1.0, -1.0, 0.5, 2.5, 3.0, -3.0, 6.0]


@functools.cache
def operands(n, m, *, special=False):
    """Arrays by name, for two sizes."""
    random = np.random.default_rng(n * 100 + m)

    def real(*shape):
        return random.standard_normal(shape).astype("float32")

    def odd(*shape):
        return random.choice(SPECIAL, shape).astype("float32") if special else real(*shape)

    def whole(low, high, *shape):
        return random.integers(low, max(high, low + 1), shape)

    return {
        "a": odd(n, m), "b": odd(n, m), "row": odd(m), "column": odd(n, 1), "s": real(),
        "p": np.abs(real(n, m)) + 0.5, "u": random.uniform(0.1, 0.9, (n, m)).astype("float32"),
        "d": odd(n, m).astype("float64"), "t": real(2, n, m), "w": real(m, n),
        "i": whole(-9, 9, n, m), "j": whole(-3, 3, n, m) * 2 + 1,
        "k": whole(-9, 9, n, m).astype("int32"), "ties": real(n, m).round(),
        "mask": real(n, m) > 0, "other": real(n, m) > 0, "place": whole(0, n),
        "rows": whole(-n, n, 6), "cols": whole(0, m, 6), "label": whole(0, m, n),
        "picks": whole(0, m, n, 2), "seq": real(2, 4, m + 6), "img": real(2, 4, n + 5, m + 6),
        "filters": real(6, 4, 3, 3), "depthwise": real(4, 1, 3, 3), "grouped": real(4, 2, 3, 2),
        "gain": real(4), "shift": real(4), "spread": np.abs(real(4)) + 0.5,
        "q": real(2, n, 4, 8), "kv": real(2, n, 4, 8), "square": real(n, n),
        "offsets": real(2, 36, n + 5, m + 6), "shares": real(2, 18, n + 5, m + 6),
        "boxes": real(3, 4) * 4 + np.float32([1, 1, 9, 9]), "counts": np.int32([1, 2]),
    }  # fmt: skip


def _lines(text):
    return [each.strip() for line in text.splitlines() for each in line.split(";") if each.strip()]


_UNARY = """exp expm1 log log1p log2 log10 rsqrt sigmoid tanh erf sin cos tan asin acos atan
    sinh cosh asinh acosh atanh floor ceil trunc round abs neg square reciprocal sign frac isnan
    isinf isfinite logical_not clone detach deg2rad rad2deg nan_to_num"""
_ACTIVATIONS = """relu relu6 leaky_relu gelu silu swish hardtanh hardsigmoid hardswish elu celu selu
    softplus log_sigmoid mish softsign tanhshrink softmax log_softmax"""

ELEMENTWISE = [
    *(f"a.{name}()" for name in _UNARY.split()),
    *(f"F.{name}(a)" for name in _ACTIVATIONS.split()),
    *(
        f"a {op} b, a {op} 2, -0.5 {op} a"
        for op in ["+", "-", "*", "/", "==", "!=", "<", "<=", ">", ">="]
    ),
    *_lines("""
    a + row, column * row, a / s, a - d, s * d; 1 / -a, 1 / (a * 2), 1 / (a / 2), 1 / F.relu(a)
    a ** 2; a ** 0.5; a ** -1.5; a ** 0; d ** 0.1; p ** u; 2 ** u; a // 2, a // b; a % 2.5; a % b
    paddle.maximum(a, b); paddle.minimum(a, row); paddle.atan2(a, p); paddle.lerp(a, b, 0.25)
    a.clip(0, 1); a.clip(min=0); a.clip(max=0.5); a.clip(s - 1, s + 1); d.clip(-0.1, 0.1)
    F.binary_cross_entropy_with_logits(a, u.detach(), reduction="none") * 2
    a.scale(2.0, 1.0); a.scale(2.0, 1.0, bias_after_scale=False); paddle.add_n([a, b, a])
    paddle.where(mask, a, row); paddle.where(mask, a, d); a.masked_fill(mask, -1e9)
    a.astype("float64"), a.astype("bool"), a.to("float64")
    (u * 9).astype("int32").astype("float32") * 5; F.gelu(a, approximate=True)
    F.softmax(a, 0); F.log_softmax(a * 100, axis=0); a.logsumexp(1); F.prelu(a, row, "NC")
    a.max(1); a.min(); a.amax(0, keepdim=True); a.argmax(1), a.argmin(0), a.argmax(); a.sum(0)
    a.mean(); F.hardshrink(a), F.softshrink(a), F.thresholded_relu(a, 1.0, 3.0)
    a.nan_to_num(math.inf, 2.0); paddle.lerp(a, b, u)
    """),
]
"""These also meet NaN, infinity, signed zeros and ties. sqrt and odd powers cannot: Paddle's own
answer for infinity depends on the element's place in the tensor."""

GENERAL = _lines("""
    i + j, i - 2, i * j, i // j, i % j, i / j, i // 2, i % -3, i * 0.5, i / 2, i ** 2, -i, abs(i)
    k + 1, k * place, k * s, k > 0.5, i.clip(-2, 3), i.astype("uint8"), i.exp()
    (a * 3).astype("int32")
    i & j, i | j, i ^ j, ~i, mask & other, mask | other, mask ^ other, ~mask, mask * 2
    mask == other
    paddle.logical_and(mask, other), paddle.maximum(i, j), paddle.where(mask, i, j)
    paddle.where(mask, 1, 0)
    t.sum([0, 2]), t.sum(-1, keepdim=True), t.sum([]), s.sum()
    k.sum(), mask.sum(1), i.sum(dtype="float32")
    t.mean([1, 2]); p.prod(1); mask.any(1), mask.all(), paddle.count_nonzero(i, 1); ties.max(1)
    ties.amin(0)
    t.var(1); t.std([0, 1], unbiased=False); t.cumsum(1), a.cumsum(), i.cumsum(-1)
    i.max(1), i.argmax(0)
    paddle.norm(a), paddle.norm(a, p=2, axis=1), paddle.norm(a, p=1, axis=0, keepdim=True)
    t.reshape([-1, 2]), t.reshape([0, -1]), a.reshape(a.shape), t.flatten(1), s.flatten()
    t.unflatten(0, [1, -1])
    t.transpose([2, 0, 1]), a.T, a.t(), t.moveaxis(0, -1), t.mT
    column.squeeze(), column.squeeze(-1), a.squeeze(0)
    a.unsqueeze([0, -1]), s.unsqueeze(0)
    column.expand([2, -1, 3]), row.expand_as(t), s.broadcast_to([2, 2])
    a.tile([2, 3]), row.tile([2, 1, 1]); a.repeat_interleave(2, 1), a.repeat_interleave(3)
    paddle.concat([a, column, b], -1), paddle.stack([a, b], 1)
    t.chunk(2), t.unbind(0), a.split([1, -1], 1)
    t.flip([0, 2]), a.roll(1, 1), a.roll(-2), t.roll([1, 2], [1, 2]); a.tril(), t.triu(1)
    paddle.meshgrid(row, gain), paddle.meshgrid(gain, gain * 2, indexing="xy")
    F.pad(a, [1, 0, 0, 2], value=3.0), F.pad(img, [1, 2, 0, 1])
    F.pad(seq, [2, 1], data_format="NLC")
    F.pad(img, [1, 2, 3, 0], "reflect"); F.pad(img, [1, 2, 0, 1], "replicate")
    F.pad(seq, [2, 1], "circular", data_format="NCL")
    F.pixel_shuffle(img, 2), F.channel_shuffle(img, 2), F.pixel_unshuffle(img[..., :4, :6], 2)
    F.glu(t, 0)
    a[0], a[-1, 1:], a[:, ::2], a[::-1], t[..., None, -2:], a[:9, -9:], a[3:1], t[1, :, 4:0:-2]
    s[None]
    a[rows], a[:, cols], a[rows, cols], t[:, rows, 1:], t[0, :, cols], t[:, :, picks]
    a[place], t[:, place, cols]
    img[:, [0, 2]], img[[1, 0], :, [2, 3]], img[:, [0, 1], [[1], [2]]], gain[[0, 1] * 6]
    assigned(a, 0, 7), assigned(a, (slice(None), slice(1, None, 2)), column)
    assigned(t, (..., -1), s)
    assigned(a, mask, 0.5); assigned(a, slice(None, None, -1), b)
    assigned(t, (slice(None), [0]), row)
    assigned(a, (paddle.arange(a.shape[0]), label), 1.0); assigned(i, (0, 0), 3)
    paddle.slice(t, [1, 2], [1, -3], [99, -1]), paddle.strided_slice(a, [1], [0], [9], [2])
    paddle.gather(w, cols), paddle.gather(i, cols, 1), paddle.index_select(t, cols, 2)
    paddle.gather(a, place); paddle.gather_nd(w, picks[:, :1])
    paddle.take_along_axis(a, picks, 1), paddle.index_sample(a, picks)
    paddle.put_along_axis(a, picks, 2.0, 1)
    paddle.put_along_axis(a, picks, b[:, :1].tile([1, 2]), 1, "add")
    paddle.scatter(w, label[:1], w[-1:] * 2)
    paddle.scatter_nd_add(w, label[:, None], square); paddle.index_add(a, label, 1, square)
    F.embedding(picks, w), F.embedding(cols, w, padding_idx=0), F.one_hot(label, a.shape[1])
    paddle.zeros(a.shape), paddle.ones([2, 3], "int32"), paddle.full([2], 0.1, "float64")
    paddle.full_like(i, 3) + i
    paddle.zeros_like(a), paddle.arange(a.shape[1]), paddle.arange(9, 0, -2, "float32")
    paddle.arange(0, 1, 0.25)
    paddle.linspace(0, 1, 7), paddle.eye(2, a.shape[1]), paddle.shape(a), a.numel()
    paddle.assign(a)
    paddle.to_tensor([[1.5, 2], [3, 4]]) * s, paddle.to_tensor(list(range(20)))
    paddle.to_tensor(a.shape[0])
    a.reshape(paddle.shape(w)), paddle.zeros([paddle.shape(a)[1], 2])
    paddle.arange(paddle.shape(a)[1])
    a.clone().add_(b), a.clone().scale_(2.0), a.clone().exp_(), a.clone().unsqueeze_(0)
    i.clone().zero_()
    F.dropout(a, 0.3), paddle.rand(a.shape), F.dropout(b, 0.5, mode="downscale_in_infer")
    paddle.randn([2])
    F.dropout(a, 0.3, training=False), F.dropout(t, 0.5, axis=[0, 1]), F.dropout2d(img, 0.5)
    paddle.uniform([3], min=2.0, max=3.0), paddle.randint(0, 9, [4]), paddle.randperm(5)
    a @ w, t @ w, w @ t, row @ w, a @ row, row @ row
    paddle.matmul(t, t, True), paddle.matmul(a, b, transpose_y=True)
    F.linear(t, w, column[:, 0]), paddle.bmm(t, t.mT), paddle.addmm(square, a, w, 0.5, 2.0)
    paddle.dot(row, row), paddle.outer(row, gain)
    paddle.einsum("bij,jk->bki", t, w), paddle.einsum("i,j->ij", row, gain)
    paddle.einsum("...j,...j", t, t)
    paddle.einsum("bqhd,bkhd->bhqk", q, kv), paddle.einsum("ij->j", a)
    paddle.einsum("ij,jk,kl->il", a, w, b)
    F.layer_norm(t, t.shape[-1:], row, row * 2), F.layer_norm(t, t.shape[1:])
    F.normalize(a), F.cosine_similarity(a, b)
    F.batch_norm(img, shift.detach(), spread.detach(), gain, shift)
    trained_batch_norm(img, shift, spread, gain)
    F.group_norm(img, 2, weight=gain, bias=shift); F.instance_norm(img, weight=gain, bias=shift)
    F.conv2d(img, filters, padding=1); F.conv2d(img, depthwise, gain, 2, 1, groups=4)
    F.conv2d(img, grouped, None, [2, 1], [1, 0, 2, 1], 2, 2)
    F.conv2d(img, filters.reshape([24, 1, 3, 3]), stride=2, groups=4)
    F.conv1d(seq, grouped.reshape([8, 1, 6]), padding=2, groups=4)
    F.conv2d(img, filters, stride=2, padding="SAME")
    F.conv2d(img.transpose([0, 2, 3, 1]), filters, data_format="NHWC")
    F.conv1d(seq, filters[..., 0], None, 2, 1)
    F.conv2d_transpose(img, grouped, stride=2, padding=1, output_padding=1)
    F.conv1d_transpose(seq, grouped[..., 0], gain, groups=2)
    F.max_pool2d(img, 3, 2, 1); F.max_pool2d(img.round(), 2, ceil_mode=True); F.max_pool1d(seq, 2)
    F.avg_pool2d(img, 3, 2, 1), F.avg_pool2d(img, 3, 1, 1, exclusive=False)
    F.avg_pool2d(img, 2, ceil_mode=True), F.avg_pool1d(seq, 3)
    F.adaptive_avg_pool2d(img, 1), F.adaptive_avg_pool2d(img, [2, 3]), F.adaptive_avg_pool1d(seq, 4)
    F.adaptive_max_pool2d(img, 1)
    a.sqrt(); a ** 3; F.unfold(img, [2, 3], 2, 1); F.grid_sample(img, q[..., :2])
    F.grid_sample(img, q[..., :2], align_corners=False)
    F.interpolate(img, scale_factor=2), F.interpolate(img, [7, 13])
    F.interpolate(img, scale_factor=[1.5, 0.5])
    F.interpolate(img, [13, 7], mode="bilinear"), F.interpolate(img, None, 2.0, "bilinear", True)
    F.interpolate(img, scale_factor=1.7, mode="bilinear", align_mode=1)
    F.interpolate(img, [9, 14], mode="bicubic")
    F.interpolate(img[..., :1, :1], paddle.shape(img)[2:], mode="bilinear")
    F.interpolate(seq, [9], mode="linear", data_format="NCW")
    F.interpolate(img, scale_factor=3, data_format="NHWC"); F.interpolate(img, [3, 3], mode="area")
    F.mse_loss(a, b), F.l1_loss(a, b, "sum"), F.smooth_l1_loss(a, b, "none", 0.7)
    F.kl_div(a, u, "batchmean")
    F.binary_cross_entropy(u, p.detach() / 4)
    F.binary_cross_entropy_with_logits(a, u.detach(), row)
    F.sigmoid_focal_loss(a, mask.astype("float32"))
    F.nll_loss(a, label), F.nll_loss(a, label, row.exp(), reduction="sum")
    F.nll_loss(a, label, row.exp(), 1, "none"), F.nll_loss(a, assigned(label, 0, -100))
    F.cross_entropy(a * 50, label), F.cross_entropy(a, label[:, None], ignore_index=1)
    F.cross_entropy(a, label, reduction="none")
    F.cross_entropy(a, label, row.exp().detach()); F.cross_entropy(a, u, soft_label=True)
    F.cross_entropy(a, label, label_smoothing=0.1)
    F.cross_entropy(img, (img[:, 0] > 0).astype("int64"), axis=1, ignore_index=255)
    F.scaled_dot_product_attention(q, kv, kv * 2)
    F.scaled_dot_product_attention(q, kv, q, square[None, None])
    F.scaled_dot_product_attention(q, kv, kv, dropout_p=0.25)
    LAYERS["lstm"](q[0]); LAYERS["gru"](q[0]); LAYERS["rnn"](q[0]); LAYERS["batch_norm"](img)
    paddle.hstack([a, column]), paddle.vstack([row, a])
    paddle.diff(seq, 2)
    F.hardshrink(a), F.softshrink(a), F.thresholded_relu(a), paddle.stanh(a), F.label_smooth(u)
    a.diagonal(), paddle.trace(img, 1, 2, 3), paddle.diag(row), paddle.diag_embed(a), paddle.diag(a)
    paddle.scatter_nd(label[:, None], square, w.shape), F.sequence_mask(label, 4), F.maxout(img, 2)
    F.pairwise_distance(a, b), F.local_response_norm(img, 3, 0.5), paddle.normal(1.0, 2.0, [3])
    F.conv3d(img[None], img[:, None, :2, :3, :2].tile([1, 2, 1, 1, 1]), gain[:2], [2, 1, 2], 1)
    F.max_pool3d(img[None].round(), 2), F.avg_pool3d(img[None], 3, 2, 1)
    F.binary_cross_entropy_with_logits(a, u.detach(), pos_weight=row.exp().detach())
    F.margin_ranking_loss(a, b, u, 0.1), F.bilinear(a, square, t.mT); LAYERS["conv3d"](img[None])
    LAYERS["gru"](q[0], sequence_length=label % 4 + 1)
    F.softmax(q.masked_fill(q[..., :1] > 0, -math.inf)); F.maxout(img.round(), 2), a.roll(1, [])
    F.binary_cross_entropy_with_logits(ties, u.detach(), reduction="sum")
    F.scaled_dot_product_attention(q, kv, kv, dropout_p=0.25, training=False)
    F.normalize(a, 2, 1, 0.5), F.normalize(b, 1, 1, 0.5), (a * 9).floor_divide_(p)
    F.batch_norm(img, shift.detach(), spread.detach(), gain, None) * spread[0]
    F.instance_norm(img, weight=gain.detach(), bias=shift)
    F.instance_norm(img, weight=gain); paddle.einsum("aj,jB", a, w), paddle.uniform([3])
    paddle.arange(0, 1000, 0.1) - paddle.arange(10000, dtype="float32") / 10
    F.interpolate(img[..., :4, :4], [4, 4], data_format="NHWC")
    F.grid_sample(img, q[..., :2], padding_mode="border"); F.interpolate(img, scale_factor=1.3)
    F.affine_grid(img[:, 0, :2, :3], paddle.shape(img))
    F.affine_grid(img[:, 0, :3, :4], [2, 1, 2, 3, 4], align_corners=False); t.diagonal(-1, 2, 1)
    V.roi_align(img, boxes.detach(), counts, [2, 3], 0.5, 2)
    V.roi_align(img, boxes.detach(), counts, 2, 1.0, 1, aligned=False)
    V.roi_align(img.detach().tile([1, 5, 1, 1]), boxes.detach().sort(1), counts, [2, 3], 0.5)
    V.roi_align(img.detach(), boxes.detach(), counts, 2, 1.0, 3, aligned=False)
    F.grid_sample(img, q[..., :2], "nearest"); F.grid_sample(img, q[..., :2], "nearest", "border")
    F.grid_sample(img, q[..., :2] * 3, padding_mode="reflection")
    F.grid_sample(img, q[..., :2] * 3, padding_mode="reflection", align_corners=False)
    F.grid_sample(img[:, None], q[:, None, ..., :3], align_corners=False)
    F.grid_sample(img[:, None], q[:, None, ..., :3], "nearest", "reflection")
    V.deform_conv2d(img, offsets[:, :18], filters, padding=1)
    V.deform_conv2d(img, offsets, grouped[..., :1].tile([1, 1, 1, 3]), gain, 1, 2, 2, 2, 2, shares)
    F.cosine_similarity(p * 1e15, u * 1e15) * 1e-11
    paddle.searchsorted(p.cumsum(1), a * 3); ties.sort(0), ties.detach().argsort(1, True), k.sort()
    t.topk(1, 1, False)[0], ties.detach().topk(1), C.argsort(d.detach(), -1, True, True)
    paddle.searchsorted(u.cumsum(1).round(), ties, True, True)
    paddle.bucketize(i, cols.cumsum(), right=True); a.clip(0.6, u.max() + 1)
    paddle.index_put(a, (paddle.arange(a.shape[0]), label), column[:, 0])
    paddle.zeros_like(a).uniform_(-2, 3), (a * 1).uniform_(), (b * 1).normal_(1.0, 2.0)
""")
"""A reduced ``nll_loss`` may ignore only its first label. For any other, eager Paddle writes past
the end of its result, and some later call crashes."""

KERNELS = _lines("""
    C.equal(i, j), C.less_than(a, b), C.logical_and(mask, other), C.bitwise_not(mask), C.isnan(a)
    C.hardsigmoid(a, 0.2, 0.5), C.elu(a, 1.0), C.mish(a, 20), C.softplus(a, 1, 20), C.reciprocal(p)
    C.prelu(img, gain, "NCHW", "channel"), C.logsigmoid(a), C.tanh_shrink(a), C.add_n([a, b])
    C.reshape(t, C.stack([C.slice(C.shape64(t), [0], [2], [3], [1], [0]), whole(-1, [])], 0))
    C.full_with_tensor(real(1.5), C.shape64(a), paddle.float32), C.shape(a), C.numel(a)
    C.concat([a, b], whole(1)), C.split(t, [1, -1], whole(0)), C.split_with_num(img, 2, whole(1))
    C.slice(t, [0, 2], [-1, 1], [9, -1], [1, 1], [0]), C.strided_slice(t, [2], [0], [9], [2])
    C.scale(a, real(2.0), 1.0, True), C.clip(a, real(0.0), real(1.0)), C.gather(w, cols, whole(0))
    C.sum(t, [0], None, False), C.mean(t, [], True), C.prod(p, [1], False, False), C.mean_all(a)
    C.any(mask, [1], False), C.all(mask, [], False), C.cumsum(k, whole(1), False, False, False)
    C.p_norm(a, 2.0, -1, 1e-12, False, False), C.logsumexp(a, [1], True, False)
    C.dropout(a, None, real(0.3), False, "upscale_in_train", 0, False)
    C.dropout(a, None, real(0.3), True, "downgrade_in_infer", 0, False)
    C.dropout(a, None, 0.0, False, "downgrade_in_infer", 0, False), paddle.rand([2])
    C.uniform(a.shape, paddle.float32, real(0.0), real(2.0), 0, CPU)
    C.gaussian([3], 1.0, 2.0, 0, paddle.float32, CPU), C.randint(0, 9, [4], paddle.int64, CPU)
    C.assign_value_(real(0.0, [2]), [2], paddle.float32, [1.5, 2.0], CPU) * s
    C.set_value_(a * 1, [0, 1], [1, 9], [1, 2], [0, 1], [0], [], [1], [7.0])
    C.set_value_with_tensor_(t * 1, a, [-1], [99], [1], [0], [0], [])
    C.embedding(cols, w, -1, False), C.embedding(cols, w, 0, False), C.one_hot(label, real(99.0))
    C.layer_norm(t, row, row * 2, 1e-5, 2), C.layer_norm(t, None, None, 1e-5, 1)
    C.group_norm(img, gain, shift, 1e-5, 2, "NCHW"), C.instance_norm(img, gain, shift, 1e-5)
    C.batch_norm(img, shift.detach(), spread.detach(), gain, shift, True, 0.9, 1e-5, "NCHW", True, False)[0]
    C.pool2d(img, [3, 3], [2, 2], [1, 1], False, True, "NCHW", "max", False, False, "EXPLICIT")
    C.pool2d(img, [2, 2], [2, 2], [0, 0], True, True, "NCHW", "avg", False, False, "SAME")
    C.pool2d(img, [2, 3], [1, 1], [0, 0], False, True, "NCHW", "avg", False, True, "EXPLICIT")
    C.pool2d(img, [2, 2], [1, 1], [0, 0], False, True, "NHWC", "max", True, False, "EXPLICIT")
    C.conv2d_transpose(img, grouped, [2, 2], [1, 1], [], [], "EXPLICIT", 2, [1, 1], "NCHW")
    C.depthwise_conv2d(img, depthwise, [1, 1], [1, 1], "EXPLICIT", 4, [1, 1], "NCHW")
    C.nearest_interp(img, None, None, None, "NCHW", -1, -1, -1, [2.0, 2.0], "nearest", False, 0)
    C.bilinear_interp(img, None, None, None, "NCHW", -1, 5, 9, [], "bilinear", True, 0)
    C.bilinear_interp(img, None, [C.shape64(a)[0] * 3, whole(7)], None, "NCHW", -1, -1, -1, [], "bilinear", False, 0)
    C.bicubic_interp(img, C.shape(img)[2:] * 2, None, None, "NCHW", -1, -1, -1, [], "bicubic", False, 0)
    C.linear_interp(seq, None, None, None, "NCHW", -1, -1, 16, [], "linear", False, 0)
    C.pad3d(img[None], [1, 0, 2, 1, 0, 0], "constant", 0.0, "NCDHW"), C.pad(a, [0, 1, 2, 0], real(3.0))
    C.pad3d(img[None], [1, 0, 0, 1, 0, 0], "replicate", 0.0, "NDHWC"), C.roll(t, [1, 2], [1, 2])
    C.einsum([a, w], "ij,jk->ik")[0], C.bmm(t, t.mT), C.meshgrid([row, gain]), C.flip(a, [1])
    C.expand_as(row, a, a.shape), C.take_along_axis(a, picks, 1), C.index_select(a, cols, 1)
    C.bce_loss(u, u.detach()), C.huber_loss(a, b, 0.5), C.triu(a, 1), C.unstack(t, 0, 2)
    C.sigmoid_cross_entropy_with_logits(a, ties.detach(), None, False, -1)
    C.cross_entropy_with_softmax(a, label[:, None], False, True, True, 1, -1)[1]
    C.deformable_conv(img, offsets[:, :18], filters, shares[:, :9], [1, 1], [1, 1], [1, 1], 1, 1, 1)
    C.roi_align(img, boxes.detach(), counts, 2, 2, 0.5, 2, True)
    paddle.arange(real(1.0), real(9.0), real(2.0), dtype="int64"), C.eye(2, -1, paddle.float32, CPU)
""")  # noqa: E501
"""Calls as saved programs make them, with tensors for many of the numbers."""
GENERAL += KERNELS

SPELLINGS = _lines("""
    t.sum(dim=1, keepdim=True), t.sum(1, True), t.mean(dim=-1), t.cumsum(dim=1), t.argmax(dim=1)
    t.transpose(1, 2), t.transpose(dim0=0, dim1=2), t.permute(2, 0, 1), t.permute(dims=[1, 0, 2])
    t.view(-1, 2), t.reshape(2, -1), row.expand(2, -1), row.repeat(2, 3), a.view_as(w), a.ravel()
    t.unsqueeze(dim=1), column.squeeze(dim=1), t.flatten(start_dim=1), t.unbind(dim=0), t.flip(1)
    paddle.cat([a, b], dim=1), paddle.stack(tensors=[a, b], dim=1), t.chunk(2, dim=0)
    t.softmax(dim=-1), t.softmax(1), F.softmax(t, dim=1, dtype="float64")
    a.clamp(min=0), a.add(b, alpha=2), a.sub(other=b), a.mul(b), a.div(p), a.pow(exponent=2)
    i.float(), a.double(), a.type_as(d), a.to(d), a.to("cpu"), a.to(dtype=paddle.float64), a.cpu()
    a.new_zeros(2, 3), a.new_ones([2]), a.new_full([2], 3), paddle.ones(2, 3), paddle.randn(2, 3)
    paddle.full(size=[2], fill_value=1.5), paddle.arange(3, device="cpu"), paddle.zeros(size=[2])
    a.gather(1, picks), paddle.gather(input=a, dim=1, index=picks), a.index_select(1, cols)
    F.gelu(a, "tanh"), F.gelu(a, approximate="none"), F.layer_norm(a, a.shape[1:], eps=1e-3)
    F.normalize(a, dim=0), a.norm(dim=1), a.var(dim=1, correction=0), a.any(dim=0)
    F.group_norm(img, 2, gain, shift, 0.1); F.pad(a, [1, 2]), F.pad(img, [1, 2], value=1.0)
    a.narrow(1, 1, 2), t.swapaxes(0, 1), a.roll(1, dims=1), a.split_with_sizes([1, 4], 1)
    paddle.compat.split(a, 2, dim=1), paddle.compat.nn.functional.linear(a, b), a.eq(b), a.lt(b)
    F.scaled_dot_product_attention(q, kv, kv, is_causal=True); a.repeat_interleave(2, dim=1)
    F.scaled_dot_product_attention(q, kv[:, :, :2], kv[:, :, 2:], square > -1, scale=0.5)
    F.conv2d(input=img, weight=filters)
    a.round(decimals=0); F.scaled_dot_product_attention(q, kv, kv, scale=0.0)
    F.embedding(cols, w, None, None, 2.0, False), a.take_along_dim(picks, dim=1)
""")
"""The calls that newer releases also take as PyTorch spells them."""

LAYERS = {
    "lstm": paddle.nn.LSTM(8, 3, num_layers=2, direction="bidirect"),
    "gru": paddle.nn.GRU(8, 5, direction="bidirect"),
    "rnn": paddle.nn.SimpleRNN(8, 2, activation="relu"),
    "batch_norm": paddle.nn.BatchNorm(4, act="relu"),
    "conv3d": paddle.nn.Conv3D(2, 4, [3, 1, 2], padding=1, dilation=2, groups=2),
}


CPU = paddle.CPUPlace()


def real(value, shape=(1,)):
    return C.full(shape, value, paddle.float32, CPU)


def whole(value, shape=(1,)):
    return C.full(shape, value, paddle.int64, CPU)


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def trained_batch_norm(x, mean, variance, weight):
    mean, variance = mean.detach().clone(), variance.detach().clone()
    return (
        F.batch_norm(x, mean, variance, weight, weight * 2, training=True),
        mean * 1,
        variance * 1,
    )


@functools.cache
def function_of(expression):
    """The expression as a function, and the names of the operands that it takes."""
    used = compile(expression, "<case>", "eval").co_names
    names = [name for name in operands(1, 1) if name in used]
    scope = {"paddle": paddle, "F": F, **globals()}
    # The expression is the file's name, so that each statement tells where it came from.
    source = f"lambda {', '.join(names)}: ({expression})"
    return eval(compile(source, expression, "eval"), scope), names


INDEXES_A_LATER_AXIS = (
    "a[:, cols]", "t[:, rows, 1:]", "t[0, :, cols]", "t[:, :, picks]", "t[:, place, cols]",
    "img[:, [0, 2]]", "img[:, [0, 1], [[1], [2]]]",
)  # fmt: skip


@functools.cache
def misindexes_transposed_views():
    """Eager Paddle 3.3 takes the rows of a transposed view where its columns are asked for."""
    array = np.arange(4, dtype="float32").reshape(2, 2)
    return paddle.to_tensor(array).T[:, [1, 0]].tolist() != array.T[:, [1, 0]].tolist()


def tensors_for(expression, *sizes, special=False, strided=False):
    """Fresh operands. The floats need gradients."""
    arrays, tensors = operands(*sizes, special=special), []
    if strided and any(subscript in expression for subscript in INDEXES_A_LATER_AXIS):
        strided = not misindexes_transposed_views()
    for array in map(arrays.get, function_of(expression)[1]):
        if strided and array.ndim > 1 and array.dtype.kind == "f":
            tensor = paddle.to_tensor(array.T.copy()).transpose(list(range(array.ndim))[::-1])
        else:
            tensor = paddle.to_tensor(array)
        tensor.stop_gradient = array.dtype.kind != "f"
        tensors.append(tensor)
    return tensors


def eager_takes(expression, *sizes):
    function, names = function_of(expression)
    if sizes[0] == 0 and {"rows", "place"} & {*names}:
        return False  # No index is in range.
    try:
        function(*tensors_for(expression, *sizes))
    except Exception:
        return False
    return True
