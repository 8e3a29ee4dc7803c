"""Moves values between Python and a workspace. Arrays go in by address and come out as copies."""

from __future__ import annotations

import array
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from relayish.backend import layout
from relayish.backend.kernels import heap, lists
from relayish.boundary.convert import NO_FUNCTIONS, as_tensor, no_rows, pack
from relayish.boundary.describe import Misfit, constructor_of, items_of, kind, tuple_fields
from relayish.ir import types as ty
from relayish.ir.data import make
from relayish.ir.lists import CONS, LIST, from_items

# The whole address space as one buffer: reading a word there costs far less than a ctypes call.
_BYTES: Any = (ctypes.c_char * (1 << 56)).from_address(8)
_WORDS = memoryview(_BYTES).cast("B").cast("q")
Encoder = Callable[[Any, "Outbox"], list[int]]


def word_at(address: int, slot: int = 0) -> int:
    return _WORDS[(address >> 3) + slot - 1]


def _data_field(x: np.ndarray) -> int:
    """NumPy's C interface puts the address of the data right after the object's header."""
    return _WORDS[(id(x) + object.__basicsize__ >> 3) - 1]


_probe = np.empty(1)
address_of = _data_field if _data_field(_probe) == _probe.ctypes.data else lambda x: x.ctypes.data


class Outbox:
    """What a call's arguments need kept alive, and the cells that are still to be filled."""

    __slots__ = ("_block", "_free", "held", "pending", "seen")

    def __init__(self) -> None:
        self.held: list[Any] = []
        self.pending: list[Any] = []
        self.seen: dict[tuple[int, object], int] = {}
        self._block = self._free = 0

    def cell(self, words: int) -> int:
        if words > self._free:
            self._free = max(words, 32 << min(len(self.held), 9))
            self.held.append(block := array.array("q", bytes(8 * self._free)))
            self._block = block.buffer_info()[0]
        self._free -= words
        return self._block + 8 * self._free

    def finish(self) -> None:
        """Fill the cells depth first, on a stack. A cell's count stays 0 until all below it are."""
        pending, open_cells = self.pending, set[int]()
        while pending:
            address, cell, encoders, fields = pending.pop()
            base = (address >> 3) - 1
            if cell is None:
                open_cells.remove(address)
                _WORDS[base] = heap.IMMORTAL
            elif address in open_cells:
                raise Misfit("this value contains itself")
            elif not _WORDS[base]:
                open_cells.add(address)
                pending.append((address, None, None, None))
                _WORDS[base + 1] = cell.header
                slots = iter(cell.slots)
                for encode, field in zip(encoders, fields, strict=True):
                    for word in encode(field, self):
                        _WORDS[base + next(slots)] = word


def _array_encoder(type_: ty.TensorType, rows: bool) -> Callable[[Any], np.ndarray]:
    dtype, rank = np.dtype(type_.element), type_.rank + rows
    fixed = [(axis + rows, d.value) for axis, d in enumerate(type_.shape) if d.value is not None]

    def checked(value: Any) -> np.ndarray:
        if (
            type(value) is np.ndarray
            and value.dtype is dtype
            and value.ndim == rank
            and value.flags.c_contiguous
        ):
            shape = value.shape
            for axis, size in fixed:
                if shape[axis] != size:
                    break
            else:
                return value
        return as_tensor(value, type_, rows)

    return checked


def encoder(type_: ty.Type) -> Encoder:
    """A function that gives the words of a Python value."""
    if isinstance(type_, ty.TensorType):
        return _tensor_encoder(type_)
    if isinstance(type_, ty.TupleType):
        parts = [encoder(field) for field in type_.fields]

        def encode(value: Any, box: Outbox) -> list[int]:
            fields = tuple_fields(value, type_.names, len(parts))
            return [
                word for part, field in zip(parts, fields, strict=True) for word in part(field, box)
            ]

        return encode
    if isinstance(type_, ty.DataType):
        return _list_encoder(type_) if type_.data is LIST else _data_encoder(type_)

    def refuse(value: Any, box: Outbox) -> list[int]:
        raise Misfit(
            NO_FUNCTIONS if isinstance(type_, ty.FuncType) else f"{kind(value)} does not fit here"
        )

    return refuse


def _tensor_encoder(type_: ty.TensorType) -> Encoder:
    checked, whole = _array_encoder(type_, False), type_.element == "int64"

    def scalar(value: Any, box: Outbox) -> list[int]:
        if whole and type(value) is int and abs(value) < 2**63:
            return [value]
        return [layout.to_word(checked(value))]

    def tensor(value: Any, box: Outbox) -> list[int]:
        box.held.append(value := checked(value))
        return [0, address_of(value), *value.shape]

    return tensor if type_.rank else scalar


def _list_encoder(type_: ty.DataType) -> Encoder:
    (item,), cell = type_.args, layout.constructor_cell(type_, CONS)
    parts = (encoder(item), lambda address, box: [address])
    checked = _array_encoder(item, True) if isinstance(item, ty.TensorType) else None

    def encode(value: Any, box: Outbox) -> list[int]:
        items = value if type(value) is np.ndarray and value.ndim else items_of(value)
        if not len(items):
            return [0]
        if checked and (isinstance(items, np.ndarray) or not item.rank):  # type: ignore[attr-defined]
            return [_run(checked(items), box)]
        address = 0
        for part in reversed(items):
            rest, address = address, box.cell(cell.words)
            box.pending.append((address, cell, parts, (part, rest)))
        return [address]

    return encode


def _run(rows: np.ndarray, box: Outbox) -> int:
    address, (count, *shape) = address_of(rows), rows.shape
    first, width = (address, 0) if shape else (layout.to_word(rows[0]), rows.itemsize)
    words = [
        heap.IMMORTAL,
        lists.RUN_HEADER,
        lists.RUN,
        0,
        first,
        *shape,
        count - 1,
        rows.nbytes // count,
        address,
        width,
    ]
    box.held += (rows, cell := array.array("q", words))
    return cell.buffer_info()[0]


@functools.lru_cache(maxsize=1024)
def _data_encoder(type_: ty.DataType) -> Encoder:
    """One for each type, so that a recursive type comes back to it."""
    plans: dict[type, tuple[ty.Constructor, layout.Cell, list[Encoder]]] = {}

    def encode(value: Any, box: Outbox) -> list[int]:
        if (plan := plans.get(type(value))) is None:
            constructor = constructor_of(value, type_.data)
            cell = layout.constructor_cell(type_, constructor)
            plan = plans[type(value)] = (
                constructor,
                cell,
                [encoder(field) for field in cell.fields],
            )
        constructor, cell, parts = plan
        if not parts:
            return [constructor.tag]
        if (address := box.seen.get(key := (id(value), encode))) is None:
            address = box.seen[key] = box.cell(cell.words)
        box.pending.append(
            (address, cell, parts, [getattr(value, name) for name in constructor.field_names])
        )
        return [address]

    return encode


def _array(type_: ty.TensorType, address: int, shape: Any) -> np.ndarray:
    if 0 in shape:
        return np.empty(shape, type_.element)
    return np.ndarray(shape, type_.element, _BYTES, address - 8).copy()


@functools.cache
def _list_kernels() -> list[Callable[..., int]]:
    return [k.from_python() for k in (lists.length, lists.alike, lists.stack, lists.tail)]


def _stacked(item: ty.TensorType, cell: int) -> np.ndarray | None:
    """A list of tensors as one array, unless they differ in shape."""
    if not cell:
        return no_rows(item)
    length, alike, stack, _ = _list_kernels()
    rank, first = item.rank, (cell >> 3) + lists.SIZES - 1
    count = length(cell, rank)
    if rank and alike(cell, lists.ITEM, rank, count) < count:
        return None
    rows = np.empty((count, *_WORDS[first : first + rank]), item.element)
    stack(cell, lists.ITEM, rank, count, rows.nbytes // count, address_of(rows))
    return rows


def decode(words: Iterator[int], type_: ty.Type, ws: int) -> Any:
    """The Python value of a result. Cells are made empty and filled later, so any depth will do."""
    made: dict[int, Any] = {}
    pending: list[tuple[Any, Any, ty.Type, Iterator[int]]] = []

    def later(into: Any, key: Any, field: ty.Type, source: Iterator[int]) -> None:
        pending.append((into, key, field, iter([next(source) for _ in layout.references(field)])))

    def value(type_: ty.Type, source: Iterator[int]) -> Any:
        if isinstance(type_, ty.TensorType):
            if not type_.rank:
                return layout.from_word(next(source), type_.element)
            _, address, *shape = [next(source) for _ in range(type_.rank + 2)]
            return _array(type_, address, shape)
        if isinstance(type_, ty.TupleType):
            return pack(type_.names, [value(field, source) for field in type_.fields])
        if not isinstance(type_, ty.DataType):
            raise Misfit(NO_FUNCTIONS)
        address = next(source)
        if type_.data is LIST:
            return from_items(items(type_, address))
        if address < heap.SMALL:
            return make(type_.data.constructors[address], ())
        if address not in made:
            constructor = type_.data.constructors[word_at(address, 1) >> 32]
            cell = layout.constructor_cell(type_, constructor)
            made[address] = make(constructor, [None] * len(cell.fields))
            stored = (word_at(address, slot) for slot in cell.slots)
            for name, field in zip(constructor.field_names, cell.fields, strict=True):
                later(vars(made[address]), name, field, stored)
        return made[address]

    def items(type_: ty.DataType, address: int) -> Any:
        (item,) = type_.args
        if isinstance(item, ty.TensorType) and (rows := _stacked(item, address)) is not None:
            return rows
        found: list[Any] = []
        slots = layout.constructor_cell(type_, CONS).slots
        while address > 0:
            later(found, len(found), item, (word_at(address, slot) for slot in slots))
            found.append(None)
            rest = word_at(address, lists.TAIL)
            address = (
                _list_kernels()[3](ws, address, layout.item_rank(type_))
                if rest == lists.RUN
                else rest
            )
        if address < 0:
            raise MemoryError
        return found

    result = value(type_, words)
    while pending:
        into, key, field, source = pending.pop()
        into[key] = value(field, source)
    return result
