"""Operators that run along an axis, or read and write at computed positions."""

from __future__ import annotations

from collections.abc import Sequence

from relayish.backend import layout
from relayish.backend import words as w
from relayish.backend.builder import strided
from relayish.backend.kernels import axis as along
from relayish.backend.kernels import heap
from relayish.backend.kernels.kernel import Kernel
from relayish.backend.kernels.strided import Indexed
from relayish.backend.layout import Held, Tensor
from relayish.backend.operators import views
from relayish.backend.operators.use import Use, lowers, stretch
from relayish.backend.operators.views import axes_of, viewed
from relayish.backend.words import WS, Word
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ops import create, indexing, reduction, selection
from relayish.ops.record import normal_axes

_SHORT_AXIS = 16


def _along(
    use: Use, kernel: Kernel, x: Tensor, first: int, last: int, shape: Sequence[Word], *more: Word
) -> Held:
    """Run a kernel whose middle axis is `x`'s axes from `first` up to `last`."""
    assert isinstance(use.result, ty.TensorType)
    b, out = use.b, use.b.empty(use.result.element, shape)
    sizes = (w.times(*part) for part in (x.shape[:first], x.shape[first:last], x.shape[last:]))
    b.do(b.call(kernel, *sizes, x.address, out.address, *more), [x.owner, out.owner])
    return b.result(out)


@lowers("sum", "prod", "max", "min", "any", "all", "argmax", "argmin", "max_or_lowest")
def _reduce(use: Use) -> Held:
    b, x, op = use.b, use.tensor(0), use.expr.op
    axes = sorted(normal_axes(use.expr.attrs["axis"], len(x.shape)))
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    length = w.times(*(x.shape[axis] for axis in axes))
    if op.endswith(("max", "min")):
        b.check(w.compare(length, ">", 0), "empty", reduction.EMPTY.format(op))
    keeps = use.expr.attrs.get("keepdims", True)
    shape = [
        1 if axis in axes else size for axis, size in enumerate(x.shape) if keeps or axis in kept
    ]
    first = axes[0] if axes else 0
    if not x.is_dense or axes != list(range(first, first + len(axes))):
        # A copy is needed anyway. Few elements to a result go first, so that vectors run across.
        leading = isinstance(length, int) and length < _SHORT_AXIS
        order, first = (axes + kept, 0) if leading else (kept + axes, len(kept))
        x = b.dense(viewed(x, 0, [axes_of(x)[axis] for axis in order]))
    last = first + len(axes)
    kernel = along.Reduce(
        x.dtype, op.removesuffix("_or_lowest"), w.times(*x.shape[last:]) == 1, b.unit.vectors
    )
    return _along(use, kernel, x, first, last, shape)


@lowers("cumsum")
def _cumsum(use: Use) -> Held:
    x, axis = use.b.dense(use.tensor(0)), use.axis()
    return _along(use, along.CumulativeSum(x.dtype), x, axis, axis + 1, x.shape)


@lowers("argsort", "top_k_indices")
def _argsort(use: Use) -> Held:
    x, axis, attrs = use.b.dense(use.tensor(0)), use.axis(), use.expr.attrs
    count = x.shape[axis]
    if use.expr.op == "top_k_indices":
        count = use.value(1)
        fits = w.both(w.compare(0, "<=", count), w.compare(count, "<=", x.shape[axis]))
        use.b.check(fits, "shape-mismatch", selection.BAD_COUNT, count, x.shape[axis])
    kernel = along.Argsort(x.dtype, attrs.get("descending") or attrs.get("largest", False))
    shape = (*x.shape[:axis], w.most(count, 0), *x.shape[axis + 1 :])
    return _along(use, kernel, x, axis, axis + 1, shape, count)


@lowers("arange")
def _arange(use: Use) -> Held:
    b, dtype = use.b, use.type(0).element
    start, stop, step = map(use.value, range(3))
    counted = b.call(along.Arange(dtype, True), start, step, stop, 0)
    count = b.let(w.apply("need", WS, b.site("arithmetic", create.ZERO_STEP), counted))
    out = b.empty(dtype, (count,))
    b.do(b.call(along.Arange(dtype, False), start, step, count, out.address), [out.owner])
    return out


@lowers("take", "take_along_axis", "scatter", "put_along_axis")
def _indexed(use: Use) -> Held:
    b, axis, op, dtype = use.b, use.axis(), use.expr.op, use.type(0).element
    stored, mode = ir.quantized_of(use.expr.args[0]), use.expr.attrs.get("mode", "read")
    x = b.constant(stored.codes) if stored else use.tensor(0)
    if op == "take" and not use.type(1).rank:
        key = [use.value(1) if i == axis else slice(None, None, 1) for i in range(len(x.shape))]
        return b.converted(views.index(b, x, key), dtype)
    positions = use.tensor(1)
    if mode != "read":
        x = b.dense(x)
        size = w.times(*x.shape, x.itemsize)
        owner = b.new(b.call(heap.writable, WS, x.owner, x.address, size), takes=[x.owner])
        x = layout.dense(x.dtype, owner, w.add(owner, heap.HEADER), x.shape)
    before, after = axes_of(x)[:axis], axes_of(x)[axis + 1 :]
    middle = positions.shape[axis : axis + 1] if "along" in op else positions.shape
    table = viewed(x, 0, [*before, *((size, 0) for size in middle), *after])
    if "along" in op:
        positions = stretch(b, positions, use.type(1).shape, table.shape)
    else:
        still = [[(size, 0) for size, _ in axes] for axes in (before, after)]
        positions = viewed(positions, 0, [*still[0], *axes_of(positions), *still[1]])
    if mode == "read":
        values = b.empty(dtype, table.shape)
    else:
        values = stretch(b, use.tensor(2), use.type(2).shape, table.shape)
    sizes, operands, args = strided(table.shape, [positions, table, values])
    call = b.call(Indexed(b.unit.vectors, sizes, operands, mode), *args, WS, *axes_of(x)[axis])
    failed = b.let(call, [positions.owner, x.owner, values.owner])
    culprit = w.apply("load", WS, heap.FAULT_A)
    b.check(
        w.compare(failed, "==", 0),
        "index-out-of-range",
        indexing.OUT_OF_RANGE,
        culprit,
        x.shape[axis],
    )
    return values if mode == "read" else x
