"""DeepXDE solves Helmholtz's equation with L-BFGS, which calls a closure in each line search."""

import deepxde as dde
import laps
import numpy as np
import paddle


def residual(points, u):
    source = 40 * paddle.sin(np.pi * points[:, :1]) * paddle.sin(2 * np.pi * points[:, 1:])
    return (
        dde.grad.hessian(u, points, i=0, j=0)
        + dde.grad.hessian(u, points, i=1, j=1)
        + 4 * u
        - source
    )


laps.start()
dde.config.set_random_seed(0)
square = dde.geometry.Rectangle([0, 0], [1, 1])
edge = dde.icbc.DirichletBC(square, lambda points: 0, lambda _, on_boundary: on_boundary)
data = dde.data.PDE(square, residual, edge, num_domain=1200, num_boundary=160)
model = dde.Model(data, dde.nn.FNN([2, 30, 30, 30, 1], "tanh", "Glorot normal"))
for number, iterations in enumerate([8] + [100] * 9):
    dde.optimizers.set_LBFGS_options(maxcor=30, ftol=0, gtol=0, maxiter=iterations)
    dde.optimizers.LBFGS_options.update(iter_per_step=iterations, fun_per_step=iterations * 5 // 4)
    model.compile("L-BFGS")
    _, state = model.train()
    laps.lap(float(sum(state.loss_train)) if number == 0 else None)
