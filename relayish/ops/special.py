"""Smooth functions that are made of the primitive ones, in forms that do not overflow."""

from __future__ import annotations

import math
from typing import Any

from relayish.ir import types as ty
from relayish.ir.graph import prim
from relayish.ops import elementwise as each
from relayish.ops import reduction
from relayish.ops.elementwise import where
from relayish.ops.record import Context, derived, is_axes, is_flag
from relayish.ops.view import reshape, squeeze


def _floats(c: Context) -> None:
    c.dtype(*range(c.count), allowed=ty.FLOATS)


@derived()
def softplus(c: Context, x: Any) -> Any:
    """`log(1 + exp(x))`."""
    _floats(c)
    # The two kinks at 0 cancel, which they would not with `abs`: both take the left side.
    return each.relu(x) + each.log1p(each.exp(where(x > 0, -x, x)))


@derived()
def silu(c: Context, x: Any) -> Any:
    """`x * sigmoid(x)`."""
    _floats(c)
    return x * each.sigmoid(x)


@derived(approximate=lambda given: is_flag(given) or given in ("none", "tanh"))
def gelu(c: Context, x: Any, approximate: Any = False) -> Any:
    """`x` times the normal distribution below it. With True or "tanh", the form with `tanh`."""
    _floats(c)
    if approximate in (True, "tanh"):
        return x * each.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
    return 0.5 * x * (1 + each.erf(x * math.sqrt(0.5)))


@derived()
def rsqrt(c: Context, x: Any) -> Any:
    """`1 / sqrt(x)`."""
    _floats(c)
    return 1 / each.sqrt(x)


@derived()
def logaddexp(c: Context, x1: Any, x2: Any) -> Any:
    """`log(exp(x1) + exp(x2))`."""
    _floats(c)
    high, low = where(x1 > x2, x1, x2), where(x1 > x2, x2, x1)
    return high + each.log1p(each.exp(where(each.isinf(high) & (low == high), 0, low - high)))


@derived(axis=is_axes, keepdims=is_flag)
def logsumexp(c: Context, a: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """`log(sum(exp(a)))`. Of nothing, or of only -inf, it is -inf."""
    _floats(c)
    shift = prim("max_or_lowest", a, axis=axis)
    shift = where(each.isfinite(shift), shift, 0)
    total = each.log(reduction.sum(each.exp(a - shift), axis, True)) + shift
    return total if keepdims else reshape(total, ()) if axis is None else squeeze(total, axis)


def _is_negative(x: Any) -> Any:
    """-0.0 is too."""
    return (x < 0) | (1 / x < 0)


@derived()
def arctan2(c: Context, x1: Any, x2: Any) -> Any:
    """The angle of the point `(x2, x1)`, from -pi to pi."""
    _floats(c)
    below, behind = _is_negative(x1), _is_negative(x2)
    rise, run = where(below, -x1, x1), where(behind, -x2, x2)
    steep = rise > run
    low, high = where(steep, run, rise), where(steep, rise, run)
    slope = where(
        (high == 0) & (low == 0), 0, where(each.isinf(low) & each.isinf(high), 1, low / high)
    )
    # Halving the angle twice leaves a tangent under 0.2, where eleven terms reach float64's digits.
    for _ in range(2):
        slope = slope / (1 + each.sqrt(1 + slope * slope))
    square, series = slope * slope, 1 / 21
    for power in range(19, 0, -2):
        series = 1 / power - square * series
    angle = 4 * slope * series
    angle = where(steep, math.pi / 2 - angle, angle)
    angle = where(behind, math.pi - angle, angle)
    return where(below, -angle, angle)
