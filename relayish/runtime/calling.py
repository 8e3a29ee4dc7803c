"""Describes calls to the `Entry` kernel, and makes one kind of call a Python function."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from relayish.boundary.convert import pack
from relayish.ir import dtypes as dt
from relayish.ir import types as ty
from relayish.ir.data import Record
from relayish.ir.lists import LIST, Rows, element_of
from relayish.runtime import cells, parts, system
from relayish.runtime.addresses import word_at

Quick = Callable[[tuple[Any, ...]], Any]
_MOST_WORDS = 2048  # of the table: beyond this, compiling the checks takes longer than they save
_PYTHON_CLASSES = {dt.INT64: int, dt.FLOAT32: float, dt.FLOAT64: float, dt.BOOL: bool}
_ANY = object()  # in place of an example, where only the places in the table matter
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
        arguments = tuple(table.part(type_, _ANY) for type_ in types)
    except _Unsuited:
        return None
    results = tuple(table.result(type_, word, None) for type_, word in _leaves(result, 0))
    flat = isinstance(result, ty.TupleType) and result.names is None
    flat = flat and not any(isinstance(t, ty.TupleType) for t in ty.children(result))
    shape = "tuple" if flat else "assembles" if isinstance(result, ty.TupleType) else "only"
    return (arguments, results, shape) if len(table.words) <= _MOST_WORDS else None


def quick_call(
    types: Sequence[ty.Type],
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
        for type_, example in zip(types, examples, strict=True):
            table.part(type_, example)
    except _Unsuited:
        return None
    for type_, word in _leaves(result, 0):
        table.result(type_, word, decoder(type_, word))
    words, kept = table.words, table.kept
    words[parts.IDLE], words[parts.MAIN] = idle, main
    for at, index in _NUMPY_FUNCTIONS.items():
        words[at] = word_at(_numpy_functions(), index)
    objects = (np.ndarray, None, fail, lambda leaves: _assembled(result, iter(leaves)))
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

    def numbers(self, *words: int) -> int:
        self.words += words
        return len(self.words) - len(words)

    def objects(self, *things: Any) -> int:
        self.kept += things
        return self.numbers(*(0 if thing is None else id(thing) for thing in things))

    def part(self, type_: ty.Type, example: Any) -> parts.Part:
        item = element_of(type_) or type_
        if isinstance(item, ty.TensorType):
            rows = item is not type_
            rank, is_array = item.rank + rows, type(example) is np.ndarray
            if is_array and (example.ndim != rank or example.dtype != item.element.numpy):
                raise _Unsuited
            if not rank and item.element in dt.NARROW:
                raise _Unsuited
            if not rank:
                if example is not _ANY and type(example) not in _classes(item):
                    raise _Unsuited
                # Which class it has may have decided the dtype.
                only = (one if one is type(example) else None for one in _classes(item))
                return parts.Number(self.objects(*only), item.element)
            if example is not _ANY and (not is_array or (rows and not len(example))):
                raise _Unsuited
            at = self.numbers(*(example.shape if is_array else [0] * rank))
            return parts.Array(at, item.element, rank, rows)
        if isinstance(type_, ty.TupleType):
            return self.fields(type_, example)
        if isinstance(type_, ty.DataType) and type_.data is not LIST:
            return parts.Tree(tuple(self.case(type_, c) for c in type_.data.constructors))
        raise _Unsuited

    def fields(self, type_: ty.TupleType, example: Any) -> parts.Fields:
        """A list or a dict could change, and drop an array, while native code reads it."""
        names, is_record = type_.names or (), type(example) is Record
        if example is _ANY:
            example, own = (_ANY,) * len(type_.fields), names
        else:
            own = tuple(example.keys() if is_record else getattr(example, "_fields", ()))
        if not (is_record or isinstance(example, tuple)) or own != names:
            raise _Unsuited
        if len(example) != len(type_.fields) or (is_record and not names):
            raise _Unsuited
        at = self.objects(type(example), "_fields" if is_record else None, *names)
        return parts.Fields(at, tuple(map(self.part, type_.fields, example)), bool(names))

    def case(self, type_: ty.DataType, constructor: ty.Constructor) -> parts.Case:
        """Trees differ from call to call, so only sizes that the type fixes can be checked."""
        cell, fields = cells.constructor_cell(type_, constructor), list[Any]()
        for field in cell.fields:
            if field == type_:
                fields.append(None)
            elif not isinstance(field, ty.TensorType) or any(d.value is None for d in field.shape):
                raise _Unsuited
            elif field.rank:
                at = self.numbers(*(size.value or 0 for size in field.shape))
                fields.append(parts.Array(at, field.element, field.rank))
            else:
                python, numpy, _ = _classes(field)
                python = None if field.element == dt.FLOAT64 else python
                fields.append(parts.Number(self.objects(python, numpy, None), field.element))
        at = self.objects(constructor.cls, *map(sys.intern, constructor.field_names))
        return parts.Case(at, constructor.tag, cell.header, cell.words, cell.slots, tuple(fields))

    def result(self, type_: ty.Type, word: int, decode: object) -> parts.Result:
        item = element_of(type_) or type_
        rows = item is not type_
        if not isinstance(item, ty.TensorType) or not 0 < item.rank + rows <= 32:
            return parts.Result(self.objects(decode), word)
        at = self.objects(decode, item.element.numpy, Rows, "items")
        return parts.Result(at, word, item.element, item.rank, rows)


def _classes(type_: ty.TensorType) -> tuple[type | None, ...]:
    return _PYTHON_CLASSES.get(type_.element), np.dtype(type_.element).type, np.ndarray
