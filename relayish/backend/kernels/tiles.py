"""A product's innermost loop, and the product that is made for its sizes and strides."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from relayish.backend.kernels.code import Code, Int
from relayish.backend.kernels.strided import Strided, offset_of
from relayish.backend.kernels.vectors import Value
from relayish.ir import dtypes as dt

CHAINS = 8  # independent sums that keep two multiply-add units busy
TURN_BYTES = 64  # for each part, so that no two threads write to one cache line
_TALLEST = 12
_NEAR_BYTES = 16 << 10  # of a matrix that stays in the first cache, in whatever order it is read


@dataclass(frozen=True)
class Tile:
    """`height` rows of `count` vectors of C = S + A B, summed in registers."""

    dtype: str
    lanes: int
    height: int
    count: int

    def emit(
        self,
        k: Code,
        depth: Sequence[tuple[Int, Int]],
        operands: Sequence[tuple[Value, Int]],
        mask: Value | None,
        padded: bool,
    ) -> None:
        """`depth` has the sizes and strides of a row of A. `operands` are A, B, C and S, each with
        the step between its rows; S may be at 0. `mask` is for the last vector, though not of a B
        that is `padded`."""
        (a, lda), (b, ldb), (c, ldc), (s, lds) = operands
        dtype, lanes, count = self.dtype, self.lanes, self.count
        masks = [*[None] * (count - 1), mask]
        places = [(m, v) for m in range(self.height) for v in range(count)]
        sets = min(max(CHAINS // len(places), 1), 4)
        sums = [{p: k.variable(k.number(0, dtype, lanes)) for p in places} for _ in range(sets)]
        with k.when(s != 0):
            for m, v in places:
                sums[0][m, v].set(k.load(s, lds * m + v * lanes, dtype, lanes, masks[v]))
        *outer, (length, stride) = depth
        unroll = max(sets, 2 if mask is None or padded else 1)
        whole = k.number(length) - k.number(length).truncated_remainder(unroll)
        rows = k.variable(b)
        with k.nest([size for size, _ in outer]) as indices:
            first = offset_of(indices, [step for _, step in outer])
            starts = [a + (first + lda * m) * dt.of(dtype).itemsize for m in range(self.height)]

            def add(index: Value, into: int) -> None:
                row = [
                    k.load(
                        rows.get(), index * ldb + v * lanes, dtype, lanes, None if padded else at
                    )
                    for v, at in enumerate(masks)
                ]
                for m, start in enumerate(starts):
                    factor = k.load(start, index * stride, dtype).splat(lanes)
                    for v in range(count):
                        sums[into][m, v].set(factor.fma(row[v], sums[into][m, v].get()))

            with k.loop(whole, step=unroll) as index:
                for offset in range(unroll):
                    add(index + offset, offset % sets)
            if unroll > 1 and (not isinstance(length, int) or length % unroll):
                with k.loop(length, whole) as index:
                    add(index, 0)
            rows.set(rows.get() + k.number(length) * ldb * dt.of(dtype).itemsize)
        for m, v in places:
            parts = [one[m, v].get() for one in sums]
            while len(parts) > 1:
                parts = [*parts[2:], parts[0] + parts[1]]
            k.store(c, ldc * m + v * lanes, parts[0], masks[v])


def in_turn(k: Code, turn: Value, low: Value, high: Value) -> tuple[Value, Value]:
    """The first of the panels from `low` up to `high`, and the step to the next.

    The word at `turn` flips at each call, and the order with it, so that a matrix too large for the
    cache starts with the part that is still there.
    """
    turn = turn + k.number(k.part) * TURN_BYTES
    k.store(turn, 0, (backwards := k.load(turn) & 1) ^ 1)
    return (backwards != 0).select(high - 1, low), 1 - 2 * backwards


@dataclass(frozen=True)
class Tiles(Strided):
    """C = S + A B for a packed B, whose panels are `width` columns wide.

    A is the one operand. Its first `row_axes` axes count the rows, and the others run along one, so
    the windows of a convolution are read where they lie. Five more arguments are B, C, S, the step
    between S's rows, and `turn`.
    """

    row_axes: int
    columns: int
    width: int

    @property
    def arity(self) -> int:
        return super().arity + 5

    def emit(self, k: Code, *args: Value) -> None:
        sizes, ((a, strides),) = self.unpack(iter(args))
        b, c, s, lds, turn = args[-5:]
        dtype, split = self.operands[0].dtype, self.row_axes
        size, lanes = dt.of(dtype).itemsize, self.vectors.lanes(dt.of(dtype).itemsize)
        depth = list(zip(sizes[split:], strides[split:], strict=True))
        panel_bytes = math.prod(n or 0 for n in self.sizes[split:]) * self.width * size
        panels, whole = -(-self.columns // self.width), self.columns // self.width
        by_panels = split == 1 and isinstance(sizes[0], int) and sizes[0] < 2 * _TALLEST
        low, high = k.portion(panels) if by_panels else (k.number(0), k.number(panels))
        ranges: list[tuple[Int, Int]] = [(0, n) for n in sizes[:split]]
        if not by_panels and not isinstance(k.parts, int):
            ranges[0] = k.portion(sizes[0])
        first, step = low, k.number(1)
        if panels > 1 and panels * panel_bytes > _NEAR_BYTES:
            first, step = in_turn(k, turn, low, high)

        def panel(number: Value, columns: int) -> None:
            count = -(-columns // lanes)
            mask = k.first(columns % lanes, lanes) if columns % lanes else None
            with k.ranges(ranges[:-1]) as outer:
                before: Int = 0
                for index, rows in zip(outer, sizes[1:split], strict=True):
                    before = (index + before) * rows
                start = a + offset_of(outer, strides[: split - 1]) * size
                lda, column = strides[split - 1], number * self.width
                for height, row in self._rows(k, count, isinstance(lda, int), *ranges[-1]):
                    given = (s != 0).select(s + ((row + before) * lds + column) * size, 0)
                    operands = (
                        (start + row * lda * size, lda),
                        (b + number * panel_bytes, self.width),
                        (c + ((row + before) * self.columns + column) * size, self.columns),
                        (given, lds),
                    )
                    Tile(dtype, lanes, height, count).emit(k, depth, operands, mask, True)

        with k.loop(high - low) as index:
            number = first + index * step
            if whole:
                with k.when(number < whole):
                    panel(number, self.width)
            if whole < panels:
                with k.when(number == whole):
                    panel(number, self.columns % self.width)

    def _rows(
        self, k: Code, count: int, fixed_step: bool, low: Int, high: Int
    ) -> Iterator[tuple[int, Value]]:
        """Yields each height of tile, with its first row, for the body of a loop."""
        tallest = min((self.vectors.registers - count - 1) // count, _TALLEST if fixed_step else 8)
        if isinstance(low, int) and isinstance(high, int):
            tiles = -(-high // tallest)
            short, tall = divmod(high, tiles) if tiles else (0, 0)
            middle = tall * (short + 1)
            for height, start, stop in ((short + 1, 0, middle), (short, middle, high)):
                if start < stop:
                    with k.loop(stop, start, height) as row:
                        yield height, row
            return
        top = k.variable(low)
        for height in (tallest, *(h for h in (8, 4, 2, 1) if h < tallest)):
            with k.forever():
                k.leave_if((here := top.get()) + height > high)
                yield height, here
                top.set(here + height)
