"""Layers without a state. Each takes its input and the state dict of PyTorch's layer."""

# mypy: allow-untyped-defs, allow-untyped-calls, no-check-untyped-defs

from __future__ import annotations

from relayish import ops
from relayish.dsl.statics import at_read_time
from relayish.nn import composites
from relayish.nn.definitions import layer
from relayish.ops.nested import field_or, with_fields


@layer
def embedding(ids, w):
    """The rows of `w.weight` [count, size] at the integers `ids`."""
    return ops.take(w.weight, ids, axis=0)


@layer
def dense(x, w):
    """`torch.nn.Linear`: `w` has `weight` [out, in], and perhaps `bias` [out]."""
    w = with_fields(w, ("weight",), ("bias",))
    return ops.dense(x, w.weight, field_or(w, "bias", ops.zeros(len(w.weight), w.weight.dtype)))


@layer
def conv(x, w, *, stride=1, padding=0, dilation=1, groups=1):
    """`torch.nn.Conv1d` or `Conv2d`: `ops.conv` with `w.weight`, and perhaps `w.bias`."""
    w = with_fields(w, ("weight",), ("bias",))
    bias = field_or(w, "bias", ops.zeros(len(w.weight), w.weight.dtype))
    return ops.conv(x, w.weight, bias, stride, padding, dilation, groups)


@layer
def conv_transpose(x, w, *, stride=1, padding=0, output_padding=0, groups=1, dilation=1):
    """`torch.nn.ConvTranspose1d` or `2d`: `ops.conv_transpose` with `w.weight` and any `w.bias`."""
    w = with_fields(w, ("weight",), ("bias",))
    bias = field_or(w, "bias", ops.zeros(w.weight.shape[1] * groups, w.weight.dtype))
    return ops.conv_transpose(x, w.weight, bias, stride, padding, output_padding, groups, dilation)


@at_read_time
def _last_axes(count):
    return -1 if count == 1 else tuple(range(-count, 0))


@layer
def layer_norm(x, w=None, *, axes=1, eps=1e-5):
    """`torch.nn.LayerNorm` over the last `axes` axes. `w` has `weight`, and perhaps `bias`."""
    if w is None:
        return composites.layer_norm(x, axis=_last_axes(axes), eps=eps)
    w = with_fields(w, ("weight",), ("bias",))
    # A weight of higher rank would broadcast, and hide that `axes` was forgotten.
    weight = ops.broadcast_to(w.weight, x.shape[-axes:])
    bias = field_or(w, "bias", ops.zeros_like(weight))
    return composites.layer_norm(x, weight, bias, axis=_last_axes(axes), eps=eps)


@layer
def batch_norm(x, w, *, axis=1, eps=1e-5):
    """`torch.nn.BatchNorm` in evaluation mode, with the channels on `axis`.

    `w` has `running_mean` and `running_var`, and perhaps `weight` and `bias`.
    """
    w = with_fields(w, ("running_mean", "running_var"), ("weight", "bias", "num_batches_tracked"))
    scale = field_or(w, "weight", ops.ones_like(w.running_var)) / ops.sqrt(w.running_var + eps)
    centred = ops.moveaxis(x, axis, -1) - w.running_mean
    return ops.moveaxis(centred * scale + field_or(w, "bias", ops.zeros_like(scale)), -1, axis)
