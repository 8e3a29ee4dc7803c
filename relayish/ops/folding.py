"""Constant folding: an operator on known values, unless it fails or its result is too large."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from relayish.ir import dtypes as dt
from relayish.ir import types as ty
from relayish.ir.quantized import (
    FEWEST_PER_SCALE,
    Quantized,
    fault_in,
    quantized,
    rearranged,
    widened,
)
from relayish.ops.record import REGISTRY, Family, Fault

# The elements that a result may have beyond those of its operands.
IN_MEMORY = 1 << 16
IN_A_FILE = 1 << 12
OF_INDICES = 1 << 20  # files spell a slice as an index for each element
_MOVES = {
    "getitem", "take", "reshape", "expand_dims", "squeeze", "transpose", "swapaxes", "moveaxis",
    "flip", "split", "concatenate", "stack", "stop_gradient",
}  # fmt: skip


def elements(value: Any) -> int:
    return sum(map(elements, value)) if isinstance(value, tuple) else int(np.size(value))


def fold(
    op: str | Callable[..., Any],
    args: Sequence[Any],
    attrs: Mapping[str, Any],
    count: int = 1,
    growth: int = IN_MEMORY,
    result: ty.Type | None = None,
    moves: bool = False,
) -> Any:
    """None leaves the work, and any failure, to the running model. `count` is the result's size.

    A view of a weight is a view here too, so it takes no memory. A quantized one stays so where the
    operator only moves its elements, which for a function `moves` says.
    """
    if any(arg is None for arg in args) or count > growth + elements(tuple(args)):
        return None
    if isinstance(op, str) and (REGISTRY[op].effect or REGISTRY[op].family is Family.MACRO):
        return None
    if isinstance(op, str) and REGISTRY[op].sees_type:
        if result is None:
            return None
        attrs = {**attrs, "result": result}
    evaluate, (first, *rest) = REGISTRY[op].evaluate if isinstance(op, str) else op, args
    try:
        with np.errstate(all="ignore"):
            if moves or op in _MOVES:
                return rearranged(lambda x: evaluate(x, *widened(tuple(rest)), **attrs), first)
            if isinstance(first, Quantized) and (kept := _dequantizing(op, first, rest, attrs)):
                return kept
            return evaluate(*widened(tuple(args)), **attrs)
    except (Fault, ValueError, IndexError, MemoryError):
        return None


def _dequantizing(op: Any, x: Quantized, others: Sequence[Any], attrs: Any) -> Quantized | None:
    """A cast of codes, less a zero point, times a scale: each step leaves them narrow."""
    if op == "astype" and getattr(attrs["dtype"], "name", None) == dt.FLOAT32:
        return x if x.dtype == dt.FLOAT32 else quantized(x.codes, 1)
    if op not in ("subtract", "multiply") or x.scale is None or np.any(x.scale != 1):
        return None
    given = np.asarray(widened(others[0]))
    if op == "multiply":
        scale, zero = given, x.zero
    elif x.zero is None and np.all(given == np.rint(given)):
        scale, zero = x.scale, given
    else:
        return None
    few = given.size * FEWEST_PER_SCALE <= x.size
    return quantized(x.codes, scale, zero) if few and not fault_in(x.codes, scale, zero) else None
