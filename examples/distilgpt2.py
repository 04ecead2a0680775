"""Generates text with the pretrained DistilGPT2, eagerly and translated, and compares the two.

    pip install huggingface_hub safetensors "tokenizers>=1"
    python examples/distilgpt2.py --prompt "Once upon a time"

The first run downloads 350 MB from Hugging Face. ``--model`` also takes another GPT-2 checkpoint,
or a folder with config.json, model.safetensors and tokenizer.json.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import paddle
import paddle.nn.functional as F
from paddle import nn
from safetensors import SafetensorError
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import sot_core

FILES = ["config.json", "model.safetensors", "tokenizer.json"]


class Attention(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.heads = config.n_head
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd)
        self.c_proj = nn.Linear(config.n_embd, config.n_embd)

    def forward(self, x, past):
        batch, length, width = x.shape
        size = width // self.heads
        query, key, value = (
            part.reshape([batch, length, self.heads, size]).transpose([0, 2, 1, 3])
            for part in self.c_attn(x).chunk(3, axis=-1)
        )
        if past is not None:
            key = paddle.concat([past[0], key], axis=2)
            value = paddle.concat([past[1], value], axis=2)
        scores = paddle.matmul(query, key, transpose_y=True) * size**-0.5
        if length > 1:
            total = key.shape[2]
            is_future = paddle.arange(total) > paddle.arange(total - length, total).unsqueeze(1)
            scores = scores - is_future.astype(scores.dtype) * 1e9
        mixed = (F.softmax(scores) @ value).transpose([0, 2, 1, 3])
        return self.c_proj(mixed.reshape([batch, length, width])), (key, value)


class FeedForward(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.c_fc = nn.Linear(config.n_embd, 4 * config.n_embd)
        self.c_proj = nn.Linear(4 * config.n_embd, config.n_embd)

    def forward(self, x):
        return self.c_proj(F.gelu(self.c_fc(x), approximate=True))


class Block(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.ln_1 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.attn = Attention(config)
        self.ln_2 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.mlp = FeedForward(config)

    def forward(self, x, past):
        attended, present = self.attn(self.ln_1(x), past)
        x = x + attended
        return x + self.mlp(self.ln_2(x)), present


class GPT2(nn.Layer):
    """The attributes have the names of the checkpoint's weights."""

    def __init__(self, config):
        super().__init__()
        self.config = config
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.wpe = nn.Embedding(config.n_positions, config.n_embd)
        self.h = nn.LayerList(Block(config) for _ in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)

    def forward(self, tokens, cache=None):
        """The logits of the next token, and the keys and values of all tokens so far."""
        start = cache[0][0].shape[2] if cache else 0
        x = self.wte(tokens) + self.wpe(paddle.arange(start, start + tokens.shape[1]))
        grown = []
        for block, past in zip(self.h, cache or [None] * len(self.h)):
            x, present = block(x, past)
            grown.append(present)
        return paddle.matmul(self.ln_f(x[:, -1]), self.wte.weight, transpose_y=True), grown


@paddle.no_grad()
def generate(model, prompt, count, batch):
    """Continues the prompt in ``batch`` ways, which begin with the likeliest next tokens."""
    texts, fresh, cache = [list(prompt) for _ in range(batch)], [prompt] * batch, None
    for step in range(count):
        logits, cache = model(paddle.to_tensor(fresh), cache)
        for index, (text, scores) in enumerate(zip(texts, logits.numpy())):
            # Left alone, so small a model soon repeats itself.
            scores[[b for a, b in zip(text, text[1:]) if a == text[-1]]] = float("-inf")
            text.append(int(scores.argmax() if step else (-scores).argsort()[index]))
        fresh = [text[-1:] for text in texts]
    return texts


def compare(eager, translated, prompt, count, batch):
    """The texts, and the tokens per second of each model: the best of three turns."""
    first = generate(translated, prompt, count, batch)
    sot_core.wait_until_compiled()
    speeds = [0.0, 0.0]
    for _ in range(3):
        for index, model in enumerate([eager, translated]):
            started = time.perf_counter()
            texts = generate(model, prompt, count, batch)
            speeds[index] = max(speeds[index], batch * count / (time.perf_counter() - started))
            if texts != first:
                sys.exit("The tokens differ from eager's.")
    return first, *speeds


def locate(name):
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=FILES))
    except Exception as error:
        sys.exit(f"{name} is no folder, and could not be fetched from Hugging Face: {error}")


def load(folder):
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        sys.exit(f"{folder} lacks {', '.join(missing)}")
    try:
        config = SimpleNamespace(**json.loads((folder / "config.json").read_text("utf-8")))
        weights = load_file(folder / "model.safetensors")
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    except (ValueError, SafetensorError) as error:
        sys.exit(f"{folder} holds a damaged checkpoint: {error}")
    if getattr(config, "model_type", None) != "gpt2":
        sys.exit(f"{folder} holds no GPT-2 model")
    model = GPT2(config)
    weights = {name.removeprefix("transformer."): array for name, array in weights.items()}
    for name, parameter in model.named_parameters():
        if name not in weights or list(weights[name].shape) != parameter.shape:
            sys.exit(f"{folder / 'model.safetensors'} lacks {name} of shape {parameter.shape}")
        parameter.set_value(weights.pop(name).astype("float32", copy=False))
    model.eval()
    return model, tokenizer


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--prompt", default="The old lighthouse keeper opened the door and")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 4], help="texts at a time")
    options = parser.parse_args(arguments)
    eager, tokenizer = load(locate(options.model))
    prompt = tokenizer.encode(options.prompt).ids
    if not prompt:
        parser.error("the prompt is empty")
    if not 0 < options.tokens <= (room := eager.config.n_positions - len(prompt)):
        parser.error(f"--tokens must be at least 1, and this prompt leaves room for {max(room, 0)}")
    if not all(0 < batch <= eager.config.vocab_size for batch in options.batch):
        parser.error(f"--batch must be from 1 to {eager.config.vocab_size}")

    translated = sot_core.symbolic_translate(eager)

    for batch in options.batch:
        texts, before, after = compare(eager, translated, prompt, options.tokens, batch)
        print(*(repr(tokenizer.decode(text)) for text in texts), sep="\n")
        print(
            f"batch of {batch}: eager {before:.1f} tokens/s, translated {after:.1f} tokens/s, "
            f"{after / before:.2f}x\n"
        )
    stats = sot_core.stats()
    print(f"{stats.graphs} graphs, {stats.breaks} breaks, {stats.fallbacks} fallbacks.")
    print("The tokens equal eager's.")


if __name__ == "__main__":
    main()
