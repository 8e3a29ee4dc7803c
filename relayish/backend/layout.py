"""How values are held as words, in control code and in memory.

A scalar is one word. A data value or a closure is a reference to a cell, or the bare tag of a
constructor without fields. A tensor is its owner, its address and its sizes; stored anywhere it
is dense, but in control code it may be a view with strides of its own. A tuple is its fields.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from relayish.backend.kernels import heap
from relayish.backend.kernels.vectors import ITEMSIZE
from relayish.backend.words import Word, times
from relayish.ir import types as ty
from relayish.ir.lists import CONS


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
        return ITEMSIZE[self.dtype]

    @property
    def is_dense(self) -> bool:
        pairs = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(size == 1 or stride == wanted for size, stride, wanted in pairs)


Value: TypeAlias = "Word | Tensor | tuple[Value, ...]"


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


def to_word(scalar: Any) -> int:
    scalar = np.asarray(scalar)
    return int(scalar.view(f"int{8 * scalar.itemsize}") if scalar.dtype.kind == "f" else scalar)


def from_word(word: int, dtype: str) -> Any:
    if dtype == "bool":
        return np.bool_(word)
    return np.dtype(dtype.replace("float", "int")).type(word).view(dtype)


@functools.lru_cache(maxsize=4096)
def references(type_: ty.Type) -> tuple[bool, ...]:
    """For each word of a stored value, whether it is a counted reference."""
    if isinstance(type_, ty.TensorType):
        return (True, False, *[False] * type_.rank) if type_.rank else (False,)
    if isinstance(type_, ty.TupleType):
        return tuple(flag for field in type_.fields for flag in references(field))
    return () if isinstance(type_, ty.NeverType) else (True,)


@dataclass(frozen=True)
class Cell:
    """`slots` places each word of the fields. References come first, the last field's foremost."""

    fields: tuple[ty.Type, ...]
    slots: tuple[int, ...]
    spare: tuple[int, ...]
    words: int
    header: int


@functools.lru_cache(maxsize=4096)
def cell_of(fields: tuple[ty.Type, ...], tag: int, least_references: int = 0) -> Cell:
    flags = references(ty.TupleType(fields))
    counted = max(sum(flags), least_references)
    first, rest = (
        iter(range(1 + sum(flags), 1, -1)),
        iter(range(2 + counted, 2 + counted + len(flags))),
    )
    slots = tuple(next(first if flag else rest) for flag in flags)
    spare = tuple(range(2 + sum(flags), 2 + counted))
    return Cell(fields, slots, spare, 2 + counted + flags.count(False), heap.header(counted, tag))


@functools.lru_cache(maxsize=4096)
def constructor_cell(type_: ty.DataType, constructor: ty.Constructor) -> Cell:
    """A `Cons` always has room for an owner, so that list kernels find any item in one place."""
    return cell_of(type_.fields(constructor), constructor.tag, 2 if constructor is CONS else 0)


def item_rank(type_: ty.Type) -> int:
    """The `rank` that list kernels take for a list of this type."""
    (item,) = ty.children(type_)
    return item.rank if isinstance(item, ty.TensorType) else -1
