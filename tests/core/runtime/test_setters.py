"""A frozen model follows every change that Paddle's own functions make to its weights."""

import numpy as np
import paddle
import pytest
from paddle import nn

import sot_core

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("fresh_translator")]


def network():
    model = nn.Sequential(nn.Conv2D(3, 16, 3), nn.BatchNorm2D(16), nn.Flatten(), nn.Linear(64, 64))
    model.eval()
    return model


def nudged(weight):
    """With one other element, which no sample of the contents would find."""
    contents = weight.numpy().copy()
    contents[37, 21] += 50
    return contents


def train(model, x, kind, **options):
    optimizer = kind(0.1, parameters=model.parameters(), **options)

    def loss():
        with paddle.enable_grad():
            optimizer.clear_grad()
            (total := model(x).square().mean()).backward()
        return total

    loss()
    optimizer.step(*[loss] * (kind is paddle.optimizer.LBFGS))


def update_statistics(model, x):
    model.train()
    model(x * 5 + 3)
    model.eval()


def load_with_hapi(fast, folder):
    paddle.save(network().state_dict(), f"{folder}/new.pdparams")
    paddle.Model(fast).load(f"{folder}/new")


CHANGES = """fast.set_state_dict(network().state_dict())
    model.set_state_dict({name: each.numpy() for name, each in network().state_dict().items()})
    nn.Sequential(fast).set_state_dict(nn.Sequential(network()).state_dict())
    load_with_hapi(fast, tmp_path)
    weight.set_value(nudged(weight))
    weight.set_value(paddle.to_tensor(nudged(weight)))
    weight.detach().set_value(nudged(weight))
    weight.get_tensor().set(nudged(weight), paddle.CPUPlace())
    weight.copy_(paddle.to_tensor(nudged(weight)), True)
    paddle.assign(nudged(weight), weight)
    paddle.assign(paddle.to_tensor(nudged(weight)), weight)
    weight[5, 5] = 40.0
    weight.data = weight * 2
    weight.detach().scale_(0.5)
    nn.initializer.Constant(0.1)(weight)
    nn.initializer.Normal()(weight)
    train(model, x, paddle.optimizer.SGD)
    train(model, x, paddle.optimizer.AdamW)
    train(model, x, paddle.optimizer.Adam, use_multi_tensor=True)
    train(model, x, paddle.optimizer.LBFGS, max_iter=2)
    update_statistics(model, x)
    sot_core.symbolic_translate(lambda: weight.copy_(weight * 3, True))()
    sot_core.symbolic_translate(lambda: weight.set_value(weight * 3))()"""


def test_every_change_is_seen(tmp_path):
    model, x = network(), paddle.randn([4, 3, 4, 4])
    fast = sot_core.symbolic_translate(model, freeze=True, wait=True)
    scope = {**globals(), **locals(), "weight": model[3].weight}
    missed = []
    with paddle.no_grad():
        for change in map(str.strip, CHANGES.splitlines()):
            before = fast(x).numpy()
            exec(change, scope)
            found, wanted = fast(x).numpy(), model(x).numpy()
            tolerance = 1e-4 * np.abs(wanted).max()
            assert np.abs(before - wanted).max() > tolerance, change
            missed += [change] * int(np.abs(found - wanted).max() > tolerance)
    assert not missed
    assert sot_core.stats().native_ops and not sot_core.stats().demotions
