"""Operators that take lists, or that take either a list or something else."""

from __future__ import annotations

import math
from dataclasses import dataclass

from relayish.backend import layout
from relayish.backend import words as w
from relayish.backend.kernels import heap, lists
from relayish.backend.layout import Held, Tensor
from relayish.backend.operators import views
from relayish.backend.operators.use import Use, lowers
from relayish.backend.words import WS, Term, Word
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.lists import CONS
from relayish.ops import create, indexing, mapping


def _list_type(use: Use) -> ty.DataType | None:
    type_ = ir.type_of(use.expr.args[0])
    return type_ if isinstance(type_, ty.DataType) else None


def _length(use: Use) -> Term:
    rank = layout.item_rank(ir.type_of(use.expr.args[0]))
    return use.b.let(use.b.call(lists.length, use.value(0), rank), pure=True)


lowers("len")(_length)
lowers(mapping.ITEM)(lambda use: use.value(0))


@lowers("getitem")
def _getitem(use: Use) -> Held:
    b, type_ = use.b, _list_type(use)
    if type_ is None:
        operands = [use.value(i) for i in range(1, len(use.expr.args))]
        return views.index(
            b, use.tensor(0), indexing.keyed(use.expr.attrs["index"], operands, use.type(0).rank)
        )
    steps = views.position(b, use.value(1), _length(use), indexing.OFF_THE_LIST)
    cell = b.new(b.call(lists.drop, WS, use.value(0), layout.item_rank(type_), steps))
    return b.read(cell, layout.constructor_cell(type_, CONS).slots[:-1], type_.args[0], cell)


@lowers("unstack")
def _unstack(use: Use) -> Held:
    b, type_ = use.b, _list_type(use)
    if type_ is not None:
        words = layout.constructor_cell(type_, CONS).words
        return b.new(
            b.call(lists.reverse, WS, use.value(0), layout.item_rank(type_), words),
            takes=[use.value(0)],
        )
    x = use.tensor(0)
    if not views.viewed(x, 0, views.axes_of(x)[1:]).is_dense:
        x = b.dense(x)
    (count, stride), rank = views.axes_of(x)[0], len(x.shape) - 1
    if use.expr.attrs["reverse"]:
        x, stride = (
            views.viewed(x, w.scale(w.add(count, -1), stride), views.axes_of(x)),
            w.scale(stride, -1),
        )
    b.unit.registers = max(b.unit.registers, rank)
    for slot, size in enumerate(x.shape[1:], heap.REGISTERS):
        b.do(w.apply("store", WS, slot, size))
    step, width = w.scale(stride, x.itemsize), 0 if rank else x.itemsize
    return b.new(
        b.call(lists.start_run, WS, x.owner, x.address, count, step, rank, width), takes=[x.owner]
    )


def _first_shape(use: Use, slot: int, declared: ty.TensorType) -> list[Word]:
    """The sizes of the first item. Of an empty list they are the declared ones, or else 0."""
    b = use.b
    calls = (
        b.call(lists.first_word, use.value(0), slot + 1 + i, d.value or 0)
        for i, d in enumerate(declared.shape)
    )
    sizes = [b.let(call, pure=True) for call in calls]
    return [
        s if d.value is None else b.same(s, d.value)
        for s, d in zip(sizes, declared.shape, strict=True)
    ]


@lowers("stack", "lookahead")
def _stack(use: Use) -> Held:
    b, cell, type_ = use.b, use.value(0), _list_type(use)
    assert type_ is not None
    item, before = type_.args[0], 0
    for position in use.expr.attrs.get("path", ()):
        before += len(layout.references(ty.TupleType(ty.children(item)[:position])))
        item = ty.children(item)[position]
    assert isinstance(item, ty.TensorType)
    slot = layout.constructor_cell(type_, CONS).slots[before + (item.rank > 0)]
    shape = _first_shape(use, slot, item)
    most = (
        views.chunk_length(use.expr.attrs["rows"], shape)
        if use.expr.op == "lookahead"
        else _length(use)
    )
    count = b.let(b.call(lists.alike, cell, slot, item.rank, most), pure=True)
    if use.expr.op == "stack":
        b.check(w.compare(count, "==", most), "shape-mismatch", create.RAGGED)
    out = b.empty(item.element, (count, *shape))
    b.do(
        b.call(
            lists.stack, cell, slot, item.rank, count, w.times(*shape, out.itemsize), out.address
        ),
        [out.owner],
    )
    return out


@lowers("concatenate")
def _concatenate(use: Use) -> Held:
    assert isinstance(use.result, ty.TensorType)
    b, rank, dtype = use.b, use.result.rank, use.result.element
    axis = use.expr.attrs["axis"] % rank
    if (type_ := _list_type(use)) is not None:
        assert isinstance(item := type_.args[0], ty.TensorType)
        shape = _first_shape(use, lists.ITEM, item)
        total = b.call(lists.joined_size, use.value(0), rank, axis)
        shape[axis] = b.let(w.apply("need", WS, b.site("shape-mismatch", create.RAGGED), total))
        out = b.empty(dtype, shape)
        b.do(
            b.call(lists.join, use.value(0), rank, axis, out.itemsize, shape[axis], out.address),
            [out.owner],
        )
        return out
    parts = use.value(0)
    shape, starts = list(parts[0].shape), list[Word]([0])
    for part in parts:
        shape = [size if i == axis else b.same(size, part.shape[i]) for i, size in enumerate(shape)]
        starts.append(b.short(w.add(starts[-1], part.shape[axis])))
    shape[axis] = starts[-1]
    pieces = [
        ((*corner[:axis], w.add(corner[axis], start), *corner[axis + 1 :]), piece)
        for part, start in zip(parts, starts, strict=False)
        for corner, piece in (part.pieces if isinstance(part, _Joined) else [((0,) * rank, part)])
        if 0 not in piece.shape
    ]
    if len(pieces) == 1 and list(pieces[0][1].shape) == shape:
        return pieces[0][1]
    if b.only_reader.get(use.expr) == "concatenate":
        return _Joined(tuple(shape), pieces)  # type: ignore[return-value]
    # The result lies in memory as its largest piece does, so that piece is not gathered.
    largest = max((piece for _, piece in pieces), key=_bulk, default=None)
    out = b.empty_like(dtype, shape, layout.memory_order(largest) if largest else range(rank))
    for corner, piece in pieces:
        target = out
        for i, (first, size) in enumerate(zip(corner, piece.shape, strict=True)):
            target = views.narrowed(target, i, first, size)
        b.copy(target, piece)
    return out


@dataclass(frozen=True)
class _Joined:
    """A concatenation that only another reads: its pieces, each with its first element's place."""

    shape: tuple[Word, ...]
    pieces: list[tuple[tuple[Word, ...], Tensor]]


def _bulk(x: Tensor) -> int:
    sizes = (size for size, stride in views.axes_of(x) if stride != 0)
    return math.prod(size if isinstance(size, int) else 1024 for size in sizes)
