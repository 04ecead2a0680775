"""Runs a training job eagerly and translated, from the same seeds, and compares what it shows."""

import numpy as np
import paddle
from paddle import nn

import sot_core


def noise(*shape, dtype="float32", trainable=False):
    values = np.random.standard_normal(shape).astype(dtype)
    return paddle.to_tensor(values, stop_gradient=not trainable)


def network(*widths, activation=nn.Tanh):
    layers = []
    for inner, outer in zip(widths, widths[1:]):
        layers += [nn.Linear(inner, outer), activation()]
    return nn.Sequential(*layers[:-1])


def state_of(model, optimizer=None):
    """The weights, gradients and accumulators, as they are now."""
    saved = optimizer.state_dict() if optimizer else {}
    return plain([[(p, p.grad) for p in model.parameters()], [*saved.values()]])


def plain(observed):
    if isinstance(observed, paddle.Tensor):
        return observed.stop_gradient, observed.numpy()
    if isinstance(observed, dict):
        return plain(list(observed.items()))
    return [*map(plain, observed)] if isinstance(observed, (list, tuple)) else observed


def assert_same(got, wanted, tolerance, where="result"):
    if isinstance(wanted, (list, tuple)):
        assert len(got) == len(wanted), where
        for place, pair in enumerate(zip(got, wanted)):
            assert_same(*pair, tolerance, f"{where}.{place}")
    elif isinstance(wanted, (np.ndarray, float)):
        assert np.shape(got) == np.shape(wanted), where
        scale = np.abs(wanted).max(initial=0) if np.isfinite(wanted).all() else 1
        np.testing.assert_allclose(got, wanted, tolerance, tolerance * scale, err_msg=where)
    else:
        assert got is wanted or got == wanted, where


class Outcome:
    """What translating the job took."""

    def __init__(self, events):
        self.stats = sot_core.stats()
        self.breaks = [str(e.reason) for e in events if isinstance(e, sot_core.events.Broke)]
        compiled = [e for e in events if isinstance(e, sot_core.events.Compiled)]
        self.graphs = [each.graph for each in compiled]
        self.replayed = {s.name: why for each in compiled for s, why in each.replayed.items()}

    def assert_whole(self, *replayed):
        assert not self.breaks and not self.stats.fallbacks and self.stats.native_ops, self.breaks
        assert {name.rpartition(".")[2] for name in self.replayed} == {*replayed}, self.replayed


def compare(job, tolerance=2e-4, **options):
    """``job(jit)`` wraps what it likes in ``jit``, and returns what it has observed."""

    def observe(jit):
        np.random.seed(0)
        paddle.seed(0)
        with paddle.utils.unique_name.guard():
            return plain(job(jit))

    wanted, events = observe(lambda function: function), []
    sot_core.reset()
    with sot_core.events.listen(events.append), sot_core.min_graph_size_guard(0):
        got = observe(lambda each: sot_core.symbolic_translate(each, **{"wait": True, **options}))
    outcome = Outcome(events)
    assert not outcome.stats.demotions
    assert_same(got, wanted, tolerance)
    return outcome
