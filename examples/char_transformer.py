"""Trains a character-level transformer on Python's standard library, eagerly and translated.

    pip install tqdm
    python examples/char_transformer.py

Both runs start from the same weights and see the same batches. One line tells them apart: it
translates the whole step, with its backward pass and its optimizer.
"""

import argparse
import copy
import statistics
import sys
import sysconfig
import time
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from tqdm import trange

import sot_core

CHARACTERS = 128
CONTEXT, WIDTH, HEADS, LAYERS, BATCH = 32, 64, 4, 2, 16


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.project = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x, mask):
        batch, length, _ = x.shape
        qkv = self.qkv(self.attention_norm(x)).reshape([batch, length, 3, HEADS, -1])
        query, key, value = qkv.transpose([2, 0, 3, 1, 4]).unbind()
        scores = paddle.matmul(query, key, transpose_y=True) * query.shape[-1] ** -0.5
        mixed = (F.softmax(scores + mask) @ value).transpose([0, 2, 1, 3])
        x = x + self.project(mixed.reshape([batch, length, WIDTH]))
        return x + self.feed_forward(x)


class CharTransformer(nn.Layer):
    def __init__(self):
        super().__init__()
        self.characters = nn.Embedding(CHARACTERS, WIDTH)
        self.positions = self.create_parameter([CONTEXT, WIDTH])
        self.blocks = nn.LayerList(Block() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CHARACTERS))
        self.register_buffer("mask", paddle.triu(paddle.full([CONTEXT, CONTEXT], -1e9), 1))

    def forward(self, tokens, targets=None):
        """The logits of each next character; or, given the right ones, the loss."""
        x = self.characters(tokens) + self.positions
        for block in self.blocks:
            x = block(x, self.mask)
        logits = self.head(x)
        return logits if targets is None else F.cross_entropy(logits, targets)


class Run:
    """A model in training, with the loss and the duration of each step so far."""

    def __init__(self, model, steps):
        self.model, self.losses, self.seconds = model, [], []
        self.schedule = paddle.optimizer.lr.CosineAnnealingDecay(4e-3, steps, eta_min=4e-4)
        self.optimizer = paddle.optimizer.AdamW(self.schedule, parameters=model.parameters())

    def train(self, tokens, targets):
        loss = self.model(tokens, targets)
        loss.backward()
        self.optimizer.step()
        self.optimizer.clear_grad()
        self.schedule.step()
        return loss

    def step(self, tokens, targets):
        started = time.perf_counter()
        self.losses.append(self.train(tokens, targets).item())
        self.seconds.append(time.perf_counter() - started)


def read_text():
    folder = Path(sysconfig.get_path("stdlib"))
    source = b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))
    text = np.frombuffer(source.replace(b"    ", b"\t"), np.uint8)
    if len(text) <= CONTEXT:
        sys.exit(f"There is no Python source to learn from in {folder}")
    return text[text < CHARACTERS]


def draw_batch(text, random):
    starts = random.integers(len(text) - CONTEXT, size=(BATCH, 1))
    windows = text[starts + np.arange(CONTEXT + 1)].astype("int64")
    return paddle.to_tensor(windows[:, :-1]), paddle.to_tensor(windows[:, 1:])


@paddle.no_grad()
def write(model, opening, length, random):
    tokens = list(opening.rjust(CONTEXT, "\n").encode())
    for _ in range(length):
        logits = model(paddle.to_tensor([tokens[-CONTEXT:]])).numpy()[0, -1]
        tokens.append(int(np.argmax(logits / 0.6 + random.gumbel(size=CHARACTERS))))
    return (
        "".join(c for c in map(chr, tokens) if c.isprintable() or c in "\n\t").strip().expandtabs(4)
    )


def report(eager, translated):
    """Prints the two runs side by side. Says whether they learned the same."""
    print(f"\n{'steps':>11} {'eager loss':>12} {'translated':>12}")
    gaps = []
    for part in np.array_split(np.arange(len(eager.losses)), min(6, len(eager.losses))):
        want, got = (np.take(run.losses, part).mean() for run in (eager, translated))
        gaps.append(abs(got / want - 1))
        print(f"{f'{part[0] + 1}-{part[-1] + 1}':>11} {want:12.4f} {got:12.4f}")
    before, after = (statistics.median(run.seconds) * 1000 for run in (eager, translated))
    totals = [sum(run.seconds) for run in (eager, translated)]
    stats = sot_core.stats()
    print(f"""
agreement   the loss curves differ by at most {max(gaps):.4%}
speed-up    {before / after:.2f}x: {before:.1f} ms for the median step, then {after:.1f} ms
in all      {totals[0]:.1f} s, then {totals[1]:.1f} s with translation and compilation
captured    {stats.graphs} graph(s), {stats.breaks} breaks, {stats.fallbacks} fallbacks
compiled    {stats.native_ops} of {stats.ops} statements""")
    # Rounding differs, and training slowly amplifies that.
    return max(gaps) < 0.01


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1200, help="training steps of each run")
    steps = parser.parse_args(arguments).steps
    if steps < 1:
        parser.error("--steps must be at least 1")
    paddle.seed(0)
    text, random, model = read_text(), np.random.default_rng(0), CharTransformer()
    eager, translated = Run(copy.deepcopy(model), steps), Run(model, steps)

    translated.train = sot_core.symbolic_translate(translated.train)

    # In turns, so that whatever else the machine does slows both alike.
    for _ in (progress := trange(steps, desc="training", unit="step")):
        batch = draw_batch(text, random)
        eager.step(*batch)
        translated.step(*batch)
        times = [f"{run.seconds[-1] * 1000:.0f} ms" for run in (eager, translated)]
        progress.set_postfix(
            loss=translated.losses[-1], eager=times[0], sot=times[1], refresh=False
        )
    agree = report(eager, translated)
    model = sot_core.symbolic_translate(model)
    print(f"\nThe translated model writes:\n\n{write(model, 'def __init__(self', 300, random)}")
    if not agree:
        sys.exit("The two runs disagree.")


if __name__ == "__main__":
    main()
