"""Operators that read and write parts of a tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from relayish import ops
from relayish.formats.from_tflite.graphs import Node, Rule
from relayish.formats.importing import Traced
from relayish.ir import dtypes as dt


def _is(item: Any, number: int) -> bool:
    return isinstance(item, int) and item == number


def _slice(node: Node) -> Any:
    x, starts, sizes = node[0], node.items(1), node.items(2)
    key = []
    for start, size, whole in zip(starts, sizes, node.builder.sizes(x), strict=True):
        stop = None if _is(size, -1) else size if _is(start, 0) else start + size
        if not isinstance(size, int) and not node.importer.is_natural(size):
            stop = ops.where(size < 0, whole, stop)
        fixed = [n for n in (start, stop) if isinstance(n, int)]
        if any(n < 0 or (isinstance(whole, int) and n > whole) for n in fixed):
            raise node.invalid(f"reaches outside {x.type}")
        key.append(slice(None if _is(start, 0) else start, stop))
    result = node.builder.value(x[tuple(key)]) if key else x
    node.importer.slices[result.atom] = x, starts, sizes
    return result


def row_write(node: Node, parts: Sequence[Traced], axis: int) -> Any:
    """The write that `x[:t]`, a row and `x[t + 1:]` amount to when joined; else None.

    This is how converters fill a loop's output. Here the two are the same for every `t`, since
    SLICE fails past the end as the write does. So `x` keeps its size, and is not copied each step.
    """
    importer, dim = node.importer, node.builder.dim
    cuts = [importer.slices.get(part.atom) for part in parts[::2]]
    if (
        len(parts) != 3
        or cuts[0] is None
        or cuts[1] is None
        or cuts[0][0].atom is not cuts[1][0].atom
    ):
        return None
    (x, starts, sizes), (_, later_starts, later_sizes) = cuts[0], cuts[1]
    position, following, row = sizes[axis], later_starts[axis], parts[1]
    if not isinstance(position, Traced) or not isinstance(following, Traced):
        return None
    if importer.successors.get(following.atom) is not position.atom:
        return None
    if not importer.is_natural(position) or not _is(later_sizes[axis], -1):
        return None
    others = [i for i in range(x.rank) if i != axis]
    if not all(_is(start, 0) for start in (*starts, *(later_starts[i] for i in others))):
        return None
    spans = [(listed[i], x.dims[i]) for listed in (sizes, later_sizes) for i in others]
    if not all(
        _is(size, -1) or (dim(size) == whole and not whole.unknown) for size, whole in spans
    ):
        return None
    if [size == 1 for size in row.dims] != [i == axis or n == 1 for i, n in enumerate(x.dims)]:
        return None
    position = importer.wide.get(position.atom, position)
    return ops.scatter(x, position, row[(*[slice(None)] * axis, 0)], axis)


def _strided_slice(node: Node) -> Any:
    key: list[Any] = []
    bounds = zip(node.items(1), node.items(2), node.ints(3, "strides"), strict=True)
    for i, (start, stop, step) in enumerate(bounds):
        names = ("begin", "end", "ellipsis", "newAxis", "shrinkAxis")
        no_start, no_stop, ellipsis, new, shrink = (node.option(n + "Mask") >> i & 1 for n in names)
        if ellipsis or new:
            key.append(... if ellipsis else None)
        elif shrink:
            wide = node.importer.wide.get(start.atom) if isinstance(start, Traced) else None
            key.append(0 if no_start else start if wide is None else wide)
        else:
            stop = start + stop if node.option("offset") else stop
            no_start = no_start or (_is(start, 0) and step > 0)
            key.append(slice(None if no_start else start, None if no_stop else stop, step))
    return node[0][tuple(key)] if key else node[0]


def _positions(node: Node, position: int) -> Traced:
    """LiteRT refuses a negative index, which would count from the end here."""
    indices: Traced = node[position]
    if indices.rank and not node.importer.is_natural(indices):
        node.builder.check(ops.all(indices >= 0), f"an index of {node.operator.kind} is negative")
    return node.importer.wide.get(indices.atom, indices)


def _gather(node: Node) -> Any:
    x, indices, shared = node[0], _positions(node, 1), node.option("batchDims")
    axis, shared = node.axis(node.option("axis"), x.rank), shared + indices.rank * (shared < 0)
    if not shared:
        return ops.take(x, indices, axis)
    if not 0 < shared <= min(axis, indices.rank):
        raise node.invalid(f"cannot share {shared} axes")
    sizes, picked = node.builder.sizes(x), node.builder.sizes(indices)[shared:]
    flat = [*sizes[:shared], *[1] * (x.rank - shared)]
    flat[axis] = math.prod(picked)
    result = ops.take_along_axis(x, ops.reshape(indices, tuple(flat)), axis)
    return ops.reshape(result, (*sizes[:axis], *picked, *sizes[axis + 1 :]))


def _flat_positions(node: Node, position: int, sizes: list[Any]) -> tuple[Any, tuple[Any, ...]]:
    """Rows of coordinates as positions along the leading axes merged, and that merged shape."""
    indices = _positions(node, position)
    if (depth := indices.dims[-1].value) is None or not 0 < depth <= len(sizes):
        raise node.invalid(f"cannot index {len(sizes)} axes by {indices.type}")
    flat = indices[..., 0]
    for axis in range(1, depth):
        inside = ops.all(indices[..., axis] < sizes[axis])
        node.builder.check(inside, f"an index of {node.operator.kind} is out of range")
        flat = flat * sizes[axis] + indices[..., axis]
    return flat, (math.prod(sizes[:depth]), *sizes[depth:])


def _gather_nd(node: Node) -> Any:
    flat, merged = _flat_positions(node, 1, node.builder.sizes(node[0]))
    return ops.take(ops.reshape(node[0], merged), flat, 0)


def _scatter_nd(node: Node) -> Any:
    flat, merged = _flat_positions(node, 0, sizes := node.items(2))
    sums = ops.scatter(ops.zeros(merged, node[1].element), flat, node[1], mode="add")
    return ops.reshape(sums, tuple(sizes))


def _update_slice(node: Node) -> Any:
    """Each start is moved as far as it must be for the update to fit."""
    x, update = node[0], node[1]
    wholes, sizes, starts = node.builder.sizes(x), node.builder.sizes(update), node.items(2)
    axes = [i for i in range(x.rank) if x.dims[i] != update.dims[i] or x.dims[i].unknown]

    def written(target: Any, axes: list[int]) -> Any:
        if not axes:
            return update
        axis, *rest = axes
        start = ops.minimum(ops.maximum(starts[axis], 0), wholes[axis] - sizes[axis])
        if update.dims[axis] == 1 and not rest:
            return ops.scatter(target, start, update[(*[slice(None)] * axis, 0)], axis)
        at = ops.astype(start, dt.INT64) + ops.arange(sizes[axis])
        return ops.scatter(target, at, written(ops.take(target, at, axis), rest), axis)

    return written(x, axes)


def _reverse_sequence(node: Node) -> Any:
    x = node[0]
    time, batch = (node.axis(node.option(name), x.rank) for name in ("seqDim", "batchDim"))

    def along(vector: Any, axis: int) -> Any:
        return ops.expand_dims(vector, tuple(i for i in range(x.rank) if i != axis))

    steps = along(ops.arange(node.builder.sizes(x)[time]), time)
    lengths = along(ops.astype(node[1], dt.INT64), batch)
    return ops.take_along_axis(x, ops.where(steps < lengths, lengths - 1 - steps, steps), time)


RULES: dict[str, Rule] = {
    "DYNAMIC_UPDATE_SLICE": _update_slice,
    "EMBEDDING_LOOKUP": lambda node: ops.take(node[1], _positions(node, 0), 0),
    "GATHER": _gather,
    "GATHER_ND": _gather_nd,
    "REVERSE_SEQUENCE": _reverse_sequence,
    "SCATTER_ND": _scatter_nd,
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
}
