"""The types of Python values.

A description is a type with no variables, so it can key a cache. Python's own numbers have the
dtypes "int" and "float", and a size in which the items of a list differ is unknown.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from relayish.diagnostics import Error
from relayish.ir import dtypes as dt
from relayish.ir import types as ty
from relayish.ir.arrays import as_array, is_array
from relayish.ir.data import Data, fields_of, record_items
from relayish.ir.dims import UNKNOWN, Dim
from relayish.ir.lists import LIST, List, NoRows, Rows, element_of, list_of

_WIDENING: tuple[str, ...] = (
    dt.PYTHON_INT,
    dt.INT32,
    dt.INT64,
    dt.PYTHON_FLOAT,
    dt.FLOAT64,
    dt.FLOAT32,
)
_WIDENING += (dt.COMPLEX128, dt.COMPLEX64)
_NUMBERS = {bool: dt.BOOL, int: dt.PYTHON_INT, float: dt.PYTHON_FLOAT, complex: dt.COMPLEX64}
_DEEPEST = 100


class Misfit(Exception):
    """A value cannot be what it is wanted as. The caller adds which argument it is in."""

    def __init__(self, message: str, code: str = "bad-argument", wanted: Any = None) -> None:
        self.message, self.code, self.wanted = message, code, wanted


def kind(value: Any) -> str:
    return "None" if value is None else f"a {type(value).__name__}"


def array_of(value: Any) -> np.ndarray:
    try:
        return as_array(value)
    except Error as failure:
        raise Misfit(failure.diagnostics[0].message) from None
    except (ValueError, TypeError, OverflowError):
        raise Misfit(f"{kind(value)} with items of different shapes is not a tensor") from None


def items_of(value: Any) -> Sequence[Any] | np.ndarray:
    """The items of anything that can be a `List`: an array gives its rows."""
    if isinstance(value, Rows | NoRows):
        return value.items[getattr(value, "start", 0) :]
    if isinstance(value, list | tuple | range):
        return value
    if isinstance(value, List):
        try:
            return list(value)
        except TypeError:
            raise Misfit("the tail of a Cons must be a list") from None
    if is_array(value) and (array := array_of(value)).ndim:
        return array
    raise Misfit(
        f"a list is needed, not {'a scalar' if is_array(value) else kind(value)}", "type-mismatch"
    )


def describe(value: Any, wanted: ty.Type | None = None) -> ty.Type:
    """`wanted` decides between a list and a tensor, where the value could be either."""
    return _column([value], wanted, 0)


def as_declared(described: ty.Type, declared: ty.Type | None, only_python: bool = False) -> ty.Type:
    """With each dtype that the boundary would convert to a declared one of its kind, as that."""
    if isinstance(described, ty.TensorType) and isinstance(declared, ty.TensorType):
        given, wanted = described.element, dt.RECORDS.get(getattr(declared.dtype, "name", ""))
        if wanted and (given.computes_in == wanted if only_python else given.kind == wanted.kind):
            return ty.tensor(described.shape, declared.element)
    inner = ty.children(declared) if declared and type(declared) is type(described) else ()
    same_names = getattr(described, "names", None) == getattr(declared, "names", None)
    if not inner or len(inner) != len(ty.children(described)) or not same_names:
        return described
    parts = iter(inner)
    return ty.map_children(described, lambda child: as_declared(child, next(parts), only_python))


def _column(values: Sequence[Any] | np.ndarray, wanted: ty.Type | None, depth: int) -> ty.Type:
    """The one type of several values."""
    if depth > _DEEPEST:
        raise Misfit("this value is nested too deeply, or contains itself", "limit")
    if isinstance(values, np.ndarray):
        if (element := element_of(wanted)) is not None and values.ndim > 1:
            inside = np.empty((0, *values.shape[2:]), values.dtype)
            return list_of(_column(inside, element, depth + 1))
        return ty.tensor(values.shape[1:], values.dtype.name)
    if not values:
        return ty.NEVER
    first = values[0]
    if first is None and all(value is None for value in values):
        return ty.NONE
    listed = isinstance(first, list | List | range)
    if isinstance(wanted, ty.TensorType) and (listed or type(first) is tuple):
        return _tensors(values)
    sequence = type(first) is tuple or (is_array(first) and first.ndim > 0)
    if isinstance(first, list) and isinstance(wanted, ty.TupleType):
        listed = False
    if listed or (sequence and element_of(wanted) is not None):
        groups = [items_of(value) for value in values]
        if all(isinstance(group, np.ndarray) for group in groups):
            return list_of(_merge([_column(g, element_of(wanted), depth + 1) for g in groups]))
        return list_of(_column([x for g in groups for x in g], element_of(wanted), depth + 1))
    if isinstance(first, Data):
        return _data(values, wanted, depth)
    record = record_items(first)
    if record is None and not isinstance(first, tuple | list):
        return _tensors(values)
    names = tuple(record) if record else None
    if isinstance(wanted, ty.TupleType) and record and len(wanted.fields) == len(record):
        if set(wanted.names or ()) == set(record) or (
            not wanted.names and isinstance(first, tuple)
        ):
            names = wanted.names
    count = len(first if record is None else record)
    rows = [tuple_fields(value, names, count) for value in values]
    fits = isinstance(wanted, ty.TupleType) and len(wanted.fields) == count
    inner = wanted.fields if fits else (None,) * count  # type: ignore[union-attr]
    columns = zip(zip(*rows, strict=True), inner, strict=True)
    return ty.TupleType(tuple(_column(c, w, depth + 1) for c, w in columns), names)


def tuple_fields(value: Any, names: tuple[str, ...] | None, count: int) -> Sequence[Any]:
    if names == ():
        if value is not None:
            raise Misfit(f"None is needed, not {kind(value)}", "type-mismatch")
        return ()
    record = record_items(value)
    if names and record is not None and record.keys() == set(names):
        return [record[name] for name in names]
    if isinstance(value, tuple | list) and len(value) == count or (not count and record == {}):
        return list(value)
    what = f"a record of {', '.join(names)}" if names else f"a tuple of {count}"
    raise Misfit(f"{what} is needed, not {kind(value)}", "type-mismatch")


def _tensors(values: Sequence[Any]) -> ty.Type:
    forms: set[tuple[tuple[int, ...], str]] = set()
    for value in values:
        if type(value) is np.ndarray and value.dtype.char in "fdil?":
            forms.add((value.shape, _NAMES[value.dtype.char]))
        elif type(value) in _NUMBERS:
            forms.add(((), _NUMBERS[type(value)]))
        elif is_array(value) or isinstance(value, np.generic | int | float):
            array = array_of(value)
            forms.add((array.shape, array.dtype.name))
        elif isinstance(value, list | tuple | List | range):
            array = array_of(value)
            leaf: Any = value
            while isinstance(leaf, list | tuple | range) and leaf:
                leaf = leaf[0]
            from_python = not isinstance(leaf, np.ndarray | np.generic | List)
            name = (
                {"f": dt.PYTHON_FLOAT, "i": dt.PYTHON_INT}.get(array.dtype.kind)
                if from_python
                else None
            )
            forms.add(
                (
                    array.shape,
                    dt.PYTHON_INT if from_python and not array.size else name or array.dtype.name,
                )
            )
        else:
            raise Misfit(f"a model cannot take {kind(value)}")
    return _merge([ty.tensor(shape, dtype) for shape, dtype in sorted(forms)])


_NAMES = {char: np.dtype(char).name for char in "fdil?"}


def _merge(types: Sequence[ty.Type]) -> ty.Type:
    first = types[0]
    if all(type_ == first for type_ in types):
        return first
    elements = [element_of(type_) for type_ in types]
    if all(elements):
        return list_of(_merge(elements))  # type: ignore[arg-type]
    tensors = [t for t in types if isinstance(t, ty.TensorType)]
    names = {t.element for t in tensors}
    if (
        len(tensors) < len(types)
        or len({t.rank for t in tensors}) > 1
        or (dt.BOOL in names and len(names) > 1)
    ):
        other = next(type_ for type_ in types if type_ != first)
        raise Misfit(
            f"the items of a list must have one type, not {first} and {other}", "type-mismatch"
        )
    sizes = [set(axis) for axis in zip(*(t.shape for t in tensors), strict=True)]
    dtype = max(names, key=lambda name: _WIDENING.index(name) if name != dt.BOOL else 0)
    return ty.tensor([axis.pop() if len(axis) == 1 else UNKNOWN for axis in sizes], dtype)


def constructor_of(value: Any, data: ty.DataDef) -> ty.Constructor:
    """A value's own class need not be the model's: a loaded model has copies of the user's."""
    own = getattr(value, "_constructor", None)
    if isinstance(own, ty.Constructor):
        if own.data is data:
            return own
        for constructor in data.constructors:
            if (constructor.name, constructor.field_names) == (own.name, own.field_names):
                return constructor
    raise Misfit(f"a {data.name} is needed, not {kind(value)}", "type-mismatch")


def _data(values: Sequence[Any], wanted: ty.Type | None, depth: int) -> ty.Type:
    data = values[0]._data
    if isinstance(wanted, ty.DataType) and wanted.data.name == data.name:
        data = wanted.data
    else:
        wanted = None
    data.complete()
    if not data.params and not data.sizes:
        return ty.DataType(data)
    columns: dict[ty.Type, list[Any]] = {param: [] for param in data.params}
    sizes: dict[Any, set[int]] = {size: set() for size in data.sizes}
    whole = ty.DataType(data, data.params)
    stack: list[tuple[Any, ty.Type]] = [(value, whole) for value in values]
    fields: dict[tuple[int, ty.Constructor], tuple[ty.Type, ...]] = {}
    seen: set[int] = set()
    while stack:
        value, type_ = stack.pop()
        if isinstance(type_, ty.TypeVar):
            columns[type_].append(value)
        elif isinstance(type_, ty.TensorType):
            for size, actual in zip(type_.shape, np.shape(value), strict=False):
                for symbol in list(size.variables())[:1] if size.value is None else ():
                    scale = size.divide(Dim.of(symbol))
                    if scale is not None and scale.value and symbol in sizes:
                        sizes[symbol].add(actual // scale.value)
        elif isinstance(type_, ty.TupleType):
            stack += zip(
                tuple_fields(value, type_.names, len(type_.fields)), type_.fields, strict=True
            )
        elif isinstance(type_, ty.DataType) and type_.data is LIST:
            stack += ((item, type_.args[0]) for item in items_of(value))
        elif isinstance(type_, ty.DataType) and id(value) not in seen:
            seen.add(id(value))
            constructor = constructor_of(value, type_.data)
            if (key := (hash(type_), constructor)) not in fields:
                fields[key] = type_.fields(constructor)
            stack += zip(fields_of(value), fields[key], strict=True)
    inner = wanted.args if wanted else (None,) * len(columns)
    args = tuple(_column(c, w, depth + 1) for c, w in zip(columns.values(), inner, strict=True))
    found = tuple(Dim.of(size.pop()) if len(size) == 1 else UNKNOWN for size in sizes.values())
    return ty.DataType(data, args, ty.Shape(found) if found else None)
