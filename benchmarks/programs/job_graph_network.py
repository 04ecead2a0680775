"""Message passing with paddle.geometric, on batches of graphs whose sizes always change."""

import laps
import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import geometric, nn

GRAPHS, WIDTH = 32, 64


class Network(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(30, WIDTH), nn.Linear(2 * WIDTH, 2)
        self.mixers = nn.LayerList([nn.Linear(2 * WIDTH, WIDTH) for _ in range(3)])
        self.norms = nn.LayerList([nn.LayerNorm(WIDTH) for _ in range(3)])

    def forward(self, atoms, senders, receivers, owners):
        nodes = self.embed(atoms)
        for mix, norm in zip(self.mixers, self.norms):
            heard = geometric.send_u_recv(nodes, senders, receivers, "mean")
            nodes = nodes + F.relu(norm(mix(paddle.concat([nodes, heard], 1))))
        return self.head(
            paddle.concat(
                [geometric.segment_mean(nodes, owners), geometric.segment_max(nodes, owners)], 1
            )
        )


def batch(random):
    sizes = random.integers(10, 40, GRAPHS)
    owners = np.repeat(np.arange(GRAPHS), sizes)
    senders = random.integers(0, len(owners), 3 * len(owners) + random.integers(50))
    receivers = (np.cumsum(sizes) - sizes)[owners[senders]] + random.integers(
        0, sizes[owners[senders]]
    )
    labels = random.integers(0, 2, GRAPHS)
    return (
        random.integers(0, 25, len(owners)) + 5 * labels[owners],
        senders,
        receivers,
        owners,
        labels,
    )


laps.start()
paddle.seed(0)
random, model = np.random.default_rng(0), Network()
optimizer = paddle.optimizer.AdamW(1e-3, parameters=model.parameters())
for step in range(1, 1501):
    *graphs, labels = map(paddle.to_tensor, batch(random))
    loss = F.cross_entropy(model(*graphs), labels)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    if step == 10 or step % 125 == 0:
        laps.lap(loss.item() if step == 10 else None)
