"""Linear algebra on small matrices and on stacks of them, with the names of `numpy.linalg`."""

from __future__ import annotations

import math
from typing import Any

from relayish.ir import types as ty
from relayish.ir.graph import prim
from relayish.ops import elementwise as each
from relayish.ops import reduction
from relayish.ops.create import eye
from relayish.ops.differential import root
from relayish.ops.factorisations import square
from relayish.ops.record import Context, axes_of, derived, is_axes, is_flag, public
from relayish.ops.view import broadcast_to

__all__ = ["cholesky", "det", "inv", "norm", "slogdet", "solve"]


@derived()
def solve(c: Context, a: Any, b: Any) -> Any:
    """The `x` for which `a @ x` is `b`, a vector or matrices. A singular `a` is an error."""
    c.gives(c.dtype(0, 1, allowed=ty.FLOATS))
    left, right = square(c), c.tensor(1)
    if not right.rank:
        c.fail("rank-mismatch", "the right side of `solve` needs an axis", right.extent)
    if right.rank == 1:
        return solve(a, b[:, None])[..., 0]
    if left.shape[:-2] != right.shape[:-2]:
        batch = (a[..., :0, :0] + b[..., :0, :0]).shape[:-2]
        a, b = (broadcast_to(x, prim("join_tuples", batch, x.shape[-2:])) for x in (a, b))
    return prim("solve_matrices", a, b)


@derived()
def inv(c: Context, a: Any) -> Any:
    """The inverse. A singular matrix is an error."""
    c.gives(c.dtype(0))
    square(c)
    return prim("solve_matrices", a, broadcast_to(eye(a.shape[-1]), a.shape))


@public
def cholesky(a: Any) -> Any:
    """The lower `L` for which `L @ L.T` is `a`, which must be positive definite. Only the lower
    triangle is read; the gradient is that of a symmetric `a`."""
    return prim("cholesky", a)


@derived()
def slogdet(c: Context, a: Any) -> Any:
    """The determinant's `sign` and `logabsdet`: 0 and -inf for a singular matrix."""
    both = each.astype_like(prim("log_determinant", a), a)
    return {"sign": both[..., 0], "logabsdet": both[..., 1]}


@derived()
def det(c: Context, a: Any) -> Any:
    """The determinant. Its gradient at a singular matrix is an error."""
    both = prim("log_determinant", a)
    return each.astype_like(both[..., 0] * each.exp(both[..., 1]), a)


def _is_order(order: Any) -> bool:
    return order is None or order == "fro" or type(order) in (int, float)


@derived(ord=_is_order, axis=is_axes, keepdims=is_flag)
def norm(c: Context, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    """A vector's norm of any order; a matrix's of "fro", 1, -1, inf or -inf. At 0 it is flat."""
    c.gives(c.dtype(0, allowed=ty.FLOATS))
    if ord is None:
        return root(reduction.sum(x * x, axis, keepdims))
    axes, size = axes_of(c, c.tensor(0), axis), each.absolute(x)
    extreme = reduction.min if ord != "fro" and ord < 0 else reduction.max
    if (len(axes), ord) in ((1, 2), (2, "fro")):
        return norm(x, None, axis, keepdims)
    if len(axes) == 2 and ord in (1, -1, math.inf, -math.inf):
        sums = reduction.sum(size, axes[math.isinf(ord)], True)
        return extreme(sums, axes, keepdims)
    if len(axes) != 1 or ord == "fro":
        c.fail("bad-attribute", f"`norm` has no order {ord!r} over {len(axes)} axes")
    if math.isinf(ord):
        return extreme(size, axes, keepdims)
    if ord in (0, 1):
        return reduction.sum(size if ord else each.astype_like(x != 0, x), axes, keepdims)
    return root(reduction.sum(size**ord, axes, keepdims), ord)
