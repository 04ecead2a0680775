"""What training libraries do in a step stays in its graph."""

import warnings

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import geometric, nn
from step_harness import compare, network, noise

import sot_core


def gradients_of(jit, function, *batches):
    """The function's result, and the gradients that it gives, for each batch."""
    function, seen = jit(function), []
    for batch in batches:
        result = function(*batch)
        (
            result * paddle.arange(result.size).reshape(result.shape).astype("float32").cos()
        ).backward()
        seen.append([result, [each.grad for each in batch]])
    return seen


@pytest.mark.once
@pytest.mark.parametrize(
    ("message", "reduction"), [("add", "sum"), ("mul", "mean"), ("sub", "max"), ("div", "min")]
)
def test_messages_pass_in_graphs_of_any_size(message, reduction):
    def passing(x, weights, senders, receivers):
        heard = geometric.send_u_recv(x, senders, receivers, reduction)
        edges = geometric.send_uv(heard, x + 9, senders, receivers, message)
        size = x.shape[0] + 2
        return geometric.send_ue_recv(
            x, edges * weights + 9, senders, receivers, message, reduction, size
        )

    def graph(nodes, edges):
        ends = [paddle.randint(0, nodes, [edges]) for _ in range(2)]
        return noise(nodes, 3, trainable=True), noise(edges, 1, trainable=True), *ends

    outcome = compare(
        lambda jit: gradients_of(jit, passing, graph(5, 9), graph(7, 8), graph(6, 14))
    )
    outcome.assert_whole()
    assert outcome.stats.translations == 2


@pytest.mark.once
def test_segments_of_given_ids_are_counted_by_a_guard_and_so_meet_their_labels():
    def job(jit):
        head = nn.Linear(6, 2)

        @jit
        def step(x, ids, labels):
            parts = [
                geometric.segment_mean(x, paddle.to_tensor(ids)),
                geometric.segment_max(x, paddle.to_tensor(ids)),
            ]
            F.cross_entropy(head(paddle.concat(parts, 1)), labels).backward()
            return x.grad

        sizes = [(9, 3), (12, 4), (20, 7), (14, 5)]
        return [
            step(noise(n, 3, trainable=True), np.arange(n) // 3, paddle.randint(0, 2, [k]))
            for n, k in sizes
        ]

    outcome = compare(job)
    outcome.assert_whole("to_tensor")
    assert outcome.stats.translations <= 3


@pytest.mark.once
@pytest.mark.parametrize("options", [{}, {"reduction": "none", "blank": 4, "norm_by_times": True}])
def test_ctc_loss_with_repeats_padding_and_labels_that_do_not_fit(options):
    def batch(times):
        labels = paddle.to_tensor([[1, 1, 2], [3, 2, 3], [2, 2, 2], [1, 0, 0]], "int32")
        lengths = paddle.to_tensor([times, 4, 4, 1]), paddle.to_tensor([3, 2, 3, 1])
        return noise(times, 4, 5, trainable=True), labels, *lengths

    def loss(*batch):
        return F.ctc_loss(*batch, **options)

    compare(lambda jit: gradients_of(jit, loss, batch(6), batch(9))).assert_whole()


@pytest.mark.once
def test_log_loss():
    def loss(x, label):
        return F.log_loss(F.sigmoid(x), label, 0.01)

    compare(
        lambda jit: gradients_of(jit, loss, (noise(5, 1, trainable=True), paddle.rand([5, 1])))
    ).assert_whole()


@pytest.mark.once
def test_dropout_between_recurrent_layers_draws_eagers_mask():
    def job(jit):
        layer = nn.GRU(3, 4, num_layers=3, dropout=0.4, direction="bidirect")
        seen = gradients_of(jit, lambda x: layer(x)[0] * 2, *[[noise(2, 3, 3, trainable=True)]] * 2)
        return seen, paddle.rand([1])

    compare(job).assert_whole()


@pytest.mark.once
def test_samples_are_eagers_and_bad_chances_raise():
    def job(jit):
        draw = jit(lambda x: [paddle.multinomial(x * 2), paddle.multinomial(x[0], 3, True)])
        drawn = [
            draw(paddle.rand([3, 500]) * (paddle.rand([500]) > 0.5).astype("float32"))
            for _ in range(30)
        ]
        with pytest.raises(ValueError, match="multinomial"):
            draw(paddle.zeros([3, 500]))
        return drawn, paddle.rand([1])

    assert not compare(job).replayed


def test_losses_that_are_read_before_the_backward_pass_end_no_graph():
    def job(jit):
        model, totals = network(3, 4, 1), {"sum": 0.0}
        points = np.ones((4, 3), "float32")
        remembered = {(id(points), 0): noise(4, 1), (id(model), 1): None}

        @jit
        def step(array):
            loss = (model(paddle.to_tensor(array)) - remembered[id(array), 0]).square().mean()
            totals["sum"] += loss.item()
            totals["last"] = float(loss)
            loss.backward()

        return [(step(points), dict(totals)) for _ in range(4)]

    outcome = compare(job, backend="replay")
    assert not outcome.breaks
    assert outcome.stats.translations == 2


@pytest.mark.once
def test_lbfgs_has_one_recursion_for_every_length_of_history():
    def job(jit):
        weights, target = (
            paddle.create_parameter([12], "float64"),
            paddle.arange(12.0).astype("float64"),
        )
        optimizer = paddle.optimizer.LBFGS(
            max_iter=6, history_size=7, line_search_fn="strong_wolfe", parameters=[weights]
        )

        def closure():
            optimizer.clear_grad()
            loss = ((weights - target).square() * (target + 1)).sum()
            loss.backward()
            return loss

        step = jit(lambda: optimizer.step(closure))
        return [step() for _ in range(2)], weights, optimizer.state["al"]

    names = [graph.name for graph in compare(job).graphs]
    assert names.count("direction") == 1
    assert "closure" in names


def test_giving_up_on_one_model_is_not_held_against_the_next(monkeypatch):
    monkeypatch.setattr(sot_core.tracer.budgets, "TRANSLATIONS", 3)
    sot_core.reset()

    def translated(layer):
        return sot_core.symbolic_translate(lambda x: sum(layer(x)), backend="replay")

    first, second = translated(nn.Linear(2, 2)), translated(nn.Linear(2, 2))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in range(2, 8):
            first(noise(rows, 2))
    assert "runs eagerly" in str(caught[0].message)
    before = sot_core.stats().cache_hits
    for _ in range(5):
        second(noise(9, 2))
    assert sot_core.stats().cache_hits - before == 4


def test_a_cache_that_gains_an_id_in_each_call_needs_one_translation():
    def job(jit):
        cache, arrays = {(id(job), 0): None}, [np.full(2, n, "float32") for n in range(5)]

        @jit
        def scaled(array):
            if (id(array), 0) not in cache:
                cache[id(array), 0] = paddle.to_tensor(array) * 2
            return cache[id(array), 0] + 1

        return [scaled(each) for each in arrays], len(cache)

    outcome = compare(job, backend="replay")
    assert (outcome.stats.translations, outcome.breaks) == (1, [])


@pytest.mark.once
def test_a_step_may_differentiate_once_for_each_of_many_functions():
    def job(jit):
        model, x = network(2, 8, 40), noise(5, 2, trainable=True)

        def step():
            y = model(x)
            slopes = [paddle.grad(y[:, n], x, create_graph=True)[0] for n in range(40)]
            paddle.stack(slopes).square().mean().backward()

        jit(step)()
        return [each.grad for each in model.parameters()]

    outcome = compare(job)
    assert (outcome.breaks, outcome.stats.fallbacks) == ([], 0)
    assert outcome.stats.native_ops == outcome.stats.ops > 80


@pytest.mark.once
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "bool"])
def test_an_array_as_an_operand_is_an_input_of_the_graph(dtype):
    def job(jit):
        x, seen = noise(9, 8, trainable=True), []

        def loss_of(array):
            loss = ((x - array) * array[:, :1]).square().mean()
            loss.backward()
            return loss, x > array

        loss_of, array = jit(loss_of), np.zeros((9, 8), dtype)
        for number in range(6):
            array[:] = np.arange(72).reshape(9, 8) % (number + 2)
            try:
                seen.append([*loss_of(array), x.grad.clone()])
            except TypeError as error:  # Paddle 3.0 mixes fewer dtypes.
                seen.append(type(error).__name__)
        return seen

    outcome = compare(job)
    if dtype == "float32":
        assert (outcome.breaks, outcome.stats.fallbacks) == ([], 0)
        assert outcome.stats.translations <= 2
        assert outcome.stats.native_ops == outcome.stats.ops > 0


def test_a_boundary_condition_may_split_and_stack_its_points():
    def job(jit):
        def error(y, points):
            x, t = np.split(points, 2, axis=-1)
            return (y - paddle.to_tensor(np.hstack([np.sin(x) * t, t]))).square().mean(), x

        error, seen = jit(error), []
        for number in range(5):
            points = np.linspace(0, number, 80, dtype="float32").reshape(40, 2)
            loss, x = error(noise(40, 2), points)
            x += 1  # It is a view of the points.
            seen.append([loss, points.tolist()])
        return seen

    outcome = compare(job, backend="replay")
    assert (outcome.breaks, outcome.stats.fallbacks) == ([], 0)
    assert outcome.stats.cache_hits >= 2


def test_an_optimizers_idle_loops_may_grow_with_its_parameters(monkeypatch):
    limits = {"HELPER_ROUNDS": 30, "IDLE_STEPS": 4000, "_INPUTS_THAT_DOUBLE": 15}
    for name, limit in limits.items():
        monkeypatch.setattr(sot_core.tracer.budgets, name, limit)

    def job(jit):
        model, x = network(*[2] * 21), noise(3, 2)
        optimizer = paddle.optimizer.Adam(parameters=model.parameters())

        def step():
            model(x).sum().backward()
            optimizer.step()

        step()
        jit(step)()
        return model.parameters()

    outcome = compare(job, backend="replay")
    assert (outcome.breaks, outcome.stats.fallbacks, outcome.stats.graphs) == ([], 0, 1)


def test_a_step_past_the_limits_is_left_to_paddle(monkeypatch):
    monkeypatch.setattr(sot_core.tracer.budgets, "PARAMETERS", 3)
    monkeypatch.setattr(sot_core.tracer.budgets, "DERIVATIVES", 2)
    monkeypatch.setattr(sot_core.tracer.budgets, "DERIVED_STATEMENTS", 2)

    def job(jit):
        model, x = network(2, 2, 1), noise(3, 2, trainable=True)
        optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
        jit(lambda: (model(x).sum().backward(), optimizer.step()))()
        return model.parameters(), jit(lambda: [paddle.grad(x.sin(), x) for _ in range(3)])()

    outcome = compare(job, backend="replay")
    assert ["3 parameters" in each for each in outcome.breaks[:2]] == [True, True]
    assert outcome.stats.fallbacks == 1


@pytest.mark.once
def test_a_deprecated_operator_warns_and_is_compiled():
    swiglu = paddle.incubate.nn.functional.swiglu

    def job(jit):
        x = noise(3, 4, trainable=True)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            jit(lambda: swiglu(x, x * 2).sum().backward())()
        return x.grad, sum("swiglu" in str(each.message) for each in caught)

    compare(job).assert_whole()


@pytest.mark.once
def test_a_cache_that_begins_empty_is_filled_by_compiled_code():
    def fill(x):
        cache = paddle.concat([paddle.empty([2, 0, 3]), x.tanh()], 1)
        return cache, (cache * 2).sum()

    outcome = compare(
        lambda jit: gradients_of(jit, lambda x: fill(x)[1], [noise(2, 4, 3, trainable=True)])
    )
    assert outcome.stats.ops - outcome.stats.native_ops == 1
    assert compare(lambda jit: jit(fill)(noise(2, 4, 3))).stats.native_ops == 4
