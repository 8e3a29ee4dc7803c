"""Layers that merge several inputs. Keras 2 counts a row that all masks count; Keras 3, any."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from relayish import ops
from relayish.formats.from_keras.layers.normalisation import unit
from relayish.formats.from_keras.rules import Call, rule

_COMBINE = {
    "Add": ops.add, "Subtract": ops.subtract, "Multiply": ops.multiply, "Average": ops.add,
    "Maximum": ops.maximum, "Minimum": ops.minimum,
}  # fmt: skip


def _merged_mask(call: Call, masks: Sequence[Any]) -> Any:
    present = [mask for mask in masks if mask is not None]
    if not present or (call.version == 3 and len(present) < len(masks)):
        return None
    return functools.reduce(ops.logical_and if call.version == 2 else ops.logical_or, present)


def _alike(call: Call, xs: Sequence[Any]) -> Sequence[Any]:
    return xs if len({x.element for x in xs}) == 1 else [call.floats(x) for x in xs]


@rule(*_COMBINE, masks="own")
def _elementwise(call: Call, inputs: Sequence[Any]) -> Any:
    kind, masks = call.layer.kind, [call.mask(x) for x in inputs]
    rank, mask = max(x.rank for x in inputs), _merged_mask(call, masks)
    xs = [
        x if x.rank == rank else ops.expand_dims(x, tuple(range(1, 1 + rank - x.rank)))
        for x in _alike(call, inputs)
    ]
    if call.version == 3 and kind in ("Multiply", "Maximum", "Minimum"):
        return call.masked(_without_masked_rows(kind, xs, masks, mask), mask)
    y = functools.reduce(_COMBINE[kind], xs)
    return call.masked(call.floats(y) / len(xs) if kind == "Average" else y, mask)


def _without_masked_rows(kind: str, xs: Sequence[Any], masks: Sequence[Any], merged: Any) -> Any:
    """Keras 3 leaves an input out of these three where it is masked."""
    neutral = {"Multiply": 1, "Maximum": -math.inf, "Minimum": math.inf}[kind]
    kept = [
        x if mask is None else ops.where(ops.expand_dims(mask, -1), x, neutral)
        for x, mask in zip(xs, masks, strict=True)
    ]
    y = functools.reduce(_COMBINE[kind], kept)
    if merged is None:
        return y
    return ops.where(ops.expand_dims(merged, -1), y, 0 if kind == "Multiply" else xs[0])


@rule("Concatenate", masks="own")
def _concatenate(call: Call, inputs: Any, *, axis: int = -1) -> Any:
    inputs = inputs if isinstance(inputs, list) else [inputs]
    masks, rank = [call.mask(x) for x in inputs], inputs[0].rank
    y, axis = ops.concatenate(list(_alike(call, inputs)), axis), range(rank)[axis]
    if axis == rank - 1 or all(mask is None for mask in masks):
        return call.masked(y, _merged_mask(call, masks))
    rows = [
        ops.full(call.b.sizes(x)[:-1], True) if mask is None else mask
        for x, mask in zip(inputs, masks, strict=True)
    ]
    return call.masked(y, ops.concatenate(rows, axis))


@rule("Dot")
def _dot(call: Call, inputs: Sequence[Any], *, axes: Any, normalize: bool = False) -> Any:
    """The result has the batch, the first input's other axes, and then the second's."""
    pair = [axes, axes] if isinstance(axes, int) else axes
    matrices, others = [], []
    for x, axis in zip(map(call.floats, inputs), pair, strict=True):
        x = unit(x, axis, 1e-12 if call.version == 2 else 1e-14) if normalize else x
        moved = call.b.value(ops.moveaxis(x, axis, -1))
        batch, *rest, inner = call.b.sizes(moved)
        matrices.append(ops.reshape(moved, [batch, math.prod(rest), inner]))
        others += rest
    left, right = matrices
    return ops.reshape(left @ ops.swapaxes(right, 1, 2), [batch, *(others or [1])])
