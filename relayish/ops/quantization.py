"""Rounding to 8 and 16 bits, in float32. None of these is in `ops`.

A product of rounded values and an 8-bit weight is one that native code does on integers.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from relayish.ir import dtypes as dt
from relayish.ir import types as ty
from relayish.ir.graph import prim
from relayish.ops import elementwise as each
from relayish.ops.record import Context, Family, define

STEPS = 255
PER_STEP = np.float32(1 / STEPS)
LEAST_SCALE = np.finfo(np.float32).tiny
_SINGLE: frozenset[str] = frozenset({dt.FLOAT32})


def _rule(c: Context) -> ty.Type:
    if c.count not in (1, 3):
        c.fail("arity", "`fake_quantize` takes a tensor, and perhaps a scale and a zero point")
    c.gives(c.dtype(*range(c.count), allowed=_SINGLE))
    x, *given = map(c.tensor, range(c.count))
    if not x.rank or any(one.rank for one in given):
        c.fail(
            "rank-mismatch", "`fake_quantize` takes rows, and one scale and zero point", x.extent
        )
    return x


def _on_grid(of: Any, x: Any, scale: Any, zero: Any) -> Any:
    return of.minimum(of.maximum(of.rint(x / scale), -zero), STEPS - zero) * scale


def _by_row(of: Any, x: Any, above: Any, below: Any) -> Any:
    scale = of.maximum(above * PER_STEP + below * PER_STEP, LEAST_SCALE)
    inverse = 1 / scale
    codes = of.minimum(of.rint(x * inverse), STEPS - of.rint(below * inverse))
    return of.where(of.isfinite(scale), codes * scale, x)


def _evaluate(x: Any, *grid: Any) -> Any:
    if grid:
        return _on_grid(np, x, *grid)
    return _by_row(np, x, *(side.max(-1, keepdims=True, initial=0) for side in (x, -x)))


def _expand(x: Any, *grid: Any, types: Any) -> Any:
    if grid:
        return _on_grid(each, x, *grid)
    ends = (prim("max_or_lowest", side, axis=-1) for side in (x, -x))
    return _by_row(each, x, *(each.maximum(end, 0) for end in ends))


define("fake_quantize", Family.REDUCTION, _rule, _evaluate, arity=None, expand=_expand, native=True)


def fake_quantize(x: Any, *grid: Any) -> Any:
    """`x`, on a grid of 256 steps that holds 0.

    `grid` is a scale, and the number of the step that is 0. Without it each row gets the grid that
    just covers it, and a row with a NaN or an infinity stays as it is.
    """
    return prim("fake_quantize", x, *grid)


# The bits after the point, the least normal exponent, and the largest number.
_HALVES = {dt.FLOAT16: (10, -14, 65504.0), dt.BFLOAT16: (7, -126, 3.3895313892515355e38)}


def _rounded_by_logarithms(dtype: dt.Element, x: Any, types: Any) -> Any:
    digits, least, largest = _HALVES[dtype]
    size = each.maximum(abs(x), 2.0**least)
    near = 2.0 ** each.minimum(each.rint(each.log(size) / math.log(2)), 127)
    step = each.where(near > size, near / 2, near)
    rounded = each.rint(x / step * 2**digits) / 2**digits * step
    return each.where(each.isinf(x) | (abs(rounded) > largest), x * math.inf, rounded)


def _define_half(dtype: dt.Element) -> None:
    def rule(c: Context) -> ty.Type:
        c.gives(c.dtype(0, allowed=_SINGLE))
        return c.tensor(0)

    define(
        f"round_to_{dtype}", Family.ELEMENTWISE, rule,
        lambda x: x.astype(dtype.numpy).astype(np.float32), allowed=_SINGLE, native=True,
        lanes=lambda x: x.astype(dtype).astype(dt.FLOAT32),
        expand=functools.partial(_rounded_by_logarithms, dtype),
    )  # fmt: skip


for _dtype in _HALVES:
    _define_half(_dtype)


def rounded_to(x: Any, dtype: str) -> Any:
    """The nearest float16 or bfloat16, as float32."""
    return prim(f"round_to_{dtype}", x)
