"""Transposes in registers, a square of vectors at a time. Gathering each element is far slower."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from relayish.backend.kernels.code import Code
from relayish.backend.kernels.kernel import Kernel
from relayish.backend.kernels.vectors import Value
from relayish.backend.target import Vectors
from relayish.ir import dtypes as dt

_BAND = 128  # rows at a time, so that each row of the target is written in a long run


@dataclass(frozen=True)
class Transpose(Kernel):
    """Row i of the source, whose rows are `step` apart, becomes column i of the target."""

    dtype: str
    vectors: Vectors
    arity = 6  # rows, columns, source, step, target, the target's step

    def emit(self, k: Code, *args: Value) -> None:
        rows, columns, source, step, target, target_step = args
        dtype, lanes = self.dtype, self.vectors.lanes(dt.of(self.dtype).itemsize)
        with (
            k.loop(rows, step=_BAND) as band,
            k.loop(columns, step=lanes) as left,
            k.loop(rows.minimum(band + _BAND), band, lanes) as top,
        ):
            height, width = (rows - top).minimum(lanes), (columns - left).minimum(lanes)
            with k.either((height == lanes) & (width == lanes)) as sides:
                for side, whole in zip(sides, (True, False), strict=True):
                    with side:
                        # At an edge, the last row stands in for those that are not there.
                        at = [top + (i if whole else (height - 1).minimum(i)) for i in range(lanes)]
                        mask = None if whole else k.first(width, lanes)
                        square = [k.load(source, i * step + left, dtype, lanes, mask) for i in at]
                        for i, row in enumerate(_turned(square)):
                            with contextlib.nullcontext() if whole else k.when(width > i):
                                mask = None if whole else k.first(height, lanes)
                                k.store(target, (left + i) * target_step + top, row, mask)


def _turned(square: list[Value]) -> list[Value]:
    """Interleaving the first half of the rows with the second, log2(n) times, transposes."""
    half = len(square) // 2
    for _ in range(half.bit_length()):
        pairs = zip(square[:half], square[half:], strict=True)
        square = [a.interleaved(b, start) for a, b in pairs for start in (0, half)]
    return square
