"""Operators on tuples and records whose structure only inference knows. None is in `ops`.

They let one layer serve any state and any set of weights, and each expands to plain field reads.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from relayish.diagnostics import suggest
from relayish.ir import types as ty
from relayish.ir.data import Record
from relayish.ir.dims import UNKNOWN, Dim
from relayish.ir.graph import prim
from relayish.ops.elementwise import where
from relayish.ops.indexing import check_positions, take
from relayish.ops.record import (
    Context,
    Family,
    Static,
    axis_of,
    define,
    integer,
    is_int,
    is_names,
    public,
    shaped,
)


def _field_names(c: Context) -> tuple[str, ...]:
    given = c.type(0)
    if not isinstance(given, ty.TupleType) or (given.fields and not given.names):
        hint = "pass a dict or a ry.Record; nn.load_weights makes one from a file or a state dict"
        c.fail("type-mismatch", "a layer's weights must be a record", given, hint=hint)
    return given.names or ()


def _with_fields_rule(c: Context) -> ty.Type:
    names, needed, optional = _field_names(c), c.attrs["needed"], c.attrs["optional"]
    missing = [name for name in needed if name not in names]
    unused = [name for name in names if name not in needed + optional]
    if missing or unused:
        problems = [
            f"{what} {', '.join(f'`{name}`' for name in listed)}"
            for what, listed in (("lack", missing), ("have unused", unused))
            if listed
        ]
        hint = c.attrs["hint"] or (suggest(unused[0], needed + optional) if unused else None)
        if any("." in name for name in unused):
            hint = "nn.load_weights nests dotted names, and its `prefix` picks one part"
        c.fail("unknown-name", f"these weights {', and '.join(problems)}", c.type(0), hint=hint)
    return c.type(0)


def _field_or_rule(c: Context) -> ty.Type:
    names, record, key = _field_names(c), c.type(0), c.attrs["key"]
    if key in names and c.known(ty.children(record)[names.index(key)]) == ty.NONE:
        c.means(lambda _, default: default)
    return ty.children(record)[names.index(key)] if key in names else c.type(1)


define(
    "with_fields", Family.STRUCTURE, _with_fields_rule, lambda record, **attrs: record,
    attrs={"needed": is_names, "optional": is_names, "hint": lambda h: isinstance(h, str)},
    expand=lambda record, **attrs: record,
)  # fmt: skip
define(
    "field_or", Family.STRUCTURE, _field_or_rule,
    lambda record, default, key: dict(record).get(key, default),
    arity=2, attrs={"key": lambda key: isinstance(key, str)},
    expand=lambda record, default, types, key: (
        record[key] if key in (types[0].names or ()) else default
    ),
)  # fmt: skip


@public
def with_fields(record: Any, needed: Any, optional: Any = (), hint: str = "") -> Any:
    """The record, checked to have the `needed` fields, and none that would go unused."""
    return prim("with_fields", record, needed=needed, optional=optional, hint=hint)


@public
def field_or(record: Any, key: str, default: Any) -> Any:
    return prim("field_or", record, default, key=key)


def _shape_fields(c: Context, operand: int) -> int:
    given = c.type(operand)
    if not isinstance(given, ty.TupleType):
        c.fail("type-mismatch", "a shape is a tuple of sizes", given)
    for item in given.fields:
        integer(c, item, "a size")
    return len(given.fields)


def _joined_static(c: Context) -> Static:
    joined: list[Static] = []
    for operand in range(2):
        known = c.static(operand)
        joined += known if isinstance(known, tuple) else [None] * _shape_fields(c, operand)
    return tuple(joined)


def _joined_rule(c: Context) -> ty.Type:
    for operand in range(2):
        _shape_fields(c, operand)
    return ty.TupleType((*ty.children(c.type(0)), *ty.children(c.type(1))))


define(
    "join_shapes", Family.STRUCTURE, _joined_rule, lambda a, b: (*a, *b),
    arity=2, static=_joined_static,
    expand=lambda *shapes, types: tuple(
        shape[i] for shape, t in zip(shapes, types, strict=True) for i in range(len(t.fields))
    ),
)  # fmt: skip


@public
def join_shapes(first: Any, second: Any) -> Any:
    return prim("join_shapes", first, second)


def _any_size_rule(c: Context) -> ty.Type:
    shape, axis = (x := c.tensor(0)).shape, axis_of(c, c.tensor(0), c.attrs["axis"])
    return ty.tensor((*shape[:axis], UNKNOWN, *shape[axis + 1 :]), x.dtype)


define(
    "any_size", Family.STRUCTURE, _any_size_rule, lambda x, axis: x,
    attrs={"axis": is_int}, expand=lambda x, axis, types: x,
)  # fmt: skip


@public
def any_size(x: Any, axis: int) -> Any:
    """`x`, with one size left to the running program, so that a loop can carry it as it grows."""
    return prim("any_size", x, axis=axis)


def _form(type_: ty.Type) -> Any:
    return (len(type_.fields), type_.names) if isinstance(type_, ty.TupleType) else None


def _map_type(c: Context, leaf: Callable[..., ty.Type], *states: Any) -> ty.Type:
    """Apply `leaf` to the tensors at each place in states of one structure."""
    first, *others = types = [c.type(state) for state in states]
    if all(isinstance(t, ty.TensorType) for t in types):
        return leaf(*map(c.tensor, types))
    if not isinstance(first, ty.TupleType | ty.TensorType):
        c.fail("type-mismatch", "this state must be a tensor, or tuples and records of them", first)
    for other in others:
        if _form(first) != _form(other):
            c.fail("type-mismatch", "the new state is not built like the old one", first, other)
    fields = (_map_type(c, leaf, *parts) for parts in zip(*map(ty.children, types), strict=True))
    return ty.TupleType(tuple(fields), getattr(first, "names", None))


def _map_value(leaf: Callable[..., Any], *states: Any) -> Any:
    if not isinstance(first := states[0], tuple | Record):
        return leaf(*states)
    fields = tuple(_map_value(leaf, *parts) for parts in zip(*states, strict=True))
    return (
        fields
        if isinstance(first, tuple)
        else Record(**dict(zip(first.keys(), fields, strict=True)))
    )


def _map_node(leaf: Callable[..., Any], type_: ty.Type, *states: Any) -> Any:
    if not isinstance(type_, ty.TupleType):
        return leaf(type_, *states)
    fields = [_map_node(leaf, t, *(s[i] for s in states)) for i, t in enumerate(type_.fields)]
    return Record(**dict(zip(type_.names, fields, strict=True))) if type_.names else tuple(fields)


def _where_rows_rule(c: Context) -> ty.Type:
    rows = c.tensor(0, ty.BOOLS)

    def leaf(new: ty.TensorType, old: ty.TensorType) -> ty.Type:
        if new.rank != old.rank or new.rank < rows.rank:
            message = "each tensor of a state must keep its rank, and start with the batch's axes"
            c.fail("rank-mismatch", message, new.extent, old.extent)
        pairs = zip(new.shape, old.shape, strict=True)
        shape = [c.same(a, b, "the sizes of the new state and the old") for a, b in pairs]
        for size, batch in zip(shape, rows.shape, strict=False):
            c.same(size, batch, "the batch sizes of the state and of the input")
        return shaped(shape, c.dtype(new, old))

    return _map_type(c, leaf, 1, 2)


def _where_rows(rows: Any, new: Any, old: Any) -> Any:
    def leaf(a: Any, b: Any) -> Any:
        if a.shape != b.shape or a.shape[: rows.ndim] != rows.shape:
            raise ValueError
        return np.where(rows.reshape(rows.shape + (1,) * (a.ndim - rows.ndim)), a, b)[()]

    return _map_value(leaf, new, old)


def _expand_where_rows(rows: Any, new: Any, old: Any, types: Any) -> Any:
    def leaf(type_: ty.TensorType, a: Any, b: Any) -> Any:
        return where(rows[..., *[None] * (type_.rank - types[0].rank)], a, b)

    return _map_node(leaf, types[1], new, old)


def _take_rows_rule(c: Context) -> ty.Type:
    positions: tuple[Dim, ...] = c.tensor(1, ty.INTS).shape

    def leaf(x: ty.TensorType) -> ty.Type:
        if not x.rank:
            c.fail("rank-mismatch", "each tensor of this state needs a batch axis", x.extent)
        return shaped((*positions, *x.shape[1:]), x.dtype)

    return _map_type(c, leaf, 0)


def _take_rows(state: Any, positions: Any) -> Any:
    def leaf(x: Any) -> Any:
        check_positions(positions, len(x))
        return x[positions]

    return _map_value(leaf, state)


def _first_tensor_rule(c: Context) -> ty.Type:
    part = c.type(0)
    while isinstance(part, ty.TupleType) and part.fields:
        part = c.type(part.fields[0])
    if not isinstance(part, ty.TensorType):
        c.fail("type-mismatch", "a cell's state must start with a tensor: its output", part)
    return part


def _first_tensor(state: Any) -> Any:
    while isinstance(state, tuple | Record):
        state = state[0]
    return state


def _expand_first_tensor(state: Any, types: Any) -> Any:
    part = types[0]
    while isinstance(part, ty.TupleType):
        state, part = state[0], part.fields[0]
    return state


define(
    "where_rows", Family.STRUCTURE, _where_rows_rule, _where_rows,
    arity=3, expand=_expand_where_rows,
)  # fmt: skip
define(
    "take_rows", Family.STRUCTURE, _take_rows_rule, _take_rows, arity=2, fails=True,
    expand=lambda state, at, types: _map_node(lambda _, x: take(x, at, 0), types[0], state),
)  # fmt: skip
define(
    "first_tensor", Family.STRUCTURE, _first_tensor_rule, _first_tensor,
    expand=_expand_first_tensor,
)  # fmt: skip


@public
def where_rows(rows: Any, new: Any, old: Any) -> Any:
    """In every tensor of a state, the rows of `new` where `rows` is true, and else of `old`."""
    return prim("where_rows", rows, new, old)


@public
def take_rows(state: Any, positions: Any) -> Any:
    """The given rows of every tensor of a state."""
    return prim("take_rows", state, positions)


@public
def first_tensor(state: Any) -> Any:
    return prim("first_tensor", state)
