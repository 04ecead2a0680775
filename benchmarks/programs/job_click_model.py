"""A factorisation machine with sparse tables, called through forward() as PaddleRec's trainer does."""

import laps
import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

ROWS, FIELDS, WIDTH, BATCH = 200_000, 26, 10, 256


class Clicks(nn.Layer):
    def __init__(self):
        super().__init__()
        self.single, self.paired = (
            nn.Embedding(ROWS, width, padding_idx=0, sparse=True) for width in (1, WIDTH)
        )
        self.deep = nn.LayerList([nn.Linear(FIELDS * WIDTH + 13, 256), nn.Linear(256, 128)])
        self.last = nn.Linear(128, 1)

    def forward(self, ids, dense):
        vectors = self.paired(ids)
        pairs = (vectors.sum(1).square() - vectors.square().sum(1)).sum(1, keepdim=True) / 2
        hidden = paddle.concat([vectors.flatten(1), dense], 1)
        for layer in self.deep:
            hidden = F.relu(layer(hidden))
        return F.sigmoid(self.single(ids).sum(1) + pairs + self.last(hidden))


def train_forward(model, area, batch):
    ids, dense, clicked = map(paddle.to_tensor, batch)
    chance = model.forward(ids, dense)
    area.update(np.hstack([1 - chance.numpy(), chance.numpy()]), clicked.numpy().astype("int64"))
    return F.log_loss(chance, clicked).mean()


laps.start()
paddle.seed(0)
random, model, area = np.random.default_rng(0), Clicks(), paddle.metric.Auc()
optimizer = paddle.optimizer.Adam(1e-3, parameters=model.parameters())
for step in range(1, 1201):
    dense = random.random((BATCH, 13), "float32")
    batch = random.zipf(1.2, (BATCH, FIELDS)) % ROWS, dense, (dense[:, :1] > 0.7).astype("float32")
    optimizer.clear_grad()
    loss = train_forward(model, area, batch)
    loss.backward()
    optimizer.step()
    if (step % 20 == 0 and step <= 40) or step % 100 == 0:
        laps.lap(float(loss) if step <= 40 else None)
