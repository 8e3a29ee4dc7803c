"""Convolution, pooling, padding and softmax as TFLite's own operators, which have channels last."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from relayish.formats.exporting.calls import Call, fixed_edges
from relayish.formats.exporting.graph import Spec, Tensor
from relayish.formats.exporting.tensors import WHOLE, Tensors, is_zero
from relayish.formats.exporting.writer import Declined
from relayish.formats.to_tflite.arithmetic import reduction
from relayish.formats.to_tflite.structure import product
from relayish.ir import dtypes as dt
from relayish.ops.record import normal_axes
from relayish.ops.windows import Slide, each_axis

_SAME, _VALID = 0, 1
_MOST_PADDED = 5  # the rank that PAD takes
_NO_AXIS = Slide(1, 1, 1, 1, 0)
Pairs = Sequence[Sequence[int]]


def _planar(moves: list[Slide]) -> list[Slide]:
    """The operators have two spatial axes, so a single one becomes the width."""
    if len(moves) > 2:
        raise Declined
    return [_NO_AXIS, *moves][-2:]


def _channels_last(g: Tensors, x: Tensor) -> Tensor:
    x = g.move(x, 1, -1)
    return g.expand(x, 1) if x.rank == 3 else x


def _channels_first(g: Tensors, x: Tensor, call: Call) -> Tensor:
    return g.move(g.squeeze(x, 1) if call.args[0].rank == 3 else x, -1, 1)


def _result(call: Call, x: Tensor) -> Spec:
    _, channels, *sizes = call.result.shape
    return Spec(x.dtype, (x.shape[0], *[1, *sizes][-2:], channels))


def _padded(g: Tensors, x: Tensor, pairs: Pairs, value: Tensor | None = None) -> Tensor:
    if not np.any(pairs):
        return x
    shape = tuple(n if n is None else n + sum(p) for n, p in zip(x.shape, pairs, strict=True))
    inputs = [x, g.constant(pairs, dt.INT32)]
    if value is None or is_zero(value):
        return g.node("PAD", inputs, Spec(x.dtype, shape))
    return g.node("PADV2", [*inputs, value], Spec(x.dtype, shape))


def _is_same(move: Slide) -> bool:
    edges = fixed_edges(move)
    return move.padding == "same" or (
        edges is not None and edges == fixed_edges(replace(move, padding="same"))
    )


def _framed(
    g: Tensors, x: Tensor, moves: Sequence[Slide], same: bool, value: Tensor | None = None
) -> tuple[Tensor, dict[str, Any]]:
    """The input, padded unless it is to be `same`, and the options that place the windows."""
    options = {
        "padding": _SAME if same else _VALID,
        "strideH": moves[0].stride,
        "strideW": moves[1].stride,
    }
    if same:
        return x, options
    pairs = [(0, 0)]
    for move in moves:
        edges, hangs = fixed_edges(move), move.ceil and move.stride > 1
        if edges is None or (hangs and move.size is None):
            raise Declined
        pairs.append((edges[0], edges[1] + move.overhang))
    return _padded(g, x, [*pairs, (0, 0)], value), options


def _convolved(g: Tensors, call: Call, x: Tensor, weight: Tensor, moves: list[Slide]) -> Tensor:
    """`x` has its channels last, and `weight` is [out, height, width, in / groups]."""
    out, inner = weight.shape[0], weight.shape[3]
    if out is None or inner is None or x.shape[3] is None:
        raise Declined
    same = all(map(_is_same, moves)) and any(fixed_edges(move) != (0, 0) for move in moves)
    x, options = _framed(g, x, moves, same)
    options |= {"dilationHFactor": moves[0].dilation, "dilationWFactor": moves[1].dilation}
    bias = call.args[2] if call.args[2:] else g.zeros([out], x.dtype)
    if inner > 1 and (groups := call["groups"]) > 1 and g.target.name == "Circle":
        # onert computes a grouped convolution wrongly.
        parts = zip(
            g.split(x, groups, 3), g.split(weight, groups, 0), g.split(bias, groups, 0), strict=True
        )
        spec = Spec(x.dtype, (*_result(call, x).shape[:3], out // groups))
        y = g.concatenate([g.node("CONV_2D", part, spec, **options) for part in parts], 3)
    elif inner > 1 or call["groups"] == 1:
        y = g.node("CONV_2D", [x, weight, bias], _result(call, x), **options)
    else:
        options["depthMultiplier"] = out // call["groups"]
        inputs = [x, g.transpose(weight, (3, 1, 2, 0)), bias]
        y = g.node("DEPTHWISE_CONV_2D", inputs, _result(call, x), **options)
    return _channels_first(g, y, call)


def _conv(g: Tensors, call: Call) -> Tensor:
    moves = _planar(call.slides())
    x, weight = (_channels_last(g, part) for part in call.args[:2])
    return _convolved(g, call, x, weight, moves)


def _conv_transpose(g: Tensors, call: Call) -> Tensor:
    """A plain convolution with the mirrored kernel, over the input with zeros between its items."""
    moves, groups = _planar(call.slides()), call["groups"]
    x, weight = (_channels_last(g, part) for part in call.args[:2])
    channels, height, width, part = (size or 0 for size in weight.shape)
    if None in weight.shape or call["padding"] in ("same", "same_lower"):
        raise Declined
    weight = g.reshape(weight, [groups, channels // groups, height, width, part])
    weight = g.reshape(g.transpose(weight, (0, 4, 2, 3, 1)), [groups * part, height, width, -1])
    extras = [0, *each_axis(call["output_padding"], call.args[0].rank - 2)][-2:]
    plain, cuts = [], [WHOLE]
    for axis, (move, extra) in enumerate(zip(moves, extras, strict=True), 1):
        weight, x = g.flip(weight, axis), _spaced(g, x, axis, move.stride)
        before, after = move.shared_out(0)
        before, after = move.span - 1 - before, move.span - move.stride - after + extra
        cuts.append((max(-before, 0), min(after, 0) or None, 1))
        plain.append(Slide(None, move.taps, 1, move.dilation, (max(before, 0), max(after, 0))))
    return _convolved(g, call, g.slice(x, cuts), weight, plain)


def _spaced(g: Tensors, x: Tensor, axis: int, stride: int) -> Tensor:
    """With `stride - 1` zeros after each item."""
    if stride == 1:
        return x
    sizes = g.sizes(x)
    # Small runtimes pad no more than four axes.
    rows = g.reshape(x, [product(g, sizes[: axis + 1]), 1, product(g, sizes[axis + 1 :])])
    sizes[axis] = g.counted("multiply", sizes[axis], stride)
    return g.reshape(_padded(g, rows, [(0, 0), (0, stride - 1), (0, 0)]), sizes)


def _pool(g: Tensors, call: Call) -> Tensor:
    moves, largest = _planar(call.slides()), call.name == "max_pool"
    padded = any(fixed_edges(move) != (0, 0) for move in moves)
    hangs = any(m.ceil and m.stride > 1 and (m.size is None or m.overhang) for m in moves)
    # TFLite's own padding is left out of a mean, and zeros that are added beforehand are not.
    same = padded and not hangs and all(map(_is_same, moves)) and not call["count_include_pad"]
    exact = largest or same or not (hangs or (padded and not call["count_include_pad"]))
    if not exact or any(move.dilation > 1 for move in moves):
        raise Declined
    value = g.constant(-math.inf, dt.FLOAT32) if largest else None
    x, options = _framed(g, _channels_last(g, call.args[0]), moves, same, value)
    options |= {"filterHeight": moves[0].taps, "filterWidth": moves[1].taps}
    y = g.node("MAX_POOL_2D" if largest else "AVERAGE_POOL_2D", [x], _result(call, x), **options)
    return _channels_first(g, y, call)


def _pad(g: Tensors, call: Call) -> Tensor:
    (x, value), mode = call.args, call["mode"]
    pairs = np.broadcast_to(np.array(call["pad_width"]), (x.rank, 2)).tolist()
    if not 0 < x.rank <= _MOST_PADDED or x.dtype == dt.BOOL or mode in ("edge", "wrap"):
        raise Declined
    if mode == "constant":
        return _padded(g, x, pairs, value)
    if any(max(p) >= (size or 1) for size, p in zip(x.shape, pairs, strict=True)):
        raise Declined
    inputs = [x, g.constant(pairs, dt.INT32)]
    return g.node("MIRROR_PAD", inputs, call.result, mode=int(mode == "symmetric"))


def _mean(g: Tensors, call: Call) -> Tensor:
    (x,) = call.args
    axes = normal_axes(call["axis"], x.rank)
    if axes and (made := x.source("transpose")) and not call["keepdims"]:
        kept = [source for k, source in enumerate(made.attrs["axes"]) if k not in axes]
        if kept == sorted(kept):
            x, axes = made.inputs[0], tuple(made.attrs["axes"][k] for k in axes)
    return reduction("MEAN", g, call.result, x, axes, call["keepdims"]) if axes else x


def _softmax(g: Tensors, call: Call) -> Tensor:
    (x,) = call.args
    if len(axes := normal_axes(call["axis"], x.rank)) != 1:
        raise Declined
    x, options = g.move(x, axes[0], -1), {"beta": 1.0} if call.name == "softmax" else {}
    return g.move(g.node(call.name.upper(), [x], x.spec, **options), -1, axes[0])


RULES: dict[str, Callable[..., Any]] = {
    "conv": _conv, "conv_transpose": _conv_transpose, "max_pool": _pool, "avg_pool": _pool,
    "pad_with": _pad, "mean": _mean, "softmax": _softmax, "log_softmax": _softmax,
}  # fmt: skip
