"""Inputs and outputs that are 8 or 16 bits wide outside a model, and 32 inside.

An entry function's attributes `narrow_inputs` and `narrow_outputs` name them. They apply only where
Python calls it: to another model, it takes and gives int32 and float32.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from relayish.ir import dtypes as dt
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk

INPUTS, OUTPUTS = "narrow_inputs", "narrow_outputs"


def held_in(dtype: str) -> dt.Element:
    """The dtype inside."""
    record = dt.of(dtype)
    return record if record not in dt.NARROW else dt.FLOAT32 if record.is_float else dt.INT32


def outer_inputs(
    source: ir.Program, names: Sequence[str], types: Sequence[ty.Type]
) -> list[ty.Type]:
    """The types of these parameters, as Python gives them."""
    dtypes = _listed(source, INPUTS)
    return [narrowed(type_, dtypes.get(name)) for name, type_ in zip(names, types, strict=True)]


def outer_result(source: ir.Program, type_: ty.Type) -> ty.Type:
    """The outputs are the tensors in the result's tuples and records, in order."""
    if not (dtypes := _listed(source, OUTPUTS)):
        return type_
    positions = itertools.count()

    def outer(part: ty.Type) -> ty.Type:
        if isinstance(part, ty.TupleType):
            return ty.map_children(part, outer)
        return narrowed(part, dtypes.get(next(positions)))

    return outer(type_)


def narrow_dtype(type_: ty.Type) -> dt.Element | None:
    return _element(type_) if _element(type_) in dt.NARROW else None


def _element(type_: ty.Type) -> dt.Element | None:
    if isinstance(type_, ty.TensorType) and isinstance(type_.dtype, ty.DType):
        return type_.element
    return None


def _listed(source: ir.Program, attribute: str) -> dict[Any, Any]:
    """Each is a pair: an input's name or an output's position, and a dtype."""
    pairs = source.main.attrs.get(attribute)
    if not isinstance(pairs, tuple) or source.entry in walk.recursive_groups(source):
        return {}
    return dict(pair for pair in pairs if isinstance(pair, tuple) and len(pair) == 2)


def narrowed(type_: ty.Type, dtype: Any) -> ty.Type:
    """The type with this dtype, if that is a narrow one which it would hold."""
    if (
        isinstance(type_, ty.TensorType)
        and dtype in dt.NARROW
        and held_in(dtype) == _element(type_)
    ):
        return ty.TensorType(type_.extent, ty.tensor((), dt.of(dtype)).dtype)
    return type_
