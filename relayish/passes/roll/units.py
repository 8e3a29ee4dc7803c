"""Axes of size 1, which converters add and remove freely."""

from __future__ import annotations

from collections.abc import Sequence

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.dims import Dim
from relayish.passes.emit import Emitter, integer

Shape = tuple[Dim, ...]


def squeezed(shape: Sequence[Dim]) -> Shape:
    return tuple(size for size in shape if size != 1)


def spare_axes(shape: Shape) -> list[int]:
    """The axes of size 1 that can go, so that the last axis and one before it stay."""
    return [axis for axis, size in enumerate(shape[:-1]) if size == 1][: max(len(shape) - 2, 0)]


def without(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def plain(shape: Shape) -> Shape:
    return without(shape, spare_axes(shape))


def numbers(shape: Shape) -> list[int] | None:
    sizes = [size.value for size in shape if size.value is not None]
    return sizes if len(sizes) == len(shape) else None


def reshaped(out: Emitter, atom: ir.Atom, shape: Shape) -> ir.Atom:
    """Unless all sizes are fixed, `shape` differs from the atom's only by axes of size 1."""
    given = ir.tensor_of(atom)
    if given.shape == shape:
        return atom
    type_ = ty.tensor(shape, given.dtype)
    if shape and (sizes := numbers(shape)) is not None:
        return out.prim("reshape", [atom, out.pack(list(map(integer, sizes)))], type_)
    index: list[object] = []
    left = list(given.shape)
    for size in shape:
        if size == 1 and left[:1] != [size]:
            index.append(None)
            continue
        while left.pop(0) == 1 and size != 1:
            index.append("i")
        index.append((False, False, 1))
    index += ["i"] * len(left)
    return out.prim("getitem", [atom, *[integer(0)] * index.count("i")], type_, index=tuple(index))
