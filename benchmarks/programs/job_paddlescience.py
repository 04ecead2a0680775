"""PaddleScience's Solver, with its defaults, finds a potential on a plate."""

import laps
import numpy as np
import paddle
import ppsci

laps.start()
ppsci.utils.misc.set_random_seed(0)
model = ppsci.arch.MLP(("x", "y"), ("u",), 4, 32)
plate, law = ppsci.geometry.Rectangle((0, 0), (1, 2)), ppsci.equation.Laplace(dim=2)
loader = {"dataset": "IterableNamedArrayDataset", "iters_per_epoch": 1}
inside = ppsci.constraint.InteriorConstraint(
    law.equations,
    {"laplace": 0},
    plate,
    {**loader, "batch_size": 1500},
    ppsci.loss.MSELoss(),
    name="inside",
)
edge = ppsci.constraint.BoundaryConstraint(
    {"u": lambda out: out["u"]},
    {"u": lambda at: np.exp(at["x"]) * np.sin(at["y"])},
    plate,
    {**loader, "batch_size": 200},
    ppsci.loss.MSELoss(),
    name="edge",
)
solver = ppsci.solver.Solver(
    model,
    {"inside": inside, "edge": edge},
    "output",
    ppsci.optimizer.Adam(1e-3)(model),
    epochs=1,
    iters_per_epoch=100,
    log_freq=100,
    device="cpu",
    equation={"laplace": law},
)
middle = paddle.full([1, 1], 0.5)
for number in range(12):
    solver.train()
    laps.lap(float(model({"x": middle, "y": middle})["u"]) if number < 2 else None)
