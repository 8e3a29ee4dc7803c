"""What `ry.vmap` means: a loop over the items. `passes.vectorise` is what makes it quick."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from relayish.ir import control
from relayish.ir import types as ty
from relayish.ir.graph import prim
from relayish.ir.lists import element_of
from relayish.ops import sequences
from relayish.ops.record import Context, Family, axis_of, define, is_int, is_text, macro

ITEM = "item_number"
_UNEQUAL = "the arguments that `vmap` maps over differ in length"
_VARIES = "a result whose `out_axes` is None differs from one item to another"

# The counter of a loop that `vmap` wrote. A report of a failure inside the loop shows its value.
define(
    ITEM, Family.STRUCTURE, lambda c: c.tensor(0, ty.INTS), lambda i: i,
    expand=lambda i, types: i, native=True,
)  # fmt: skip


def is_axes(axes: Any) -> bool:
    """An axis or None; a tuple of such; or for a record, "by key" and pairs of key and such."""
    if not isinstance(axes, tuple):
        return axes is None or is_int(axes)
    if axes[:1] != ("by key",):
        return all(map(is_axes, axes))
    pairs = all(isinstance(pair, tuple) and len(pair) == 2 for pair in axes[1:])
    return pairs and all(is_text(key) and is_axes(inner) for key, inner in axes[1:])


def _by_field(c: Context, type_: ty.Type, axes: Any, what: str) -> list[Any]:
    """The axes of each field of a tuple."""
    count, names = len(ty.children(type_)), getattr(type_, "names", None) or ()
    if not isinstance(axes, tuple):
        return [axes] * count
    if axes[:1] == ("by key",) and (by_key := dict(axes[1:])).keys() == set(names):
        return [by_key[name] for name in names]
    if axes[:1] == ("by key",) or not isinstance(type_, ty.TupleType) or len(axes) != count:
        c.fail("type-mismatch", f"`{what}` is not built like the value that it is for", type_)
    return list(axes)


def _like(type_: ty.Type, fields: Sequence[Any]) -> Any:
    names = getattr(type_, "names", None)
    return dict(zip(names, fields, strict=True)) if names else tuple(fields)


class _Mapped(NamedTuple):
    """A list, or a tensor with the mapped axis first."""

    value: Any
    size: Any


def _reader(
    c: Context, x: Any, type_: ty.Type, axes: Any, found: list[_Mapped]
) -> Callable[..., Any]:
    """What makes one item's value, from the item's part of each that is entered in `found`."""
    if axes is None:
        return lambda parts: x
    given = c.type(type_)
    if isinstance(given, ty.TupleType) or isinstance(axes, tuple):
        inner = _by_field(c, given, axes, "in_axes")
        each = zip(
            sequences.fields_of(x, given) if inner else (), ty.children(given), inner, strict=True
        )
        readers = [_reader(c, *field, found) for field in each]
        return lambda parts: _like(given, [read(parts) for read in readers]) if inner else x
    if element_of(given) is not None and axes == 0:
        found.append(_Mapped(x, None))
    elif isinstance(given, ty.TensorType):
        if not (tensor := c.tensor(given)).rank:
            hint = "give None in `in_axes` for an argument that all the items share"
            c.fail("rank-mismatch", "`vmap` cannot map over a scalar", tensor.extent, hint=hint)
        axis = axis_of(c, tensor, axes)
        moved = prim("moveaxis", x, source=axis, destination=0) if axis else x
        found.append(_Mapped(moved, tensor.shape[axis]))
    else:
        hint = "put the items in a list, or give None in `in_axes` for what they share"
        message = "`vmap` maps over an axis of a tensor, or over the items of a list"
        c.fail("type-mismatch", message, given, hint=hint)
    return next


@macro("mapped", 2, in_axes=is_axes, out_axes=is_axes)
def _mapped(c: Context, function: Any, args: Any, in_axes: Any, out_axes: Any) -> Any:
    """`function` takes the tuple of one item's arguments."""
    found: list[_Mapped] = []
    read = _reader(c, args, c.type(1), in_axes, found)
    if not found:
        c.fail("bad-argument", "`vmap` has nothing to map over: `in_axes` gives no tensor an axis")
    sizes = [x.size for x in found if x.size is not None]
    for size in sizes[1:]:
        c.same(sizes[0], size, "the sizes of the axes that `vmap` maps over")
    if (lists := [x.value for x in found if x.size is None]) and out_axes != 0:
        c.fail("bad-argument", "`vmap` over a list gives a list, so `out_axes` must be 0")
    count, *others = (prim("len", x.value) for x in found)
    for other in others:
        count = control.checked(other == count, _UNEQUAL, count)

    def step(counter: Any, made: Any, *rests: Any) -> Sequence[Any]:
        at, cells = prim(ITEM, counter), [sequences.head_and_tail(rest) for rest in rests]
        heads = (head for head, _ in cells)
        parts = iter([next(heads) if x.size is None else x.value[at] for x in found])
        result = function(read(parts))
        made = sequences.cons(result, made) if lists else prim("add_to_columns", result, made)
        return at + 1, made, *(tail for _, tail in cells)

    empty = [] if lists else prim("no_columns", function)
    loop = control.while_loop(lambda at, *_: at < count, step, np.int64(0), empty, *lists)
    # Naming the count first has it checked ahead of the loop.
    made = prim("join_tuples", (count,), (loop[1],))[1]
    return sequences.reverse(made) if lists else prim("stack_columns", made, count, axes=out_axes)


def _columns(c: Context, type_: ty.Type, leaf: Callable[..., Any], *values: Any) -> Any:
    """A structure like `type_`, with `leaf` of these values' parts at each of its leaves."""
    if not isinstance(given := c.type(type_), ty.TupleType):
        return leaf(*values)
    parts: Iterator[Sequence[Any]] = (
        [value[i] for value in values] for i in range(len(given.fields))
    )
    made = [_columns(c, t, leaf, *part) for t, part in zip(given.fields, parts, strict=True)]
    return None if given == ty.NONE else _like(given, made)


@macro("no_columns")
def _no_columns(c: Context, function: Any) -> Any:
    if not isinstance(given := c.type(0), ty.FuncType):
        c.fail("type-mismatch", "only a function can be mapped", given)
    return _columns(c, given.result, list)


macro("add_to_columns", 2)(lambda c, *cell: _columns(c, c.type(0), sequences.cons, *cell))


def _stacked(c: Context, columns: Any, type_: ty.Type, count: Any, axes: Any) -> Any:
    if isinstance(given := c.type(type_), ty.TupleType) or isinstance(axes, tuple):
        each = enumerate(
            zip(ty.children(given), _by_field(c, given, axes, "out_axes"), strict=True)
        )
        made = [_stacked(c, columns[i], field, count, inner) for i, (field, inner) in each]
        return None if given == ty.NONE else _like(given, made)
    items = sequences.reverse(columns)
    if not isinstance(item := c.type(element_of(given) or ty.NEVER), ty.TensorType):
        if axes != 0:
            c.fail("bad-argument", "only a tensor has axes, so `out_axes` must be 0 here", item)
        return items
    whole, rank = prim("stack", items, axis=0), c.tensor(item).rank
    if axes is None:
        is_same = (whole == whole[0]) | ((whole != whole) & (whole[0] != whole[0]))
        return control.checked(prim("all", is_same, axis=None, keepdims=False), _VARIES, whole[0])
    whole = prim("reshape", whole, (count, *(whole.shape[i + 1] for i in range(rank))))
    axis = axis_of(c, c.tensor(item), axes, extra=1)
    return prim("moveaxis", whole, source=0, destination=axis) if axis else whole


@macro("stack_columns", 2, axes=is_axes)
def _stack_columns(c: Context, columns: Any, count: Any, axes: Any) -> Any:
    return _stacked(c, columns, c.type(0), count, axes)
