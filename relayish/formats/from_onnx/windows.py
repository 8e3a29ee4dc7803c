"""Convolutions and pools."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from relayish import ops
from relayish.formats.from_onnx.node import Node, converts
from relayish.formats.importing import Traced
from relayish.ops.differential import root
from relayish.ops.padding import pad_axis
from relayish.ops.pooling import lowest
from relayish.ops.view import along
from relayish.ops.windows import each_axis, node_windows, slides

_AUTO = {"NOTSET": None, "": None, "VALID": 0, "SAME_UPPER": "same", "SAME_LOWER": "same_lower"}
PADDINGS = tuple(_AUTO)
Ints = list[int] | None


def _geometry(n: Node, auto_pad: str, pads: Ints, strides: Ints, dilations: Ints) -> dict[str, Any]:
    padding: Any = _AUTO[auto_pad]
    if padding is not None and any(pads or ()):
        raise n.invalid(f"`pads` cannot be given with auto_pad={auto_pad}")
    if padding is None:
        half = len(pads or ()) // 2
        padding = tuple(zip(pads[:half], pads[half:], strict=True)) if pads and any(pads) else 0
    return {
        "stride": tuple(strides) if strides else 1,
        "padding": padding,
        "dilation": tuple(dilations) if dilations else 1,
    }


def _check_kernel(n: Node, weight: Traced, kernel_shape: Ints) -> None:
    taps = [size.value for size in weight.dims[2:]]
    if kernel_shape and None not in taps and taps != kernel_shape:
        message = f"`kernel_shape` is {kernel_shape}, but the weight is {weight.type}"
        raise n.b.error("shape-mismatch", message)


@converts("Conv", auto_pad=PADDINGS)
def _conv(
    n: Node, x: Traced, weight: Traced, bias: Traced | None = None, *, auto_pad: str = "NOTSET",
    dilations: Ints = None, group: int = 1, kernel_shape: Ints = None, pads: Ints = None,
    strides: Ints = None,
) -> Any:  # fmt: skip
    _check_kernel(n, weight, kernel_shape)
    return ops.conv(
        x, weight, bias, groups=group, **_geometry(n, auto_pad, pads, strides, dilations)
    )


@converts("ConvTranspose", auto_pad=PADDINGS)
def _conv_transpose(
    n: Node, x: Traced, weight: Traced, bias: Traced | None = None, *, auto_pad: str = "NOTSET",
    dilations: Ints = None, group: int = 1, kernel_shape: Ints = None, output_padding: Ints = None,
    output_shape: Ints = None, pads: Ints = None, strides: Ints = None,
) -> Any:  # fmt: skip
    """`output_shape` overrides the padding."""
    _check_kernel(n, weight, kernel_shape)
    options = _geometry(n, auto_pad, pads, strides, dilations)
    extra = each_axis(tuple(output_padding) if output_padding else 0, x.rank - 2)
    if not output_shape:
        return ops.conv_transpose(x, weight, bias, output_padding=extra, groups=group, **options)
    options["padding"] = 0
    moves = slides(n.b.sizes(x)[2:], n.b.sizes(weight)[2:], options)
    # With a stride of room to spare, every size that can be asked for is a slice.
    spare = tuple(more + move.stride for more, move in zip(extra, moves, strict=True))
    y = ops.conv_transpose(x, weight, bias, output_padding=spare, groups=group, **options)
    wanted = output_shape[2 - x.rank :]
    for axis, (move, more, size) in enumerate(zip(moves, extra, wanted, strict=True), 2):
        surplus = ops.maximum((move.size - 1) * move.stride + move.span + more - size, 0)
        start = surplus // 2 if auto_pad == "SAME_UPPER" else surplus - surplus // 2
        y = y[along(axis, slice(start, start + size))]
    return y.reshape((*n.b.sizes(n.b.value(y))[:2], *wanted))


def _positions_of_maxima(n: Node, x: Traced, options: dict[str, Any], column_major: bool) -> Any:
    """Positions in the flattened input."""
    sizes = n.b.sizes(x)
    numbered = ops.arange(math.prod(sizes))
    if column_major:
        numbered = numbered.reshape((*sizes[:2], *sizes[:1:-1]))
        numbered = ops.transpose(numbered, (0, 1, *range(x.rank - 1, 1, -1)))
    else:
        numbered = numbered.reshape(sizes)
    moves = slides(sizes[2:], options["kernel_size"], options)

    def windows(y: Any, fill: Any) -> Any:
        shape = list(sizes)
        for axis, move in enumerate(moves, 2):
            y = pad_axis(y, shape, axis, move.edges[0], move.edges[1] + move.overhang, fill)
        for axis, move in enumerate(moves, 2):
            y = node_windows(y, axis, move)
        return y.reshape((*sizes[:2], *(m.count for m in moves), math.prod(options["kernel_size"])))

    values, places = windows(x, lowest(x.element)), windows(numbered, np.array(-1))
    best = (values == ops.max(values, -1, True)) & (places >= 0)
    return ops.take_along_axis(places, ops.argmax(best, -1, True), -1)[..., 0]


@converts("MaxPool", auto_pad=PADDINGS, storage_order=(0, 1))
def _max_pool(
    n: Node, x: Traced, *, kernel_shape: list[int], auto_pad: str = "NOTSET", ceil_mode: int = 0,
    dilations: Ints = None, pads: Ints = None, storage_order: int = 0, strides: Ints = None,
) -> Any:  # fmt: skip
    options = _geometry(n, auto_pad, pads, strides, dilations)
    options |= {"kernel_size": tuple(kernel_shape), "ceil_mode": bool(ceil_mode)}
    y = n.b.value(ops.max_pool(x, **options))
    return (y, _positions_of_maxima(n, x, options, bool(storage_order))) if n.wants(1) else y


@converts("AveragePool", auto_pad=PADDINGS)
def _average_pool(
    n: Node, x: Traced, *, kernel_shape: list[int], auto_pad: str = "NOTSET", ceil_mode: int = 0,
    count_include_pad: int = 0, dilations: Ints = None, pads: Ints = None, strides: Ints = None,
) -> Any:  # fmt: skip
    options = _geometry(n, auto_pad, pads, strides, dilations) | {"ceil_mode": bool(ceil_mode)}
    return ops.avg_pool(x, kernel_shape, count_include_pad=bool(count_include_pad), **options)


@converts("LpPool", auto_pad=PADDINGS)
def _lp_pool(
    n: Node, x: Traced, *, kernel_shape: list[int], auto_pad: str = "NOTSET", ceil_mode: int = 0,
    dilations: Ints = None, p: int = 2, pads: Ints = None, strides: Ints = None,
) -> Any:  # fmt: skip
    options = _geometry(n, auto_pad, pads, strides, dilations) | {"ceil_mode": bool(ceil_mode)}
    y, sizes = ops.abs(x) ** p, n.b.sizes(x)
    for axis, move in enumerate(slides(sizes[2:], kernel_shape, options), 2):
        before, after = move.edges
        y = pad_axis(y, sizes, axis, before, after + move.overhang, np.zeros((), x.element))
        y, sizes[axis] = ops.sum(node_windows(y, axis, move), -1), move.count
    return root(y, p)


@converts("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(n: Node, x: Traced) -> Any:
    pool = ops.max if n.op == "GlobalMaxPool" else ops.mean
    return pool(x, tuple(range(2, x.rank)), True)


@converts("GlobalLpPool")
def _global_lp_pool(n: Node, x: Traced, *, p: int = 2) -> Any:
    return root(ops.sum(ops.abs(x) ** p, tuple(range(2, x.rank)), True), p)
