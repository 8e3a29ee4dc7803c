"""The 16-bit activations, which LiteRT interpolates in tables, several steps from the true values.

Each takes int32 codes and their scale, and gives codes with 15 bits after the point.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from relayish import ops
from relayish.ir import types as ty
from relayish.ops.fixed_point import ONE, rescale


def _nearest(x: np.ndarray) -> np.ndarray:
    return np.copysign(np.floor(abs(x) + 0.5), x)


def _table(f: Callable[[np.ndarray], Any], points: np.ndarray) -> np.ndarray:
    """Each entry is moved by half of what the chord after it misses at its middle."""
    exact, middles = f(points) * 2**15, f((points[:-1] + points[1:]) / 2) * 2**15
    entries = _nearest(exact)
    entries[:-1] -= _nearest((_nearest((entries[:-1] + exact[1:]) / 2) - _nearest(middles)) / 2)
    return np.minimum(entries, ONE).astype(np.int32)


def _between(table: np.ndarray, x: Any, bits: int) -> Any:
    """The table at `x`, both with so many more bits after the point."""
    at = ops.minimum(x // 2**bits, len(table) - 2)
    return ops.take(table, at) * 2**bits + ops.take(np.diff(table), at) * (x - at * 2**bits)


def _upper_half(x: Any, scale: float, bits: int, limit: int) -> tuple[Any, Any]:
    """Whether `x` is negative, and the logistic function of its size."""
    shift = min(max(math.floor(math.log2(ONE / 2 / (scale * 3 * 2**12))) + 1, 0), 30)
    x = (x * min(int(scale * 3 * 2 ** (12 + shift)), ONE) + 2**shift // 2) // 2**shift
    fine = 2**16 / (1 + np.exp(np.arange(513) / -48))
    misses = fine[1::2] - (fine[:-1:2] + fine[2::2]) / 2
    table = np.minimum(np.rint(fine[:-1:2] + misses / 2), 0xFFFF).astype(np.int32)
    size = ops.minimum(abs(x), end := 255 * 2**bits)
    return x < 0, ops.where(size < end, _between(table, size, bits), limit)


def logistic(x: Any, scale: float) -> Any:
    negative, half = _upper_half(x, scale, 9, ONE << 10)
    return (ops.where(negative, 2**25 - 1 - half, half) + 2**9) // 2**10


def tanh(x: Any, scale: float) -> Any:
    negative, half = _upper_half(x, scale, 8, 0xFFFF << 8)
    return (ops.where(negative, 2**23 - 1 - half, half - 2**23) + 2**7) // 2**8


def _looked_up(f: Callable[[np.ndarray], Any], low: float, high: float, x: Any) -> Any:
    """`x` spans that range with 16 unsigned bits."""
    table = _table(f, np.linspace(low, high, 513))
    return (_between(table, ops.clip(x, 0, 0xFFFF), 7) + 2**6) // 2**7


def softmax(x: Any, scale: float) -> Any:
    gaps = rescale(x - ops.max(x, -1, keepdims=True), scale * 0xFFFF / 10)
    powers = _looked_up(np.exp, -10, 0, gaps + 0xFFFF)
    total = ops.astype(ops.sum(powers, -1, keepdims=True), ty.float64)
    below = 2.0 ** ops.floor(ops.log(total + 0.5) / math.log(2))
    fraction = ops.astype(ops.floor(total / below * 2**16 + 0.5), ty.int32) - 2**16
    inverse = _looked_up(lambda x: 1 / (1 + x), 0, 1, fraction)
    return ops.floor(ops.astype(powers * inverse, ty.float64) / below + 0.5)
