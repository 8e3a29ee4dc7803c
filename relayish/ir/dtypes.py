"""One record for each dtype. A record is also its own name, so NumPy and files take it as it is."""

from __future__ import annotations

import functools
from typing import Any, Literal

import numpy as np

Kind = Literal["float", "int", "bool", "complex"]


class Element(str):
    """`computes_in` is the dtype in which a model holds such numbers. `of_python` marks Python's
    own numbers, which take the dtype that they meet."""

    kind: Kind
    bits: int
    signed: bool
    computes_in: Element
    of_python: bool

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_int(self) -> bool:
        return self.kind == "int"

    @property
    def itemsize(self) -> int:
        return -(-self.bits // 8)

    @property
    def sums_in(self) -> Element:
        return FLOAT64 if self.is_float else INT64

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest integer."""
        low = -(1 << self.bits - 1) * self.signed
        return low, low + (1 << self.bits) - 1

    @property
    def numpy(self) -> np.dtype[Any]:
        if self == BFLOAT16:
            import ml_dtypes

            return np.dtype(ml_dtypes.bfloat16)
        return np.dtype(self)

    def __reduce__(self) -> Any:
        return of, (str(self),)


RECORDS: dict[str, Element] = {}


def _record(
    name: str, kind: Kind, bits: int, signed: bool = True, computes_in: Element | None = None
) -> Element:
    RECORDS[name] = made = Element(name)
    made.kind, made.bits, made.signed, made.computes_in = kind, bits, signed, computes_in or made
    made.of_python = name == kind and kind != "bool"
    return made


FLOAT32, FLOAT64 = _record("float32", "float", 32), _record("float64", "float", 64)
INT32, INT64 = _record("int32", "int", 32), _record("int64", "int", 64)
BOOL = _record("bool", "bool", 1, signed=False)
COMPUTED = tuple(RECORDS.values())
"""The five that operators work on."""
COMPLEX64, COMPLEX128 = (_record(f"complex{n}", "complex", n) for n in (64, 128))
"""Native code and files hold these as pairs of floats."""

PYTHON_FLOAT = _record("float", "float", 64, computes_in=FLOAT32)
PYTHON_INT = _record("int", "int", 64, computes_in=INT64)
FLOAT16, BFLOAT16 = (_record(n, "float", 16, computes_in=FLOAT32) for n in ("float16", "bfloat16"))
INT8, INT16 = (_record(f"int{n}", "int", n, computes_in=INT32) for n in (8, 16))
UINT8, UINT16, UINT32, UINT64 = (
    _record(f"uint{n}", "int", n, signed=False, computes_in=INT64) for n in (8, 16, 32, 64)
)
NARROW = (INT8, UINT8, INT16, UINT16, FLOAT16, BFLOAT16)
"""Weights may be stored in these, and an imported model may take and give them."""


@functools.cache  # NumPy is slow to give a name
def of(dtype: str | np.dtype[Any]) -> Element:
    return RECORDS[dtype if isinstance(dtype, str) else dtype.name]


def holds(dtype: Element, integers: np.ndarray) -> bool:
    low, high = dtype.limits
    return not integers.size or low <= integers.min() and integers.max() <= high
