"""The operations that every target has a rule for, with their shapes and their identities.

Axes count from the front. A size is a number, or a scalar tensor of either integer dtype.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from relayish.formats.exporting.graph import Shape, Size, Spec, Tensor
from relayish.formats.exporting.writer import Writer, sharpest
from relayish.ir import dtypes as dt
from relayish.ir.quantized import Quantized

Cut: TypeAlias = tuple[Size | None, Size | None, int]
"""A slice of one axis, as in Python but with a positive step."""
WHOLE: Cut = (None, None, 1)
TESTS = {
    "equal", "not_equal", "less", "less_equal", "greater", "greater_equal",
    "isnan", "isinf", "isfinite",
}  # fmt: skip


def plain(size: Any) -> Any:
    """A constant scalar as a Python number."""
    return size.value.item() if isinstance(size, Tensor) and size.value is not None else size


def known(size: Size) -> int | None:
    return None if isinstance(size := plain(size), Tensor) else int(size)


def count_of(shape: Sequence[int | None]) -> int | None:
    return None if None in shape else math.prod(n or 0 for n in shape)


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(
        next((n for n in sizes if n not in (None, 1)), None if None in sizes else 1)
        for sizes in columns
    )


def with_size(shape: Shape, axis: int, *sizes: int | None) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


class Tensors(Writer):
    def each(self, op: str, *operands: Any) -> Tensor:
        """An elementwise operator. A number takes the dtype of the tensors."""
        given = [x for x in operands[op == "where" :] if isinstance(x, Tensor)]
        dtype = given[0].dtype if given else self.target.counter
        inputs = [x if isinstance(x, Tensor) else self.constant(x, dtype) for x in operands]
        if op == "logical_not" and (made := inputs[0].source(op)):
            return made.inputs[0]
        shape = broadcast(*(x.shape for x in inputs))
        if len(shape) > 2 and (order := _shared_order(inputs, len(shape))):
            # Transposes sink, so that those around a chain of convolutions meet and cancel.
            back = np.argsort(order).tolist()
            inner = (
                self.transpose(self.raised(x, len(shape)), back) if x.rank else x for x in inputs
            )
            return self.transpose(self.each(op, *inner), order)
        return self._tensor(op, Spec(dt.BOOL if op in TESTS else dtype, shape), *inputs)

    def _tensor(self, op: str, result: Spec, *inputs: Tensor, **attrs: Any) -> Tensor:
        if count_of(result.shape) == 0:
            # Runtimes fail on many operators that have nothing to do.
            return self.constant(np.zeros([n or 0 for n in result.shape], result.dtype))
        made: Tensor = self.apply(op, result, *inputs, **attrs)
        return made

    def cast(self, x: Size, dtype: str) -> Tensor:
        if not isinstance(x, Tensor):
            return self.constant(x, dtype)
        if (
            x.dtype == dt.INT64
            and (made := x.source("astype"))
            and made.inputs[0].dtype == dt.INT32
        ):
            x = made.inputs[0]
        return (
            x if x.dtype == dtype else self._tensor("astype", Spec(dtype, x.shape), x, dtype=dtype)
        )

    def counted(self, op: str, a: Size, b: Size) -> Size:
        """Arithmetic on sizes."""
        if plain(b) == {"add": 0, "subtract": 0, "multiply": 1}.get(op):
            return a
        dtype = self.target.counter
        size: Size = plain(self.each(op, self.cast(a, dtype), self.cast(b, dtype)))
        return size

    def size(self, x: Tensor, axis: int) -> Size:
        if (size := x.shape[axis]) is not None:
            return size
        whole = self._tensor("sizes", Spec(self.target.counter, (x.rank,)), x)
        return self.take(whole, axis, 0)

    def sizes(self, x: Tensor) -> list[Size]:
        return [self.size(x, axis) for axis in range(x.rank)]

    def vector(self, sizes: Sequence[Size]) -> Tensor:
        dtype = self.target.counter
        parts = [self.expand(self.cast(size, dtype), 0) for size in sizes]
        return self.concatenate(parts, 0) if parts else self.constant([], dtype)

    def reshape(self, x: Tensor, sizes: Sequence[Size]) -> Tensor:
        sizes = tuple(map(plain, sizes))
        shape, total = list(map(known, sizes)), count_of(x.shape)
        if -1 in shape:
            rest = count_of([n for n in shape if n != -1])
            shape[shape.index(-1)] = total // rest if rest and total is not None else None
        if None not in shape:
            if tuple(shape) == x.shape:
                return x
            sizes = tuple(n or 0 for n in shape)
        elif len(sizes) == x.rank and sizes == tuple(self.sizes(x)):
            return x
        if made := x.source("reshape", "expand_dims", "squeeze"):
            return self.reshape(made.inputs[0], sizes)
        return self._tensor("reshape", Spec(x.dtype, tuple(shape)), x, sizes=sizes)

    def expand(self, x: Tensor, *axes: int) -> Tensor:
        """With new axes of size 1 at these places of the result."""
        if (made := x.source("squeeze")) and made.attrs["axis"] == axes:
            return made.inputs[0]
        shape = list(x.shape)
        for axis in axes:
            shape.insert(axis, 1)
        return self._tensor("expand_dims", Spec(x.dtype, tuple(shape)), x, axis=axes) if axes else x

    def raised(self, x: Tensor, rank: int) -> Tensor:
        return self.expand(x, *range(rank - x.rank))

    def squeeze(self, x: Tensor, *axes: int) -> Tensor:
        if (made := x.source("expand_dims")) and made.attrs["axis"] == axes:
            return made.inputs[0]
        shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
        return self._tensor("squeeze", Spec(x.dtype, shape), x, axis=axes) if axes else x

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        if made := x.source("transpose"):
            return self.transpose(made.inputs[0], [made.attrs["axes"][axis] for axis in order])
        if list(order) == sorted(order):
            return x
        shape = tuple(x.shape[axis] for axis in order)
        return self._tensor("transpose", Spec(x.dtype, shape), x, axes=tuple(order))

    def move(self, x: Tensor, source: int, destination: int) -> Tensor:
        order = list(range(x.rank))
        order.insert(destination % x.rank, order.pop(source))
        return self.transpose(x, order)

    def flip(self, x: Tensor, axis: int) -> Tensor:
        if (made := x.source("flip")) and made.attrs["axis"] == axis:
            return made.inputs[0]
        return x if x.shape[axis] in (0, 1) else self._tensor("flip", x.spec, x, axis=axis)

    def broadcast_to(self, x: Tensor, sizes: Sequence[Size]) -> Tensor:
        shape = tuple(map(known, sizes))
        if shape == x.shape and None not in shape:
            return x
        return self._tensor("broadcast_to", Spec(x.dtype, shape), x, sizes=tuple(map(plain, sizes)))

    def zeros(self, sizes: Sequence[Size], dtype: str) -> Tensor:
        return self.broadcast_to(self.constant(0, dtype), sizes)

    def arange(self, start: Size, stop: Size, step: Size = 1) -> Tensor:
        bounds = [self.cast(size, self.target.counter) for size in (start, stop, step)]
        return self._tensor("arange", Spec(self.target.counter, (None,)), *bounds)

    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        parts = [x for x in parts if x.shape[axis] != 0] or parts[:1]
        if len(parts) == 1:
            return parts[0]
        lengths = [x.shape[axis] for x in parts]
        total = None if None in lengths else sum(n or 0 for n in lengths)
        shape = with_size(sharpest(*(x.shape for x in parts)), axis, total)
        return self._tensor("concatenate", Spec(parts[0].dtype, shape), *parts, axis=axis)

    def split(self, x: Tensor, parts: int, axis: int) -> list[Tensor]:
        size = x.shape[axis]
        spec = Spec(x.dtype, with_size(x.shape, axis, size and size // parts))
        return [x] if parts == 1 else list(self.apply("split", spec, x, parts=parts, axis=axis))

    def slice(self, x: Tensor, cuts: Sequence[Cut]) -> Tensor:
        """One cut for each of the leading axes."""
        shape, kept = list(x.shape), [WHOLE] * x.rank
        for axis, cut in enumerate(cuts):
            start, stop, step = map(plain, cut)
            size, length = x.shape[axis], None
            if size is not None and not any(isinstance(end, Tensor) for end in (start, stop)):
                length = len(range(size)[start:stop:step])
            if (start or None, stop, step) != WHOLE and (length is None or length != size):
                shape[axis], kept[axis] = length, (start, stop, step)
        if all(cut == WHOLE for cut in kept):
            return x
        return self._tensor("slice", Spec(x.dtype, tuple(shape)), x, cuts=tuple(kept))

    def cut(self, x: Tensor, axis: int, start: Size | None, stop: Size | None) -> Tensor:
        return self.slice(x, [*[WHOLE] * axis, (start, stop, 1)])

    def take(self, x: Tensor, at: Size, axis: int, wraps: bool = True) -> Tensor:
        """Without `wraps`, no position is negative."""
        if not isinstance(at, Tensor):
            at = self.constant(at, self.target.counter)
        if at.value is not None and not at.rank:
            if x.shape[axis] == 1 and at.value in (0, -1):
                return self.squeeze(x, axis)
            if (made := x.source("transpose")) is not None:
                order = list(made.attrs["axes"])
                inner = order.pop(axis)
                row = self.take(made.inputs[0], at, inner)
                return self.transpose(row, [a - (a > inner) for a in order])
            made = x.source("concatenate")
            if made and made.attrs["axis"] == axis and {p.shape[axis] for p in made.inputs} == {1}:
                if -len(made.inputs) <= at.value < len(made.inputs):
                    return self.squeeze(made.inputs[int(at.value)], axis)
        if x.stored and x.stored.scale is not None and at.value is None:
            return self._looked_up(x.stored, x.name, at, axis, wraps)
        spec = Spec(x.dtype, with_size(x.shape, axis, *at.shape))
        wraps = wraps if at.value is None else bool(np.any(at.value < 0))
        return self._tensor("take", spec, x, at, axis=axis, wraps=wraps)

    def _looked_up(self, table: Quantized, name: str, at: Tensor, axis: int, wraps: bool) -> Tensor:
        """Only the rows that are read become floats."""

        def rows(part: np.ndarray, suffix: str) -> Tensor:
            whole = self.main.seen.setdefault(
                (table, suffix), self.constant(part, name=name + suffix)
            )
            if part.shape[axis] > 1 or not suffix:
                return self.cast(self.take(whole, at, axis, wraps), dt.FLOAT32)
            shape = with_size(part.shape, axis, *[1] * at.rank)
            return self.constant(part.reshape([n or 0 for n in shape]), dt.FLOAT32)

        codes = rows(table.codes, "")
        if table.zero is not None:
            codes = self.each("subtract", codes, rows(table.zero, ".zero"))
        return self.each("multiply", codes, rows(table.parts["scale"], ".scale"))

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        columns = b.shape[-1:] if b.rank > 1 else ()
        shape = (*broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns)
        if a.shape[-1] == 0 and None not in shape:
            return self.zeros([n or 0 for n in shape], a.dtype)
        return self._tensor("matmul", Spec(a.dtype, shape), a, b)

    def reduce(self, op: str, x: Tensor, axes: Sequence[int], keepdims: bool = False) -> Tensor:
        if not axes:
            return x
        sizes = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        shape = tuple(size for axis, size in enumerate(sizes) if keepdims or axis not in axes)
        return self._tensor(op, Spec(x.dtype, shape), x, axis=tuple(axes), keepdims=keepdims)


def _shared_order(inputs: Sequence[Tensor], rank: int) -> tuple[int, ...] | None:
    """The transpose that made every operand which is not a constant or a scalar."""
    made = [x.source("transpose") for x in inputs if x.rank and x.value is None]
    orders = {source.attrs["axes"] if source else () for source in made}
    return order if len(orders) == 1 and len(order := orders.pop()) == rank else None


def is_zero(x: Tensor) -> bool:
    """Whether every element is known to be 0."""
    reshapes = ("broadcast_to", "reshape", "expand_dims", "squeeze", "transpose")
    while made := x.source(*reshapes, "slice", "split", "take"):
        x = made.inputs[0]
    return x.value is not None and not x.value.any()
