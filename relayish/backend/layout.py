"""Values in control code. There a tensor may be a view with strides of its own; `runtime/cells.py`
says how it is stored."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from relayish.backend.words import Word, times
from relayish.ir import dtypes as dt
from relayish.runtime.cells import Cell, cell_of, constructor_cell, item_rank, references, to_word  # noqa: F401


@dataclass(frozen=True)
class Tensor:
    """Strides count elements. `panels`, if any, is a copy packed for matrix products.

    One with `folded` is a reshape of that which has not been done, as only a product will read it.
    """

    dtype: str
    owner: Word
    address: Word
    shape: tuple[Word, ...]
    strides: tuple[Word, ...]
    panels: Tensor | None = None
    folded: Tensor | None = None

    @property
    def itemsize(self) -> int:
        return dt.of(self.dtype).itemsize

    @property
    def is_dense(self) -> bool:
        pairs = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(size == 1 or stride == wanted for size, stride, wanted in pairs)


Held: TypeAlias = "Word | Tensor | tuple[Held, ...]"


def dense_strides(shape: Sequence[Word]) -> tuple[Word, ...]:
    return tuple(times(*shape[axis + 1 :]) for axis in range(len(shape)))


def dense(dtype: str, owner: Word, address: Word, shape: Sequence[Word]) -> Tensor:
    return Tensor(dtype, owner, address, tuple(shape), dense_strides(shape))


def permuted(x: Tensor, order: Sequence[int]) -> Tensor:
    shape, strides = (tuple(part[axis] for axis in order) for part in (x.shape, x.strides))
    return Tensor(x.dtype, x.owner, x.address, shape, strides)


def memory_order(x: Tensor) -> list[int]:
    """The axes from the widest stride to the narrowest, as far as that shows before running."""
    axes = [axis for axis, size in enumerate(x.shape) if size != 1]
    if not axes or x.strides[axes[-1]] == 1 or not any(x.strides[axis] == 1 for axis in axes):
        return list(range(len(x.shape)))

    def width(axis: int) -> float:
        stride = x.strides[axis]
        return abs(stride) if isinstance(stride, int) and axis in axes else math.inf

    return sorted(range(len(x.shape)), key=width, reverse=True)
