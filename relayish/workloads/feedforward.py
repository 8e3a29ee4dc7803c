"""Workloads with no control flow."""

from __future__ import annotations

from relayish.ir.data import Record
from relayish.workloads import models
from relayish.workloads.weights import Weights
from relayish.workloads.workload import MOST_LAYERS, Workload, checked, factory, whole_number


@factory
def mlp(
    *, batch: int = 16, input: int = 784, hidden: int = 256, layers: int = 2, classes: int = 10,
    seed: int = 0,
) -> Workload:  # fmt: skip
    """`layers` dense layers with ReLU, then one with softmax. Gives [batch, classes]."""
    whole_number("layers", layers, most=MOST_LAYERS)
    random, widths = Weights(seed), [input] + [hidden] * (layers - 1)
    params = {
        "hidden": tuple(random.dense(width, hidden, gain=6**0.5) for width in widths),
        "head": random.dense(hidden, classes),
    }
    return checked(models.mlp, params, (random.normal(batch, input),), options={"layers": layers})


@factory
def resnet(
    *, batch: int = 1, image: int = 32, channels: int = 16, blocks: int = 3, classes: int = 10,
    seed: int = 0,
) -> Workload:  # fmt: skip
    """Three stages of `blocks` residual blocks on [batch, 3, image, image]: by default, ResNet-20.

    Gives the logits [batch, classes].
    """
    whole_number("blocks", blocks, most=MOST_LAYERS)
    random = Weights(seed)

    def unit(inputs: int, outputs: int, kernel: int = 3, gain: float = 6**0.5) -> Record:
        return random.conv_norm(inputs, outputs, kernel, gain)

    def block(inputs: int, outputs: int) -> Record:
        shortcut = {"shortcut": unit(inputs, outputs, 1)} if inputs != outputs else {}
        # A small gain at the end of each block keeps the sum from growing with the depth.
        first, second = unit(inputs, outputs), unit(outputs, outputs, gain=blocks**-0.5)
        return Record(first=first, second=second, **shortcut)

    def stage(inputs: int, outputs: int) -> tuple[Record, ...]:
        return tuple(block(outputs if index else inputs, outputs) for index in range(blocks))

    one, two, four = channels, 2 * channels, 4 * channels
    params = {
        "stem": unit(3, one),
        "stages": (stage(one, one), stage(one, two), stage(two, four)),
        "head": random.dense(four, classes),
    }
    inputs = (random.normal(batch, 3, image, image),)
    return checked(models.resnet, params, inputs, options={"blocks": blocks})
