"""Operators on sizes and lists."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from relayish.ir import types as ty
from relayish.ir.dims import UNKNOWN, Dim, product
from relayish.ir.graph import prim
from relayish.ir.lists import List, element_of, from_items, list_of
from relayish.ops.indexing import check_positions
from relayish.ops.record import (
    Context,
    Family,
    Static,
    axis_of,
    define,
    integer,
    is_flag,
    is_int,
    is_ints,
    public,
    shaped,
)


def _measure(name: str, static: Any, evaluate: Any, **traits: Any) -> None:
    def rule(c: Context) -> ty.Type:
        c.dtype(0)
        return ty.TupleType((ty.INT,) * c.tensor(0).rank) if name == "shape" else ty.INT

    define(name, Family.STRUCTURE, rule, evaluate, static=lambda c: static(c.tensor(0)), **traits)


def _expand_size(x: Any, types: Any) -> Any:
    return math.prod((x.shape[axis] for axis in range(types[0].rank)), start=np.int64(1))


_measure("shape", lambda x: x.shape, lambda x: tuple(map(np.int64, x.shape)))
_measure("size", lambda x: product(x.shape), lambda x: np.int64(x.size), expand=_expand_size)
_measure(
    "ndim", lambda x: Dim.of(x.rank), lambda x: np.int64(x.ndim),
    expand=lambda x, types: np.int64(types[0].rank),
)  # fmt: skip


def _sequence(c: Context, action: str) -> ty.TensorType:
    if not isinstance(c.type(0), ty.TensorType):
        c.fail("type-mismatch", f"only a list or a tensor can {action}", c.type(0))
    x = c.tensor(0)
    if not x.rank:
        c.fail("rank-mismatch", f"a scalar cannot {action}", x.extent)
    return x


def _len_static(c: Context) -> Static:
    given = c.type(0)
    if isinstance(given, ty.TupleType):
        return Dim.of(len(given.fields))
    return None if element_of(given) else _sequence(c, "have a length").shape[0]


def _len_rule(c: Context) -> ty.Type:
    c.gives(ty.int64)
    _len_static(c)
    return ty.INT


def _expand_len(x: Any, types: Any) -> Any:
    if isinstance(types[0], ty.TupleType):
        return np.int64(len(types[0].fields))
    return x.shape[0] if isinstance(types[0], ty.TensorType) else None


define(
    "len", Family.STRUCTURE, _len_rule, lambda x: np.int64(len(x)),
    static=_len_static, expand=_expand_len,
)  # fmt: skip
MEASURES = frozenset({"shape", "size", "ndim", "len"})
"""Their results act as Python integers do: in arithmetic they take the dtype that they meet."""


@public
def shape(a: Any) -> Any:
    """The tuple of a tensor's sizes."""
    return prim("shape", a)


def _unstack_rule(c: Context) -> ty.Type:
    given = c.type(0)
    if element_of(given) is not None and c.attrs["axis"] == 0:
        return given
    if isinstance(given, ty.TupleType) and given != ty.NONE and c.attrs["axis"] == 0:
        # It stays a tuple, and a loop over it is written out. As a dict, a record gives its keys.
        order = slice(None, None, -1 if c.attrs["reverse"] else 1)
        c.means(lambda x: (prim("entries", x, part="keys") if given.names else x)[order])
    x = _sequence(c, "be looped over")
    axis = axis_of(c, x, c.attrs["axis"])
    return list_of(shaped(x.shape[:axis] + x.shape[axis + 1 :], x.dtype))


def _unstack(x: Any, axis: int, reverse: bool) -> Any:
    if isinstance(x, List):
        return from_items(list(x)[::-1]) if reverse else x
    return from_items(np.moveaxis(x, axis, 0)[:: -1 if reverse else 1])


def _expand_unstack(x: Any, types: Any, axis: int, reverse: bool) -> Any:
    if not isinstance(types[0], ty.TensorType):
        return None if reverse else x
    return (
        unstack(prim("moveaxis", x, source=axis, destination=0), reverse=reverse) if axis else None
    )


define(
    "unstack", Family.STRUCTURE, _unstack_rule, _unstack,
    attrs={"axis": is_int, "reverse": is_flag}, expand=_expand_unstack,
)  # fmt: skip


@public
def unstack(x: Any, axis: int = 0, *, reverse: bool = False) -> Any:
    """The `List` of a tensor's slices along an axis. A list stays a list."""
    return prim("unstack", x, axis=axis, reverse=reverse)


MOST_AHEAD = 256


def chunk_length(rows: int, shape: tuple[int, ...]) -> int:
    """How many items of this shape make about `rows` rows of a matrix."""
    return min(max(rows // max(math.prod(shape[:-1]), 1), 1), MOST_AHEAD)


def _lookahead_rule(c: Context) -> ty.Type:
    item = element_of(c.type(0))
    for position in c.attrs["path"]:
        item = item and c.type(item)
        inside = isinstance(item, ty.TupleType) and 0 <= position < len(item.fields)
        item = item.fields[position] if inside else None  # type: ignore[union-attr]
    if item is None:
        c.fail("type-mismatch", "`lookahead` takes a list, and a path to a tensor in its items")
    x = c.tensor(item)
    return shaped((UNKNOWN, *x.shape), x.dtype)


def _lookahead(items: Any, path: tuple[int, ...], rows: int, result: ty.TensorType) -> Any:
    def part(item: Any) -> Any:
        for position in path:
            item = item[position]
        return item

    if not items:
        return np.zeros([size.value or 0 for size in result.shape], result.element)
    first = part(items.head).shape
    ahead = map(part, itertools.islice(items, chunk_length(rows, first)))
    alike = itertools.takewhile(lambda x: x.shape == first, ahead)
    return np.stack(list(alike))


def _rows_ahead_rule(c: Context) -> ty.Type:
    x = c.tensor(0)
    integer(c, 1, "an index")
    axis = axis_of(c, x, c.attrs["axis"])
    return shaped((UNKNOWN, *x.shape[:axis], *x.shape[axis + 1 :]), x.dtype)


def _rows_ahead(x: Any, start: Any, axis: int, step: int, rows: int) -> Any:
    x = np.moveaxis(x, axis, 0)
    check_positions(start, len(x))
    return x[int(start) :: step][: chunk_length(rows, x.shape[1:])]


def _is_rows(rows: Any) -> bool:
    return is_int(rows) and rows > 0


# What hoisting reads a bounded chunk with: the next items of a list, for as long as they have one
# shape, and the rows that a counter will reach next.
define(
    "lookahead", Family.STRUCTURE, _lookahead_rule, _lookahead,
    attrs={"path": is_ints, "rows": _is_rows}, sees_type=True,
)  # fmt: skip
define(
    "rows_ahead", Family.VIEW, _rows_ahead_rule, _rows_ahead, arity=2, fails=True,
    attrs={"axis": is_int, "step": lambda step: is_int(step) and step != 0, "rows": _is_rows},
)  # fmt: skip


def _poison_rule(c: Context) -> ty.Type:
    return ty.TypeVar()


# Stands where the reader reported a mistake. Nothing is known of it, so nothing more is reported.
define("poison", Family.STRUCTURE, _poison_rule, None, arity=0)
