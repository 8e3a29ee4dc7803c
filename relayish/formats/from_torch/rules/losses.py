"""The losses that a `forward` commonly ends in."""

from __future__ import annotations

from typing import Any

from relayish import ops
from relayish.formats.from_torch.rules.call import Call, rule
from relayish.formats.from_torch.rules.creation import strict
from relayish.formats.importing import Traced
from relayish.nn.activations import ACTIVATIONS

_NONE, _MEAN = 0, 1  # torch's numbers for `reduction`


def _reduced(losses: Any, reduction: int) -> Any:
    if reduction == _NONE:
        return losses
    return ops.mean(losses) if reduction == _MEAN else ops.sum(losses)


@rule("mse_loss l1_loss")
def _distance(c: Call, x: Traced, target: Traced, reduction: int = _MEAN) -> Any:
    gap = ops.subtract(*c.promoted(x, target))
    return _reduced(gap * gap if c.name.base == "mse_loss" else ops.abs(gap), reduction)


@rule("binary_cross_entropy_with_logits")
def _binary(
    c: Call, x: Traced, target: Traced, weight: Any, pos_weight: Any, reduction: int
) -> Any:
    share = 1 if pos_weight is None else 1 + (pos_weight - 1) * target
    losses = (1 - target) * x + share * ACTIVATIONS["softplus"](-x)
    return _reduced(losses if weight is None else losses * weight, reduction)


@rule("nll_loss_nd cross_entropy_loss")
def _classes(
    c: Call, x: Traced, target: Traced, weight: Any, reduction: int, ignore_index: int,
    label_smoothing: float = 0.0,
) -> Any:  # fmt: skip
    if label_smoothing or target.rank == x.rank:
        raise c.refuse("with label smoothing, or with probabilities as the target")
    axis, counted = min(x.rank - 1, 1), target != ignore_index
    scores = x if c.name.base == "nll_loss_nd" else ops.log_softmax(x, axis)
    at = strict(c, c.b.value(ops.where(counted, target, 0)), c.size(x, axis))
    picked = ops.squeeze(ops.take_along_axis(scores, ops.expand_dims(at, axis), axis), axis)
    shares = c.cast(counted) if weight is None else c.cast(counted) * ops.take(weight, at)
    losses = ops.where(counted, -picked * shares, 0)
    return ops.sum(losses) / ops.sum(shares) if reduction == _MEAN else _reduced(losses, reduction)
