"""DeepXDE fits a reaction and diffusion, with a boundary condition and an initial one."""

import deepxde as dde
import laps
import numpy as np


def residual(points, u):
    return dde.grad.jacobian(u, points, j=1) - 0.05 * dde.grad.hessian(u, points) - 2 * u * (1 - u)


laps.start()
dde.config.set_random_seed(0)
region = dde.geometry.GeometryXTime(dde.geometry.Interval(0, 2), dde.geometry.TimeDomain(0, 1))
walls = dde.icbc.DirichletBC(region, lambda points: 0, lambda _, on_boundary: on_boundary)
start = dde.icbc.IC(
    region, lambda points: np.sin(np.pi * points[:, :1] / 2) ** 2, lambda _, at_start: at_start
)
data = dde.data.TimePDE(
    region, residual, [walls, start], num_domain=2000, num_boundary=100, num_initial=100
)
model = dde.Model(data, dde.nn.FNN([2, 32, 32, 32, 1], "tanh", "Glorot normal"))
model.compile("adam", lr=1e-3)
for number in range(9):
    _, state = model.train(iterations=200, display_every=200)
    laps.lap(float(sum(state.loss_train)) if number < 2 else None)
