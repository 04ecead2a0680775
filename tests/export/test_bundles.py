"""Bundles give eager's results without Paddle, and refuse whatever does not fit them."""

import concurrent.futures
import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

from sot_compiler import bundles
from sot_compiler.bundles.weights import write_weights
from sot_compiler.toolchain import targets
from sot_export import ExportError, save_native

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[1] / "examples" / "bundle"
OWN = [targets.supported()[0].name]
once = pytest.mark.once


class Tagger(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(300, 32), nn.Linear(32, 160)
        self.mix = nn.TransformerEncoderLayer(32, 2, 32)

    def forward(self, tokens):
        hidden = self.mix(self.embed(tokens))
        return self.head(hidden), hidden.transpose([1, 0, 2])


def load(folder, **options):
    return runpy.run_path(str(folder / "model.py"))["load"](**options)


def tokens(*shape):
    return np.random.default_rng(sum(shape)).integers(0, 300, shape)


def assert_agrees(run, function, *arrays, tolerance=1e-4):
    wanted = function(*map(paddle.to_tensor, arrays))
    wanted = [wanted] if isinstance(wanted, paddle.Tensor) else wanted
    found = run(*arrays)
    assert [each.shape for each in found] == [tuple(each.shape) for each in wanted]
    for ours, eagers in zip(found, wanted):
        np.testing.assert_allclose(ours, eagers.numpy(), rtol=tolerance, atol=tolerance)


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    paddle.seed(0)
    model, folder = Tagger(), tmp_path_factory.mktemp("bundles") / "tag ger"
    model.eval()
    save_native(model, [paddle.to_tensor(tokens(2, 7))], folder, dynamic_axes={0: [0, 1]})
    return model, folder


@pytest.fixture
def copy(tagger, tmp_path):
    return Path(shutil.copytree(tagger[1], tmp_path / "copy"))


def test_a_small_function_at_any_length(tmp_path):
    def function(x, scale):
        return F.softmax(x * scale) / x.shape[0] ** 0.5, x

    save_native(function, [paddle.rand([5]), 3.0], tmp_path / "b", dynamic_axes={0: 0}, targets=OWN)
    for length in (1, 2, 37):
        x = np.linspace(0, 1, length, dtype="float32")
        assert_agrees(load(tmp_path / "b"), lambda x: function(x, 3.0), x)


@once
@pytest.mark.parametrize("shape", [(2, 7), (1, 9), (4, 1), (1, 1), (3, 3), (5, 70)])
def test_free_sizes(tagger, shape):
    assert_agrees(load(tagger[1]), tagger[0], tokens(*shape))


@once
def test_it_needs_only_numpy_and_may_be_moved(tagger, copy):
    source = """
import runpy, sys, numpy
sys.modules.update(dict.fromkeys(["paddle", "sot_core", "sot_compiler", "sot_export"]))
print(runpy.run_path("model.py")["load"]()(numpy.arange(6).reshape(2, 3))[0].sum())
"""
    environment = {**os.environ, "PATH": ""}
    printed = subprocess.check_output([sys.executable, "-c", source], cwd=copy, env=environment)
    wanted = tagger[0](paddle.arange(6).reshape([2, 3]))[0].sum().item()
    assert float(printed) == pytest.approx(wanted, abs=1e-2)


@once
def test_threads_share_one_model(tagger):
    run, inputs = load(tagger[1], threads=2), [tokens(2, 20 + n % 9) for n in range(60)]
    wanted = [run(each)[0] for each in inputs]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for found, expected in zip(pool.map(run, inputs), wanted):
            np.testing.assert_allclose(found[0], expected, atol=1e-5)


@once
@pytest.mark.parametrize(
    ("arrays", "kind", "message"),
    [
        ([np.zeros([2, 7], "float32")], TypeError, "tokens must have the dtype int64"),
        ([np.zeros([2, 7], ">i8")], TypeError, "dtype int64"),
        ([np.zeros([7], "int64")], ValueError, "tokens must have 2 axes, not 1"),
        ([np.zeros([2, 0], "int64")], ValueError, r"tokens is \[2, 0\]"),
        ([np.full([2, 7], 300)], IndexError, "out of range"),
        ([np.full([2, 7], -(2**40))], IndexError, "out of range"),
        ([], TypeError, "takes 1 arrays"),
    ],
)
def test_bad_input_is_refused_and_the_model_goes_on(tagger, arrays, kind, message):
    run = load(tagger[1])
    with pytest.raises(kind, match=message):
        run(*arrays)
    assert_agrees(run, tagger[0], tokens(2, 9)[:, ::2])


@once
def test_damaged_weights_and_a_later_format_are_refused(copy):
    weights, manifest = copy / "weights.safetensors", copy / "manifest.json"
    contents = weights.read_bytes()
    weights.write_bytes(contents[:-1])
    with pytest.raises(OSError, match=r"weights .* truncated"):
        load(copy)
    weights.write_bytes(contents.replace(b'"sot_format":"1"', b'"sot_format":"2"'))
    with pytest.raises(OSError, match="another format"):
        load(copy)
    weights.unlink()
    with pytest.raises(OSError, match=r"weights .* cannot be read"):
        load(copy)
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format": 2}))
    with pytest.raises(ValueError, match="format 2"):
        load(copy)


@once
def test_an_unsupported_processor_is_refused(tmp_path):
    lacking = [t for t in targets.TARGETS.values() if t not in targets.supported()]
    names = [each.name for each in lacking if each.machine == targets.machine()]
    if not names:
        pytest.skip("this processor has every level")
    save_native(lambda x: x.tanh(), [paddle.rand([5])], tmp_path / "b", targets=names[:1])
    with pytest.raises(OSError, match=f"processor is not supported.*{names[0]}"):
        load(tmp_path / "b")


@once
@pytest.mark.parametrize(("weights", "share"), [("bfloat16", 0.6), ("int4", 0.4)])
def test_narrow_weights_make_a_smaller_file(tagger, tmp_path, weights, share):
    model, folder = tagger
    save_native(
        model, [paddle.to_tensor(tokens(2, 7))], tmp_path / "b", weights=weights, targets=OWN
    )
    sizes = [(each / "weights.safetensors").stat().st_size for each in (tmp_path / "b", folder)]
    small_weights = 7 * 32 * 32 * 4
    assert sizes[0] - small_weights < share * (sizes[1] - small_weights)
    assert_agrees(load(tmp_path / "b"), model, tokens(2, 7), tolerance=0.5)


def breaks(x):
    return x * x.numpy().sum()


def is_replayed(x):
    return paddle.linalg.det(x) + 1


def is_random(x):
    return x + paddle.rand([2, 2])


def writes(x):
    return x.add_(x) * 2


@once
@pytest.mark.parametrize("function", [breaks, is_replayed, is_random, writes])
def test_what_cannot_be_compiled_is_named_by_its_line_and_leaves_nothing(function, tmp_path):
    line = function.__code__.co_firstlineno + 1
    with pytest.raises(ExportError, match=f'test_bundles.py", line {line}'):
        save_native(function, [paddle.rand([2, 2])], tmp_path / "b")
    assert not list(tmp_path.iterdir())


@once
def test_a_folder_is_replaced_only_on_request(copy):
    (copy / "notes.txt").write_text("mine")
    with pytest.raises(ExportError, match="overwrite=True"):
        save_native(paddle.sin, [paddle.rand([2])], copy)
    save_native(paddle.sin, [paddle.rand([2])], copy, overwrite=True, targets=OWN)
    assert (copy / "notes.txt").read_text() == "mine"
    assert_agrees(load(copy), paddle.sin, np.ones(2, "float32"))


@once
def test_names_stay_text(tmp_path):
    def function(größe):
        return größe + getattr(layer, name)

    layer, name = nn.Layer(), '*/ "; \\ ??/'
    layer.register_buffer(name, paddle.ones([2]))
    save_native(function, [paddle.rand([2])], tmp_path / "b", targets=OWN)
    assert json.loads((tmp_path / "b/manifest.json").read_text())["inputs"][0]["name"] == "größe"
    source = '#include <stdio.h>\n#include "model.h"\nint main(void) { puts(SOT_INPUT_0_NAME); }'
    build = ["cc", "-Wall", "-Werror", "-Ib", "-xc", "-", "-o", "show"]
    subprocess.run(build, input=source, text=True, cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "show"]).decode() == "größe\n"


def classify(folder, capsys, compiler, target, *launcher):
    runpy.run_path(str(EXAMPLE / "export.py"))["main"](folder, [target])
    bundle, program = folder / "bundle", folder / "classify"
    sources = EXAMPLE / "classify.c", bundle / "model.so", f"-Wl,-rpath,{bundle}"
    subprocess.run([*compiler, f"-I{bundle}", *sources, "-o", program], check=True)
    command = [*launcher, program, bundle, folder / "image.raw"]
    found, wanted = subprocess.check_output(command, text=True), capsys.readouterr().out
    assert found.split()[:2] == wanted.split()[:2] == ["class", "2,"] and target in found
    assert float(found.split()[3][:-1]) == pytest.approx(float(wanted.split()[3][:-1]), abs=2e-3)


@once
def test_the_example_in_c_under_the_sanitizers(tmp_path, capsys):
    compiler = "gcc -g -fsanitize=address,undefined -fno-sanitize-recover=undefined"
    # This process cannot load instrumented code, so it builds the bundle a second time.
    with pytest.MonkeyPatch.context() as patch:
        write = bundles.write

        def and_instrumented(bundle, folder, levels):
            write(bundle, folder, levels)
            (tmp_path / "instrumented").mkdir()
            with patch.context() as inner:
                inner.setenv("CC", compiler)
                write(bundle, tmp_path / "instrumented", levels)

        patch.setattr(bundles, "write", and_instrumented)
        classify(tmp_path, capsys, ["cc", "-Wall", "-Werror"], *OWN)
    bundle = tmp_path / "instrumented"
    sources = EXAMPLE / "classify.c", bundle / "model.so", f"-Wl,-rpath,{bundle}"
    subprocess.run([*compiler.split(), f"-I{bundle}", *sources, "-o", bundle / "run"], check=True)
    printed = subprocess.check_output([bundle / "run", bundle, tmp_path / "image.raw"], text=True)
    assert printed.startswith("class 2,")


@once
@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")),
    reason="it needs a cross compiler and qemu-user",
)
def test_the_example_in_c_on_arm(tmp_path, capsys):
    emulator = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"
    classify(tmp_path, capsys, ["aarch64-linux-gnu-gcc"], "aarch64", *emulator)


@once
def test_the_manifest_and_the_weights_of_version_1_are_still_what_is_written(tmp_path):
    """A bundle carries its own reader, so it is other people's readers that the format protects."""
    from safetensors.numpy import load_file

    sample, scale = HERE / "samples" / "bundle_version_1", paddle.arange(3.0)

    def function(rows):
        return rows * scale

    save_native(function, [paddle.ones([2, 3])], tmp_path / "b", dynamic_axes={0: 0}, targets=OWN)
    old, new = (
        json.loads((each / "manifest.json").read_text()) for each in (sample, tmp_path / "b")
    )
    assert {**new, "targets": old["targets"]} == old
    arrays = load_file(sample / "weights.safetensors")
    assert [each.tolist() for each in arrays.values()] == [[0, 1, 2]]
    write_weights(arrays, tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (sample / "weights.safetensors").read_bytes()
