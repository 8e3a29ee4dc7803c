"""float16 and bfloat16, which kernels hold as 16 bits, to and from float32. Ties go to even."""

from __future__ import annotations

from typing import TYPE_CHECKING

from llvmlite import ir as ll

from relayish.ir import dtypes as dt

if TYPE_CHECKING:
    from relayish.backend.kernels.vectors import Value

_SIGN, _INFINITY = -(2**31), 0x7F800000


def widened(x: Value) -> Value:
    b, target = x.builder, x.builder.module.target
    if x.dtype == dt.FLOAT16 and (target.has("f16c") or target.has("neon")):
        half, single = (_like(x, type_) for type_ in (ll.HalfType(), ll.FloatType()))
        return x.like(b.fpext(b.bitcast(x.raw, half), single), dt.FLOAT32)
    bits = x.view(dt.UINT16).astype(dt.INT32)
    if x.dtype == dt.BFLOAT16:
        return (bits << 16).view(dt.FLOAT32)
    moved = (bits & 0x7FFF) << 13
    size = (moved.view(dt.FLOAT32) * 2.0**112).view(dt.INT32)
    size = (moved >= 0x7C00 << 13).select(moved | _INFINITY, size)
    return (size | bits << 16 & _SIGN).view(dt.FLOAT32)


def narrowed(x: Value, dtype: str) -> Value:
    bits = x.view(dt.INT32)
    size = bits & ~_SIGN
    if dtype == dt.BFLOAT16:
        result = (size > _INFINITY).select(size.of(0x7FC0), size + 0x7FFF + (size >> 16 & 1) >> 16)
    else:
        normal = size - (112 << 23) + 0xFFF + (size >> 13 & 1) >> 13
        # Beside 0.5, a float32's last bit is the step of the subnormal numbers.
        small = (abs(x) + 0.5).view(dt.INT32) - 0x3F000000
        result = (abs(x) < 2.0**-14).select(small, normal.minimum(0x7C00))
        result = (size > _INFINITY).select(size.of(0x7E00), result)
    return (result | bits >> 16 & 0x8000).astype(dt.UINT16).view(dtype)


def _like(x: Value, element: ll.Type) -> ll.Type:
    return ll.VectorType(element, x.lanes) if x.lanes else element
