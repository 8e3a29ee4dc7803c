"""What inference starts from: the types of literals and of annotations."""

from __future__ import annotations

from typing import Any

import numpy as np

from relayish.diagnostics import Origin
from relayish.ir import dtypes as dt
from relayish.ir import types as ty
from relayish.ir.dims import Dim, DimVar
from relayish.ops.record import Static
from relayish.typeinfer.instance import Inferred


def instantiate(type_: ty.Type, variables: dict[Any, Any], rigid: bool = False) -> ty.Type:
    """A written type, with `variables` giving this use its own copy of each variable."""

    def own(variable: Any, make: Any) -> Any:
        if variable not in variables:
            variables[variable] = make()
        return variables[variable]

    def size(given: Dim) -> Dim:
        return given.substitute(lambda v: own(v, lambda: Dim.of(DimVar(v.name, rigid))))

    def copy(part: ty.Type) -> ty.Type:
        if isinstance(part, ty.TypeVar):
            return own(part.name or part, ty.TypeVar)
        if isinstance(part, ty.DataType) and part.sizes is None and part.data.sizes:
            # A bare `Tree` leaves its sizes open; it does not share the function's names.
            sizes = ty.Shape(tuple(Dim.of(DimVar(s.name)) for s in part.data.sizes))
            return ty.DataType(part.data, tuple(map(copy, part.args)), sizes, part.origin)
        part = ty.map_dims(ty.map_children(part, copy), size)
        if isinstance(part, ty.TensorType):
            extent, dtype = part.extent, part.dtype
            if isinstance(extent, ty.ShapeVar):
                extent = ty.ShapeVar()
            if isinstance(dtype, ty.DTypeVar):
                dtype = ty.DTypeVar(dtype.allowed)
            return ty.TensorType(extent, dtype)
        return part

    return copy(type_)


def literal(number: Any, origin: Origin) -> Inferred:
    """A Python number takes the dtype that it meets; a NumPy scalar keeps its own."""
    dtype: ty.DType | ty.DTypeVar
    if isinstance(number, np.generic | bool):
        dtype = ty.DType(dt.BOOL if isinstance(number, bool) else number.dtype.name, origin)
    elif isinstance(number, float):
        dtype = ty.DTypeVar(ty.FLOATS, origin)
    else:
        dtype = ty.DTypeVar(ty.NUMBERS, origin, dt.PYTHON_INT)
    value = Inferred(ty.TensorType(ty.Shape((), origin), dtype), weak=type(number) is int)
    if isinstance(number, int | np.integer) and not isinstance(number, bool):
        value.static = lambda: Dim.of(int(number), origin)
    return value


def item_of(whole: Inferred, position: int, type_: ty.Type) -> Inferred:
    def static() -> Static:
        known = whole.static() if whole.static else None
        return known[position] if isinstance(known, tuple) and position < len(known) else None

    return Inferred(type_, static if whole.static else None, whole.cost + 1, whole.weak)
