"""float32 exp, tanh and sigmoid with no branches and no calls, so that they run on whole vectors.

Each splits x into n ln 2 + r with |r| <= ln 2 / 2, and takes exp(r) - 1 from a polynomial of the
sixth degree. Relative errors are below 2e-7 for exp and 4e-7 for the other two, down to the
smallest normal number. NaN gives NaN, and an infinity gives the function's limit.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from relayish.backend import host

if TYPE_CHECKING:
    from relayish.backend.kernels.vectors import Value

# Adding this rounds to a whole number, whose low bits are then the exponent field of 2^n.
_ROUNDER = 1.5 * 2**23 + 127
# ln 2 in two parts. The first has so few bits that n times it is exact.
_LN2_HIGH = round(math.log(2) * 2**9) / 2**9
_LN2_LOW = math.log(2) - _LN2_HIGH
# Of r^2 to r^6, fitted to make the largest relative error least: it is 1.4e-8.
_TERMS = (0.499999981, 0.166665432, 0.0416672018, 0.00836658034, 0.00138825101)


def _reduced(x: Value) -> tuple[Value, Value]:
    """n plus the rounder, and exp(r) - 1. Its terms are paired, to keep the chain of them short."""
    rounded = x.fma(1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    square, (c2, c3, c4, c5, c6) = r * r, _TERMS
    series = square.fma(square.fma(c6, r.fma(c5, c4)), r.fma(c3, c2))
    return rounded, square.fma(series, r)


def _power_of_two(field: Value) -> Value:
    return (field.view("int32") << 23).view("float32")


def exp(x: Value) -> Value:
    rounded, rest = _reduced(x.clamp(-104.0, 89.0))
    if x.lanes == 16 and host.has("avx512f"):
        return (rest + 1).scaled(rounded - _ROUNDER)
    # In two factors, so that results overflow and go subnormal where they should.
    both = rounded.view("int32") + 127
    half = both >> 1
    return (rest + 1) * _power_of_two(half) * _power_of_two(both - half)


def _capped(x: Value, most: float) -> Value:
    return (x > most).select(x.of(most), x)


def sigmoid(x: Value) -> Value:
    """From the side that is near 0, so that a gate near 1 is right to its last bit."""
    rounded, rest = _reduced(_capped(abs(x), 89.0))
    low = 1 / (rest + 1).fma(_power_of_two(rounded), 1)
    return (x > 0).select(1 - low, low)


def tanh(x: Value) -> Value:
    rounded, rest = _reduced(_capped(abs(x + x), 30.0))
    scale = _power_of_two(rounded)
    return (rest.fma(scale, scale - 1) / rest.fma(scale, scale + 1)).copysign(x)
