"""Keras's 8- and 16-bit values, which a model holds in a wider dtype: wrapped or rounded alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from relayish.diagnostics import error
from relayish.formats.importing import Traced
from relayish.formats.importing.narrow import narrowed
from relayish.ir import dtypes as dt
from relayish.ir.graph import here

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
