"""Bundles with sizes of 0 and 1, sizes from data and loops, and where a bundle can be used."""

import json
import runpy
import shutil
import subprocess

import numpy as np
import paddle
import pytest

from sot_compiler.bundles.features import CPUID
from sot_compiler.toolchain import targets
from sot_export import ExportError, save_native

pytestmark = pytest.mark.once
OWN = [targets.supported()[0].name]


def load(folder, **options):
    return runpy.run_path(str(folder / "model.py"))["load"](**options)


def assert_agrees(run, function, *tensors):
    found, wanted = run(*(x.numpy() for x in tensors)), paddle.utils.flatten(function(*tensors))
    assert [each.shape for each in found] == [tuple(each.shape) for each in wanted]
    for ours, eagers in zip(found, wanted):
        np.testing.assert_allclose(ours, eagers.numpy(), rtol=1e-4, atol=1e-5)


def detect(corners, logits):
    boxes = paddle.concat([corners, corners + 0.3], -1)
    limits = 0.6, 50, 10, 0.5, True, 1.0, -1
    rows, _, counts = paddle._C_ops.multiclass_nms3(boxes, logits.sigmoid(), None, *limits)
    return rows, counts


def picture(batch, anchors, shift=0.0):
    return paddle.rand([batch, anchors, 2]), paddle.randn([batch, 3, anchors]) + shift


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    paddle.seed(0)
    folder, names = tmp_path_factory.mktemp("bundles") / "detector", ["rows", "counts"]
    axes = {0: [0, 1], 1: [0, 2]}
    save_native(detect, picture(2, 40), folder, dynamic_axes=axes, targets=OWN, output_names=names)
    return folder


def test_a_detector_may_find_nothing(detector):
    for arguments in (picture(1, 90), picture(3, 7), picture(2, 30, -20.0), picture(1, 1, 20.0)):
        assert_agrees(load(detector), detect, *arguments)
    rows, counts = json.loads((detector / "manifest.json").read_text())["outputs"]
    assert (rows["name"], rows["shape"], counts["name"]) == ("rows", ["u0", 6], "counts")


USER = r"""
#include <stdio.h>
#include "model.h"
int main(int count, char **words) {
    static float corners[2 * 2] = {0, 0, 1, 1}, logits[3 * 2] = {9, 9, -9, -9, -9, 9};
    sot_tensor inputs[] = {{SOT_FLOAT32, 3, {1, 2, 2}, corners},
                           {SOT_FLOAT32, 3, {1, 3, 2}, logits}};
    sot_tensor outputs[SOT_OUTPUTS];
    sot_model *model = sot_load(words[1]);
    if (!model) return puts(sot_error()) < 0;
    sot_output_sizes(model, inputs, outputs);
    printf("%d %d ", (int)outputs[0].sizes[0], sot_run(model, inputs, outputs) == SOT_WRONG_SHAPE);
    if (sot_run_allocating(model, inputs, outputs)) return 1;
    printf("%d %g", (int)outputs[0].sizes[0], ((float *)outputs[0].data)[12]);
    sot_free_outputs(outputs);
    sot_free(model);
}
"""


def linked(bundle, *flags):
    (bundle.parent / "use.c").write_text(USER)
    sources = f"-I{bundle.name}", "use.c", f"{bundle.name}/model.so"
    rpath = f"-Wl,-rpath,$ORIGIN/{bundle.name}"
    subprocess.run(["cc", *flags, *sources, rpath, "-o", "use"], cwd=bundle.parent, check=True)
    return bundle.parent / "use"


def test_a_program_in_c_gets_its_detections_from_any_folder(detector):
    program = linked(detector, "-fsanitize=address")
    assert subprocess.check_output([program, detector], cwd="/", text=True) == "-1 1 3 2"


@pytest.mark.skipif(not shutil.which("qemu-x86_64") or targets.machine() != "x86_64", reason="qemu")
def test_the_targets_alone_decide_which_processors_run_it(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ExportError, match="newer processor"):
        patch.setenv("CC", "cc -march=skylake-avx512")
        save_native(lambda x: x + 1, [paddle.ones([4])], tmp_path / "a", targets=["x86-64-v3"])
    folder = save_native(detect, picture(1, 2), tmp_path / "b", targets=["x86-64-v3"])
    program = linked(folder)

    def printed(processor):
        command = ["qemu-x86_64", "-cpu", processor, program, folder]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert printed("Haswell") == printed("EPYC,vendor=HygonGenuine") == "-1 1 3 2"
    assert "not supported" in printed("SandyBridge")


def test_every_feature_of_a_target_can_be_asked_for():
    assert {name for each in targets.TARGETS.values() for name in each.features} <= CPUID.keys()


@pytest.mark.parametrize("rows", [0, 5])
def test_a_decoding_step_takes_an_empty_cache(tmp_path, rows):
    def attend(new, past):
        keys = paddle.concat([past, new])
        return paddle.nn.functional.softmax(new @ keys.T) @ keys, keys

    example = paddle.randn([1, 8]), paddle.ones([rows, 8])
    run = load(save_native(attend, example, tmp_path / "b", dynamic_axes={1: [0]}, targets=OWN))
    for past in (0, 1, 9):
        assert_agrees(run, attend, paddle.randn([1, 8]), paddle.ones([past, 8]))


def test_an_unpadded_convolution_takes_every_image_that_its_filter_fits(tmp_path):
    model, axes = paddle.nn.Conv2D(3, 8, 3), {0: [0, 2, 3]}
    save_native(
        model, [paddle.randn([2, 3, 9, 12])], tmp_path / "b", dynamic_axes=axes, targets=OWN
    )
    run = load(tmp_path / "b")
    assert_agrees(run, model, paddle.randn([1, 3, 3, 20]))
    assert run(np.zeros([0, 3, 5, 5], "f"))[0].shape == (0, 8, 3, 3)
    with pytest.raises(ValueError, match="sizes"):
        run(np.zeros([1, 3, 1, 5], "f"))


def test_a_size_of_one_that_changes_the_graph_has_code_of_its_own(tmp_path):
    def function(x):
        return x.squeeze() * 2

    save_native(function, [paddle.ones([4, 3])], tmp_path / "b", dynamic_axes={0: [0]}, targets=OWN)
    assert [load(tmp_path / "b")(np.ones([n, 3], "f"))[0].shape for n in (1, 2)] == [(3,), (2, 3)]


def test_a_size_for_which_there_is_no_memory_is_refused_and_the_model_goes_on(tmp_path):
    example = paddle.ones([2, 4]), paddle.to_tensor([2, 3]) + paddle.zeros([2], "int64")

    def function(x, counts):
        return x.repeat_interleave(counts, 0)

    run = load(save_native(function, example, tmp_path / "b", targets=OWN))
    with pytest.raises(MemoryError, match="no memory"):
        run(np.ones([2, 4], "f"), np.array([2**50, 1]))
    assert run(np.ones([2, 4], "f"), np.array([0, 7]))[0].shape == (7, 4)


def test_an_overwritten_bundle_is_loaded_anew(tmp_path):
    x = paddle.rand([4])
    for function in (paddle.sin, paddle.cos):
        save_native(function, [x], tmp_path / "b", overwrite=True, targets=OWN)
        assert_agrees(load(tmp_path / "b"), function, x)


def test_a_folder_that_is_no_bundle_is_not_overwritten(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ExportError, match="is not a bundle"):
        save_native(paddle.sin, [paddle.rand([2])], tmp_path, overwrite=True)
