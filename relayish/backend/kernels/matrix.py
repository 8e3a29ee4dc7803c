"""Matrix products on register tiles. One kernel for each dtype serves every size."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from relayish.backend.kernels.code import Code
from relayish.backend.kernels.kernel import Kernel
from relayish.backend.kernels.tiles import CHAINS, Arithmetic, Tile, in_turn
from relayish.backend.kernels.transpose import Transpose
from relayish.backend.kernels.vectors import Value
from relayish.backend.target import Vectors
from relayish.ir import dtypes as dt

_DEPTH = 512  # of a panel at a time, so that it stays near while the rows pass over it
_BLOCK_ROWS = 144


@dataclass(frozen=True)
class _Typed(Kernel):
    dtype: str
    vectors: Vectors

    @property
    def lanes(self) -> int:
        return self.vectors.lanes(dt.of(self.dtype).itemsize)

    @property
    def width(self) -> int:
        """The columns in one panel."""
        return self.lanes * self.vectors.tile[1]


@dataclass(frozen=True)
class Pack(_Typed):
    """Lays a matrix out as products read it: panels of columns, each row by row, zero-padded.

    A panel has `count` vectors in a row.
    """

    count: int
    arity = 6

    @property
    def width(self) -> int:
        return self.lanes * self.count

    def needs(self) -> tuple[Kernel, ...]:
        return (Transpose(self.dtype, self.vectors),)

    def shape(self, matrix: np.ndarray) -> tuple[int, ...]:
        return -(-matrix.shape[1] // self.width), len(matrix), self.width

    def fill(self, zeros: np.ndarray, matrix: np.ndarray) -> None:
        for number, panel in enumerate(zeros):
            columns = matrix[:, number * self.width :][:, : self.width]
            panel[:, : columns.shape[1]] = columns

    def emit(self, k: Code, *args: Value) -> None:
        depth, columns, b, row_step, column_step, out = args
        size, strides = dt.of(self.dtype).itemsize, list[Value | int]([1, column_step])
        with k.loop(columns, step=self.width) as first:
            left, panel = (columns - first).minimum(self.width), out + first * depth * size
            turned = (row_step == 1) & (column_step != 1)
            with k.when(~turned | (left < self.width)), k.loop(depth) as row:
                for part in range(0, self.width, self.lanes):
                    count = turned.select(k.number(0), (left - part).minimum(self.lanes))
                    mask, at = (
                        k.first(count, self.lanes),
                        row * row_step + (first + part) * column_step,
                    )
                    with k.either(turned | (column_step == 1)) as sides:
                        for side, stride in zip(sides, strides, strict=True):
                            with side:
                                line = k.load(b, at, self.dtype, self.lanes, mask, stride)
                                k.store(panel, row * self.width + part, line)
            with k.when(turned):
                source = b + first * column_step * size
                k.call(self.needs()[0], left, depth, source, column_step, panel, self.width)


class Product(_Typed):
    """C = S + A B, or with no S, A B.

    Rows of A, S and C are dense, at steps of `lda`, `lds` and `columns`. A step of 0 repeats S's
    row. B's rows are `ldb` apart and its panels `panel_step`, which covers both packed and plain
    matrices. Threads share the panels if there are many, and else the rows.
    """

    arity = 12

    def emit(self, k: Code, *args: Value) -> None:
        rows, columns, depth, a, lda, b, ldb, panel_step, c, s, lds, turn = args
        size, (most_rows, most_vectors) = dt.of(self.dtype).itemsize, self.vectors.tile
        shapes = [(m, v) for m in range(1, most_rows + 1) for v in range(most_vectors + 1)]
        tiles = [self._tile(k, m, v) for m, v in shapes]
        panels = (columns + (self.width - 1)) / self.width
        (low, high), (begin, end) = k.portion(panels), k.portion(rows, most_rows)
        parts = k.number(k.parts)
        evenly = (panels >= parts * 4) | (panels.truncated_remainder(parts) == 0)
        by_panels = evenly | (rows < parts * most_rows)
        low, high = by_panels.select(low, 0), by_panels.select(high, panels)
        begin, end = (~by_panels).select(begin, 0), (~by_panels).select(end, rows)
        nearest, onward = in_turn(k, turn, low, high)
        pieces = (rows > most_rows).select((depth + (_DEPTH - 1)) / _DEPTH, 1).maximum(1)
        step = ((depth + pieces - 1) / pieces).maximum(1)
        with (
            k.loop(end, begin, _BLOCK_ROWS) as top,
            k.loop(depth.maximum(1), step=step) as start,
            k.loop(high - low) as number,
        ):
            panel = nearest + number * onward
            first, bottom = panel * self.width, (top + _BLOCK_ROWS).minimum(end)
            left = (columns - first).minimum(self.width)
            edge = (left < self.width).select((left + (self.lanes - 1)) / self.lanes, 0)
            row = k.variable(top)
            with k.forever():
                k.leave_if((remaining := bottom - row.get()) <= 0)
                # The last two tiles share their rows evenly: a tile of one or two rows is slow.
                height = (remaining < 2 * most_rows).select((remaining + 1) >> 1, most_rows)
                height = (remaining <= most_rows).select(remaining, height)
                out = c + (row.get() * columns + first) * size
                given = (s != 0).select(s + (row.get() * lds + first) * size, 0)
                operands = (
                    (depth - start).minimum(step),
                    a + (row.get() * lda + start) * size, lda,
                    b + (panel * panel_step + start * ldb) * size, ldb,
                    out, columns,
                    (start == 0).select(given, out), (start == 0).select(lds, columns),
                    left,
                )  # fmt: skip
                after = k.builder.append_basic_block()
                switch = k.builder.switch(((height - 1) * (most_vectors + 1) + edge).raw, after)
                for case, tile in enumerate(tiles):
                    switch.add_case(case, block := k.builder.append_basic_block())
                    k.builder.position_at_end(block)
                    k.call(tile, *operands)
                    k.builder.branch(after)
                k.builder.position_at_end(after)
                row.set(row.get() + height)

    def _tile(self, outer: Code, height: int, edge: int) -> str:
        """A tile of a whole panel, or with `edge` of so many vectors, the last one masked."""
        name, dtype, lanes = f"tile_{height}_{edge}", self.dtype, self.lanes
        k, (depth, a, lda, b, ldb, c, ldc, s, lds, columns) = outer.function(name, 10)
        count = edge or self.vectors.tile[1]
        mask = k.first(columns - (count - 1) * lanes, lanes) if edge else None
        operands = ((a, lda), (b, ldb), (c, ldc), (s, lds))
        Tile(Arithmetic(dtype), lanes, height, count).emit(k, [(depth, 1)], operands, mask, False)
        k.give()
        return name


class Dots(_Typed):
    """C = S + A B, where B's columns are dense and `ldb` apart, as in a transposed matrix."""

    arity = 10

    def emit(self, k: Code, *args: Value) -> None:
        rows, columns, depth, a, lda, b, ldb, c, s, lds = args
        dtype, lanes = self.dtype, self.lanes

        def dots(first: Value, count: int) -> None:
            with k.loop(rows) as row:
                sums = [k.variable(k.number(0, dtype, lanes)) for _ in range(count)]
                for index, mask in k.chunks(depth, lanes):
                    left = k.load(a, row * lda + index, dtype, lanes, mask)
                    for n, total in enumerate(sums):
                        total.set(
                            left.fma(
                                k.load(b, (first + n) * ldb + index, dtype, lanes, mask),
                                total.get(),
                            )
                        )
                for n, total in enumerate(sums):
                    result = k.variable(total.get().fold(Value.__add__))
                    with k.when(s != 0):
                        result.set(result.get() + k.load(s, row * lds + first + n, dtype))
                    k.store(c, row * columns + first + n, result.get())

        with k.loop(columns & -CHAINS, step=CHAINS) as first:
            dots(first, CHAINS)
        with k.loop(columns, columns & -CHAINS) as first:
            dots(first, 1)


@dataclass(frozen=True)
class Repeat(Kernel):
    """Calls `inner` many times. The count, and a step for each `moving`, follow its arguments."""

    inner: Kernel
    moving: tuple[int, ...]

    @property
    def arity(self) -> int:
        return self.inner.arity + 1 + len(self.moving)

    def needs(self) -> tuple[Kernel, ...]:
        return (self.inner,)

    def emit(self, k: Code, *args: Value) -> None:
        given, (count, *steps) = list(args[: self.inner.arity]), args[self.inner.arity :]
        with k.loop(count) as index:
            for position, step in zip(self.moving, steps, strict=True):
                given[position] = given[position] + index * step
            k.call(self.inner, *given)
