"""Normalisation, with the statistics that training left."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from relayish import ops
from relayish.formats.from_keras.rules import Call, Options, rule
from relayish.nn import composites

_LEAST_DEVIATION = 1e-7  # Keras's epsilon


def _axes(x: Any, axis: Any) -> tuple[int, ...]:
    listed = [] if axis is None else [axis] if isinstance(axis, int) else axis
    return tuple(sorted(range(x.rank)[a] for a in listed))


def _along(call: Call, x: Any, axes: Sequence[int], slot: str) -> Any:
    """A weight, shaped to lie along these axes of `x`. None if the layer has no such weight."""
    if slot not in call.layer.weights:
        return None
    shape = [x.dims[a].value if a in axes else 1 for a in range(min(axes, default=x.rank), x.rank)]
    return call.constant(slot, call.array(slot).reshape(shape))


def _affine_slots(options: Options) -> list[str]:
    only_scaled = bool(options.get("rms_scaling"))
    scaled, centred = options.get("scale", True), options.get("center", True)
    return ["gamma"] * bool(scaled or only_scaled) + ["beta"] * bool(centred and not only_scaled)


def _affine(call: Call, y: Any, x: Any, axes: Sequence[int]) -> Any:
    gamma, beta = (_along(call, x, axes, slot) for slot in ("gamma", "beta"))
    y = y if gamma is None else y * gamma
    return y if beta is None else y + beta


def _batch_slots(options: Options) -> list[str]:
    return [*_affine_slots(options), "moving_mean", "moving_variance"]


@rule("BatchNormalization", "SyncBatchNormalization", slots=_batch_slots, masks="keep")
def _batch(
    call: Call, x: Any, *, axis: Any, epsilon: float, center: bool = True, scale: bool = True,
    fused: Any = None,
) -> Any:  # fmt: skip
    axes = _axes(x, axis)
    mean, variance = (_along(call, x, axes, f"moving_{slot}") for slot in ("mean", "variance"))
    return _affine(call, (call.floats(x) - mean) / ops.sqrt(variance + epsilon), x, axes)


@rule("LayerNormalization", slots=_affine_slots, masks="keep")
def _layer(
    call: Call, x: Any, *, axis: Any, epsilon: float, center: bool = True, scale: bool = True,
    rms_scaling: bool = False,
) -> Any:  # fmt: skip
    axes, x = _axes(x, axis), call.floats(x)
    if rms_scaling:
        return _affine(call, x / ops.sqrt(ops.var(x, axes, True) + epsilon), x, axes)
    gamma, beta = (_along(call, x, axes, slot) for slot in ("gamma", "beta"))
    over = tuple(a - x.rank for a in axes)
    return composites.layer_norm(x, gamma, beta, axis=over if over[1:] else over[0], eps=epsilon)


@rule("RMSNormalization", slots=lambda _: ["gamma"])
def _rms(call: Call, x: Any, *, axis: Any, epsilon: float) -> Any:
    axes, x = _axes(x, axis), call.floats(x)
    return _affine(call, x / ops.sqrt(ops.mean(x * x, axes, True) + epsilon), x, axes)


@rule("GroupNormalization", slots=_affine_slots, masks="keep")
def _group(
    call: Call, x: Any, *, groups: int, axis: int, epsilon: float, center: bool = True,
    scale: bool = True,
) -> Any:  # fmt: skip
    if call.version == 2 and call.mask(x) is not None:
        message = "Keras 2's GroupNormalization of a masked input is not supported"
        raise call.b.error("unsupported-operator", message)
    (axis,) = _axes(x, axis)
    moved = call.b.value(ops.moveaxis(call.floats(x), axis, 1))
    batch, channels, *rest = sizes = call.b.sizes(moved)
    groups = channels if groups == -1 else groups
    grouped = ops.reshape(moved, [batch, groups, channels // groups, *rest])
    y = composites.layer_norm(grouped, axis=tuple(range(2, x.rank + 1)), eps=epsilon)
    return _affine(call, ops.moveaxis(ops.reshape(y, sizes), 1, axis), x, [axis])


def unit(x: Any, axes: Any, least: float) -> Any:
    """Of length 1, where the squared length is at least `least`."""
    return x / ops.sqrt(ops.maximum(ops.sum(x * x, axes, True), least))


@rule("UnitNormalization", masks="keep")
def _unit(call: Call, x: Any, *, axis: Any = -1) -> Any:
    return unit(call.floats(x), _axes(x, axis), 1e-12 if call.version == 2 else 1e-24)


def _adapted_slots(options: Options) -> Sequence[str]:
    return ("mean", "variance", "count") if options.get("mean") is None else ()


@rule("Normalization", slots=_adapted_slots, masks="keep in 3")
def _adapted(
    call: Call, x: Any, *, axis: Any, mean: Any = None, variance: Any = None, invert: bool = False
) -> Any:
    axes = _axes(x, axis)
    if mean is not None:
        kept = [x.dims[a].value for a in axes]
        for slot, given in (("mean", mean), ("variance", variance)):
            call.layer.weights[slot] = np.broadcast_to(np.squeeze(given), kept)
    mean, variance = (_along(call, x, axes, slot) for slot in ("mean", "variance"))
    deviation = ops.maximum(ops.sqrt(variance), _LEAST_DEVIATION)
    return mean + call.floats(x) * deviation if invert else (call.floats(x) - mean) / deviation
