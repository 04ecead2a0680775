"""What a program can see of compiled graphs is what it sees of eager."""

import copy
import os
import signal
import threading
import types
import uuid
import warnings

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import sot_core
from sot_compiler import compiler
from sot_compiler.codegen import expressions
from sot_compiler.views import Home
from sot_core import events
from sot_core.backends.bridge import probe
from sot_core.backends.native import forget_pending
from sot_core.sir.graph import leaves


@pytest.fixture(autouse=True)
def compiled_events():
    sot_core.reset()
    forget_pending()
    seen = []

    def keep(event):
        if isinstance(event, events.Compiled):
            seen.append(event)

    with sot_core.min_graph_size_guard(0), events.listen(keep):
        yield seen


def native(function, **options):
    return sot_core.symbolic_translate(function, backend="native", wait=True, **options)


def noise(*shape, trains=False):
    array = np.random.default_rng(sum(shape)).standard_normal(shape).astype("float32")
    return paddle.to_tensor(array, stop_gradient=not trains)


def agrees(scenario):
    """``scenario(jit)`` observes the same with compiled code as without."""
    observed = []
    for jit in (lambda function, **options: function, native):
        paddle.seed(0)
        observed.append(list(leaves(scenario(jit))))
    assert sot_core.stats().native_ops > 0
    assert sot_core.stats().demotions == 0
    assert len(observed[0]) == len(observed[1])
    for wanted, found in zip(*observed):
        if isinstance(wanted, paddle.Tensor):
            assert (found.dtype, found.stop_gradient) == (wanted.dtype, wanted.stop_gradient)
            np.testing.assert_allclose(found.numpy(), wanted.numpy(), rtol=2e-4, atol=2e-5)
        else:
            assert found == wanted


def raised(function, *args):
    try:
        function(*args)
    except Exception as error:
        return type(error)
    raise AssertionError("nothing was raised")


# These two run in every configuration, since they rest on the layout of Paddle's objects.


def test_a_matcher_tells_tensors_apart():
    matches = probe.matcher([2, None], "float32", True)
    assert matches(noise(2, 3)) and matches(noise(5, 2).T)
    others = noise(3, 3), noise(2), noise(2, 3, trains=True), noise(2, 3).astype("float64")
    assert not any(map(matches, (*others, paddle.Tensor(), None, [[1.0], [2.0]])))


def test_a_retained_graph_runs_backward_again_and_a_released_one_does_not():
    def scenario(jit):
        x = noise(5, trains=True)
        loss = jit(lambda x: (x * x * x).sum())(x)
        loss.backward(retain_graph=True)
        between = paddle.grad(loss, x, retain_graph=True)
        loss.backward()
        return between, x.grad, raised(loss.backward)

    agrees(scenario)


@pytest.mark.once
class TestStorage:
    def test_strided_inputs(self):
        def scenario(jit):
            f, base = jit(lambda x: (x * x).sum(0)), noise(6, 6)
            return [f(x) for x in (noise(3, 3), noise(3, 3).T, base[::2, 1::2], base[2:5, 3:])]

        agrees(scenario)

    def test_returned_views_share_storage_and_other_outputs_do_not(self):
        def function(x):
            y = x * x
            return y, y[0], y.T, x[1], x * x

        def scenario(jit):
            x = noise(3, 3)
            outputs = jit(function)(x)
            outputs[0][0, 1] = x[1, 1] = 9
            return outputs, outputs[2].is_contiguous()

        agrees(scenario)

    def test_a_write_to_a_temporary_is_compiled(self, compiled_events):
        def function(x):
            y = x * x
            y[0] = 2
            return y.add_(x) * x

        agrees(lambda jit: jit(function)(noise(3, 3)))
        assert not compiled_events[0].replayed

    def test_a_write_is_seen_through_views_and_by_the_caller(self, compiled_events):
        def function(x):
            y = x * x
            column = y[:, 1]
            y.add_(x)
            x.add_(y)
            return column * column

        agrees(lambda jit: (jit(function)(x := noise(3, 3)), x))
        replayed = compiled_events[0].replayed
        assert any("add_" in each.name and "changes" in why for each, why in replayed.items())

    def test_batch_norm_statistics_are_written_once_for_each_call(self, compiled_events):
        def scenario(jit):
            norm = nn.BatchNorm1D(3, momentum=0.5)
            f = jit(lambda x: norm(x * x))
            return [f(noise(size, 3) + 1) for size in (8, 8, 8)], norm._mean, norm._variance

        agrees(scenario)
        assert not compiled_events[0].replayed


@pytest.mark.once
class TestAutograd:
    def test_outputs_of_one_trunk_run_backward_separately(self):
        def function(x, a, b):
            trunk = x * x
            return (trunk * a).sum(), (trunk * b).sum()

        def scenario(jit):
            x, a, b = noise(4), noise(4, trains=True), noise(4, trains=True)
            first, second = jit(function)(x, a, b)
            first.backward()
            untouched = b.grad
            second.backward()
            return untouched, a.grad, b.grad

        agrees(scenario)

    def test_a_hook_on_an_output_that_feeds_another(self):
        def function(x):
            hidden = x * x
            return hidden, (hidden * hidden).sum()

        def scenario(jit):
            hidden, loss = jit(function)(x := noise(4, trains=True))
            slope = paddle.grad(loss, hidden, retain_graph=True)
            hidden.register_hook(lambda grad: grad * 10)
            loss.backward()
            return slope, x.grad

        agrees(scenario)

    def test_higher_derivatives(self):
        def scenario(jit):
            layer, x = nn.Linear(3, 3), noise(4, 3, trains=True)
            y = jit(lambda x: layer(x).tanh())(x)
            (first,) = paddle.grad(y, x, create_graph=True)
            (second,) = paddle.grad(first, x, create_graph=True)
            (second * second).sum().backward()
            return first, second, layer.weight.grad

        agrees(scenario)

    def test_a_result_that_the_backward_pass_reads_too(self):
        def function(x, weight):
            hidden = F.relu(x @ weight)
            return hidden.detach(), hidden @ weight

        def scenario(jit):
            x, weight = noise(8, 32, trains=True), noise(32, 32, trains=True)
            hidden, y = jit(function)(x, weight)
            y.mean().backward()
            return hidden, x.grad, weight.grad

        agrees(scenario)

    def test_a_gradient_penalty_through_a_convolution(self):
        def scenario(jit):
            layer, x = nn.Conv2D(2, 4, 3, 2, 1), noise(2, 2, 7, 6, trains=True)
            y = jit(lambda x: layer(x).tanh())(x)
            (slope,) = paddle.grad(y, x, create_graph=True)
            (slope * slope).sum().backward()
            return slope, layer.weight.grad

        agrees(scenario)

    def test_a_buffer_may_change_before_backward_if_only_copies_were_saved(self):
        class Contrastive(nn.Layer):
            def __init__(self):
                super().__init__()
                self.register_buffer("queue", noise(4, 4))

            def forward(self, x):
                return (x @ self.queue.clone().detach() * self.queue.exp()).sum()

        def scenario(jit):
            layer, x = Contrastive(), noise(4, 4, trains=True)
            loss = jit(layer)(x)
            layer.queue[0] = 5
            loss.backward()
            return x.grad

        agrees(scenario)

    def test_changing_what_backward_reads_is_an_error(self):
        x, factor = noise(4, trains=True), noise(4)
        loss = native(lambda x, factor: (x * factor).sum())(x, factor)
        factor.add_(factor)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.once
class TestCalls:
    def test_an_unused_lookup_out_of_range_raises_as_in_eager(self):
        def function(table, index):
            F.embedding(index, table)
            return table * table

        def scenario(jit):
            f, table = jit(function), noise(4, 3)
            return f(table, paddle.to_tensor([3])), raised(f, table, paddle.to_tensor([4]))

        agrees(scenario)

    def test_dropout_draws_what_eager_draws(self):
        def scenario(jit):
            f, x = jit(lambda x: F.dropout(x * x) + F.dropout(x)), noise(40, trains=True)
            results = [f(x) for _ in range(3)]
            results[-1].sum().backward()
            return results, x.grad, paddle.rand([2])

        agrees(scenario)

    @pytest.mark.parametrize(
        "masked",
        [
            lambda scores, hidden: scores / 4 + hidden.astype("float32") * -1e4,
            lambda scores, hidden: (0.25 * scores).masked_fill(hidden, -float("inf")),
        ],
    )
    def test_attention_written_by_hand_becomes_one_kernel(self, masked, compiled_events):
        def function(q, k, v, hidden):
            return F.softmax(masked(q * 0.5 @ k.transpose([0, 2, 1]), hidden)) @ v

        def scenario(jit):
            operands = noise(2, 5, 8, trains=True), *(noise(2, 7, n, trains=True) for n in (8, 3))
            result = jit(function)(*operands, paddle.ones([5, 7]).triu(1) > 0)
            result.backward(noise(2, 5, 3))
            return result, [each.grad for each in operands]

        agrees(scenario)
        assert "sot_attention" in compiled_events[0].source

    def test_loops_keep_their_order_after_one_has_moved_into_another(self):
        labels = paddle.arange(-2450, 2450, dtype="int32").reshape([70, 70])
        agrees(lambda jit: jit(lambda x: F.one_hot(x % 3, 3).argmin(-1))(labels))

    def test_a_new_size_or_factor_compiles_nothing(self, compiled_events):
        def scenario(jit):
            f = jit(lambda x, factor: F.softmax(x * factor).sum(0), dynamic=True)
            return [f(noise(rows, rows + 1), 1 / rows) for rows in (3, 7, 40, 2)]

        agrees(scenario)
        assert len(compiled_events) == 1
        assert "STEP(" in compiled_events[0].source

    def test_replay_serves_calls_until_the_code_is_ready(self, monkeypatch, tmp_path):
        monkeypatch.setenv("SOT_CACHE_DIR", str(tmp_path))
        reference = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        model, x = sot_core.symbolic_translate(copy.deepcopy(reference)), noise(2, 4)
        before = model(x)
        assert sot_core.stats().native_ops == 0
        sot_core.wait_until_compiled()
        assert sot_core.stats().native_ops == 2
        for found in (before, model(x)):
            np.testing.assert_allclose(found, reference(x), atol=1e-6)

    def test_wrong_code_is_never_used(self, monkeypatch, tmp_path):
        monkeypatch.setenv("SOT_CACHE_DIR", str(tmp_path))
        monkeypatch.setitem(expressions._ON_FLOAT_VECTORS, "sin", "vf_cos({0})")
        f, x = native(lambda x: x.sin()), noise(32)
        with pytest.warns(UserWarning, match="differs from replay"):
            np.testing.assert_array_equal(f(x), x.sin())
        np.testing.assert_array_equal(f(x), x.sin())
        assert (sot_core.stats().demotions, sot_core.stats().native_ops) == (1, 0)

    def test_being_more_exact_than_eager_is_no_disagreement(self):
        x = noise(3_000_000) + 100.5
        found = native(lambda x: x.mean() - 100)(x)
        assert found.item() == pytest.approx(x.numpy().mean(dtype="float64") - 100, abs=1e-3)
        assert sot_core.stats().demotions == 0

    def test_a_missing_compiler_is_reported_once(self, monkeypatch, tmp_path):
        monkeypatch.setenv("SOT_CACHE_DIR", str(tmp_path))
        monkeypatch.setenv("CC", "no-compiler-by-this-name")
        x = noise(4)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for function in (lambda x: x.exp(), lambda x: x.tanh()):
                np.testing.assert_array_equal(native(function)(x), function(x))
        assert sum("no-compiler-by-this-name" in str(each.message) for each in caught) == 1


@pytest.mark.once
class TestSavings:
    @pytest.fixture
    def plans(self, monkeypatch):
        """The procedures of each function that is compiled, none of which comes from the cache."""
        made, encode = [], compiler.encode

        def keep(procedure, *rest):
            if not procedure.takes_block:
                made.append(types.SimpleNamespace(forward=procedure))
            made[-1].backward = procedure
            return encode(procedure, *rest)

        monkeypatch.setattr(compiler, "encode", keep)
        monkeypatch.setattr(compiler, "own_digest", lambda: uuid.uuid4().hex)
        return made

    @staticmethod
    def trained(jit, model, *inputs, steps=1):
        call = jit(model)
        for _ in range(steps):
            output = call(*inputs)
            (output * noise(*output.shape) / 100).sum().backward()
        return output, [weight.grad for weight in model.parameters()]

    def test_the_activation_after_a_norm_is_not_saved(self, plans):
        def scenario(jit):
            first, second = (nn.Conv2D(16, 16, 1, bias_attr=False) for _ in range(2))
            model = nn.Sequential(first, nn.BatchNorm2D(16), nn.ReLU6(), second)
            return self.trained(jit, model, noise(2, 16, 23, 23))

        agrees(scenario)
        (plan,) = plans
        saved = {buffer for call in plan.backward.steps for buffer in call.reads}
        assert sum(b.home is Home.SAVED and b.size == 2 * 16 * 23 * 23 for b in saved) == 1

    def test_the_gradients_of_many_weights_come_a_few_layers_at_a_time(self, plans):
        def scenario(jit):
            layers = nn.LayerList([nn.Linear(1100, 1100) for _ in range(5)])

            def forward(x):
                for layer in (*layers, layers[0]):
                    x = x + layer(x).tanh() / 4
                return x

            layers.forward = forward
            return self.trained(jit, layers, noise(3, 1100), steps=2)

        agrees(scenario)
        assert len(plans) == 3

    def test_transposed_weights_get_their_gradients_without_a_transpose(self, plans):
        def scenario(jit):
            x, weight = noise(70, 50), noise(60, 50, trains=True)
            jit(lambda x, w: paddle.matmul(x, w, transpose_y=True).sin())(x, weight).backward()
            return weight.grad / 10

        agrees(scenario)
        assert [call.name for call in plans[0].backward.steps][-1] == "matmul"

    def test_a_recurrence_transposes_its_matrix_once(self, plans):
        def recur(h, weight):
            for _ in range(5):
                h = (h @ weight.T / 7).tanh()
            return h

        agrees(lambda jit: jit(recur)(noise(3, 50), noise(50, 50)))
        assert [call.name for call in plans[0].forward.steps].count("transpose") == 1

    def test_nothing_is_recomputed_from_weights_that_an_optimizer_has_changed(self):
        def scenario(jit):
            convs = [nn.Conv2D(16, 16, 1, bias_attr=False) for _ in range(2)]
            layers = convs[0], nn.BatchNorm2D(16), nn.ReLU(), convs[1], nn.Linear(23, 23), nn.Tanh()
            model, x = nn.Sequential(*layers), noise(2, 16, 23, 23)
            call, optimizer = jit(model), paddle.optimizer.Adam(0.1, parameters=model.parameters())
            first, second = ((call(x) ** 2).mean() for _ in range(2))
            first.backward()
            optimizer.step()
            optimizer.clear_grad()
            second.backward()
            return [weight.grad for weight in model.parameters()]

        agrees(scenario)


@pytest.mark.once
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_compiles_a_graph_that_another_thread_was_building_at_the_fork(
    monkeypatch, tmp_path
):
    monkeypatch.setenv("SOT_CACHE_DIR", str(tmp_path))
    is_building, has_forked, optimize = threading.Event(), threading.Event(), compiler.optimize

    def slowly(*arguments):
        is_building.set()
        has_forked.wait()
        return optimize(*arguments)

    monkeypatch.setattr(compiler, "optimize", slowly)
    function = sot_core.symbolic_translate(lambda x: x * x + 1, backend="native")
    function(noise(3))
    builder = threading.Thread(target=sot_core.wait_until_compiled)
    builder.start()
    assert is_building.wait(120)
    child = os.fork()
    has_forked.set()
    if not child:
        try:
            signal.alarm(60)
            sot_core.wait_until_compiled()
            os._exit(sot_core.stats().native_ops)
        finally:
            os._exit(0)
    builder.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == sot_core.stats().native_ops == 2


@pytest.mark.once
@pytest.mark.parametrize("which", [0, 1, 2])
@pytest.mark.parametrize("change", [paddle.Tensor.set_value, paddle.Tensor.data.__set__])
def test_an_input_that_is_replaced_without_a_trace_gives_eagers_gradients(which, change):
    def scenario(jit):
        inputs = noise(3000, 8, trains=True), noise(8, trains=True), noise(8, 8, trains=True)
        loss = jit(lambda x, scale, weight: (F.relu(x * scale) @ weight).tanh().mean())(*inputs)
        change(inputs[which], inputs[which].detach().flip(0))
        loss.backward()
        return [each.grad for each in inputs]

    agrees(scenario)


@pytest.mark.once
@pytest.mark.parametrize("same", [lambda x: x * 1.0, lambda x: x.mean(1, keepdim=True)])
def test_an_input_may_change_if_backward_reads_only_a_result_that_equals_it(same):
    def scenario(jit):
        leaf = noise(5, 1, trains=True)
        x = leaf + 1
        loss = jit(lambda x: same(x).sin().sum())(x)
        x.scale_(2.0)
        loss.backward()
        return leaf.grad

    agrees(scenario)


@pytest.mark.once
def test_a_strided_input_may_change_before_backward():
    def scenario(jit):
        leaf = noise(3, 5, trains=True)
        x = (leaf + 1).T
        loss = jit(lambda x: F.gelu(x).sum())(x)
        x[0].scale_(2.0)
        loss.backward()
        return leaf.grad

    agrees(scenario)


@pytest.mark.once
def test_a_gradient_to_differentiate_is_not_computed_from_a_changed_input():
    leaf = noise(5, trains=True)
    x = leaf + 1
    loss = native(lambda x: x.exp().sum())(x)
    x.scale_(2.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        paddle.grad(loss, leaf, create_graph=True)


@pytest.mark.once
@pytest.mark.parametrize("width", [1, 2])
def test_bilinear_resizing_gives_a_share_of_zero_to_the_pixels_that_eager_does(width):
    def resize(x):
        return F.interpolate(x * 2, [2, 7 * width], mode="bilinear") + 1

    x = paddle.full([1, 1, 3, width], -np.inf)
    np.testing.assert_array_equal(native(resize)(x).numpy(), resize(x).numpy())
    assert sot_core.stats().native_ops and not sot_core.stats().demotions


@pytest.mark.once
def test_a_gradient_to_differentiate_passes_through_the_largest_message():
    senders, receivers = paddle.to_tensor([0, 1, 2, 0]), paddle.to_tensor([1, 1, 1, 2])

    def loss(x):
        return paddle.geometric.send_u_recv(x, senders, receivers, "max").square().sum()

    x = noise(3, 5, trains=True)
    (found,) = paddle.grad(native(loss)(x), x, create_graph=True)
    np.testing.assert_allclose(found, paddle.grad(loss(x), x)[0], rtol=1e-5)
    assert sot_core.stats().native_ops and not sot_core.stats().demotions


@pytest.mark.once
def test_a_gradient_to_differentiate_lets_an_input_change_that_it_does_not_depend_on():
    def scenario(jit):
        x, offset = noise(5, trains=True), noise(5)
        loss = jit(lambda x, offset: (x.exp() + offset).sum())(x, offset)
        offset.scale_(2.0)
        return paddle.grad(loss, x, create_graph=True)

    agrees(scenario)


@pytest.mark.once
def test_an_output_that_was_reshaped_through_detach_passes_its_gradient_on():
    x, seed = noise(2, 3, 4, trains=True), noise(1, 2, 3, 4)
    y = native(lambda x: x.flip([2]))(x)
    y.detach().unsqueeze_(0)
    y.backward(seed)
    assert sot_core.stats().native_ops == 1
    np.testing.assert_array_equal(x.grad, seed[0].flip([2]))
