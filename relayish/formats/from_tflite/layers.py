"""Dense layers, convolution, pooling, normalisation and softmax. The files put channels last."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from relayish import ops
from relayish.formats.from_tflite.graphs import Node, Rule

_L2_FLOOR = 1e-6  # LiteRT's


def _fully_connected(node: Node) -> Any:
    x, weight, bias = node[0], node[1], node.get(2)
    width = node.builder.sizes(weight)[-1]
    fits = x.rank == 2 and x.dims[-1] == weight.dims[-1]
    if not fits and not node.option("keepNumDims"):
        x = ops.reshape(x, (-1, width))
    if bias is not None and bias.rank != 1:
        bias = ops.ravel(bias)
    return node.activated(ops.dense(node.factor(x), weight, bias))


def _batch_matmul(node: Node) -> Any:
    a, b = node.builder.broadcast(node[0], node[1], skip=2)
    a = ops.swapaxes(a, -1, -2) if node.option("adjointLhs") else a
    return node.factor(a) @ (ops.swapaxes(b, -1, -2) if node.option("adjointRhs") else b)


def _window(node: Node, axes: str = "HW") -> dict[str, Any]:
    strides = tuple(node.option(f"stride{axis}") for axis in axes)
    dilation = tuple(node.option(f"dilation{axis}Factor", 1) for axis in axes)
    return {
        "stride": strides,
        "dilation": dilation,
        "padding": 0 if node.option("padding") else "same",
    }


def _channels_first(node: Node, function: Callable[..., Any], x: Any, *args: Any, **kw: Any) -> Any:
    x = node.factor(ops.moveaxis(x, -1, 1))
    return node.activated(ops.moveaxis(function(x, *args, **kw), 1, -1))


def _groups(node: Node, channels: Any, each: Any) -> int:
    if channels.value is None:
        return 1
    if not each.value or channels.value % each.value:
        raise node.invalid(f"has {channels} channels, which is no multiple of its weight's {each}")
    return int(channels.value // each.value)


def _conv(node: Node) -> Any:
    x, weight, window = node[0], node[1], _window(node)
    groups = _groups(node, x.dims[-1], weight.dims[-1])
    if x.rank == 4 and (*weight.dims[1:-1], *window["stride"], groups) == (1,) * 5:
        return node.activated(ops.dense(node.factor(x), weight[:, 0, 0], node.get(2)))
    weight = ops.moveaxis(weight, -1, 1)
    return _channels_first(node, ops.conv, x, weight, node.get(2), groups=groups, **window)


def _conv_3d(node: Node) -> Any:
    weight = ops.transpose(node[1], (4, 3, 0, 1, 2))
    return _channels_first(node, ops.conv, node[0], weight, node.get(2), **_window(node, "DHW"))


def _depthwise_conv(node: Node) -> Any:
    x, weight = node[0], ops.moveaxis(node[1], -1, 0)
    groups = x.dims[-1].value or node[1].dims[-1].value // node.option("depthMultiplier")
    return _channels_first(node, ops.conv, x, weight, node.get(2), groups=groups, **_window(node))


def _transpose_conv(node: Node) -> Any:
    """The full result is cut to the given size, where the forward convolution would pad."""
    sizes, weight, x, window = node.items(0), node[1], node[2], _window(node)
    kernels = ops.transpose(weight, (3, 0, 1, 2))
    full = ops.conv_transpose(node.factor(ops.moveaxis(x, -1, 1)), kernels, stride=window["stride"])
    # Positions past the last window receive nothing but the bias.
    full = ops.pad(
        ops.moveaxis(full, 1, -1), ((0, 0), *((0, n - 1) for n in window["stride"]), (0, 0))
    )
    key = [slice(None)]
    for size, taps, stride in zip(sizes[1:3], weight.dims[1:3], window["stride"], strict=True):
        excess = (size - 1) // stride * stride + taps.value - size
        start = node.builder.value(ops.maximum(excess, 0) // 2) if window["padding"] else 0
        key.append(slice(start, start + size))
    bias = node.get(3)
    return node.activated(full[tuple(key)] if bias is None else full[tuple(key)] + bias)


def _pool(function: Callable[..., Any]) -> Rule:
    def rule(node: Node) -> Any:
        kernel = node.option("filterHeight"), node.option("filterWidth")
        return _channels_first(node, function, node[0], kernel, **_window(node))

    return rule


def _average(x: Any, kernel: Any, **window: Any) -> Any:
    return ops.avg_pool(x, kernel, count_include_pad=False, **window)


def _softmax(node: Node) -> Any:
    beta = node.option("beta", 0.0)
    return ops.softmax(node[0] if beta == 1 else node[0] * beta)


def _l2_normalization(node: Node) -> Any:
    norm = ops.sqrt(ops.sum(ops.square(node[0]), -1, keepdims=True))
    return node.activated(node[0] / ops.maximum(norm, _L2_FLOOR))


def _rms_norm(node: Node) -> Any:
    power = ops.mean(ops.square(node[0]), -1, keepdims=True)
    return node[0] / ops.sqrt(power + node.option("epsilon", 0.0)) * node[1]


RULES: dict[str, Rule] = {
    "AVERAGE_POOL_2D": _pool(_average),
    "BATCH_MATMUL": _batch_matmul,
    "CONV_2D": _conv,
    "CONV_3D": _conv_3d,
    "DEPTHWISE_CONV_2D": _depthwise_conv,
    "FULLY_CONNECTED": _fully_connected,
    "L2_NORMALIZATION": _l2_normalization,
    "L2_POOL_2D": _pool(lambda x, kernel, **window: ops.sqrt(_average(x * x, kernel, **window))),
    "LOG_SOFTMAX": lambda node: ops.log_softmax(node[0]),
    "MAX_POOL_2D": _pool(ops.max_pool),
    "RMS_NORM": _rms_norm,
    "SOFTMAX": _softmax,
    "TRANSPOSE_CONV": _transpose_conv,
}
