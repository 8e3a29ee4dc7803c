"""Other libraries' arrays, as NumPy arrays that a model can hold."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from relayish.diagnostics import Span, error
from relayish.ir import dtypes as dt


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (
        hasattr(type(value), "__dlpack__") and hasattr(type(value), "__array__")
    )


def as_array(value: Any, span: Span | None = None) -> np.ndarray:
    """A NumPy, torch or JAX value as an array of a dtype that a model has, widened if need be."""
    if hasattr(value, "detach"):
        value = value.detach().cpu().resolve_conj()
        value = (value.float() if "bfloat" in str(value.dtype) else value).numpy()
    # Naming `np.ma` imports it, which a warm start has no time for.
    if "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray):  # a slow import
        raise error("bad-argument", "a masked array cannot enter a model", span, hint="fill it")
    array = np.asarray(value)
    if (given := dt.RECORDS.get(array.dtype.name)) is not None:
        if given.signed or given.bits < 64 or not array.size or array.max() < 2**63:
            return array.astype(given.computes_in, copy=False)
    raise error(
        "bad-argument",
        f"a model cannot hold this array of {array.dtype}",
        span,
        hint="the dtypes are float32, float64, int32, int64, bool, complex64 and complex128",
    )
