"""Matrix products."""

from __future__ import annotations

from typing import Any

import numpy as np

from relayish.ir import types as ty
from relayish.ir.graph import prim
from relayish.ops.record import Context, Family, broadcast, define, public, shaped

_INNER = "the inner sizes of this product"


def _operands(c: Context) -> tuple[ty.TensorType, ty.TensorType]:
    c.gives(c.dtype(*range(c.count), allowed=ty.NUMBERS))
    a, b = c.tensor(0), c.tensor(1)
    for side in (a, b):
        if side.rank == 0:
            hint = "use `*` to scale by a number"
            c.fail("rank-mismatch", "a product needs axes on both sides", side.extent, hint=hint)
    return a, b


def _matmul_rule(c: Context) -> ty.TensorType:
    a, b = _operands(c)
    inner, hint = b.shape[-2 if b.rank > 1 else 0], None
    if b.rank > 1 and a.shape[-1] == b.shape[-1]:
        hint = "the right side looks transposed: try `.T`, or ops.dense for [out, in] weights"
    elif a.rank > 1 and b.rank > 1 and a.shape[-2] == b.shape[-1]:
        hint = "the two sides look swapped"
    elif a.rank > 1 and a.shape[-2] == inner:
        hint = "the left side looks transposed: try `.T`"
    c.same(a.shape[-1], inner, _INNER, hint)
    batch = broadcast(c, a.shape[:-2], b.shape[:-2])
    return shaped((*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.rank > 1 else ())), a.dtype)


def _dense_rule(c: Context) -> ty.Type:
    x, weight = _operands(c)
    if weight.rank != 2:
        c.fail("rank-mismatch", "the weight of `dense` must be [out, in]", weight.extent)
    hint = "the weight looks transposed: `dense` takes [out, in]"
    c.same(x.shape[-1], weight.shape[1], _INNER, hint if x.shape[-1] == weight.shape[0] else None)
    return shaped((*x.shape[:-1], weight.shape[0]), x.dtype)


def _matmul_add_rule(c: Context) -> ty.Type:
    result, start = _matmul_rule(c), c.tensor(2)
    if c.tensor(1).rank != 2 or start.rank not in (1, result.rank):
        c.fail("rank-mismatch", "`matmul_add` takes a matrix, then a row or the result's shape")
    for size, other in zip(result.shape[::-1], start.shape[::-1], strict=False):
        c.same(size, other, "the sizes of a product and of what is added to it")
    return result


def _prepack_rule(c: Context) -> ty.Type:
    if c.tensor(0, ty.NUMBERS).rank != 2:
        c.fail("rank-mismatch", "`prepack` takes a matrix", c.tensor(0).extent)
    return c.tensor(0)


def _matmul_add(a: Any, b: Any, start: Any) -> Any:
    result = np.matmul(a, b)
    if start.shape != result.shape[-start.ndim :]:
        raise ValueError(f"cannot add {start.shape} to {result.shape}")
    return result + start


define("matmul", Family.CONTRACTION, _matmul_rule, np.matmul, arity=2)
# The same matrix. Native code lays a copy out for the products that read it.
define("prepack", Family.VIEW, _prepack_rule, lambda matrix: matrix)
define("matmul_add", Family.CONTRACTION, _matmul_add_rule, _matmul_add, arity=3)
define(
    "dense", Family.CONTRACTION, _dense_rule, lambda x, weight: np.matmul(x, weight.T),
    arity=2, expand=lambda x, weight, types: x @ weight.T,
)  # fmt: skip


@public
def matmul(x1: Any, x2: Any) -> Any:
    """`x1 @ x2`."""
    return prim("matmul", x1, x2)


@public
def dense(x: Any, weight: Any, bias: Any = None) -> Any:
    """`x @ weight.T + bias`, with the weight as [out, in], as PyTorch and Relay store it."""
    result = prim("dense", x, weight)
    return result if bias is None else prim("add", result, bias)


def _dot_rule(c: Context) -> ty.Type:
    if c.tensor(1).rank > 2:
        message = "`dot` takes a vector or a matrix on its right"
        c.fail("rank-mismatch", message, c.tensor(1).extent, hint="use `@` for batches")
    return _matmul_rule(c)


define("dot", Family.CONTRACTION, _dot_rule, np.dot, arity=2, expand=lambda a, b, types: a @ b)


@public
def dot(a: Any, b: Any) -> Any:
    """`a @ b`, for a vector or a matrix `b`."""
    return prim("dot", a, b)


@public
def outer(a: Any, b: Any) -> Any:
    """Each element of `a` times each element of `b`."""
    return prim("multiply", prim("reshape", a, (-1, 1)), prim("reshape", b, (1, -1)))
