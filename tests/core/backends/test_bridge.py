"""The bridge to Paddle: its probe, its route through Python, signals, threads and memory."""

import hashlib
import signal
import threading

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import sot_core
from sot_core.backends import interpreter
from sot_core.backends.bridge import autograd, probe, tensors
from sot_core.backends.native import checking, runs

pytestmark = pytest.mark.usefixtures("fresh_translator")


def native(function):
    return sot_core.symbolic_translate(function, wait=True)


def trained(*shape):
    array = np.random.default_rng(sum(shape)).standard_normal(shape).astype("float32")
    return paddle.to_tensor(array, stop_gradient=False)


def test_this_build_of_paddle_passes_the_probe():
    assert probe.connect() == {"tensors", "nodes"}


def test_what_only_looks_like_a_pointer_is_not_followed():
    assert tensors._is_readable(id(tensors))
    assert not any(map(tensors._is_readable, [0, 64, 1 << 62]))


def test_what_memory_held_before_does_not_mislead_the_search_for_a_nodes_fields():
    generator, layout = np.random.default_rng(0), autograd.find_layout()
    for _ in range(200):
        litter = [generator.integers(0, 40, size) for size in generator.integers(130, 420, 10)]
        del litter
        assert autograd.find_layout() == layout


def test_a_build_that_crashes_the_probe_trains_through_python(run_script, tmp_path):
    source = """
        import ctypes, os, numpy as np, paddle, pytest, sot_core
        from sot_core.backends.bridge import probe, tensors
        sound, tensors.find_layout = tensors.find_layout, lambda: ctypes.string_at(0)
        assert not probe.connect()

        def observe(jit):
            paddle.seed(0)
            model = paddle.nn.Sequential(paddle.nn.Linear(4, 4), paddle.nn.Tanh())
            x = paddle.randn([4, 3]).T
            x.stop_gradient = False
            y = jit(model)(x)
            y.register_hook(lambda g: g * 3)
            y.sum().backward()
            (slope,) = paddle.grad(jit(model)(x), model[0].bias)
            return y, [y, x.grad, model[0].weight.grad, slope]

        with pytest.warns(UserWarning, match="in Python.*second backward pass"):
            y, found = observe(lambda f: sot_core.symbolic_translate(f, wait=True))
        for ours, eagers in zip(found, observe(lambda f: f)[1]):
            np.testing.assert_allclose(ours, eagers, atol=1e-5)
        with pytest.raises(Exception, match="twice"):
            y.sum().backward()
        assert sot_core.stats().native_ops == 2 and not sot_core.stats().demotions

        tensors.find_layout = sound
        assert len(probe._layouts()) == 2, "a failure is not remembered"
        os.fork = None
        assert len(probe._layouts()) == 2, "a pass is"
    """
    done = run_script(source, SOT_CACHE_DIR=str(tmp_path / "cache"))
    assert done.returncode == 0, done.stderr


@pytest.mark.once
class TestBackwardCheck:
    @pytest.fixture(autouse=True)
    def cold(self, monkeypatch, tmp_path):
        monkeypatch.setenv("SOT_CACHE_DIR", str(tmp_path))

    def test_it_waits_for_the_programs_own_backward_pass(self, monkeypatch):
        passes, backward = [], paddle.autograd.backward
        monkeypatch.setattr(
            paddle.autograd, "backward", lambda *a: passes.append(0) or backward(*a)
        )
        fast = native(lambda x: x.sin() * 2)
        outputs = [fast(trained(5)) for _ in range(3)]
        assert sot_core.stats().native_ops == 2 and not passes
        outputs[0].backward()
        checked = len(passes)
        outputs[1].backward()
        assert len(passes) == checked > 0

    def test_a_wrong_gradient_is_never_handed_out(self, monkeypatch):
        def doubling(loaded, name, *rest):
            run = program(loaded, name, *rest)
            return run if name == "forward" else lambda *args: [each * 2 for each in run(*args)]

        def gradient(jit):
            paddle.seed(0)
            output = jit(lambda x: F.dropout(x.sin()))(x := trained(50))
            paddle.rand([3])
            output.backward()
            return np.append(x.grad, paddle.rand([3]))

        program = runs.program
        monkeypatch.setattr(runs, "program", doubling)
        with pytest.warns(UserWarning, match="gradient of x differs"):
            np.testing.assert_allclose(gradient(native), gradient(lambda f: f))
        assert sot_core.stats().demotions == 1


def test_higher_gradients_from_outside_are_compiled(monkeypatch):
    def observe(jit):
        paddle.seed(0)
        model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
        x, t = trained(5, 1), trained(5, 1)
        u = jit(lambda x, t: model(paddle.concat([x, t * 2], 1)))(x, t)
        (slope,) = paddle.grad(u, x, create_graph=True)
        (curvature,) = paddle.grad(slope, x, create_graph=True)
        (curvature.square().sum() + u.sum()).backward()
        return slope, curvature, t.grad, model[0].weight.grad

    observe(native)
    monkeypatch.setattr(interpreter, "evaluate", None)
    monkeypatch.setattr(checking.Comparison, "__call__", None)
    for ours, eagers in zip(observe(native), observe(lambda f: f)):
        np.testing.assert_allclose(ours, eagers, rtol=1e-3, atol=1e-5)
    assert sot_core.stats().native_ops and not sot_core.stats().demotions


@pytest.fixture
def deadline():
    """Has a handler raise after so many seconds of this process's own time."""

    def expire(*arguments):
        raise TimeoutError("deadline")

    before = signal.signal(signal.SIGPROF, expire)
    yield lambda seconds: signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_PROF, 0)
    signal.signal(signal.SIGPROF, before)


@pytest.mark.once
def test_a_signal_stops_a_long_call_before_it_changes_anything(deadline):
    def step(x, mean, variance):
        for _ in range(60):
            x = (x @ weight).tanh()
        return F.batch_norm(x, mean, variance, weight[0], weight[1], training=True)

    weight, fast = paddle.rand([512, 512]), native(step)
    for rows in (3, 4):
        fast(paddle.rand([rows, 512]), paddle.zeros([512]), paddle.ones([512]))
    x, mean = paddle.rand([4096, 512]), paddle.zeros([512])
    with pytest.raises(TimeoutError):
        deadline(0.02)
        fast(x, mean, paddle.ones([512]))
    assert not mean.numpy().any() and sot_core.stats().native_ops > 120


def test_a_signal_in_a_compiled_backward_pass_reaches_the_program_as_it_is(monkeypatch, deadline):
    x, gradients, raised = trained(5), runs._Tape.gradients, []

    def interrupted(*args, **kwargs):
        if not raised:
            raised.append(True)
            signal.raise_signal(signal.SIGPROF)
        return gradients(*args, **kwargs)

    output = native(lambda x: x * x)(x)
    monkeypatch.setattr(runs._Tape, "gradients", interrupted)
    with pytest.raises(TimeoutError):
        output.backward()
        for _ in range(1000):
            pass
    np.testing.assert_allclose(x.grad, 2 * x)
    assert sot_core.stats().native_ops == 1 and not sot_core.stats().demotions


@pytest.mark.once
def test_storage_outlives_a_swap_in_the_middle_of_a_call(run_script):
    source = """
        import signal, numpy as np, paddle, sot_core
        def function(x, late):
            for _ in range(40):
                x = (x @ square).tanh()
            return x @ late
        square, late, swaps = paddle.rand([512, 512]), paddle.ones([512, 20_000]), []
        def swap(*arguments):
            late.data = paddle.full([512, 20_000], 2.0)
            swaps.append(0)
        fast = sot_core.symbolic_translate(function, wait=True)
        for rows in (3, 4):
            fast(paddle.ones([rows, 512]), late)
        x = paddle.ones([1024, 512])
        fast(x, late)
        signal.signal(signal.SIGPROF, swap)
        signal.setitimer(signal.ITIMER_PROF, 0.02)
        # The old weights or the new, but never what the allocator has made of the old.
        assert np.unique(fast(x, late).numpy().round()).tolist() in ([512], [1024])
        assert swaps and sot_core.stats().native_ops > 80
    """
    done = run_script(source)
    assert done.returncode == 0, done.stderr


@pytest.mark.once
def test_threads_never_share_a_dropout_mask():
    fast, x, masks = native(lambda x: F.dropout(x) * 2), paddle.ones([512, 512]), []
    fast(x)
    sot_core.wait_until_compiled()

    def draw():
        masks.extend(hashlib.md5(fast(x).numpy()).digest() for _ in range(25))

    threads = [threading.Thread(target=draw) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(set(masks)) == 100 and sot_core.stats().native_ops == 2
