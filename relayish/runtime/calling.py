"""Describes calls to the `Entry` kernel, and makes one kind of call a Python function."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from relayish.boundary.convert import pack
from relayish.ir import dtypes as dt
from relayish.ir import types as ty
from relayish.ir.data import Record
from relayish.ir.dims import UNKNOWN
from relayish.ir.lists import CONS, LIST, Cons, Nil, Rows, element_of
from relayish.runtime import cells, parts, system
from relayish.runtime.addresses import word_at

Quick = Callable[[tuple[Any, ...]], Any]
_MOST_WORDS = 2048  # of the table: beyond this, compiling the checks takes longer than they save
_PYTHON_CLASSES = {dt.INT64: int, dt.FLOAT32: float, dt.FLOAT64: float, dt.BOOL: bool}
_ANY = object()  # in place of an example: inside a data type, or where only places matter
_ONE_OBJECT = 8  # METH_O
# Places in NumPy's table of C functions: PyArray_Empty, _NewFromDescr and _SetBaseObject.
_NUMPY_FUNCTIONS = {parts.EMPTY_ARRAY: 184, parts.ARRAY_OVER: 94, parts.SET_BASE: 282}


class _Unsuited(Exception):
    """A value needs converting, or is of a kind that only Python reads."""


def describe(
    types: Sequence[ty.Type], result: ty.Type
) -> tuple[tuple[parts.Part, ...], tuple[parts.Result, ...], str] | None:
    """The fields of the kernel for a function of these types, if there can be one."""
    table = _Table()
    try:
        arguments = tuple(table.part(type_, type_, _ANY) for type_ in types)
    except _Unsuited:
        return None
    results = tuple(table.result(type_, word, None) for type_, word in _leaves(result, 0))
    flat = isinstance(result, ty.TupleType) and result.names is None
    flat = flat and not any(isinstance(t, ty.TupleType) for t in ty.children(result))
    shape = "tuple" if flat else "assembles" if isinstance(result, ty.TupleType) else "only"
    return (arguments, results, shape) if len(table.words) <= _MOST_WORDS else None


def quick_call(
    types: Sequence[ty.Type],
    described: Sequence[ty.Type],
    examples: Sequence[Any],
    result: ty.Type,
    *,
    entry: int,
    main: int,
    idle: int,
    fail: Callable[[int], Any],
    decoder: Callable[[ty.Type, int], Callable[[int], Any]],
) -> Quick | None:
    """A function of a tuple of arguments like `examples`. For any others it gives None.

    `fail` raises the failure in a workspace, and `decoder` reads a type at a word of the result.
    """
    table = _Table()
    try:
        for argument in zip(types, described, examples, strict=True):
            table.part(*argument)
    except _Unsuited:
        return None
    for type_, word in _leaves(result, 0):
        table.result(type_, word, decoder(type_, word))
    words, kept = table.words, table.kept
    words[parts.IDLE], words[parts.MAIN] = idle, main
    for at, index in _NUMPY_FUNCTIONS.items():
        words[at] = word_at(_numpy_functions(), index)
    objects: tuple[Any, ...] = (
        np.ndarray,
        None,
        fail,
        lambda leaves: _assembled(result, iter(leaves)),
    )
    objects += (list, dict, Nil, Cons, "head", "tail")
    words[parts.NDARRAY : parts.FIXED] = map(id, objects)
    new = system.function(
        "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    made: Quick = new(_method(entry), (np.array(words, np.int64), objects, kept), None)
    return made


@functools.cache
def _method(entry: int) -> Any:
    """Python's PyMethodDef, which must outlive every function that is made from it."""
    name = ctypes.cast(ctypes.c_char_p(b"call"), ctypes.c_void_p).value or 0
    return (ctypes.c_int64 * 4)(name, entry, _ONE_OBJECT, 0)


@functools.cache
def _numpy_functions() -> int:
    core = sys.modules.get("numpy._core._multiarray_umath") or np.core._multiarray_umath  # type: ignore[attr-defined]
    read = system.function(
        "PyCapsule_GetPointer", ctypes.c_int64, ctypes.py_object, ctypes.c_void_p
    )
    return int(read(core._ARRAY_API, None))


def _leaves(type_: ty.Type, word: int) -> Iterator[tuple[ty.Type, int]]:
    if not isinstance(type_, ty.TupleType):
        yield type_, word
        return
    for field in type_.fields:
        yield from _leaves(field, word)
        word += len(cells.references(field))


def _assembled(type_: ty.Type, leaves: Iterator[Any]) -> Any:
    if isinstance(type_, ty.TupleType):
        return pack(type_.names, [_assembled(field, leaves) for field in type_.fields])
    return next(leaves)


class _Table:
    def __init__(self) -> None:
        self.words = [0] * parts.FIXED
        self.kept: list[Any] = []
        self.kinds: list[tuple[ty.DataType, ty.DataType]] = []
        """The data types of the tree that is being entered, each with its description."""

    def numbers(self, *words: int) -> int:
        self.words += words
        return len(self.words) - len(words)

    def objects(self, *things: Any) -> int:
        self.kept += things
        return self.numbers(*(0 if thing is None else id(thing) for thing in things))

    def part(self, type_: ty.Type, seen: ty.Type, example: Any) -> parts.Part:
        """`seen` describes all the values in this place, of which `example` is one."""
        if len(self.words) > _MOST_WORDS:
            raise _Unsuited
        if isinstance(type_, ty.TensorType):
            if type_.rank:
                return self.array(type_, seen, example)
            if type_.element in dt.NARROW:
                raise _Unsuited
            python, numpy, _ = classes = _classes(type_)
            if example is _ANY:
                python = None if type_.element == dt.FLOAT64 else python
                return parts.Number(self.objects(python, numpy, None), type_.element)
            if type(example) not in classes or not _fits(example, type_.element, 0):
                raise _Unsuited
            # Which class it has may have decided the dtype.
            only = (one if one is type(example) else None for one in classes)
            return parts.Number(self.objects(*only), type_.element)
        if isinstance(type_, ty.TupleType):
            return self.fields(type_, seen, example)
        if not isinstance(type_, ty.DataType):
            raise _Unsuited
        return self.items(type_, seen, example) if type_.data is LIST else self.tree(type_, seen)

    def array(
        self, type_: ty.TensorType, seen: ty.Type, example: Any, rows: bool = False
    ) -> parts.Array:
        rank = type_.rank + rows
        if example is not _ANY:
            if type(example) is not np.ndarray or not _fits(example, type_.element, rank):
                raise _Unsuited
        if rows and isinstance(item := element_of(seen), ty.TensorType):
            seen = ty.tensor((UNKNOWN, *item.shape), item.dtype)
        own = (*[UNKNOWN] * rows, *type_.shape)
        sizes = seen.shape if isinstance(seen, ty.TensorType) and seen.rank == rank else own
        known = (
            a.value if a.value is not None else b.value for a, b in zip(own, sizes, strict=True)
        )
        at = self.numbers(*(-1 if size is None else size for size in known))
        return parts.Array(at, type_.element, rank, rows)

    def items(self, type_: ty.DataType, seen: ty.Type, example: Any) -> parts.Items:
        """Whether a value is an array, a tuple or empty may have decided its type."""
        (item,), class_, rows = type_.args, type(example), None
        classes: list[type | None]
        if is_rows := class_ is np.ndarray:
            first, classes = _ANY, [np.ndarray, None, None]
        elif example is _ANY:
            first, classes = _ANY, [None, list, None]
        elif class_ in (list, tuple, Cons) and example:
            first, classes = next(iter(example)), [None, list, tuple if class_ is tuple else None]
        else:
            raise _Unsuited
        if isinstance(item, ty.TensorType):
            rows = self.array(item, seen, example if is_rows else _ANY, rows=True)
        elif is_rows:
            raise _Unsuited
        at = self.objects(*classes)
        self.numbers(example is _ANY)
        cell = _layout(cells.constructor_cell(type_, CONS))
        return parts.Items(at, cell, self.part(item, _inside(type_, seen)[0], first), rows)

    def fields(self, type_: ty.TupleType, seen: ty.Type, example: Any) -> parts.Fields:
        names, count, class_ = type_.names or (), len(type_.fields), type(example)
        if example is _ANY:
            class_, keys, values = Record if names else tuple, names, (_ANY,) * count
        elif class_ in (dict, Record) and names and {*(keys := tuple(example.keys()))} == {*names}:
            values = tuple(example[name] for name in names)
        elif isinstance(example, tuple) or class_ is list:
            keys, values = tuple(getattr(example, "_fields", ())), tuple(example)
            if keys != names or len(values) != count:
                raise _Unsuited
        else:
            raise _Unsuited
        at = self.objects(class_, "_fields" if class_ in (dict, Record) else None, *keys)
        self.numbers(*map(names.index, keys))
        inner = map(self.part, type_.fields, _inside(type_, seen), values)
        return parts.Fields(at, tuple(inner), bool(names))

    def tree(self, type_: ty.DataType, seen: ty.Type) -> parts.Tree | parts.Node:
        is_root = not self.kinds
        if type_ not in (own := [kind for kind, _ in self.kinds]):
            is_alike = isinstance(seen, ty.DataType) and seen.data is type_.data
            self.kinds.append((type_, cast(ty.DataType, seen) if is_alike else type_))
        if not is_root:
            return parts.Node([*own, type_].index(type_))
        # The list of kinds grows as it is read.
        found = [tuple(self.case(*k, c) for c in k[0].data.constructors) for k in self.kinds]
        self.kinds = []
        return parts.Tree(tuple(found))

    def case(self, type_: ty.DataType, seen: ty.DataType, which: ty.Constructor) -> parts.Case:
        cell = cells.constructor_cell(type_, which)
        pairs = zip(cell.fields, seen.fields(which), strict=True)
        fields = tuple(self.part(*pair, _ANY) for pair in pairs)
        at = self.objects(which.cls, *map(sys.intern, which.field_names))
        return parts.Case(at, which.tag, _layout(cell), fields)

    def result(self, type_: ty.Type, word: int, decode: object) -> parts.Result:
        item = element_of(type_) or type_
        rows = item is not type_
        if not isinstance(item, ty.TensorType) or not 0 < item.rank + rows <= 32:
            return parts.Result(self.objects(decode), word)
        at = self.objects(decode, item.element.numpy, Rows, "items")
        return parts.Result(at, word, item.element, item.rank, rows)


def _classes(type_: ty.TensorType) -> tuple[type | None, ...]:
    return _PYTHON_CLASSES.get(type_.element), np.dtype(type_.element).type, np.ndarray


def _fits(example: Any, dtype: str, rank: int) -> bool:
    is_array = type(example) is np.ndarray
    return not is_array or (example.ndim == rank and example.dtype == dt.of(dtype).numpy)


def _inside(type_: ty.Type, seen: ty.Type) -> Sequence[ty.Type]:
    own, found = ty.children(type_), ty.children(seen)
    return found if type(seen) is type(type_) and len(found) == len(own) else own


def _layout(cell: cells.Cell) -> parts.Layout:
    return parts.Layout(cell.slots, cell.spare, cell.words, cell.header)
