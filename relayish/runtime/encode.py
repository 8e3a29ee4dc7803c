"""Python values as the words that native code takes. Arrays go in by address."""

from __future__ import annotations

import array
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from relayish.boundary.convert import NO_FUNCTIONS, as_tensor
from relayish.boundary.describe import Misfit, constructor_of, items_of, kind, tuple_fields
from relayish.ir import dtypes as dt
from relayish.ir import types as ty
from relayish.ir.lists import CONS, LIST
from relayish.runtime import abi, cells, debug
from relayish.runtime.addresses import WORDS, address_of

Encoder = Callable[[Any, "Outbox"], list[int]]
_SMALL_ITEM = 8192  # bytes: up to here, copying an item costs less than a cell for it


class Outbox:
    """What a call's arguments need kept alive, and the cells that are still to be filled."""

    __slots__ = ("_block", "_free", "exact", "held", "pending", "seen")

    def __init__(self, exact: bool = False) -> None:
        """With `exact`, a value of another dtype is refused and not converted."""
        self.exact = exact
        self.held: list[Any] = []
        self.pending: list[Any] = []
        self.seen: dict[tuple[int, object], int] = {}
        self._block = self._free = 0

    def cell(self, words: int) -> int:
        if words > self._free:
            self._free = max(words, 32 << min(len(self.held), 9))
            self.held.append(block := debug.lent(array.array("q", bytes(8 * self._free))))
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
                WORDS[base] = abi.IMMORTAL
            elif address in open_cells:
                raise Misfit("this value contains itself")
            elif not WORDS[base]:
                open_cells.add(address)
                pending.append((address, None, None, None))
                WORDS[base + 1] = cell.header
                slots = iter(cell.slots)
                for encode, field in zip(encoders, fields, strict=True):
                    for word in encode(field, self):
                        WORDS[base + next(slots)] = word


def _array_encoder(type_: ty.TensorType, rows: bool) -> Callable[[Any, Outbox], np.ndarray]:
    dtype, rank = type_.element.numpy, type_.rank + rows
    fixed = [(axis + rows, d.value) for axis, d in enumerate(type_.shape) if d.value is not None]
    native = {dt.INT64: int, dt.FLOAT32: float, dt.BOOL: bool}.get(type_.element)

    def checked(value: Any, box: Outbox) -> np.ndarray:
        if type(value) is np.ndarray and value.dtype == dtype and value.ndim == rank:
            shape = value.shape
            for axis, size in fixed:
                if shape[axis] != size:
                    break
            else:
                return value if value.flags.c_contiguous else value.copy()
        if box.exact and type(value) not in (native, dtype.type):
            raise Misfit("this value needs converting")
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
    checked, whole = _array_encoder(type_, False), type_.element == dt.INT64

    def scalar(value: Any, box: Outbox) -> list[int]:
        if whole and type(value) is int and abs(value) < 2**63:
            return [value]
        return [cells.to_word(checked(value, box))]

    def tensor(value: Any, box: Outbox) -> list[int]:
        box.held.append(value := debug.enclosed(checked(value, box)))
        return [0, address_of(value), *value.shape]

    return tensor if type_.rank else scalar


def _list_encoder(type_: ty.DataType) -> Encoder:
    (item,), cell = type_.args, cells.constructor_cell(type_, CONS)
    parts = (encoder(item), lambda address, box: [address])
    checked = _array_encoder(item, True) if isinstance(item, ty.TensorType) else None

    scalars = isinstance(item, ty.TensorType) and not item.rank

    def encode(value: Any, box: Outbox) -> list[int]:
        items = value if type(value) is np.ndarray and value.ndim else items_of(value)
        if not len(items):
            return [0]
        if checked and (scalars or isinstance(items, np.ndarray) or _are_small_rows(items)):
            rows = debug.enclosed(checked(items, box))
            box.held += (rows, run := debug.lent(array.array("q", run_cell(rows))))
            return [run.buffer_info()[0]]
        address = 0
        for part in reversed(items):
            rest, address = address, box.cell(cell.words)
            box.pending.append((address, cell, parts, (part, rest)))
        return [address]

    return encode


def _are_small_rows(items: Any) -> bool:
    first = items[0]
    if type(first) is not np.ndarray or first.nbytes > _SMALL_ITEM:
        return False
    shape, dtype = first.shape, first.dtype
    return all([type(x) is np.ndarray and x.shape == shape and x.dtype == dtype for x in items])


def run_cell(rows: np.ndarray) -> list[int]:
    """The words of the one cell that stands for all of `rows`."""
    address, (count, *shape) = address_of(rows), rows.shape
    first, width = (address, 0) if shape else (cells.to_word(rows[0]), rows.itemsize)
    rest = (count - 1, rows.nbytes // count, address, width)
    return [abi.IMMORTAL, abi.RUN_HEADER, abi.RUN, 0, first, *shape, *rest]


@functools.lru_cache(maxsize=1024)
def _data_encoder(type_: ty.DataType) -> Encoder:
    """One for each type, so that a recursive type comes back to it."""
    fields = (field for c in type_.data.constructors for field in type_.fields(c))
    if all(isinstance(field, ty.TensorType) or field == type_ for field in fields):
        return _tree_encoder(type_)
    plans: dict[type, tuple[ty.Constructor, cells.Cell, list[Encoder]]] = {}

    def encode(value: Any, box: Outbox) -> list[int]:
        if (plan := plans.get(type(value))) is None:
            constructor = constructor_of(value, type_.data)
            cell = cells.constructor_cell(type_, constructor)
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


def _tree_encoder(type_: ty.DataType) -> Encoder:
    """For a type of tensors and subtrees alone. No value of it can contain itself, since nothing in
    it is mutable, so one plain loop fills every cell."""
    plans: dict[type, tuple[int, cells.Cell, list[Any], list[Any]]] = {}

    def plan_for(value: Any) -> tuple[int, cells.Cell, list[Any], list[Any]]:
        constructor = constructor_of(value, type_.data)
        cell = cells.constructor_cell(type_, constructor)
        slots, subtrees, tensors = iter(cell.slots), [], []
        for name, field in zip(constructor.field_names, cell.fields, strict=True):
            if isinstance(field, ty.TensorType):
                tensors.append(
                    (name, encoder(field), [next(slots) for _ in cells.references(field)])
                )
            else:
                subtrees.append((name, next(slots)))
        return plans.setdefault(type(value), (constructor.tag, cell, subtrees, tensors))

    def encode(value: Any, box: Outbox) -> list[int]:
        root, seen = (box.cell(1) >> 3) - 1, dict[int, int]()
        pending = [(value, root)]
        for node, place in pending:
            tag, cell, subtrees, tensors = plans.get(type(node)) or plan_for(node)
            if not cell.slots or id(node) in seen:
                WORDS[place] = seen.get(id(node), tag)
                continue
            WORDS[place] = seen[id(node)] = address = box.cell(cell.words)
            base, fields = (address >> 3) - 1, node.__dict__
            WORDS[base], WORDS[base + 1] = abi.IMMORTAL, cell.header
            for name, slot in subtrees:
                pending.append((fields[name], base + slot))
            for name, part, slots in tensors:
                for slot, word in zip(slots, part(fields[name], box), strict=True):
                    WORDS[base + slot] = word
        return [WORDS[root]]

    return encode
