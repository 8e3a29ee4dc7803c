"""Products with a matrix that is stored in 8 or 16 bits: its layout, and the arithmetic on it.

A panel starts with rows of one 32-bit number for each column, and the matrix's own rows follow.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from relayish.backend.kernels import dot
from relayish.backend.kernels.code import Code, Int
from relayish.backend.kernels.kernel import Kernel
from relayish.backend.kernels.rounding import ROW_SCALE, ROW_SUM, ROW_ZERO
from relayish.backend.kernels.tiles import Arithmetic
from relayish.backend.kernels.vectors import Value
from relayish.backend.target import Vectors
from relayish.ir import dtypes as dt
from relayish.ir.quantized import Quantized

_SCALES, _ZEROS, _SUMS = range(3)
GROUP = 4  # bytes that one lane multiplies and adds


@dataclass(frozen=True)
class Panels:
    """The layout. With `grouped`, four rows lie together in each column."""

    width: int
    grouped: bool

    def header(self, stored: str) -> int:
        """Its bytes."""
        return 0 if dt.of(stored).is_float else 4 * self.width * (2 + self.grouped)

    def shape(self, matrix: Quantized) -> tuple[int, ...]:
        depth, columns = matrix.shape
        rows = depth + -depth % GROUP * self.grouped
        size = self.header(matrix.stored) + rows * self.width * matrix.stored.itemsize
        return -(-columns // self.width), size

    def fill(self, zeros: np.ndarray, matrix: Quantized) -> None:
        (depth, count), shift = matrix.shape, 128 * (matrix.stored == dt.UINT8)
        scale = np.broadcast_to(matrix.parts.get("scale", 1), (1, count))[0]
        zero = np.broadcast_to(matrix.parts.get("zero", 0), (1, count))[0] - shift
        start = self.header(matrix.stored)
        for number, panel in enumerate(zeros):
            own = slice(number * self.width, (number + 1) * self.width)
            codes = (matrix.codes[:, own] ^ shift).view(np.int8) if shift else matrix.codes[:, own]
            columns, body = codes.shape[1], panel[start:].view(codes.dtype)
            if start:
                header = panel[:start].view(np.int32).reshape(-1, self.width)[:, :columns]
                header[_SCALES], header[_ZEROS] = scale[own].view(np.int32), zero[own]
            if not self.grouped:
                body.reshape(depth, self.width)[:, :columns] = codes
                continue
            header[_SUMS] = codes.sum(0, np.int32)
            for at in range(GROUP):
                rows = codes[at::GROUP]
                body.reshape(-1, self.width, GROUP)[: len(rows), :columns, at] = rows


def has_zeros(matrix: Quantized) -> bool:
    """Whether the matrix has zero points once its bytes are signed."""
    return bool(np.any(matrix.parts.get("zero", 0) != 128 * (matrix.stored == dt.UINT8)))


@dataclass(frozen=True)
class _Narrow(Arithmetic):
    panels: Panels
    stored: str
    zeros: bool
    adds_last = True

    @property
    def header(self) -> int:
        return self.panels.header(self.stored)

    def column(self, k: Code, panel: Value, row: int, column: int, lanes: int) -> Value:
        dtype = dt.FLOAT32 if row == _SCALES else dt.INT32
        return k.load(panel, row * self.panels.width + column, dtype, lanes)


@dataclass(frozen=True)
class Widening(_Narrow):
    """Floats times a matrix that becomes float32 as it is read."""

    @property
    def matrix(self) -> str:
        return self.stored

    def widened(self, k: Code, row: Value, panel: Value, column: int) -> Value:
        wide = row.astype(dt.FLOAT32)
        if not self.zeros:
            return wide
        return wide - self.column(k, panel, _ZEROS, column, row.lanes).astype(dt.FLOAT32)

    def finished(self, k: Code, total: Value, row: Value, panel: Value, column: int) -> Value:
        return total * self.column(k, panel, _SCALES, column, total.lanes) if self.header else total


@dataclass(frozen=True)
class Integers(_Narrow):
    """Rows that `Round` has made, times bytes. An element of either is a group of four."""

    method: str

    @property
    def spare(self) -> int:
        return dot.SPARE_REGISTERS[self.method]

    @property
    def written_out(self) -> int:
        return 0 if self.spare else 128

    def multiply_add(self, factor: Value, row: Value, total: Value) -> Value:
        return dot.multiply_add(self.method, factor, row, total)

    def finished(self, k: Code, total: Value, row: Value, panel: Value, column: int) -> Value:
        def of_column(which: int) -> Value:
            return self.column(k, panel, which, column, total.lanes)

        total = total - of_column(_SUMS) * k.load(row, ROW_ZERO, dt.INT32)
        if self.zeros:
            total = total - of_column(_ZEROS) * k.load(row, ROW_SUM, dt.INT32)
        return total.astype(dt.FLOAT32) * of_column(_SCALES) * k.load(row, ROW_SCALE, dt.FLOAT32)


def arithmetic_for(matrix: Quantized, vectors: Vectors, method: str | None) -> Widening | Integers:
    """With a `method`, on integers."""
    stored, zeros = dt.INT8 if matrix.stored.is_int else matrix.stored, has_zeros(matrix)
    if method == dot.SIGNS and matrix.codes.min() == matrix.stored.limits[0]:
        method = dot.PAIRS
    lanes = vectors.lanes(4)
    # Those two spend their time on arithmetic, and not on loads, so a wide tile serves them best.
    count = 4 if method in (dot.SIGNS, dot.PAIRS) else vectors.tile[1]
    panels = Panels(lanes * min(count, -(-matrix.shape[1] // lanes)), method is not None)
    if method is None:
        return Widening(dt.FLOAT32, panels, stored, zeros)
    return Integers(dt.INT32, panels, stored, zeros, method)


@dataclass(frozen=True)
class Infinities(Kernel):
    """Does again each row of an integer product that had an infinity, whose codes mark just those.

    The arguments are the sizes, A and the words between its rows, B with its panels' width and
    bytes, C, and S with the step between its rows.
    """

    signed: bool
    arity = 11

    def emit(self, k: Code, *args: Value) -> None:
        rows, depth, columns, a, lda, b, width, panel_bytes, c, s, lds = args
        with k.loop(rows) as row:
            codes = a + row * lda * 4
            with k.when(k.load(codes, ROW_SCALE, dt.FLOAT32) == math.inf, False):
                with k.loop(columns) as column:
                    panel, own = b + column / width * panel_bytes, column.truncated_remainder(width)
                    total = k.variable(k.number(0, dt.FLOAT32))
                    with k.when(s != 0):
                        total.set(k.load(s, row * lds + column, dt.FLOAT32))
                    zero = k.load(panel, width * _ZEROS + own, dt.INT32)
                    with k.loop(depth) as at:
                        sign = self.sign(k, codes, at)
                        place: Int = ((at / GROUP + _SUMS + 1) * width + own) * GROUP + (at & 3)
                        weight = k.load(panel, place, dt.INT8).astype(dt.INT32) - zero
                        term = (sign * weight).astype(dt.FLOAT32) * math.inf
                        total.set((sign != 0).select(total.get() + term, total.get()))
                    k.store(c, row * columns + column, total.get())

    def sign(self, k: Code, codes: Value, at: Value) -> Value:
        code = k.load(codes, at, dt.INT8 if self.signed else dt.UINT8).astype(dt.INT32)
        return code - k.load(codes, ROW_ZERO, dt.INT32)
