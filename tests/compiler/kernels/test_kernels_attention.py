import itertools

import numpy as np
import paddle
import pytest
from kernel_harness import Program, machine  # noqa: F401

from sot_compiler.kernels.attention.calls import Scores, attention, attention_grad

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("machine")]

HEADS_INSIDE_ROWS = (0, 2, 1, 3)


def operands(program, batch, heads, key_heads, queries, keys, depth, value_depth):
    shapes = [(queries, heads, depth), (keys, key_heads, depth), (keys, key_heads, value_depth)]
    return [program.normal((batch, *shape)).transpose(HEADS_INSIDE_ROWS) for shape in shapes]


def future(queries, keys, value):
    return np.triu(np.full((queries, keys), value, "float32"), 1)


def add_attention(program, q, k, v, mask=None, causal=False, gradients=True, keep=None):
    scale, group = q.shape[-1] ** -0.5, q.shape[1] // k.shape[1]
    tensors = [paddle.to_tensor(np.ascontiguousarray(x), stop_gradient=False) for x in (q, k, v)]
    keys, values = (tensor.repeat_interleave(group, 1) for tensor in tensors[1:])
    scores = paddle.matmul(tensors[0], keys, transpose_y=True) * scale
    if keep is not None:
        scores = paddle.where(
            paddle.to_tensor(np.ascontiguousarray(keep) != 0), scores, 0.0 * paddle.ones([1])
        )
    for term in (mask, future(q.shape[2], k.shape[2], -1e4) if causal else None):
        scores = scores if term is None else scores + paddle.to_tensor(np.ascontiguousarray(term))
    want = paddle.nn.functional.softmax(scores) @ values

    label = (q.shape, v.shape, causal, mask is not None and mask.shape)
    out = program.output(want.shape, order=HEADS_INSIDE_ROWS)
    stats = program.pointer(program.output((*q.shape[:3], 2)))
    masks = (
        x if x is None else program.operand(np.broadcast_to(x, scores.shape)) for x in (mask, keep)
    )
    how = Scores(program.operand(q), program.operand(k), scale, *masks, causal)
    arguments = (program.operand(out), stats, how, program.operand(v))
    program.add(attention(*arguments))
    program.expect(label, out, want.numpy())
    if gradients:
        dout = program.normal(want.shape)
        want.backward(paddle.to_tensor(dout))
        grads = [program.output(x.shape, order=HEADS_INSIDE_ROWS) for x in (q, k, v)]
        program.add(
            attention_grad(tuple(map(program.operand, grads)), program.operand(dout), *arguments)
        )
        for name, got, tensor in zip("qkv", grads, tensors):
            program.expect((name, *label), got, tensor.grad.numpy())


@pytest.mark.parametrize("symbolic", [False, True])
def test_attention_and_its_gradients_match_eager(symbolic):
    program = Program(symbolic)
    for sizes in [
        (1, 1, 1, 1, 1, 1, 1),
        (2, 4, 2, 5, 7, 9, 3),
        (1, 3, 3, 1, 300, 64, 64),
        (2, 6, 2, 1, 270, 32, 32),
        (2, 4, 2, 2, 37, 20, 16),
        (2, 2, 2, 100, 100, 32, 40),
        (1, 2, 1, 290, 530, 20, 16),
    ]:
        q, k, v = operands(program, *sizes)
        queries, keys = sizes[3:5]
        padding = np.zeros((sizes[0], 1, 1, keys), "float32")
        padding[0, ..., (keys + 1) // 2 :] = -np.inf
        add_attention(program, q, k, v)
        add_attention(program, q, k, v, causal=True)
        add_attention(program, q, k, v, padding)
        add_attention(program, q, k, v, padding, keep=np.float32(padding == 0))
        keep = np.float32(program.normal((keys, queries)) > 0).T
        add_attention(program, q, k, v, 2 - 2 * keep, keep=keep)
        add_attention(program, q, k, v, padding[..., ::-1])
        add_attention(program, q, k, v, future(queries, keys, -1e9))
        add_attention(program, q, k, v, program.normal((keys, queries)).T)
    program.check()


def test_a_large_score_overcomes_a_finite_mask():
    program = Program()
    q, k, v = operands(program, 1, 1, 1, 80, 80, 8, 8)
    q[..., 0], k[0, 0, -1, 0] = 1, 1e5
    add_attention(program, q, k, v, future(80, 80, -1e4), gradients=False)
    add_attention(program, q, k, v, causal=True, gradients=False)
    program.check()


@pytest.mark.parametrize("keys", [5, 64, 67, 272])
def test_masked_rows_nan_and_infinity_match_eager(keys):
    program = Program()
    q, k, v = operands(program, 1, 2, 2, 30, keys, 8, 8)
    for value in (-np.inf, -1e9):
        mask = future(30, keys, value)
        mask[3] = value
        add_attention(program, q, k, v, mask, gradients=keys % 8 == 0)
    spoiled_q, spoiled_v = q.copy(), v.copy()
    spoiled_q[0, 1, 2, 0], spoiled_v[0, 0, -1, 1] = np.nan, np.nan
    add_attention(program, spoiled_q, k, v, gradients=False)
    add_attention(program, q, k, spoiled_v, causal=True, gradients=False)
    add_attention(program, q, k, spoiled_v, future(30, keys, -1e9), gradients=False)
    program.check()


@pytest.mark.parametrize("keys", [67, 272])
def test_one_hostile_element_anywhere_has_eagers_effect(keys):
    program = Program()
    hidden = np.arange(keys) >= keys // 2
    for place, row, value in itertools.product(range(3), (0, -1), (np.nan, np.inf, 1e30)):
        qkv = operands(program, 1, 1, 1, 30, keys, 8, 8)
        qkv[place][0, 0, row, 1] = value
        filling = np.where(hidden, np.float32(-np.inf), np.float32(0))
        add_attention(program, *qkv, filling, gradients=False)
        add_attention(program, *qkv, filling, keep=np.float32(~hidden), gradients=False)
        add_attention(program, *qkv, causal=True, gradients=False)
    program.check()


def test_without_keys_the_output_and_the_gradient_are_zero():
    program = Program()
    q, k, v = operands(program, 1, 2, 2, 3, 0, 4, 4)
    out, dq = program.output(q.shape), program.output(q.shape)
    stats = program.pointer(program.output((1, 2, 3, 2)))
    scores = Scores(program.operand(q), program.operand(k), 1.0)
    arguments = (program.operand(out), stats, scores, program.operand(v))
    program.add(attention(*arguments))
    program.add(
        attention_grad(tuple(map(program.operand, (dq, k, v))), program.operand(q), *arguments)
    )
    program.expect("out", out, np.zeros(q.shape))
    program.expect("dq", dq, np.zeros(q.shape))
    program.check()
