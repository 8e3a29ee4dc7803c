"""Inception v3, without the head that only training uses."""

# A DSL function's types are inferred, so it carries no Python annotations.
# mypy: allow-untyped-defs, allow-untyped-calls, no-check-untyped-defs

from __future__ import annotations

from typing import Any

from relayish import nn, ops
from relayish.dsl.functions import function
from relayish.ir.data import Record
from relayish.workloads.models import conv_norm
from relayish.workloads.weights import Weights
from relayish.workloads.workload import Workload, checked, factory, whole_number

_ROW, _COLUMN = (1, 7), (7, 1)
_FORK = ((384, (1, 3)), (384, (3, 1)))


def _wide(pooled: int) -> dict[str, Any]:
    paths = [(64, 1)], [(48, 1), (64, 5)], [(64, 1), (96, 3), (96, 3)]
    return {"paths": paths, "pooled": (pooled, 1)}


def _factored(n: int) -> dict[str, Any]:
    twice = [(n, 1), (n, _COLUMN), (n, _ROW), (n, _COLUMN), (192, _ROW)]
    return {"paths": ([(192, 1)], [(n, 1), (n, _ROW), (192, _COLUMN)], twice), "pooled": (192, 1)}


_FORKED = {
    "paths": ([(320, 1)], [(384, 1), _FORK], [(448, 1), (384, 3), _FORK]),
    "pooled": (192, 1),
}
_BLOCKS = (
    *map(_wide, (32, 64, 64)),
    {"paths": ([(384, 3)], [(64, 1), (96, 3), (96, 3)])},
    *map(_factored, (128, 160, 160, 192)),
    {"paths": ([(192, 1), (320, 3)], [(192, 1), (192, _ROW), (192, _COLUMN), (192, 3)])},
    *[_FORKED] * 2,
)
"""Each path lists (width, kernel). A block with no `pooled` halves the image in its last layers."""


@function
def unit(x, w, *, stride=1, padding="same"):
    return ops.relu(conv_norm(x, w, stride=stride, padding=padding))


@function
def mixed(x, w):
    parts = ()
    for path in w.paths:
        y = x
        for layer in path[:-1]:
            y = unit(y, layer)
        if "pooled" not in w:
            parts += (unit(y, path[-1], stride=2, padding=0),)
        elif "fork" in path[-1]:
            parts += (unit(y, path[-1].fork[0]), unit(y, path[-1].fork[1]))
        else:
            parts += (unit(y, path[-1]),)
    rest = unit(ops.avg_pool(x, 3, 1, 1), w.pooled) if "pooled" in w else ops.max_pool(x, 3, 2)
    return ops.concatenate((*parts, rest), 1)


@function
def inception(images, stem, blocks, head):
    x = unit(unit(unit(images, stem[0], stride=2, padding=0), stem[1], padding=0), stem[2])
    x = ops.max_pool(unit(unit(ops.max_pool(x, 3, 2), stem[3]), stem[4], padding=0), 3, 2)
    for w in blocks:
        x = mixed(x, w)
    return ops.softmax(nn.dense(x.mean((2, 3)), head))


@factory
def inception_v3(
    *, batch: int = 1, image: int = 299, channels: int = 32, classes: int = 1000, seed: int = 0
) -> Workload:
    """Gives the probabilities [batch, classes]. `channels` is the first width, and scales all."""
    whole_number("image", image, least=75)
    random = Weights(seed)

    def layer(inputs: int, spec: Any) -> tuple[Record, int]:
        if spec is _FORK:
            (row, width), (column, _) = (layer(inputs, side) for side in spec)
            return Record(fork=(row, column)), 2 * width
        width = -(-spec[0] * channels // 32)
        return random.conv_norm(inputs, width, spec[1]), width

    def path(width: int, specs: Any) -> tuple[tuple[Record, ...], int]:
        layers = []
        for spec in specs:
            made, width = layer(width, spec)
            layers.append(made)
        return tuple(layers), width

    (stem, width), blocks = path(3, [(32, 3), (32, 3), (64, 3), (80, 1), (192, 3)]), []
    for block in _BLOCKS:
        paths, widths = zip(*(path(width, specs) for specs in block["paths"]), strict=True)
        pooled = {}
        if "pooled" in block:
            pooled["pooled"], width = layer(width, block["pooled"])
        blocks.append(Record(paths=paths, **pooled))
        width += sum(widths)
    params = {"stem": stem, "blocks": tuple(blocks), "head": random.dense(width, classes)}
    return checked(inception, params, (random.normal(batch, 3, image, image),))
