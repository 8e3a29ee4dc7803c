"""float32 exp, tanh and sigmoid with no branches and no calls, so that they run on whole vectors.

Each splits x into n ln 2 + r with |r| <= ln 2 / 2, and sums the Taylor series of exp(r) - 1 to the
seventh power. Relative errors are below 2e-7 for exp and 4e-7 for the other two, down to the
smallest normal number. NaN gives NaN, and an infinity gives the function's limit.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from relayish.backend.kernels.vectors import Value

# Adding this rounds to a whole number, which is then the low bits of the sum.
_ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B400000
# ln 2 in two parts. The first has so few bits that n times it is exact.
_LN2_HIGH = round(math.log(2) * 2**9) / 2**9
_LN2_LOW = math.log(2) - _LN2_HIGH


def _reduced(x: Value) -> tuple[Value, Value]:
    """n, and exp(r) - 1."""
    rounded = x.fma(1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    series = r.of(1 / math.factorial(7))
    for power in range(6, 1, -1):
        series = series.fma(r, 1 / math.factorial(power))
    return rounded.view("int32") - _ROUNDER_BITS, (r * r).fma(series, r)


def _power_of_two(n: Value) -> Value:
    return ((n + 127) << 23).view("float32")


def exp(x: Value) -> Value:
    n, rest = _reduced(x.clamp(-104.0, 89.0))
    # In two factors, so that results overflow and go subnormal where they should.
    half = n >> 1
    return (rest + 1) * _power_of_two(half) * _power_of_two(n - half)


def sigmoid(x: Value) -> Value:
    n, rest = _reduced((-x).clamp(-30.0, 89.0))
    return 1 / (rest + 1).fma(_power_of_two(n), 1)


def tanh(x: Value) -> Value:
    twice = abs(x + x)
    n, rest = _reduced((twice > 30).select(x.of(30), twice))
    scale = _power_of_two(n)
    grown = rest.fma(scale, scale - 1)
    return (grown / (grown + 2)).copysign(x)
