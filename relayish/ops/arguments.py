"""Operators with which `nn` checks an argument, or brings it to one form. None is in `ops`."""

from __future__ import annotations

from typing import Any

import numpy as np

from relayish.ir import types as ty
from relayish.ir.data import Record
from relayish.ir.dims import ONE, Dim, product
from relayish.ir.graph import prim
from relayish.ops.create import concatenate, zeros
from relayish.ops.elementwise import astype
from relayish.ops.record import Context, Family, Operand, define, public, shaped
from relayish.ops.view import broadcast_to, ravel


def same_shape(c: Context, first: Operand, other: Operand, what: str) -> None:
    a, b = c.tensor(first), c.tensor(other)
    if a.rank != b.rank:
        message = f"the ranks of {what} differ: {a.rank} and {b.rank}"
        c.fail("rank-mismatch", message, a.extent, b.extent)
    for axis, (left, right) in enumerate(zip(a.shape, b.shape, strict=True)):
        c.same(left, right, f"the sizes on axis {axis} of {what}")


def _shaped_as_rule(c: Context) -> ty.Type:
    c.gives(c.dtype(0))
    same_shape(c, 0, 1, c.attrs["what"])
    return c.tensor(0)


def _shaped_as(x: Any, like: Any, what: str) -> Any:
    if x.shape != like.shape:
        raise ValueError
    return x


define(
    "shaped_as", Family.STRUCTURE, _shaped_as_rule, _shaped_as,
    arity=2, attrs={"what": lambda what: isinstance(what, str)}, fails=True,
    expand=lambda x, like, types, what: broadcast_to(x, like.shape),
)  # fmt: skip


@public
def shaped_as(x: Any, like: Any, what: str) -> Any:
    """`x`, checked to have just the shape of `like`, where broadcasting would hide a mistake."""
    return prim("shaped_as", x, like, what=what)


def _count(c: Context, part: Operand) -> Dim:
    if isinstance(given := c.type(part), ty.TupleType):
        return sum((_count(c, field) for field in given.fields), Dim.of(0))
    return product((ONE, *c.tensor(given, ty.INTS).shape))


def _flat_integers(value: Any) -> Any:
    if isinstance(value, tuple | Record):
        return np.concatenate([np.zeros(0, np.int64), *map(_flat_integers, value)])
    return np.ravel(value).astype(np.int64)


def _expand_flat_integers(value: Any, types: Any) -> Any:
    if not isinstance(types[0], ty.TupleType):
        return ravel(astype(value, ty.int64))
    parts = [flat_integers(value[i]) for i in range(len(types[0].fields))]
    return concatenate(parts) if parts else zeros(0, ty.int64)


define(
    "flat_integers", Family.STRUCTURE, lambda c: shaped([_count(c, 0)], ty.int64), _flat_integers,
    expand=_expand_flat_integers,
)  # fmt: skip


@public
def flat_integers(value: Any) -> Any:
    """Every integer in a tensor, or in tuples of them to any depth, as one int64 vector."""
    return prim("flat_integers", value)
