"""Rewrites work on one item as the same work on many, stacked along a new leading axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.dims import ONE, UNKNOWN
from relayish.ops.indexing import keyed
from relayish.ops.record import Family, fails_on_values, normal_axes
from relayish.passes import traits
from relayish.passes.emit import Emitter, integer

_WHOLE = (False, False, 1)
_READS = ("getitem", "take", "take_along_axis")


class Lifter:
    """`chunks` maps each value of one item to the stack of them. `invariant` ones are shared."""

    def __init__(self, invariant: Callable[[ir.Atom], bool]) -> None:
        self.invariant = invariant
        self.chunks: dict[ir.Atom, ir.Atom] = {}
        self.never_empty = False
        """Whether a chunk has an item for certain, so that a reshape can still work out a -1."""

    def has_rule(self, let: ir.Let, certain: bool) -> bool:
        """What can fail on a value qualifies only if it is `certain` to run on every item."""
        expr, invariant = let.expr, self.invariant
        if is_assertion(let):
            return certain
        if isinstance(expr, ir.Pack) and all(_has_axes(arg) for arg in expr.args):
            return not all(map(invariant, expr.args))
        if not isinstance(expr, ir.Prim):
            return isinstance(expr, ir.Unpack | ir.Pack | ir.Copy) and not any(
                map(invariant, expr.args)
            )
        if expr.op in _READS and not invariant(expr.args[0]):
            if not isinstance(expr.args[0].type, ty.TensorType):
                return False
            if all(map(invariant, expr.args[1:])):
                constant = not any(isinstance(arg, ir.Var) for arg in expr.args[1:])
                return certain or constant or expr.op == "getitem"
            return certain and (expr.op == "take_along_axis" or self._picked_axis(expr) is not None)
        if fails_on_values(expr) and not certain and traits.family(let) is not Family.REDUCTION:
            return False
        if traits.family(let) is Family.CONTRACTION:
            left, right = (ir.tensor_of(arg).rank for arg in expr.args[:2])
            fits = right == 2 or (expr.op == "matmul" and left >= right > 2)
            return fits and not invariant(expr.args[0]) and invariant(expr.args[1])
        if expr.op in ("take", "getitem"):
            by_row = expr.attrs.get("axis") == 0 or expr.attrs.get("index") == ("i",)
            return (
                by_row and invariant(expr.args[0]) and isinstance(expr.args[0].type, ty.TensorType)
            )
        if expr.op == "reshape":
            return invariant(expr.args[1]) and (self.never_empty or _is_fixed(let.targets[0]))
        if expr.op in ("broadcast_to", "scatter"):
            return invariant(expr.args[1])
        if expr.op == "sliding_window_view":
            return True
        if expr.op in ("transpose", "split", "concatenate", "shape", "cumsum", "stop_gradient"):
            return isinstance(expr.args[0].type, ty.TensorType | ty.TupleType)
        if expr.op in ("argmax", "argmin") and expr.attrs["axis"] is None:
            return ir.tensor_of(expr.args[0]).rank == 1
        return traits.family(let) in (Family.ELEMENTWISE, Family.REDUCTION)

    def _picked_axis(self, expr: ir.Prim) -> int | None:
        """The axis, if this reads a tensor at one position along one axis."""
        x, *positions = map(ir.tensor_of, expr.args)
        if len(positions) != 1 or positions[0].rank or expr.op == "take_along_axis":
            return None
        if expr.op == "take":
            return normal_axes(expr.attrs["axis"], x.rank)[0]
        key = keyed(expr.attrs["index"], ["i"], x.rank)
        others = [item for item in key if item != slice(None, None, 1)]
        return key.index("i") if others == ["i"] else None

    def batched(self, out: Emitter, let: ir.Let) -> None:
        """The same binding with a leading axis of steps on every per-element value."""
        expr = let.expr
        args = [self.chunks.get(arg, arg) for arg in expr.args]
        targets = tuple(ir.Var("", _with_rows(ir.type_of(t)), let.span) for t in let.targets)
        if isinstance(expr, ir.If):
            test = "any" if expr.then.exit.jump is ir.Jump.RAISE else "all"
            holds = out.prim(test, args, ty.BOOL, axis=None, keepdims=False)
            expr = replace(expr, args=(holds,))
        elif traits.is_op(expr, "shape"):
            count, *sizes = sizes_of(out, args[0])
            each = traits.with_rows(ty.INT)
            expr = ir.Pack(tuple(out.prim("broadcast_to", [size, count], each) for size in sizes))
        elif isinstance(expr, ir.Prim):
            expr = self.batched_prim(out, let, expr, args)
        elif isinstance(expr, ir.Pack):
            expr = replace(expr, args=tuple(self.repeated(out, arg, expr) for arg in expr.args))
        else:
            expr = replace(expr, args=tuple(args))
        out.lets.append(ir.Let(targets, expr, let.span))
        self.chunks.update(zip(let.targets, targets, strict=True))

    def batched_prim(
        self, out: Emitter, let: ir.Let, expr: ir.Prim, args: list[ir.Atom]
    ) -> ir.Prim:
        op, family = expr.op, traits.family(let)
        attrs: dict[str, Any] = dict(expr.attrs)
        if op == "stop_gradient":
            return ir.Prim(tuple(args), op)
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
        elif op == "take_along_axis":
            if expr.args[1] not in self.chunks:
                args[1] = _with_axes(out, args[1], (None,))
            attrs["axis"] = attrs["axis"] % first.rank + 1
        elif op in _READS and self.chunks.keys() & expr.args[1:]:
            axis = self._picked_axis(expr) or 0
            at = _with_axes(out, args[1], (_WHOLE, *[None] * first.rank))
            kept = ty.tensor(
                (UNKNOWN, *first.shape[:axis], ONE, *first.shape[axis + 1 :]), first.dtype
            )
            picked = out.prim("take_along_axis", [args[0], at], kept, axis=axis + 1)
            args, op, attrs = (
                [picked, integer(0)],
                "getitem",
                {"index": (*[_WHOLE] * (axis + 1), "i")},
            )
        elif op == "getitem":
            attrs["index"] = (_WHOLE, *attrs["index"])
        elif op in ("reshape", "broadcast_to"):
            result = ir.tensor_of(let.targets[0])
            fixed = _is_fixed(let.targets[0])
            count = integer(-1) if fixed and op == "reshape" else sizes_of(out, args[0])[0]
            if fixed:
                sizes: Sequence[ir.Atom] = [integer(size.value or 0) for size in result.shape]
            else:
                sizes = out.unpack(args[1]) if isinstance(args[1].type, ty.TupleType) else args[1:]
            if op == "broadcast_to":
                args[0] = self.aligned(out, expr.args[0], result.rank)
            args[1] = out.pack([count, *sizes])
        elif op == "scatter":
            rank = first.rank - 1 + ir.tensor_of(args[1]).rank
            args[::2] = (
                self.repeated(out, expr.args[0], expr),
                self.aligned(out, expr.args[2], rank),
            )
            attrs["axis"] = attrs["axis"] % first.rank + 1
        elif op == "transpose":
            axes = (
                range(first.rank)[::-1]
                if attrs["axes"] is None
                else normal_axes(attrs["axes"], first.rank)
            )
            attrs["axes"] = (0, *(axis + 1 for axis in axes))
        elif "axis" in attrs:
            shifted = tuple(axis + 1 for axis in normal_axes(attrs["axis"], first.rank))
            one = isinstance(attrs["axis"], int) or op in ("argmax", "argmin")
            attrs["axis"] = shifted[0] if one else shifted
        return ir.Prim(tuple(args), op, attrs)

    def repeated(self, out: Emitter, atom: ir.Atom, user: ir.Expr) -> ir.Atom:
        """An operand with an axis of steps, even if it is the same at all of them."""
        if atom in self.chunks:
            return self.chunks[atom]
        count = sizes_of(out, next(self.chunks[arg] for arg in user.args if arg in self.chunks))[0]
        shape = out.pack([count, *sizes_of(out, atom)])
        return out.prim("broadcast_to", [atom, shape], traits.with_rows(ir.tensor_of(atom)))

    def aligned(self, out: Emitter, atom: ir.Atom, rank: int) -> ir.Atom:
        """An operand whose axis of steps, if it has one, broadcasts against the result's."""
        missing = rank - ir.tensor_of(atom).rank
        if atom not in self.chunks or not missing:
            return self.chunks.get(atom, atom)
        return _with_axes(out, self.chunks[atom], (_WHOLE, *[None] * missing))


def is_assertion(let: ir.Let) -> bool:
    if not isinstance(let.expr, ir.If) or let.targets:
        return False
    sides = walk.blocks_of(let.expr)
    jumps = {side.exit.jump for side in sides if not side.lets}
    return jumps == {ir.Jump.YIELD, ir.Jump.RAISE}


def _has_axes(atom: ir.Atom) -> bool:
    return isinstance(atom.type, ty.TensorType) and atom.type.rank > 0


def _is_fixed(tensor: ir.Atom) -> bool:
    return all(size.value for size in ir.tensor_of(tensor).shape)


def _with_axes(out: Emitter, tensor: ir.Atom, index: tuple[Any, ...]) -> ir.Atom:
    """`index` has None for each new axis, and `_WHOLE` for the tensor's own."""
    type_ = ir.tensor_of(tensor)
    sizes = iter(type_.shape)
    wider = ty.tensor([*(next(sizes) if item else ONE for item in index), *sizes], type_.dtype)
    return out.prim("getitem", [tensor], wider, index=index)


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
