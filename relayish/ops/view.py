"""Operators that rearrange a tensor's elements. Native code mostly just changes strides."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from relayish.ir import types as ty
from relayish.ir.dims import ONE, Dim, product
from relayish.ir.graph import Node, index, prim
from relayish.ops.record import (
    Context,
    Family,
    Fault,
    as_tuple,
    axes_of,
    axis_of,
    define,
    is_axes,
    is_int,
    is_ints,
    normal_axes,
    public,
    shaped,
    sizes_of,
)

NEGATIVE_SIZE = "a size cannot be negative, but this one is {}"
UNEVEN = "an axis of size {} does not split into {} equal parts"
RESHAPE = "{} elements do not fit this shape"
SHORT_AXIS = "a window of {} does not fit in an axis of size {}"


def _input(c: Context) -> ty.TensorType:
    c.gives(c.dtype(0))
    return c.tensor(0)


def given_shape(c: Context, operand: int, wildcard: bool = False) -> list[Dim]:
    sizes = sizes_of(c, operand)
    for size in sizes:
        if size.value is not None and size.value < -wildcard:
            c.fail("shape-mismatch", NEGATIVE_SIZE.format(size), size)
    return sizes


def shape_value(shape: Any, wildcard: bool = False) -> tuple[int, ...]:
    sizes = tuple(map(int, shape if isinstance(shape, tuple) else (shape,)))
    for size in sizes:
        if size < -wildcard:
            raise Fault("shape-mismatch", NEGATIVE_SIZE.format(size))
    return sizes


def _reshape_rule(c: Context) -> ty.Type:
    x, sizes = _input(c), given_shape(c, 1, wildcard=True)
    total = product(x.shape)
    total = total.at(next((d.origin for d in x.shape if d.origin), None))
    rest = [size for size in sizes if size != -1]
    wanted = product(rest).at(next((d.origin for d in rest if d.origin), None))
    if len(rest) < len(sizes) - 1:
        c.fail("shape-mismatch", "only one size of a reshape can be -1")
    if len(rest) == len(sizes):
        c.same(total, wanted, "the element counts of this reshape")
        return shaped(sizes, x.dtype)
    left = c.multiple(total, wanted, "shape-mismatch", RESHAPE.format(total))
    return shaped([left if size == -1 else size for size in sizes], x.dtype)


define(
    "reshape", Family.VIEW, _reshape_rule, lambda x, shape: x.reshape(shape_value(shape, True)),
    arity=2,
)  # fmt: skip


@public
def reshape(a: Any, shape: Any) -> Any:
    """The same elements in another shape. One size may be -1."""
    return prim("reshape", a, as_tuple(shape))


@public
def ravel(a: Any) -> Any:
    """The elements as one axis."""
    return reshape(a, -1)


def permutation(name: str, rank: int, attrs: Any) -> list[int]:
    if name == "transpose":
        axes = attrs["axes"]
        return list(range(rank))[::-1] if axes is None else [axis % rank for axis in axes]
    order = list(range(rank))
    first, second = (axis % rank for axis in attrs.values())
    if name == "swapaxes":
        order[first], order[second] = second, first
    else:
        order.insert(second, order.pop(first))
    return order


def _permuting(name: str) -> Callable[[Context], ty.Type]:
    def rule(c: Context) -> ty.Type:
        x = _input(c)
        for axes in c.attrs.values():
            if len(axes_of(c, x, axes)) != x.rank and name == "transpose":
                message = f"{axes} does not order the {x.rank} axes of this tensor"
                c.fail("rank-mismatch", message, x.extent)
        return shaped([x.shape[axis] for axis in permutation(name, x.rank, c.attrs)], x.dtype)

    return rule


define(
    "transpose", Family.VIEW, _permuting("transpose"), np.transpose,
    attrs={"axes": lambda axes: axes is None or is_ints(axes)},
)  # fmt: skip
for _name, _attrs in (("swapaxes", ("axis1", "axis2")), ("moveaxis", ("source", "destination"))):
    define(
        _name, Family.VIEW, _permuting(_name), getattr(np, _name),
        attrs=dict.fromkeys(_attrs, is_int),
        expand=lambda x, types, name=_name, **attrs: transpose(
            x, permutation(name, types[0].rank, attrs)
        ),
    )  # fmt: skip


@public
def transpose(a: Any, axes: Any = None) -> Any:
    """Reorder the axes; by default, reverse them."""
    return prim("transpose", a, axes=axes)


@public
def swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    """Exchange two axes."""
    return prim("swapaxes", a, axis1=axis1, axis2=axis2)


@public
def moveaxis(a: Any, source: int, destination: int) -> Any:
    """Move one axis, keeping the order of the others."""
    return prim("moveaxis", a, source=source, destination=destination)


def _expand_dims_rule(c: Context) -> ty.Type:
    x, axis = _input(c), c.attrs["axis"]
    sizes = list(x.shape)
    for new in sorted(axes_of(c, x, axis, len(axis) if isinstance(axis, tuple) else 1)):
        sizes.insert(new, ONE)
    return shaped(sizes, x.dtype)


def _expand_expand_dims(x: Any, types: Any, axis: Any) -> Any:
    rank = types[0].rank + (len(axis) if isinstance(axis, tuple) else 1)
    return x[tuple(None if i in normal_axes(axis, rank) else slice(None) for i in range(rank))]


def _squeezed(shape: tuple[Dim, ...], axis: Any) -> tuple[int, ...]:
    if axis is None:
        return tuple(i for i, size in enumerate(shape) if size == 1)
    return normal_axes(axis, len(shape))


def _squeeze_rule(c: Context) -> ty.Type:
    x, axis = _input(c), c.attrs["axis"]
    if axis is None and (open_ := [size for size in x.shape if size.value is None]):
        message = "which axes to squeeze depends on sizes that are not known yet"
        c.fail("rank-mismatch", message, *open_[:2], hint="name the axis")
    for named in () if axis is None else axes_of(c, x, axis):
        c.same(x.shape[named], ONE, "the size of a squeezed axis and 1")
    gone = _squeezed(x.shape, axis)
    return shaped([size for i, size in enumerate(x.shape) if i not in gone], x.dtype)


def _expand_squeeze(x: Any, types: Any, axis: Any) -> Any:
    gone = _squeezed(types[0].shape, axis)
    if all(types[0].shape[i] == 1 for i in gone):
        return x[tuple(0 if i in gone else slice(None) for i in range(types[0].rank))]
    return reshape(x, [x.shape[i] for i in range(types[0].rank) if i not in gone])


def _flip_rule(c: Context) -> ty.Type:
    axes_of(c, x := _input(c), c.attrs["axis"])
    return x


def _expand_flip(x: Any, types: Any, axis: Any) -> Any:
    axes = normal_axes(axis, types[0].rank)
    return x[tuple(slice(None, None, -1 if i in axes else 1) for i in range(types[0].rank))]


define(
    "expand_dims", Family.VIEW, _expand_dims_rule, np.expand_dims,
    attrs={"axis": lambda axis: is_int(axis) or is_ints(axis)}, expand=_expand_expand_dims,
)  # fmt: skip
define(
    "squeeze", Family.VIEW, _squeeze_rule, np.squeeze,
    attrs={"axis": is_axes}, expand=_expand_squeeze,
)  # fmt: skip
define("flip", Family.VIEW, _flip_rule, np.flip, attrs={"axis": is_axes}, expand=_expand_flip)


@public
def expand_dims(a: Any, axis: Any) -> Any:
    """Insert axes of size 1."""
    return prim("expand_dims", a, axis=axis)


@public
def squeeze(a: Any, axis: Any = None) -> Any:
    """Remove axes of size 1."""
    return prim("squeeze", a, axis=axis)


@public
def flip(m: Any, axis: Any = None) -> Any:
    """Reverse the order along some axes; by default, all."""
    return prim("flip", m, axis=axis)


def stretched(c: Context, x: ty.TensorType, sizes: list[Dim]) -> list[Dim]:
    if x.rank > len(sizes):
        message = f"a tensor of rank {x.rank} cannot broadcast to rank {len(sizes)}"
        c.fail("rank-mismatch", message, x.extent)
    for axis in range(-x.rank, 0):
        if x.shape[axis] != 1:
            what = f"the sizes on axis {len(sizes) + axis}"
            sizes[axis] = c.same(x.shape[axis], sizes[axis], what)
    return sizes


def _broadcast_rule(c: Context) -> ty.Type:
    x = _input(c)
    return shaped(stretched(c, x, given_shape(c, 1)), x.dtype)


define(
    "broadcast_to", Family.VIEW, _broadcast_rule,
    lambda x, shape: np.broadcast_to(x, shape_value(shape)), arity=2,
)  # fmt: skip


@public
def broadcast_to(array: Any, shape: Any) -> Any:
    """Repeat a tensor along new leading axes and along its axes of size 1."""
    return prim("broadcast_to", array, as_tuple(shape))


def _split_rule(c: Context) -> ty.Type:
    x, parts = c.tensor(0), c.attrs["indices_or_sections"]
    axis = axis_of(c, x, c.attrs["axis"])
    size = x.shape[axis]
    part = c.multiple(size, Dim.of(parts), "uneven-split", UNEVEN.format(size, parts))
    return ty.TupleType((shaped((*x.shape[:axis], part, *x.shape[axis + 1 :]), x.dtype),) * parts)


def _split(x: Any, indices_or_sections: int, axis: int) -> Any:
    if x.shape[axis] % indices_or_sections:
        raise Fault("uneven-split", UNEVEN.format(x.shape[axis], indices_or_sections))
    return tuple(np.split(x, indices_or_sections, axis))


define(
    "split", Family.VIEW, _split_rule, _split,
    attrs={"indices_or_sections": lambda n: is_int(n) and 0 < n <= 100_000, "axis": is_int},
)  # fmt: skip


def along(axis: int, item: Any) -> tuple[Any, ...]:
    """The key that applies `item` to one axis."""
    full = slice(None)
    return (*[full] * axis, item) if axis >= 0 else (..., item, *[full] * (-axis - 1))


@public
def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    """A tuple of so many equal parts, or of the parts between the given positions."""
    if isinstance(indices_or_sections, tuple | list | np.ndarray) and is_int(axis):
        edges = [None, *indices_or_sections, None]
        keys = [along(axis, slice(a, b)) for a, b in zip(edges, edges[1:], strict=False)]
        return tuple(index(ary, key) for key in keys)
    parts = prim("split", ary, indices_or_sections=indices_or_sections, axis=axis)
    if isinstance(parts, Node):
        parts.length = indices_or_sections
    return parts


def _windows_rule(c: Context) -> ty.Type:
    x, width = _input(c), c.attrs["window_shape"]
    axis = axis_of(c, x, c.attrs["axis"])
    size = x.shape[axis]
    if size.value is not None and size.value < width:
        c.fail("shape-mismatch", SHORT_AXIS.format(width, size), size)
    sizes = (*x.shape[:axis], size - (width - 1), *x.shape[axis + 1 :], Dim.of(width))
    return shaped(sizes, x.dtype)


def _windows(x: Any, window_shape: int, axis: int) -> Any:
    if x.shape[axis] < window_shape:
        raise Fault("shape-mismatch", SHORT_AXIS.format(window_shape, x.shape[axis]))
    return np.lib.stride_tricks.sliding_window_view(x, window_shape, axis)


define(
    "sliding_window_view", Family.VIEW, _windows_rule, _windows,
    attrs={"window_shape": lambda n: is_int(n) and n > 0, "axis": is_int},
)  # fmt: skip


@public
def sliding_window_view(x: Any, window_shape: int, axis: int) -> Any:
    """Every run of `window_shape` elements along one axis, as a new last axis."""
    return prim("sliding_window_view", x, window_shape=window_shape, axis=axis)
