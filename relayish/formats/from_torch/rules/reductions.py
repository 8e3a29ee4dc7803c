"""Reductions, running totals, sorting and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from relayish import ops
from relayish.formats.from_torch.aliases import count
from relayish.formats.from_torch.rules.call import RULES, Call, listed, rule
from relayish.formats.importing import Traced
from relayish.ir import dtypes as dt
from relayish.ops.differential import root


def axes_of(c: Call, x: Traced, dim: Any) -> Any:
    """None where torch means all of them."""
    if dim is None or not x.rank:
        return None
    return (tuple(c.fixed(dim)) or None) if isinstance(dim, tuple | list) else c.fixed(dim)


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda c, x, dim=None, keepdim=False: function(c.cast(x), axes_of(c, x, dim), keepdim)


def _logsumexp(x: Any, axis: Any, keepdims: bool) -> Any:
    top = ops.max(x, axis, True)
    top = ops.where(ops.isfinite(top), top, 0)
    total = ops.log(ops.sum(ops.exp(x - top), axis, True)) + top
    return total if keepdims else ops.sum(total, axis)


@rule("all any")
def _truth(c: Call, x: Traced, dim: Any = None, keepdim: bool = False) -> Any:
    """Unlike the other reductions, these take an empty list of axes to mean none."""
    if isinstance(dim, tuple | list) and not dim:
        return x
    return getattr(ops, c.name.base)(c.cast(x), axes_of(c, x, dim), keepdim)


for _name in ("sum", "mean", "prod"):
    rule(_name)(_reduction(getattr(ops, _name)))
rule("amax")(_reduction(ops.max))
rule("amin")(_reduction(ops.min))
rule("logsumexp")(_reduction(_logsumexp))
rule("count_nonzero")(lambda c, x, dim=None: ops.sum(c.cast(x, dt.BOOL), axes_of(c, x, dim)))
rule("cumsum")(lambda c, x, dim: ops.cumsum(c.cast(x), dim))


@rule("cumprod")
def _cumprod(c: Call, x: Traced, dim: int) -> Any:
    """By doubling: after a pass, each element has taken in twice as many of those before it."""
    size, x = c.size(x, dim), c.b.value(ops.moveaxis(c.cast(x), dim, -1))

    def doubled(reach: Traced, x: Traced) -> list[Any]:
        before = ops.arange(size) - reach
        return [2 * reach, ops.where(before < 0, x, x * ops.take(x, ops.maximum(before, 0), -1))]

    return ops.moveaxis(c.b.loop([1, x], lambda reach, x: reach < size, doubled)[1], -1, dim)


def _ordered(c: Call, x: Traced) -> Traced:
    return c.cast(x, dt.INT32) if x.element == dt.BOOL else x


@rule("argmax argmin")
def _position(c: Call, x: Traced, dim: Any = None, keepdim: bool = False) -> Any:
    return getattr(ops, c.name.base)(_ordered(c, x), axes_of(c, x, dim), keepdim)


@rule("max min")
def _extreme(
    c: Call, x: Traced, dim: Any = None, keepdim: bool = False, *, other: Any = None
) -> Any:
    name = c.name.base
    if other is not None or (dim is not None and not isinstance(c.result, tuple)):
        return RULES[f"{name}imum"].function(c, x, dim if other is None else other)
    x, axis = _ordered(c, x), axes_of(c, x, dim)
    best = getattr(ops, name)(x, axis, keepdim)
    return best if dim is None else (best, getattr(ops, f"arg{name}")(x, axis, keepdim))


@rule("var std var_mean std_mean")
def _spread(
    c: Call, x: Traced, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *,
    correction: Any = None,
) -> Any:  # fmt: skip
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    axis = axes_of(c, x, dim)
    is_root = c.name.base.startswith("std")
    spread = (ops.std if is_root else ops.var)(x, axis, keepdim)
    if correction := int(unbiased) if correction is None else c.fixed(correction):
        n = c.cast(
            count([c.size(x, a) for a in (range(x.rank) if axis is None else listed([axis]))])
        )
        factor = n / ops.maximum(n - correction, 0)
        spread = spread * (ops.sqrt(factor) if is_root else factor)
    return (spread, ops.mean(x, axis, keepdim)) if c.name.base.endswith("mean") else spread


@rule("norm", whole=True)
def norm(c: Call, x: Any, p: Any = "fro", dim: Any = None, keepdim: bool = False) -> Any:
    p, x = c.fixed(p), c.cast(x)
    axis = axes_of(c, x, dim)
    if p in ("fro", None, 2):
        return root(ops.sum(x * x, axis, keepdim))
    if isinstance(p, str):
        raise c.refuse(f"with p={p!r}")
    if math.isinf(p):
        return (ops.max if p > 0 else ops.min)(ops.abs(x), axis, keepdim)
    if p in (0, 1):
        return ops.sum(ops.abs(x) if p else x != 0, axis, keepdim)
    total = ops.sum(ops.abs(x) ** p, axis, keepdim)
    return root(total, p) if p > 0 else total ** (1 / p)


@rule("linalg_vector_norm linalg_norm")
def _vector_norm(
    c: Call, x: Traced, ord: Any = None, dim: Any = None, keepdim: bool = False
) -> Any:
    matrix = x.rank == 2 if dim is None else len(listed([dim])) == 2
    if c.name.base == "linalg_norm" and matrix and ord not in (None, "fro"):
        raise c.refuse("on matrices, except as the Frobenius norm")
    return norm(c, x, ord, dim, keepdim)


@rule("cosine_similarity")
def _cosine_similarity(c: Call, x1: Traced, x2: Traced, dim: int = 1, eps: float = 1e-8) -> Any:
    x1, x2 = c.promoted(x1, x2)
    sizes = c.b.sizes(c.b.value(x1 * x2))
    both = [ops.broadcast_to(x, sizes) for x in (x1, x2)]
    first, second = (x / ops.maximum(norm(c, x, 2, dim, True), eps) for x in both)
    return ops.sum(first * second, dim)


@rule("pairwise_distance")
def _pairwise_distance(
    c: Call, x1: Traced, x2: Traced, p: Any = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Any:
    return norm(c, ops.subtract(*c.promoted(x1, x2)) + eps, p, -1, keepdim)


@rule("cdist", whole=True)
def _cdist(c: Call, x1: Traced, x2: Traced, p: Any = 2.0, compute_mode: Any = None) -> Any:
    x1, x2 = c.aligned(x1, x2, skip=2)
    return norm(c, ops.expand_dims(x1, -2) - ops.expand_dims(x2, -3), p, -1)


@rule("softmax log_softmax")
def _softmax(c: Call, x: Traced, dim: int, *no_dtype: None) -> Any:
    return getattr(ops, c.name.base)(c.cast(x), dim)


@rule("argsort")
def _argsort(
    c: Call, x: Traced, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> Any:
    return ops.argsort(_ordered(c, x), dim, descending=bool(descending))


@rule("sort")
def _sort(
    c: Call, x: Traced, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> Any:
    order = _argsort(c, x, dim, descending)
    return ops.take_along_axis(x, order, dim), order


@rule("topk")
def _topk(
    c: Call, x: Traced, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    return c.b.values(ops.top_k(x, c.number(k), dim, bool(largest)))
