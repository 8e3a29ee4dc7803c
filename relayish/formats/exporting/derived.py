"""Elementwise operators in terms of others, for a target that lacks them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from relayish.formats.exporting.graph import Spec, Tensor
from relayish.formats.exporting.tensors import Tensors


def _log1p(g: Tensors, out: Spec, x: Tensor) -> Tensor:
    """Kahan's method: the ratio corrects for what `1 + x` lost in rounding."""
    u = g.each("add", x, 1)
    ratio = g.each("divide", x, g.each("subtract", u, 1))
    exact = g.each("logical_or", g.each("equal", u, 1), g.each("equal", u, math.inf))
    return g.each("where", exact, x, g.each("multiply", g.each("log", u), ratio))


def _expm1(g: Tensors, out: Spec, x: Tensor) -> Tensor:
    """The same correction near 0, where `exp(x) - 1` cancels."""
    u = g.each("exp", x)
    less = g.each("subtract", u, 1)
    near = g.each("multiply", less, g.each("divide", x, g.each("log", u)))
    near = g.each("where", g.each("equal", u, 1), x, near)
    return g.each("where", g.each("less", g.each("abs", x), 1), near, less)


RULES: dict[str, Callable[..., Any]] = {
    "log1p": _log1p,
    "expm1": _expm1,
    "not_equal": lambda g, out, a, b: g.each("logical_not", g.each("equal", a, b)),
    "isnan": lambda g, out, x: g.each("not_equal", x, x),
    "isinf": lambda g, out, x: g.each("equal", g.each("abs", x), math.inf),
    "isfinite": lambda g, out, x: g.each("less", g.each("abs", x), math.inf),
}
