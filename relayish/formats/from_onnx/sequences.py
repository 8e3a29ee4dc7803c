"""The Sequence and Optional operators. `lists` says how a sequence is held."""

from __future__ import annotations

from typing import Any

from relayish import ops, prelude
from relayish.formats.from_onnx.graphs import call
from relayish.formats.from_onnx.lists import Items, Slices, emitted, is_sequence
from relayish.formats.from_onnx.node import Node, converts
from relayish.formats.from_onnx.slices import pieces
from relayish.formats.importing import Traced
from relayish.ir import dtypes as dt
from relayish.ir.graph import prim
from relayish.ir.lists import Cons
from relayish.ops.view import along

_MOST_PIECES = 256
_OUTSIDE = "this position is outside the sequence"


def _list(n: Node, sequence: Any) -> Traced:
    if not is_sequence(sequence):
        raise n.b.error("type-mismatch", f"{n.op} needs a sequence, not {sequence.type}")
    return emitted(n.b, [sequence])[0]


def _prepended(n: Node, item: Traced, rest: Traced) -> Traced:
    """The items of a sequence may differ in their sizes."""
    (item,), rest = n.b.join_items([item], rest)
    return n.b.value(Cons(item, rest))


@converts("Optional")
def _optional(n: Node, value: Any = None, *, type: Any = None) -> Any:
    if value is None:
        raise n.b.error("unsupported-operator", "an Optional with no value is not supported")
    return value


@converts("OptionalHasElement")
def _has_element(n: Node, value: Any = None) -> Any:
    return value is not None


@converts("SequenceEmpty")
def _empty(n: Node, *, dtype: int = 1) -> Any:
    """The list takes its dtype from its first item."""
    return Items(())


@converts("SequenceConstruct")
def _construct(n: Node, *items: Traced) -> Any:
    return Items(items)


@converts("SequenceLength")
def _length(n: Node, sequence: Any) -> Any:
    if isinstance(sequence, Items):
        return len(sequence.items)
    return prim("len", sequence.whole if isinstance(sequence, Slices) else _list(n, sequence))


@converts("SequenceAt")
def _at(n: Node, sequence: Any, position: Any) -> Any:
    position = n.item(position)
    if isinstance(sequence, Slices):
        return sequence.whole[position]
    if isinstance(sequence, Items) and isinstance(position, int):
        if -len(sequence.items) <= position < len(sequence.items):
            return sequence.items[position]
    items = _list(n, sequence)
    _from_end(n, items, position, 0)
    return items[-1 - position]


def _from_end(n: Node, items: Traced, position: Any, beyond: int) -> Any:
    """How many items lie at `position` and after it. It may be `beyond` the last."""
    length = prim("len", items)
    n.b.check((position >= -length) & (position < length + beyond), _OUTSIDE)
    return n.b.value(ops.where(ops.less(position, 0), -position, length - position))


@converts("SequenceInsert")
def _insert(n: Node, sequence: Any, item: Traced, position: Traced | None = None) -> Any:
    at = None if position is None else n.item(position)
    if isinstance(sequence, Items):
        at = len(sequence.items) if at is None else at
        if isinstance(at, int) and abs(at) <= len(sequence.items):
            return Items((*sequence.items[:at], item, *sequence.items[at:]))
    items = _list(n, sequence)
    if at is None:
        return _prepended(n, item, items)
    (item,), items = n.b.join_items([item], items)
    later = _from_end(n, items, at, 1)
    return prelude.concat(prelude.take(items, later), Cons(item, prelude.drop(items, later)))


@converts("SequenceErase")
def _erase(n: Node, sequence: Any, position: Traced | None = None) -> Any:
    at = -1 if position is None else n.item(position)
    if isinstance(sequence, Items) and isinstance(at, int):
        if -(count := len(sequence.items)) <= at < count:
            return Items(sequence.items[: at % count] + sequence.items[at % count + 1 :])
    items = _list(n, sequence)
    later = _from_end(n, items, at, 0)
    return prelude.concat(prelude.take(items, later - 1), prelude.drop(items, later))


@converts("ConcatFromSequence")
def _concat(n: Node, sequence: Any, *, axis: int, new_axis: int = 0) -> Any:
    join = ops.stack if new_axis else ops.concatenate
    if isinstance(sequence, Items) and sequence.items:
        return join(sequence.items, axis)
    if isinstance(sequence, Slices) and new_axis:
        return ops.moveaxis(sequence.whole, 0, axis)
    items = _list(n, sequence)
    n.b.check(prim("len", items) > 0, "an empty sequence cannot be joined")
    return join(ops.unstack(items, reverse=True), axis)


@converts("SplitToSequence")
def _split(
    n: Node, x: Traced, split: Traced | None = None, *, axis: int = 0, keepdims: int = 1
) -> Any:
    """onnxruntime honours `keepdims` with a scalar `split` too, and PyTorch relies on that."""
    axis = n.axis(axis, x.rank)
    if split is not None and not split.rank and not keepdims:
        n.b.check(split == 1, "without `keepdims`, the parts must have length 1")
        split = None
    if split is None or (not split.rank and split.constant == 1):
        whole = ops.moveaxis(x, axis, 0) if axis else x
        return Slices(n.b.value(ops.expand_dims(whole, axis + 1) if keepdims else whole))
    size, lengths = n.b.sizes(x)[axis], n.cast(split, dt.INT64)
    if not split.rank:
        width = n.item(split)
        n.b.check(ops.greater(width, 0), "`split` must be positive")
        lengths = n.b.value(ops.minimum(size - ops.arange(0, size, width), width))
    if lengths.constant is not None and lengths.constant.size <= _MOST_PIECES:
        return Items(tuple(pieces(n, x, axis, n.items(lengths))))
    message = f"the lengths of these parts do not add up to the size of axis {axis}"
    n.b.check((ops.sum(lengths) == size) & ops.all(lengths >= 0), message)

    def step(i: Traced, start: Traced, parts: Traced) -> list[Any]:
        end = start + lengths[i]
        return [i + 1, end, _prepended(n, n.b.value(x[along(axis, slice(start, end))]), parts)]

    return n.b.loop([0, 0, []], lambda i, *_: i < lengths.shape[0], step)[2]


@converts("SequenceMap")
def _map(n: Node, first: Any, *others: Any, body: Any) -> Any:
    length = n.b.value(_length(n, first))
    for other in filter(is_sequence, others):
        n.b.check(ops.equal(_length(n, other), length), "these sequences differ in length")
    operands = (first, *others)
    lists = [ops.unstack(_list(n, v), reverse=True) for v in operands if is_sequence(v)]

    def step(i: Traced, *carried: Traced) -> list[Any]:
        left, done = carried[: len(lists)], carried[len(lists) :]
        heads = iter([n.b.value(items[0]) for items in left])
        results = call(n, "body", [next(heads) if is_sequence(v) else v for v in operands])
        grown = [_prepended(n, *pair) for pair in zip(results, done, strict=True)]
        return [i + 1, *map(prelude.tail, left), *grown]

    initial: list[Any] = [0, *lists, *([] for _ in body.output)]
    return n.b.loop(initial, lambda i, *_: i < length, step)[1 + len(lists) :]
