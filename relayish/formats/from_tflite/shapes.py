"""Operators that make, measure, reshape, join and cut tensors."""

from __future__ import annotations

import itertools
import math
from typing import Any

from relayish import ops
from relayish.formats.from_tflite.graphs import Node, Rule
from relayish.formats.from_tflite.indexing import row_write
from relayish.formats.importing import Traced
from relayish.ops.broadcasting import stretch
from relayish.ops.padding import pad_axis


def _reshape(node: Node) -> Any:
    x, given = node[0], node.get(1)
    if given is not None and given.rank == 1:
        sizes = node.items(1)
    else:
        listed = node.option("newShape", None)
        sizes = [] if listed is None or list(listed) == [0] else [int(size) for size in listed]
    result = node.builder.value(ops.reshape(x, tuple(sizes)))
    if any(size.unknown for size in (*x.dims, *result.dims)):
        return result
    # Passes can see through a new axis even where the other sizes are open.
    return x if result.dims == x.dims else x[None] if result.dims == (1, *x.dims) else result


def _squeeze(node: Node) -> Any:
    x, listed = node[0], node.option("squeezeDims", None)
    if listed is None or not len(listed):
        return ops.squeeze(x, tuple(i for i, size in enumerate(x.dims) if size == 1))
    return ops.squeeze(x, tuple({node.axis(int(axis), x.rank) for axis in listed}))


def _concatenation(node: Node) -> Any:
    parts = node.operands()
    axis = node.axis(node.option("axis"), parts[0].rank)
    written = parts[0] if len(parts) == 1 else row_write(node, parts, axis)
    return node.activated(ops.concatenate(parts, axis) if written is None else written)


def _unpack(node: Node) -> list[Any]:
    x, count = node[0], len(node.operator.outputs)
    axis = node.axis(node.option("axis"), x.rank)
    node.builder.check(x.shape[axis] == count, f"this UNPACK needs a size of {count}")
    return [x[(*[slice(None)] * axis, i)] for i in range(count)]


def _split(node: Node) -> Any:
    return node.builder.values(
        ops.split(node[1], len(node.operator.outputs), node.ints(0, "axis")[0])
    )


def _split_by_sizes(node: Node) -> list[Any]:
    x, sizes = node[0], node.items(1)
    axis = node.axis(node.ints(2, "axis")[0], x.rank)
    whole = node.builder.sizes(x)[axis]
    if rest := [i for i, size in enumerate(sizes) if isinstance(size, int) and size < 0]:
        sizes[rest[0]] = whole - sum(size for i, size in enumerate(sizes) if i != rest[0])
    elif isinstance(total := sum(sizes), int) and isinstance(whole, int) and total != whole:
        raise node.invalid(f"cuts {total} elements from an axis of {whole}")
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise node.invalid("has a negative size")
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [x[(*[slice(None)] * axis, slice(start, stop))] for start, stop in ends]


def _tile(node: Node) -> Any:
    x = node[0]
    pairs = list(zip(node.items(1), node.builder.sizes(x), strict=True))
    if not pairs:
        return x
    spread = ops.expand_dims(x, tuple(range(0, 2 * x.rank, 2)))
    spread = ops.broadcast_to(spread, tuple(size for pair in pairs for size in pair))
    return ops.reshape(spread, tuple(count * size for count, size in pairs))


def _broadcast_to(node: Node) -> Any:
    x, sizes = node[0], node.items(1)
    for axis in range(-x.rank, 0):
        if x.dims[axis].value is None and x.dims[axis] != node.builder.dim(sizes[axis]):
            x = node.builder.value(stretch(x, sizes[axis], axis))
    return ops.broadcast_to(x, tuple(sizes))


def _broadcast_args(node: Node) -> Any:
    one = ops.astype(1, node.dtype)
    pairs = itertools.zip_longest(node.items(0)[::-1], node.items(1)[::-1], fillvalue=1)
    return ops.stack([ops.where(one * a == 1, one * b, one * a) for a, b in pairs][::-1])


def _pairs(node: Node, position: int, count: int) -> list[tuple[Any, Any]]:
    widths = node.items(position)
    if len(widths) != 2 * count or any(isinstance(n, int) and n < 0 for n in widths):
        raise node.invalid(f"needs {count} pairs of widths that are not negative")
    return list(zip(widths[::2], widths[1::2], strict=True))


def _padded(node: Node, x: Traced, pairs: list[tuple[Any, Any]], value: Any = None) -> Traced:
    fill = ops.zeros((), x.element) if value is None else ops.reshape(value, ())
    for axis, (before, after) in enumerate(pairs):
        if any(not isinstance(width, int) or width for width in (before, after)):
            x = node.builder.value(pad_axis(x, node.builder.sizes(x), axis, before, after, fill))
    return x


def _pad(node: Node) -> Any:
    x, value = node[0], node.get(2)
    pairs = _pairs(node, 1, x.rank)
    if node[1].constant is None or not any(map(any, pairs)):
        return _padded(node, x, pairs, value)
    fill = 0 if value is None else ops.reshape(value, ())
    return ops.pad(x, tuple(pairs), constant_values=fill)


def _mirror_pad(node: Node) -> Any:
    node.ints(1, "widths")
    mode = "symmetric" if node.option("mode") else "reflect"
    return ops.pad(node[0], tuple(_pairs(node, 1, node[0].rank)), mode)


def _space_to_batch(node: Node) -> Any:
    """With its inverse, this is how converters spell a dilated convolution."""
    blocks = node.ints(1, "block")
    count = len(blocks)
    padded = _padded(node, node[0], [(0, 0), *_pairs(node, 2, count)])
    batch, *sizes = node.builder.sizes(padded)
    outer, rest = [size // block for size, block in zip(sizes, blocks, strict=False)], sizes[count:]
    x = ops.reshape(padded, (batch, *itertools.chain(*zip(outer, blocks, strict=True)), *rest))
    order = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2)]
    x = ops.transpose(x, (*order, *range(len(order), len(order) + len(rest))))
    return ops.reshape(x, (batch * math.prod(blocks), *outer, *rest))


def _batch_to_space(node: Node) -> Any:
    blocks = node.ints(1, "block")
    count, (batch, *sizes) = len(blocks), node.builder.sizes(node[0])
    batch, rest = batch // math.prod(blocks), sizes[count:]
    x = ops.reshape(node[0], (*blocks, batch, *sizes))
    order = [count, *(axis for i in range(count) for axis in (count + 1 + i, i))]
    x = ops.transpose(x, (*order, *range(len(order), len(order) + len(rest))))
    whole = [size * block for size, block in zip(sizes, blocks, strict=False)]
    crops = zip(whole, _pairs(node, 2, count), strict=True)
    key = (slice(None), *(slice(before, size - after) for size, (before, after) in crops))
    return ops.reshape(x, (batch, *whole, *rest))[key]


def _range(node: Node) -> Any:
    (start,), (stop,), (step,) = map(node.items, range(3))
    return ops.arange(start, stop, step, node.dtype)


def _one_hot(node: Node) -> Any:
    positions, (depth,) = node[0], node.items(1)
    hot = ops.expand_dims(positions, -1) == ops.arange(depth, dtype=positions.element)
    return ops.moveaxis(ops.where(hot, node[2], node[3]), -1, node.option("axis"))


RULES: dict[str, Rule] = {
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "BROADCAST_ARGS": _broadcast_args,
    "BROADCAST_TO": _broadcast_to,
    "CONCATENATION": _concatenation,
    "EXPAND_DIMS": lambda node: ops.expand_dims(node[0], node.ints(1, "axis")[0]),
    "FILL": lambda node: ops.broadcast_to(node[1], tuple(node.items(0))),
    "MIRROR_PAD": _mirror_pad,
    "ONE_HOT": _one_hot,
    "PACK": lambda node: ops.stack(node.operands(), node.option("axis")),
    "PAD": _pad,
    "PADV2": _pad,
    "RANGE": _range,
    "RANK": lambda node: ops.astype(node[0].rank, node.dtype),
    "RESHAPE": _reshape,
    "REVERSE_V2": lambda node: ops.flip(node[0], tuple(node.ints(1, "axes"))),
    "SHAPE": lambda node: ops.astype(node.builder.shape(node[0]), node.dtype),
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "SPLIT": _split,
    "SPLIT_V": _split_by_sizes,
    "SQUEEZE": _squeeze,
    "TILE": _tile,
    "TRANSPOSE": lambda node: ops.transpose(node[0], tuple(node.ints(1, "permutation"))),
    "UNPACK": _unpack,
}
