"""A script as tutorials write it: the loss, its derivatives and the update stand in a loop at the top."""

import laps
import paddle
from paddle import nn

laps.start()
paddle.seed(0)
wave = nn.Sequential(nn.Linear(2, 48), nn.Tanh(), nn.Linear(48, 48), nn.Tanh(), nn.Linear(48, 1))
schedule = paddle.optimizer.lr.CosineAnnealingDecay(2e-3, 4200)
optimizer = paddle.optimizer.Adam(
    schedule, parameters=wave.parameters(), grad_clip=nn.ClipGradByGlobalNorm(1.0)
)
history = []

for step in range(1, 4201):
    x, t = paddle.rand([256, 1]), paddle.rand([256, 1])
    x.stop_gradient = t.stop_gradient = False
    u = wave(paddle.concat([x, t], 1)) * x * (1 - x)
    u_x, u_t = paddle.grad(u, [x, t], create_graph=True)
    u_xx = paddle.grad(u_x, x, create_graph=True)[0]
    first = wave(paddle.concat([x, paddle.zeros_like(t)], 1)) * x * (1 - x)
    loss = (u_t - 0.1 * u_xx).square().mean() + 10 * (
        first - paddle.sin(3.14159 * x)
    ).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    schedule.step()
    history.append(loss.item())
    if step == 50 or step % 350 == 0:
        print(f"step {step}: loss {history[-1]:.5f}")
        laps.lap(history[-1] if step == 50 else None)
