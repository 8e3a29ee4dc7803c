"""NumPy's indexing in full, for reading and for writing: masks, and several index tensors.

The axes that a key cuts are made into one, so that a single `take` or `scatter` does the work.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from relayish.ir import types as ty
from relayish.ir.graph import prim
from relayish.ir.lists import element_of
from relayish.ops import records, sequences
from relayish.ops.create import arange, zeros
from relayish.ops.elementwise import astype, astype_like, where
from relayish.ops.indexing import is_index, keyed, scatter, take
from relayish.ops.record import Context, integer, is_flag, macro, public
from relayish.ops.reduction import cumsum
from relayish.ops.view import broadcast_to, ravel, reshape

_WHOLE = slice(None, None, 1)


class _Index(NamedTuple):
    node: Any
    rank: int


def _product(sizes: Sequence[Any]) -> Any:
    return functools.reduce(operator.mul, sizes) if sizes else 1


def _is_whole(item: Any) -> bool:
    return isinstance(item, slice) and item.start is item.stop is None and item.step == 1


def _where_true(mask: Any) -> Any:
    """The positions in a vector of bools. The others are all written to one spare place."""
    size = mask.shape[0]
    places = where(mask, cumsum(mask, 0) - 1, size)
    return scatter(zeros(size + 1, ty.int64), places, arange(size))[: mask.sum()]


@macro("nonzero")
def _nonzero(c: Context, a: Any) -> Any:
    if not (rank := c.tensor(0).rank):
        c.fail("rank-mismatch", "`nonzero` needs a tensor with an axis", c.tensor(0).extent)
    flat, found = _where_true(ravel(astype(a, ty.bool_))), list[Any]()
    for axis in range(rank - 1, 0, -1):
        size = prim("maximum", a.shape[axis], 1)
        flat, found = flat // size, [flat % size, *found]
    return (flat, *found)


@public
def nonzero(a: Any) -> Any:
    """For each axis, the positions of the elements that are not zero."""
    return prim("nonzero", a)


def _is_mask(c: Context, operand: int) -> bool:
    return c.candidates(c.dtype(operand)) == ty.BOOLS


def _without_masks(
    c: Context, operands: Sequence[Any], index: Any, first: int
) -> tuple[list[Any], list[Any]]:
    """An item for every axis, and those axes' sizes. The axes under one mask count as one."""
    x, given = operands[0], c.tensor(0)
    key = keyed(index, range(first, len(operands)))
    widths = [
        c.tensor(item).rank if isinstance(item, int) and _is_mask(c, item) else 1
        for item in key
        if item is not None and item is not ...
    ]
    if (used := sum(widths)) > given.rank:
        message = (
            f"a tensor of rank {given.rank} is given {used} {'index' if used == 1 else 'indices'}"
        )
        c.fail("rank-mismatch", message, given.extent)
    at = key.index(...) if ... in key else len(key)
    key[at : at + 1] = [_WHOLE] * (given.rank - used)
    items: list[Any] = []
    sizes, axis = [], 0
    for item in key:
        width = 1
        if item is None:
            items.append(None)
            continue
        if isinstance(item, slice):
            start, stop = (bound and operands[bound] for bound in (item.start, item.stop))
            items.append(slice(start, stop, item.step))
        elif not _is_mask(c, item):
            items.append(_Index(operands[item], c.tensor(item, ty.INTS).rank))
        elif width := c.tensor(item).rank:
            items.append(_Index(_where_true(ravel(_fitted(c, operands, item, axis))), 1))
        else:
            c.fail("dtype-mismatch", "one bool cannot be an index", hint="use `if`, or int(b)")
        sizes.append(_product([x.shape[axis + i] for i in range(width)]))
        axis += width
    return items, sizes


def _fitted(c: Context, operands: Sequence[Any], mask: int, axis: int) -> Any:
    """A mask, checked against the axes that it covers."""
    shape = c.tensor(mask).shape
    for own, size in zip(shape, c.tensor(0).shape[axis:], strict=False):
        c.same(own, size, "the sizes of a mask and of its tensor")
    return broadcast_to(operands[mask], operands[0].shape[axis : axis + len(shape)])


def _inside(positions: Any, size: Any) -> Any:
    """Counted from the front. A lookup in zeros reports one that is out of range."""
    positions = astype(positions, ty.int64)
    checked = take(zeros(size, ty.int64), positions, 0)
    return where(positions < 0, positions + size, positions) + checked


def _flattened(c: Context, operands: Sequence[Any], index: Any, first: int) -> tuple[Any, Any, int]:
    """A view of the tensor, and positions along one axis of it; None if the key cuts nothing."""
    items, sizes = _without_masks(c, operands, index, first)
    picks = [i for i, item in enumerate(items) if isinstance(item, _Index)]
    rank = max((items[i].rank for i in picks), default=0)
    in_front = rank > 0 and picks[-1] - picks[0] >= len(picks)
    cut = [i for i, item in enumerate(items) if not _is_whole(item)]
    if all(items[i] is None for i in cut):
        return operands[0], None, 0
    start = 0 if in_front else cut[0]
    items = items[start : cut[-1] + 1]
    stop = start + sum(item is not None for item in items)
    shape = [*sizes[:start], _product(sizes[start:stop]), *sizes[stop:]]
    view = operands[0] if len(shape) == c.tensor(0).rank else reshape(operands[0], shape)
    if len(items) == 1 and picks:
        return view, items[0].node, start
    # Each item has one axis of the result, but the index tensors share theirs.
    shown = [i for i, item in enumerate(items) if not isinstance(item, _Index)]
    lead = 0 if in_front or not picks else picks[0] - start
    count, total, axes = len(shown) + rank, None, iter(sizes[start:stop])
    for i, item in enumerate(items):
        if item is None:
            continue
        size = next(axes)
        if isinstance(item, _Index):
            part, width, end = _inside(item.node, size), item.rank, lead + rank
        else:
            steps = arange(sequences.slice_length(item, size)) * item.step
            part = astype(steps, ty.int64) + sequences.first_position(item, size)
            width, end = 1, shown.index(i) + 1 + rank * (shown.index(i) >= lead)
        if count > width:
            part = part[(*[None] * (end - width), ..., *[None] * (count - end))]
        total = part if total is None else total * size + part
    return view, total, start


@macro("pick", None, index=is_index)
def _pick(c: Context, *operands: Any, index: Any) -> Any:
    c.gives(c.dtype(0))
    return take(*_flattened(c, operands, index, 1))


@macro("update", None, index=is_index, adds=is_flag)
def _update(c: Context, *operands: Any, index: Any, adds: bool) -> Any:
    """A container with a value at a key, or added to what is there. The key's operands are last."""
    if sum(sum(i[:2]) if isinstance(i, tuple) else i == "i" for i in index) != c.count - 2:
        c.fail("arity", "this index does not match its operands")
    (x, value, *key), given = operands, c.type(0)
    if isinstance(given, ty.TensorType):
        c.gives(c.dtype(0))
        return _updated_tensor(c, operands, index, adds)
    if index == ("i",) and not adds:
        if element_of(given) is not None:
            integer(c, 2, "a list's index")
            return sequences.with_item(x, key[0], value)
        if ty.text_of(c.type(2)) is not None:
            return {**records.named(c, x), records.key_of(c, 2): value}
        items, position = sequences.fields_of(x, given), getattr(c.static(2), "value", None)
        if (
            isinstance(given, ty.TupleType)
            and not given.names
            and position is not None
            and position in range(-len(items), len(items))
        ):
            items[position] = value
            return tuple(items)
    hint = "a list takes one index, a tuple one constant, and a dict one string"
    c.fail("type-mismatch", "this value cannot be assigned to in this way", given, hint=hint)


def _updated_tensor(c: Context, operands: Sequence[Any], index: Any, adds: bool) -> Any:
    x, value, *key = operands
    if index == ("i",) and isinstance(whole := c.known(2), ty.TupleType):
        items = sequences.fields_of(key[0], whole)
        return prim("update", x, value, *items, index=("i",) * len(items), adds=adds)
    if not isinstance(c.type(1), ty.TensorType):
        return prim("update", x, prim("stack", value, axis=0), *key, index=index, adds=adds)
    if _is_mask(c, 1):
        value = astype_like(value, x)
    if index == ("i",) and _is_mask(c, 2) and not c.tensor(1).rank:
        if 0 < c.tensor(2).rank <= c.tensor(0).rank:
            spare = [None] * (c.tensor(0).rank - c.tensor(2).rank)
            c.dtype(0, *[1] * (not _is_mask(c, 1)))
            return where(_fitted(c, operands, 2, 0)[(..., *spare)], x + value if adds else value, x)
    view, positions, axis = _flattened(c, operands, index, 2)
    if positions is None:
        c.dtype(0, *[1] * (not _is_mask(c, 1)))
        shape = prim("getitem", x, *key, index=index).shape
        value = reshape(broadcast_to(value, shape), x.shape)
        return x + value if adds else prim("copy", value)
    made = scatter(view, positions, value, axis, "add" if adds else "set")
    return made if view is x else reshape(made, x.shape)
