"""Softmax, log-softmax and their masked forms, as composites. docs/softmax.md defines them."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from relayish.diagnostics import Span, error
from relayish.ir import builder, graph
from relayish.ir import types as ty
from relayish.ir.dims import ONE
from relayish.ops import reduction
from relayish.ops.create import typed
from relayish.ops.elementwise import exp, log, where
from relayish.ops.padding import pad_axis, sizes
from relayish.ops.record import (
    Context,
    Family,
    axes_of,
    define,
    is_axes,
    normal_axes,
    public,
    shaped,
)
from relayish.ops.view import broadcast_to

_HERE = Span(__file__, 1, 1, 1, 1)
"""A place in the library, so that a mistake is shown at whichever call made it."""


def _max_rule(c: Context) -> ty.Type:
    dtype = c.dtype(0)
    if not c.candidates(dtype) & ty.FLOATS:
        hint = "cast it, as in x.astype(ry.float32)"
        c.fail("dtype-mismatch", "softmax needs floats", dtype, hint=hint)
    c.gives(c.dtype(0, allowed=ty.FLOATS))
    axes = axes_of(c, x := c.tensor(0), c.attrs["axis"])
    return shaped([ONE if i in axes else size for i, size in enumerate(x.shape)], x.dtype)


def _expand_max(x: Any, types: Any, axis: Any) -> Any:
    shape = sizes(x, types[0])
    for i in normal_axes(axis, len(shape)):
        if not types[0].shape[i].value:
            x = pad_axis(x, shape, i, 0, 1, typed(-math.inf, types[0].dtype))
    return reduction.max(x, axis, keepdims=True)


# `max` with its axes kept, except that the maximum of nothing is -inf and not an error.
define(
    "max_or_lowest", Family.REDUCTION, _max_rule,
    lambda x, axis: np.max(x, axis, keepdims=True, initial=-np.inf),
    attrs={"axis": is_axes}, expand=_expand_max, native=True,
)  # fmt: skip


@functools.cache
def definition(logarithm: bool, masked: bool, axis: Any) -> builder.Function:
    """The composite: `softmax`, `log_softmax`, `masked_softmax` or `masked_log_softmax`."""
    with graph.staging(_HERE):
        x, mask = builder.var("x"), builder.var("mask")
        kept = broadcast_to(mask, x.shape)
        scores = where(kept, x, -math.inf) if masked else x
        shifted = scores - graph.prim("max_or_lowest", scores, axis=axis)
        powers = exp(shifted)
        total = reduction.sum(powers, axis, keepdims=True)
        result = shifted - log(total) if logarithm else powers / total
        if masked:
            result = where(kept, result, -math.inf if logarithm else 0.0)
        name = "masked_" * masked + "log_" * logarithm + "softmax"
        return builder.composite(name, [x, mask] if masked else [x], result, axis=axis)


def _apply(logarithm: bool, x: Any, axis: Any, mask: Any) -> Any:
    name = "log_softmax" if logarithm else "softmax"
    axis = graph.plain_attribute(name, "axis", axis)
    if not is_axes(axis):
        raise error("bad-attribute", f"`axis` of `{name}` cannot be {axis!r}", graph.here())
    function = definition(logarithm, mask is not None, axis)
    return function(x) if mask is None else function(x, mask)


@public
def softmax(x: Any, axis: Any = -1, mask: Any = None) -> Any:
    """`exp(x)` scaled to sum to 1 along an axis, or along a tuple of axes together.

    Where the bool `mask` is false an element is left out and gives 0, so a fully masked row is all
    zeros. A row that is all -inf, or holds +inf or NaN, gives NaN.
    """
    return _apply(False, x, axis, mask)


@public
def log_softmax(x: Any, axis: Any = -1, mask: Any = None) -> Any:
    """The logarithm of `softmax`, without its underflow. A masked element gives -inf."""
    return _apply(True, x, axis, mask)
