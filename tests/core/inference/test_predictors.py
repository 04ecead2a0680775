"""``create_predictor``, against Paddle's own predictor without oneDNN."""

import gc
import mmap
import os
import shutil
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import inference, nn
from paddle.static import InputSpec
from saved_harness import ask, assert_same, config_of, noise, save

import sot_core
from sot_compiler.toolchain import compiler
from sot_core import events
from sot_core.inference import configs, models, reference
from sot_core.saved import reader

pytestmark = pytest.mark.usefixtures("fresh_translator")


class Scaled(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2D(3, 8, 3, 2, 1), nn.BatchNorm2D(8), nn.Hardswish())

    def forward(self, image, gain):
        features = self.body(image) * gain[:, :, None, None]
        return features, features.mean([2, 3]).argmax(1)


class Applying(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function, self.mix = function, nn.Linear(4, 4)

    def forward(self, x):
        return self.function(self.mix(x).tanh()) * 2 + 1


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    specs = InputSpec([None, 3, None, None], name="image"), InputSpec([None, 1], name="gain")
    return save(Scaled(), tmp_path_factory.mktemp("model") / "net", *specs)


@pytest.fixture
def unchecked(monkeypatch):
    """As if no earlier process had compared the program with Paddle's run of it."""
    monkeypatch.setattr(models, "digest_of_package", lambda file: os.urandom(8))


def request_of(batch, height, width):
    return noise(batch, 3, height, width), noise(batch, 1)


def assert_serves(ours, prefix, *requests):
    theirs = inference.create_predictor(config_of(prefix))
    for each in requests:
        assert_same(ask(ours, *each), ask(theirs, *each))


def assert_compiled(graphs=1):
    stats = sot_core.stats()
    assert (stats.graphs, stats.demotions) == (graphs, 0) and stats.native_ops == stats.ops > 0


def test_one_compilation_before_the_first_request_serves_every_size(prefix, monkeypatch):
    ours = sot_core.create_predictor(config_of(prefix), wait=True)
    assert_compiled()
    assert ours.get_input_names() == ["image", "gain"] and isinstance(ours, inference.Predictor)
    assert_serves(ours, prefix, request_of(1, 32, 32))
    monkeypatch.setattr(sot_core.Graph, "replay", None)
    assert_serves(ours, prefix, request_of(3, 17, 40), request_of(1, 1, 9), request_of(2, 64, 2))
    assert_compiled()


@pytest.mark.once
def test_paddle_answers_until_the_code_is_ready(tmp_path, monkeypatch):
    prefix = save(Applying(lambda x: x.sin() * 0.371), tmp_path / "net", [None, 4])
    may_compile, compile_, asked = threading.Event(), compiler.Compiler.compile, []
    monkeypatch.setenv("SOT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(
        compiler.Compiler, "compile", lambda *a: may_compile.wait() and compile_(*a)
    )
    answer = reference.Reference.__call__
    monkeypatch.setattr(reference.Reference, "__call__", lambda *a: asked.append(1) or answer(*a))
    try:
        ours = sot_core.create_predictor(config_of(prefix))
        assert_serves(ours, prefix, [noise(2, 4)], [noise(5, 4)])
        assert (len(asked), sot_core.stats().native_ops) == (2, 0)
    finally:
        may_compile.set()
    sot_core.wait_until_compiled()
    assert_serves(ours, prefix, [noise(3, 4)], [noise(1, 4)])
    assert len(asked) == 2
    assert_compiled()


@pytest.mark.once
def test_a_large_first_request_is_checked_by_an_excerpt(prefix, unchecked, monkeypatch):
    shapes, answer = [], reference.Reference.__call__
    monkeypatch.setattr(
        reference.Reference,
        "__call__",
        lambda self, x: shapes.append(x[0].shape) or answer(self, x),
    )
    ours = sot_core.create_predictor(config_of(prefix), wait=True)
    assert_serves(ours, prefix, request_of(1, 300, 400), request_of(1, 8, 8))
    assert shapes == [(1, 3, 64, 128)]


@pytest.mark.once
def test_a_program_that_is_misread_goes_back_to_paddle(prefix, unchecked, monkeypatch):
    monkeypatch.setitem(reader._SPECIAL, "hardswish", reader._SPECIAL["assign"])
    ours = sot_core.create_predictor(config_of(prefix), wait=True)
    with pytest.warns(UserWarning, match="differs from that of Paddle's predictor") as caught:
        assert_serves(ours, prefix, *(request_of(1, 300, 300 + n) for n in range(6)))
    assert (len(caught), sot_core.stats().demotions) == (1, 1)


@pytest.mark.once
@pytest.mark.parametrize("source", ["memory", "folder"])
def test_a_model_may_come_from_memory_or_a_folder(prefix, source):
    config = inference.Config(os.path.dirname(prefix))
    if source == "memory":
        files = config_of(prefix).prog_file(), f"{prefix}.pdiparams"
        program, parameters = (Path(each).read_bytes() for each in files)
        config = inference.Config()
        config.set_model_buffer(program, len(program), parameters, len(parameters))
    assert_serves(sot_core.create_predictor(config, wait=True), prefix, request_of(2, 9, 9))
    assert_compiled()


@pytest.mark.once
def test_a_pools_predictors_serve_threads_with_one_compilation(prefix):
    pool = sot_core.PredictorPool(config_of(prefix), 4, wait=True)

    def serve(number):
        return [ask(pool.retrieve(number), *request_of(1 + n, 9 + number, 20)) for n in range(3)]

    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(serve, range(4)))
    theirs = inference.create_predictor(config_of(prefix))
    for number, each in enumerate(answers):
        assert_same(each, [ask(theirs, *request_of(1 + n, 9 + number, 20)) for n in range(3)])
    assert_compiled()
    with pytest.raises(ValueError, match="has 4 predictors"):
        pool.retrieve(4)


@pytest.mark.once
def test_forked_workers_use_the_weights_that_their_parent_has_packed(prefix, monkeypatch):
    from sot_core.backends.native import frozen

    ours, request = sot_core.create_predictor(config_of(prefix)), request_of(1, 9, 9)
    wanted = ask(inference.create_predictor(config_of(prefix)), *request)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Of forking with threads.
        if not (child := os.fork()):
            try:
                packed = len(frozen._shared)
                assert_same(ask(ours, *request), wanted)
                assert_compiled()
                os._exit(not 0 < packed == len(frozen._shared))
            finally:
                os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.once
def test_handles_and_tensors_behave_as_paddles(prefix):
    ours, (image, gain) = (
        sot_core.create_predictor(config_of(prefix), wait=True),
        request_of(2, 4, 6),
    )
    seen = []
    ours.register_output_hook(lambda op, name, tensor: seen.append(name))
    wanted = ask(ours, image, gain)
    assert seen == ours.get_output_names()
    ours.get_input_handle("image").copy_from_cpu(np.asfortranarray(image))
    shared = paddle.to_tensor(gain)
    ours.get_input_handle("gain").share_external_data(shared.get_tensor())
    ours.run()
    output = ours.get_output_handle(seen[0])
    assert (output.shape(), output.type()) == ([2, 8, 2, 3], inference.DataType.FLOAT32)
    output.copy_to_cpu()[...] = 0
    assert_same(output.copy_to_cpu(), wanted[0])
    tensors = [paddle.to_tensor(gain), paddle.to_tensor(image)]
    tensors[0].name, tensors[1].name = "gain", "image"
    assert_same([each.numpy() for each in ours.run(tensors)], wanted)


@pytest.mark.once
def test_the_callers_modes_do_not_matter_and_are_kept(prefix):
    paddle.enable_static()
    try:
        ours = sot_core.create_predictor(config_of(prefix), wait=True)
        found = ask(ours, *request_of(1, 5, 5))
        assert not paddle.in_dynamic_mode()
    finally:
        paddle.disable_static()
    with paddle.amp.auto_cast(dtype="bfloat16"):
        assert_same(ask(ours, *request_of(1, 5, 5)), found)
    assert paddle.is_grad_enabled()
    assert_compiled()


@pytest.mark.once
def test_its_count_of_threads_holds_during_a_request_only(prefix, monkeypatch):
    from sot_core.inference import threads

    config, counts = config_of(prefix), []
    config.set_cpu_math_library_num_threads(3)
    monkeypatch.setattr(models, "core_count", lambda: 8)
    ours, before = sot_core.create_predictor(config, wait=True), threads._getter()()
    ask(ours, *request_of(1, 5, 5))
    monkeypatch.setattr(
        models.Model, "_unshared", lambda _, x: counts.append(threads._getter()()) or x
    )
    ask(ours, *request_of(1, 5, 5))
    assert (counts, threads._getter()()) == ([3], before)


@pytest.mark.once
def test_a_config_may_ask_for_bfloat16_or_another_device(prefix, monkeypatch):
    config = config_of(prefix)
    config.enable_mkldnn()
    assert not configs.wants_bfloat16(config) and not configs.is_for_paddle(config)
    config.enable_mkldnn_bfloat16()  # Paddle ignores it on a processor without AVX-512.
    chosen = sot_core.create_predictor(config)._model._options.precision
    assert chosen == ("bfloat16" if paddle.base.core.supports_bfloat16() else None)
    config.enable_custom_device("npu", 0)
    monkeypatch.setattr(configs, "paddles_predictor", lambda config: "Paddle's")
    assert sot_core.create_predictor(config) == "Paddle's"


@pytest.mark.once
@pytest.mark.parametrize(
    ("image", "message"),
    [
        (
            noise(1, 4, 8, 8),
            r"image is declared as float32\[\?, 3, \?, \?\], and is \[1, 4, 8, 8\]",
        ),
        (noise(3, 8, 8), "image is declared as"),
        (noise(2, 3, 8, 8).astype("float64"), "image must be float32, not float64"),
        (np.array(["text"]), "image takes an array of numbers"),
    ],
)
def test_a_bad_input_is_named_and_the_next_request_is_served(prefix, image, message):
    ours = sot_core.create_predictor(config_of(prefix), wait=True)
    with pytest.raises((TypeError, ValueError), match=message):
        ask(ours, image, noise(1, 1))
    with pytest.raises(ValueError, match="Its inputs are image, gain"):
        ours.get_input_handle("picture")
    assert_serves(ours, prefix, request_of(1, 8, 8))
    assert_compiled()


@pytest.mark.once
@pytest.mark.parametrize(("declared", "given"), [("int32", "int64"), ("int64", "int32")])
def test_like_paddle_it_takes_either_kind_of_index(tmp_path, declared, given):
    table, ids = nn.Embedding(5, 4), np.array([3, 0, 4], given)
    prefix = save(table, tmp_path / "net", InputSpec([None], declared))
    (found,) = ask(sot_core.create_predictor(config_of(prefix), wait=True), ids)
    np.testing.assert_array_equal(found, table.weight.numpy()[ids])


@pytest.mark.once
def test_like_paddle_it_takes_other_sizes_than_the_declared_ones(tmp_path):
    prefix = save(Applying(paddle.sin), tmp_path / "net", [2, 4])
    ours = sot_core.create_predictor(config_of(prefix), wait=True)
    assert_serves(ours, prefix, *([noise(rows, 4)] for rows in (2, 3, 7, 1)))
    assert_compiled(graphs=2)


@pytest.mark.parametrize("suffix", ["program", ".pdiparams"])
@pytest.mark.parametrize("damage", ["truncated", "empty", "foreign", "longer"])
def test_a_damaged_file_is_refused_by_name(prefix, tmp_path, suffix, damage):
    shutil.copytree(os.path.dirname(prefix), tmp_path / "copy")
    config = config_of(tmp_path / "copy" / "net")
    file = Path(config.prog_file() if suffix == "program" else config.params_file())
    whole = file.read_bytes()
    contents = {
        "truncated": whole[:-40],
        "empty": b"",
        "foreign": b'{"a": 1}',
        "longer": whole + b"!",
    }
    file.write_bytes(contents[damage])
    with pytest.raises(ValueError, match=file.name):
        sot_core.create_predictor(config)


@pytest.mark.once
def test_an_operator_without_a_rule_is_named_once_and_fixes_no_size(tmp_path):
    prefix = save(Applying(lambda x: paddle.digamma(x + 2)), tmp_path / "net", [None, 4])
    with pytest.warns(UserWarning, match="Paddle runs digamma in") as caught:
        ours = sot_core.create_predictor(config_of(prefix), wait=True)
        assert_serves(ours, prefix, *([noise(rows, 4)] for rows in range(1, 6)))
    assert len(caught) == 1
    assert_compiled(graphs=2)


@pytest.mark.once
def test_a_quantised_model_is_left_to_paddle_with_one_warning(tmp_path):
    from paddle.nn.quant.format import LinearDequanter, LinearQuanter

    steps = [kind(1.0, 0.0, quant_axis=-1) for kind in (LinearQuanter, LinearDequanter)]
    prefix = save(nn.Sequential(*steps, nn.Linear(4, 2)), tmp_path / "net", [2, 4])
    with pytest.warns(UserWarning, match="Paddle runs all of .*quantize_linear") as caught:
        assert_serves(sot_core.create_predictor(config_of(prefix)), prefix, [noise(2, 4)])
    assert (len(caught), sot_core.stats().fallbacks) == (1, 1)
    with pytest.raises(sot_core.BreakGraphError, match="quantize_linear"):
        sot_core.create_predictor(config_of(prefix), full_graph=True)


@pytest.mark.once
def test_it_tells_listeners_what_it_does(prefix):
    seen, runs = [], []

    def listener(event):
        seen.append(type(event))
        if isinstance(event, events.Translated):
            event.on_run.append(lambda: runs.append(event.location.filename))

    with sot_core.listen(listener):
        ask(sot_core.create_predictor(config_of(prefix), wait=True), *request_of(1, 5, 5))
    assert seen == [events.Translated, events.Compiled] and runs[0].startswith(prefix)


@pytest.mark.once
def test_memory_stays_flat_over_changing_sizes(prefix):
    def resident_after(requests):
        for number in range(requests):
            ask(ours, *request_of(1, 20 + number % 61, 20 + number % 47))
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    ours = sot_core.create_predictor(config_of(prefix), wait=True)
    before = resident_after(300)
    if "asan" not in os.environ.get("LD_PRELOAD", ""):  # It holds on to what is freed.
        assert resident_after(2000) - before < 4 << 20
    assert_compiled()


@pytest.mark.once
def test_either_format_is_read_in_either_mode_under_the_launcher(prefix, run_script):
    """This process saves PIR, and the other one is in legacy mode."""
    script = f"""
        import numpy as np, paddle, sys
        from paddle.inference import Config, PredictorPool, create_predictor
        from paddle.static import InputSpec

        config = Config({prefix!r} + ".json", {prefix!r} + ".pdiparams")
        inputs = [paddle.ones([1, 3, 8, 8]), paddle.ones([1, 1])]
        sot_core = sys.modules["sot_core"]
        wanted = sot_core.load_model({prefix!r})(*inputs)[0].numpy()
        for predictor in create_predictor(config), PredictorPool(config, 2).retrieve(1):
            sot_core.wait_until_compiled()
            np.testing.assert_allclose(predictor.run(inputs)[0].numpy(), wanted, 1e-4, 1e-5)
        print(sot_core.stats().graphs, sot_core.stats().native_ops > 0)
        paddle.jit.save(paddle.nn.Linear(4, 3), "old", [InputSpec([None, 4])])
    """
    done = run_script(script, "-m", "sot_core", "--all", FLAGS_enable_pir_api="0")
    assert done.stdout.split() == ["3", "True"], done.stderr
    old, x = str(Path(done.args[-1]).with_name("old")), noise(5, 4)
    assert_serves(sot_core.create_predictor(config_of(old), wait=True), old, [x])
    fast = sot_core.symbolic_translate(sot_core.load_model(old), wait=True)
    assert_same(
        [fast(paddle.to_tensor(x)).numpy()], ask(inference.create_predictor(config_of(old)), x)
    )
    assert_compiled(graphs=2)
