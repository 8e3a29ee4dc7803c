"""Padding, as NumPy defines it."""

from __future__ import annotations

from typing import Any

import numpy as np

from relayish.ir import types as ty
from relayish.ir.graph import prim
from relayish.ops.create import arange, array, concatenate
from relayish.ops.elementwise import DTypeOf, clip, maximum, minimum
from relayish.ops.indexing import take
from relayish.ops.record import Context, Family, Fault, define, is_int, is_ints, public, shaped
from relayish.ops.view import broadcast_to

MODES = ("constant", "edge", "reflect", "symmetric", "wrap")
_NOTHING_TO_COPY = "an empty axis can only be padded with a constant"


def sizes(x: Any, type_: ty.TensorType) -> list[Any]:
    """The shape of a node, for an expansion: a number wherever the type has one."""
    return [x.shape[i] if size.value is None else size.value for i, size in enumerate(type_.shape)]


def is_zero(size: Any) -> bool:
    return isinstance(size, int) and size == 0


def pad_axis(x: Any, shape: list[Any], axis: int, before: Any, after: Any, value: Any) -> Any:
    """`x` with `value` around one axis. `shape` is that of `x`, and is brought up to date."""
    edges = [
        [] if is_zero(width) else [broadcast_to(value, [*shape[:axis], width, *shape[axis + 1 :]])]
        for width in (before, after)
    ]
    if not edges[0] and not edges[1]:
        return x
    shape[axis] = shape[axis] + (before + after)
    return concatenate([*edges[0], x, *edges[1]], axis)


def _is_widths(widths: Any) -> bool:
    if isinstance(widths, tuple) and not is_ints(widths):
        return all(is_ints(row) and _is_widths(row) for row in widths)
    numbers = widths if isinstance(widths, tuple) else (widths,)
    return all(is_int(n) and n >= 0 for n in numbers)


def _pairs(pad_width: Any, rank: int) -> list[list[int]]:
    pairs: list[list[int]] = np.broadcast_to(np.array(pad_width), (rank, 2)).tolist()
    return pairs


def _rule(c: Context) -> ty.Type:
    c.gives(dtype := c.dtype(0, 1))
    x, widths = c.tensor(0), c.attrs["pad_width"]
    if c.tensor(1).rank:
        c.fail("rank-mismatch", "`constant_values` must be one number", c.tensor(1).extent)
    try:
        pairs = _pairs(widths, x.rank)
    except ValueError:
        message = f"{widths} is not a (before, after) pair for each of {x.rank} axes"
        c.fail("rank-mismatch", message, x.extent)
    for size, pair in zip(x.shape, pairs, strict=True):
        if size == 0 and any(pair) and c.attrs["mode"] != "constant":
            c.fail("empty", _NOTHING_TO_COPY, size)
    grown = zip(x.shape, map(sum, pairs), strict=True)
    return shaped([size + extra if extra else size for size, extra in grown], dtype)


def _evaluate(x: Any, value: Any, pad_width: Any, mode: Any) -> Any:
    if not x.ndim:
        return x
    pairs = _pairs(pad_width, x.ndim)
    if mode == "constant":
        return np.pad(x, pairs, constant_values=value)
    if any(not size and any(pair) for size, pair in zip(x.shape, pairs, strict=True)):
        raise Fault("empty", _NOTHING_TO_COPY)
    return np.pad(x, pairs, mode)


def pad_sources(size: Any, before: int, after: int, mode: str) -> Any:
    """Where each element of a padded axis comes from. On an empty axis all are out of range."""
    at = arange(-before, size + after)
    if mode == "edge":
        return clip(at, 0, size - 1)
    if mode == "wrap":
        return at % maximum(size, 1)
    repeats_edge = int(mode == "symmetric")
    period = maximum(2 * (size - 1 + repeats_edge), 1)
    return minimum(at % period, period - repeats_edge - at % period)


def _expand(x: Any, value: Any, types: Any, pad_width: Any, mode: str) -> Any:
    shape = sizes(x, types[0])
    for axis, (before, after) in enumerate(_pairs(pad_width, len(shape))):
        if mode == "constant":
            x = pad_axis(x, shape, axis, before, after, value)
        elif before or after:
            x = take(x, pad_sources(x.shape[axis], before, after, mode), axis)
    return x


define(
    "pad_with", Family.CREATE, _rule, _evaluate, arity=2, expand=_expand,
    attrs={"pad_width": _is_widths, "mode": lambda mode: mode in MODES},
    fails=lambda expr: expr.attrs["mode"] != "constant",
)  # fmt: skip
_constant = array


@public
def pad(array: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Any:
    """Grow each axis by a (before, after) pair of widths; one pair or one width serves all.

    `mode` is "constant", "edge", "reflect", "symmetric" or "wrap".
    """
    if isinstance(pad_width, np.ndarray):
        pad_width = pad_width.tolist()
    if isinstance(constant_values, int | float):
        constant_values = _constant(constant_values, DTypeOf(array))
    return prim("pad_with", array, constant_values, pad_width=pad_width, mode=mode)
