"""Describes a kind of call to the `Entry` kernel, and makes that a Python function."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from relayish.backend import layout
from relayish.backend.addresses import word_at
from relayish.backend.kernels import entry
from relayish.boundary.convert import pack
from relayish.ir import types as ty
from relayish.ir.data import Data, Record
from relayish.ir.lists import LIST, Rows, element_of

Quick = Callable[[tuple[Any, ...]], Any]
_MOST_WORDS = 2048  # of the table: beyond this, compiling the checks takes longer than they save
_PYTHON_CLASSES = {"int64": int, "float32": float, "float64": float, "bool": bool}
_ONE_OBJECT = 8  # METH_O
# Places in NumPy's table of C functions: PyArray_Empty, _NewFromDescr and _SetBaseObject.
_NUMPY_FUNCTIONS = {entry.EMPTY_ARRAY: 184, entry.ARRAY_OVER: 94, entry.SET_BASE: 282}


class _Unsuited(Exception):
    """A value needs converting, or is of a kind that only Python reads."""


def quick_call(
    types: Sequence[ty.Type],
    examples: Sequence[Any],
    result: ty.Type,
    *,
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
        arguments = tuple(map(table.part, types, examples))
    except _Unsuited:
        return None
    results = tuple(table.result(t, word, decoder(t, word)) for t, word in _leaves(result, 0))
    if len(table.words) > _MOST_WORDS:
        return None
    flat = isinstance(result, ty.TupleType) and not result.names
    flat = flat and not any(isinstance(t, ty.TupleType) for t in ty.children(result))
    shape = "tuple" if flat else "assembles" if isinstance(result, ty.TupleType) else "only"
    words, kept = table.words, table.kept
    words[entry.IDLE], words[entry.MAIN] = idle, main
    for at, index in _NUMPY_FUNCTIONS.items():
        words[at] = word_at(_numpy_functions(), index)
    objects = (np.ndarray, None, fail, lambda leaves: _assembled(result, iter(leaves)))
    words[entry.NDARRAY : entry.FIXED] = map(id, objects)
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    method = _method(entry.Entry(arguments, results, shape))
    context = (np.array(words, np.int64), objects, kept)
    made: Quick = new(("PyCFunction_NewEx", ctypes.pythonapi))(method, context, None)
    return made


@functools.cache
def _method(kernel: entry.Entry) -> Any:
    """Python's PyMethodDef, which must outlive every function that is made from it."""
    name = ctypes.cast(ctypes.c_char_p(b"call"), ctypes.c_void_p).value or 0
    return (ctypes.c_int64 * 4)(name, kernel.address(), _ONE_OBJECT, 0)


@functools.cache
def _numpy_functions() -> int:
    core = sys.modules.get("numpy._core._multiarray_umath") or np.core._multiarray_umath  # type: ignore[attr-defined]
    read = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_void_p)
    return int(read(("PyCapsule_GetPointer", ctypes.pythonapi))(core._ARRAY_API, None))


def _leaves(type_: ty.Type, word: int) -> Iterator[tuple[ty.Type, int]]:
    if not isinstance(type_, ty.TupleType):
        yield type_, word
        return
    for field in type_.fields:
        yield from _leaves(field, word)
        word += len(layout.references(field))


def _assembled(type_: ty.Type, leaves: Iterator[Any]) -> Any:
    if isinstance(type_, ty.TupleType):
        return pack(type_.names, [_assembled(field, leaves) for field in type_.fields])
    return next(leaves)


class _Table:
    def __init__(self) -> None:
        self.words = [0] * entry.FIXED
        self.kept: list[Any] = []

    def numbers(self, *words: int) -> int:
        self.words += words
        return len(self.words) - len(words)

    def objects(self, *things: Any) -> int:
        self.kept += things
        return self.numbers(*(0 if thing is None else id(thing) for thing in things))

    def part(self, type_: ty.Type, example: Any) -> entry.Part:
        item = element_of(type_) or type_
        if type(example) is np.ndarray and isinstance(item, ty.TensorType):
            rows = item is not type_
            if example.ndim != item.rank + rows or (rows and not len(example)):
                raise _Unsuited
            if example.dtype != item.element:
                raise _Unsuited
            return entry.Array(self.numbers(*example.shape), item.element, example.ndim, rows)
        if isinstance(type_, ty.TensorType) and type(example) in (classes := _classes(type_)):
            # Which class it has may have decided the dtype.
            only = (class_ if class_ is type(example) else None for class_ in classes)
            return entry.Number(self.objects(*only), type_.element)
        if isinstance(type_, ty.TupleType):
            return self.fields(type_, example)
        if isinstance(type_, ty.DataType) and type_.data is not LIST and isinstance(example, Data):
            return entry.Tree(tuple(self.case(type_, c) for c in type_.data.constructors))
        raise _Unsuited

    def fields(self, type_: ty.TupleType, example: Any) -> entry.Fields:
        """A list or a dict could change, and drop an array, while native code reads it."""
        named = type(example) is Record
        if not named and not isinstance(example, tuple):
            raise _Unsuited
        names = tuple(example.keys() if named else getattr(example, "_fields", ()))
        if names != (type_.names or ()) or len(example) != len(type_.fields):
            raise _Unsuited
        at = self.objects(type(example), *(("_fields", *names) if named else ()))
        return entry.Fields(at, tuple(map(self.part, type_.fields, example)), named)

    def case(self, type_: ty.DataType, constructor: ty.Constructor) -> entry.Case:
        """Trees differ from call to call, so only sizes that the type fixes can be checked."""
        cell, parts = layout.constructor_cell(type_, constructor), list[Any]()
        for field in cell.fields:
            if field == type_:
                parts.append(None)
            elif not isinstance(field, ty.TensorType) or any(d.value is None for d in field.shape):
                raise _Unsuited
            elif field.rank:
                at = self.numbers(*(size.value or 0 for size in field.shape))
                parts.append(entry.Array(at, field.element, field.rank))
            else:
                python, numpy = _classes(field)
                python = None if field.element == "float64" else python
                parts.append(entry.Number(self.objects(python, numpy), field.element))
        at = self.objects(constructor.cls, *map(sys.intern, constructor.field_names))
        return entry.Case(at, constructor.tag, cell.header, cell.words, cell.slots, tuple(parts))

    def result(self, type_: ty.Type, word: int, decode: Callable[[int], Any]) -> entry.Result:
        item = element_of(type_) or type_
        rows = item is not type_
        if not isinstance(item, ty.TensorType) or not 0 < item.rank + rows <= 32:
            return entry.Result(self.objects(decode), word)
        at = self.objects(decode, np.dtype(item.element), Rows, "items")
        return entry.Result(at, word, item.element, item.rank, rows)


def _classes(type_: ty.TensorType) -> tuple[type | None, ...]:
    return () if type_.rank else (_PYTHON_CLASSES.get(type_.element), np.dtype(type_.element).type)
