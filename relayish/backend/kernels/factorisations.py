"""Gaussian elimination and Cholesky's method, on stacks of small matrices, in float64."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from relayish.backend.kernels.code import Code, Int
from relayish.backend.kernels.kernel import Kernel
from relayish.backend.kernels.vectors import Value
from relayish.ir import dtypes as dt
from relayish.ops.factorisations import ROUNDING


@dataclass(frozen=True)
class _Square(Kernel):
    """`size` is that of the matrix, if it is fixed. With `lanes`, rows are worked on in vectors."""

    dtype: str
    size: int | None
    lanes: int

    def _run(self, k: Code, start: Int, stop: Int) -> Iterator[tuple[Value, Value | None]]:
        if self.lanes:
            yield from k.chunks(stop, self.lanes, start)
        else:
            with k.loop(stop, start) as index:
                yield index, None

    def _subtract(
        self, k: Code, row: Value, factor: Value, other: Value, start: Int, stop: Int
    ) -> None:
        for at, mask in self._run(k, start, stop):
            own, theirs = (k.load(x, at, dt.FLOAT64, self.lanes, mask) for x in (row, other))
            k.store(row, at, own - theirs * factor, mask)

    def _copy(self, k: Code, target: Value, source: Value, count: Int, out: bool = False) -> None:
        dtypes = (dt.FLOAT64, self.dtype) if out else (self.dtype, dt.FLOAT64)
        for at, mask in self._run(k, 0, count):
            k.store(
                target, at, k.load(source, at, dtypes[0], self.lanes, mask).astype(dtypes[1]), mask
            )


def _double(k: Code, row: Value, column: Int) -> Value:
    return k.load(row, column, dt.FLOAT64)


@dataclass(frozen=True)
class Eliminate(_Square):
    """Solves, and gives -1 at a singular matrix; or else gives each determinant's sign and log.

    The scratch has a row for each of the matrix's, with its right sides and its largest element,
    and one more for the largest of each column.
    """

    solves: bool
    columns: int | None
    arity = 7

    def emit(self, k: Code, *args: Value) -> None:
        count, size, columns, a, b, out, scratch = args
        n = size if self.size is None else k.number(self.size)
        m = columns if self.columns is None else k.number(self.columns)
        item, width = dt.of(self.dtype).itemsize, n + m

        def row(i: Value) -> Value:
            return scratch + i * (width + 1) * 8

        with k.loop(count) as which:
            with k.loop(n) as j:
                k.store(row(n), j, k.number(0, dt.FLOAT64))
            with k.loop(n) as i:
                self._copy(k, row(i), a + (which * n + i) * n * item, n)
                self._copy(k, row(i) + n * 8, b + (which * n + i) * m * item, m)
                largest = k.variable(k.number(0, dt.FLOAT64))
                with k.loop(n) as j:
                    largest.set(largest.get().maximum(own := abs(_double(k, row(i), j))))
                    k.store(row(n), j, _double(k, row(n), j).maximum(own))
                k.store(row(i), width, largest.get())
            sign, logarithm = (k.variable(k.number(x, dt.FLOAT64)) for x in (1, 0))
            with k.loop(n) as j:
                best = k.variable(j)
                with k.loop(n, j + 1) as i:
                    better = abs(_double(k, row(i), j)) > abs(_double(k, row(best.get()), j))
                    best.set(better.select(i, best.get()))
                with k.when(best.get() != j):
                    sign.set(-sign.get())
                    with k.loop(width + 1, j) as at:
                        upper, lower = _double(k, row(j), at), _double(k, row(best.get()), at)
                        k.store(row(j), at, lower)
                        k.store(row(best.get()), at, upper)
                pivot, scale = _double(k, row(j), j), _double(k, row(j), width)
                least = scale.minimum(_double(k, row(n), j)) * n.astype(dt.FLOAT64) * ROUNDING
                is_singular = (abs(pivot) <= least) & (least < math.inf)
                with k.when(is_singular, False):
                    if self.solves:
                        k.give(-1)
                    else:
                        sign.set(0)
                        logarithm.set(-math.inf)
                k.leave_if(is_singular)
                if not self.solves:
                    sign.set((pivot < 0).select(-sign.get(), sign.get()))
                    logarithm.set(logarithm.get() + abs(pivot).log())
                with k.loop(n, j + 1) as i:
                    self._subtract(k, row(i), _double(k, row(i), j) / pivot, row(j), j + 1, width)
            if not self.solves:
                k.store(out, 2 * which, sign.get())
                k.store(out, 2 * which + 1, logarithm.get())
            with k.loop(n if self.solves else 0) as step:
                j = n - 1 - step
                pivot = _double(k, row(j), j)
                for at, mask in self._run(k, n, width):
                    k.store(
                        row(j), at, k.load(row(j), at, dt.FLOAT64, self.lanes, mask) / pivot, mask
                    )
                with k.loop(j) as i:
                    self._subtract(k, row(i), _double(k, row(i), j), row(j), n, width)
                self._copy(k, out + (which * n + j) * m * item, row(j) + n * 8, m, out=True)


@dataclass(frozen=True)
class Cholesky(_Square):
    """Gives -1 at a matrix that is not positive definite. The scratch holds the transpose."""

    arity = 5

    def emit(self, k: Code, *args: Value) -> None:
        count, size, a, out, scratch = args
        n = size if self.size is None else k.number(self.size)
        with k.loop(count) as which:
            first = which * n * n
            with k.loop(n) as j:
                row = scratch + j * n * 8
                with k.loop(n, j) as i:
                    k.store(row, i, k.load(a, first + i * n + j, self.dtype).astype(dt.FLOAT64))
                with k.loop(j) as i:
                    above = scratch + i * n * 8
                    self._subtract(k, row, _double(k, above, j), above, j, n)
                with k.when((square := _double(k, row, j)) <= 0, False):
                    k.give(-1)
                root = square.sqrt()
                with k.loop(j) as i:
                    k.store(out, first + i * n + j, k.number(0, self.dtype))
                with k.loop(n, j) as i:
                    k.store(row, i, made := _double(k, row, i) / root)
                    k.store(out, first + i * n + j, made.astype(self.dtype))
