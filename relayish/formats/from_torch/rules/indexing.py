"""Subscripts, and the functions that read or write by positions."""

from __future__ import annotations

from typing import Any

import numpy as np

from relayish import ops
from relayish.formats.from_torch.aliases import count, updated
from relayish.formats.from_torch.nesting import leaves
from relayish.formats.from_torch.rules.call import Call, rule
from relayish.formats.from_torch.rules.creation import ZEROS, strict
from relayish.formats.importing import Traced
from relayish.ir import dtypes as dt
from relayish.ops.view import along

_WHOLE = slice(None)


def true_positions(c: Call, mask: Any) -> Traced:
    """Where the flattened mask is true, in order."""
    flat = c.b.value(ops.ravel(mask))
    if flat.constant is not None:
        return c.b.constant(np.flatnonzero(flat.constant))
    return c.b.value(ops.argsort(ops.where(flat, 0, 1))[: ops.sum(flat)])


def _coordinates(c: Call, mask: Traced) -> list[Traced]:
    flat, sizes = true_positions(c, mask), c.b.sizes(mask)
    return [c.b.value(flat // count(sizes[i + 1 :]) % n) for i, n in enumerate(sizes)]


def _is_mask(item: Any) -> bool:
    return isinstance(item, Traced) and item.element == dt.BOOL


def _is_whole(item: Any) -> bool:
    return isinstance(item, slice) and all(n is None for n in (item.start, item.stop, item.step))


def _spelt_out(c: Call, x: Traced, key: Any) -> list[Any]:
    """A key with one item for each axis of `x` and each new axis, and with no mask."""
    spread = isinstance(key, list) and any(isinstance(k, slice | list | tuple | None) for k in key)
    items: list[Any] = []
    for item in key if isinstance(key, tuple) or spread else (key,):
        if isinstance(item, list | tuple | range | np.ndarray):
            if any(True for _ in leaves(item, Traced)):
                item = c.b.value(ops.stack([c.cast(n, dt.INT64) for n in item]))
            else:
                array = np.array(item, None if len(item) else np.int64)
                item = c.b.constant(array != 0 if array.dtype == np.uint8 else array)
        if isinstance(item, bool) or (_is_mask(item) and not item.rank):
            raise c.refuse("with a single bool as an index")
        if isinstance(item, slice):
            item = slice(c.number(item.start), c.number(item.stop), c.fixed(item.step))
        items.append(item if isinstance(item, Traced) and item.rank else c.number(item))
    used = sum(k.rank if _is_mask(k) else k is not None and k is not ... for k in items)
    full: list[Any] = []
    if not any(k is ... for k in items):
        items.append(...)
    for item in items:
        if _is_mask(item):
            axis = sum(k is not None for k in full)
            item = c.b.value(ops.broadcast_to(item, c.b.sizes(x)[axis : axis + item.rank]))
            full += _coordinates(c, item)
        else:
            full += [_WHOLE] * (x.rank - used) if item is ... else [item]
    return full


def _is_tensor(item: Any) -> bool:
    return isinstance(item, Traced) and item.rank > 0


def _picked(c: Call, x: Traced, key: list[Any]) -> Any:
    """torch applies numbers and slices first, and then all the tensors together."""
    plain = [_WHOLE if _is_tensor(item) else item for item in key]
    while plain and _is_whole(plain[-1]):
        plain.pop()
    x = c.b.value(x[tuple(plain)]) if plain else x
    left = [item for item in key if item is None or isinstance(item, slice) or _is_tensor(item)]
    axes = [axis for axis, item in enumerate(left) if _is_tensor(item)]
    if len(axes) < 2:
        return ops.take(x, left[axes[0]], axes[0]) if axes else x
    sizes, flat = c.b.sizes(x), 0
    for axis, positions in zip(axes, c.aligned(*(left[axis] for axis in axes)), strict=True):
        flat = flat * sizes[axis] + ops.take(ops.arange(sizes[axis]), positions)
    place = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    others = [axis for axis in range(x.rank) if axis not in axes]
    kept = [sizes[axis] for axis in others]
    merged = [*kept[:place], count([sizes[axis] for axis in axes]), *kept[place:]]
    x = ops.transpose(x, [*others[:place], *axes, *others[place:]])
    return ops.take(ops.reshape(x, merged), flat, place)


@rule("__getitem__")
def _getitem(c: Call, x: Traced, key: Any) -> Any:
    return _picked(c, x, _spelt_out(c, x, key))


@rule("__setitem__")
def _setitem(c: Call, x: Traced, key: Any, value: Any) -> Any:
    new = c.cast(value)
    if _is_mask(key) and key.rank and all(size == 1 for size in new.dims):
        mask = ops.broadcast_to(key, c.b.sizes(x)[: key.rank])
        mask = ops.expand_dims(mask, tuple(range(key.rank, x.rank))) if key.rank < x.rank else mask
        return ops.where(mask, ops.reshape(new, ()), x)
    full = _spelt_out(c, x, key)
    sizes = c.b.sizes(c.b.value(_picked(c, x, full)))
    new = c.fitted(new, sizes)
    if new.rank > len(sizes):
        new = ops.squeeze(new, tuple(range(new.rank - len(sizes))))
    axes = [axis for axis, item in enumerate(full) if not _is_whole(item)]
    if not axes:
        return ops.broadcast_to(new, sizes)
    if len(axes) > 1 or len(full) > x.rank:
        return updated(c.b, x, lambda positions: _picked(c, positions, full), new)
    at = full[axes[0]]
    at = ops.arange(c.size(x, axes[0]))[at] if isinstance(at, slice) else at
    return ops.scatter(x, at, new, axes[0])


@rule("embedding")
def _embedding(
    c: Call, weight: Traced, indices: Traced, padding_idx: int = -1,
    scale_grad_by_freq: bool = False, sparse: bool = False,
) -> Any:  # fmt: skip
    return ops.take(weight, strict(c, indices, c.size(weight, 0)), 0)


@rule("embedding_bag", whole=True)
def _embedding_bag(
    c: Call, ids: Traced, weight: Traced, offsets: Any = None, max_norm: Any = None,
    norm_type: Any = 2, scale_grad_by_freq: bool = False, mode: str = "mean", sparse: bool = False,
    per_sample_weights: Any = None, include_last_offset: bool = False, padding_idx: Any = None,
) -> Any:  # fmt: skip
    if max_norm is not None or padding_idx is not None or (mode == "max" and ids.rank == 1):
        raise c.refuse('with max_norm, with padding_idx, or with both offsets and mode="max"')
    rows = _embedding(c, weight, ids)
    rows = rows if per_sample_weights is None else rows * per_sample_weights[..., None]
    if ids.rank == 2:
        return getattr(ops, mode)(rows, 1)
    starts = c.cast(offsets, dt.INT64)
    bags = ops.sum(ops.arange(c.size(ids, 0))[:, None] >= starts, 1) - 1
    empty = ops.broadcast_to(c.cast(0), [c.size(starts, 0), c.size(weight, 1)])
    totals = ops.scatter(empty, bags, rows, 0, "add")
    if mode == "mean":
        totals = totals / ops.maximum(ops.scatter(empty[:, :1], bags, c.cast(1), 0, "add"), 1)
    return totals[:-1] if include_last_offset else totals


@rule("index_select")
def _index_select(c: Call, x: Traced, dim: int, index: Traced) -> Any:
    picked = c.b.value(ops.take(x, index if index.rank else index[None], dim))
    c.facts[ZEROS, picked.atom] = c.facts.get((ZEROS, x.atom), False)
    return picked


def _cut_to(c: Call, x: Traced, index: Any, keep: int | None) -> Any:
    """On its other axes, an index may be smaller than the tensor that it addresses."""
    key = [
        _WHOLE if axis == keep or _same_size(x, index, axis) else slice(c.size(index, axis))
        for axis in range(x.rank)
    ]
    return x if all(item is _WHOLE for item in key) else x[tuple(key)]


def _same_size(x: Traced, other: Traced, axis: int) -> bool:
    return x.dims[axis] == other.dims[axis] and not x.dims[axis].unknown


@rule("gather")
def _gather(c: Call, x: Traced, dim: int, index: Traced, *, sparse_grad: bool = False) -> Any:
    positions = strict(c, index, c.size(x, dim))
    return ops.take_along_axis(_cut_to(c, x, index, dim % x.rank), positions, dim)


@rule("take_along_dim")
def _take_along_dim(c: Call, x: Traced, indices: Traced, dim: int | None = None) -> Any:
    return ops.take(x, ops.ravel(indices)) if dim is None else ops.take_along_axis(x, indices, dim)


@rule("scatter scatter_add")
def _scatter(
    c: Call, x: Traced, dim: int, index: Any, src: Any = None, *, value: Any = None
) -> Any:
    new, mode = c.cast(value if src is None else src), "add" if "add" in c.name.base else "set"
    if any(
        index.example_shape[axis] != x.example_shape[axis]
        for axis in range(x.rank)
        if axis != dim % x.rank
    ):
        raise c.refuse("with an index that is smaller than the tensor on another axis")
    sizes = c.b.sizes(x)
    sizes[dim] = c.size(index, dim)
    positions = ops.reshape(strict(c, index, c.size(x, dim)), sizes)
    new = _cut_to(c, new, index, None) if new.rank else new
    return ops.put_along_axis(x, positions, new, dim, mode)


@rule("index_add")
def _index_add(
    c: Call, x: Traced, dim: int, index: Traced, source: Traced, *, alpha: Any = 1
) -> Any:
    return ops.scatter(x, index, source * c.cast(alpha), dim, "add")


rule("index_copy")(lambda c, x, dim, index, source: ops.scatter(x, index, source, dim))
rule("index_fill")(lambda c, x, dim, index, value: ops.scatter(x, index, c.cast(value), dim))
rule("take")(lambda c, x, index: ops.take(x, index))


@rule("masked_select")
def _masked_select(c: Call, x: Traced, mask: Traced) -> Any:
    x, mask = c.aligned(x, mask)
    sizes = c.b.sizes(c.b.value(ops.where(mask, x, x)))
    return ops.take(ops.broadcast_to(x, sizes), true_positions(c, ops.broadcast_to(mask, sizes)))


@rule("nonzero argwhere")
def _nonzero(c: Call, x: Traced, *, as_tuple: bool = False) -> Any:
    axes = _coordinates(c, c.cast(x, dt.BOOL))
    return axes if as_tuple else ops.stack(axes, 1)


@rule("diff")
def _diff(
    c: Call, x: Any, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None
) -> Any:
    parts = [c.cast(part) for part in (prepend, x, append) if part is not None]
    x = ops.concatenate(parts, dim) if len(parts) > 1 else x
    for _ in range(n):
        later, earlier = x[along(dim, slice(1, None))], x[along(dim, slice(-1))]
        x = later != earlier if c.dtype == dt.BOOL else later - earlier
    return x
