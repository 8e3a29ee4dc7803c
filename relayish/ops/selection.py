"""Picking elements: by position, and by size."""

from __future__ import annotations

from typing import Any

from relayish.ir import types as ty
from relayish.ir.graph import prim
from relayish.ops.indexing import take, take_along_axis
from relayish.ops.record import (
    REGISTRY,
    Context,
    Family,
    Fault,
    axis_of,
    define,
    is_flag,
    is_int,
    public,
    shaped,
    size_of,
)
from relayish.ops.view import along

BAD_COUNT = "`top_k` cannot take {} elements from an axis of size {}"


def _rule(c: Context) -> ty.Type:
    c.dtype(0, allowed=ty.NUMBERS)
    c.gives(ty.int64)
    x, k = c.tensor(0), size_of(c, 1, "`k`")
    axis = axis_of(c, x, c.attrs["axis"])
    if (-k - 1).nonnegative or (k - x.shape[axis] - 1).nonnegative:
        c.fail("shape-mismatch", BAD_COUNT.format(k, x.shape[axis]), k, x.shape[axis])
    return shaped((*x.shape[:axis], k, *x.shape[axis + 1 :]), ty.int64)


def _evaluate(x: Any, k: Any, axis: int, largest: bool) -> Any:
    if not 0 <= k <= x.shape[axis]:
        raise Fault("shape-mismatch", BAD_COUNT.format(k, x.shape[axis]))
    return REGISTRY["argsort"].evaluate(x, axis, largest)[along(axis, slice(int(k)))]


define(
    "top_k_indices", Family.GATHER, _rule, _evaluate, arity=2, fails=True,
    attrs={"axis": is_int, "largest": is_flag},
)  # fmt: skip


@public
def top_k(a: Any, k: Any, axis: int = -1, largest: bool = True) -> Any:
    """The `k` largest (or smallest) elements along an axis, best first, and their positions.

    Of equal elements the earlier comes first, and NaN is the largest.
    """
    indices = prim("top_k_indices", a, k, axis=axis, largest=largest)
    return take_along_axis(a, indices, axis), indices


@public
def gather(a: Any, indices: Any, axis: int = 0) -> Any:
    """The items that `scatter` writes: for axis 0, `a[indices]`.

    This is ONNX's and TensorFlow's gather; PyTorch's is `take_along_axis`.
    """
    return take(a, indices, axis)
