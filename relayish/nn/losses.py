"""Losses, with PyTorch's definitions. Classes are on the last axis, and scores are logits."""

# mypy: allow-untyped-defs, allow-untyped-calls, no-check-untyped-defs

from __future__ import annotations

import math

from relayish import ops
from relayish.dsl.functions import function
from relayish.nn.definitions import layer
from relayish.nn.sequences import in_order, live_steps
from relayish.ops.arguments import shaped_as
from relayish.ops.nested import join_shapes, where_rows

_NEVER = -1e30
"""The logarithm of an impossible path. With -inf in its place, gradients would be NaN."""


@function
def _reduced(losses, count, *, reduction):
    if reduction == "none":
        return losses
    total = ops.sum(losses)
    return total if reduction == "sum" else total / ops.astype_like(ops.maximum(count, 1), total)


@layer
def cross_entropy(
    logits, labels, mask=None, *, reduction="mean", label_smoothing=0.0, ignore_index=-100
):
    """Minus the log-probability of each of the integer `labels` [...], by `logits` [..., classes].

    A place counts unless its label is `ignore_index` or the bool `mask` [...] is false there.
    """
    labels = shaped_as(labels, logits[..., 0], "the labels and the logits without their last axis")
    counted = labels != ignore_index
    if mask is not None:
        counted = counted & shaped_as(mask, labels, "the mask and the labels")
    labels = ops.where(counted, labels, 0)
    assert ops.all((labels >= 0) & (labels < logits.shape[-1])), "a label is not one of the classes"
    # What does not count may hold anything, and must not reach the gradient.
    scores = ops.log_softmax(ops.where(counted[..., None], logits, 0))
    losses = -ops.take_along_axis(scores, labels[..., None])[..., 0]
    if label_smoothing != 0:
        losses = (1 - label_smoothing) * losses - label_smoothing * ops.mean(scores, -1)
    return _reduced(ops.where(counted, losses, 0), ops.sum(counted), reduction=reduction)


@layer
def mse_loss(prediction, target, mask=None, *, reduction="mean"):
    """The squared differences of two tensors of one shape.

    The bool `mask` covers their first axes, and is true where they count.
    """
    gap = prediction - shaped_as(target, prediction, "the target and the prediction")
    count = gap.size
    if mask is not None:
        counted = where_rows(mask, ops.ones_like(gap, bool), ops.zeros_like(gap, bool))
        gap, count = ops.where(counted, gap, 0), ops.sum(counted)
    return _reduced(gap * gap, count, reduction=reduction)


@function
def _log_sum(a, b, c):
    top = ops.stop_gradient(ops.maximum(ops.maximum(a, b), c))
    return top + ops.log(ops.exp(a - top) + ops.exp(b - top) + ops.exp(c - top))


@function
def _with_blanks(labels, between):
    """[..., S] as [..., 2S + 1], with `between` before, between and after them."""
    pairs = ops.stack([ops.full_like(labels, between), labels], -1)
    rows, count = labels.shape[:-1], labels.shape[-1]
    last = ops.astype_like(ops.full(join_shapes(rows, (1,)), between), labels)
    return ops.concatenate([ops.reshape(pairs, join_shapes(rows, (2 * count,))), last], -1)


@function
def _log_likelihood(emitted, live, skips, last):
    """Sums over the paths that end at place `last` or at the one before it.

    `emitted` [T, ..., places] has each place's score at each step. A path stays, moves on by one,
    or by two where `skips` allows.
    """
    at = ops.arange(skips.shape[-1])
    edge = ops.astype_like(ops.full(join_shapes(skips.shape[:-1], (2,)), _NEVER), emitted)
    paths = ops.broadcast_to(ops.astype_like(ops.where(at == 0, 0.0, _NEVER), emitted), skips.shape)
    for t, scores in enumerate(emitted):
        padded = ops.concatenate([edge, paths], -1)
        skipping = ops.where(skips, padded[..., :-2], _NEVER)
        paths = where_rows(live[t], _log_sum(paths, padded[..., 1:-1], skipping) + scores, paths)
    padded = ops.concatenate([edge, paths], -1)
    ends = ops.take_along_axis(padded, ops.stack([last + 1, last + 2], -1))
    return _log_sum(ends[..., 0], ends[..., 1], _NEVER)


@layer
def ctc_loss(
    logits, labels, lengths=None, label_lengths=None, *,
    blank=0, time_major=True, reduction="mean", zero_infinity=False,
):  # fmt: skip
    """Connectionist temporal classification, of `logits` [T, ..., classes] and `labels` [..., S].

    `lengths` are the rows' steps. Without `label_lengths`, a row's labels end at its first negative
    one. The mean is over the rows, of each one's loss divided by its number of labels.
    """
    steps = in_order(logits, time_major=time_major, reverse=False)
    classes, room = steps.shape[-1], labels.shape[-1]
    rows = ops.zeros(steps.shape[1:-1], bool)
    if label_lengths is None:
        label_lengths = ops.sum(ops.cumsum(labels < 0, -1) == 0, -1)
    counts = shaped_as(label_lengths, rows, "the labels' lengths and the batch")
    assert ops.all((counts >= 0) & (counts <= room)), "a label length is negative, or too great"
    assert (blank >= -classes) & (blank < classes), "`blank` is not one of the classes"
    empty, real = blank % classes, ops.arange(room) < counts[..., None]
    labels = shaped_as(labels, real, "the labels and the batch")
    known = (labels >= 0) & (labels < classes) & (labels != empty)
    assert ops.all(known | ~real), "a label is the blank, or is not one of the classes"

    live = ops.ones(steps.shape[:-1], bool)
    if lengths is not None:
        lengths = shaped_as(lengths, rows, "the lengths and the batch")
        live = live_steps(steps, lengths, None, time_major=True, reverse=False)
    scores = ops.maximum(ops.log_softmax(ops.where(live[..., None], steps, 0)), _NEVER)
    places = _with_blanks(ops.where(real, labels, empty), empty)
    # A blank may be skipped, unless it parts two equal labels. Two back from a blank is a blank.
    skips = places != ops.take(places, ops.maximum(ops.arange(2 * room + 1) - 2, 0), -1)
    every_step = ops.broadcast_to(places, join_shapes((len(steps),), places.shape))
    total = _log_likelihood(ops.take_along_axis(scores, every_step), live, skips, 2 * counts)

    losses = ops.where(total < _NEVER / 2, 0.0 if zero_infinity else math.inf, -total)
    if reduction == "mean":
        losses = losses / ops.astype_like(ops.maximum(counts, 1), losses)
    return _reduced(losses, losses.size, reduction=reduction)
