"""Measures what narrow weights and arithmetic cost SmolLM2-135M-Instruct in perplexity.

    pip install huggingface_hub safetensors tokenizers ml_dtypes
    python benchmarks/perplexity.py [--text FILE] [--windows 16]

The default text is Python's language reference, as ``help()`` has it. The last two rows are eager,
with each block of 32 weights simply rounded to 4 bits: around zero, and from its least to its
greatest value.
"""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import ml_dtypes  # noqa: F401 (it lets NumPy read the checkpoint's bfloat16)
import numpy as np
import paddle
import paddle.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import sot_core

MODEL, WINDOW = "HuggingFaceTB/SmolLM2-135M-Instruct", 512
NARROW = [
    {"precision": "bfloat16"},
    {"weights": "int8"},
    {"weights": "int8", "precision": "int8"},
    {"precision": "int8"},
    {"weights": "int4"},
    {"weights": "int4", "precision": "int8"},
]


class Llama(paddle.nn.Layer):
    """Its weights are the checkpoint's, so each matrix is [outputs, inputs]."""

    def __init__(self, config: dict, arrays: dict[str, np.ndarray]) -> None:
        super().__init__()
        self.config, self.tensors = config, {}
        for number, (name, array) in enumerate(arrays.items()):
            weight = self.create_parameter(array.shape)
            weight.set_value(array)
            self.tensors[name.removeprefix("model.").removesuffix(".weight")] = weight
            self.add_parameter(str(number), weight)
        self.depth = config["hidden_size"] // config["num_attention_heads"]
        speeds = config["rope_theta"] ** -(np.arange(0, self.depth, 2) / self.depth)
        angles = np.tile(np.outer(np.arange(WINDOW), speeds), 2)
        self.cos, self.sin = (paddle.to_tensor(f(angles), "float32") for f in (np.cos, np.sin))
        self.future = paddle.triu(paddle.full([WINDOW, WINDOW], -math.inf), 1)

    def linear(self, x, name):
        return paddle.matmul(x, self.tensors[name], transpose_y=True)

    def norm(self, x, name):
        size = (x * x).mean(-1, keepdim=True) + self.config["rms_norm_eps"]
        return x * size.rsqrt() * self.tensors[name]

    def heads(self, x, name, rotates=True):
        x = self.linear(x, name).reshape([WINDOW, -1, self.depth]).transpose([1, 0, 2])
        if rotates:
            first, second = x.chunk(2, -1)
            x = x * self.cos + paddle.concat([-second, first], -1) * self.sin
        return x.repeat_interleave(self.config["num_attention_heads"] // x.shape[0], 0)

    def forward(self, tokens):
        """The mean loss of predicting each token from those before it."""
        x = F.embedding(tokens, self.tensors["embed_tokens"])
        for layer in range(self.config["num_hidden_layers"]):
            at = f"layers.{layer}."
            y = self.norm(x, at + "input_layernorm")
            q, k = self.heads(y, at + "self_attn.q_proj"), self.heads(y, at + "self_attn.k_proj")
            scores = paddle.matmul(q, k, transpose_y=True) * self.depth**-0.5 + self.future
            y = F.softmax(scores) @ self.heads(y, at + "self_attn.v_proj", rotates=False)
            y = y.transpose([1, 0, 2]).reshape([WINDOW, -1])
            x = x + self.linear(y, at + "self_attn.o_proj")
            y = self.norm(x, at + "post_attention_layernorm")
            y = F.silu(self.linear(y, at + "mlp.gate_proj")) * self.linear(y, at + "mlp.up_proj")
            x = x + self.linear(y, at + "mlp.down_proj")
        logits = self.linear(self.norm(x, "norm"), "embed_tokens")
        return F.cross_entropy(logits[:-1], tokens[1:])


def around_zero(blocks: np.ndarray) -> np.ndarray:
    step = np.take_along_axis(blocks, np.abs(blocks).argmax(1)[:, None], 1) / -8
    return np.clip(np.rint(blocks / step), -8, 7) * step


def least_to_greatest(blocks: np.ndarray) -> np.ndarray:
    least, step = blocks.min(1, keepdims=True), np.ptp(blocks, 1, keepdims=True) / 15
    return np.rint((blocks - least) / step) * step + least


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path)
    parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW} tokens")
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    options = parser.parse_args()
    text = options.text.read_text() if options.text else "\n".join(topics.values())
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    tokens = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).encode(text).ids
    if len(tokens) < WINDOW:
        parser.error(f"the text has fewer than {WINDOW} tokens")
    starts = np.linspace(0, len(tokens) - WINDOW, options.windows).astype(int)

    def model(rounding: Callable[[np.ndarray], np.ndarray] = lambda blocks: blocks) -> Llama:
        arrays = {name: array.astype("float32") for name, array in stored.items()}
        for array in (each for each in arrays.values() if each.ndim == 2):
            array[:] = rounding(array.reshape(-1, 32)).reshape(array.shape)
        return Llama(config, arrays)

    def perplexity(loss: Callable[[paddle.Tensor], paddle.Tensor]) -> float:
        with paddle.no_grad():
            losses = [float(loss(paddle.to_tensor(tokens[at : at + WINDOW]))) for at in starts]
        return math.exp(np.mean(losses))

    table = {}

    def report(name: str, found: float) -> None:
        table[name] = found
        print(f"{name:40}{found:9.4f}{found / reference - 1:+9.2%}", flush=True)

    report("eager", reference := perplexity(plain := model()))
    for narrow in NARROW:
        sot_core.reset()
        name = ", ".join(f'`{key}="{value}"`' for key, value in narrow.items())
        report(name, perplexity(sot_core.symbolic_translate(plain, freeze=True, **narrow)))
        assert sot_core.stats().native_ops and not sot_core.stats().demotions, sot_core.stats()
    for rounding in (around_zero, least_to_greatest):
        report(f"4 bits, {rounding.__name__.replace('_', ' ')}", perplexity(model(rounding)))
    if options.json:
        options.json.write_text(json.dumps(table, indent=1))


if __name__ == "__main__":
    main()
