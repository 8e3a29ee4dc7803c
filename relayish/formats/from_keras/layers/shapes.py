"""Layers that only move, cut or repeat elements."""

from __future__ import annotations

import math
from typing import Any

from relayish import ops
from relayish.formats.from_keras.rules import Call, ranked, rule

FORMATS = (None, "channels_last", "channels_first")


def spatial_axes(call: Call, data_format: str | None) -> range:
    first = 2 if data_format == "channels_first" else 1
    return range(first, first + call.spatial)


def _pairs(call: Call, widths: Any) -> list[list[int]]:
    """Keras saves a (before, after) pair for each axis, and for one axis the bare pair."""
    return [widths] if call.spatial == 1 else widths


@rule("Flatten", data_format=FORMATS)
def _flatten(call: Call, x: Any, *, data_format: str | None = None) -> Any:
    batch, *rest = call.b.sizes(x)
    if data_format == "channels_first" and x.rank > 2:
        x = ops.moveaxis(x, 1, -1)
    return ops.reshape(x, [batch, math.prod(rest)])


@rule("Reshape")
def _reshape(call: Call, x: Any, *, target_shape: list[int]) -> Any:
    batch, *rest = call.b.sizes(x)
    # Worked out from one row, so that an empty batch has a shape too.
    free = math.prod(rest) // math.prod(size for size in target_shape if size >= 0)
    return ops.reshape(x, [batch, *(free if size < 0 else size for size in target_shape)])


@rule("Permute")
def _permute(call: Call, x: Any, *, dims: list[int]) -> Any:
    return ops.transpose(x, (0, *dims))


@rule("RepeatVector")
def _repeat_vector(call: Call, x: Any, *, n: int) -> Any:
    batch, size = call.b.sizes(x)
    return ops.broadcast_to(ops.expand_dims(x, 1), [batch, n, size])


@rule(*ranked("ZeroPadding{}"), data_format=FORMATS)
def _zero_padding(call: Call, x: Any, *, padding: Any, data_format: str | None = None) -> Any:
    widths = dict(zip(spatial_axes(call, data_format), _pairs(call, padding), strict=True))
    return ops.pad(x, [tuple(widths.get(axis, (0, 0))) for axis in range(x.rank)])


@rule(*ranked("Cropping{}"), data_format=FORMATS)
def _cropping(call: Call, x: Any, *, cropping: Any, data_format: str | None = None) -> Any:
    cuts = dict(zip(spatial_axes(call, data_format), _pairs(call, cropping), strict=True))
    pairs = [cuts.get(axis, (0, 0)) for axis in range(x.rank)]
    return x[tuple(slice(before or None, -after or None) for before, after in pairs)]


@rule(*ranked("UpSampling{}"), data_format=FORMATS, interpolation=["nearest"])
def _up_sampling(call: Call, x: Any, *, size: Any, data_format: str | None = None) -> Any:
    factors = [size] if isinstance(size, int) else size
    for axis, factor in zip(spatial_axes(call, data_format), factors, strict=True):
        sizes = call.b.sizes(x)
        before, own, after = sizes[:axis], sizes[axis], sizes[axis + 1 :]
        copies = ops.broadcast_to(ops.expand_dims(x, axis + 1), [*before, own, factor, *after])
        x = call.b.value(ops.reshape(copies, [*before, own * factor, *after]))
    return x
