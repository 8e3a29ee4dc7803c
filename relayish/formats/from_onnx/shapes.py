"""Operators that make tensors, measure them, or rearrange them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from relayish import ops
from relayish.formats.from_onnx.file import HELD, shown
from relayish.formats.from_onnx.node import Node, are_fixed, converts
from relayish.formats.importing import Traced
from relayish.ir import dtypes as dt


@converts("Constant")
def _constant(
    n: Node, *, value: Any = None, sparse_value: Any = None, value_float: Any = None,
    value_floats: Any = None, value_int: Any = None, value_ints: Any = None,
) -> Any:  # fmt: skip
    if len(n.attributes) != 1:
        raise n.invalid("a Constant needs exactly one value")
    ((name, given),) = n.attributes.items()
    dtype = np.float32 if "float" in name else np.int64 if "int" in name else None
    return n.b.stored(np.asarray(given, dtype), shown(n.proto.output[0]))


@converts("ConstantOfShape")
def _constant_of_shape(n: Node, shape: Traced, *, value: Any = None) -> Any:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return ops.broadcast_to(n.b.stored(fill), n.items(shape))


@converts("Range")
def _range(n: Node, start: Traced, limit: Traced, delta: Traced, *, stash_type: int = 1) -> Any:
    """`stash_type` concerns only 16-bit floats."""
    return n.cast(ops.arange(*map(n.scalar, (start, limit, delta))), start.element)


@converts("EyeLike")
def _eye_like(n: Node, x: Traced, *, dtype: int | None = None, k: int = 0) -> Any:
    rows, columns = n.b.sizes(x)
    return ops.eye(rows, columns, k, np.dtype(x.element if dtype is None else HELD[dtype]))


@converts("Shape")
def _shape(n: Node, x: Traced, *, start: int = 0, end: int | None = None) -> Any:
    return n.b.vector(n.b.sizes(x)[start:end])


@converts("Size")
def _size(n: Node, x: Traced) -> Any:
    return x.size


@converts("Reshape")
def _reshape(n: Node, x: Traced, shape: Traced, *, allowzero: int = 0) -> Any:
    own, sizes = n.b.sizes(x), n.items(shape)
    for axis, size in enumerate(sizes):
        if allowzero:
            break
        if isinstance(size, int) and size == 0:
            sizes[axis] = own[n.axis(axis, x.rank)]
        elif n.b.dim(size).unknown and axis < x.rank:
            sizes[axis] = ops.where(size == 0, own[axis], size)
    feeder = n.feeder()
    return n.reshape(feeder.inputs[0] if feeder and feeder.op == "Reshape" else x, sizes)


@converts("Flatten")
def _flatten(n: Node, x: Traced, *, axis: int = 1) -> Any:
    cut, sizes = axis if axis == x.rank else n.axis(axis, x.rank), n.b.sizes(x)
    return n.reshape(x, (math.prod(sizes[:cut]), math.prod(sizes[cut:])))


def marked(n: Node, axes: Sequence[Any], rank: int) -> Traced:
    """For axes that are known only as the model runs: which of all the axes they name."""
    named = ops.take(ops.arange(rank), n.b.vector(axes), 0)
    mask = n.b.value(ops.any(ops.arange(rank)[:, None] == named, 1))
    n.b.check(ops.sum(mask) == len(axes), "an axis is named twice")
    return mask


def without_axes(n: Node, x: Traced, axes: Sequence[Any]) -> Any:
    """Squeeze axes that are known only as the model runs."""
    kept = ops.argsort(n.cast(marked(n, axes, x.rank), dt.INT64))[: x.rank - len(axes)]
    return x.reshape(n.items(n.b.value(ops.take(n.b.shape(x), kept, 0))))


@converts("Squeeze")
def _squeeze(n: Node, x: Traced, axes: Any = None) -> Any:
    axes = [] if axes is None else n.items(axes)
    if not are_fixed(axes):
        return without_axes(n, x, axes)
    sizes = n.b.sizes(x)
    if not axes:
        for size in sizes:
            if not isinstance(size, int):
                n.b.check(size != 1, "a Squeeze without `axes` cannot remove a size that varies")
        axes = [axis for axis, size in enumerate(x.dims) if size == 1]
    gone = sorted({n.axis(axis, x.rank) for axis in axes})
    if n.b.nested and not any(x.dims[axis].value not in (None, 1) for axis in gone):
        # An equation would bind the inputs even when this branch does not run.
        for axis in gone:
            n.b.check(ops.equal(sizes[axis], 1), f"axis {axis} is squeezed, but its size is not 1")
        return x[tuple(0 if axis in gone else slice(None) for axis in range(x.rank))]
    return ops.squeeze(x, tuple(gone)) if gone else x


@converts("Unsqueeze")
def _unsqueeze(n: Node, x: Traced, axes: Any) -> Any:
    axes = n.items(axes)
    if are_fixed(axes):
        return ops.expand_dims(x, tuple(axes)) if axes else x
    new = marked(n, axes, x.rank + len(axes))
    sizes = ops.take(n.b.vector([1, *n.b.sizes(x)]), ops.where(new, 0, ops.cumsum(~new)), 0)
    return x.reshape(n.items(n.b.value(sizes)))


@converts("Transpose")
def _transpose(n: Node, x: Traced, *, perm: list[int] | None = None) -> Any:
    return x if perm == list(range(x.rank)) else ops.transpose(x, perm)


@converts("Expand")
def _expand(n: Node, x: Traced, shape: Traced) -> Any:
    x, like = n.b.broadcast(x, ops.broadcast_to(True, n.items(shape)))
    rank = max(x.rank, like.rank)
    own, wanted = ([1] * (rank - v.rank) + n.b.sizes(v) for v in (x, like))
    sizes = [a if n.b.dim(size) == 1 else size for a, size in zip(own, wanted, strict=True)]
    result = n.b.value(ops.broadcast_to(x, sizes))
    return x if result.type == x.type and not any(d.unknown for d in x.dims) else result


@converts("Tile")
def _tile(n: Node, x: Traced, repeats: Traced) -> Any:
    counts, sizes = n.items(repeats), n.b.sizes(x)
    if len(counts) != x.rank:
        message = f"there are {len(counts)} repeats for a tensor of rank {x.rank}"
        raise n.b.error("rank-mismatch", message)
    pairs = list(zip(counts, sizes, strict=True))
    spaced = ops.expand_dims(x, tuple(range(0, 2 * x.rank, 2)))
    copies = ops.broadcast_to(spaced, [size for pair in pairs for size in pair])
    return n.reshape(copies, [count * size for count, size in pairs])


@converts("DepthToSpace", mode=("DCR", "CRD"))
def _depth_to_space(n: Node, x: Traced, *, blocksize: int, mode: str = "DCR") -> Any:
    batch, channels, height, width = n.b.sizes(x)
    depth, block = channels // blocksize**2, (blocksize, blocksize)
    if mode == "DCR":
        x = x.reshape(batch, *block, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(batch, depth, *block, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, depth, height * blocksize, width * blocksize)


@converts("SpaceToDepth", mode=("DCR", "CRD"))
def _space_to_depth(n: Node, x: Traced, *, blocksize: int, mode: str = "DCR") -> Any:
    batch, channels, height, width = n.b.sizes(x)
    rows, columns = height // blocksize, width // blocksize
    x = x.reshape(batch, channels, rows, blocksize, columns, blocksize)
    x = x.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return x.reshape(batch, channels * blocksize**2, rows, columns)


@converts("Trilu")
def _trilu(n: Node, x: Traced, k: Traced | None = None, *, upper: int = 1) -> Any:
    rows, columns = n.b.sizes(x)[-2:]
    above = ops.arange(columns) - ops.arange(rows)[:, None] - (0 if k is None else n.item(k))
    return ops.where(above >= 0 if upper else above <= 0, x, np.zeros((), x.element))


@converts("OneHot")
def _one_hot(n: Node, indices: Traced, depth: Traced, values: Traced, *, axis: int = -1) -> Any:
    count, positions = n.item(depth), n.cast(indices, dt.INT64)
    hot = ops.where(positions < 0, positions + count, positions)[..., None] == ops.arange(count)
    return ops.moveaxis(ops.where(hot, values[1], values[0]), -1, axis)
