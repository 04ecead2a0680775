"""Trains a small classifier of colours, and saves it as a bundle for classify.c.

python export.py FOLDER [TARGET ...]
"""

import sys
from pathlib import Path

import paddle
import paddle.nn.functional as F
from paddle import nn

import sot_export


def images(labels):
    """Noise, in which the channel of the label is brighter."""
    return paddle.randn([len(labels), 3, 32, 32]) + F.one_hot(labels, 3).reshape([-1, 3, 1, 1])


def main(folder, targets=None):
    paddle.seed(0)
    trunk = nn.Conv2D(3, 16, 3), nn.BatchNorm2D(16), nn.ReLU(), nn.AdaptiveAvgPool2D(1)
    model = nn.Sequential(*trunk, nn.Flatten(), nn.Linear(16, 3))
    optimizer = paddle.optimizer.Adam(0.02, parameters=model.parameters())
    for _ in range(40):
        labels = paddle.randint(0, 3, [16])
        F.cross_entropy(model(images(labels)), labels).backward()
        optimizer.step()
        optimizer.clear_grad()

    image = images(paddle.to_tensor([2]))
    sot_export.save_native(
        model, [image], folder / "bundle", dynamic_axes={0: [0]}, targets=targets
    )
    image.numpy().tofile(folder / "image.raw")
    model.eval()
    scores = model(image)
    print(f"class {scores.argmax().item()}, score {scores.max().item():.4f}, in Paddle")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or None)
