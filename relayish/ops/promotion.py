"""Where an elementwise operator takes what is not two tensors of one dtype, as Python's does.

A bool becomes the number that it meets. An integer tensor becomes a float under `/`, and where it
meets a Python float. It still does not mix with a float tensor.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from relayish.ir import dtypes as dt
from relayish.ir import types as ty
from relayish.ir.graph import prim
from relayish.ir.lists import element_of
from relayish.ops.record import Context, Element

_ARITHMETIC = {"add", "subtract", "multiply", "divide", "floor_divide", "remainder", "power"}
_ORDERS = {"less", "less_equal", "greater", "greater_equal"}
_TESTS = _ORDERS | {"equal", "not_equal"}
MIXING = _ARITHMETIC | _TESTS | {"maximum", "minimum", "where"}
_ON_CONTAINERS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: prim("plus", a, b),
    "multiply": lambda a, b: prim("times", a, b),
    "equal": lambda a, b: prim("same_items", a, b),
    "not_equal": lambda a, b: prim("logical_not", prim("same_items", a, b)),
    "bitwise_or": lambda a, b: prim("merge", a, b),
    "logical_not": lambda x: prim("logical_not", prim("truth", x)),
}


def on_containers(c: Context, name: str) -> None:
    """`xs + ys`, `t == u`, `d | e` and `not xs`."""
    if name not in _ON_CONTAINERS:
        return
    types = [c.known(i) for i in range(c.count)]
    if c.lenient and name in ("bitwise_or", "logical_not") and not any(types):
        c.type(0)
    lists = [element_of(type_) is not None for type_ in types]
    tuples = [isinstance(type_, ty.TupleType) for type_ in types]
    named = [getattr(type_, "names", None) is not None for type_ in types]
    tensors = any(isinstance(type_, ty.TensorType) for type_ in types)
    fits = {
        "add": any(lists + tuples) and not any(named) and not tensors,
        "multiply": any(lists) and tensors,
        "logical_not": any(lists + tuples),
    }
    if fits.get(name, any(tuples) and not tensors):
        c.means(_ON_CONTAINERS[name])


def is_python_float(c: Context, operand: int) -> bool:
    dtype = c.dtype(operand)
    untyped = isinstance(dtype, ty.DTypeVar) and dtype.default is None
    return untyped and c.candidates(dtype) == ty.FLOATS and c.is_scalar(operand)


def is_open(c: Context, dtype: Element) -> bool:
    """Whether it is that of an argument which may yet be of any kind, and nothing is assumed."""
    if not c.lenient or c.knows_arguments or not isinstance(dtype, ty.DTypeVar):
        return False
    return dtype.default != dt.PYTHON_INT and c.candidates(dtype) >= ty.NUMBERS


def common_dtype(c: Context, name: str, operands: range, allowed: frozenset[str]) -> Element:
    """The one dtype of these operands, once those that must be are converted."""
    if name not in MIXING or not c.converts:
        return c.dtype(*operands, allowed=allowed)
    dtypes = {i: c.dtype(i) for i in operands}
    for one, other in (operands, operands[::-1]):
        own, theirs = c.candidates(dtypes[one]), c.candidates(dtypes[other])
        if own == ty.BOOLS and (dt.BOOL not in theirs or (len(theirs) > 1 and not own <= allowed)):
            _convert(c, name, one, other)
        elif own == theirs == ty.BOOLS and name == "multiply":
            c.means(lambda a, b: prim("logical_and", a, b))
        elif own <= ty.INTS and name == "divide" and theirs & ty.INTS:
            c.means(lambda a, b: prim("as_float", a) / prim("as_float", b))
        elif own <= ty.INTS and is_python_float(c, other):
            _convert(c, name, one, None)
    if any(is_open(c, dtype) for dtype in dtypes.values()):
        floats = [d for d in dtypes.values() if c.candidates(d) <= ty.FLOATS]
        return floats[0] if floats else c.fresh(allowed)
    return c.dtype(*operands, allowed=allowed)


def _convert(c: Context, name: str, operand: int, like: int | None) -> None:
    def converted(*args: Any) -> Any:
        x = args[operand]
        if like is not None:
            x = prim("astype_like", x, args[like])
        else:
            x = prim("astype", x, dtype=ty.float64) if name in _TESTS else prim("as_float", x)
        return prim(name, *args[:operand], x, *args[operand + 1 :])

    c.means(converted)
