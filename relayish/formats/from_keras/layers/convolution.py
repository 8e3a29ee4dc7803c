"""Convolution and pooling. Keras puts channels last, and relayish's operators put them second."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from relayish import ops
from relayish.formats.from_keras.layers.activations import activate
from relayish.formats.from_keras.layers.shapes import FORMATS, spatial_axes
from relayish.formats.from_keras.rules import Call, ranked, rule, with_bias

PADDINGS = ("valid", "same", "causal")
Sizes = Sequence[int]


def inward(x: Any, data_format: str | None, axis: int = 1) -> Any:
    return x if data_format == "channels_first" else ops.moveaxis(x, -1, axis)


def outward(y: Any, data_format: str | None, axis: int = 1) -> Any:
    return y if data_format == "channels_first" else ops.moveaxis(y, axis, -1)


def filters_first(kernel: np.ndarray) -> np.ndarray:
    """From [...sizes, a, b] to [b, a, ...sizes]."""
    return np.moveaxis(kernel, (-1, -2), (0, 1))


def _padding(padding: str, kernel_size: Sizes, dilation: Sizes) -> Any:
    return [((kernel_size[0] - 1) * dilation[0], 0)] if padding == "causal" else padding


@rule(*ranked("Conv{}"), slots=with_bias("kernel"), padding=PADDINGS, data_format=FORMATS)
def _conv(
    call: Call, x: Any, *, filters: int, kernel_size: Sizes, strides: Sizes, padding: str,
    dilation_rate: Sizes, data_format: str | None = None, groups: int = 1, activation: Any = None,
    use_bias: bool = True,
) -> Any:  # fmt: skip
    kernel = filters_first(call.array("kernel", *kernel_size, None, filters))
    y = ops.conv(
        inward(call.floats(x), data_format), call.constant("kernel", kernel),
        call.weight("bias", filters), tuple(strides), _padding(padding, kernel_size, dilation_rate),
        tuple(dilation_rate), groups,
    )  # fmt: skip
    return activate(call, outward(y, data_format), activation=activation)


def _separable(
    call: Call, x: Any, *, kernel_size: Sizes, strides: Sizes, padding: str, filters: Any = None,
    dilation_rate: Sizes | None = None, depth_multiplier: int = 1, data_format: str | None = None,
    activation: Any = None, use_bias: bool = True,
) -> Any:  # fmt: skip
    """Each channel by itself; then, if the layer has a second kernel, across the channels."""
    depthwise = call.array("depthwise_kernel", *kernel_size, None, depth_multiplier)
    kernel = filters_first(depthwise.reshape(*kernel_size, 1, -1))
    dilation = tuple(dilation_rate or [1] * len(kernel_size))
    alone = "pointwise_kernel" not in call.layer.weights
    y = ops.conv(
        inward(call.floats(x), data_format), call.constant("depthwise_kernel", kernel),
        call.weight("bias", len(kernel)) if alone else None, tuple(strides),
        _padding(padding, kernel_size, dilation), dilation, depthwise.shape[-2],
    )  # fmt: skip
    if not alone:
        across = call.array("pointwise_kernel", *[1] * len(kernel_size), len(kernel), filters)
        kernel = filters_first(across)
        y = ops.conv(y, call.constant("pointwise_kernel", kernel), call.weight("bias", filters))
    return activate(call, outward(y, data_format), activation=activation)


for _kind, _slots in (
    ("DepthwiseConv{}", with_bias("depthwise_kernel")),
    ("SeparableConv{}", with_bias("depthwise_kernel", "pointwise_kernel")),
):
    rule(*ranked(_kind)[:2], slots=_slots, padding=PADDINGS, data_format=FORMATS)(_separable)


@rule(*ranked("Conv{}Transpose"), slots=with_bias("kernel"), padding=PADDINGS[:2])
def _conv_transpose(
    call: Call, x: Any, *, filters: int, kernel_size: Sizes, strides: Sizes, padding: str,
    dilation_rate: Sizes | None = None, output_padding: Any = None, data_format: str | None = None,
    activation: Any = None, use_bias: bool = True,
) -> Any:  # fmt: skip
    """The gradient of the convolution that takes Keras's output size to the input's."""
    dilation = tuple(dilation_rate or [1] * len(kernel_size))
    extras = output_padding if isinstance(output_padding, list) else [output_padding] * len(strides)
    cuts, added = [], []
    for size, stride, rate, extra in zip(kernel_size, strides, dilation, extras, strict=True):
        span = (size - 1) * rate + 1
        # What the result has beyond (length - 1) * stride.
        if extra is None:
            tail = stride if padding == "same" else max(span, stride)
        else:
            tail = extra + (span % 2 if padding == "same" else span)
        cut = max(span - tail, 0)
        cuts.append((cut // 2, cut - cut // 2))
        added.append(max(tail - span, 0))
    kernel = filters_first(call.array("kernel", *kernel_size, filters, None))
    y = ops.conv_transpose(
        inward(call.floats(x), data_format), call.constant("kernel", kernel),
        call.weight("bias", filters), tuple(strides), cuts, tuple(added), 1, dilation,
    )  # fmt: skip
    return activate(call, outward(y, data_format), activation=activation)


@rule(*ranked("MaxPooling{}", "AveragePooling{}"), padding=PADDINGS[:2], data_format=FORMATS)
def _pooling(
    call: Call, x: Any, *, pool_size: Sizes, strides: Sizes | None, padding: str,
    data_format: str | None = None,
) -> Any:  # fmt: skip
    given = inward(call.floats(x), data_format), tuple(pool_size), tuple(strides or pool_size)
    if call.layer.kind.startswith("Max"):
        return outward(ops.max_pool(*given, padding), data_format)
    return outward(ops.avg_pool(*given, padding, count_include_pad=False), data_format)


@rule(*ranked("GlobalMaxPooling{}", "GlobalAveragePooling{}"), data_format=FORMATS)
def _global_pooling(
    call: Call, x: Any, mask: Any = None, *, data_format: str | None = None, keepdims: bool = False
) -> Any:
    axes, mask = tuple(spatial_axes(call, data_format)), call.mask(x, mask)
    if "Max" in call.layer.kind:
        return ops.max(x, axes, keepdims)
    if mask is None or call.spatial > 1:
        return ops.mean(call.floats(x), axes, keepdims)
    counted = ops.expand_dims(mask, 3 - axes[0])
    total = ops.sum(ops.where(counted, call.floats(x), 0), axes, keepdims)
    return total / ops.sum(call.floats(counted), axes, keepdims)
