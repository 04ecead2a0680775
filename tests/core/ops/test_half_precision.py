"""Compiled work on float16 and bfloat16 gives eager's very bits."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import sot_core
from sot_core.ops import quirks

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("fresh_translator")]

EXPRESSIONS = """x.astype(dtype); a.astype("float32"); a.astype("float64"); a > b; a < 0.3
    a * 0.1; 0.7 + a; a - 0.3; 0.3 - a; -a; a + x; x * a; paddle.concat([a, b], 1)
    paddle.concat([a.T, b.T]).astype("float32"); F.embedding(rows, a); a[rows] * 3
    paddle.zeros_like(a) + 0.1; (x * 1.5).astype(dtype).astype("float32")"""
ONLY_FOR = {"bfloat16": "a * b; a - b", "float16": "a.tile([2, 1])"}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_bit_pattern(dtype):
    if dtype == "float16" and not quirks.rounds_float16_to_nearest():
        pytest.skip("this Paddle truncates, so float16 is replayed")
    random, bits = np.random.default_rng(0), np.arange(1 << 16, dtype="uint16").reshape(256, 256)
    a, b = (
        paddle.to_tensor(each if dtype == "bfloat16" else each.view("float16"))
        for each in (bits, random.permuted(bits))
    )
    halfway = (a.astype("float32") + a.astype("float32").roll(1)) / 2
    noise = random.standard_normal(bits.shape) * 10.0 ** random.integers(-9, 6, bits.shape)
    texts = f"{EXPRESSIONS}; {ONLY_FOR[dtype]}".replace("\n", ";").split(";")
    scope = {"paddle": paddle, "F": F, "dtype": dtype, "rows": paddle.to_tensor([7, 200, 7])}
    function = eval(f"lambda a, b, x: [{', '.join(texts)}]", scope)
    fast = sot_core.symbolic_translate(function, wait=True)
    with sot_core.events.listen((seen := []).append):
        fast(a, b, halfway)
    for x in (paddle.to_tensor(noise, "float32"), halfway):
        for text, found, wanted in zip(texts, fast(a, b, x), function(a, b, x)):
            assert found.dtype == wanted.dtype, text
            np.testing.assert_array_equal(found.astype("float64"), wanted.astype("float64"), text)
    assert [each.replayed for each in seen if type(each) is sot_core.events.Compiled] == [{}]
    assert not sot_core.stats().demotions


def test_casts_between_every_pair_of_dtypes():
    dtypes = [
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
    ]
    # More than a vector, with a rest, and within the range of each dtype.
    numbers = paddle.to_tensor(np.linspace(0, 127, 83), "float32")
    sources = [numbers.astype(dtype) for dtype in dtypes]

    def convert(sources):
        return [source.astype(dtype) for source in sources for dtype in dtypes]

    found = sot_core.symbolic_translate(convert, wait=True)(sources)
    for index, (ours, eagers) in enumerate(zip(found, convert(sources))):
        pair = f"{dtypes[index // len(dtypes)]} to {dtypes[index % len(dtypes)]}"
        np.testing.assert_array_equal(ours.numpy(), eagers.numpy(), pair, strict=True)
    assert sot_core.stats().native_ops >= 70 and not sot_core.stats().demotions
