"""What inference says of a call: shapes, flags, aliasing, effects and reasons to break."""

import signal
import warnings

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from sot_compiler.ir.symbols import Symbol, evaluate, hint, recording
from sot_core import BreakGraphError, reasons
from sot_core.ops import signatures
from sot_core.ops.shapes import Contents, infer, observing, operator_name
from sot_core.sir.graph import Meta, Value

T = paddle.Tensor
N = Symbol("n", 6, minimum=2)


@pytest.fixture(autouse=True)
def assumed():
    with recording() as assumptions:
        yield assumptions


def tensor(*shape, dtype="float32", trained=False):
    return Value(Meta(shape, dtype, not trained))


def call(function, *args, grad_enabled=True, contents=None, **kwargs):
    name = operator_name(function)
    contents = contents or Contents(ones)
    statement = infer(name, function, args, kwargs, grad_enabled=grad_enabled, contents=contents)
    contents.note(statement)
    return statement


def ones(value):
    shape = [hint(size) for size in value.meta.shape]
    return paddle.eye(*shape) if len(shape) == 2 else paddle.ones(shape, value.meta.dtype)


def holds_for(assumed, **symbols):
    return all(evaluate(condition, symbols) for condition in assumed.values())


@pytest.mark.parametrize(
    ("function", "args", "at_40"),
    [
        (T.__add__, (tensor(N, 1), tensor(3)), (40, 3)),
        (paddle.reshape, (tensor(N, 6), [-1, 2]), (120, 2)),
        (paddle.concat, ([tensor(N), tensor(1)],), (41,)),
        (T.__getitem__, (tensor(N), slice(1, None, 2)), (20,)),
        (F.conv2d, (tensor(1, 2, N, 9), tensor(4, 2, 3, 3), None, 2), (1, 4, 19, 4)),
        (F.interpolate, (tensor(1, 2, N, N), None, 2.0), (1, 2, 80, 80)),
        (paddle.arange, (N + 1,), (41,)),
        (paddle.argsort, (tensor(N, 3),), (40, 3)),
        (paddle.diagonal, (tensor(N, N),), (40,)),
        (paddle.fft.rfft, (tensor(2, N),), (2, 21)),
        (paddle.fft.irfft2, (tensor(N, N, dtype="complex64"),), (40, 78)),
        (paddle.signal.stft, (tensor(2, N * 8), 16), (2, 9, 81)),
        (paddle.signal.frame, (tensor(N * 8), 16, 4), (16, 77)),
        (paddle.unfold, (tensor(N, 2), 0, 3, 2), (19, 2, 3)),
        (F.unfold, (tensor(1, 1, N * 2, 9), 9), (1, 81, 72)),
        (F.adaptive_max_pool2d, (tensor(1, 2, N, N), 1), (1, 2, 1, 1)),
        (paddle.arange, (0.0, N), (40,)),
        (paddle.clone, (tensor(N, dtype="float16"),), (40,)),
    ],
)
def test_sizes_stay_symbolic(function, args, at_40, assumed):
    shape = call(function, *args).result.meta.shape
    assert tuple(evaluate(size, {"n": 40}) for size in shape) == at_40
    assert holds_for(assumed, n=40)


def test_a_float_argument_stays_symbolic(assumed):
    rate = Symbol("rate", 0.1)
    assert call(T.__mul__, tensor(3), rate).args[1] is rate
    assert holds_for(assumed, rate=0.7)


def test_a_clamped_slice_is_assumed_to_stay_clamped(assumed):
    assert call(T.__getitem__, tensor(N), slice(8)).result.meta.shape[0] is N
    assert holds_for(assumed, n=7) and not holds_for(assumed, n=9)


def test_an_operator_without_a_rule_has_its_sizes_made_constant(assumed):
    assert call(paddle.diagflat, tensor(N)).result.meta.shape == (6, 6)
    assert not holds_for(assumed, n=7)


def test_large_calls_are_observed_in_miniature_and_once(monkeypatch):
    probed, probe = [], observing.probe

    def spy(statement, *args, **kwargs):
        probed.extend(size for value in statement.inputs for size in value.meta.shape)
        return probe(statement, *args, **kwargs)

    monkeypatch.setattr(observing, "probe", spy)
    monkeypatch.setattr(signatures, "_remembered", {})
    for rows in (1 << 20, 1 << 21):
        result = call(paddle.matmul, tensor(rows, 4096), tensor(4096, 50000, trained=True)).result
        assert result.meta == Meta((rows, 50000), "float32", stop_gradient=False)
    assert len(probed) == 4 and max(probed) < 16


def test_the_default_dtype_is_part_of_the_signature():
    assert call(paddle.ones, [2]).result.meta.dtype == "float32"
    paddle.set_default_dtype("float64")
    try:
        assert call(paddle.ones, [2]).result.meta.dtype == "float64"
    finally:
        paddle.set_default_dtype("float32")


def test_gradient_flags_follow_the_operator_and_the_mode():
    x = tensor(3, trained=True)
    assert not call(paddle.exp, x).result.meta.stop_gradient
    assert call(paddle.exp, x, grad_enabled=False).result.meta.stop_gradient
    assert call(paddle.argmax, x).result.meta.stop_gradient


def test_views_share_storage_and_some_calls_return_their_argument():
    x = tensor(300, 400)
    assert call(paddle.transpose, x, [1, 0]).result.base is x
    assert call(paddle.exp, x).result.base is None
    assert not call(paddle.reshape, x, [400, 300]).returns_argument
    unchanged = call(F.dropout, x, 0.0)
    assert unchanged.returns_argument == {unchanged.result: x}


def test_writes_are_found():
    x, mean, variance = tensor(N, 3), tensor(3), tensor(3)
    assert call(T.add_, x, mean).mutates == (x,)
    assert call(F.batch_norm, x, mean, variance, training=True).mutates == (mean, variance)
    assert call(F.batch_norm, x, mean, variance).mutates == ()
    ((old, new),) = call(T.unsqueeze_, x, 0).updates
    assert old is x and new.meta.shape == (1, N, 3)


def test_random_operators_are_found_and_leave_the_generator_alone():
    paddle.seed(3)
    expected = paddle.rand([2]).tolist()
    paddle.seed(3)
    assert call(F.dropout, tensor(7, 11), 0.3).is_random
    assert call(paddle.poisson, tensor(7, 11)).is_random
    assert not call(F.dropout, tensor(7, 11), 0.3, training=False).is_random
    assert paddle.rand([2]).tolist() == expected


def test_only_what_can_raise_is_fallible():
    i = tensor(4, dtype="int64")
    assert call(paddle.gather, tensor(9), i).is_fallible
    assert call(T.__floordiv__, i, i).is_fallible
    assert call(paddle.linalg.cholesky, tensor(3, 3)).is_fallible
    assert not call(T.__floordiv__, i, 2).is_fallible
    assert not call(T.__getitem__, tensor(N), [0, -2]).is_fallible
    assert not call(F.interpolate, tensor(1, 1, 4, 4), [5, 7]).is_fallible


def test_a_call_that_warns_is_opaque():
    logits, labels = tensor(2, 3), tensor(2, 1, dtype="int64")
    contents = Contents(lambda value: paddle.zeros(value.meta.shape, value.meta.dtype))
    assert call(F.softmax_with_cross_entropy, logits, labels, contents=contents).is_opaque


@pytest.mark.parametrize(
    ("function", "args", "reason"),
    [
        (F.softmax, (tensor(2, 3), tensor(dtype="int64")), reasons.InferMetaBreak),
        (paddle.matmul, (tensor(2, 3), tensor(N, 2)), reasons.InferMetaBreak),
        (paddle.nonzero, (tensor(3),), reasons.DataDependencyDynamicShapeBreak),
        (paddle.unique, (tensor(3),), reasons.DataDependencyDynamicShapeBreak),
        (paddle.zeros, (tensor(2, dtype="int64"),), reasons.DataDependencyDynamicShapeBreak),
        (paddle.topk, (tensor(9), tensor(dtype="int64")), reasons.DataDependencyDynamicShapeBreak),
        (
            paddle.diagflat,
            (tensor(3), tensor(dtype="int64")),
            reasons.DataDependencyDynamicShapeBreak,
        ),
        (
            T.__getitem__,
            (tensor(3), tensor(3, dtype="bool")),
            reasons.DataDependencyDynamicShapeBreak,
        ),
    ],
)
def test_breaks_name_their_reason(function, args, reason):
    with pytest.raises(BreakGraphError) as raised:
        call(function, *args)
    assert type(raised.value.reason) is reason


def test_a_known_tensor_of_sizes_is_replaced_by_them(assumed):
    contents = Contents()
    sizes = call(paddle.shape, tensor(3, 2 * N), contents=contents).result
    divisors = call(paddle.to_tensor, [1, 2], contents=contents).result
    sizes = call(T.__floordiv__, sizes, divisors, contents=contents).result
    statement = call(paddle.reshape, tensor(N, 3), sizes, contents=contents)
    assert statement.args[1] == [3, N] and statement.result.meta.shape == (3, N)
    assert holds_for(assumed, n=40)


def test_only_paddles_tensor_operators_have_a_name():
    assert operator_name(paddle.sin) == "paddle.sin"
    assert [operator_name(f) for f in (paddle.seed, paddle.save, T.item, len, np.sin)] == [None] * 5


@pytest.mark.parametrize("ignored", [0, 1])
def test_nll_loss_is_never_probed_with_labels_that_it_ignores(ignored):
    """Paddle would write past the end of its result."""
    labels = []

    def spy(x, label, **options):
        labels.extend(label.tolist())
        return F.nll_loss(x, label)

    args = tensor(6, 3), tensor(6, dtype="int64")
    infer(operator_name(F.nll_loss), spy, args, {"ignore_index": ignored}, grad_enabled=True)
    assert labels and ignored not in labels


@pytest.mark.parametrize("scale", [1.3, 0.29, 0.7, 1.1, 2.3, 1 / 3, 0.8])
def test_a_fractional_scale_keeps_a_size_symbolic_and_rounds_as_paddle_does(scale):
    variants = []
    for n in range(8, 330):
        size = next((s for s, assumed in variants if holds_for(assumed, n=n)), None)
        if size is None:
            with recording() as assumed:
                image = tensor(1, 1, 1, Symbol("n", n, minimum=2))
                size = call(F.interpolate, image, None, [1.0, scale]).result.meta.shape[3]
            variants.append((size, assumed))
        wanted = F.interpolate(paddle.ones([1, 1, 1, n]), None, [1.0, scale]).shape[3]
        assert evaluate(size, {"n": n}) == wanted, n
    assert len(variants) < 12


@pytest.mark.parametrize(
    ("apply", "traced", "valid", "invalid"),
    [
        (lambda k: call(F.celu, tensor(3), k), 0.3, [0.01, 7.0], [0.0]),
        (lambda k: call(F.softshrink, tensor(3), k), 0.3, [0.0, 50.0], [-1.0]),
        (lambda k: call(F.softshrink, tensor(3), k), 2, [9], [-1]),
        (lambda k: call(F.selu, tensor(3), k), 1.5, [1.01, 9.0], [1.0, 0.5]),
        (lambda k: call(F.layer_norm, tensor(2, 3), [3], epsilon=k), 1e-5, [1e-12], [-1.0]),
        (lambda k: call(F.dropout, tensor(3), k), 0.1, [0.01, 0.9], [-0.1, 1.5]),
        (lambda k: call(F.embedding, tensor(2, dtype="int64"), tensor(5, 2), k), 2, [4], [5]),
    ],
)
def test_a_symbol_is_guarded_to_values_that_paddle_accepts(apply, traced, valid, invalid, assumed):
    apply(Symbol("k", traced))
    assert all(holds_for(assumed, k=k) for k in valid)
    assert not any(holds_for(assumed, k=k) for k in invalid)


def test_an_operator_without_a_rule_sees_only_the_programs_values():
    x, pivots, seen = tensor(2), tensor(2, dtype="int32"), []
    real = {x: paddle.to_tensor([3.0, 4.0]), pivots: paddle.to_tensor([2, 1], "int32")}
    contents = Contents(real.get)
    doubled = call(T.__mul__, x, 2, contents=contents).result
    call(T.add_, x, x, contents=contents)

    def spy(*tensors):
        seen.append([each.tolist() for each in tensors])
        return tensors[0] + 1

    infer(
        "paddle.linalg.lu_solve",
        spy,
        (doubled, x, pivots),
        {},
        grad_enabled=True,
        contents=contents,
    )
    assert seen == [[[6.0, 8.0], [6.0, 8.0], [2, 1]]]
    assert real[x].tolist() == [3.0, 4.0]


def test_without_the_programs_values_such_an_operator_breaks_the_graph():
    with pytest.raises(BreakGraphError, match="real operands"):
        infer("paddle.unheard_of", pytest.fail, (tensor(9),), {}, grad_enabled=True)


@pytest.mark.parametrize("raised", [TimeoutError, TypeError, ValueError])
def test_an_exception_from_a_signal_handler_is_not_taken_for_paddles(raised):
    def handler(number, frame):
        raise raised("from the handler")

    def interrupted(x):
        signal.raise_signal(signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(raised, match="from the handler"):
            infer("paddle.sin", interrupted, (tensor(3),), {}, grad_enabled=True)
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_a_warning_that_comes_only_once_does_not_keep_a_call_replayed():
    pending = ["see the guide"]

    def nagging(x):
        if pending:
            warnings.warn(pending.pop(), stacklevel=1)
        return x.sin()

    assert not infer("paddle.sin", nagging, (tensor(3),), {}, grad_enabled=True).is_opaque
