"""`fake_quantize`, as the bytes that a product of integers reads."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from relayish.backend.kernels.code import Code, Int
from relayish.backend.kernels.strided import Strided, offset_of
from relayish.backend.kernels.vectors import Value
from relayish.ir import dtypes as dt
from relayish.ops.quantization import LEAST_SCALE, PER_STEP, STEPS

ROW_SCALE, ROW_ZERO, ROW_SUM = -4, -3, -2
"""The 32-bit words before a row's bytes. The sum is that of its codes less their zero point."""
HEADER = 16
_SLACK = 16  # whole vectors are stored, so a row has room past its end
_ROUNDER = 1.5 * 2**23  # adding it leaves a whole number in the low bits
_SHORT = 8  # vectors
_SIGN = -(2**31)


def row_words(depth: int) -> int:
    return -(-(HEADER + depth + _SLACK) // 16) * 4


@dataclass(frozen=True)
class Round(Strided):
    """The one operand's first `row_axes` axes count its rows, and the others run along one.

    One more argument is the place of the first row's bytes. With a `grid`, two more are its scale
    and its zero point; "unit" says that the scale is 1. A row with an infinity gets the scale
    infinity and the codes -1, 0 and 1, and one with a NaN the scale NaN.
    """

    row_axes: int
    signed: bool
    grid: str | None
    sums: bool
    """Whether any matrix has zero points, which need each row's sum."""

    @property
    def arity(self) -> int:
        return super().arity + 1 + 2 * bool(self.grid)

    def emit(self, k: Code, *args: Value) -> None:
        sizes, ((address, strides),) = self.unpack(given := iter(args))
        out, split = next(given), self.row_axes
        grid = [word.from_word(dt.FLOAT32) for word in given]
        words = row_words(math.prod(size or 0 for size in self.sizes[split:]))
        with k.nest(sizes[:split], shared=True) as outer:
            number: Int = 0
            for index, size in zip(outer, sizes, strict=False):
                number = index + k.number(size) * number
            start = address + offset_of(outer, strides[:split]) * 4
            row = _Row(self, k, start, sizes[split:], strides[split:], out + number * words * 4)
            row.on_grid(*grid) if grid else row.on_its_own()


@dataclass
class _Row:
    kernel: Round
    k: Code
    start: Value
    sizes: Sequence[Int]
    strides: Sequence[Int]
    out: Value

    @property
    def lanes(self) -> int:
        return self.kernel.vectors.lanes(4)

    def vectors(self) -> Iterator[tuple[Value, Value]]:
        """Yields a place in the row and the numbers there, with zeros past the end of a run."""
        k, (*runs, length), (*steps, stride) = self.k, self.sizes, self.strides
        done = k.variable(0)
        with k.nest(runs) as outer:
            for at, mask in self.chunks(length):
                offset = offset_of([*outer, at], [*steps, stride])
                yield (
                    done.get() + at,
                    k.load(self.start, offset, dt.FLOAT32, self.lanes, mask, stride),
                )
            done.set(done.get() + length)

    def chunks(self, length: Int) -> Iterator[tuple[Value, Value | None]]:
        """A short run is written out, since its loop would cost as much as its work."""
        k, lanes = self.k, self.lanes
        if not isinstance(length, int) or length > _SHORT * lanes:
            yield from k.chunks(length, lanes)
            return
        for at in range(0, length, lanes):
            yield k.number(at), k.first(length - at, lanes) if at + lanes > length else None

    def write(self, steps: Callable[[Value], Value], scale: Value, zero: Value) -> None:
        """`steps` gives what is to be rounded, within the codes' range."""
        k = self.k
        offset = zero.astype(dt.INT32) - 128 * self.kernel.signed
        total = k.variable(k.number(0, dt.INT32, self.lanes))
        # Bytes that only fill the last group meet weights of 0, but should not be left unwritten.
        k.store(self.out + math.prod(self.sizes), 0, k.number(0, dt.INT32))
        for at, x in self.vectors():
            codes = (steps(x) + _ROUNDER).view(dt.INT32) - x.of(_ROUNDER).view(dt.INT32)
            total.set(total.get() + codes)
            k.store(self.out, at, (codes + offset).astype(dt.INT8))
        k.store(self.out, ROW_SCALE, scale)
        k.store(self.out, ROW_ZERO, offset)
        if self.kernel.sums:
            k.store(self.out, ROW_SUM, total.get().fold(Value.__add__))

    def on_grid(self, scale: Value, zero: Value) -> None:
        unordered = self.k.variable(self.k.number(0, dt.BOOL, self.lanes))

        def steps(x: Value) -> Value:
            x = x if self.kernel.grid == "unit" else x / scale
            unordered.set(unordered.get() | (x != x))
            return x.clamp(-zero, STEPS - zero)

        self.write(steps, scale, zero)
        with self.k.when(unordered.get().any() | (scale == math.inf), False):
            self.k.store(self.out, ROW_SCALE, scale.of(math.nan))

    def on_its_own(self) -> None:
        """As an integer, a float keeps its order among those of its sign, and NaN is largest."""
        k = self.k
        ends = [k.variable(k.number(0, dt.INT32, self.lanes)) for _ in range(2)]
        for _, x in self.vectors():
            for end, bits in zip(ends, (x.view(dt.INT32), x.view(dt.INT32) ^ _SIGN), strict=True):
                end.set(end.get().maximum(bits))
        above, below = (end.get().fold(Value.maximum).view(dt.FLOAT32) for end in ends)
        scale = above * float(PER_STEP) + below * float(PER_STEP)
        with k.either(scale < math.inf) as (finite, otherwise):
            with finite:
                least = scale.maximum(float(LEAST_SCALE))
                zero = (below * (inverse := 1 / least)).rint()
                self.write(lambda x: (x * inverse).clamp(None, STEPS - zero), least, zero)
            with otherwise:
                one = scale.of(1)
                self.write(lambda x: (abs(x) == math.inf).select(x.clamp(-1, 1), 0), scale, one)
