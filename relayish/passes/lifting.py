"""Rewrites work on one item as the same work on many, stacked along a new leading axis."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.dims import ONE, UNKNOWN
from relayish.ops.record import Family, fails_on_values, normal_axes
from relayish.passes import traits
from relayish.passes.emit import Emitter, integer

_WHOLE = (False, False, 1)


class Lifter:
    """`chunks` maps each value of one item to the stack of them. `invariant` ones are shared."""

    def __init__(self, invariant: Callable[[ir.Atom], bool]) -> None:
        self.invariant = invariant
        self.chunks: dict[ir.Atom, ir.Atom] = {}

    def has_rule(self, let: ir.Let, certain: bool) -> bool:
        """What can fail on a value qualifies only if it is `certain` to run on every item."""
        expr, invariant = let.expr, self.invariant
        if not isinstance(expr, ir.Prim):
            return isinstance(expr, ir.Unpack | ir.Pack | ir.Copy) and not any(
                map(invariant, expr.args)
            )
        if expr.op == "getitem" and not invariant(expr.args[0]):
            return isinstance(expr.args[0].type, ty.TensorType) and all(
                map(invariant, expr.args[1:])
            )
        if fails_on_values(expr) and not certain and traits.family(let) is not Family.REDUCTION:
            return False
        if traits.family(let) is Family.CONTRACTION:
            return (
                not invariant(expr.args[0])
                and invariant(expr.args[1])
                and ir.tensor_of(expr.args[1]).rank == 2
            )
        if expr.op in ("take", "getitem"):
            by_row = expr.attrs.get("axis") == 0 or expr.attrs.get("index") == ("i",)
            return (
                by_row and invariant(expr.args[0]) and isinstance(expr.args[0].type, ty.TensorType)
            )
        if expr.op == "reshape":
            return all(size.value for size in ir.tensor_of(let.targets[0]).shape) and invariant(
                expr.args[1]
            )
        if expr.op in ("transpose", "split", "concatenate", "shape"):
            return isinstance(expr.args[0].type, ty.TensorType | ty.TupleType)
        one_axis = expr.op in ("argmax", "argmin") and expr.attrs["axis"] is None
        return traits.family(let) in (Family.ELEMENTWISE, Family.REDUCTION) and not one_axis

    def batched(self, out: Emitter, let: ir.Let) -> None:
        """The same binding with a leading axis of steps on every per-element value."""
        expr = let.expr
        args = [self.chunks.get(arg, arg) for arg in expr.args]
        targets = tuple(ir.Var("", _with_rows(ir.type_of(t)), let.span) for t in let.targets)
        if traits.is_op(expr, "shape"):
            count, *sizes = sizes_of(out, args[0])
            each = traits.with_rows(ty.INT)
            expr = ir.Pack(tuple(out.prim("broadcast_to", [size, count], each) for size in sizes))
        elif isinstance(expr, ir.Prim):
            expr = self.batched_prim(out, let, expr, args)
        else:
            expr = replace(expr, args=tuple(args))
        out.lets.append(ir.Let(targets, expr, let.span))
        self.chunks.update(zip(let.targets, targets, strict=True))

    def batched_prim(
        self, out: Emitter, let: ir.Let, expr: ir.Prim, args: list[ir.Atom]
    ) -> ir.Prim:
        op, family = expr.op, traits.family(let)
        attrs: dict[str, Any] = dict(expr.attrs)
        first = next(t for t in ty.parts(ir.type_of(expr.args[0])) if isinstance(t, ty.TensorType))
        if op == "matmul_add":
            result, start = ir.tensor_of(let.targets[0]), ir.tensor_of(args[2])
            if start.rank != (result.rank + 1 if expr.args[2] in self.chunks else 1):
                product = out.prim("matmul", args[:2], traits.with_rows(result))
                return ir.Prim((product, self.aligned(out, expr.args[2], result.rank)), "add")
        elif family is Family.ELEMENTWISE:
            args = [self.aligned(out, arg, ir.tensor_of(let.targets[0]).rank) for arg in expr.args]
        elif op in ("take", "getitem") and expr.args[0] not in self.chunks:
            op, attrs = "take", {"axis": 0}
        elif op == "getitem":
            attrs["index"] = (_WHOLE, *attrs["index"])
        elif op == "reshape":
            sizes = (
                integer(-1),
                *(integer(d.value or 0) for d in ir.tensor_of(let.targets[0]).shape),
            )
            args[1] = out.let(ir.Pack(sizes), ty.TupleType((ty.INT,) * len(sizes)))
        elif op == "transpose":
            axes = (
                range(first.rank)[::-1]
                if attrs["axes"] is None
                else normal_axes(attrs["axes"], first.rank)
            )
            attrs["axes"] = (0, *(axis + 1 for axis in axes))
        elif "axis" in attrs:
            shifted = tuple(axis + 1 for axis in normal_axes(attrs["axis"], first.rank))
            attrs["axis"] = shifted[0] if isinstance(attrs["axis"], int) else shifted
        return ir.Prim(tuple(args), op, attrs)

    def aligned(self, out: Emitter, atom: ir.Atom, rank: int) -> ir.Atom:
        """An operand whose axis of steps, if it has one, broadcasts against the result's."""
        type_, missing = ir.tensor_of(atom), rank - ir.tensor_of(atom).rank
        if atom not in self.chunks or not missing:
            return self.chunks.get(atom, atom)
        wider = ty.tensor((UNKNOWN, *[ONE] * missing, *type_.shape), type_.dtype)
        return out.prim("getitem", [self.chunks[atom]], wider, index=(_WHOLE, *[None] * missing))


def sizes_of(out: Emitter, tensor: ir.Atom) -> tuple[ir.Var, ...]:
    return out.unpack(
        out.prim("shape", [tensor], ty.TupleType((ty.INT,) * ir.tensor_of(tensor).rank))
    )


def _with_rows(type_: ty.Type) -> ty.Type:
    return (
        traits.with_rows(type_)
        if isinstance(type_, ty.TensorType)
        else ty.map_children(type_, _with_rows)
    )
