"""What the reader works out itself: Python values that are known before the model runs."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from relayish.diagnostics import Span, error
from relayish.ir.dims import Dim


class PlacedInt(int):
    """A number that remembers where it was written."""

    span: Span


class PlacedFloat(float):
    span: Span


def placed(value: Any, span: Span) -> Any:
    """NumPy's float64 scalar counts as a Python float here, as it does in Python."""
    if isinstance(value, complex):
        return complex(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value
    number = PlacedInt(value) if isinstance(value, int) else PlacedFloat(value)
    number.span = span
    return number


def is_plain(value: Any) -> bool:
    """A number, a named size or an option: nothing that only the model can compute with."""
    return value is None or isinstance(value, bool | int | float | complex | str | Dim)


# For each of Python's operators: the relayish operator, and what it does on plain values.
OPERATORS: dict[type, tuple[str, Callable[..., Any]]] = {
    ast.Add: ("add", operator.add),
    ast.Sub: ("subtract", operator.sub),
    ast.Mult: ("multiply", operator.mul),
    ast.Div: ("divide", operator.truediv),
    ast.FloorDiv: ("floor_divide", operator.floordiv),
    ast.Mod: ("remainder", operator.mod),
    ast.Pow: ("power", operator.pow),
    ast.MatMult: ("matmul", operator.matmul),
    ast.BitAnd: ("bitwise_and", operator.and_),
    ast.BitOr: ("bitwise_or", operator.or_),
    ast.BitXor: ("bitwise_xor", operator.xor),
    ast.LShift: ("left_shift", operator.lshift),
    ast.RShift: ("right_shift", operator.rshift),
    ast.Eq: ("equal", operator.eq),
    ast.NotEq: ("not_equal", operator.ne),
    ast.Lt: ("less", operator.lt),
    ast.LtE: ("less_equal", operator.le),
    ast.Gt: ("greater", operator.gt),
    ast.GtE: ("greater_equal", operator.ge),
    ast.USub: ("negative", operator.neg),
    ast.Invert: ("invert", operator.invert),
}
_LONGEST = 1_000_000


def compute(function: Callable[..., Any], args: list[Any], span: Span) -> Any:
    """Run arithmetic on plain values, refusing what would take unbounded time or memory."""
    numbers = [a for a in args if isinstance(a, int)]
    if function in (operator.pow, operator.lshift) and len(numbers) == 2:
        if numbers[1] > 4096 and (abs(numbers[0]) > 1 or function is operator.lshift):
            raise error("limit", "this integer is far too large for int64", span)
    elif function is operator.mul and numbers:
        if any(isinstance(a, tuple | list | str) and len(a) * numbers[0] > _LONGEST for a in args):
            raise error("limit", "this sequence is too long", span)
    try:
        with np.errstate(all="ignore"):
            result = function(*args)
    except (ArithmeticError, ValueError) as cause:
        raise error("arithmetic", str(cause), span) from None
    except TypeError as cause:
        raise error("type-mismatch", str(cause).replace("PlacedInt", "int"), span) from None
    if isinstance(result, complex) and not any(isinstance(a, complex) for a in args):
        raise error("arithmetic", "the result is not a real number", span)
    if isinstance(result, int) and result.bit_length() > 4096:
        raise error("limit", "this integer is far too large for int64", span)
    return placed(result, span)


_UNBOUNDED = {"factorial", "comb", "perm"}


def is_math(function: Any) -> bool:
    """A function of `math`, or an elementwise one of NumPy: safe to run on plain numbers."""
    name = getattr(function, "__name__", "")
    from_math = getattr(math, name, None) is function and name not in _UNBOUNDED
    return from_math or isinstance(function, np.ufunc)


def at_read_time(function: Any) -> Any:
    """Let a model call this library function, which makes models' parts from options."""
    function.at_read_time = True
    return function
