"""Results as Python values. Arrays come out as copies."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from relayish.boundary.convert import NO_FUNCTIONS, Tally, no_rows, pack
from relayish.boundary.describe import Misfit
from relayish.ir import types as ty
from relayish.ir.data import make
from relayish.ir.lists import CONS, LIST, element_of, from_items
from relayish.runtime import abi, cells, debug, image
from relayish.runtime.addresses import BYTES, WORDS, address_of, word_at

Decoder = Callable[[Sequence[int], int], Any]


def _array(dtype: Any, address: int, shape: Any) -> np.ndarray:
    if 0 in shape:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, BYTES, address - 8).copy()


@functools.cache
def _list_kernels() -> list[Callable[..., int]]:
    return [image.routine(*named) for named in (("stackable", 2), ("stack", 6), ("tail", 3))]


def _stacked(item: ty.TensorType, cell: int, tally: Tally) -> np.ndarray | None:
    """A list of tensors as one array, unless they differ in shape."""
    if not cell:
        return no_rows(item)
    stackable, stack, _ = _list_kernels()
    rank, first = item.rank, (cell >> 3) + abi.SIZES - 1
    if (count := stackable(cell, rank)) < 0:
        return None
    shape = (count, *WORDS[first : first + rank])
    tally.add(math.prod(shape) * np.dtype(item.element).itemsize)
    rows = debug.lent(np.empty(shape, item.element))
    stack(cell, abi.ITEM, rank, count, rows.nbytes // count, address_of(rows))
    return rows


def decoder(type_: ty.Type, at: int = 0) -> Decoder:
    """Reads the value at word `at` of a result, given the result's words and the workspace."""
    end = at + len(cells.references(type_))
    if isinstance(type_, ty.TensorType) and type_.rank:
        dtype = type_.element.numpy
        return lambda words, ws: _array(dtype, words[at + 1], words[at + 2 : end])
    if isinstance(type_, ty.TupleType):
        parts = []
        for field in type_.fields:
            parts.append(decoder(field, at))
            at += len(cells.references(field))
        return lambda words, ws: pack(type_.names, [part(words, ws) for part in parts])
    item = element_of(type_)

    def decode(words: Sequence[int], ws: int) -> Any:
        if (
            isinstance(item, ty.TensorType)
            and (rows := _stacked(item, words[at], Tally())) is not None
        ):
            return from_items(rows)
        return _decode(iter(words[at:end]), type_, ws)

    return decode


def _decode(words: Iterator[int], type_: ty.Type, ws: int) -> Any:
    """The Python value of a result. Cells are made empty and filled later, so any depth will do."""
    made: dict[int, Any] = {}
    tally = Tally()
    pending: list[tuple[Any, Any, ty.Type, Iterator[int]]] = []

    def later(into: Any, key: Any, field: ty.Type, source: Iterator[int]) -> None:
        pending.append((into, key, field, iter([next(source) for _ in cells.references(field)])))

    def value(type_: ty.Type, source: Iterator[int]) -> Any:
        if isinstance(type_, ty.TensorType):
            if not type_.rank:
                return cells.from_word(next(source), type_.element)
            _, address, *shape = [next(source) for _ in range(type_.rank + 2)]
            tally.add(math.prod(shape) * np.dtype(type_.element).itemsize)
            return _array(type_.element, address, shape)
        if isinstance(type_, ty.TupleType):
            return pack(type_.names, [value(field, source) for field in type_.fields])
        if not isinstance(type_, ty.DataType):
            raise Misfit(NO_FUNCTIONS)
        address = next(source)
        if type_.data is LIST:
            return from_items(items(type_, address))
        if address < abi.SMALL:
            return make(type_.data.constructors[address], ())
        if address not in made:
            constructor = type_.data.constructors[word_at(address, 1) >> 32]
            cell = cells.constructor_cell(type_, constructor)
            made[address] = make(constructor, [None] * len(cell.fields))
            stored = (word_at(address, slot) for slot in cell.slots)
            for name, field in zip(constructor.field_names, cell.fields, strict=True):
                later(vars(made[address]), name, field, stored)
        return made[address]

    def items(type_: ty.DataType, address: int) -> Any:
        (item,) = type_.args
        if isinstance(item, ty.TensorType) and (rows := _stacked(item, address, tally)) is not None:
            return rows
        found: list[Any] = []
        slots = cells.constructor_cell(type_, CONS).slots
        while address > 0:
            later(found, len(found), item, (word_at(address, slot) for slot in slots))
            found.append(None)
            tally.add(8)
            rest = word_at(address, abi.TAIL)
            address = (
                _list_kernels()[2](ws, address, cells.item_rank(type_)) if rest == abi.RUN else rest
            )
        if address < 0:
            raise MemoryError
        return found

    result = value(type_, words)
    while pending:
        into, key, field, source = pending.pop()
        into[key] = value(field, source)
    return result
