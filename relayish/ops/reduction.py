"""Operators that run along axes: sums, extrema and their positions, running sums and sorting."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from typing import Any

import numpy as np

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.dims import ONE, product
from relayish.ir.graph import prim
from relayish.ops import elementwise as each
from relayish.ops import promotion
from relayish.ops.differential import root, stop_gradient
from relayish.ops.record import (
    Context,
    Element,
    Family,
    Fault,
    axes_of,
    axis_of,
    define,
    is_axes,
    is_axis,
    is_flag,
    is_int,
    normal_axes,
    public,
    shaped,
)

EMPTY = "`{}` needs at least one element, but an axis that it reduces is empty"


def _widened(c: Context) -> Element:
    """As in NumPy, sums and products of bool and int32 are int64."""
    dtype = c.dtype(0)
    if c.candidates(dtype) <= ty.FLOATS:
        return dtype
    if c.candidates(dtype) & ty.FLOATS:
        c.candidates(dtype, wait=True)
    return ty.int64


def _reduction(
    name: str,
    dtype: Callable[[Context], Element],
    evaluate: Callable[..., Any],
    doc: str,
    needs_element: bool = False,
    one_axis: bool = False,
    **traits: Any,
) -> Callable[..., Any]:
    def rule(c: Context) -> ty.Type:
        c.gives(result := dtype(c))
        x = c.tensor(0)
        axes = axes_of(c, x, c.attrs["axis"])
        for axis in axes:
            if needs_element and x.shape[axis] == 0:
                c.fail("empty", EMPTY.format(name), x.shape[axis])
        sizes = [ONE if i in axes else size for i, size in enumerate(x.shape)]
        kept = [size for i, size in enumerate(sizes) if c.attrs["keepdims"] or i not in axes]
        return shaped(kept, result)

    def checked(x: Any, axis: Any, keepdims: bool) -> Any:
        if needs_element and builtins.any(x.shape[a] == 0 for a in normal_axes(axis, x.ndim)):
            raise Fault("empty", EMPTY.format(name))
        return evaluate(x, axis=axis, keepdims=keepdims)

    def fails(expr: ir.Prim) -> bool:
        shape = ir.tensor_of(expr.args[0]).shape
        axes = normal_axes(expr.attrs["axis"], len(shape))
        return needs_element and builtins.any(shape[axis].value is None for axis in axes)

    attrs = {"axis": is_axis if one_axis else is_axes, "keepdims": is_flag}
    define(name, Family.REDUCTION, rule, checked, attrs=attrs, fails=fails, **traits)

    def function(a: Any, axis: Any = None, keepdims: bool = False) -> Any:
        return prim(name, a, axis=axis, keepdims=keepdims)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return public(function)


def _wide(function: Callable[..., Any]) -> Callable[..., Any]:
    """Floats accumulate in float64, so that the result does not depend on the axis or the order."""

    def evaluate(x: Any, **attrs: Any) -> Any:
        if x.dtype.kind == "f":
            return function(x, dtype=np.float64, **attrs).astype(x.dtype)
        return function(x, dtype=np.int64, **attrs)

    return evaluate


def _mean(x: Any, axis: Any, keepdims: bool) -> Any:
    count = np.prod([x.shape[a] for a in normal_axes(axis, x.ndim)])
    return _wide(np.sum)(x, axis=axis, keepdims=keepdims) / x.dtype.type(count)


def _expand_mean(x: Any, types: Any, axis: Any, keepdims: bool) -> Any:
    axes = normal_axes(axis, types[0].rank)
    count = product([types[0].shape[a] for a in axes]).value
    if count is None:
        count = x.shape[axes[0]]
        for other in axes[1:]:
            count = count * x.shape[other]
        count = each.astype(count, types[0].dtype)
    return sum(x, axis, keepdims) / count


def _averaged(c: Context) -> Element:
    if promotion.is_open(c, c.dtype(0)):
        return c.fresh(ty.FLOATS)
    if c.converts and c.candidates(c.dtype(0)).isdisjoint(ty.FLOATS):
        c.means(lambda x: prim("mean", each.astype(x, float), **c.attrs))
    return c.dtype(0, allowed=ty.FLOATS)


def _position(c: Context) -> Element:
    c.dtype(0)
    return ty.int64


def _of(allowed: frozenset[str]) -> Callable[[Context], Element]:
    return lambda c: c.dtype(0, allowed=allowed)


sum = _reduction("sum", _widened, _wide(np.sum), "The sum. Of bool or int32 it is int64.")
prod = _reduction("prod", _widened, _wide(np.prod), "The product. Of bool or int32 it is int64.")
mean = _reduction(
    "mean", _averaged, _mean, "The mean. Of bools or integers it is a float.", expand=_expand_mean
)
max = _reduction("max", _of(ty.ALL_DTYPES), np.max, "The largest element, or NaN.", True)
min = _reduction("min", _of(ty.ALL_DTYPES), np.min, "The smallest element, or NaN.", True)
any = _reduction("any", _of(ty.BOOLS), np.any, "Whether some element is true.")
all = _reduction("all", _of(ty.BOOLS), np.all, "Whether every element is true.")
argmax = _reduction("argmax", _position, np.argmax, "Where the first maximum is.", True, True)
argmin = _reduction("argmin", _position, np.argmin, "Where the first minimum is.", True, True)


@public
def var(a: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """The variance, dividing by the number of elements."""
    return mean(each.square(each.subtract(a, mean(a, axis, True))), axis, keepdims)


@public
def std(a: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """The square root of `var`."""
    away = each.subtract(a, mean(a, axis, True))
    # Where a square would overflow or vanish, the distances are measured in a unit of their size.
    size = stop_gradient(mean(each.absolute(away), axis, True))
    unit = each.where((size > 1e15) | ((size < 1e-15) & (size > 0)), size, 1)
    spread = unit * root(mean(each.square(away / unit), axis, True))
    return spread if keepdims else sum(spread, axis)


def _along(dtype: Callable[[Context], Element]) -> Callable[[Context], ty.Type]:
    def rule(c: Context) -> ty.Type:
        c.gives(result := dtype(c))
        axis_of(c, c.tensor(0), c.attrs["axis"])
        return shaped(c.tensor(0).shape, result)

    return rule


def _argsort(x: Any, axis: int, descending: bool) -> Any:
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


define("cumsum", Family.GATHER, _along(_widened), _wide(np.cumsum), attrs={"axis": is_int})
define(
    "argsort", Family.GATHER, _along(_position), _argsort,
    attrs={"axis": is_int, "descending": is_flag},
)  # fmt: skip


@public
def cumsum(a: Any, axis: int | None = None) -> Any:
    """Running sums along an axis, or along the flattened tensor."""
    if axis is None:
        a, axis = prim("reshape", a, -1), 0
    return prim("cumsum", a, axis=axis)


@public
def argsort(a: Any, axis: int = -1, *, descending: bool = False) -> Any:
    """The positions that sort an axis. Equal elements keep their order, and NaN is the largest."""
    return prim("argsort", a, axis=axis, descending=descending)
