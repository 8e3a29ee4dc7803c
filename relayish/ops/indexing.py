"""Indexing and slicing, reading by index tensors, and the functional updates that mirror them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from relayish.diagnostics import suggest
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.data import Record
from relayish.ir.dims import ONE, UNKNOWN, ZERO, Dim
from relayish.ir.graph import is_symbolic, prim
from relayish.ir.lists import List, element_of
from relayish.ops import foreign, sequences
from relayish.ops.record import (
    REGISTRY,
    Context,
    Family,
    Fault,
    Static,
    axis_of,
    define,
    is_int,
    public,
    shaped,
    size_of,
)
from relayish.ops.view import stretched

OUT_OF_RANGE = "index {} is out of range for an axis of size {}"
OFF_THE_LIST = "index {} is out of range for a list of {} items"
T = TypeVar("T")


def is_index(index: Any) -> bool:
    def valid(item: Any) -> bool:
        if isinstance(item, tuple):
            bounds = len(item) == 3 and all(isinstance(b, bool) for b in item[:2])
            return bounds and is_int(item[2]) and item[2] != 0
        return item in (None, "i", "...")

    return isinstance(index, tuple) and all(map(valid, index)) and index.count("...") <= 1


def keyed(index: Sequence[Any], operands: Sequence[T], rank: int | None = None) -> list[Any]:
    """The key as Python would write it. With `rank`, every axis is spelt out."""
    supply: Iterator[T] = iter(operands)
    left = 0 if rank is None else rank - sum(item not in (None, "...") for item in index)
    key: list[Any] = []
    for item in index:
        if isinstance(item, tuple):
            start, stop = (next(supply) if given else None for given in item[:2])
            key.append(slice(start, stop, item[2]))
        elif item == "...":
            key += [...] if rank is None else [slice(None, None, 1)] * left
            left = 0
        else:
            key.append(item and next(supply))
    return key + [slice(None, None, 1)] * left


def slice_size(size: Dim, start: Dim | None, stop: Dim | None, step: int) -> Dim:
    if start is None and stop is None and abs(step) == 1:
        return size
    low, high = (ZERO, size) if step > 0 else (-ONE, size - 1)

    def clamped(bound: Dim) -> Dim:
        if bound.nonnegative:
            return bound.min(high)
        if (-bound - 1).nonnegative:
            return (bound + size).max(low)
        return UNKNOWN

    first = (low if step > 0 else high) if start is None else clamped(start)
    last = (high if step > 0 else low) if stop is None else clamped(stop)
    gap = (last - first if step > 0 else first - last).max(0)
    return (gap + (abs(step) - 1)) // abs(step)


def _in_range(c: Context, operand: int, size: Dim) -> None:
    position = c.static(operand)
    if isinstance(position, Dim) and position.value is not None and size.value is not None:
        if not -size.value <= position.value < size.value:
            c.fail("index-out-of-range", OUT_OF_RANGE.format(position, size), size)


def _index_tensor(c: Context, x: ty.TensorType) -> ty.Type:
    index = c.attrs["index"]
    if index == ("i",) and isinstance(whole := c.known(1), ty.TupleType) and not whole.names:
        c.means(lambda x, key: x[tuple(sequences.fields_of(key, whole))])
    used = sum(item not in (None, "...") for item in index)
    if used > x.rank:
        message = f"a tensor of rank {x.rank} is given {used} {'index' if used == 1 else 'indices'}"
        c.fail("rank-mismatch", message, x.extent)
    key, axes = keyed(index, range(1, c.count), x.rank), iter(x.shape)
    sizes: list[Dim] = []
    picks = [i for i, item in enumerate(key) if isinstance(item, int)]
    for i in picks:
        if (kinds := c.candidates(dtype := c.dtype(key[i]))) >= ty.BOOLS:
            if kinds == ty.BOOLS:
                c.means(lambda *operands: prim("pick", *operands, index=index))
            c.candidates(dtype, wait=c.lenient and not c.knows_arguments)
    spread = [i for i in picks if c.tensor(key[i], ty.INTS).rank]
    if len(spread) > 1 or (spread and picks[-1] - picks[0] >= len(picks)):
        c.means(lambda *operands: prim("pick", *operands, index=index))
    for item in key:
        if item is None:
            sizes.append(ONE)
        elif isinstance(item, slice):
            bounds = [b and size_of(c, b, "a slice bound") for b in (item.start, item.stop)]
            size = next(axes)
            cut = slice_size(size, bounds[0], bounds[1], item.step)
            sizes.append(size if cut == size and not cut.unknown else cut.at(None))
        else:
            _in_range(c, item, next(axes))
            sizes += c.tensor(item).shape
    return shaped(sizes, x.dtype)


def _tuple_key(c: Context, length: int) -> int | slice:
    def number(operand: int | None) -> int | None:
        if operand is None:
            return None
        position = size_of(c, operand, "an index").value
        if position is None and c.attrs["index"] == ("i",):
            c.means(lambda whole, at: sequences.item_of_tuple(c, whole, at))
        if position is None:
            hint = "stack the items, or keep them in a List, to cut them at run time"
            c.fail("type-mismatch", "a tuple's slice must be a constant", hint=hint)
        return position

    key = keyed(c.attrs["index"], range(1, c.count))
    if len(key) != 1 or key[0] in (None, ...):
        c.fail("type-mismatch", "a tuple takes one index or one slice")
    if isinstance(key[0], slice):
        return slice(number(key[0].start), number(key[0].stop), key[0].step)
    position = number(key[0])
    if position is None or not -length <= position < length:
        message = f"index {position} is out of range for a tuple of {length}"
        c.fail("index-out-of-range", message, c.type(0))
    return position


def _getitem_rule(c: Context) -> ty.Type:
    index = c.attrs["index"]
    if sum(sum(i[:2]) if isinstance(i, tuple) else i == "i" for i in index) != c.count - 1:
        c.fail("arity", "this index does not match its operands")
    if len(index) != 1 or index[0] in (None, "..."):
        c.gives(c.dtype(0))
    target = c.type(0)
    if isinstance(target, ty.TupleType):
        if target.names and index == ("i",) and (name := ty.text_of(c.type(1))) is not None:
            c.means(lambda record, _: record[name])
        picked = target.fields[_tuple_key(c, len(target.fields))]
        return ty.TupleType(picked) if isinstance(picked, tuple) else picked
    if (element := element_of(target)) is not None:
        if len(index) == 1 and isinstance(index[0], tuple):
            c.means(lambda items, *bounds: sequences.slice_of_list(items, *keyed(index, bounds)))
        if index != ("i",):
            hint = "ops.stack turns a list of tensors into one tensor"
            c.fail("type-mismatch", "a list takes one index or one slice", hint=hint)
        size_of(c, 1, "a list's index")
        return element
    c.gives(c.dtype(0))
    return _index_tensor(c, c.tensor(0))


def _getitem_static(c: Context) -> Static:
    known = c.static(0)
    return known[_tuple_key(c, len(known))] if isinstance(known, tuple) else None


def check_positions(positions: Any, size: int) -> None:
    bad = (positions < -size) | (positions >= size)
    if np.any(bad):
        raise Fault("index-out-of-range", OUT_OF_RANGE.format(np.asarray(positions)[bad][0], size))


def _getitem(x: Any, *operands: Any, index: Any) -> Any:
    if isinstance(x, tuple | Record):
        return tuple(x)[keyed(index, operands)[0]]
    if isinstance(x, List):
        try:
            return x[int(operands[0])]
        except IndexError:
            raise Fault("index-out-of-range", OFF_THE_LIST.format(operands[0], len(x))) from None
    key = keyed(index, operands, x.ndim)
    for item, size in zip((k for k in key if k is not None), x.shape, strict=True):
        if not isinstance(item, slice):
            check_positions(item, size)
    return x[tuple(key)]


def _getitem_fails(expr: ir.Prim) -> bool:
    target = expr.args[0].type
    if not isinstance(target, ty.TensorType):
        return not isinstance(target, ty.TupleType)
    key = [k for k in keyed(expr.attrs["index"], expr.args[1:], target.rank) if k is not None]
    return any(
        not isinstance(item, slice)
        and not (
            isinstance(item, ir.Const) and -(size.value or 0) <= item.value < (size.value or 0)
        )
        for item, size in zip(key, target.shape, strict=True)
    )


def _expand_getitem(x: Any, *operands: Any, types: Any, index: Any) -> Any:
    """An index tensor becomes a `take`, after the rest of the key."""
    spread = [i for i, t in enumerate(types[1:]) if t.rank]
    if not spread or not isinstance(types[0], ty.TensorType):
        return None
    key = keyed(index, range(len(operands)), types[0].rank)
    key = [k if k is None or isinstance(k, slice) else (k,) for k in key]
    place = key.index((spread[0],))
    axis = sum(not isinstance(item, tuple) for item in key[:place])
    rest = keyed(index, operands, types[0].rank)
    rest[place] = slice(None)
    whole = all(isinstance(k, slice) and k == slice(None, None, 1) for k in key if k != key[place])
    return take(x if whole else x[tuple(rest)], operands[spread[0]], axis)


define(
    "getitem", Family.VIEW, _getitem_rule, _getitem,
    arity=None, attrs={"index": is_index}, fails=_getitem_fails, static=_getitem_static,
    expand=_expand_getitem,
)  # fmt: skip


def _field_rule(c: Context) -> ty.Type:
    target, key = c.type(0), c.attrs["key"]
    if isinstance(target, ty.TensorType) and key in ("real", "imag"):
        c.means(lambda x: prim(key, x))
    names: Sequence[str] = ()
    if isinstance(target, ty.TupleType):
        names, fields = target.names or (), target.fields
    elif isinstance(target, ty.DataType):
        first, *others = target.data.constructors
        if others:
            message = f"a `{target.data.name}` has several constructors, so `.{key}` may not exist"
            c.fail("type-mismatch", message, hint="take it apart with `match`")
        names, fields = first.field_names, target.fields(first)
    if key not in names:
        listed = f"its fields are {', '.join(names)}" if names else None
        if isinstance(target, ty.TensorType):
            listed = foreign.METHODS.get(key) or (
                f"write ops.{key}(x)" if key in REGISTRY else None
            )
        c.fail(
            "unknown-name", f"this value has no field `{key}`", hint=suggest(key, names) or listed
        )
    return fields[names.index(key)]


define(
    "field", Family.STRUCTURE, _field_rule,
    lambda x, key: x[key] if isinstance(x, Record) else getattr(x, key),
    attrs={"key": lambda key: isinstance(key, str)},
)  # fmt: skip


def _taken(c: Context) -> list[Dim]:
    c.gives(c.dtype(0))
    x, positions = c.tensor(0), c.tensor(1, ty.INTS)
    axis = axis_of(c, x, c.attrs["axis"])
    _in_range(c, 1, x.shape[axis])
    return [*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :]]


def _take(x: Any, positions: Any, axis: int) -> Any:
    check_positions(positions, x.shape[axis])
    return x[(slice(None),) * (axis % x.ndim) + (positions,)]


def _taken_along(c: Context) -> list[Dim]:
    c.gives(c.dtype(0))
    x, positions = c.tensor(0), c.tensor(1, ty.INTS)
    axis = axis_of(c, x, c.attrs["axis"])
    if x.rank != positions.rank:
        message = f"the tensor and its indices differ in rank: {x.rank} and {positions.rank}"
        c.fail("rank-mismatch", message, x.extent, positions.extent)
    return [
        wanted
        if i == axis
        else size
        if wanted == 1
        else c.same(size, wanted, f"the sizes on axis {i}")
        for i, (size, wanted) in enumerate(zip(x.shape, positions.shape, strict=True))
    ]


def _key_along(x: Any, positions: Any, axis: int) -> tuple[Any, ...]:
    key = list(np.indices(x.shape, sparse=True))
    key[axis] = positions
    for i, (size, wanted) in enumerate(zip(x.shape, positions.shape, strict=True)):
        if i != axis % x.ndim and wanted not in (1, size):
            raise ValueError(f"the sizes on axis {i} differ: {size} and {wanted}")
    key = list(np.broadcast_arrays(*key))
    check_positions(key[axis], x.shape[axis])
    return tuple(key)


def _update_rule(picked: Any) -> Any:
    def rule(c: Context) -> ty.Type:
        c.dtype(0, 2, allowed=ty.NUMBERS if c.attrs["mode"] == "add" else ty.ALL_DTYPES)
        stretched(c, c.tensor(2), picked(c))
        return c.tensor(0)

    return rule


def _updated(x: Any, key: tuple[Any, ...], values: Any, mode: str) -> Any:
    result = np.array(x)
    values = np.broadcast_to(values, result[key].shape)
    if mode == "add":
        np.add.at(result, key, values)
    else:
        result[key] = values
    return result


def _scatter(x: Any, positions: Any, values: Any, axis: int, mode: str) -> Any:
    check_positions(positions, x.shape[axis])
    return _updated(x, (slice(None),) * (axis % x.ndim) + (positions,), values, mode)


_READ: dict[str, Any] = {"arity": 2, "attrs": {"axis": is_int}, "fails": True}
_WRITE = _READ | {"arity": 3, "attrs": {"axis": is_int, "mode": lambda m: m in ("set", "add")}}
define("take", Family.GATHER, lambda c: shaped(_taken(c), c.dtype(0)), _take, **_READ)
define("scatter", Family.GATHER, _update_rule(_taken), _scatter, **_WRITE)
define(
    "take_along_axis", Family.GATHER, lambda c: shaped(_taken_along(c), c.dtype(0)),
    lambda x, positions, axis: x[_key_along(x, positions, axis)], **_READ,
)  # fmt: skip
define(
    "put_along_axis", Family.GATHER, _update_rule(_taken_along),
    lambda x, at, values, axis, mode: _updated(x, _key_along(x, at, axis), values, mode), **_WRITE,
)  # fmt: skip


def _positions(indices: Any) -> Any:
    plain = isinstance(indices, list | tuple) and not is_symbolic(indices)
    return np.array(indices, None if len(indices) else np.int64) if plain else indices


@public
def take(a: Any, indices: Any, axis: int | None = None) -> Any:
    """The items at `indices` along an axis, or in the flattened tensor. Negative ones wrap."""
    if axis is None:
        a, axis = prim("reshape", a, -1), 0
    return prim("take", a, _positions(indices), axis=axis)


@public
def take_along_axis(arr: Any, indices: Any, axis: int = -1) -> Any:
    """One element along `axis` for each of `indices`, which has the tensor's rank."""
    return prim("take_along_axis", arr, _positions(indices), axis=axis)


@public
def scatter(a: Any, indices: Any, values: Any, axis: int = 0, mode: str = "set") -> Any:
    """`a` with `values` where `take` would read: for axis 0, `a[indices] = values`.

    Of repeated indices the last wins, or with `mode="add"` all are added.
    """
    return prim("scatter", a, _positions(indices), values, axis=axis, mode=mode)


@public
def put_along_axis(arr: Any, indices: Any, values: Any, axis: int, mode: str = "set") -> Any:
    """`arr` with `values` where `take_along_axis` would read. Unlike NumPy's, it gives a copy."""
    return prim("put_along_axis", arr, _positions(indices), values, axis=axis, mode=mode)
