"""The data types that every program knows: List, Option and a rose Tree."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from relayish.diagnostics import error
from relayish.ir import types as ty
from relayish.ir.data import Data

T = TypeVar("T")


class List(Data, Generic[T]):
    """`Nil()` or `Cons(head, tail)`. It has a length, iterates, indexes and stacks."""

    def __iter__(self) -> Iterator[Any]:
        cell: Any = self
        while type(cell) is Cons:
            yield cell.head
            cell = cell.tail
        if not isinstance(cell, Nil):
            yield from cell

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        return not isinstance(self, Nil)

    def __getitem__(self, index: Any) -> Any:
        picked = list(self)[index]
        return from_items(picked) if isinstance(index, slice) else picked

    def __reversed__(self) -> Iterator[Any]:
        return reversed(list(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        try:
            return np.array(list(self), dtype)
        except ValueError:
            raise error("bad-argument", "the items of this list differ in shape") from None

    def __repr__(self) -> str:
        items = list(self)
        shown = [str(x) if isinstance(x, np.generic) else repr(x) for x in items[:20]]
        more = [f"... {len(items) - 20} more"] if len(items) > 20 else []
        return f"List([{', '.join(shown + more)}])"


class Nil(List[T]):
    pass


class Cons(List[T]):
    head: T
    tail: List[T]


class Option(Data, Generic[T]):
    """`Nothing()` or `Some(value)`."""


class Nothing(Option[T]):
    pass


class Some(Option[T]):
    value: T


class Tree(Data, Generic[T]):
    """A rose tree: `Rose(value, children)`."""


class Rose(Tree[T]):
    value: T
    children: List[Tree[T]]


class Rows(Cons[Any], view=True):
    """A list that is the rows of an array, or the items of a Python sequence, from `start` on."""

    items: Any
    start: int = 0

    @property
    def head(self) -> Any:
        return self.items[self.start]

    @property
    def tail(self) -> List[Any]:  # type: ignore[override]
        return from_items(self.items, self.start + 1)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items[self.start :])

    def __len__(self) -> int:
        return len(self.items) - self.start

    def __getitem__(self, index: Any) -> Any:
        picked = (self.items[self.start :] if self.start else self.items)[index]
        return from_items(picked) if isinstance(index, slice) else picked

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if isinstance(self.items, np.ndarray):
            rows = self.items[self.start :]
            return np.array(rows, dtype) if copy else np.asarray(rows, dtype)
        return super().__array__(dtype, copy)


class NoRows(Nil[Any], view=True):
    """An empty list that stacks to the right rank and dtype."""

    items: np.ndarray

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.items, dtype)


def from_items(items: Sequence[Any] | np.ndarray, start: int = 0) -> List[Any]:
    """A list over `items`, which it shares."""
    cell: Any
    if start < len(items):
        cell = object.__new__(Rows)
        cell.__dict__.update(items=items, start=start)
    elif isinstance(items, np.ndarray):
        cell = object.__new__(NoRows)
        cell.__dict__["items"] = items[:0]
    else:
        cell = Nil()
    return cell


BUILTIN_TYPES = {cls._data.complete(): cls for cls in (List, Option, Tree)}
for _data in BUILTIN_TYPES:
    _data.builtin = True
LIST = List._data
NIL, CONS = LIST.constructors


def list_of(element: ty.Type) -> ty.DataType:
    return ty.DataType(LIST, (element,))


def element_of(type_: ty.Type | None) -> ty.Type | None:
    """The element type, if `type_` is a list."""
    return type_.args[0] if isinstance(type_, ty.DataType) and type_.data is LIST else None
