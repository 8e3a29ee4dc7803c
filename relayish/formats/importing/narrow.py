"""Values of 8 and 16 bits, which a model holds in 32: wrapped, rounded, and turned to codes."""

from __future__ import annotations

from typing import Any

import numpy as np

from relayish import ops
from relayish.formats.importing.values import Traced
from relayish.ir import dtypes as dt
from relayish.ir import types as ty
from relayish.ops.quantization import rounded_to


def narrowed(x: Traced, dtype: str) -> Any:
    """What is left of `x`, which is of the dtype's own kind, once it is stored so."""
    if (record := dt.of(dtype)).is_float:
        return rounded_to(x, record)
    wide, low = x if record.bits < 32 else ops.astype(x, dt.INT64), record.limits[0]
    return ops.astype(((wide - low) & (1 << record.bits) - 1) + low, x.element)


def to_codes(x: Any, scale: Any, zero: Any, dtype: str) -> Any:
    """The nearest that the dtype has, as int32. `zero` is int32."""
    (low, high), zero = dt.of(dtype).limits, ops.astype(zero, ty.float32)
    return ops.astype(ops.clip(ops.rint(x / scale) + zero, low, high), ty.int32)


def from_codes(codes: Any, scale: Any, zero: Any) -> Any:
    is_zero = not isinstance(zero, Traced) and not np.any(zero)
    return ops.astype(codes if is_zero else codes - zero, ty.float32) * scale
