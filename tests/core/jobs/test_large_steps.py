"""A step with very many parameters stays eager, and one with large ones is checked in place."""

import paddle
import pytest
from step_harness import compare, network, noise

from sot_core.backends.native import spilling
from sot_core.tracer import budgets


def training(jit, model, optimizer, *batch):
    def step(*batch):
        loss = model(*batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    step = jit(step)
    return [step(*batch) for _ in range(4)], model.parameters()


def test_a_step_with_too_many_parameters_is_never_traced_but_the_next_model_is(monkeypatch):
    monkeypatch.setattr(budgets, "PARAMETERS_AT_ONCE", 3)

    def job(jit, *models):
        results = []
        for model in (network(*sizes) for sizes in models):
            optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
            results.append(training(jit, model, optimizer, noise(3, 2)))
        return results

    large = compare(lambda jit: job(jit, (2, 2, 1)), backend="replay", wait=False)
    assert (large.stats.translations, large.stats.fallbacks) == (0, 1)
    assert compare(lambda jit: job(jit, (2, 2, 1), (2, 1)), backend="replay", wait=False).stats.ops


@pytest.fixture
def restores(monkeypatch, tmp_path):
    """Everything is spilled. It lists how many tensors each restoration has put back."""
    monkeypatch.setenv("SOT_CACHE_DIR", str(tmp_path))  # No check has passed there.
    monkeypatch.setattr(spilling, "_LEAST_TOTAL", 1)
    monkeypatch.setattr(spilling, "_LEAST_TENSOR", 64)
    counts, restore = [], spilling.Spill.restore
    monkeypatch.setattr(
        spilling.Spill, "restore", lambda self: (counts.append(len(self.tensors)), restore(self))
    )
    return counts


@pytest.mark.once
@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_check_in_place_leaves_no_trace_in_the_weights_or_the_state(restores, is_sparse):
    def job(jit):
        table = paddle.nn.Embedding(37, 4, sparse=is_sparse)
        optimizer = paddle.optimizer.Adam(0.1, parameters=table.parameters(), lazy_mode=is_sparse)
        return training(jit, table, optimizer, paddle.to_tensor([3, 5, 3]))

    assert compare(job).stats.native_ops
    assert max(restores) >= 3


@pytest.mark.usefixtures("restores")
def test_without_room_on_the_disk_nothing_may_be_changed(monkeypatch):
    monkeypatch.setattr(spilling.tempfile, "TemporaryFile", lambda: open("/dev/full", "r+b"))  # noqa: SIM115
    with spilling.spilled({"table": paddle.ones([64])}) as spill:
        assert not spill.tensors
