"""Broadcasting as model files define it: a size stretches if it is 1, known beforehand or not."""

from __future__ import annotations

from typing import Any

import numpy as np

from relayish.ir import types as ty
from relayish.ir.graph import prim
from relayish.ops.create import arange
from relayish.ops.elementwise import where
from relayish.ops.indexing import take
from relayish.ops.padding import sizes
from relayish.ops.record import (
    SIZES_DIFFER,
    Context,
    Family,
    Fault,
    axis_of,
    define,
    is_int,
    shaped,
    size_of,
)
from relayish.ops.view import broadcast_to, shape_value


def _rule(c: Context) -> ty.Type:
    c.gives(c.dtype(0))
    x, size = c.tensor(0), size_of(c, 1, "a size")
    axis = axis_of(c, x, c.attrs["axis"])
    if x.shape[axis].value not in (None, 1):
        size = c.same(x.shape[axis], size, f"the sizes on axis {axis}")
    return shaped((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype)


def _evaluate(x: Any, size: Any, axis: int) -> Any:
    if x.shape[axis] not in (1, size):
        raise Fault("shape-mismatch", SIZES_DIFFER.format(x.shape[axis], size))
    shape = list(x.shape)
    shape[axis] = size
    return np.broadcast_to(x, shape_value(tuple(shape)))


def _expand(x: Any, size: Any, types: Any, axis: int) -> Any:
    shape = sizes(x, types[0])
    own, size = shape[axis], size.astype(ty.int64)
    if isinstance(own, int):
        shape[axis] = size
        return broadcast_to(x, shape)
    shape[axis] = where(own == 1, 1, size)
    checked = broadcast_to(x, shape)
    return take(checked, where(own == 1, 0, arange(size)), axis)


define(
    "stretch", Family.VIEW, _rule, _evaluate,
    arity=2, attrs={"axis": is_int}, expand=_expand, native=True,
)  # fmt: skip


def stretch(x: Any, size: Any, axis: int) -> Any:
    """`x` with `size` elements along an axis that has that many already, or one."""
    return prim("stretch", x, size, axis=axis)
