"""Loops that a tensor ends, under ``paddle.jit.marker.capture_control_flow``."""

import runpy
import signal

import numpy as np
import paddle
import pytest

import sot_core
from sot_compiler.toolchain import targets

marked = getattr(getattr(paddle.jit, "marker", None), "capture_control_flow", None)
if marked is None:
    pytest.skip("this Paddle has no such marker", allow_module_level=True)
pytestmark = pytest.mark.usefixtures("fresh_translator")

STARTS = (9.0, 3000.0, 0.01, -70.0, 1.5)


def compare(function, **options):
    fast = sot_core.symbolic_translate(marked(function), wait=True, **options)
    for start in STARTS:
        x = paddle.to_tensor([start, start / 2, start / 3])
        found, wanted = (paddle.utils.flatten(run(x)) for run in (fast, function))
        assert [each is x for each in found] == [each is x for each in wanted]
        for ours, eagers in zip(found, wanted):
            assert type(ours) is type(eagers) and np.shape(ours) == np.shape(eagers)
            np.testing.assert_allclose(np.array(ours), np.array(eagers), rtol=1e-5, atol=1e-6)
    return sot_core.stats()


def halves(x):
    while x.abs().sum() > 1:
        x = x / 2
    return x


def decodes(state):
    states = [state]
    while state.abs().max() > 0.05:
        state = state * 0.5 + 0.01 * paddle.tanh(state)
        states.append(state)
    result = paddle.stack(states)
    if result.sum() < 0:
        result = -result
    return result


def counts(x):
    rounds, y = 0, x * 1
    while rounds < 6 and y.abs().max() > 1:
        y, rounds = y / 3 + rounds * 0.01, rounds + 1
    return y * rounds


def breaks_out(x):
    parts = []
    while True:
        x = x / 2
        parts.append(x * 2)
        if x.abs().max() < 1:
            break
        x = x + parts[-1] * 0.1 / len(parts)
    return paddle.concat(parts), paddle.stack(parts, axis=1)


def generates(x):
    tokens = x[:1] * 0
    for step in range(20):
        tokens = paddle.concat([tokens, tokens[-1:] + step])
        if tokens.sum() > x.sum():
            break
    return tokens


def skips(x):
    y, kept = x * 1, [x]
    while y.abs().sum() > 1:
        y = y * -0.5
        if y.sum() < 0:
            continue
        kept.append(y)
    return paddle.stack(kept)


def nests(x):
    y, total = x.abs(), x * 0
    while y.sum() > 1:
        z = y * 1
        while z.max() > 2:
            z = z.sqrt()
        y, total = y / 4, total + z
    return total


def shrinks(x):
    y = x.abs()
    while y.sum() > 1:
        y = y[y > 0.9] / 2
    return y + 1


def adds_its_counter_to_integers(x):
    y = x.astype("int64")
    for turn in range(9):
        if y.abs().sum() < 9:
            break
        y = y // 8 + turn
    return y * 1


WHOLE = [
    halves,
    decodes,
    counts,
    adds_its_counter_to_integers,
    breaks_out,
    generates,
    skips,
    nests,
    shrinks,
]


@pytest.mark.parametrize("function", WHOLE)
def test_a_loop_is_compiled_whole(function):
    stats = compare(function, full_graph=True)
    assert (stats.translations, stats.demotions, stats.native_ops) == (1, 0, stats.ops)


def returns_its_count(x):
    y, rounds = x * 1, 0
    while y.abs().sum() > 1:
        y, rounds = y / 2, rounds + 1
    return y, rounds


def returns_its_list(x):
    parts = [x * 1]
    while parts[-1].abs().sum() > 1:
        parts.append(parts[-1] / 2)
    return parts


def shares_its_list(x):
    parts = other = [y := x * 1]
    while y.abs().sum() > 1:
        parts.append(y := y / 2)
    return paddle.stack(other)


def changes_a_float(x):
    y, rate = x * 1, 0.5
    while y.abs().sum() > 1:
        y, rate = y * rate, rate * 0.9
    return y


def changes_an_item(x):
    parts = [y := x * 1]
    while y.abs().sum() > 1:
        y = y / 2
        parts.append(y)
    y[0] = 7
    return paddle.stack(parts)


@pytest.mark.once
@pytest.mark.parametrize(
    "function",
    [returns_its_count, returns_its_list, shares_its_list, changes_a_float, changes_an_item],
)
def test_a_loop_that_python_has_to_follow_breaks_the_graph(function):
    stats = compare(function)
    assert stats.breaks and not stats.fallbacks


@marked
def never_ends(x):
    y = x * 1
    while y.sum() > 0:
        y = y.tanh() + 1
    return y


@pytest.mark.once
def test_a_signal_interrupts_a_compiled_loop():
    def ring(*_):
        raise TimeoutError

    fast = sot_core.symbolic_translate(never_ends, wait=True, full_graph=True)
    fast(-paddle.ones([3]))
    assert sot_core.stats().native_ops == sot_core.stats().ops
    previous = signal.signal(signal.SIGALRM, ring)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(TimeoutError):
            fast(paddle.ones([3]))
    finally:
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.once
def test_a_bundle_has_the_loop_and_may_limit_its_rounds(tmp_path):
    save_native = pytest.importorskip("sot_export").save_native
    own = [targets.supported()[0].name]
    folder = save_native(
        marked(decodes), [paddle.ones([3])], tmp_path / "b", dynamic_axes={0: [0]}, targets=own
    )
    load = runpy.run_path(str(folder / "model.py"))["load"]
    for x in (paddle.full([2], -40.0), paddle.full([1], 0.01)):
        np.testing.assert_allclose(load()(x.numpy())[0], decodes(x).numpy(), rtol=1e-5)
    limited = load(max_rounds=20)
    with pytest.raises(RuntimeError, match="20 rounds"):
        limited(np.array([np.inf], "f"))
    assert limited(np.ones(1, "f"))[0].shape == (6, 1)


@pytest.mark.once
def test_frozen_weights_serve_a_loop_and_a_branch_and_follow_a_write():
    layer = paddle.nn.Linear(32, 32)

    def settles(x):
        while x.abs().max() > 1:
            x = layer(x) / 4
        if x.sum() > 0:
            return layer(x)
        return layer(-x)

    fast = sot_core.symbolic_translate(marked(settles), wait=True, freeze=True, full_graph=True)
    with paddle.no_grad():
        for start in STARTS:
            x = paddle.full([4, 32], start)
            np.testing.assert_allclose(fast(x), settles(x), rtol=1e-3, atol=1e-5)
            layer.weight.scale_(0.9)
    assert sot_core.stats().native_ops > 8 and not sot_core.stats().demotions
