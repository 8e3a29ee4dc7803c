"""Reading and writing by index tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from relayish import ops
from relayish.formats.from_onnx.node import Node, are_fixed, converts
from relayish.formats.importing import Traced
from relayish.ir import dtypes as dt
from relayish.ir import types as ty
from relayish.ops.view import along

_COMBINE = {"mul": ops.multiply, "max": ops.maximum, "min": ops.minimum}
_REDUCTIONS = ("none", "add", "mean", *_COMBINE)


@converts("Gather")
def _gather(n: Node, x: Traced, indices: Traced, *, axis: int = 0) -> Any:
    axis = n.axis(axis, x.rank)
    if not indices.rank:
        return x[along(axis, n.item(indices))]
    known, size = indices.constant, x.dims[axis].value
    if known is not None and known.size and size and known.min() >= 0 and known.max() < size:
        if (view := _as_view(x, known, axis)) is not None:
            return view
    return ops.take(x, indices, axis)


def _as_view(x: Traced, indices: np.ndarray, axis: int) -> Any:
    """Evenly spaced indices as a slice, and a table of them as windows. Otherwise None."""
    grid = indices.squeeze() if indices.size > 1 else indices.ravel()
    first = int(grid.flat[0])
    steps = [int(np.diff(grid, axis=i).flat[0]) if grid.size > 1 else 1 for i in range(grid.ndim)]
    even = first + np.tensordot(steps, np.indices(grid.shape), 1)
    if grid.ndim > 2 or min(steps) < 1 or not np.array_equal(grid, even):
        return None
    view: Any = x
    if grid.ndim == 2:
        view = ops.sliding_window_view(x, (grid.shape[1] - 1) * steps[1] + 1, axis)
        view = ops.moveaxis(view[..., :: steps[1]] if steps[1] > 1 else view, -1, axis + 1)
    rows = slice(first or None, first + (len(grid) - 1) * steps[0] + 1, steps[0])
    view = view[along(axis, rows)]
    ones = [axis + i for i, size in enumerate(indices.shape) if size == 1][indices.size == 1 :]
    return ops.expand_dims(view, tuple(ones)) if ones else view


def _lines_up(x: Traced, indices: Traced, axis: int) -> list[bool]:
    """For each axis, whether the indices are known to span the tensor."""
    if x.rank != indices.rank:
        return [True] * x.rank  # for the operator to report
    pairs = enumerate(zip(x.dims, indices.dims, strict=True))
    return [i == axis or (own == used and not own.unknown) for i, (own, used) in pairs]


@converts("GatherElements")
def _gather_elements(n: Node, x: Traced, indices: Traced, *, axis: int = 0) -> Any:
    spans = _lines_up(x, indices, n.axis(axis, x.rank))
    if not all(spans):
        used = [None if whole else n.b.sizes(indices)[i] for i, whole in enumerate(spans)]
        sizes = [own if spans[i] else used[i] for i, own in enumerate(n.b.sizes(x))]
        x = x[tuple(map(slice, used))].reshape(sizes)
    return ops.take_along_axis(x, indices, axis)


def _write_rows(n: Node, rows: Any, positions: Any, updates: Any, reduction: str) -> Any:
    """`rows[positions] = updates`, for positions along one axis."""
    if reduction == "mean":
        total = n.b.value(ops.scatter(rows, positions, updates, 0, "add"))
        counts = ops.scatter(ops.ones_like(rows), positions, 1, 0, "add")
        return total / counts if total.element in ty.FLOATS else total // counts
    if reduction not in _COMBINE:
        return ops.scatter(rows, positions, updates, 0, "set" if reduction == "none" else "add")
    positions, updates = n.b.value(positions), n.b.value(updates)

    def step(i: Traced, so_far: Traced) -> list[Any]:
        at = positions[i]
        return [i + 1, ops.scatter(so_far, at, _COMBINE[reduction](so_far[at], updates[i]))]

    return n.b.loop([0, rows], lambda i, _: i < positions.shape[0], step)[1]


@converts("ScatterElements", "Scatter", reduction=_REDUCTIONS)
def _scatter_elements(
    n: Node, x: Traced, indices: Traced, updates: Traced, *, axis: int = 0, reduction: str = "none"
) -> Any:
    if all(_lines_up(x, indices, n.axis(axis, x.rank))) and reduction in ("none", "add"):
        return ops.put_along_axis(x, indices, updates, axis, "add" if reduction == "add" else "set")
    sizes = n.b.sizes(x)
    numbered = n.reshape(ops.arange(math.prod(sizes)), sizes)
    positions = _gather_elements(n, numbered, indices, axis=axis)
    values = ops.broadcast_to(updates, n.b.sizes(indices))
    return _write_rows(n, x.ravel(), positions.ravel(), values.ravel(), reduction).reshape(sizes)


def _depth(n: Node, x: Traced, indices: Traced, skipped: int = 0) -> int:
    depth = indices.dims[-1].value if indices.rank else None
    if depth is None or not 0 <= depth <= x.rank - skipped:
        message = f"the last axis of {indices.type} does not count axes of {x.type}"
        raise n.b.error("rank-mismatch", message)
    return depth


def _flat_positions(n: Node, indices: Traced, sizes: Sequence[Any], outer: Any = 0) -> Traced:
    """Tuples of indices as single numbers. Each index is checked against its own axis."""
    total = ops.broadcast_to(outer, n.b.sizes(indices)[:-1]) if not sizes else outer
    for axis, size in enumerate(sizes):
        index = n.cast(indices[..., axis], dt.INT64)
        n.b.check(ops.all((index >= -size) & (index < size)), f"an index is outside axis {axis}")
        total = total * size + ops.where(index < 0, index + size, index)
    return n.b.value(total)


@converts("GatherND")
def _gather_nd(n: Node, x: Traced, indices: Traced, *, batch_dims: int = 0) -> Any:
    sizes, end = n.b.sizes(x), batch_dims + _depth(n, x, indices, batch_dims)
    batch, outer = sizes[:batch_dims], 0
    if batch:
        ones = [1] * (indices.rank - 1 - batch_dims)
        outer = ops.arange(math.prod(batch)).reshape((*batch, *ones))
    rows = n.reshape(x, (math.prod(sizes[:end]), *sizes[end:]))
    return ops.take(rows, _flat_positions(n, indices, sizes[batch_dims:end], outer), 0)


def _run_length(positions: np.ndarray, count: int) -> int:
    """The longest blocks that `count` rows divide into, such that only whole ones are written."""
    breaks = np.flatnonzero(np.diff(positions, prepend=-2) != 1)
    return int(np.gcd.reduce([count, positions.size, *breaks, *positions[breaks]]))


@converts("ScatterND", reduction=_REDUCTIONS)
def _scatter_nd(
    n: Node, x: Traced, indices: Traced, updates: Traced, *, reduction: str = "none"
) -> Any:
    sizes, depth = n.b.sizes(x), _depth(n, x, indices)
    outer, inner = n.b.sizes(indices)[:-1], sizes[depth:]
    if updates.rank != len(outer) + len(inner):
        message = f"{indices.type} into {x.type} does not take updates of {updates.type}"
        raise n.b.error("rank-mismatch", message)
    n.b.value(ops.broadcast_to(updates, [*outer, *inner]))
    positions = n.reshape(_flat_positions(n, indices, sizes[:depth]), [math.prod(outer)])
    count, written, known = math.prod(sizes[:depth]), math.prod(outer), positions.constant
    if known is not None and known.size and are_fixed(sizes):
        # PyTorch writes an assignment to a slice as one index for each element.
        run = _run_length(known, count)
        if run == count == written and reduction == "none":
            return n.reshape(updates, sizes)
        positions = n.b.constant(known[::run] // run, "rows")
        count, written, inner = count // run, written // run, [run * math.prod(inner)]
    rows, values = n.reshape(x, (count, *inner)), n.reshape(updates, (written, *inner))
    return n.reshape(_write_rows(n, rows, positions, values, reduction), sizes)


@converts("TopK")
def _top_k(n: Node, x: Traced, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    """Without `sorted` any order is right, and so this one is."""
    return ops.top_k(x, n.item(k), axis, bool(largest))


def _where_true(n: Node, flags: Any) -> Any:
    """The positions of the true elements of a vector."""
    slots = ops.where(flags, ops.cumsum(flags), 0)
    empty = ops.zeros(ops.sum(flags) + 1, np.int64)
    return ops.scatter(empty, slots, ops.arange(flags.shape[0]))[1:]


@converts("NonZero")
def _non_zero(n: Node, x: Traced) -> Any:
    found, sizes = _where_true(n, n.cast(x, dt.BOOL).ravel()), n.b.sizes(x) or [1]
    return ops.stack([found // math.prod(sizes[i + 1 :]) % size for i, size in enumerate(sizes)])


@converts("Compress")
def _compress(n: Node, x: Traced, condition: Traced, *, axis: int | None = None) -> Any:
    x, axis = (n.b.value(x.ravel()), 0) if axis is None else (x, n.axis(axis, x.rank))
    return ops.take(x, _where_true(n, condition[: x.shape[axis]]), axis)


@converts("ReverseSequence", batch_axis=(0, 1), time_axis=(0, 1))
def _reverse_sequence(
    n: Node, x: Traced, lengths: Traced, *, batch_axis: int = 1, time_axis: int = 0
) -> Any:
    if batch_axis == time_axis:
        raise n.invalid("`batch_axis` and `time_axis` must differ")
    n.b.check(ops.all(lengths >= 0), "a length is negative")
    steps = ops.arange(x.shape[time_axis])[:, None]
    source = ops.where(steps < lengths, lengths - 1 - steps, steps)
    source = (source.T if time_axis else source)[:, :, *[None] * (x.rank - 2)]
    return ops.take_along_axis(x, source, time_axis)
