"""How data types, their values and programs are pickled.

A data type travels as a description, never as a class, so the receiver needs none of the sender's
code. It becomes the receiver's own class where there is one. Nothing here recurses along a value.
"""

from __future__ import annotations

import copyreg
import functools
import importlib
import os
import types
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from relayish.diagnostics import Origin, error
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.data import Data, Record, add_constructor, fields_of, make
from relayish.ir.lists import BUILTIN_TYPES, List, NoRows, Rows, from_items
from relayish.ir.quantized import Stored

Outline = tuple[tuple[str, tuple[str, ...]], ...]
"""Each constructor's name, and the names of its fields."""

# A token names one data type in every process that it has reached, so that values can come back.
_tokens: weakref.WeakKeyDictionary[ty.DataDef, str] = weakref.WeakKeyDictionary()
_known: weakref.WeakValueDictionary[str, ty.DataDef] = weakref.WeakValueDictionary()
_without_fields: weakref.WeakSet[ty.DataDef] = weakref.WeakSet()


def _outline(data: ty.DataDef) -> Outline:
    return tuple((c.name, c.field_names) for c in data.constructors)


def _reduce_data(data: ty.DataDef) -> Any:
    if data.builtin:
        return _builtin, (data.name,)
    token = _tokens.setdefault(data.complete(), os.urandom(16).hex())
    _known.setdefault(token, data)
    classes = (base for c in data.constructors[:1] if c.cls for base in c.cls.__mro__)
    root = next((base for base in classes if Data in base.__bases__), None)
    home = (root.__module__, root.__qualname__) if root else ("", "")
    fields = data.params, data.sizes, [tuple(map(_bare, c.field_types)) for c in data.constructors]
    return _find_data, (token, home, data.name, _outline(data)), fields, None, None, _set_fields


def _bare(type_: ty.Type) -> ty.Type:
    """Without origins, which would take the text of the user's file along with every value."""
    type_ = ty.map_children(type_, _bare)
    match type_:
        case ty.TensorType():
            return ty.tensor([size.at(None) for size in type_.shape], type_.element)
        case ty.TupleType(fields, names):
            return ty.TupleType(fields, names)
        case ty.DataType(data, args, ty.Shape(sizes)):
            return ty.DataType(data, args, ty.Shape(tuple(size.at(None) for size in sizes)))
        case ty.DataType(data, args, sizes):
            return ty.DataType(data, args, sizes)
    return type_


def _builtin(name: str) -> ty.DataDef:
    return next(data for data in BUILTIN_TYPES if data.name == name)


def _find_data(token: str, home: tuple[str, str], name: str, outline: Outline) -> ty.DataDef:
    for data in (_known.get(token), None if token in _known else _imported(*home)):
        if data is not None and _outline(data) == outline:
            break
    else:
        data = _rebuilt(name, outline)
    _tokens.setdefault(data, token)
    if _outline(first := _known.setdefault(token, data)) == outline:
        return first  # another thread may have been quicker
    return data


def _imported(module: str, path: str) -> ty.DataDef | None:
    try:
        found = functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError, ValueError):
        return None
    return found._data if isinstance(found, type) and issubclass(found, Data) else None


def _rebuilt(name: str, outline: Outline) -> ty.DataDef:
    alone = len(outline) == 1 and outline[0][0] == name and outline[0][1]
    body = {"__annotations__": dict.fromkeys(alone or (), Any)}
    root: Any = types.new_class(name, (Data,), {"scope": {}}, lambda space: space.update(body))
    for constructor, fields in () if alone else outline:
        add_constructor(root, constructor, dict.fromkeys(fields, Any))
    data: ty.DataDef = root._data
    data.resolve = None
    _without_fields.add(data)
    return data


def _set_fields(data: ty.DataDef, fields: Any) -> None:
    """A second step, since the fields of a recursive type refer to it."""
    if data in _without_fields:
        data.params, data.sizes, types_ = fields
        for constructor, field_types in zip(data.constructors, types_, strict=True):
            constructor.field_types = field_types
        _without_fields.discard(data)


def _constructor(data: ty.DataDef, tag: int) -> ty.Constructor:
    return data.constructors[tag]


def reduce_value(root: Data) -> Any:
    """A table of parts, each after those that it holds. A shared part is listed once."""
    table: list[tuple[Any, Any]] = []
    places: dict[
        int, tuple[int, Any]
    ] = {}  # it keeps each part alive, so that its id stays its own
    entered: set[int] = set()
    stack: list[tuple[Any, Any, Sequence[Any]]] = [(root, None, ())]
    while stack:
        value, form, parts = stack.pop()
        if id(value) in places:
            continue
        if form is None and (opened := _opened(value)):
            if id(value) in entered:
                raise error("bad-argument", "this value contains itself")
            entered.add(id(value))
            stack.append((value, *opened))
            stack += ((part, None, ()) for part in opened[1])
            continue
        places[id(value)] = len(table), value
        table.append((form, value if form is None else [places[id(p)][0] for p in parts]))
    return _assemble, (table,)


def _opened(value: Any) -> tuple[Any, Sequence[Any]] | None:
    """What makes a value again, and from which parts."""
    if isinstance(value, Rows | NoRows) and isinstance(value.items, np.ndarray):
        return "rows", [np.asarray(value)]
    if isinstance(value, List):
        return "List", list(value)
    if isinstance(value, Data):
        return value._constructor, fields_of(value)
    if isinstance(value, Record):
        return tuple(value.keys()), tuple(value)
    return (type(value).__name__, value) if type(value) in (tuple, list) else None


_FORMS: dict[str, Any] = {
    "rows": lambda parts: from_items(parts[0]), "List": from_items, "tuple": tuple, "list": list,
}  # fmt: skip


def _assemble(table: Sequence[tuple[Any, Any]]) -> Any:
    made: list[Any] = []
    for form, content in table:
        parts = [] if form is None else [made[place] for place in content]
        if isinstance(form, ty.Constructor):
            made.append(make(form, parts))
        elif isinstance(form, tuple):
            made.append(Record(**dict(zip(form, parts, strict=True))))
        else:
            made.append(content if form is None else _FORMS[form](parts))
    return made[-1]


def _reduce_program(program: ir.Program) -> Any:
    """Inner blocks go first, so that pickle does not recurse through the nesting."""
    blocks = [b for f in program.functions.values() for b in walk.all_blocks(f.body)]
    return _program, (blocks[::-1], dict(program.functions), program.entry)


def _program(blocks: Any, functions: dict[str, ir.Function], entry: str) -> ir.Program:
    return ir.Program(functions, entry)


def _weight(name: str, value: Stored, span: Any) -> ir.Atom:
    return ir.constant(value, name, span)


def _reduce_weight(weight: ir.Weight) -> Any:
    return _weight, (weight.name, weight.stored, weight.span)


copyreg.pickle(ty.DataDef, _reduce_data)
copyreg.pickle(ty.Constructor, lambda c: (_constructor, (c.data, c.tag)))
copyreg.pickle(ir.Program, _reduce_program)
copyreg.pickle(ir.Weight, _reduce_weight)
copyreg.pickle(Origin, lambda origin: (Origin, (origin.span, origin.what)))
