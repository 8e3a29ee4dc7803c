"""Joins tuples whose lengths only inference knows, as in `x.shape[:-1] + (heads, width)`."""

from __future__ import annotations

from typing import Any

from relayish.ir import types as ty
from relayish.ir.graph import prim
from relayish.ops.record import Context, Family, Static, define


def _fields(c: Context, operand: int) -> tuple[ty.Type, ...]:
    given = c.type(operand)
    if not isinstance(given, ty.TupleType):
        hint = "for lists use prelude.concat; to add numbers to a tensor, ops.array([...])"
        c.fail("type-mismatch", "only a tuple can be spread or joined to a tuple", given, hint=hint)
    return given.fields


def _rule(c: Context) -> ty.Type:
    return ty.TupleType(tuple(field for i in range(c.count) for field in _fields(c, i)))


def _static(c: Context) -> Static:
    items: list[Static] = []
    for i in range(c.count):
        known = c.static(i)
        items += known if isinstance(known, tuple) else [None] * len(_fields(c, i))
    return tuple(items)


def _expand(*parts: Any, types: Any) -> Any:
    pairs = zip(parts, types, strict=True)
    return tuple(part[i] for part, type_ in pairs for i in range(len(type_.fields)))


define(
    "join_tuples", Family.STRUCTURE, _rule, lambda *parts: tuple(x for part in parts for x in part),
    arity=None, static=_static, expand=_expand,
)  # fmt: skip


def join(*parts: Any) -> Any:
    return prim("join_tuples", *parts)
