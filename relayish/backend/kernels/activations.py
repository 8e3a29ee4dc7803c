"""float32 functions with no calls, so that they run on whole vectors.

Those built on exp split x into n ln 2 + r with |r| <= ln 2 / 2, and take exp(r) - 1 from a
polynomial. Relative errors are below 2e-7 for exp and 4e-7 for the others, down to the smallest
normal number. NaN gives NaN, and an infinity gives the function's limit.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from relayish.ir import dtypes as dt

if TYPE_CHECKING:
    from relayish.backend.kernels.vectors import Value

# Adding this rounds to a whole number, whose low bits are then the exponent field of 2^n.
_ROUNDER = 1.5 * 2**23 + 127
# ln 2 in two parts. The first has so few bits that n times it is exact.
_LN2_HIGH = round(math.log(2) * 2**9) / 2**9
_LN2_LOW = math.log(2) - _LN2_HIGH
# Of r^2 to r^6, fitted to make the largest relative error least: it is 1.4e-8.
_TERMS = (0.499999981, 0.166665432, 0.0416672018, 0.00836658034, 0.00138825101)
# Fitted likewise: erf(x) / x - 1 in x^2 below 1; log(1 - erf(x)) in x - 1 from 1 to 4; and
# (sin(x) / x - 1) / x^2 in x^2 up to pi / 2.
_ERF_NEAR = (
    0.128379166, -0.376126258, 0.112835852, -0.0268538131, 0.0051883296, -0.000801020879,
    7.85390759e-05,
)  # fmt: skip
_LOG_ERFC = (
    -1.84960556, -2.63896324, -0.843163649, -0.0413139191, 0.00957804505, -0.00160786939,
    0.000133941263,
)  # fmt: skip
_SINE = (-0.166666666, 0.00833333111, -0.00019840868, 2.75253715e-06, -2.38886766e-08)
_ROOT_HALF_BITS = 0x3F3504F3
_PI_HIGH = round(math.pi * 2**30) / 2**30
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)  # the sine is what the float `pi` lacks
_WIDEST_ANGLE = 2.0**20  # beyond this, the C library does it


def _reduced(x: Value) -> tuple[Value, Value]:
    """n plus the rounder, and exp(r) - 1. Its terms are paired, to keep the chain of them short."""
    rounded = x.fma(1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    square, (c2, c3, c4, c5, c6) = r * r, _TERMS
    series = square.fma(square.fma(c6, r.fma(c5, c4)), r.fma(c3, c2))
    return rounded, square.fma(series, r)


def _power_of_two(field: Value) -> Value:
    return (field.view(dt.INT32) << 23).view(dt.FLOAT32)


def exp(x: Value) -> Value:
    rounded, rest = _reduced(x.clamp(-104.0, 89.0))
    if x.lanes == 16 and x.builder.module.target.has("avx512f"):
        return (rest + 1).scaled(rounded - _ROUNDER)
    # In two factors, so that results overflow and go subnormal where they should.
    both = rounded.view(dt.INT32) + 127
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


def _polynomial(x: Value, terms: Sequence[float]) -> Value:
    total = x.of(terms[-1])
    for term in terms[-2::-1]:
        total = total.fma(x, term)
    return total


def expm1(x: Value) -> Value:
    rounded, rest = _reduced(x.clamp(-20.0, 89.0))
    half = _power_of_two(rounded - 1)  # all of 2^n may overflow where the result does not
    return (abs(x) < 2**-60).select(x, rest.fma(half, half - 0.5) * 2)


def log(x: Value) -> Value:
    """Splits x into 2^n (1 + f), with 1 + f within a factor of the root of 2 from 1."""
    tiny = x < 2.0**-126
    bits = tiny.select(x * 2.0**23, x).view(dt.INT32) - _ROOT_HALF_BITS
    n = (bits >> 23).astype(dt.FLOAT32) - tiny.select(x.of(23), 0)
    f = ((bits & 0x7FFFFF) + _ROOT_HALF_BITS).view(dt.FLOAT32) - 1
    # log(1 + f) is 2 atanh(s), and its first term, 2s, is f - s f.
    s = f / (f + 2)
    later = s * s * _polynomial(s * s, (2 / 3, 2 / 5, 2 / 7, 2 / 9))
    result = n.fma(_LN2_HIGH, s.fma(later - f, n * _LN2_LOW) + f)
    special = (x == 0).select(x.of(-math.inf), (x > 0).select(x, math.nan))
    return ((x > 0) & (x < math.inf)).select(result, special)


def log1p(x: Value) -> Value:
    lost = (x - ((whole := x + 1) - 1)) / whole
    result = log(whole) + (abs(lost) < 1).select(lost, 0)
    return (x == 0).select(x, result)


def erf(x: Value) -> Value:
    size = _capped(abs(x), 4.0)
    near = size.fma(_polynomial(size * size, _ERF_NEAR), size)
    far = 1 - exp(_polynomial(size - 1, _LOG_ERFC))
    return (size < 1).select(near, far).copysign(x)


def _wave(x: Value, phase: float) -> Value:
    """sin(x + phase * pi), for an x of moderate size. Whole half turns come off in 64 bits."""
    wide = x.astype(dt.FLOAT64)
    turns = wide.fma(1 / math.pi, phase).rint()
    r = (turns - phase).fma(-_PI_LOW, (turns - phase).fma(-_PI_HIGH, wide)).astype(dt.FLOAT32)
    result = (r * r * _polynomial(r * r, _SINE)).fma(r, r)
    odd = (turns * 0.5).rint() * 2 != turns
    return odd.select(-result, result)


def sin(x: Value) -> Value:
    return (x == 0).select(x, _wave(x, 0.0)).unless(abs(x) > _WIDEST_ANGLE, lambda: x.libm("sin"))


def cos(x: Value) -> Value:
    return _wave(x, 0.5).unless(abs(x) > _WIDEST_ANGLE, lambda: x.libm("cos"))
