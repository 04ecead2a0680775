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


@pytest.mark.parametrize(("options", "graphs"), [({}, 1), ({"dynamic": False}, 3)])
def test_the_first_compilation_serves_all_lengths_and_batches(options, graphs):
    model = Encoder()
    fast = sot_core.symbolic_translate(model, freeze=True, weights="bfloat16", **options)
    for shape in [2, 7], [5, 32], [1, 1]:
        mask, tokens = paddle.rand(shape), paddle.randint(0, 50, shape)
        with paddle.no_grad():
            found, wanted = fast(mask, tokens=tokens), model(mask, tokens=tokens)
        assert paddle.allclose(found, wanted, atol=0.02)
    stats = sot_core.stats()
    assert (stats.graphs, stats.native_ops) == (graphs, stats.ops)
