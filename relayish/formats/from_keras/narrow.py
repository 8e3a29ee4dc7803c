"""Keras's 8- and 16-bit values, which a model holds in a wider dtype: wrapped or rounded alike."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from relayish import ops
from relayish.diagnostics import error
from relayish.formats.importing import Traced
from relayish.ir import dtypes as dt
from relayish.ir.graph import here

# The bits after the point, the least normal exponent, and the largest number.
_HALVES = {"float16": (10, -14, 65504.0), "bfloat16": (7, -126, 3.3895313892515355e38)}
_MOVES = (
    "getitem", "concat", "concatenate", "stack", "split", "expanddims", "squeeze", "flip",
    "reverse", "transpose", "swapaxes", "reshape", "broadcastto", "identity", "stopgradient",
    "copy", "where", "maximum", "minimum", "clip", "clipbyvalue", "max", "min", "reducemax",
    "reducemin", "sign", "relu", "relu6", "floordiv", "floordivide", "mod", "floormod",
)  # fmt: skip
_WRAPS = ("add", "subtract", "multiply", "negative", "square", "abs", "absolute", "pow", "power")
_COUNTS = ("argmax", "argmin", "shape")
_COMPUTING_LAYERS = ("Add", "Subtract", "Multiply")


def is_narrow(dtype: Any) -> bool:
    return dtype in dt.RECORDS and dtype not in dt.COMPUTED and not dt.of(dtype).of_python


def narrowed(x: Traced, dtype: str) -> Any:
    """What is left of `x`, which is of the dtype's own kind, once it is stored so."""
    if dtype not in _HALVES:
        size, wide = 1 << dt.of(dtype).bits, ops.astype(x, dt.INT64)
        low = size // 2 * dt.of(dtype).signed
        return ops.astype((wide + low) % size - low, x.element)
    digits, least, largest = _HALVES[dtype]
    size = ops.maximum(ops.abs(wide := ops.astype(x, dt.FLOAT64)), 2.0**least)
    near = 2.0 ** ops.rint(ops.log(size) / math.log(2))
    step = ops.where(near > size, near / 2, near) / 2**digits
    rounded = ops.rint(wide / step) * step
    beyond = ops.isinf(wide) | (ops.abs(rounded) > largest)
    return ops.astype(ops.where(beyond, wide * math.inf, rounded), x.element)


def result_of(kind: str, y: Traced, operands: Sequence[tuple[str, str | None]]) -> tuple[Any, Any]:
    """A layer's or an operation's result, and its narrow dtype if it has one.

    `operands` has each tensor's dtype in the model, and its narrow one.
    """
    name = kind.removeprefix("op:").lower()
    alike = {narrow for held, narrow in operands if dt.of(held).kind == y.element.kind}
    if not any(alike) or None in alike or name in _COUNTS:
        return y, None
    dtype, *others = map(str, alike)
    is_operation = kind.startswith("op:")
    if not is_operation and y.element.is_float:
        return y, None  # A layer computes in its own dtype.
    if not others and (name in _MOVES or not (is_operation or kind in _COMPUTING_LAYERS)):
        return y, dtype
    if not others and (name in _WRAPS or y.element.is_float):
        return narrowed(y, dtype), dtype
    listed = " and ".join(sorted([dtype, *others]))
    raise error(
        "unsupported-operator", f"relayish lacks `{name}` of {listed}", here(), hint="cast it first"
    )
