"""Streams SmolLM2's answer to a prompt, through paddleformers' own generate().

    ./nox -s generate -- "Why is the sky blue?" --weights int8

It answers eagerly and then translated, and prints both speeds. The model is downloaded once.
"""

import argparse
import json
import time
from pathlib import Path

import ml_dtypes  # noqa: F401 (it lets NumPy read the checkpoint's bfloat16)
import paddle
from huggingface_hub import hf_hub_download
from paddleformers.transformers import LlamaConfig, LlamaForCausalLM
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import sot_core

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURN = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def load_model():
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    del config["torch_dtype"]
    model = LlamaForCausalLM(LlamaConfig(**config, fuse_rms_norm=False))
    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    for name, weight in model.named_parameters():
        array = stored[name].astype("float32")
        # Paddle's linear layers hold their matrices as [inputs, outputs].
        weight.set_value(array.T.copy() if "_proj" in name else array)
    model.eval()
    return model


class Printer:
    """A streamer that prints each token as it comes, and notes when."""

    def __init__(self, tokenizer):
        self.tokenizer, self.stream, self.times = tokenizer, DecodeStream([], True), []

    def put(self, tokens):
        if self.times:  # The prompt comes first.
            print(self.stream.step(self.tokenizer, int(tokens.item())) or "", end="", flush=True)
        self.times.append(time.perf_counter())

    def end(self):
        print()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--weights", choices=["bfloat16", "int8", "int4"], help="default: float32")
    parser.add_argument("--tokens", type=int, default=60, help="the longest answer")
    options = parser.parse_args()
    model, tokenizer = load_model(), Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    prompt = paddle.to_tensor([tokenizer.encode(TURN.format(options.prompt)).ids])

    def generate(count, streamer=None):
        model.generate(
            prompt, max_new_tokens=count, decode_strategy="greedy_search", streamer=streamer
        )

    def answer(title):
        printer = Printer(tokenizer)
        generate(options.tokens, printer)
        start, first, *rest = printer.times
        decoding = f", {len(rest) / (rest[-1] - first):.1f} decoding" if rest else ""
        print(f"[{title}: {prompt.size / (first - start):.0f} tokens/s in the prompt{decoding}]\n")

    answer("eager")
    # Without `wait`, a first run would time the replay that answers until the code is compiled.
    model = sot_core.symbolic_translate(model, wait=True, freeze=True, weights=options.weights)
    for _ in range(2):
        generate(4)
    answer(f"SOT, {options.weights or 'float32'}")


if __name__ == "__main__":
    main()
