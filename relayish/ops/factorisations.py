"""The primitive operators of linear algebra, on stacks of square matrices. They work in float64."""

from __future__ import annotations

from typing import Any

import numpy as np

from relayish.ir import types as ty
from relayish.ir.dims import Dim
from relayish.ops.record import SIZES_DIFFER, Context, Family, Fault, define, shaped

SINGULAR = "this matrix is singular"
NOT_DEFINITE = "this matrix is not positive definite"
ROUNDING = 2.0**-52
"""A pivot is zero below this, times the size, times the largest of both its row and its column."""


def square(c: Context) -> ty.TensorType:
    if (a := c.tensor(0, ty.FLOATS)).rank < 2:
        c.fail("rank-mismatch", f"this needs a matrix, not a tensor of rank {a.rank}", a.extent)
    size = c.same(a.shape[-2], a.shape[-1], "the sides of a matrix that must be square")
    return shaped((*a.shape[:-2], size, size), a.dtype)


def _solve_rule(c: Context) -> ty.Type:
    c.gives(c.dtype(0, 1, allowed=ty.FLOATS))
    a, b = square(c), c.tensor(1)
    if a.rank != b.rank:
        c.fail("rank-mismatch", "the two sides of `solve` differ in rank", a.extent, b.extent)
    pairs = zip(a.shape[:-1], b.shape[:-1], strict=True)
    return shaped((*(c.same(*p, "the sizes of a system") for p in pairs), b.shape[-1]), a.dtype)


def _checked(a: Any) -> Any:
    if a.shape[-1] != a.shape[-2]:
        raise Fault("shape-mismatch", SIZES_DIFFER.format(*a.shape[-2:]))
    return a.astype(np.float64)


def _is_singular(matrix: np.ndarray) -> bool:
    """Elimination with the largest pivot of each column. LAPACK looks only for an exact zero."""
    work, count = matrix.copy(), len(matrix)
    rows, columns = (np.abs(work).max(axis, initial=0) for axis in (1, 0))
    for j in range(count):
        pair = [j, j + int(np.argmax(np.abs(work[j:, j])))]
        work[pair], rows[pair] = work[pair[::-1]], rows[pair[::-1]]
        if abs(work[j, j]) <= count * ROUNDING * min(rows[j], columns[j]) < np.inf:
            return True
        work[j + 1 :, j:] -= np.outer(work[j + 1 :, j] / work[j, j], work[j, j:])
    return False


def _solve(a: Any, b: Any) -> Any:
    if a.shape[:-1] != b.shape[:-1]:
        raise ValueError
    wide = _checked(a)
    if any(_is_singular(wide[at]) for at in np.ndindex(a.shape[:-2])):
        raise Fault("arithmetic", SINGULAR)
    try:
        return np.linalg.solve(wide, b).astype(a.dtype)
    except np.linalg.LinAlgError:
        raise Fault("arithmetic", SINGULAR) from None


def _cholesky(a: Any) -> Any:
    try:
        return np.linalg.cholesky(_checked(a)).astype(a.dtype)
    except np.linalg.LinAlgError:
        raise Fault("arithmetic", NOT_DEFINITE) from None


def _log_determinant(a: Any) -> Any:
    both = np.stack(np.linalg.slogdet(wide := _checked(a)), -1)
    for at in np.ndindex(a.shape[:-2]):
        if _is_singular(wide[at]):
            both[at] = 0, -np.inf
    return both


define("solve_matrices", Family.GATHER, _solve_rule, _solve, arity=2, fails=True)
define("cholesky", Family.GATHER, square, _cholesky, fails=True)
# The sign and the logarithm, side by side.
define(
    "log_determinant", Family.GATHER,
    lambda c: shaped((*square(c).shape[:-2], Dim.of(2)), ty.float64), _log_determinant,
)  # fmt: skip
