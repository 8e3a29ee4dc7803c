"""Dropout. A model has no hidden state, so each element's lot is a hash of a seed and its place.

The hash is 32 bits wide and worked in int64, where nothing overflows, so that every backend and
every exported file draws the same lots.
"""

# mypy: allow-untyped-defs, allow-untyped-calls, no-check-untyped-defs

from __future__ import annotations

from relayish import ops
from relayish.dsl.functions import function
from relayish.ir.types import float64, int64
from relayish.nn.definitions import layer
from relayish.ops.arguments import flat_integers

_WORD = 2**32


@function
def _mixed(x):
    """A permutation of the words, in which each bit changes about half of the others.

    The shifts and multipliers are a pair found by the hash-prospector project.
    """
    x = (x ^ x // 2**16) * 0x21F0AAAD & _WORD - 1
    x = (x ^ x // 2**15) * 0x735A2D97 & _WORD - 1
    return x ^ x // 2**15


@layer
def dropout(x, rate, seed):
    """Zero each element with the probability `rate`, and scale the others by `1 / (1 - rate)`.

    `seed` is an integer, or a tuple of them such as `(step, layer)`. The same seed drops the same
    places, and a rate of 0 gives `x`.
    """
    rate = ops.astype(rate, float64)
    assert (rate >= 0) & (rate <= 1), "the rate of dropout must be from 0 to 1"
    inner, outer = ops.astype(0x243F6A88, int64), ops.astype(0x13198A2E, int64)
    for part in flat_integers(seed):
        inner = _mixed(_mixed(inner ^ part & _WORD - 1) ^ outer)
        outer = _mixed(_mixed(outer ^ part // _WORD & _WORD - 1) ^ inner)
    places = ops.reshape(ops.arange(x.size), x.shape)
    lots = _mixed(_mixed(places + inner & _WORD - 1) ^ outer)
    share = ops.astype_like(ops.where(rate == 1, 1, 1 - rate), ops.floor(x))
    return ops.where(lots < ops.astype(rate * _WORD, int64), 0, x / share)
