"""Convolution, pooling, padding, softmax and layer norm as ONNX's own operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from relayish.formats.exporting.calls import Call, fixed_edges
from relayish.formats.exporting.graph import Tensor
from relayish.formats.exporting.tensors import Tensors
from relayish.formats.exporting.writer import Declined
from relayish.formats.to_onnx.operators import reduction
from relayish.ir import dtypes as dt
from relayish.ops.record import normal_axes
from relayish.ops.windows import Slide, each_axis

_AUTOMATIC = {"same": "SAME_UPPER", "same_lower": "SAME_LOWER"}


def _window(moves: Sequence[Slide]) -> dict[str, Any]:
    attrs: dict[str, Any] = {
        "kernel_shape": [move.taps for move in moves],
        "strides": [move.stride for move in moves],
    }
    if any(move.dilation > 1 for move in moves):
        attrs["dilations"] = [move.dilation for move in moves]
    edges = [pair for move in moves if (pair := fixed_edges(move))]
    if len(edges) == len(moves):
        return attrs | {"pads": [pair[end] for end in (0, 1) for pair in edges]}
    if "dilations" in attrs or any(move.taps < move.stride for move in moves):
        raise Declined
    return attrs | {"auto_pad": _AUTOMATIC[moves[0].padding]}


def _conv(g: Tensors, call: Call) -> Tensor:
    return g.node("Conv", call.args, call.result, group=call["groups"], **_window(call.slides()))


def _conv_transpose(g: Tensors, call: Call) -> Tensor:
    moves = call.slides()
    extras = each_axis(call["output_padding"], len(moves))
    pairs = zip(extras, moves, strict=True)
    if call["padding"] in _AUTOMATIC or any(extra >= move.stride for extra, move in pairs):
        raise Declined
    attrs = _window(moves) | {"group": call["groups"], "output_padding": list(extras)}
    return g.node("ConvTranspose", call.args, call.result, **attrs)


def _pool(g: Tensors, call: Call) -> Tensor:
    moves = call.slides()
    attrs, op = _window(moves), "MaxPool" if call.name == "max_pool" else "AveragePool"
    # Runtimes differ on a last window that hangs over the end, and refuse padding past a window.
    hangs = any(m.ceil and m.stride > 1 and (m.size is None or m.overhang) for m in moves)
    wide = any(max(fixed_edges(move) or (0,)) >= move.taps for move in moves)
    if hangs or wide or len(moves) > 3 or (op == "AveragePool" and "dilations" in attrs):
        raise Declined
    if op == "AveragePool":
        attrs["count_include_pad"] = int(call["count_include_pad"])
    return g.node(op, call.args, call.result, **attrs)


def _pad(g: Tensors, call: Call) -> Tensor:
    (x, value), mode = call.args, call["mode"]
    pairs = np.broadcast_to(np.array(call["pad_width"], np.int64), (x.rank, 2))
    too_far = any(
        size is not None and max(p) >= size
        for size, p in zip(x.shape, pairs, strict=True)
        if any(p)
    )
    if not x.rank or mode in ("symmetric", "wrap") or (mode == "reflect" and too_far):
        raise Declined
    inputs = [x, g.constant(pairs.T.ravel()), *([value] if mode == "constant" else [])]
    return g.node("Pad", inputs, call.result, mode=mode)


def _mean(g: Tensors, call: Call) -> Tensor:
    (x,) = call.args
    axes = normal_axes(call["axis"], x.rank)
    return reduction("ReduceMean", g, call.result, x, axes, call["keepdims"]) if axes else x


def _softmax(g: Tensors, call: Call) -> Tensor:
    (x,) = call.args
    if len(axes := normal_axes(call["axis"], x.rank)) != 1:
        raise Declined
    return g.node("Softmax" if call.name == "softmax" else "LogSoftmax", [x], x.spec, axis=axes[0])


def _layer_norm(g: Tensors, call: Call) -> Tensor:
    x, axes = call["x"], sorted(normal_axes(call["axis"], call["x"].rank))
    if not axes or axes != list(range(axes[0], x.rank)) or None in (shape := x.shape[axes[0] :]):
        raise Declined
    weight = call["weight"] or g.constant(np.ones(shape, x.dtype))
    inputs = [x, weight, *filter(None, [call["bias"]])]
    if x.dtype != dt.FLOAT32 or any(part.shape != shape for part in inputs[1:]):
        raise Declined
    return g.node("LayerNormalization", inputs, x.spec, axis=axes[0], epsilon=float(call["eps"]))


RULES: dict[str, Callable[..., Any]] = {
    "conv": _conv, "conv_transpose": _conv_transpose, "max_pool": _pool, "avg_pool": _pool,
    "pad_with": _pad, "mean": _mean, "softmax": _softmax, "log_softmax": _softmax,
    "layer_norm": _layer_norm,
}  # fmt: skip
