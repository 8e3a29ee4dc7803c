"""The operations on lists. Walking one moves a counter, and reversing one moves nothing."""

from __future__ import annotations

from dataclasses import replace

from relayish.formats.exporting.graph import Size, Tensor
from relayish.formats.exporting.tensors import Tensors, known
from relayish.formats.exporting.values import Seq, Value, leaves, map_leaves, tabled
from relayish.ir import dtypes as dt
from relayish.ir import types as ty


def unstacked(g: Tensors, rows: Value, flipped: bool = False) -> Seq:
    return Seq((), (rows,), g.constant(0, g.target.counter), flipped)


def _rows(g: Tensors, seq: Seq) -> Size:
    return g.size(leaves(seq.table)[0], 0)


def length(g: Tensors, seq: Seq) -> Size:
    left = g.counted("subtract", _rows(g, seq), seq.skip) if seq.table else 0
    return g.counted("add", left, len(seq.front))


def has_items(g: Tensors, seq: Seq) -> Tensor:
    if seq.front or not seq.table:
        return g.constant(bool(seq.front))
    return g.each("less", seq.skip, _rows(g, seq))


def head_and_tail(g: Tensors, seq: Seq) -> tuple[Value, Seq]:
    if seq.front:
        return seq.front[0], replace(seq, front=seq.front[1:])
    at: Size = seq.skip
    if seq.flipped:
        at = g.counted("subtract", g.counted("subtract", _rows(g, seq), 1), at)
    head = map_leaves(seq.table[0], lambda column: g.take(column, at, 0, wraps=False))
    return head, replace(seq, skip=g.each("add", seq.skip, 1))


def reverse(g: Tensors, seq: Seq) -> Seq:
    if not seq.table:
        return Seq(seq.front[::-1])
    return replace(tabled(g, seq), flipped=not seq.flipped)


def item(g: Tensors, seq: Seq, at: Tensor) -> Value:
    position, count = known(at), len(seq.front)
    if position is not None and (0 if seq.table else -count) <= position < count:
        return seq.front[position]
    if not seq.front and not seq.table:
        raise g.refuse("an item of a list that is always empty")
    at = g.each("subtract", -1, at) if seq.flipped else at
    return map_leaves(tabled(g, seq).table[0], lambda column: g.take(column, at, 0))


def stacked(g: Tensors, seq: Seq, item_type: ty.Type) -> Value:
    """An item's form, with the items along a new first axis of each tensor."""
    if seq.front or seq.table:
        return tabled(g, seq, flipped=False).table[0]
    if isinstance(item_type, ty.TupleType):
        return tuple(stacked(g, seq, field) for field in item_type.fields)
    if isinstance(item_type, ty.TensorType):
        return g.zeros([0, *(size.value or 0 for size in item_type.shape)], item_type.element)
    return g.zeros([0], dt.FLOAT32)
