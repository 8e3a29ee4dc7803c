"""Converts Python values to exactly the form that a type names."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from relayish import limits
from relayish.boundary.describe import (
    Misfit,
    array_of,
    constructor_of,
    items_of,
    kind,
    tuple_fields,
)
from relayish.ir import dtypes as dt
from relayish.ir import types as ty
from relayish.ir.data import Data, Record, fields_of, make
from relayish.ir.lists import LIST, List, from_items

_ACCEPTS = {"float": "fi", "int": "i", "bool": "b", "complex": "cfi"}


def as_tensor(value: Any, type_: ty.TensorType, rows: bool = False) -> np.ndarray:
    """A C-ordered array of the type, or with `rows` of any number of items of the type."""
    if (
        isinstance(value, Data)
        and not isinstance(value, List)
        or isinstance(value, Record | dict | str)
    ):
        raise Misfit(f"a tensor is needed, not {kind(value)}", "type-mismatch", type_)
    array, dtype = array_of(value), type_.element.numpy
    shape = array.shape[rows:]
    if len(shape) != type_.rank or any(
        size.value not in (None, actual) for size, actual in zip(type_.shape, shape, strict=True)
    ):
        code = "shape-mismatch" if len(shape) == type_.rank else "rank-mismatch"
        raise Misfit(f"{type_} is needed, not a shape of {list(shape)}", code, type_.extent)
    if array.dtype != dtype and array.size:
        if array.dtype.kind not in _ACCEPTS[type_.element.kind]:
            raise Misfit(f"{dtype} is needed, not {array.dtype}", "dtype-mismatch", type_.dtype)
        if type_.element.is_int and not dt.holds(type_.element, array):
            raise Misfit(f"an integer here does not fit in {dtype}", "dtype-mismatch", type_.dtype)
    if array.dtype == dtype and array.flags.carray:
        return array
    with np.errstate(over="ignore"):
        return np.require(array, dtype, ["C", "A", "E"])


@functools.lru_cache(maxsize=1024)
def field_types(type_: ty.DataType, constructor: ty.Constructor) -> tuple[ty.Type, ...]:
    return type_.fields(constructor)


class Tally:
    """Counts the bytes of a result. One tensor may stand in it any number of times."""

    bytes, _next_look = 0, 1 << 16

    def add(self, count: int) -> None:
        self.bytes += count
        if self.bytes > self._next_look:
            limits.MEMORY.check_bytes(self.bytes, "this result")
            self._next_look = limits.MEMORY.value

    def copy(self, array: np.ndarray) -> np.ndarray:
        self.add(array.nbytes)
        return array.copy()


def convert(value: Any, type_: ty.Type, copy: bool = False) -> Any:
    """The value as the interpreter holds it. With `copy`, it shares no array with the original."""
    results: list[Any] = []
    copied = Tally()
    done: dict[tuple[int, ty.Type], tuple[Any, Any]] = {}
    entered: set[int] = set()
    stack: list[tuple[Any, ty.Type, Any, int]] = [(value, type_, None, 0)]
    while stack:
        value, type_, build, start = stack.pop()
        if build is not None:
            results[start:] = [build(results[start:])]
            if isinstance(value, Data):
                done[id(value), type_] = (value, results[-1])
            entered.discard(id(value))
            continue
        if isinstance(type_, ty.TensorType):
            array = as_tensor(value, type_)
            results.append(array[()] if not array.ndim else copied.copy(array) if copy else array)
            continue
        if isinstance(value, Data) and (id(value), type_) in done:
            results.append(done[id(value), type_][1])
            continue
        if id(value) in entered:
            raise Misfit("this value contains itself")
        if isinstance(type_, ty.TupleType):
            parts, types = tuple_fields(value, type_.names, len(type_.fields)), type_.fields
            build = functools.partial(pack, type_.names)
        elif isinstance(type_, ty.DataType) and type_.data is LIST:
            parts, element = items_of(value), type_.args[0]  # type: ignore[assignment]
            if isinstance(element, ty.NeverType) and not len(parts):
                results.append(from_items(()))
                continue
            if isinstance(element, ty.TensorType) and (isinstance(parts, np.ndarray) or not parts):
                rows = as_tensor(parts, element, rows=True) if len(parts) else no_rows(element)
                results.append(from_items(copied.copy(rows) if copy else rows))
                continue
            types, build = (element,) * len(parts), from_items
        elif isinstance(type_, ty.DataType):
            constructor = constructor_of(value, type_.data)
            parts, types = fields_of(value), field_types(type_, constructor)
            build = functools.partial(make, constructor)
        else:
            raise Misfit(
                NO_FUNCTIONS
                if isinstance(type_, ty.FuncType)
                else f"{kind(value)} does not fit here"
            )
        entered.add(id(value))
        stack.append((value, type_, build, len(results)))
        stack.extend((p, t, None, 0) for p, t in zip(reversed(parts), reversed(types), strict=True))
    return results[0]


NO_FUNCTIONS = "a function cannot pass between Python and a model inside another value"


def no_rows(element: ty.TensorType) -> np.ndarray:
    return np.zeros([0, *(size.value or 0 for size in element.shape)], element.element)


def pack(names: tuple[str, ...] | None, fields: Any) -> Any:
    if names is None:
        return tuple(fields)
    return Record(**dict(zip(names, fields, strict=True))) if names else None
