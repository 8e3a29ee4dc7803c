"""Reshaping, slicing, gathering and scattering."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from relayish.formats.exporting.graph import Size, Spec, Tensor
from relayish.formats.exporting.tensors import WHOLE, Cut, Tensors, known, plain
from relayish.formats.to_tflite.arithmetic import tensor_type
from relayish.ir import dtypes as dt

_MOST_SLICED, _MOST_TRANSPOSED = 5, 6  # the ranks that STRIDED_SLICE and TRANSPOSE take
_INT32 = 2**31 - 1


def _reshape(g: Tensors, out: Spec, x: Tensor, sizes: Sequence[Size]) -> Tensor:
    return g.node("RESHAPE", [x, g.vector(sizes)], out)


def _fixed(out: Spec) -> list[Size] | None:
    return None if None in out.shape else [size or 0 for size in out.shape]


def _expand_dims(g: Tensors, out: Spec, x: Tensor, axis: Sequence[int]) -> Tensor:
    if (sizes := _fixed(out)) is not None:
        return g.reshape(x, sizes)
    return g.node("EXPAND_DIMS", [g.expand(x, *axis[:-1]), g.constant(axis[-1], dt.INT32)], out)


def _squeeze(g: Tensors, out: Spec, x: Tensor, axis: Sequence[int]) -> Tensor:
    if (sizes := _fixed(out)) is not None:
        return g.reshape(x, sizes)
    return g.node("SQUEEZE", [x], out, squeezeDims=list(axis))


def _transpose(g: Tensors, out: Spec, x: Tensor, axes: Sequence[int]) -> Tensor:
    moved = [axis for axis in axes if x.shape[axis] != 1]
    if moved == sorted(moved) and (sizes := _fixed(out)) is not None:
        return g.node("RESHAPE", [x, g.vector(sizes)], out)
    if x.rank <= _MOST_TRANSPOSED:
        return g.node("TRANSPOSE", [x, g.vector(axes)], out)
    order, sizes = list(range(x.rank)), g.sizes(x)
    for place, axis in enumerate(axes):
        at = order.index(axis)
        groups = (order[:place], order[place:at], [axis], order[at + 1 :])
        merged = [product(g, [sizes[k] for k in group]) for group in groups]
        x = g.transpose(g.reshape(x, merged), (0, 2, 1, 3)) if at > place else x
        order.insert(place, order.pop(at))
    return g.reshape(x, [sizes[axis] for axis in axes])


def product(g: Tensors, sizes: Sequence[Size]) -> Size:
    return functools.reduce(lambda a, b: g.counted("multiply", a, b), sizes or [1])


def _broadcast_to(g: Tensors, out: Spec, x: Tensor, sizes: Sequence[Size]) -> Tensor:
    if not x.rank:
        return g.node("FILL", [g.vector(sizes), x], out)
    return g.node("BROADCAST_TO", [x, g.vector(sizes)], out)


def _concatenate(g: Tensors, out: Spec, *parts: Tensor, axis: int) -> Tensor:
    return g.node("CONCATENATION", parts, out, axis=axis)


def _split(g: Tensors, out: Spec, x: Tensor, parts: int, axis: int) -> list[Tensor]:
    if x.dtype == dt.BOOL:
        return [g.cast(part, dt.BOOL) for part in g.split(g.cast(x, dt.INT32), parts, axis)]
    return g.nodes("SPLIT", [g.constant(axis, dt.INT32), x], [out] * parts, numSplits=parts)


def _bound(g: Tensors, end: Size | None) -> Size:
    if not isinstance(end, Tensor):
        return max(min(end or 0, _INT32), -_INT32)
    if end.dtype == dt.INT64 and not end.source("astype"):
        return g.each("maximum", g.each("minimum", end, _INT32), -_INT32)
    return end


def _strided(g: Tensors, out: Spec, x: Tensor, cuts: Sequence[Cut], shrunk: int = 0) -> Tensor:
    starts, stops, steps = zip(*cuts, strict=True)
    ends = [g.vector([_bound(g, end) for end in side]) for side in (starts, stops)]
    begin, end = (sum(1 << k for k, n in enumerate(side) if n is None) for side in (starts, stops))
    masks = {"beginMask": begin, "endMask": end, "shrinkAxisMask": shrunk}
    return g.node("STRIDED_SLICE", [x, *ends, g.vector(steps)], out, **masks)


def _slice(g: Tensors, out: Spec, x: Tensor, cuts: Sequence[Cut]) -> Tensor:
    if x.rank <= _MOST_SLICED:
        return _strided(g, out, x, cuts)
    for axis, cut in enumerate(cuts):
        if cut != WHOLE:
            x = g.take(x, g.slice(g.arange(0, g.size(x, axis)), [cut]), axis, wraps=False)
    return x


def _flip(g: Tensors, out: Spec, x: Tensor, axis: int) -> Tensor:
    return g.node("REVERSE_V2", [x, g.vector([axis])], out)


def _wrapped(g: Tensors, at: Tensor, size: Size) -> Tensor:
    """Positions from the front. One that is out of range stays so."""
    at = g.cast(at, dt.INT32) if at.value is not None or at.source("astype") else at
    return g.each("where", g.each("less", at, 0), g.each("add", at, g.cast(size, at.dtype)), at)


def _take(g: Tensors, out: Spec, x: Tensor, at: Tensor, axis: int, wraps: bool) -> Tensor:
    position, size = None if at.rank else known(at), x.shape[axis]
    if position is not None and x.rank <= _MOST_SLICED:
        if position == -1 if size is None else -size <= position < size:
            cuts = [(position, position + 1, 1) if k == axis else WHOLE for k in range(x.rank)]
            return _strided(g, out, x, cuts, shrunk=1 << axis)
    return g.node("GATHER", [x, _wrapped(g, at, g.size(x, axis)) if wraps else at], out, axis=axis)


def _checked(g: Tensors, at: Tensor, size: Size) -> Tensor:
    """Positions from the front, as int32. Reading them from a range makes a bad one fail."""
    return g.take(g.arange(0, size), at, 0)


def _flat_positions(g: Tensors, x: Tensor, at: Tensor, axis: int) -> Tensor:
    """Where, in the flattened `x`, each of `at` points."""
    stride: Size = 1
    terms = []
    for k, size in reversed(list(enumerate(g.sizes(x)))):
        own = (
            _checked(g, at, size)
            if k == axis
            else g.expand(g.arange(0, size), *range(1, x.rank - k))
        )
        terms.append(
            own if plain(stride) == 1 else g.each("multiply", own, g.cast(stride, dt.INT32))
        )
        stride = g.counted("multiply", stride, size)
    return functools.reduce(lambda a, b: g.each("add", a, b), terms)


def _take_along_axis(g: Tensors, out: Spec, x: Tensor, at: Tensor, axis: int) -> Tensor:
    return g.take(g.reshape(x, [-1]), _flat_positions(g, x, at, axis), 0, wraps=False)


def _put_along_axis(
    g: Tensors, out: Spec, x: Tensor, at: Tensor, new: Tensor, axis: int, mode: str
) -> Tensor:
    flat = [g.reshape(part, [-1]) for part in (x, _flat_positions(g, x, at, axis), new)]
    return g.reshape(_with_rows(g, flat[0], flat[1], flat[2], mode), g.sizes(x))


def known_rows(
    g: Tensors, x: Tensor, at: Tensor, new: Tensor, axis: int, mode: str
) -> Tensor | None:
    """An update at constant positions, as a lookup among the old rows and the new."""
    size = x.shape[axis]
    if mode != "set" or at.value is None or not size or (abs(at.value + 0.5) > size).any():
        return None
    sources = np.arange(size)
    sources[at.value] = size + np.arange(at.value.size)
    return g.take(g.concatenate([x, new], axis), g.constant(sources, dt.INT32), axis, wraps=False)


def _scatter(
    g: Tensors, out: Spec, x: Tensor, at: Tensor, new: Tensor, axis: int, mode: str
) -> Tensor:
    if at.shape != (1,) and (made := known_rows(g, x, at, new, axis, mode)) is not None:
        return made
    at = _checked(g, at, g.size(x, axis))
    if mode == "set" and at.shape == (1,):
        start = g.vector([g.squeeze(at, 0) if k == axis else 0 for k in range(x.rank)])
        return g.node("DYNAMIC_UPDATE_SLICE", [x, new, start], out)
    return g.move(_with_rows(g, g.move(x, axis, 0), at, g.move(new, axis, 0), mode), 0, axis)


def _with_rows(g: Tensors, x: Tensor, at: Tensor, new: Tensor, mode: str) -> Tensor:
    if mode == "add":
        sums = g.node("SCATTER_ND", [g.expand(at, 1), new, g.vector(g.sizes(x))], x.spec)
        return g.each("add", x, sums)
    # Of repeated positions the last wins. A row that none names reads its own old value.
    count, written = g.size(x, 0), g.size(at, 0)
    every = g.concatenate([g.arange(0, count), at], 0)
    inputs = [g.arange(0, g.counted("add", count, written)), every, g.cast(count, dt.INT32)]
    last = g.node("UNSORTED_SEGMENT_MAX", inputs, Spec(dt.INT32, x.shape[:1]))
    return g.take(g.concatenate([x, new], 0), last, 0, wraps=False)


def _write_row(g: Tensors, out: Spec, rows: Tensor, number: Tensor, row: Tensor) -> Tensor:
    start = g.vector([number, *[0] * row.rank])
    return g.node("DYNAMIC_UPDATE_SLICE", [rows, g.expand(row, 0), start], out)


def _sizes(g: Tensors, out: Spec, x: Tensor) -> Tensor:
    return g.node("SHAPE", [x], out, outType=tensor_type(dt.INT32))


RULES: dict[str, Callable[..., Any]] = {
    "reshape": _reshape, "expand_dims": _expand_dims, "squeeze": _squeeze, "transpose": _transpose,
    "broadcast_to": _broadcast_to, "concatenate": _concatenate, "split": _split, "slice": _slice,
    "flip": _flip, "take": _take, "take_along_axis": _take_along_axis, "scatter": _scatter,
    "put_along_axis": _put_along_axis, "write_row": _write_row, "sizes": _sizes,
}  # fmt: skip
