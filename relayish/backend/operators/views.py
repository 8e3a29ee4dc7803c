"""Operators that only compute a new address, shape and strides."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from relayish.backend import layout
from relayish.backend import words as w
from relayish.backend.builder import Builder
from relayish.backend.layout import Held, Tensor
from relayish.backend.operators.use import Use, lowers, stretch
from relayish.backend.words import WS, Word
from relayish.ops import indexing, structure, view
from relayish.ops.record import SIZES_DIFFER

_READ_IN_PLACE = ("matmul", "matmul_add", "fake_quantize")


def viewed(x: Tensor, offset: Word, axes: Sequence[tuple[Word, Word]]) -> Tensor:
    """`axes` are sizes with their strides."""
    shape, strides = (tuple(axis[part] for axis in axes) for part in (0, 1))
    return Tensor(x.dtype, x.owner, w.add(x.address, w.scale(offset, x.itemsize)), shape, strides)


def axes_of(x: Tensor) -> list[tuple[Word, Word]]:
    return list(zip(x.shape, x.strides, strict=True))


def merged(axes: Sequence[tuple[Word, Word]]) -> list[tuple[Word, Word]]:
    """The same walk through memory, in as few axes as the strides allow."""
    found: list[tuple[Word, Word]] = []
    for size, stride in axes:
        forward = not isinstance(stride, int) or stride >= 0
        if found and size != 1 and forward and found[-1][1] == w.times(size, stride):
            found[-1] = (w.times(found[-1][0], size), stride)
        elif size != 1:
            found.append((size, stride))
    return found


def position(b: Builder, index: Word, size: Word, message: str = indexing.OUT_OF_RANGE) -> Word:
    if isinstance(index, int) and isinstance(size, int) and -size <= index < size:
        return index % size
    return b.let(w.apply("position", WS, b.site("index-out-of-range", message), index, size))


def _slice(b: Builder, key: slice, size: Word) -> tuple[Word, Word]:
    """The first position and the length."""
    step, low = key.step, 0 if key.step > 0 else -1

    def bound(given: Word | None, default: Word) -> Word:
        if given is None:
            return default
        if isinstance(given, int) and isinstance(size, int):
            return min(max(given + size if given < 0 else given, low), size + low)
        return b.let(w.apply("bound", given, size, low), pure=True)

    ends = (0, size) if step > 0 else (w.add(size, -1), -1)
    start, stop = bound(key.start, ends[0]), bound(key.stop, ends[1])
    whole = key.start is None and key.stop is None
    gap = (
        size
        if whole
        else w.most(w.subtract(stop, start) if step > 0 else w.subtract(start, stop), 0)
    )
    return start, w.quotient(w.add(gap, abs(step) - 1), abs(step))


def index(b: Builder, x: Tensor, key: Sequence[object]) -> Held:
    offset: Word = 0
    axes: list[tuple[Word, Word]] = []
    source = iter(axes_of(x))
    for item in key:
        if item is None:
            axes.append((1, 0))
            continue
        size, stride = next(source)
        if isinstance(item, slice):
            start, length = _slice(b, item, size)
            axes.append((length, w.scale(stride, item.step) if length != 1 else 0))
        else:
            start = position(b, item, size)  # type: ignore[arg-type]
        offset = w.add(offset, w.scale(start, stride))
    return b.result(viewed(x, offset, axes))


@lowers("transpose")
def _transpose(use: Use) -> Held:
    x = use.tensor(0)
    order = view.permutation("transpose", len(x.shape), use.expr.attrs)
    return use.b.result(viewed(x, 0, [axes_of(x)[axis] for axis in order]))


def _sizes(use: Use, lowest: int) -> list[Word]:
    given = use.value(1)
    sizes = list(given) if isinstance(given, tuple) else [given]
    for size in (size for size in sizes if not use.b.is_size(size)):
        use.b.check(w.compare(size, ">=", lowest), "shape-mismatch", view.NEGATIVE_SIZE, size)
    return [max(size, lowest) if isinstance(size, int) else size for size in sizes]


@lowers("reshape")
def _reshape(use: Use) -> Held:
    b, x, sizes = use.b, use.tensor(0), _sizes(use, -1)
    total = w.times(*x.shape)
    # A size that only the running program knows may turn out to be the -1.
    unsure = [not isinstance(s, int) and not b.is_size(s) for s in sizes]
    magnitudes = [
        b.let(w.apply("abs", s), pure=True) if open_ else abs(s) if isinstance(s, int) else s
        for s, open_ in zip(sizes, unsure, strict=True)
    ]
    known = w.times(*magnitudes)
    rest = b.short(w.quotient(total, known))
    count: Word = sizes.count(-1)
    shape = [rest if size == -1 else size for size in sizes]
    for axis in (axis for axis, open_ in enumerate(unsure) if open_):
        count = w.add(count, is_rest := w.compare(sizes[axis], "<", 0))
        shape[axis] = b.let(w.pick(is_rest, rest, sizes[axis]), pure=True)
    one_rest = w.both(w.compare(count, "==", 1), w.compare(known, "!=", 0))
    determined = w.either(w.compare(count, "==", 0), one_rest)
    fits = w.both(w.compare(w.times(*shape), "==", total), determined)
    b.check(fits, "shape-mismatch", view.RESHAPE, total)
    if not x.is_dense and (strides := _restrided(x, shape)) is not None:
        return b.result(Tensor(x.dtype, x.owner, x.address, tuple(shape), strides))
    if not x.is_dense and b.only_reader.get(use.expr) in _READ_IN_PLACE:
        return replace(layout.dense(x.dtype, x.owner, x.address, shape), folded=x)
    x = b.dense(x)
    return b.result(layout.dense(x.dtype, x.owner, x.address, shape))


def _restrided(x: Tensor, shape: Sequence[Word]) -> tuple[Word, ...] | None:
    """The strides of a reshape that only splits the axes of `x` that cannot be merged."""
    runs, strides = merged(axes_of(x)), list[Word]()
    inner: Word = 1
    for size in reversed(shape):
        if size != 1 and not runs:
            return None
        strides.append(w.scale(inner, runs[-1][1]) if size != 1 else 0)
        inner = w.times(inner, size)
        if size != 1 and inner == runs[-1][0]:
            inner = 1
            runs.pop()
    return None if runs else tuple(strides[::-1])


@lowers("broadcast_to")
def _broadcast_to(use: Use) -> Held:
    return use.b.result(stretch(use.b, use.tensor(0), use.type(0).shape, _sizes(use, 0)))


@lowers("stretch")
def _stretch(use: Use) -> Held:
    b, axes, (size,) = use.b, axes_of(x := use.tensor(0)), _sizes(use, 0)
    own, stride = axes[use.axis()]
    if own == size:
        return x
    repeats = w.compare(own, "==", 1)
    fits = w.either(repeats, w.compare(own, "==", size))
    b.check(fits, "shape-mismatch", SIZES_DIFFER, own, size)
    axes[use.axis()] = (size, w.pick(repeats, 0, stride))
    return viewed(x, 0, axes)


@lowers("split")
def _split(use: Use) -> Held:
    x, axis, count = use.tensor(0), use.axis(), use.expr.attrs["indices_or_sections"]
    axes = axes_of(x)
    size, stride = axes[axis]
    even = w.compare(w.remainder(size, count), "==", 0)
    use.b.check(even, "uneven-split", view.UNEVEN, size, count)
    axes[axis] = (part := w.quotient(size, count), stride)
    return tuple(viewed(x, w.scale(w.scale(part, i), stride), axes) for i in range(count))


@lowers("sliding_window_view")
def _windows(use: Use) -> Held:
    x, axis, width = use.tensor(0), use.axis(), use.expr.attrs["window_shape"]
    axes = axes_of(x)
    size, stride = axes[axis]
    use.b.check(w.compare(size, ">=", width), "shape-mismatch", view.SHORT_AXIS, width, size)
    axes[axis] = (
        w.most(w.add(size, 1 - width), 0) if isinstance(size, int) else w.add(size, 1 - width),
        stride,
    )
    return viewed(x, 0, [*axes, (width, stride)])


@lowers("shape")
def _shape(use: Use) -> Held:
    return getattr(use.value(0), "shape", ())


def chunk_length(rows: int, shape: Sequence[Word]) -> Word:
    """`ops.structure.chunk_length`, on words."""
    return w.least(
        w.most(w.quotient(rows, w.most(w.times(*shape[:-1]), 1)), 1), structure.MOST_AHEAD
    )


@lowers("rows_ahead")
def _rows_ahead(use: Use) -> Held:
    b, x, attrs = use.b, use.tensor(0), use.expr.attrs
    axes = axes_of(x)
    size, stride = axes.pop(use.axis())
    start = position(b, use.value(1), size)
    left = b.short(_slice(b, slice(start, None, attrs["step"]), size)[1])
    count = w.least(left, b.short(chunk_length(attrs["rows"], [size for size, _ in axes])))
    return viewed(x, w.scale(start, stride), [(count, w.scale(stride, attrs["step"])), *axes])


def narrowed(x: Tensor, axis: int, start: Word, length: Word) -> Tensor:
    shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
    return replace(viewed(x, w.scale(start, x.strides[axis]), axes_of(x)), shape=shape)
