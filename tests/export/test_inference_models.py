import dataclasses
import importlib.util
import math
import os
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from export_harness import assert_same, load, run_without_sot
from paddle import nn

from sot_core import symbolic_translate
from sot_export import ExportError, save_inference_model, save_onnx


def writes(x):
    y = paddle.zeros_like(x)
    y[:, 0] = x[:, 1]
    y.add_(x).scale_(2.0)
    y += 1
    return F.relu_(y.detach().clone())


def reuses_a_value(x):
    y = x * x + 1
    return y.pow(3) - y.log() * F.silu(y) + y


FUNCTIONS = {
    "no weights": lambda x: x * 2 + 1,
    "sizes in shapes": lambda x: x.reshape([x.shape[0] * 2, -1]) + paddle.ones([2 * len(x), 1]),
    "sizes as numbers": lambda x: x / x.shape[0] * math.sqrt(x.shape[0]) + max(x.shape[0], 4),
    "sizes in slices": lambda x: (
        x[: x.shape[0] - 1] + paddle.arange(len(x) - 1)[:, None].cast("float32")
    ),
    "writes": writes,
    "views": lambda x: x.view([len(x), 2, 2]).view_as(x) + 1,
    "several results": lambda x: {"same": x, "twice": [y := x.sum(-1), y], "none": None},
    "arrays": lambda x: x + paddle.to_tensor(np.arange(4, dtype="float32")),
}


def saved(function, args, tmp_path, **options):
    save_inference_model(function, args, tmp_path / "model", **options)
    return paddle.jit.load(str(tmp_path / "model"))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_model_runs_at_another_batch_size(name, tmp_path):
    function, x = FUNCTIONS[name], paddle.randn([7, 4])
    model = saved(function, (paddle.randn([3, 4]),), tmp_path, dynamic_axes={0: [0]})
    wanted = function(x)
    if isinstance(wanted, dict):
        del wanted["none"]
    assert_same(model(x), wanted, 1e-5)


def doubles(x):
    x.add_(x)
    return x, x + 1


def assigns(x):
    x[0] = 7
    return x


def reshapes(x):
    x.unsqueeze_(0)
    return x


@pytest.mark.parametrize("function", [doubles, assigns, reshapes])
def test_an_argument_that_is_changed_is_returned_as_changed(function, tmp_path):
    example, x = paddle.ones([3, 4]), paddle.randn([7, 4])
    model = saved(function, (example,), tmp_path, dynamic_axes={0: [0]})
    assert_same(model(x.clone()), function(x.clone()))
    assert_same(example, paddle.ones([3, 4]))


@pytest.mark.parametrize("batch", [1, 4])
def test_a_layer_is_saved_for_evaluation_and_left_as_it_was(batch, tmp_path):
    layer = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1D(4), nn.Dropout(), nn.Flatten())
    translated = symbolic_translate(layer)
    model = saved(translated, (paddle.randn([batch, 4]),), tmp_path, dynamic_axes={0: [0]})
    assert paddle.in_dynamic_mode()
    assert all(each.training for each in layer.sublayers(include_self=True))
    assert not layer[1]._mean.numpy().any()
    layer.eval()
    for size in (1, 6):
        assert_same(model(x := paddle.randn([size, 4])), layer(x), 1e-5)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Sequential(nn.Conv2D(2, 4, 3, dilation=2), nn.BatchNorm(4)), [2, 6, 6]),
        (lambda: nn.Conv2D(2, 2, 3, stride=2, groups=2), [2, 6, 6]),
        (lambda: nn.Conv3D(2, 2, 2), [2, 3, 3, 3]),
        (lambda: nn.LSTM(2, 3), [4, 2]),
    ],
    ids=["conv2d", "depthwise", "conv3d", "lstm"],
)
def test_layers_that_call_kernels_directly_are_saved_in_either_mode(build, shape, tmp_path):
    layer, x = build(), paddle.randn([3, *shape])
    layer.eval()
    assert_same(saved(layer, (x[:2],), tmp_path, dynamic_axes={0: [0]})(x), layer(x), 1e-5)


def test_axes_that_are_equal_only_by_chance_stay_apart(tmp_path):
    def function(a, b, scale):
        scores = a.reshape([*a.shape, 1]) * b.reshape([a.shape[0], 1, b.shape[1]])
        return scores * scale

    example = paddle.randn([2, 2])
    model = saved(function, (example, example, 3), tmp_path, dynamic_axes={0: [0, 1], 1: [0, -1]})
    a, b = paddle.randn([3, 5]), paddle.randn([3, 7])
    assert_same(model(a, b), function(a, b, 3), 1e-5)


def test_unused_inputs_stay_and_dataclasses_are_flattened(tmp_path):
    output = dataclasses.make_dataclass("Output", ["logits", "loss"])
    a, b = paddle.ones([2]), paddle.ones([3])
    assert_same(saved(lambda a, b: output(b * 2, None), (a, b), tmp_path)(a, b), b * 2)


def test_a_break_is_reported_with_its_place_and_reason(tmp_path):
    def function(x):
        return x + 1 if x.sum() > 0 else x

    with pytest.raises(ExportError) as caught:
        save_inference_model(function, (paddle.ones([2]),), tmp_path / "model")
    line = function.__code__.co_firstlineno + 1
    for part in (f'{__file__}", line {line}', "DataDependencyControlFlowBreak", "paddle.where"):
        assert part in str(caught.value)
    assert not list(tmp_path.iterdir())


def writes_a_view(x):
    y = x * 2
    y[0].add_(x[0])
    return y


COUNTER = paddle.zeros([1])


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (lambda x: sum(row * 2 for row in x), "depends on the size of a free axis"),
        (lambda x: x + paddle.ones([3, 4]), "axis 0 of argument 0 cannot be free"),
        (lambda x: x + COUNTER.add_(x.sum()), "changes COUNTER"),
        (lambda x: (x + 1, "label"), "returns a str"),
        (writes_a_view, "also changes a view"),
    ],
)
def test_what_a_model_cannot_do_is_refused(function, complaint, tmp_path):
    with pytest.raises(ExportError, match=complaint):
        saved(function, (paddle.ones([3, 4]),), tmp_path, dynamic_axes={0: [0]})
    assert not list(tmp_path.iterdir())
    assert COUNTER.item() == 0
    assert paddle.in_dynamic_mode()


def test_a_branch_on_a_free_size_warns(tmp_path):
    def function(x):
        return x * 2 if x.shape[0] < 100 else x

    with pytest.warns(UserWarning, match=r"only while \(s0 < 100\): s0 is x.shape\[0\]"):
        saved(function, (paddle.ones([3]),), tmp_path, dynamic_axes={0: [0]})


def test_an_earlier_model_is_replaced_only_on_request(tmp_path):
    x = paddle.ones([1])
    saved(lambda x: x + 1, (x,), tmp_path)
    with pytest.raises(ExportError, match="overwrite=True"):
        saved(lambda x: x + 2, (x,), tmp_path)
    assert paddle.jit.load(str(tmp_path / "model"))(x).item() == 2
    assert saved(lambda x: x + 2, (x,), tmp_path, overwrite=True)(x).item() == 3
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("axes", [{2: [0]}, {"x": [0]}, {1: [0]}, {0: [1]}, {0: ["batch"]}, [0]])
def test_wrong_dynamic_axes_are_named(axes, tmp_path):
    with pytest.raises((TypeError, ValueError), match="dynamic_axes"):
        saved(lambda x, n: x * n, (paddle.ones([2]), 2), tmp_path, dynamic_axes=axes)


def test_a_prefix_that_cannot_be_written_is_a_clear_error(tmp_path):
    (tmp_path / "file").write_text("")
    for prefix, complaint in [("file/model", "not a folder"), ("", "the model's name")]:
        with pytest.raises(ExportError, match=complaint):
            save_inference_model(paddle.sin, (paddle.ones([1]),), f"{tmp_path}/{prefix}")


def check_elsewhere(cases, tmp_path):
    """Each case has a function, its example, and the arguments to try the saved model on."""
    for index, (function, example, other, axes) in enumerate(cases):
        prefix = tmp_path / str(index)
        program, weights = save_inference_model(function, example, prefix, dynamic_axes=axes)
        assert weights.suffix == ".pdiparams"
        np.savez(prefix, *(each.numpy() for each in [*other, function(*other)]))
    source = """
        import numpy as np, paddle, paddle.inference as inference
        for prefix in sys.argv[2:]:
            *inputs, wanted = np.load(prefix + ".npz").values()
            loaded = paddle.jit.load(prefix)(*map(paddle.to_tensor, inputs))
            config = inference.Config(prefix + sys.argv[1], prefix + ".pdiparams")
            config.disable_glog_info()
            predictor = inference.create_predictor(config)
            for name, array in zip(predictor.get_input_names(), inputs):
                predictor.get_input_handle(name).copy_from_cpu(array)
            predictor.run()
            predicted = predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()
            for found in (loaded.numpy(), predicted):
                np.testing.assert_allclose(found, wanted, atol=1e-3 * np.abs(wanted).max())
    """
    run_without_sot(source, program.suffix, *(tmp_path / str(i) for i in range(len(cases))))


@pytest.mark.once
def test_paddle_inference_runs_models_without_our_packages(tmp_path):
    lenet = paddle.vision.models.LeNet()
    text = nn.Sequential(nn.Embedding(9, 8), nn.TransformerEncoderLayer(8, 2, 16))
    text.eval()
    cases = [
        (lenet, [paddle.randn([2, 1, 28, 28])], [paddle.randn([5, 1, 28, 28])], {0: [0]}),
        (text, [paddle.randint(0, 9, [2, 2])], [paddle.randint(0, 9, [3, 11])], {0: [0, 1]}),
        (reuses_a_value, [paddle.randn([2, 8])], [paddle.randn([3, 8])], {0: [0]}),
        (FUNCTIONS["no weights"], [paddle.randn([1])], [paddle.randn([4])], {0: [0]}),
    ]
    check_elsewhere(cases, tmp_path)


@pytest.mark.slow
def test_the_benchmarks_models_run_at_another_batch_size(tmp_path):
    models = load(Path(__file__).parents[2] / "benchmarks" / "paddle_models.py")["MODELS"]
    cases = []
    for name in sorted(models.keys() - {"branchy"}):
        model, (first, *rest) = models[name]()
        model.eval()
        axis = int(name == "lstm")
        other = paddle.concat([first, first * 0.5, -first], axis)
        cases.append((model, [first, *rest], [other, *rest], {0: [axis]}))
    check_elsewhere(cases, tmp_path)


def test_onnx_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ExportError, match=r"paddle2onnx.*\[onnx\]"):
        save_onnx(paddle.sin, (paddle.ones([1]),), tmp_path / "model.onnx")


@pytest.fixture
def onnxruntime():
    if not (importlib.util.find_spec("paddle2onnx") or os.environ.get("CI")):
        pytest.skip("the extra sot-export[onnx] is not installed")
    return importlib.import_module("onnxruntime")


@pytest.mark.once
def test_onnxruntime_runs_a_model_at_another_batch_size(onnxruntime, tmp_path):
    model, x = paddle.vision.models.LeNet(), paddle.randn([5, 1, 28, 28])
    path = save_onnx(model, (x[:2],), tmp_path / "le net'.onnx", dynamic_axes={0: [0]})
    [found] = onnxruntime.InferenceSession(str(path)).run(None, {"input_0": x.numpy()})
    np.testing.assert_allclose(found, model(x).numpy(), atol=1e-4)
    assert list(tmp_path.iterdir()) == [path]
    with pytest.raises(ExportError, match="exists"):
        save_onnx(model, (x,), path)


def masked(tokens, mask, extra):
    return (tokens * mask).sum(1) + extra[0].sum()


def test_inputs_can_carry_their_parameters_names(tmp_path):
    args = paddle.ones([2, 3]), paddle.ones([2, 3]), [paddle.ones([4])]
    program, weights = save_inference_model(masked, args, tmp_path / "model", named_inputs=True)
    predictor = paddle.inference.create_predictor(
        paddle.inference.Config(str(program), str(weights))
    )
    assert predictor.get_input_names() == ["tokens", "mask", "extra.0"]


@pytest.mark.once
def test_axes_that_are_the_same_share_a_name_in_onnx(onnxruntime, tmp_path):
    args, axes = (
        (paddle.ones([2, 3]), paddle.ones([2, 3]), [paddle.ones([4])]),
        {0: [0, 1], 1: [0, 1]},
    )
    path = save_onnx(masked, args, tmp_path / "model.onnx", dynamic_axes=axes, named_inputs=True)
    shapes = {i.name: i.shape for i in onnxruntime.InferenceSession(str(path)).get_inputs()}
    both = ["tokens_axis_0", "tokens_axis_1"]
    assert shapes == {"tokens": both, "mask": both, "extra.0": [4]}


@pytest.mark.once
def test_an_operator_that_onnx_lacks_is_named(onnxruntime, tmp_path):
    with pytest.raises(ExportError, match=r"(?s)paddle2onnx failed.*lgamma"):
        save_onnx(lambda x: paddle.lgamma(x), (paddle.ones([2]),), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
