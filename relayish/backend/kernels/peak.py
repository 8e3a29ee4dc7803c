"""Multiply-adds and nothing else, for `relayish bench` to find how fast the processor can be."""

from __future__ import annotations

from dataclasses import dataclass

from relayish.backend.kernels.code import Code
from relayish.backend.kernels.kernel import Kernel
from relayish.backend.kernels.vectors import Value
from relayish.backend.target import Vectors
from relayish.ir import dtypes as dt

_SUMS = 12


@dataclass(frozen=True)
class Peak(Kernel):
    """Takes a number of passes, each of `operations` float32 operations."""

    vectors: Vectors
    arity = 1

    @property
    def operations(self) -> int:
        return 2 * _SUMS * self.vectors.lanes(4)

    def emit(self, k: Code, *args: Value) -> None:
        seed = (1 / args[0].astype(dt.FLOAT32)).splat(self.vectors.lanes(4))
        sums = [k.variable(seed + number) for number in range(_SUMS)]
        with k.loop(args[0]):
            for one in sums:
                one.set(one.get().fma(seed, 1))
        k.give(sum((one.get() for one in sums), seed).fold(Value.__add__).to_word())
