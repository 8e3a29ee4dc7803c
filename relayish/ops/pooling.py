"""Max and average pooling. Both are separable, so they expand to one axis at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from relayish.ir import types as ty
from relayish.ir.graph import prim
from relayish.ops import reduction
from relayish.ops.create import typed
from relayish.ops.elementwise import add, maximum
from relayish.ops.padding import is_zero, pad_axis, sizes
from relayish.ops.record import Context, Family, define, is_flag, public, shaped
from relayish.ops.view import broadcast_to, moveaxis
from relayish.ops.windows import (
    Slide,
    array_windows,
    each_axis,
    is_counts,
    is_padding,
    node_windows,
    slides,
    spatial_rank,
    window_counts,
)

_MOST_TAPS = 8
"""Up to here, taps are combined elementwise, along the channels; a short reduction is not."""


def lowest(dtype: str) -> Any:
    return np.array(-np.inf if dtype in ty.FLOATS else np.iinfo(dtype).min, dtype)


def _moves(shape: Sequence[Any], attrs: Any) -> list[Slide]:
    return slides(shape[2:], each_axis(attrs["kernel_size"], len(shape) - 2), attrs)


def _rule(allowed: frozenset[str]) -> Callable[[Context], ty.Type]:
    def rule(c: Context) -> ty.Type:
        c.gives(c.dtype(0, allowed=allowed))
        spatial_rank(c, x := c.tensor(0))
        return shaped((*x.shape[:2], *window_counts(c, _moves(x.shape, c.attrs))), x.dtype)

    return rule


def _max_pool(x: Any, **attrs: Any) -> Any:
    fill = lowest(x.dtype.name)
    windows = array_windows(x, _moves(x.shape, attrs), fill, fill)
    return windows.max(tuple(range(x.ndim, windows.ndim)))


def _avg_pool(x: Any, count_include_pad: bool, **attrs: Any) -> Any:
    moves, taps = _moves(x.shape, attrs), tuple(range(x.ndim, 2 * x.ndim - 2))
    total = array_windows(x, moves, 0, 0).sum(taps, np.float64)
    count = array_windows(np.ones((1, 1, *x.shape[2:])), moves, count_include_pad, 0).sum(taps)
    return (total / count).astype(x.dtype)


def _pooled(x: Any, axis: int, move: Slide, pair: Any, whole: Any) -> Any:
    if move.taps > _MOST_TAPS and move.dilation == 1 and is_zero(move.padded - move.taps):
        return whole(x, axis, keepdims=True)
    windows = node_windows(x, axis, move)
    if move.taps > _MOST_TAPS:
        return whole(windows, -1)
    return functools.reduce(pair, [windows[..., tap] for tap in range(move.taps)])


def _pooled_axes(x: Any, shape: list[Any], attrs: Any, fill: Any, pair: Any, whole: Any) -> Any:
    """Pool [N, C, ...sizes]. The result has its channels last."""
    moves, x, shape = _moves(shape, attrs), moveaxis(x, 1, -1), [shape[0], *shape[2:], shape[1]]
    for axis, move in enumerate(moves, 1):
        before, after = move.edges
        x = pad_axis(x, shape, axis, before, after + move.overhang, fill)
        x, shape[axis] = _pooled(x, axis, move, pair, whole), move.count
    return x


def _expand_max_pool(x: Any, types: Any, **attrs: Any) -> Any:
    fill = lowest(types[0].element)
    return moveaxis(_pooled_axes(x, sizes(x, types[0]), attrs, fill, maximum, reduction.max), -1, 1)


def _expand_avg_pool(x: Any, types: Any, count_include_pad: bool, **attrs: Any) -> Any:
    shape, dtype = sizes(x, types[0]), types[0].dtype
    zero, one = typed(0, dtype), typed(1, dtype)
    count: Any = 1
    for axis, move in enumerate(_moves(shape, attrs), 2):
        before, after = (0, 0) if count_include_pad else move.edges
        if all(map(is_zero, (before, after, move.overhang))):
            count = count * move.taps
            continue
        length = move.padded - before - after
        counted = broadcast_to(one, (length,))
        counted = pad_axis(counted, [length], 0, before, after + move.overhang, zero)
        count = (
            count * _pooled(counted, 0, move, add, reduction.sum)[:, *[None] * (len(shape) - axis)]
        )
    return moveaxis(_pooled_axes(x, shape, attrs, zero, add, reduction.sum) / count, -1, 1)


_ATTRS = {
    "kernel_size": is_counts,
    "stride": is_counts,
    "padding": is_padding,
    "dilation": is_counts,
    "ceil_mode": is_flag,
}
define(
    "max_pool", Family.REDUCTION, _rule(ty.NUMBERS), _max_pool,
    attrs=_ATTRS, expand=_expand_max_pool,
)  # fmt: skip
define(
    "avg_pool", Family.REDUCTION, _rule(ty.FLOATS), _avg_pool,
    attrs=_ATTRS | {"count_include_pad": is_flag}, expand=_expand_avg_pool,
)  # fmt: skip


@public
def max_pool(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Any:
    """The largest element of each window of [batch, channels, ...sizes].

    The stride is by default the kernel's size; `padding` is as in `conv`. With `ceil_mode`, a last
    window may hang over the end.
    """
    return prim(
        "max_pool", x, kernel_size=kernel_size, stride=kernel_size if stride is None else stride,
        padding=padding, dilation=dilation, ceil_mode=ceil_mode,
    )  # fmt: skip


@public
def avg_pool(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    dilation: Any = 1,
) -> Any:
    """The mean of each window, laid out as in `max_pool`.

    Padding counts as zeros, or without `count_include_pad` does not count.
    """
    return prim(
        "avg_pool", x, kernel_size=kernel_size, stride=kernel_size if stride is None else stride,
        padding=padding, ceil_mode=ceil_mode, count_include_pad=count_include_pad,
        dilation=dilation,
    )  # fmt: skip
