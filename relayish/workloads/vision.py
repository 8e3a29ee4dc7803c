"""Relay's test networks on images. `channels` is the width of the first layer, and scales all."""

# A DSL function's types are inferred, so it carries no Python annotations.
# mypy: allow-untyped-defs, allow-untyped-calls, no-check-untyped-defs

from __future__ import annotations

from itertools import pairwise

from relayish import nn, ops
from relayish.diagnostics import error
from relayish.dsl.functions import function
from relayish.ir.data import Record
from relayish.workloads.models import conv_norm
from relayish.workloads.weights import Weights
from relayish.workloads.workload import MOST_LAYERS, Workload, checked, factory, whole_number

_VGG_STAGES = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}


@function
def flat(x):
    return x.reshape(len(x), -1)


@function
def deep_q(frames, convs, hidden, head):
    x = frames
    for w, stride in ((convs[0], 4), (convs[1], 2), (convs[2], 1)):
        x = ops.relu(nn.conv(x, w, stride=stride))
    return nn.dense(ops.relu(nn.dense(flat(x), hidden)), head)


@factory
def dqn(
    *, batch: int = 1, image: int = 84, channels: int = 32, actions: int = 18, seed: int = 0
) -> Workload:
    """The Atari network, on [batch, 4, image, image]. Gives the values [batch, actions]."""
    side = ((whole_number("image", image, least=36) - 8) // 4 - 3) // 2 - 1
    random, wide = Weights(seed), 2 * channels
    params = {
        "convs": (
            random.conv(4, channels, 8),
            random.conv(channels, wide, 4),
            random.conv(wide, wide, 3),
        ),
        "hidden": random.dense(wide * side * side, 16 * channels, gain=6**0.5),
        "head": random.dense(16 * channels, actions),
    }
    return checked(deep_q, params, (random.normal(batch, 4, image, image),))


@function
def generator(code, first, blocks, last):
    x = ops.relu(nn.dense(code, first)).reshape(len(code), -1, 4, 4)
    for w in blocks:
        x = ops.relu(nn.batch_norm(nn.conv_transpose(x, w.conv, stride=2, padding=1), w.norm))
    return ops.tanh(nn.conv_transpose(x, last, stride=2, padding=1))


@factory
def dcgan(*, batch: int = 1, input: int = 100, channels: int = 128, seed: int = 0) -> Workload:
    """DCGAN's generator, from [batch, input] to [batch, 3, 64, 64]. `channels` ends it."""
    random, widths = Weights(seed), [channels << shift for shift in (3, 2, 1, 0)]

    def doubling(inputs: int, outputs: int) -> Record:
        weight = random.uniform((inputs, outputs, 4, 4), (1.5 / inputs) ** 0.5)
        return Record(weight=weight, bias=random.uniform((outputs,), 0.1))

    params = {
        "first": random.dense(input, 16 * widths[0], gain=6**0.5),
        "blocks": tuple(
            Record(conv=doubling(a, b), norm=random.batch_norm(b)) for a, b in pairwise(widths)
        ),
        "last": doubling(channels, 3),
    }
    return checked(generator, params, (random.normal(batch, input),))


@function
def separable(x, w, *, stride, groups):
    x = nn.conv(x, w.depthwise.conv, stride=stride, padding=1, groups=groups)
    x = ops.relu(nn.batch_norm(x, w.depthwise.norm))
    return ops.relu(conv_norm(x, w.pointwise, padding=0))


_MOBILE = (1, 2, 4, 4, 8, 8, 16, 16, 16, 16, 16, 16, 32, 32)
_MOBILE_STRIDES = (1, 2, 1, 2, 1, 2, 1, 1, 1, 1, 1, 2, 1)


@function
def mobile(images, stem, blocks, head, *, channels):
    x = ops.relu(conv_norm(images, stem, stride=2))
    for k, stride in enumerate(_MOBILE_STRIDES):
        x = separable(x, blocks[k], stride=stride, groups=channels * _MOBILE[k])
    return ops.softmax(nn.dense(x.mean((2, 3)), head))


@factory
def mobilenet(
    *, batch: int = 1, image: int = 224, channels: int = 32, classes: int = 1000, seed: int = 0
) -> Workload:
    """MobileNet v1. Gives the probabilities [batch, classes]."""
    random, widths = Weights(seed), [channels * scale for scale in _MOBILE]
    params = {
        "stem": random.conv_norm(3, channels, 3),
        "blocks": tuple(
            Record(depthwise=random.conv_norm(1, a, 3), pointwise=random.conv_norm(a, b, 1))
            for a, b in pairwise(widths)
        ),
        "head": random.dense(widths[-1], classes),
    }
    inputs = (random.normal(batch, 3, image, image),)
    return checked(mobile, params, inputs, options={"channels": channels})


@function
def squeezing(images, stem, stages, head):
    x = ops.relu(nn.conv(images, stem, stride=2, padding=3))
    for stage in stages:
        x = ops.max_pool(x, 3, stride=2)
        for w in stage:
            x = ops.relu(nn.conv(x, w.squeeze))
            x = ops.relu(ops.concatenate([nn.conv(x, w.point), nn.conv(x, w.square, padding=1)], 1))
    return ops.softmax(ops.relu(nn.conv(x, head)).mean((2, 3)))


@factory
def squeezenet(
    *, batch: int = 1, image: int = 224, channels: int = 96, classes: int = 1000, seed: int = 0
) -> Workload:
    """SqueezeNet 1.0. Gives the probabilities [batch, classes]."""
    whole_number("image", image, least=29)
    random, unit, width = Weights(seed), -(-channels // 6), channels
    stem = random.conv(3, channels, 7)

    def fire(scale: int) -> Record:
        nonlocal width
        inputs, narrow, width = width, scale * unit, 8 * scale * unit
        return Record(
            squeeze=random.conv(inputs, narrow, 1),
            point=random.conv(narrow, 4 * narrow, 1),
            square=random.conv(narrow, 4 * narrow, 3),
        )

    stages = tuple(tuple(map(fire, scales)) for scales in ((1, 1, 2), (2, 3, 3, 4), (4,)))
    params = {"stem": stem, "stages": stages, "head": random.conv(width, classes, 1)}
    return checked(squeezing, params, (random.normal(batch, 3, image, image),))


@function
def plain_stack(images, stages, hidden, head):
    x = images
    for stage in stages:
        for w in stage:
            x = ops.relu(nn.conv(x, w, padding=1))
        x = ops.max_pool(x, 2)
    x = flat(x)
    for w in hidden:
        x = ops.relu(nn.dense(x, w))
    return ops.softmax(nn.dense(x, head))


@factory
def vgg(
    *, batch: int = 1, image: int = 224, channels: int = 64, layers: int = 11, classes: int = 1000,
    seed: int = 0,
) -> Workload:  # fmt: skip
    """VGG with 11, 13, 16 or 19 `layers`. Gives the probabilities [batch, classes]."""
    if layers not in _VGG_STAGES:
        raise error("bad-argument", f"`layers` is 11, 13, 16 or 19, not {layers}")
    side = whole_number("image", image, least=32) // 32
    random, widths = Weights(seed), [3, *(channels * scale for scale in (1, 2, 4, 8, 8))]
    dense = widths[-1] * side * side, 64 * channels, 64 * channels
    params = {
        "stages": tuple(
            tuple(random.conv(b if k else a, b, 3) for k in range(count))
            for (a, b), count in zip(pairwise(widths), _VGG_STAGES[layers], strict=True)
        ),
        "hidden": tuple(random.dense(a, b, gain=6**0.5) for a, b in pairwise(dense)),
        "head": random.dense(dense[-1], classes),
    }
    return checked(plain_stack, params, (random.normal(batch, 3, image, image),))


@function
def norm_conv(x, w, *, padding=0):
    return nn.conv(ops.relu(nn.batch_norm(x, w.norm)), w.conv, padding=padding)


@function
def densely(images, stem, stages, norm, head):
    x = ops.max_pool(ops.relu(conv_norm(images, stem, stride=2, padding=3)), 3, 2, 1)
    for stage in stages:
        for w in stage.layers:
            x = ops.concatenate([x, norm_conv(norm_conv(x, w.narrow), w.grow, padding=1)], 1)
        if "transition" in stage:
            x = ops.avg_pool(norm_conv(x, stage.transition), 2)
    return nn.dense(ops.relu(nn.batch_norm(x, norm)).mean((2, 3)), head)


@factory
def densenet(
    *, batch: int = 1, image: int = 224, channels: int = 64, blocks: int = 6, classes: int = 1000,
    seed: int = 0,
) -> Workload:  # fmt: skip
    """Four dense stages, the first of `blocks` layers: by default, DenseNet-121. Gives logits."""
    whole_number("image", image, least=29)
    whole_number("blocks", blocks, most=MOST_LAYERS // 10)
    random, growth, width, stages = Weights(seed), -(-channels // 2), channels, []
    stem = random.conv_norm(3, channels, 7)

    def unit(inputs: int, outputs: int, kernel: int) -> Record:
        return Record(norm=random.batch_norm(inputs), conv=random.conv(inputs, outputs, kernel))

    for position, count in enumerate((blocks, 2 * blocks, 4 * blocks, 8 * blocks // 3)):
        layers = tuple(
            Record(narrow=unit(width + k * growth, 4 * growth, 1), grow=unit(4 * growth, growth, 3))
            for k in range(count)
        )
        width += count * growth
        if position < 3:
            stages.append(Record(layers=layers, transition=unit(width, width := width // 2, 1)))
        else:
            stages.append(Record(layers=layers))
    params = {"stem": stem, "stages": tuple(stages), "norm": random.batch_norm(width)}
    params["head"] = random.dense(width, classes)
    return checked(densely, params, (random.normal(batch, 3, image, image),))


@function
def volume(clips, stem, blocks, head):
    x = ops.relu(conv_norm(clips, stem, stride=(1, 2, 2), padding=(1, 3, 3)))
    for w in blocks:
        if "shortcut" in w:
            y, x = conv_norm(x, w.first, stride=2), conv_norm(x, w.shortcut, stride=2, padding=0)
        else:
            y = conv_norm(x, w.first)
        x = ops.relu(x + conv_norm(ops.relu(y), w.second))
    return ops.softmax(nn.dense(x.mean((2, 3, 4)), head))


@factory
def resnet_3d(
    *, batch: int = 1, frames: int = 16, image: int = 112, channels: int = 64, blocks: int = 2,
    classes: int = 1000, seed: int = 0,
) -> Workload:  # fmt: skip
    """Four residual stages on [batch, 3, frames, image, image]: by default, 18 layers in all.

    Gives the probabilities [batch, classes].
    """
    whole_number("blocks", blocks, most=MOST_LAYERS // 10)
    random, widths = Weights(seed), [channels << stage for stage in range(4) for _ in range(blocks)]

    def block(inputs: int, outputs: int) -> Record:
        first = random.conv_norm(inputs, outputs, (3, 3, 3))
        made = Record(
            first=first, second=random.conv_norm(outputs, outputs, (3, 3, 3), blocks**-0.5)
        )
        if inputs == outputs:
            return made
        return Record(**made, shortcut=random.conv_norm(inputs, outputs, (1, 1, 1)))

    params = {
        "stem": random.conv_norm(3, channels, (3, 7, 7)),
        "blocks": tuple(block(a, b) for a, b in pairwise([channels, *widths])),
        "head": random.dense(widths[-1], classes),
    }
    return checked(volume, params, (random.normal(batch, 3, frames, image, image),))
