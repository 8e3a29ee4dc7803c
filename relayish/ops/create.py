"""Operators that make a tensor: from sizes, or by joining others."""

from __future__ import annotations

from typing import Any

import numpy as np

from relayish.diagnostics import error
from relayish.ir import types as ty
from relayish.ir.dims import UNKNOWN, Dim
from relayish.ir.graph import here, is_staged, is_symbolic, prim
from relayish.ir.lists import List, element_of
from relayish.ops import elementwise as each
from relayish.ops.record import (
    Context,
    Family,
    Fault,
    as_tuple,
    axis_of,
    define,
    dtype_attr,
    is_dtype,
    is_int,
    public,
    shaped,
)
from relayish.ops.view import broadcast_to, given_shape, moveaxis, reshape, shape_value

ZERO_STEP = "the step of `arange` is 0, or its length is not finite"
_ANY_FLOAT = ty.DType(ty.float32.name)
RAGGED = "the items of this list differ in shape"


def _filled(name: str, value: int) -> Any:
    def rule(c: Context) -> ty.Type:
        c.gives(dtype := c.attrs["dtype"] or c.fresh(ty.FLOATS))
        return shaped(given_shape(c, 0), dtype)

    define(
        name, Family.CREATE, rule,
        lambda shape, dtype, result: np.full(shape_value(shape), value, result.element),
        attrs={"dtype": is_dtype}, sees_type=True,
        expand=lambda shape, types, dtype, result: broadcast_to(typed(value, result.dtype), shape),
    )  # fmt: skip

    def function(shape: Any, dtype: Any = None) -> Any:
        if isinstance(dtype, each.DTypeOf):
            return full(shape, value, dtype)
        return prim(name, as_tuple(shape), dtype=None if dtype is float else dtype_attr(dtype))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"All {value}: float32, or the float dtype that it meets."
    return public(function)


def typed(value: Any, dtype: ty.DType) -> Any:
    """A constant that keeps its dtype, which a float64 scalar from NumPy would not."""
    return np.array(value, dtype.name)


zeros, ones = _filled("zeros", 0), _filled("ones", 1)


@public
def full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    """A tensor of one value."""
    if dtype is not None:
        fill_value = array(fill_value, dtype)
    return broadcast_to(fill_value, shape)


@public
def full_like(a: Any, fill_value: Any, dtype: Any = None) -> Any:
    """A tensor of one value, with the shape and the dtype of `a`."""
    return full(prim("shape", a), fill_value, each.DTypeOf(a) if dtype is None else dtype)


@public
def zeros_like(a: Any, dtype: Any = None) -> Any:
    """Zeros with the shape and the dtype of `a`."""
    return full_like(a, 0, dtype)


@public
def ones_like(a: Any, dtype: Any = None) -> Any:
    """Ones with the shape and the dtype of `a`."""
    return full_like(a, 1, dtype)


@public
def array(object: Any, dtype: Any = None) -> Any:
    """A tensor from numbers or tensors in nested lists. Python floats give float32, or the
    float dtype that they meet."""
    if isinstance(dtype, each.DTypeOf):
        exact = typed(object, ty.float64) if isinstance(object, float) else array(object)
        return each.astype(exact, dtype)
    wanted = None if dtype is float else dtype_attr(dtype)
    if isinstance(object, list | tuple) and is_symbolic(object):
        object = stack([array(item) if isinstance(item, list | tuple) else item for item in object])
    elif isinstance(object, list | tuple | bool | int | float | complex):
        try:
            object = np.array(object)
        except ValueError:
            raise error("shape-mismatch", RAGGED, here()) from None
        is_float = object.dtype.kind == "f" or (dtype is float and object.dtype.kind in "ib")
        if is_float and wanted is None:
            return _of_any_float(object.astype(np.float64))
        if object.dtype.kind == "c":
            return object.astype((wanted or ty.complex64).name)
        if object.dtype.kind in "fib":
            with np.errstate(all="ignore"):
                return np.asarray(each.convert(object, wanted or ty.DType(object.dtype.name)))
    return object if dtype is None else each.astype(object, dtype)


def _of_any_float(exact: np.ndarray) -> Any:
    with np.errstate(all="ignore"):
        narrow = exact.astype(np.float32)
    if not is_staged(()):
        return narrow
    return each.astype_like(narrow if np.array_equal(narrow, exact) else exact, 0.0)


def _arange_rule(c: Context) -> ty.Type:
    c.gives(dtype := c.dtype(0, 1, 2, allowed=ty.NUMBERS))
    for i in range(3):
        if c.tensor(i).rank:
            c.fail("rank-mismatch", "`arange` takes numbers, not tensors", c.tensor(i).extent)
    start, stop, step = (c.static(i) for i in range(3))
    if step == 0:
        c.fail("arithmetic", ZERO_STEP)
    if not (
        isinstance(start, Dim) and isinstance(stop, Dim) and isinstance(step, Dim) and step.value
    ):
        return shaped([UNKNOWN], dtype)
    gap = (stop - start if step.value > 0 else start - stop).max(0)
    return shaped([(gap + (abs(step.value) - 1)) // abs(step.value)], dtype)


def _arange(start: Any, stop: Any, step: Any) -> Any:
    if step == 0 or not np.isfinite((float(stop) - float(start)) / float(step)):
        raise Fault("arithmetic", ZERO_STEP)
    if start.dtype.kind == "f":
        count = int(np.ceil((float(stop) - float(start)) / float(step)))
    else:
        count = -((int(start) - int(stop)) // int(step))
    return start + np.arange(max(count, 0)).astype(start.dtype) * step


define("arange", Family.CREATE, _arange_rule, _arange, arity=3, fails=True)


@public
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    """Evenly spaced values from `start` up to `stop`, or from 0 up to the one argument."""
    bounds = (0, start, step) if stop is None else (start, stop, step)
    if all(isinstance(b, int | float) for b in bounds) and any(
        isinstance(b, float) for b in bounds
    ):
        if step and abs((bounds[1] - bounds[0]) / step) < 2**24:
            # Counted in doubles, as NumPy does, so that arange(0, 1, 0.1) has ten elements.
            return array(np.arange(*bounds).tolist(), dtype)
    result = prim("arange", *bounds)
    return result if dtype is None else each.astype(result, dtype)


@public
def eye(N: Any, M: Any = None, k: int = 0, dtype: Any = _ANY_FLOAT) -> Any:
    """Ones on a diagonal, and zeros elsewhere: float32, or the float dtype that it meets."""
    dtype = float if dtype is _ANY_FLOAT else dtype
    rows = reshape(each.add(arange(N), k), (N, 1))
    return each.astype(each.equal(rows, arange(N if M is None else M)), dtype)


def _items(c: Context, name: str) -> tuple[list[ty.TensorType], Dim | None]:
    """The tensors to join, and their number if they come as a tuple."""
    given = c.type(0)
    element = element_of(given)
    if element is None and not (isinstance(given, ty.TupleType) and given.fields):
        message = f"`{name}` takes a tuple or a list of tensors"
        c.fail("type-mismatch", message, given, hint=f"write ops.{name}([a, b])")
    types = given.fields if isinstance(given, ty.TupleType) else [element]
    c.gives(c.dtype(*types))
    items = [c.tensor(t) for t in types]  # type: ignore[arg-type]
    for item in items:
        if item.rank != items[0].rank:
            message = f"the ranks of these tensors differ: {items[0].rank} and {item.rank}"
            c.fail("rank-mismatch", message, items[0].extent, item.extent)
    return items, Dim.of(len(items)) if element is None else None


def _common(c: Context, items: list[ty.TensorType], skip: int | None) -> list[Dim]:
    sizes = list(items[0].shape)
    for item in items[1:]:
        for axis, size in enumerate(item.shape):
            if axis != skip:
                sizes[axis] = c.same(sizes[axis], size, f"the sizes on axis {axis}")
    return sizes


def _concatenate_rule(c: Context) -> ty.Type:
    items, count = _items(c, "concatenate")
    axis = axis_of(c, items[0], c.attrs["axis"])
    sizes = _common(c, items, axis)
    sizes[axis] = UNKNOWN if count is None else sum((i.shape[axis] for i in items), Dim.of(0))
    return shaped(sizes, items[0].dtype)


def _stack_rule(c: Context) -> ty.Type:
    items, count = _items(c, "stack")
    sizes = _common(c, items, None)
    sizes.insert(axis_of(c, items[0], c.attrs["axis"], 1), count or UNKNOWN)
    return shaped(sizes, items[0].dtype)


def _joining(join: Any) -> Any:
    def evaluate(items: Any, axis: int, result: ty.TensorType) -> Any:
        if isinstance(items, List) and not items:
            return np.zeros([size.value or 0 for size in result.shape], result.element)
        return join(list(items), axis)

    return evaluate


def _expand_stack(items: Any, types: Any, axis: int, result: ty.Type) -> Any:
    if isinstance(types[0], ty.TupleType):
        count = len(types[0].fields)
        return concatenate([prim("expand_dims", items[i], axis=axis) for i in range(count)], axis)
    return moveaxis(stack(items), 0, axis) if axis else None


define(
    "concatenate", Family.CREATE, _concatenate_rule, _joining(np.concatenate),
    attrs={"axis": is_int}, sees_type=True,
)  # fmt: skip
define(
    "stack", Family.CREATE, _stack_rule, _joining(np.stack),
    attrs={"axis": is_int}, sees_type=True, expand=_expand_stack,
)  # fmt: skip


@public
def concatenate(arrays: Any, axis: int = 0) -> Any:
    """Join a tuple or a list of tensors along an axis that they have."""
    return prim("concatenate", as_tuple(arrays), axis=axis)


@public
def stack(arrays: Any, axis: int = 0) -> Any:
    """Join a tuple or a list of tensors along a new axis. An empty list gives no rows."""
    return prim("stack", as_tuple(arrays), axis=axis)
