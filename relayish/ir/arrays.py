"""Other libraries' arrays, as NumPy arrays that a model can hold."""

from __future__ import annotations

from typing import Any

import numpy as np

from relayish.diagnostics import Span, error
from relayish.ir import types as ty


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (
        hasattr(type(value), "__dlpack__") and hasattr(type(value), "__array__")
    )


_WIDER = {"f": "float32", "i": "int32", "u": "int64"}


def as_array(value: Any, span: Span | None = None) -> np.ndarray:
    """A NumPy, torch or JAX value as an array of one of the five dtypes, widened if need be."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if "bfloat" in str(value.dtype) else value).numpy()
    if isinstance(value, np.ma.MaskedArray):
        raise error("bad-argument", "a masked array cannot enter a model", span, hint="fill it")
    array = np.asarray(value)
    if array.dtype.name in ty.ALL_DTYPES:
        return array if array.dtype.isnative else array.astype(array.dtype.name)
    fits = array.dtype.kind != "u" or array.size == 0 or array.max() < 2**63
    if array.dtype.kind in _WIDER and array.dtype.itemsize <= 8 and fits:
        return array.astype(_WIDER[array.dtype.kind])
    raise error(
        "bad-argument",
        f"a model cannot hold this array of {array.dtype}",
        span,
        hint="the dtypes are float32, float64, int32, int64 and bool",
    )
