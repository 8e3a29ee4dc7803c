"""Slicing, joining, splitting and padding, with bounds that are constant or computed."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from relayish import ops
from relayish.formats.from_onnx.node import Node, are_fixed, converts
from relayish.formats.importing import Traced
from relayish.ops.padding import pad_axis, pad_sources
from relayish.ops.view import along

_ENDLESS = (2**31 - 1, 2**63 - 1)
"""As an end, onnxruntime takes these for "all the way" in either direction."""
_FAR = 2**62


def _for_each_axis(
    n: Node, rank: int, axes: Sequence[Any], given: Sequence[Any], default: Any
) -> list[Any]:
    """One of `given` for each of the `axes`, spread out to one for every axis."""
    if len(given) != len(axes):
        raise n.b.error("shape-mismatch", f"there are {len(given)} numbers for {len(axes)} axes")
    if are_fixed(axes):
        named = {n.axis(axis, rank): item for axis, item in zip(axes, given, strict=True)}
        if len(named) < len(axes):
            raise n.invalid("an axis is named twice")
        return [named.get(axis, default) for axis in range(rank)]
    spread = ops.scatter(np.full(rank, default, np.int64), n.b.vector(axes), n.b.vector(given))
    return n.items(n.b.value(spread))


def _python_slice(size: Any, start: Any, end: Any, step: int) -> slice:
    limit = size if isinstance(size, int) else _FAR
    if isinstance(end, int):
        whole = end >= limit if step > 0 else end < -limit
        end = None if whole or end in _ENDLESS else max(min(end, _FAR), -_FAR)
    elif step < 0:
        end = ops.where(_is_endless(end), -_FAR, end)
    if not isinstance(start, int):
        return slice(start if step > 0 else ops.maximum(start, -size), end, step)
    if step > 0:
        return slice(None if start == 0 or start <= -limit else min(start, _FAR), end, step)
    if start == -1 or start >= limit:
        return slice(None, end, step)
    # Going backwards, a start before the first element means that element.
    return slice(start if start >= 0 else ops.maximum(start, -size), end, step)


def _is_endless(end: Any) -> Any:
    return functools.reduce(ops.logical_or, [ops.equal(end, far) for far in _ENDLESS])


def _positions(size: Any, start: Any, end: Any, step: Any) -> Any:
    """What a slice reads, where not even its direction is known beforehand."""
    back = ops.astype(step < 0, np.int64)
    first, last = (ops.where(ops.less(i, 0), ops.add(i, size), i) for i in (start, end))
    last = ops.where(_is_endless(end), ops.where(step < 0, -1, size), last)
    return ops.arange(ops.clip(first, 0, size - back), ops.clip(last, -back, size - back), step)


def _bounds(
    n: Node, x: Traced, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> list[list[Any]]:
    """The starts, the ends and the steps of a Slice, each for every axis."""
    starts, ends = n.items(starts), n.items(ends)
    axes = list(range(len(starts))) if axes is None else n.items(axes)
    steps = [1] * len(starts) if steps is None else n.items(steps)
    columns = zip((starts, ends, steps), (0, _ENDLESS[1], 1), strict=True)
    return [_for_each_axis(n, x.rank, axes, given, default) for given, default in columns]


@converts("Slice")
def _slice(n: Node, x: Traced, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    bounds = _bounds(n, x, starts, ends, axes, steps)
    key, whole = [], slice(None, None, 1)
    for axis, (size, start, end, step) in enumerate(zip(n.b.sizes(x), *bounds, strict=True)):
        if not isinstance(step, int):
            x = ops.take(x, _positions(size, start, end, step), axis)
            key.append(whole)
        elif step == 0:
            raise n.invalid("the step of a slice cannot be 0")
        else:
            key.append(_python_slice(size, start, end, max(min(step, _FAR), -_FAR)))
    while key and key[-1].start is None and key[-1].stop is None and key[-1].step == 1:
        key.pop()
    return x[tuple(key)] if key else x


@converts("Concat")
def _concat(n: Node, *parts: Traced, axis: int) -> Any:
    axis = n.axis(axis, parts[0].rank)
    if n.b.nested and len(parts) == 3 and (written := _as_write(n, parts[1], axis)) is not None:
        return written
    # onnxruntime leaves an empty part out, whatever its other sizes.
    full = [part for part in parts if part.rank != parts[0].rank or part.dims[axis] != 0]
    return full[0] if len(full) == 1 else ops.concatenate(full or parts, axis)


def _as_write(n: Node, rows: Traced, axis: int) -> Traced | None:
    """`x[:i], rows, x[j:]` as a write, so that a loop which fills `x` does not copy it each step.

    The running model checks that the slices leave out exactly the place of `rows`.
    """
    before, after = n.maker(0), n.maker(2)
    if before is None or after is None or not before.op == after.op == "Slice":
        return None
    x = before.inputs[0]
    if x.atom is not after.inputs[0].atom or x.rank != rows.rank:
        return None
    first, last = (_bounds(node, *node.inputs, **node.attributes) for node in (before, after))
    start, end, steps = first[1][axis], last[0][axis], first[2] + last[2]
    if isinstance(start, int) or not are_fixed(steps) or set(steps) != {1}:
        return None
    sizes, given = n.b.sizes(x), n.b.sizes(rows)
    tests = [start >= 0, start + given[axis] == end, ops.less_equal(end, sizes[axis])]
    for i, size in enumerate(sizes):
        tests += [ops.equal(first[0][i], 0), ops.greater_equal(last[1][i], size)]
        if i != axis:
            tests += [ops.equal(last[0][i], 0), ops.greater_equal(first[1][i], size)]
            tests.append(ops.equal(given[i], size))

    def rebuilt() -> list[Any]:
        head, tail = (_slice(node, *node.inputs, **node.attributes) for node in (before, after))
        return [ops.concatenate([head, rows, tail], axis)]

    def written() -> list[Any]:
        return [ops.scatter(x, start + ops.arange(given[axis]), rows, axis)]

    return n.b.branch(functools.reduce(ops.logical_and, tests), written, rebuilt)[0]


def pieces(n: Node, x: Traced, axis: int, lengths: Sequence[Any]) -> list[Traced]:
    """Consecutive slices, which must use up the axis."""
    edges, size = [0, *itertools.accumulate(lengths)], n.b.sizes(x)[axis]
    message = f"the lengths of these parts do not add up to the size of axis {axis}"
    fits = [ops.equal(edges[-1], size), *(ops.greater_equal(length, 0) for length in lengths)]
    valid = n.b.value(functools.reduce(ops.logical_and, fits))
    if valid.constant is not None and not valid.constant:
        raise n.b.error("uneven-split", f"{message}: {lengths} and {x.dims[axis]}")
    n.b.check(valid, message)
    if are_fixed(lengths) and len(set(lengths)) == 1 and isinstance(size, int):
        return list(n.b.values(ops.split(x, len(lengths), axis)))
    return [n.b.value(x[along(axis, slice(*pair))]) for pair in itertools.pairwise(edges)]


@converts("Split")
def _split(
    n: Node, x: Traced, split: Any = None, *, axis: int = 0, num_outputs: int | None = None
) -> Any:
    axis, count = n.axis(axis, x.rank), len(n.proto.output)
    lengths = [] if split is None else n.items(split)
    if (len(lengths) or num_outputs or count) != count:
        raise n.invalid(f"a Split into {len(lengths) or num_outputs} parts has {count} outputs")
    if lengths:
        return pieces(n, x, axis, lengths)
    if num_outputs is None:
        return n.b.values(ops.split(x, count, axis))
    size = n.b.sizes(x)[axis]
    part = (size + (count - 1)) // count
    return pieces(n, x, axis, [*[part] * (count - 1), size - part * (count - 1)])


@converts("Pad", mode=("constant", "edge", "reflect", "wrap"))
def _pad(
    n: Node, x: Traced, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant"
) -> Any:
    pads = n.items(pads)
    axes = list(range(x.rank)) if axes is None else n.items(axes)
    if len(pads) != 2 * len(axes):
        raise n.b.error("shape-mismatch", f"there are {len(pads)} pads for {len(axes)} axes")
    halves = pads[: len(axes)], pads[len(axes) :]
    pairs = list(zip(*(_for_each_axis(n, x.rank, axes, half, 0) for half in halves), strict=True))
    given = isinstance(value, Traced) and value.dims != (0,)
    fill = n.scalar(value) if given else np.array(value if n.opset < 11 and value else 0, x.element)
    if mode == "constant":
        return _cropped(n, _grown(n, x, pairs, mode, fill), pairs)
    return _grown(n, _cropped(n, x, pairs), pairs, mode, fill)


def _cropped(n: Node, x: Traced, pairs: Sequence[tuple[Any, Any]]) -> Traced:
    """Apply the widths that are negative."""
    for axis, pair in enumerate(pairs):
        if not all(n.b.dim(width).nonnegative for width in pair):
            first, last = (ops.maximum(-width, 0) for width in pair)
            end = x.shape[axis] - last
            n.b.check(first <= end, f"these pads remove more than all of axis {axis}")
            x = n.b.value(x[along(axis, slice(first, end))])
    return x


def _grown(n: Node, x: Traced, pairs: Sequence[tuple[Any, Any]], mode: str, fill: Any) -> Traced:
    """Apply the widths that are positive."""
    widths = [[n.item(n.b.value(ops.maximum(width, 0))) for width in pair] for pair in pairs]
    if all(map(are_fixed, widths)):
        return n.b.value(ops.pad(x, widths, mode, fill)) if np.any(widths) else x
    sizes = n.b.sizes(x)
    for axis, (before, after) in enumerate(widths):
        if mode == "constant":
            x = pad_axis(x, sizes, axis, before, after, fill)
        elif not are_fixed((before, after)) or before or after:
            x = ops.take(x, pad_sources(sizes[axis], before, after, mode), axis)
    return n.b.value(x)
