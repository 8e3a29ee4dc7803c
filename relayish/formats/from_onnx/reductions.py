"""Reductions, running sums and softmax."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from relayish import ops
from relayish.formats.from_onnx.elementwise import truncated_quotient
from relayish.formats.from_onnx.node import Node, are_fixed, converts
from relayish.formats.from_onnx.shapes import marked, without_axes
from relayish.formats.importing import Traced
from relayish.ir import dtypes as dt
from relayish.ir import types as ty
from relayish.ops.differential import root
from relayish.ops.padding import pad_axis
from relayish.ops.pooling import lowest
from relayish.ops.view import along

_REDUCTIONS = ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]


def _extreme(n: Node, x: Traced, axes: tuple[int, ...], keep: bool, largest: bool) -> Any:
    """Of no elements it is the dtype's own limit."""
    if x.element == dt.BOOL:
        return (ops.any if largest else ops.all)(x, axes, keep)
    low, sizes, dims = lowest(x.element), n.b.sizes(x), x.dims
    neutral = low if largest else np.asarray(-low if x.element in ty.FLOATS else ~low)
    for axis in axes:
        if dims[axis] == 0 or dims[axis].unknown:
            x = pad_axis(x, sizes, axis, 0, 1, neutral)
    return (ops.max if largest else ops.min)(x, axes, keep)


def _log_sum_exp(n: Node, x: Traced, axes: tuple[int, ...], keep: bool) -> Any:
    top = _extreme(n, x, axes, True, True)
    top = ops.where(ops.isfinite(top), top, 0)
    result = ops.log(ops.sum(ops.exp(x - top), axes, True)) + top
    return result if keep else ops.squeeze(result, axes)


def _along(n: Node, kind: str, x: Traced, axes: tuple[int, ...], keep: bool) -> Traced:
    """The part of a reduction that can be done one axis after another."""
    if kind in ("Max", "Min"):
        return n.b.value(_extreme(n, x, axes, keep, kind == "Max"))
    if kind == "LogSumExp":
        return n.b.value(_log_sum_exp(n, x, axes, keep))
    if kind == "Mean" and x.element in ty.FLOATS:
        return n.b.value(ops.mean(x, axes, keep))
    return n.cast((ops.prod if kind == "Prod" else ops.sum)(x, axes, keep), x.element)


@converts(*(f"Reduce{kind}" for kind in _REDUCTIONS))
def _reduce(
    n: Node, x: Traced, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Any:
    kind, dtype = n.op.removeprefix("Reduce"), x.element
    axes = [] if axes is None else n.items(axes)
    if not axes and not noop_with_empty_axes:
        axes = list(range(x.rank))
    y = n.cast(x, dt.FLOAT64) if dtype in ty.INTS and kind in ("L2", "LogSum", "LogSumExp") else x
    y = n.b.value(ops.abs(y) if kind == "L1" else y * y if kind in ("L2", "SumSquare") else y)
    if are_fixed(axes):
        named = tuple(sorted({n.axis(axis, x.rank) for axis in axes}))
        y = _along(n, kind, y, named, bool(keepdims)) if named else y
        count = math.prod(n.b.sizes(x)[axis] for axis in named)
    else:
        mask = marked(n, axes, x.rank)
        for axis in range(x.rank):
            reduced = functools.partial(_along, n, kind, y, (axis,), True)
            y = _either(n, mask[axis], reduced, y)
        y = y if keepdims else without_axes(n, y, axes)
        count = ops.prod(ops.where(mask, n.b.shape(x), 1))
    if kind == "Mean" and dtype in ty.INTS:
        y = truncated_quotient(y, n.cast(count, dtype))
    return n.cast(root(y) if kind == "L2" else ops.log(y) if kind == "LogSum" else y, dtype)


def _either(n: Node, condition: Any, changed: Callable[[], Any], unchanged: Traced) -> Traced:
    return n.b.branch(condition, lambda: [changed()], lambda: [unchanged])[0]


@converts("ArgMax", "ArgMin")
def _position(
    n: Node, x: Traced, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Any:
    find = ops.argmax if n.op == "ArgMax" else ops.argmin
    if not select_last_index:
        return find(x, axis, bool(keepdims))
    return (x.shape[n.axis(axis, x.rank)] - 1) - find(ops.flip(x, axis), axis, bool(keepdims))


@converts("CumSum")
def _cumsum(n: Node, x: Traced, axis: Traced, *, exclusive: int = 0, reverse: int = 0) -> Any:
    def summed(i: int) -> Traced:
        y = ops.cumsum(ops.flip(x, i) if reverse else x, i)
        if exclusive:
            y = pad_axis(y, n.b.sizes(x), i, 1, 0, 0)[along(i, slice(-1))]
        return n.cast(ops.flip(y, i) if reverse else y, x.element)

    chosen = n.item(axis)
    if isinstance(chosen, int):
        return summed(n.axis(chosen, x.rank))
    mask, result = marked(n, [chosen], x.rank), x
    for i in range(x.rank):
        result = _either(n, mask[i], functools.partial(summed, i), result)
    return result


@converts("Softmax", "LogSoftmax", "Hardmax")
def _softmax(n: Node, x: Traced, *, axis: int | None = None) -> Any:
    """Before opset 13 these span `axis` and all later axes together."""
    first = n.axis((1 if n.opset < 13 else -1) if axis is None else axis, x.rank)
    axes = tuple(range(first, x.rank if n.opset < 13 else first + 1))
    if n.op != "Hardmax":
        over = axes if len(axes) > 1 else -1 if first == x.rank - 1 else first
        return (ops.softmax if n.op == "Softmax" else ops.log_softmax)(x, over)
    sizes = n.b.sizes(x)
    length = math.prod(sizes[i] for i in axes)
    rows = x.reshape(math.prod(sizes[:first]), length, math.prod(sizes[axes[-1] + 1 :]))
    hot = ops.argmax(rows, 1, True) == ops.arange(length)[:, None]
    return n.cast(hot.reshape(sizes), x.element)
