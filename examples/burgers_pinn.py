"""Solves Burgers' equation with a physics-informed network, eagerly and translated.

    pip install tqdm
    python examples/burgers_pinn.py

The equation is u_t + u u_x = VISCOSITY u_xx, for x in [-1, 1] and t in [0, 1]. The network sees
only the initial and boundary values of a travelling front, an exact solution. The loss holds
second derivatives, so each step takes third ones. The whole step is one translated function.
"""

import argparse
import copy
import statistics
import sys
import time

import numpy as np
import paddle
from paddle import nn
from tqdm import trange

import sot_core

VISCOSITY, SPEED, WIDTH, DEPTH = 0.1, 0.5, 32, 3
INNER_POINTS, EDGE_POINTS = 512, 96


def exact(x, t):
    return SPEED * (1 - np.tanh(SPEED * (x - SPEED * t) / (2 * VISCOSITY)))


def new_network():
    layers, inputs = [], 2
    for _ in range(DEPTH):
        layers += [nn.Linear(inputs, WIDTH), nn.Tanh()]
        inputs = WIDTH
    return nn.Sequential(*layers, nn.Linear(inputs, 1))


class Run:
    """A network in training, with the duration of each step so far."""

    def __init__(self, network, steps):
        self.network, self.seconds = network, []
        self.schedule = paddle.optimizer.lr.CosineAnnealingDecay(1e-2, steps, eta_min=1e-4)
        self.optimizer = paddle.optimizer.Adam(self.schedule, parameters=network.parameters())

    def train(self, x, t, edge, edge_values):
        u = self.network(paddle.concat([x, t], 1))
        u_x, u_t = paddle.grad(u, [x, t], create_graph=True)
        (u_xx,) = paddle.grad(u_x, x, create_graph=True)
        residual = u_t + u * u_x - VISCOSITY * u_xx
        loss = residual.square().mean() + (self.network(edge) - edge_values).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.clear_grad()
        self.schedule.step()
        return loss

    def step(self, inner, edge):
        x, t = (paddle.to_tensor(column, stop_gradient=False) for column in np.hsplit(inner, 2))
        known = paddle.to_tensor(edge), paddle.to_tensor(exact(*np.hsplit(edge, 2)))
        started = time.perf_counter()
        loss = self.train(x, t, *known).item()
        self.seconds.append(time.perf_counter() - started)
        return loss

    @paddle.no_grad()
    def solution(self, x, t):
        points = np.stack(np.broadcast_arrays(x, t), -1).astype("float32")
        return self.network(paddle.to_tensor(points)).numpy()[..., 0]

    def error(self):
        """Against the exact solution, relative to it, as a root mean square over a grid."""
        x, t = np.meshgrid(np.linspace(-1, 1, 101), np.linspace(0, 1, 51))
        return np.linalg.norm(self.solution(x, t) - exact(x, t)) / np.linalg.norm(exact(x, t))


def draw_points(random):
    """Rows of (x, t): some anywhere, and some at t = 0, x = -1 and x = 1."""
    inner, edge = (random.uniform([-1, 0], [1, 1], (n, 2)) for n in (INNER_POINTS, EDGE_POINTS))
    start, left, right = np.array_split(edge, 3)
    start[:, 1], left[:, 0], right[:, 0] = 0, -1, 1
    return inner.astype("float32"), edge.astype("float32")


def report(eager, translated):
    print(f"\nAt t = 1:\n{'x':>6} {'exact':>9} {'eager':>9} {'translated':>11}")
    for x in np.linspace(-1, 1, 9):
        want, got = (run.solution(np.array([x]), 1)[0] for run in (eager, translated))
        print(f"{x:6.2f} {exact(x, 1):9.4f} {want:9.4f} {got:11.4f}")
    before, after = (statistics.median(run.seconds) * 1000 for run in (eager, translated))
    totals, stats = [sum(run.seconds) for run in (eager, translated)], sot_core.stats()
    print(f"""
error       eager {eager.error():.3%}, translated {translated.error():.3%}
speed-up    {before / after:.2f}x: {before:.2f} ms for the median step, then {after:.2f} ms
in all      {totals[0]:.1f} s, then {totals[1]:.1f} s with translation and compilation
captured    {stats.graphs} graph(s), {stats.breaks} breaks, {stats.fallbacks} fallbacks
compiled    {stats.native_ops} of {stats.ops} statements""")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=2000, help="training steps of each run")
    steps = parser.parse_args(arguments).steps
    if steps < 1:
        parser.error("--steps must be at least 1")
    paddle.seed(0)
    random, network = np.random.default_rng(0), new_network()
    eager, translated = Run(copy.deepcopy(network), steps), Run(network, steps)

    translated.train = sot_core.symbolic_translate(translated.train)

    # In turns, so that whatever else the machine does slows both alike.
    for _ in (progress := trange(steps, desc="training", unit="step")):
        points = draw_points(random)
        eager.step(*points)
        progress.set_postfix(loss=translated.step(*points), refresh=False)
    report(eager, translated)
    # Rounding differs, and training slowly amplifies that.
    if not translated.error() < 2 * eager.error():
        sys.exit("The two runs disagree.")


if __name__ == "__main__":
    main()
