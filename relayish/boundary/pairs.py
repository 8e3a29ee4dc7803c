"""Complex tensors as native code and files hold them: floats, with a last axis for the parts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from relayish.boundary.convert import field_types, pack
from relayish.ir import types as ty
from relayish.ir.data import fields_of, make
from relayish.ir.dims import Dim
from relayish.ir.lists import element_of, from_items


def is_complex(type_: ty.Type | None) -> bool:
    return isinstance(type_, ty.TensorType) and getattr(type_.dtype, "name", "") in ty.COMPLEXES


def holds_complex(*types: ty.Type) -> bool:
    return any(is_complex(part) for type_ in types for part in ty.parts(type_))


def paired(type_: ty.Type) -> ty.Type:
    if isinstance(type_, ty.TensorType) and is_complex(type_):
        return ty.tensor((*type_.shape, Dim.of(2)), f"float{type_.element.bits // 2}")
    return ty.map_children(type_, paired)


def _to_pairs(z: Any) -> np.ndarray:
    return np.asarray(z, order="C")[..., None].view(z.real.dtype)


def _from_pairs(x: np.ndarray) -> Any:
    return x.view(np.complex64 if x.itemsize == 4 else np.complex128)[..., 0][()]


def converter(type_: ty.Type, to_pairs: bool) -> Callable[[Any], Any]:
    """For values of a type that may be complex, as `boundary.convert` gives them."""
    if not holds_complex(type_):
        return lambda value: value
    if isinstance(type_, ty.TensorType):
        return _to_pairs if to_pairs else _from_pairs
    if isinstance(type_, ty.TupleType):
        parts = [converter(field, to_pairs) for field in type_.fields]
        names = type_.names
        keys = names or range(len(parts))
        return lambda value: pack(names, [f(value[k]) for f, k in zip(parts, keys, strict=True)])
    if (item := element_of(type_)) is not None:
        part = converter(item, to_pairs)
        return lambda value: from_items([part(x) for x in value])

    def data(value: Any) -> Any:
        assert isinstance(type_, ty.DataType)
        fields = zip(field_types(type_, value._constructor), fields_of(value), strict=True)
        return make(value._constructor, [converter(t, to_pairs)(x) for t, x in fields])

    return data
