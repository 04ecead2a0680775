"""Tables with sparse gradients train in one graph, with each optimizer that takes them."""

import paddle
import pytest
from paddle import nn
from paddle.optimizer import SGD, Adagrad, Adam, Lamb, Momentum, RMSProp
from step_harness import compare

OPTIMIZERS = {
    "adam": lambda **kw: Adam(0.05, epsilon=0.01, **kw),
    "lazy": lambda **kw: Adam(0.05, epsilon=0.01, lazy_mode=True, **kw),
    "sgd": lambda **kw: SGD(0.05, **kw),
    "amsgrad": lambda **kw: Adam(0.05, amsgrad=True, **kw),
    "momentum": lambda **kw: Momentum(0.05, use_nesterov=True, weight_decay=0.1, **kw),
    "adagrad": lambda **kw: Adagrad(0.05, **kw),
    "rmsprop": lambda **kw: RMSProp(0.05, centered=True, momentum=0.5, **kw),
    "lamb": lambda **kw: Lamb(0.05, **kw),
}


def parts(name):
    table, head = nn.Embedding(20, 4, padding_idx=0, sparse=True), nn.Linear(4, 1)
    optimizer = OPTIMIZERS[name](parameters=[table.weight, *head.parameters()])

    def loss_of(ids):
        return head(table(ids).sum(1) * table(ids[:, 0])).square().mean()

    return table, optimizer, loss_of


def batches():
    return [paddle.randint(0, 6 + 3 * number, [5, 3]) for number in range(5)]


@pytest.mark.parametrize(
    "name", ["lazy", *(pytest.param(n, marks=pytest.mark.once) for n in OPTIMIZERS if n != "lazy")]
)
def test_a_whole_step_is_compiled(name):
    def job(jit):
        table, optimizer, loss_of = parts(name)

        def step(ids):
            loss_of(ids).backward()
            optimizer.step()
            optimizer.clear_grad()

        step(batches()[0])
        list(map(jit(step), batches()))
        return table.weight, table.weight.grad, list(optimizer.state_dict().values())

    compare(job).assert_whole()


@pytest.mark.once
def test_a_sparse_gradient_leaves_one_graph_and_enters_the_next():
    def job(jit):
        table, optimizer, loss_of = parts("lazy")
        learn = jit(lambda ids: loss_of(ids).backward())
        update = jit(lambda: (optimizer.step(), optimizer.clear_grad()))
        rows = []
        for ids in batches():
            learn(ids), learn(ids + 1)
            rows.append(sorted(set(table.weight.grad.rows())))
            update()
        return table.weight, table.weight.grad, rows

    outcome = compare(job)
    outcome.assert_whole()
    assert any(s.name.endswith("sparse.update") for g in outcome.graphs for s in g.statements)


@pytest.mark.once
@pytest.mark.parametrize("use", ["read", "tied", "replayed"])
def test_what_cannot_stay_in_the_graph_gives_eagers_values(use):
    def job(jit):
        table, optimizer, loss_of = parts("sgd")

        @jit
        def step(ids):
            loss = loss_of(ids) + (table.weight.sum() if use == "tied" else 0)
            (paddle.lgamma(loss + 2) if use == "replayed" else loss).backward()
            seen = len(set(table.weight.grad.rows())) if use == "read" else None
            optimizer.step()
            optimizer.clear_grad()
            return seen

        return [step(ids) for ids in batches()], table.weight

    assert compare(job).stats.native_ops
