"""Products in which a cotangent of zero gives zero, whatever the forward value that it meets.

What the loss never reads has a cotangent of zero, but 0 times NaN is NaN. Only values that are not
finite are ever replaced, so a second derivative is right where a first one happens to be zero.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from relayish import ops
from relayish.ir import graph
from relayish.ir import nodes as ir


def _constant(x: Any) -> Any:
    atom = getattr(x, "atom", None)
    return atom.value if isinstance(atom, ir.Const | ir.Weight) else None


def is_finite(x: Any) -> bool:
    """Whether that is known before the program runs."""
    return (value := _constant(x)) is not None and bool(np.isfinite(value).all())


def times(g: Any, x: Any) -> Any:
    return g * x if is_finite(x) else graph.prim("chain_multiply", g, x)


def over(g: Any, x: Any) -> Any:
    return g / x if is_finite(x) and np.all(_constant(x)) else graph.prim("chain_divide", g, x)


def spared(x: Any, reach: Any) -> Any:
    """`x` without its NaNs and infinities, wherever `reach` is zero."""
    return ops.where(ops.isfinite(x) | (reach != 0), x, 0)


def reach(g: Any, axes: Any) -> Any:
    """Zero just where all of `g` along these axes is."""
    return ops.sum(ops.abs(g), axes, keepdims=True)


def cleaned(x: Any, axis: int) -> tuple[Any, Any]:
    """`x` without its NaNs and infinities, and a factor for each line along `axis` that puts them
    back through the cotangent: 1 if it had none. Neither depends on a cotangent, so for a matrix
    that every step shares, they are made and packed once."""
    finite = ops.isfinite(x)
    return ops.where(finite, x, 0), 1 + ops.sum(ops.where(finite, 0, x), axis)
