"""The fixed-point arithmetic of fully integer models, on int32. None of these is in `ops`.

Each is written once, and gives the same bits on arrays, on vectors and in other operators.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from relayish.ir import dtypes as dt
from relayish.ir import types as ty
from relayish.ir.graph import prim
from relayish.ops import elementwise as each
from relayish.ops.record import Context, Family, broadcast, define, shaped

ONE = 2**15 - 1
"""As near as 16 bits with no whole part come to 1."""
MOST_WHOLE_BITS = 6
_INT32: frozenset[str] = frozenset({dt.INT32})


class _Dialect(NamedTuple):
    where: Callable[..., Any]
    minimum: Callable[..., Any]
    shift: Callable[..., Any]
    high: Callable[..., Any]
    """A product over 2^31, rounded."""


def _high(a: Any, b: Any) -> Any:
    return ((a.astype(dt.INT64) * b.astype(dt.INT64) + 2**30) // 2**31).astype(dt.INT32)


_ARRAYS = _Dialect(np.where, np.minimum, operator.rshift, _high)
_VECTORS = _Dialect(
    lambda test, a, b: test.select(a, b), lambda a, b: a.minimum(b), operator.rshift,
    lambda a, b: a.high_product(b),
)  # fmt: skip
_OPERATORS = _Dialect(each.where, each.minimum, lambda x, bits: x // 2**bits, _high)


def _rescale(of: _Dialect, x: Any, multiplier: Any, shift: Any) -> Any:
    high, shift = of.high(x, multiplier), of.minimum(shift & 31, 30)
    half = of.shift(shift * 0 + 2**29, 30 - shift)
    return of.shift(high + of.where(high < 0, half - of.minimum(half, 1), half), shift)


def _times(of: _Dialect, a: Any, b: Any) -> Any:
    return of.shift(a * b + 2**14, 15)


def _fraction(number: float, whole_bits: int = 0) -> int:
    return round(number * 2 ** (15 - whole_bits))


def _decay(of: _Dialect, size: Any, whole_bits: int) -> Any:
    """exp(-size): a series within the last quarter, and a factor for each bit above that."""
    times, quarter = functools.partial(_times, of), 2 ** (13 - whole_bits)
    part = (-size & quarter - 1) - quarter
    x = part * 2**whole_bits + _fraction(1 / 8)
    square = times(x, x)
    later = times(of.shift(times(square, square) + 2, 2) + times(square, x), _fraction(1 / 3))
    middle = _fraction(math.exp(-1 / 8))
    result = of.minimum(times(x + of.shift(later + square + 1, 1), middle) + middle, ONE)
    quarters = part + size
    for power in range(-2, min(whole_bits, 5)):
        is_set = of.shift(quarters, 15 - whole_bits + power) & 1 != 0
        result = of.where(is_set, times(result, _fraction(math.exp(-(2.0**power)))), result)
    return of.where(size <= _fraction(32, whole_bits), result, 0) if whole_bits > 5 else result


def _twice_inverse(of: _Dialect, x: Any) -> Any:
    """2 / (1 + x), with two whole bits, by three of Newton's steps."""
    half = of.shift(x + ONE + 1, 1)
    guess = _times(of, half, _fraction(-32 / 17, 2)) + _fraction(48 / 17, 2)
    for _ in range(3):
        guess = guess + _times(of, guess, _fraction(1, 2) - _times(of, half, guess)) * 4
    return guess


def _sigmoid(of: _Dialect, x: Any) -> Any:
    above = of.minimum(_twice_inverse(of, _decay(of, abs(x), 3)) * 2, ONE)
    return of.where(x != 0, of.where(x > 0, above, ONE - above), _fraction(0.5))


def _tanh(of: _Dialect, x: Any, whole_bits: int) -> Any:
    twice = _twice_inverse(of, _decay(of, abs(x), whole_bits + 1))
    size = of.minimum((twice - _fraction(1, 2)) * 4, ONE)
    return of.where(x != 0, of.where(x > 0, size, -size), 0)


def _rule(c: Context) -> ty.Type:
    c.gives(dtype := c.dtype(*range(c.count), allowed=_INT32))
    return shaped(broadcast(c, *(c.tensor(i).shape for i in range(c.count))), dtype)


def _define(name: str, body: Callable[..., Any], arity: int = 1) -> None:
    define(
        name, Family.ELEMENTWISE, _rule, lambda *x: np.asarray(body(_ARRAYS, *x), np.int32)[()],
        arity=arity, allowed=_INT32, native=True, lanes=functools.partial(body, _VECTORS),
        expand=lambda *x, types: body(_OPERATORS, *x),
    )  # fmt: skip


_define("rescale", _rescale, 3)
_define("fixed_sigmoid", _sigmoid)
for _bits in range(MOST_WHOLE_BITS + 1):
    _define(f"fixed_tanh_{_bits}", functools.partial(_tanh, whole_bits=_bits))


def _whole_rule(c: Context) -> ty.Type:
    c.dtype(0, allowed=frozenset({dt.FLOAT32}))
    c.gives(ty.int32)
    return shaped(c.tensor(0).shape, ty.int32)


define(
    "whole", Family.ELEMENTWISE, _whole_rule, lambda x: each.convert(x, ty.int32),
    allowed=frozenset({dt.FLOAT32}), native=True, lanes=lambda x: x.whole(),
    expand=lambda x, types: each.astype(x, ty.int32),
)  # fmt: skip


def whole(x: Any) -> Any:
    """A float32 that is known to fit, as int32. That is quicker than a cast which saturates."""
    return prim("whole", x)


def rescale(x: Any, factor: Any, divisor: int = 1) -> Any:
    """`x * factor / divisor`, as TFLite rounds it: to a 31-bit multiplier, then twice."""
    fraction, exponent = np.frexp(np.asarray(factor, np.float64))
    multiplier = np.floor(fraction * 2**31 + 0.5) * (exponent > -31)
    exponent = np.clip(exponent + (is_one := multiplier == 2**31), -30, 30)
    finer = np.minimum(divisor.bit_length() - 1, 30 + exponent)
    multiplier = (multiplier.astype(np.int64) >> is_one << finer) // divisor
    parts = 2 ** np.maximum(exponent - finer, 0), np.maximum(finer - exponent, 0), multiplier
    up, down, multiplier = (part.astype(np.int32)[()] for part in parts)
    return prim("rescale", x * up if np.any(up > 1) else x, multiplier, down)


def sigmoid(x: Any) -> Any:
    """From 16 bits of which 3 are whole, to 16 with none."""
    return prim("fixed_sigmoid", x)


def tanh(x: Any, whole_bits: int = 3) -> Any:
    """From 16 bits of which so many are whole, to 16 with none."""
    return prim(f"fixed_tanh_{whole_bits}", x)
