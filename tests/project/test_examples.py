"""The programs in examples/, at a small size."""

import importlib.util
import json
import re
import string
from pathlib import Path

import numpy as np
import paddle
import pytest
from interop_harness import assert_captured

import sot_core

pytestmark = pytest.mark.once

WIDTH, HEADS, LAYERS, POSITIONS = 16, 2, 2, 64
ALPHABET = string.ascii_lowercase + "Ġ"


def example(name):
    path = Path(__file__).parents[2] / "examples" / f"{name}.py"
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(autouse=True)
def fresh_caches():
    sot_core.reset()


@pytest.fixture(scope="module")
def gpt2():
    return example("distilgpt2")


@pytest.fixture(scope="module")
def weights():
    shapes = {"wte.weight": (len(ALPHABET), WIDTH), "wpe.weight": (POSITIONS, WIDTH)}
    layers = {"ln_f": (WIDTH,)}
    for index in range(LAYERS):
        layers |= {
            f"h.{index}.ln_1": (WIDTH,),
            f"h.{index}.attn.c_attn": (WIDTH, 3 * WIDTH),
            f"h.{index}.attn.c_proj": (WIDTH, WIDTH),
            f"h.{index}.ln_2": (WIDTH,),
            f"h.{index}.mlp.c_fc": (WIDTH, 4 * WIDTH),
            f"h.{index}.mlp.c_proj": (4 * WIDTH, WIDTH),
        }
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    random = np.random.default_rng(0)
    return {name: random.normal(0, 0.5, shape).astype("float32") for name, shape in shapes.items()}


@pytest.fixture
def checkpoint(tmp_path, weights):
    from safetensors.numpy import save_file

    save_file({f"transformer.{n}": w for n, w in weights.items()}, tmp_path / "model.safetensors")
    config = {
        "model_type": "gpt2",
        "vocab_size": len(ALPHABET),
        "n_positions": POSITIONS,
        "n_embd": WIDTH,
        "n_head": HEADS,
        "n_layer": LAYERS,
        "layer_norm_epsilon": 1e-5,
    }
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    vocabulary = {character: index for index, character in enumerate(ALPHABET)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    return tmp_path


def numpy_gpt2(weights, tokens):
    """The logits after the last token, with no cache."""

    def dense(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens].astype("float64") + weights["wpe.weight"][: len(tokens)]
    for block in (f"h.{index}" for index in range(LAYERS)):
        qkv = dense(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x))
        q, k, v = qkv.reshape(len(tokens), 3, HEADS, -1).transpose(1, 2, 0, 3)
        attention = np.tril(np.exp(q @ k.swapaxes(1, 2) / np.sqrt(WIDTH / HEADS)))
        mixed = attention / attention.sum(-1, keepdims=True) @ v
        x = x + dense(f"{block}.attn.c_proj", np.concatenate(mixed, axis=-1))
        y = dense(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x))
        y = y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3)))
        x = x + dense(f"{block}.mlp.c_proj", y)
    return norm("ln_f", x[-1]) @ weights["wte.weight"].T


def test_the_compiled_model_is_gpt2_at_every_length_of_its_cache(gpt2, checkpoint, weights):
    model = sot_core.symbolic_translate(gpt2.load(checkpoint)[0], wait=True)
    tokens, cache = [index * 7 % len(ALPHABET) for index in range(40)], None
    with paddle.no_grad():
        for start, end in zip([0, *range(5, 40)], range(5, 41)):
            logits, cache = model(paddle.to_tensor([tokens[start:end]]), cache)
            want = numpy_gpt2(weights, tokens[:end])
            np.testing.assert_allclose(logits.numpy()[0], want, rtol=1e-3, atol=1e-4)
    assert sot_core.stats().translations <= 3
    assert sot_core.stats().native_ops > 0
    assert_captured()


def test_generation_prints_the_text_and_both_speeds(gpt2, checkpoint, capsys):
    gpt2.main(["--model", str(checkpoint), "--prompt", "a cat", "--tokens", "12", "--batch", "3"])
    output = capsys.readouterr().out
    assert len(set(re.findall(r"'a cat[a-z ]{12}'", output))) == 3
    assert len(re.findall(r"[\d.]+ tokens/s", output)) == 2
    assert "The tokens equal eager's." in output
    assert_captured()


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("config.json", None, "lacks config.json"),
        ("config.json", '{"model_type": "bert"}', "no GPT-2"),
        ("model.safetensors", "cut short", "damaged"),
        ("tokenizer.json", "[", "damaged"),
    ],
)
def test_a_bad_checkpoint_is_refused_with_the_cause(gpt2, checkpoint, name, contents, cause):
    if contents is None:
        (checkpoint / name).unlink()
    else:
        (checkpoint / name).write_text(contents)
    with pytest.raises(SystemExit, match=cause):
        gpt2.main(["--model", str(checkpoint)])


def test_more_tokens_than_positions_are_refused(gpt2, checkpoint, capsys):
    with pytest.raises(SystemExit):
        gpt2.main(["--model", str(checkpoint), "--prompt", "a cat", "--tokens", "60"])
    assert "room for 59" in capsys.readouterr().err


@pytest.mark.slow
def test_the_pretrained_model_from_hugging_face_writes_english(gpt2, capsys):
    gpt2.main(["--prompt", "The President of the United", "--tokens", "16"])
    output = capsys.readouterr().out
    assert "The President of the United States" in output
    assert "The tokens equal eager's." in output
    assert sot_core.stats().native_ops > 0
    assert_captured()


def test_the_demo_learns_what_eager_learns(capsys):
    example("char_transformer").main(["--steps", "12"])
    output = capsys.readouterr().out
    rows = re.findall(r"^ *\d+-\d+ +([\d.]+) +([\d.]+)$", output, re.MULTILINE)
    eager, translated = np.array(rows, float).T
    np.testing.assert_allclose(translated, eager, rtol=1e-3)
    assert translated[-1] < translated[0] - 0.5
    assert "speed-up" in output
    assert "def __init__(self" in output
    assert_captured()


@pytest.mark.parametrize(
    ("steps", "limit"), [(40, 60), pytest.param(2000, 1, marks=pytest.mark.slow)]
)
def test_the_physics_informed_network_comes_as_near_to_the_solution_as_eagers(capsys, steps, limit):
    example("burgers_pinn").main(["--steps", str(steps)])
    output = capsys.readouterr().out
    errors = re.search(r"eager ([\d.]+)%, translated ([\d.]+)%", output).groups()
    assert max(map(float, errors)) < limit
    assert "speed-up" in output
    assert_captured()


def test_the_programs_in_the_page_on_training_run(run_script):
    page = (Path(__file__).parents[2] / "docs" / "training.md").read_text()
    done = run_script("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    assert done.returncode == 0, done.stderr
