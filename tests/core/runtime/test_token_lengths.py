"""Under narrow formats a new size would make a request wait, so token counts start as symbols."""

import paddle
import pytest

import sot_core

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("fresh_translator")]


class Encoder(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.table, self.mix = paddle.nn.Embedding(50, 32), paddle.nn.Linear(32, 32)

    def forward(self, mask, *, tokens):
        return mask.unsqueeze(-1) * self.mix(self.table(tokens))


class Particular(Encoder):
    def forward(self, mask, *, tokens):
        return super().forward(mask, tokens=tokens) * (3 if tokens.shape[0] == 1 else 1)


class Squeezing(Encoder):
    def forward(self, mask, *, tokens):
        return super().forward(mask, tokens=tokens).squeeze(0)


@pytest.mark.parametrize(
    ("kind", "batch", "options", "graphs"),
    [
        (Encoder, 2, {}, 1),
        (Encoder, 1, {}, 1),
        (Encoder, 1, {"dynamic": False}, 3),
        (Particular, 1, {}, 2),
        (Squeezing, 1, {}, 2),
    ],
)
def test_the_first_compilation_serves_all_lengths_and_batches(kind, batch, options, graphs):
    model = kind()
    fast = sot_core.symbolic_translate(model, freeze=True, weights="bfloat16", **options)
    for shape in [batch, 7], [5, 32], [1, 1]:
        mask, tokens = paddle.rand(shape), paddle.randint(0, 50, shape)
        with paddle.no_grad():
            found, wanted = fast(mask, tokens=tokens), model(mask, tokens=tokens)
        assert paddle.allclose(found, wanted, atol=0.05) and found.shape == wanted.shape
    stats = sot_core.stats()
    assert (stats.graphs, stats.native_ops) == (graphs, stats.ops)
