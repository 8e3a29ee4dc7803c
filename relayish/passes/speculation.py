"""What a pass needs to do work earlier than it is written, or where it might not have run.

An operator that can fail on a value is split in two: a `guarded` form that cannot, and may move,
and a `check` that fails just as the operator would have, and stays in its place.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ops.indexing import keyed
from relayish.ops.record import Family, fails_on_values
from relayish.passes import traits
from relayish.passes.emit import Emitter, integer, sizes_of

_INDEXED = ("take", "take_along_axis", "scatter", "put_along_axis")
_DIVISIONS = ("floor_divide", "remainder", "power")
_SMALL = 1 << 18  # elements
_MOST_GROWTH = 16


def suspects(let: ir.Let) -> dict[int, int | None]:
    """The operands whose values can make it fail, each with the axis that it indexes, if any.

    Empty if there are none, or if the operator has no guarded form.
    """
    expr = let.expr
    if not isinstance(expr, ir.Prim) or not fails_on_values(expr):
        return {}
    if expr.op in _DIVISIONS:
        return {1: None}
    if not isinstance(x := expr.args[0].type, ty.TensorType):
        return {}
    if expr.op == "getitem":
        key = keyed(expr.attrs["index"], range(1, len(expr.args)), x.rank)
        axes = enumerate(item for item in key if item is not None)
        return {item: axis for axis, item in axes if isinstance(item, int)}
    return {1: expr.attrs["axis"] % x.rank} if expr.op in _INDEXED else {}


def guarded(out: Emitter, let: ir.Let) -> None:
    """Emit `let` with harmless values in place of those that it would fail on.

    No index is harmless on an empty axis, so there it still fails, with the index that it got.
    """
    args, out.span = list(let.expr.args), let.span
    for i, axis in suspects(let).items():
        type_ = ir.tensor_of(args[i])
        flags = ty.tensor(type_.shape, ty.bool_)
        if axis is None:
            zero, one = map(ir.Const, np.arange(2, dtype=type_.element))
            test = "less" if traits.is_op(let.expr, "power") else "equal"
            args[i] = out.prim(
                "where", [out.prim(test, [args[i], zero], flags), one, args[i]], type_
            )
            continue
        size, type_ = _size(out, args[0], axis), ty.tensor(type_.shape, ty.int64)
        given = out.prim("astype", [args[i]], type_, dtype=ty.int64)
        above = out.prim("maximum", [given, out.prim("negative", [size], ty.INT)], type_)
        last = out.prim("subtract", [size, integer(1)], ty.INT)
        args[i] = out.prim("minimum", [above, last], type_)
        if not ir.tensor_of(args[0]).shape[axis].value:
            empty = out.prim("equal", [size, integer(0)], ty.BOOL)
            args[i] = out.prim("where", [empty, given, args[i]], type_)
    out.lets.append(replace(let, expr=replace(let.expr, args=tuple(args))))


def check(let: ir.Let) -> list[ir.Let]:
    """Bindings that fail on the values that `let` fails on. Of a tensor they read only a size."""
    out = Emitter(let.span)
    for i, axis in suspects(let).items():
        if axis is None:
            return list(walk.Renamer().let(let))
        tensor, index = let.expr.args[0], let.expr.args[i]
        line = ty.tensor([ir.tensor_of(tensor).shape[axis]], ty.float32)
        blank = out.prim("broadcast_to", [ir.Const(np.float32(0)), _size(out, tensor, axis)], line)
        out.prim("take", [blank, index], ty.tensor(ir.tensor_of(index).shape, line.dtype), axis=0)
    return out.lets


def is_safe_if_guarded(let: ir.Let) -> bool:
    if not suspects(let):
        return traits.is_safe(let)
    sized = let.expr.args[:1] if traits.is_op(let.expr, "getitem", "take") else let.expr.args
    return all(size.value for arg in sized for size in ir.tensor_of(arg).shape)


def _size(out: Emitter, tensor: ir.Atom, axis: int) -> ir.Atom:
    size = ir.tensor_of(tensor).shape[axis].value
    return sizes_of(out, tensor)[axis] if size is None else integer(size)


def extent(atom: ir.Atom) -> tuple[int, int]:
    """Of the tensors in a value: the most open axes, and the elements along the other axes."""
    tensors = (t for t in traits.leaf_types(ir.type_of(atom)) if isinstance(t, ty.TensorType))
    shapes = [[size.value for size in tensor.shape] for tensor in tensors]
    elements = sum(math.prod(size or 1 for size in shape) for shape in shapes)
    return max((shape.count(None) for shape in shapes), default=0), elements


def allocates(let: ir.Let) -> bool:
    return traits.family(let) not in (None, Family.VIEW, Family.STRUCTURE)


def is_large(let: ir.Let) -> bool:
    """Whether the memory for its result may matter."""
    return allocates(let) and extent(let.targets[0]) > (0, _SMALL)


def grows(let: ir.Let) -> bool:
    """Whether its result may be large, and far larger than any operand, as an outer product is."""
    if not is_large(let):
        return False
    axes, elements = extent(let.targets[0])
    return all((a, n * _MOST_GROWTH) < (axes, elements) for a, n in map(extent, let.expr.args))


def spreads(let: ir.Let, varying: Sequence[ir.Atom]) -> bool:
    """Whether it gives an item more open axes than it had, so that no chunk's size is bounded."""
    stretches = traits.family(let) in (Family.ELEMENTWISE, Family.CONTRACTION)
    return stretches and all(extent(arg)[0] < extent(let.targets[0])[0] for arg in varying)
