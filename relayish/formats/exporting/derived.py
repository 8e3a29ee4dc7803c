"""Elementwise operators in terms of others, for a target that lacks them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from relayish.formats.exporting.graph import Spec, Tensor
from relayish.formats.exporting.tensors import Tensors
from relayish.ir import dtypes as dt


def _log1p(g: Tensors, out: Spec, x: Tensor) -> Tensor:
    """Near 0, where `1 + x` loses digits, it is the series of 2 atanh(x / (2 + x))."""
    s = g.each("divide", x, g.each("add", x, 2))
    square, terms = g.each("multiply", s, s), 4 if x.dtype == dt.FLOAT32 else 10
    series = g.constant(2 / (2 * terms - 1), x.dtype)
    for odd in range(2 * terms - 3, 0, -2):
        series = g.each("add", g.each("multiply", series, square), 2 / odd)
    near = g.each("less", g.each("abs", x), 0.25)
    return g.each("where", near, g.each("multiply", series, s), g.each("log", g.each("add", x, 1)))


def _expm1(g: Tensors, out: Spec, x: Tensor) -> Tensor:
    """Near 0, where `exp(x) - 1` cancels, it is 2 t / (1 - t) for t = tanh(x / 2)."""
    t = g.each("tanh", g.each("multiply", x, 0.5))
    exact = g.each("divide", g.each("add", t, t), g.each("subtract", 1, t))
    near = g.each("less", g.each("abs", x), 1)
    return g.each("where", near, exact, g.each("subtract", g.each("exp", x), 1))


RULES: dict[str, Callable[..., Any]] = {
    "log1p": _log1p,
    "expm1": _expm1,
    "not_equal": lambda g, out, a, b: g.each("logical_not", g.each("equal", a, b)),
    "isnan": lambda g, out, x: g.each("not_equal", x, x),
    "isinf": lambda g, out, x: g.each("equal", g.each("abs", x), math.inf),
    "isfinite": lambda g, out, x: g.each("less", g.each("abs", x), math.inf),
}
