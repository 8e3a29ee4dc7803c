"""How values are stored, in registers and in cells.

A scalar is one word. A data value or a closure is a reference to a cell, or the bare tag of a
constructor without fields. A tensor is its owner, its address and its sizes, and is dense. A tuple
is its fields.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from relayish.ir import dtypes as dt
from relayish.ir import types as ty
from relayish.ir.lists import CONS
from relayish.runtime import abi


def to_word(scalar: Any) -> int:
    scalar = np.asarray(scalar)
    if scalar.itemsize == 2 and scalar.dtype.kind not in "iu":
        scalar = scalar.astype(np.float32)
    return int(scalar.view(f"int{8 * scalar.itemsize}") if scalar.dtype.kind == "f" else scalar)


def from_word(word: int, dtype: str) -> Any:
    if dtype == dt.BOOL:
        return np.bool_(word)
    if dtype in dt.NARROW and dt.of(dtype).is_float:
        with np.errstate(over="ignore"):
            return from_word(word, dt.FLOAT32).astype(dt.of(dtype).numpy)
    return np.dtype(dtype.replace("float", "int")).type(word).view(dtype)


@functools.lru_cache(maxsize=4096)
def references(type_: ty.Type) -> tuple[bool, ...]:
    """For each word of a stored value, whether it is a counted reference."""
    if isinstance(type_, ty.TensorType):
        return (True, False, *[False] * type_.rank) if type_.rank else (False,)
    if isinstance(type_, ty.TupleType):
        return tuple(flag for field in type_.fields for flag in references(field))
    return () if isinstance(type_, ty.NeverType) else (True,)


class Cell(NamedTuple):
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
    return Cell(fields, slots, spare, 2 + counted + flags.count(False), abi.header(counted, tag))


@functools.lru_cache(maxsize=4096)
def constructor_cell(type_: ty.DataType, constructor: ty.Constructor) -> Cell:
    """A `Cons` always has room for an owner, so that list kernels find any item in one place."""
    return cell_of(type_.fields(constructor), constructor.tag, 2 if constructor is CONS else 0)


def item_rank(type_: ty.Type) -> int:
    """The `rank` that list kernels take for a list of this type."""
    (item,) = ty.children(type_)
    return item.rank if isinstance(item, ty.TensorType) else -1
