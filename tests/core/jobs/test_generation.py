"""Decoding with a key-value cache that grows settles after a few translations."""

import paddle
import pytest
from interop_harness import assert_captured, assert_close
from paddle import nn

import sot_core

WIDTH, VOCABULARY = 8, 11


class PaddlesDecoder(nn.Layer):
    """Paddle's own attention, whose cache is a named tuple."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.attention = nn.MultiHeadAttention(WIDTH, 2)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, cache):
        x = self.embedding(tokens)
        if cache is None:
            cache = self.attention.Cache(*self.attention.compute_kv(x, x))
        x, cache = self.attention(x, cache=cache)
        return self.head(x[:, -1]), cache


class Cache:
    def __init__(self):
        self.keys, self.length = [], 0

    def extend(self, keys):
        self.length += keys.shape[1]
        self.keys = [paddle.concat([*self.keys, keys], axis=1)]
        return self.keys[0]


class MutatingDecoder(PaddlesDecoder):
    """The cache is an object that is changed in place, and counts its positions in Python."""

    def forward(self, tokens, cache):
        cache = cache or Cache()
        positions = paddle.arange(cache.length, cache.length + tokens.shape[1], dtype="float32")
        x = self.embedding(tokens) + positions.sin().unsqueeze(1)
        keys = cache.extend(x)
        x = nn.functional.softmax(paddle.matmul(x, keys, transpose_y=True)) @ keys
        return self.head(x[:, -1]), cache


@paddle.no_grad()
def generate(model, prompt, count):
    tokens, cache, steps = paddle.to_tensor([prompt]), None, []
    for _ in range(count):
        logits, cache = model(tokens, cache)
        tokens = logits.argmax(axis=-1, keepdim=True)
        steps.append(logits)
    return paddle.concat(steps)


@pytest.mark.parametrize("decoder", [PaddlesDecoder, MutatingDecoder])
@pytest.mark.parametrize("backend", ["replay", pytest.param("native", marks=pytest.mark.once)])
def test_longer_texts_and_other_prompts_need_no_new_translation(decoder, backend):
    sot_core.reset()
    paddle.seed(0)
    eager = decoder()
    eager.eval()
    model = sot_core.symbolic_translate(eager, backend=backend, wait=True)
    for prompt in ([1, 2, 3], [4, 5]):
        assert_close(generate(model, prompt, 5), generate(eager, prompt, 5))
    settled = sot_core.stats().translations
    assert_close(generate(model, [6, 7, 8, 9], 40), generate(eager, [6, 7, 8, 9], 40))
    assert sot_core.stats().translations == settled <= 5
    assert (sot_core.stats().native_ops > 0) == (backend == "native")
    assert_captured()
