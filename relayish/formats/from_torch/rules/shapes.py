"""Functions that rearrange, cut and join tensors.

A rule for a view is used again on positions, to write through it, so it must suit any dtype.
"""

from __future__ import annotations

import itertools
from typing import Any

from relayish import ops
from relayish.formats.from_torch.aliases import count
from relayish.formats.from_torch.rules.call import Call, Operand, listed, rule
from relayish.formats.importing import Traced
from relayish.ir import dtypes as dt
from relayish.ops.padding import pad_axis
from relayish.ops.view import along


@rule("view reshape _unsafe_view")
def _reshape(c: Call, x: Operand, *sizes: Any, size: Any = None, shape: Any = None) -> Any:
    if c.result.dtype != x.example.dtype:
        raise c.refuse("with a dtype")
    return ops.reshape(x, [c.number(n) for n in listed(sizes, size or shape)])


rule("view_as reshape_as")(lambda c, x, other: ops.reshape(x, c.b.sizes(other)))


@rule("flatten ravel")
def _flatten(c: Call, x: Traced, start_dim: int = 0, end_dim: int = -1) -> Any:
    sizes = c.b.sizes(x) or [1]
    start, end = start_dim % len(sizes), end_dim % len(sizes) + 1
    return ops.reshape(x, [*sizes[:start], count(sizes[start:end]), *sizes[end:]])


@rule("unflatten", whole=True)
def _unflatten(c: Call, x: Traced, dim: int, sizes: Any) -> Any:
    own, dim = c.b.sizes(x), dim % x.rank
    return ops.reshape(x, [*own[:dim], *map(c.number, sizes), *own[dim + 1 :]])


@rule("squeeze")
def _squeeze(c: Call, x: Operand, *dims: Any, dim: Any = None) -> Any:
    """The rank must be fixed, so each axis goes or stays as it does in the example."""
    named = listed(dims, dim)
    if not named and (dims or dim is not None):
        return x
    axes = [axis % x.rank for axis in named or range(x.rank)] if x.rank else []
    for axis in axes:
        if isinstance(size := c.size(x, axis), Traced):
            goes = x.example_shape[axis] == 1
            message = (
                f"tracing fixed the rank here: the example's size on axis {axis} is "
                f"{'1' if goes else 'not 1'}, and `squeeze` would treat this input otherwise"
            )
            advice = "" if named else "; name the axis to squeeze"
            if not (named and goes):
                c.b.check(size == 1 if goes else size != 1, message + advice)
    gone = [axis for axis in axes if x.example_shape[axis] == 1]
    if named or all(x.dims[axis] == 1 for axis in gone):
        return ops.squeeze(x, tuple(gone)) if gone else x
    return x[tuple(0 if axis in gone else slice(None) for axis in range(x.rank))]


rule("unsqueeze")(lambda c, x, dim: ops.expand_dims(x, dim))
rule("transpose swapaxes swapdims")(lambda c, x, dim0, dim1: ops.swapaxes(x, dim0, dim1))
rule("t T")(lambda c, x: ops.transpose(x))
rule("mT mH adjoint")(lambda c, x: ops.swapaxes(x, -1, -2))
rule("permute")(lambda c, x, *axes, dims=None: ops.transpose(x, listed(axes, dims)))
rule("flip")(lambda c, x, *axes, dims=None: ops.flip(x, tuple(listed(axes, dims))))
rule("flipud")(lambda c, x: ops.flip(x, 0))
rule("fliplr")(lambda c, x: ops.flip(x, 1))


@rule("movedim moveaxis")
def _movedim(c: Call, x: Traced, source: Any, destination: Any) -> Any:
    pairs = zip(listed([destination]), listed([source]), strict=True)
    moved = {to % x.rank: axis % x.rank for to, axis in pairs}
    rest = (axis for axis in range(x.rank) if axis not in moved.values())
    return ops.transpose(x, [moved[i] if i in moved else next(rest) for i in range(x.rank)])


@rule("expand broadcast_to")
def _expand(c: Call, x: Traced, *sizes: Any, size: Any = None) -> Any:
    wanted = [c.number(n) for n in listed(sizes, size)]
    for axis in range(-x.rank, 0):
        if isinstance(wanted[axis], int) and wanted[axis] == -1:
            wanted[axis] = c.size(x, axis)
    return ops.broadcast_to(c.fitted(x, wanted), wanted)


rule("expand_as")(lambda c, x, other: _expand(c, x, c.b.sizes(other)))


@rule("broadcast_tensors", whole=True)
def _broadcast_tensors(c: Call, *tensors: Any) -> Any:
    aligned = c.aligned(*listed(tensors))
    sizes = c.b.sizes(c.b.value(sum(c.cast(x, dt.FLOAT32) for x in aligned)))
    return [ops.broadcast_to(x, sizes) for x in aligned]


@rule("meshgrid", whole=True)
def _meshgrid(c: Call, *tensors: Any, indexing: str | None = None) -> Any:
    vectors = [c.b.value(ops.ravel(x)) for x in listed(tensors)]
    axes = list(range(len(vectors)))
    axes[:2] = axes[1::-1] if indexing == "xy" else axes[:2]
    sizes = [c.size(vectors[axis], 0) for axis in axes]
    pairs = zip(vectors, axes, strict=True)
    return [ops.broadcast_to(x[(..., *[None] * (len(axes) - 1 - a))], sizes) for x, a in pairs]


@rule("diagonal")
def _diagonal(c: Call, x: Traced, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    x = c.b.value(_movedim(c, x, (dim1, dim2), (-2, -1)))
    *others, rows, columns = c.b.sizes(x)
    top, left = max(-offset, 0), max(offset, 0)
    at = ops.arange(ops.minimum(rows - top, columns - left)) * (columns + 1) + top * columns + left
    return ops.take(ops.reshape(x, [*others, rows * columns]), at, -1)


@rule("pixel_shuffle")
def _pixel_shuffle(c: Call, x: Traced, upscale_factor: int) -> Any:
    (*batch, channels, height, width), n = c.b.sizes(x), upscale_factor
    cells = ops.reshape(x, [count(batch), channels // (n * n), n, n, height, width])
    sizes = [*batch, channels // (n * n), height * n, width * n]
    return ops.reshape(ops.transpose(cells, (0, 1, 4, 2, 5, 3)), sizes)


@rule("repeat tile")
def _repeat(c: Call, x: Traced, *counts: Any, repeats: Any = None, dims: Any = None) -> Any:
    times = [c.number(n) for n in listed(counts, repeats or dims)]
    times = [1] * (x.rank - len(times)) + times
    if len(times) > x.rank:
        x = c.b.value(ops.expand_dims(x, tuple(range(len(times) - x.rank))))
    for axis, n in enumerate(times):
        x = _repeated(c, x, axis, n, each=False)
    return x


def _repeated(c: Call, x: Traced, axis: int, times: Any, each: bool) -> Traced:
    if isinstance(times, int) and times == 1:
        return x
    sizes = c.b.sizes(x)
    before, after = sizes[:axis], sizes[axis + 1 :]
    if x.dims[axis] == 1:
        return c.b.value(ops.broadcast_to(x, [*before, times, *after]))
    both = [sizes[axis], times] if each else [times, sizes[axis]]
    wide = ops.broadcast_to(ops.expand_dims(x, axis + each), [*before, *both, *after])
    return c.b.value(ops.reshape(wide, [*before, sizes[axis] * times, *after]))


@rule("repeat_interleave")
def repeat_interleave(
    c: Call, x: Traced, repeats: Any, dim: int | None = None, *, output_size: Any = None
) -> Any:
    x, axis = (c.b.value(ops.ravel(x)), 0) if dim is None else (x, dim % x.rank)
    if not isinstance(repeats, Traced) or not repeats.rank or repeats.dims[0] == 1:
        return _repeated(c, x, axis, c.number(repeats), each=True)
    ends = ops.cumsum(ops.broadcast_to(c.cast(repeats, dt.INT64), [c.size(x, axis)]), 0)
    return ops.take(x, ops.sum(ops.arange(ops.sum(repeats))[:, None] >= ends, 1), axis)


@rule("cat concat concatenate")
def _cat(c: Call, tensors: Any, dim: int = 0) -> Any:
    # torch lets an empty vector join tensors of any rank.
    parts = [x for x in tensors if x.rank == c.result.dim()]
    return ops.concatenate([c.cast(x) for x in parts], dim)


rule("stack")(lambda c, tensors, dim=0: ops.stack([c.cast(x) for x in tensors], dim))
rule("hstack")(lambda c, tensors: _cat(c, tensors, min(c.result.dim() - 1, 1)))


@rule("vstack")
def _vstack(c: Call, tensors: Any) -> Any:
    return ops.concatenate([c.cast(x) if x.rank > 1 else c.cast(x)[None] for x in tensors])


@rule("select")
def _select(c: Call, x: Traced, dim: int, index: Any) -> Any:
    return x[along(dim, c.number(index))]


@rule("narrow")
def _narrow(c: Call, x: Traced, dim: int, start: Any, length: Any) -> Any:
    sizes, length = c.b.sizes(x), c.number(length)
    sizes[dim] = length
    # The reshape fails where a slice would be cut short.
    return ops.reshape(
        x[along(dim, slice(c.number(start), None))][along(dim, slice(length))], sizes
    )


@rule("unbind")
def _unbind(c: Call, x: Operand, dim: int = 0) -> Any:
    return [x[along(dim, i)] for i in range(c.fixed_size(x, dim))]


@rule("split split_with_sizes unsafe_split")
def _split(c: Call, x: Operand, split_size: Any, dim: int = 0) -> Any:
    size, pieces = c.size(x, dim), len(c.result)
    if isinstance(split_size, tuple | list):
        *edges, total = itertools.accumulate(map(c.number, split_size))
        c.b.check(ops.equal(total, size), "the sizes of this split do not add up to its axis")
        return ops.split(x, edges, dim)
    width = c.number(split_size)
    if isinstance(size, int) and isinstance(width, int) and size == width * pieces:
        return list(ops.split(x, pieces, dim))
    if c.b.value(ops.equal((size + width - 1) // width, pieces)).constant is None:
        c.tracer.guards.needed()
    message = f"tracing fixed the number of pieces here at {pieces}, and this length gives another"
    c.b.check(ops.equal((size + width - 1) // width, pieces), message)
    return ops.split(x, [width * i for i in range(1, pieces)], dim)


@rule("chunk unsafe_chunk")
def _chunk(c: Call, x: Operand, chunks: Any, dim: int = 0) -> Any:
    return _split(c, x, c.b.value((c.size(x, dim) + c.number(chunks) - 1) // chunks), dim)


@rule("tensor_split")
def _tensor_split(c: Call, x: Operand, sections: Any, dim: int = 0) -> Any:
    if isinstance(sections, tuple | list):
        return ops.split(x, list(map(c.number, sections)), dim)
    size, n = c.size(x, dim), len(c.result)
    c.fixed(sections)
    return ops.split(x, [size // n * i + ops.minimum(size % n, i) for i in range(1, n)], dim)


@rule("roll")
def _roll(c: Call, x: Traced, shifts: Any, dims: Any = None) -> Any:
    if dims is None or not listed([dims]):
        return ops.reshape(_roll(c, c.b.value(ops.ravel(x)), shifts, 0), c.b.sizes(x))
    for shift, axis in zip(listed([shifts]), listed([dims]), strict=True):
        size = c.size(x, axis)
        x = c.b.value(ops.take(x, (ops.arange(size) - c.number(shift)) % size, axis))
    return x


@rule("unfold")
def _unfold(c: Call, x: Traced, dimension: int, size: Any, step: Any) -> Any:
    axis = dimension % x.rank
    windows = ops.sliding_window_view(x, c.fixed(size), axis)
    return windows[along(axis, slice(None, None, c.fixed(step)))]


_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@rule("pad")
def _pad(c: Call, x: Traced, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    """`pad` has a pair for each axis, from the last. A negative width cuts."""
    widths = [c.number(n) for n in pad] if mode == "constant" else list(c.fixed(pad))
    fill = c.cast(0 if value is None else value)
    pairs = [(0, 0)] * (x.rank - len(widths) // 2)
    pairs += list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    if all(isinstance(n, int) for n in widths):
        cuts = [slice(-a if a < 0 else None, b if b < 0 else None) for a, b in pairs]
        x = x[tuple(cuts)] if min(widths, default=0) < 0 else x
        grown = [(max(a, 0), max(b, 0)) for a, b in pairs]
        return ops.pad(x, grown, _PAD_MODES[mode], fill)
    for axis, (before, after) in enumerate(pairs):
        if isinstance(before, int) and isinstance(after, int) and not before and not after:
            continue
        sizes = c.b.sizes(x)
        length, start = sizes[axis] + before + after, ops.maximum(-before, 0)
        x = pad_axis(x, sizes, axis, ops.maximum(before, 0), ops.maximum(after, 0), fill)
        x = c.b.value(ops.take(x, ops.arange(length) + start, axis))
    return x


rule("constant_pad_nd")(lambda c, x, pad, value=0: _pad(c, x, pad, "constant", value))


@rule("pad_sequence")
def _pad_sequence(
    c: Call, sequences: Any, batch_first: bool = False, padding_value: Any = 0.0,
    padding_side: str = "right",
) -> Any:  # fmt: skip
    longest = c.size(sequences[0], 0)
    for x in sequences[1:]:
        longest = c.b.value(ops.maximum(longest, c.size(x, 0)))
    rows = []
    for x in sequences:
        sizes = c.b.sizes(x)
        gap = longest - sizes[0]
        before, after = (gap, 0) if padding_side == "left" else (0, gap)
        rows.append(pad_axis(x, sizes, 0, before, after, c.cast(padding_value)))
    return ops.stack(rows, 0 if batch_first else 1)
