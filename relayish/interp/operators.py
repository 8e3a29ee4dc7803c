"""Applies an operator's NumPy meaning, with the checks on sizes that were left to run time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.dims import Dim
from relayish.ops.record import REGISTRY, SIZES_DIFFER, Family, Fault


def evaluate(let: ir.Let, args: Sequence[Any]) -> Any:
    expr = let.expr
    assert isinstance(expr, ir.Prim)
    op = REGISTRY[expr.op]
    try:
        if op.sees_type:
            result = op.evaluate(*args, **expr.attrs, result=let.targets[0].type)
        else:
            result = op.evaluate(*args, **expr.attrs)
    except (ValueError, IndexError) as cause:
        if "too big" in str(cause) or "Maximum allowed" in str(cause):
            raise MemoryError from None
        shapes = " and ".join(str(list(a.shape)) for a in args if isinstance(a, np.ndarray))
        detail = f"shapes {shapes}" if shapes else "these shapes"
        raise Fault("shape-mismatch", f"`{op.name}` cannot work on {detail}") from None
    if type(result) is np.ndarray:
        if not result.ndim:
            return result[()]
        for declared, given, needed in _stretched(expr, args, result):
            for size, actual, wanted in zip(
                declared[::-1], given[::-1], needed[::-1], strict=False
            ):
                # Only a size that is known to be 1 broadcasts, not one that happens to be.
                if actual != wanted and size.value != 1:
                    raise Fault("shape-mismatch", SIZES_DIFFER.format(actual, wanted))
    return result


def _stretched(
    expr: ir.Prim, args: Sequence[Any], result: np.ndarray
) -> Iterator[tuple[Sequence[Dim], Sequence[int], Sequence[int]]]:
    """For each operand that NumPy may have broadcast: its sizes, its shape, and its new shape."""

    def sizes(operand: int) -> Sequence[Dim]:
        return ir.tensor_of(expr.args[operand]).shape

    if REGISTRY[expr.op].family is Family.ELEMENTWISE or expr.op == "broadcast_to":
        for i, arg in enumerate(args):
            if type(arg) is np.ndarray and arg.shape != result.shape:
                yield sizes(i), arg.shape, result.shape
    elif expr.op == "matmul" and args[0].ndim > 2 and args[1].ndim > 2:
        for i in range(2):
            yield sizes(i)[:-2], args[i].shape[:-2], result.shape[:-2]
    elif expr.op in ("scatter", "take_along_axis", "put_along_axis"):
        x, positions = args[:2]
        axis = expr.attrs["axis"] % x.ndim
        middle = positions.shape if expr.op == "scatter" else (positions.shape[axis],)
        picked = (*x.shape[:axis], *middle, *x.shape[axis + 1 :])
        for i in range(2 if expr.op == "scatter" else 1, len(args)):
            yield sizes(i), args[i].shape, picked


def conform(value: Any, type_: ty.Type | None) -> None:
    """Check the constant sizes in a type against a value whose source may have left them open."""
    if isinstance(type_, ty.TensorType):
        for size, actual in zip(type_.shape, value.shape, strict=True):
            if size.value is not None and size.value != actual:
                raise Fault("shape-mismatch", SIZES_DIFFER.format(actual, size))
    elif isinstance(type_, ty.TupleType) and type_.fields:
        for part, field in zip(value, type_.fields, strict=True):
            conform(part, field)
