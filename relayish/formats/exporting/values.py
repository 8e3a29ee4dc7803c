"""The values of a program as tensors, and how two of them share the results of a branch or a loop.

A value is a tree whose leaves are tensors. A *template* is such a tree with a `Spec` for each leaf
that a branch or a loop has to hand on; its other leaves are the same whichever way control went.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from relayish.formats.exporting.graph import Size, Spec, Tensor
from relayish.formats.exporting.tensors import Tensors, known, plain

Value: TypeAlias = Any
Fixed: TypeAlias = Callable[[Tensor], bool]


@dataclass(frozen=True)
class Seq:
    """A list: the items in `front`, then the rows of `table` from number `skip` on.

    A table is `(item,)` with a leading axis on each leaf; where an item has no leaf, a column
    follows that only counts. The rows of a `flipped` table are in reverse order, so that a list
    which grows at its front is stored in the order of its making.
    """

    front: tuple[Value, ...] = ()
    table: tuple[Value, ...] = ()
    skip: Value = ()
    flipped: bool = False


@dataclass(frozen=True)
class Variant:
    """A tag, and each case's fields: a value of a data type, a closure, or how a block ended."""

    tag: Value
    cases: dict[int, tuple[Value, ...]]


def map_leaves(value: Value, change: Callable[[Any], Any]) -> Value:
    def each(part: Value) -> Value:
        return map_leaves(part, change)

    match value:
        case Tensor() | Spec():
            return change(value)
        case Seq():
            return Seq(each(value.front), each(value.table), each(value.skip), value.flipped)
        case Variant():
            return Variant(each(value.tag), {k: each(v) for k, v in sorted(value.cases.items())})
    return tuple(map(each, value))


def leaves(value: Value) -> list[Any]:
    found: list[Any] = []
    map_leaves(value, found.append)
    return found


def slots(template: Value) -> list[Spec]:
    return [leaf for leaf in leaves(template) if isinstance(leaf, Spec)]


def filled(template: Value, tensors: Sequence[Tensor]) -> Value:
    supply = iter(tensors)
    return map_leaves(template, lambda leaf: next(supply) if isinstance(leaf, Spec) else leaf)


def nothing_fixed(_: Tensor) -> bool:
    return False


def opened(value: Value, fixed: Fixed = nothing_fixed) -> Value:
    """The template for a value that meets no other."""
    return map_leaves(value, lambda x: x.spec if isinstance(x, Tensor) and not fixed(x) else x)


def joined(g: Tensors, a: Value, b: Value, fixed: Fixed = nothing_fixed) -> Value:
    """The template that holds both. A leaf that they share stays if it is `fixed`."""

    def both(x: Value, y: Value) -> Value:
        return joined(g, x, y, fixed)

    match a:
        case Tensor() | Spec():
            if a is b and isinstance(a, Tensor) and fixed(a):
                return a
            sizes = zip(a.shape, b.shape, strict=True)
            return Spec(a.dtype, tuple(m if m == n else None for m, n in sizes))
        case Seq():
            shared = all(isinstance(x, Tensor) and fixed(x) for x in leaves(a.table))
            if shared and (a.table, a.flipped, len(a.front)) == (b.table, b.flipped, len(b.front)):
                return replace(a, front=both(a.front, b.front), skip=both(a.skip, b.skip))
            return table_for(g, a, b)
        case Variant():
            cases = {k: opened(v, fixed) for k, v in (a.cases | b.cases).items()}
            cases |= {k: both(a.cases[k], b.cases[k]) for k in a.cases.keys() & b.cases.keys()}
            return Variant(both(a.tag, b.tag), dict(sorted(cases.items())))
    return tuple(both(x, y) for x, y in zip(a, b, strict=True))


def table_for(g: Tensors, *lists: Seq, flipped: bool = True) -> Seq:
    """The template of one table that can hold any of these lists."""
    items = [item for seq in lists for item in _items(seq)]
    if any(map(_holds_list, items)):
        raise g.refuse("a list of lists whose lengths are known only as the model runs")
    item = functools.reduce(lambda a, b: joined(g, a, b), items, opened(items[0]))
    length, *others = map(_length, lists)
    length = length if all(other == length for other in others) else None
    table = (item,) if leaves(item) else (item, Spec(g.target.counter, ()))
    columns = map_leaves(table, lambda spec: Spec(spec.dtype, (length, *spec.shape)))
    return Seq((), columns, g.constant(0, g.target.counter), flipped)


def _items(seq: Seq) -> Iterator[Value]:
    yield from seq.front
    if seq.table:
        yield map_leaves(seq.table[0], lambda x: Spec(x.dtype, x.shape[1:]))


def _holds_list(value: Value) -> bool:
    match value:
        case Tensor() | Spec():
            return False
        case Variant():
            return _holds_list(tuple(value.cases.values()))
    return isinstance(value, Seq) or any(map(_holds_list, value))


def depth(value: Value) -> int:
    """How deeply variants nest."""
    match value:
        case Tensor() | Spec():
            return 0
        case Variant():
            return 1 + depth(tuple(value.cases.values()))
        case Seq():
            return depth((value.front, value.table))
    return max(map(depth, value), default=0)


def _length(seq: Seq) -> int | None:
    if not seq.table:
        return len(seq.front)
    rows = leaves(seq.table)[0].shape[0]
    skip = known(seq.skip) if isinstance(seq.skip, Tensor) else None
    return None if rows is None or skip is None else int(len(seq.front) + rows - skip)


def is_ragged(g: Tensors, seq: Seq) -> bool:
    """Whether the items that are known one by one cannot be the rows of a table."""
    if any(map(_holds_list, seq.front)):
        return True
    forms: dict[Any, list[Value]] = {}
    for item in seq.front:
        forms.setdefault(tuple(getattr(item, "cases", ())), []).append(leaves(item))
    columns = (column for alike in forms.values() for column in zip(*alike, strict=False))
    axes = (axis for column in columns for axis in zip(*(x.shape for x in column), strict=False))
    return any(len(set(sizes) - {None}) > 1 for sizes in axes)


def spread(g: Tensors, value: Value, template: Value, rows: Size | None = None) -> list[Tensor]:
    """A tensor for each slot of the template. A case that the value lacks gets zeros."""

    def all_of(values: Sequence[Value], templates: Sequence[Value]) -> list[Tensor]:
        return [x for v, t in zip(values, templates, strict=True) for x in spread(g, v, t, rows)]

    if value is None:
        lead = [] if rows is None else [rows]
        blanks = slots(template)
        return [g.zeros([*lead, *(n or 0 for n in s.shape[len(lead) :])], s.dtype) for s in blanks]
    match template:
        case Tensor():
            return []
        case Spec():
            return [value]
        case Seq():
            if slots(template.table) and opened(value) != opened(template):
                return columns_of(g, value, template)
            if (
                value.table
                and isinstance(template.skip, Tensor)
                and value.skip is not template.skip
            ):
                return columns_of(g, value, template)
            parts = (template.front, template.table, template.skip)
            return all_of((value.front, value.table, value.skip), parts)
        case Variant():
            keys = sorted(template.cases)
            given = (value.tag, *map(value.cases.get, keys))
            return all_of(given, (template.tag, *map(template.cases.get, keys)))
    return all_of(value, template)


def row_of(g: Tensors, item: Value, template: Seq) -> list[Tensor]:
    """One item as a row of each column."""
    row = map_leaves(template.table, lambda spec: Spec(spec.dtype, spec.shape[1:]))
    return spread(g, (item, None)[: len(row)], row)


def columns_of(g: Tensors, seq: Seq, template: Seq) -> list[Tensor]:
    """The whole of a list, as the columns of a template that `table_for` made."""
    if is_ragged(g, seq):
        raise g.refuse("a list whose items differ in shape")
    rows = [row_of(g, item, template) for item in seq.front]
    if not seq.table:
        if not rows:
            return spread(g, None, template.table, 0)
        ordered = rows[::-1] if template.flipped else rows
        return [g.concatenate([g.expand(x, 0) for x in xs], 0) for xs in zip(*ordered, strict=True)]
    table = (*seq.table, None)[: len(template.table)]
    columns, count = [], g.size(leaves(seq.table)[0], 0)
    for k, column in enumerate(spread(g, table, template.table, count)):
        if plain(seq.skip) != 0:
            end = g.counted("subtract", count, seq.skip)
            column = (
                g.cut(column, 0, None, end) if seq.flipped else g.cut(column, 0, seq.skip, None)
            )
        column = column if seq.flipped == template.flipped else g.flip(column, 0)
        columns.append(extended(g, column, [row[k] for row in rows], template.flipped))
    return columns


def extended(g: Tensors, column: Tensor, front: Sequence[Tensor], flipped: bool) -> Tensor:
    if front and None in column.shape[1:] and not column.shape[0]:
        # A list that is still empty has 0 for each size that its type leaves open.
        count, *own = g.sizes(column)
        empty = g.each("equal", g.cast(count, g.target.counter), 0)
        pairs = zip(g.sizes(front[0]), own, strict=True)
        sizes = [
            g.each("where", empty, new, old) if known(old) is None else old for new, old in pairs
        ]
        column = g.reshape(column, [count, *sizes])
    parts = [*(g.expand(x, 0) for x in front), column]
    return g.concatenate(parts[::-1] if flipped else parts, 0)


def tabled(g: Tensors, seq: Seq, flipped: bool | None = None) -> Seq:
    """The same list, which has an item's form to go by, as nothing but a table."""
    template = table_for(g, seq, flipped=seq.flipped if flipped is None else flipped)
    made: Seq = filled(template, columns_of(g, seq, template))
    return made
