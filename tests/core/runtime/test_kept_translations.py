"""A restart takes its translations from the compile cache, and never one that is stale."""

import json

import pytest

# Each start is a fork of a process that has translated nothing, which saves importing Paddle.
RESTARTS = """
    import atexit, json, os, sys, traceback, numpy as np, paddle, sot_core
    from sot_core.ops.shapes import observing
    from sot_core.tracer.interpreter import Tracer

    def start(source):
        traces, begin = [], Tracer.__init__
        Tracer.__init__ = lambda *args: traces.append(0) or begin(*args)
        probes, probe = [], observing.probe
        observing.probe = lambda *args, **options: probes.append(0) or probe(*args, **options)
        results = []
        for jit in (lambda f: f, lambda f: sot_core.symbolic_translate(f, wait=True)):
            paddle.seed(0)
            exec(compile(source, "service.py", "exec"), scope := {"__name__": "service"})
            results.append(scope["serve"](jit))
        for wanted, found in zip(*results):
            np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-5)
        atexit._run_exitfuncs()
        work = {"traced": len(traces), "probed": len(probes)}
        print(json.dumps({**work, **vars(sot_core.stats())}), flush=True)

    for source in json.load(sys.stdin):
        if not os.fork():
            try:
                start(source)
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        os.wait()
"""

SERVICE = """
import abc, collections, enum, paddle, sot_core
from paddle import nn

SCALE, Pair = 2.0, collections.namedtuple("Pair", "left right")
Mode = enum.Enum("Mode", {"SOFT": 1, "HARD": 3})

class Tagged(abc.ABC): pass
class Base: pass
class Other: pass
class Config(Base):
    shift, mode = 1, Mode.SOFT
Tagged.register(Other)

def helper(x, power=2):
    return (x * 0.5) ** power

class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear, self.config = nn.Linear(4, 4), Config()

    def forward(self, x):
        pair = Pair(self.linear(x).tanh(), x)
        x = helper(pair.left) * SCALE + self.config.shift - self.config.mode.value
        return x + isinstance(self.config, Base) + 3 * isinstance(self.config, Tagged)

def serve(jit):
    model = jit(nn.Sequential(Block(), Block(), Block()))
    return [model(paddle.rand([rows, 4])) for rows in (2, 3, 5)]
"""

CHANGES = [
    ("x * 0.5", "x * 0.25"),
    ("power=2", "power=1"),
    ("2.0, collections", "3.0, collections"),
    ("shift, mode = 1", "shift, mode = 2"),
    ('"SOFT": 1', '"SOFT": 2'),
    ('"left right"', '"right left"'),
    ("Config(Base)", "Config(Other)"),
    ("register(Other)", "register(Base)"),
    ("class Block", "sot_core.disable(helper)\nclass Block"),
    ("class Block", "paddle.Tensor.tanh = paddle.Tensor.sin\nclass Block"),
]

TRAINING = """
import paddle
from paddle import nn

def serve(jit):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1D(8), nn.Dropout(0.3), nn.Linear(8, 1))
    optimizer = paddle.optimizer.Momentum(0.01, parameters=model.parameters())

    @jit
    def step(x):
        loss = sum((model(x * n) ** 2).mean() for n in range(1, 4))
        if loss < 0:
            return None
        loss = sum((model(x + n) ** 2).mean() for n in range(3))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    return [*(step(paddle.rand([6, 4])) for _ in range(4)), *model.parameters()]
"""

SLOPES = """
import paddle
from paddle import nn

def serve(jit):
    model = nn.Sequential(*(each for _ in range(9) for each in (nn.Linear(4, 4), nn.Tanh())))
    x = paddle.rand([3, 4])
    x.stop_gradient = False
    (slope,) = paddle.grad(jit(model)(x), x, create_graph=True)
    return [slope, *paddle.grad(slope, x)]
"""

SAVED = """
import os, paddle
from paddle import nn

def serve(jit):
    if not os.path.isdir("saved"):
        model = nn.Sequential(*(each for _ in range(7) for each in (nn.Linear(4, 4), nn.Tanh())))
        paddle.jit.save(model, "saved/model", [paddle.static.InputSpec([None, 4])])
    model = paddle.jit.load("saved/model")
    model.eval()
    return [jit(model)(paddle.ones([3, 4]))]
"""

LIBRARY = """
import paddle
from paddle import nn

def serve(jit):
    lines, cells = nn.Conv1D(4, 4, 1), nn.RNN(nn.GRUCell(3, 5))
    images = nn.Conv2D(4, 4, 3, groups=4)

    @jit
    def model(x):
        return cells(lines(images(x).mean(2)))[0].topk(2).values

    with paddle.no_grad():
        return [model(paddle.rand([1, 4, 5, 5]))]
"""


@pytest.fixture
def restarts(run_script, tmp_path):
    def run(*sources):
        cache = str(tmp_path / "cache")
        done = run_script(RESTARTS, input=json.dumps(sources), SOT_CACHE_DIR=cache)
        starts = [json.loads(line) for line in done.stdout.splitlines()]
        assert len(starts) == len(sources), done.stderr
        return starts

    return run


def test_a_restart_runs_compiled_code_without_tracing(restarts):
    cold, warm = restarts(SERVICE, SERVICE.replace("(2, 3, 5)", "(7, 2)"))
    assert cold["traced"] and not warm["traced"]
    assert warm["translations"] == 1 and warm["native_ops"] == warm["ops"] > 16


@pytest.mark.once
def test_no_change_meets_a_stale_translation(restarts):
    service = SERVICE.replace("(2, 3, 5)", "(2,)")
    assert all(old in service for old, _ in CHANGES)
    *starts, unchanged = restarts(service, *(service.replace(*each) for each in CHANGES), service)
    assert all(start["traced"] for start in starts) and not unchanged["traced"]
    # Operators whose calls are as they were are not tried out again.
    assert starts[0]["probed"] and not starts[-2]["probed"]


@pytest.mark.once
def test_a_size_that_differs_from_the_kept_one_becomes_a_symbol_at_once(restarts):
    _, later = restarts(SERVICE.replace("(2, 3, 5)", "(2,)"), SERVICE)
    assert later["translations"] == 2


@pytest.mark.once
@pytest.mark.parametrize(
    "source", [TRAINING, SLOPES, SAVED, LIBRARY], ids=["step", "slopes", "saved", "library"]
)
def test_whole_jobs_are_kept(restarts, source):
    cold, warm = restarts(source, source)
    assert cold["native_ops"] > 16 and warm == {**cold, "traced": 0, "probed": 0}


@pytest.mark.once
@pytest.mark.parametrize("term", ["hash('text') % 7", "len(next(iter({'a', 'bb', str(3)})))"])
def test_what_depends_on_the_hash_seed_is_not_kept(restarts, term):
    source = SERVICE.replace("(2, 3, 5)", "(2,)").replace("* SCALE", f"* ({term})")
    _, again = restarts(source, source)
    assert again["traced"] and not again["breaks"]
