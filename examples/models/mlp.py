"""A residual multi-layer perceptron and its loss, with annotations and a named batch size."""

import numpy as np

import relayish as ry
from relayish import Tensor, ops

SIDE, WIDE, NARROW, CLASSES = 6, 24, 16, 10
B = ry.dims("B")
rng = np.random.default_rng(0)


def normal(*shape):
    return 0.3 * rng.standard_normal(shape, np.float32)


LAYERS = {
    "input": (normal(SIDE * SIDE, NARROW), normal(NARROW)),
    "up": (normal(NARROW, WIDE), normal(WIDE)),
    "down": (normal(WIDE, NARROW), normal(NARROW)),
    "output": (normal(NARROW, CLASSES), normal(CLASSES)),
}


@ry.function
def linear(x, layer):
    w, b = layer
    return x @ w + b


@ry.function
def scores(images: Tensor[B, SIDE, SIDE]) -> Tensor[B, CLASSES]:
    flat = images.reshape(B, SIDE * SIDE)
    x = ops.relu(linear(flat, LAYERS["input"]))
    wide = ops.relu(linear(x, LAYERS["up"]))
    x = x + linear(wide, LAYERS["down"])
    return linear(x, LAYERS["output"])


@ry.function
def loss(images, labels: Tensor[B, ry.int64]) -> float:
    logits = scores(images)
    logs = logits - ops.log(ops.sum(ops.exp(logits), axis=1, keepdims=True))
    wanted = labels[:, None] == ops.arange(CLASSES)
    picked = ops.where(wanted, logs, 0.0)
    return -ops.sum(picked) / len(labels)


def main():
    images = normal(4, SIDE, SIDE)
    labels = np.array([3, 1, 4, 1], np.int64)
    print("loss:", ry.compile(loss)(images, labels))


if __name__ == "__main__":
    main()
