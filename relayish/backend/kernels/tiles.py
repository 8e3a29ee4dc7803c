"""A product's innermost loop, and the product that is made for its sizes and strides."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from relayish.backend.kernels.code import Code, Int
from relayish.backend.kernels.strided import Strided, offset_of
from relayish.backend.kernels.vectors import Value
from relayish.ir import dtypes as dt

CHAINS = 8  # independent sums that keep two multiply-add units busy
TURN_BYTES = 64  # for each part, so that no two threads write to one cache line
_TALLEST = 12
_NEAR_BYTES = 16 << 10  # of a matrix that stays in the first cache, in whatever order it is read


@dataclass(frozen=True)
class Arithmetic:
    """How a tile multiplies and adds. `dtype` is that of A and of the sums.

    Here B and C have it too. `kernels.narrow` has the ways for a B of fewer bits.
    """

    dtype: str
    adds_last: ClassVar[bool] = False
    """Whether S is added to the `finished` sums. If not, it is where they start."""

    @property
    def matrix(self) -> str:
        """The dtype of B."""
        return self.dtype

    @property
    def header(self) -> int:
        """The bytes of a panel that come before its rows."""
        return 0

    @property
    def spare(self) -> int:
        """The registers that a multiply-add needs for itself."""
        return 0

    @property
    def written_out(self) -> int:
        """Up to this depth, a product of one row is quicker with no loop."""
        return 0

    def widened(self, k: Code, row: Value, panel: Value, column: int) -> Value:
        return row

    def multiply_add(self, factor: Value, row: Value, total: Value) -> Value:
        return factor.fma(row, total)

    def finished(self, k: Code, total: Value, row: Value, panel: Value, column: int) -> Value:
        """`row` is the address of that row of A."""
        return total


@dataclass(frozen=True)
class Tile:
    """`height` rows of `count` vectors of C = S + A B, summed in registers."""

    arithmetic: Arithmetic
    lanes: int
    height: int
    count: int
    alone: bool = False
    """Whether its one row is all that A has."""

    def emit(
        self,
        k: Code,
        depth: Sequence[tuple[Int, Int]],
        operands: Sequence[tuple[Any, Int]],
        mask: Value | None,
        padded: bool,
    ) -> None:
        """`depth` has the sizes and strides of a row of A. `operands` are A, B, C and S, each with
        the step between its rows. S may be None, or at 0 if the sums start from it. `mask` is for
        the last vector, though not of a B that is `padded`."""
        (a, lda), (b, ldb), (c, ldc), (s, lds) = operands
        how, lanes, count = self.arithmetic, self.lanes, self.count
        dtype, size = how.dtype, dt.of(how.dtype).itemsize
        masks = [*[None] * (count - 1), mask]
        places = [(m, v) for m in range(self.height) for v in range(count)]
        sets = min(max(CHAINS // len(places), 1), 4)
        sums = [{p: k.variable(k.number(0, dtype, lanes)) for p in places} for _ in range(sets)]
        if s is not None and not how.adds_last:
            with k.when(s != 0):
                for m, v in places:
                    sums[0][m, v].set(k.load(s, lds * m + v * lanes, dtype, lanes, masks[v]))
        *outer, (length, stride) = depth
        unroll = max(sets, 2 if mask is None or padded else 1)
        if self.alone and not outer and isinstance(length, int) and 0 < length <= how.written_out:
            unroll = length
        whole = k.number(length) - k.number(length).truncated_remainder(unroll)
        rows = k.variable(b + how.header)
        with k.nest([size for size, _ in outer]) as indices:
            first = offset_of(indices, [step for _, step in outer])
            starts = [a + (first + lda * m) * size for m in range(self.height)]

            def add(index: Value, into: int) -> None:
                row = []
                for v, keep in enumerate([None] * count if padded else masks):
                    stored = k.load(rows.get(), index * ldb + v * lanes, how.matrix, lanes, keep)
                    row.append(how.widened(k, stored, b, v * lanes))
                for m, start in enumerate(starts):
                    factor = k.load(start, index * stride, dtype).splat(lanes)
                    for v in range(count):
                        total = sums[into][m, v]
                        total.set(how.multiply_add(factor, row[v], total.get()))

            with k.loop(whole, step=unroll) as index:
                for offset in range(unroll):
                    add(index + offset, offset % sets)
            if unroll > 1 and (not isinstance(length, int) or length % unroll):
                with k.loop(length, whole) as index:
                    add(index, 0)
            rows.set(rows.get() + k.number(length) * ldb * dt.of(how.matrix).itemsize)
        for m, v in places:
            parts = [one[m, v].get() for one in sums]
            while len(parts) > 1:
                parts = [*parts[2:], parts[0] + parts[1]]
            result = how.finished(k, parts[0], a + lda * m * size, b, v * lanes)
            if how.adds_last and s is not None:
                result += k.load(s, lds * m + v * lanes, result.dtype, lanes, masks[v])
            k.store(c, ldc * m + v * lanes, result, masks[v])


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
    between S's rows, and `turn`. There is an S only if it `adds`.
    """

    row_axes: int
    columns: int
    width: int
    arithmetic: Arithmetic
    adds: bool

    @property
    def arity(self) -> int:
        return super().arity + 5

    def emit(self, k: Code, *args: Value) -> None:
        sizes, ((a, strides),) = self.unpack(iter(args))
        b, c, s, lds, turn = args[-5:]
        how, split = self.arithmetic, self.row_axes
        lanes = self.vectors.lanes(size := dt.of(how.dtype).itemsize)
        depth = list(zip(sizes[split:], strides[split:], strict=True))
        elements = math.prod(n or 0 for n in self.sizes[split:]) * self.width
        panel_bytes = how.header + elements * dt.of(how.matrix).itemsize
        panels, whole = -(-self.columns // self.width), self.columns // self.width
        by_panels = split == 1 and isinstance(sizes[0], int) and sizes[0] < 2 * _TALLEST
        low, high = k.portion(panels) if by_panels else (k.number(0), k.number(panels))
        ranges: list[tuple[Int, Int]] = [(0, sizes[0])] if by_panels else k.portions(sizes[:split])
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
                    given = s + ((row + before) * lds + column) * size if self.adds else None
                    operands = (
                        (start + row * lda * size, lda),
                        (b + number * panel_bytes, self.width),
                        (c + ((row + before) * self.columns + column) * size, self.columns),
                        (given, lds),
                    )
                    tile = Tile(how, lanes, height, count, self.sizes[:split] == (1,))
                    tile.emit(k, depth, operands, mask, True)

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
        free = self.vectors.registers - count - 1 - self.arithmetic.spare
        tallest = min(free // count, _TALLEST if fixed_step else 8)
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
