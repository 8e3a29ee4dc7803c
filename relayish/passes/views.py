"""Sees through the ways to reorder a sequence: transposes, flips, and lists of a tensor's rows."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.dims import UNKNOWN
from relayish.ir.lists import element_of, list_of
from relayish.ops.indexing import keyed
from relayish.ops.view import permutation
from relayish.passes import traits
from relayish.passes.emit import Emitter

WHOLE, BACKWARDS = slice(None, None, 1), slice(None, None, -1)


class Definitions:
    """Where each variable of one function is bound."""

    def __init__(self, body: ir.Block) -> None:
        self.lets = traits.definitions(body)

    def add(self, lets: Iterable[ir.Let]) -> None:
        self.lets.update(traits.definitions(ir.Block(tuple(lets), ir.Exit(ir.Jump.NONE))))

    def origin(self, atom: ir.Atom) -> ir.Atom:
        """The atom that this one is a plain copy of."""
        while (let := self.lets.get(atom)) and isinstance(let.expr, ir.Copy):
            if traits.narrows(ir.type_of(let.expr.args[0]), ir.type_of(atom)):
                break
            atom = let.expr.args[0]
        return atom

    def expr(self, atom: ir.Atom) -> ir.Expr | None:
        let = self.lets.get(self.origin(atom))
        return let.expr if let else None

    def prim(self, atom: ir.Atom, *names: str) -> ir.Prim | None:
        expr = self.expr(atom)
        return expr if isinstance(expr, ir.Prim) and expr.op in names else None

    def field(self, atom: ir.Atom, name: str) -> tuple[ir.Prim, int] | None:
        """The operator whose tuple this atom is a field of, and its position there."""
        let = self.lets.get(atom := self.origin(atom))
        if let and isinstance(let.expr, ir.Unpack) and (whole := self.prim(let.expr.args[0], name)):
            return whole, [target is atom for target in let.targets].index(True)
        return None

    def fields(self, atom: ir.Atom) -> tuple[ir.Atom, ...]:
        """The fields of a tuple that is built in this function; else none."""
        expr = self.expr(atom)
        return expr.args if isinstance(expr, ir.Pack) else ()


def key_of(expr: ir.Prim) -> list[object]:
    """The key of a `getitem`, with an item for every axis."""
    return keyed(expr.attrs["index"], expr.args[1:], rank_of(expr.args[0]))


def rank_of(atom: ir.Atom) -> int:
    """A list has one axis."""
    return atom.type.rank if isinstance(atom.type, ty.TensorType) else 1


@dataclass(frozen=True)
class View:
    """`base`, a tensor or a list, with its axes in this order and some of them `flipped`.

    As a sequence, it runs along the first of `axes`.
    """

    base: ir.Atom
    axes: tuple[int, ...]
    flipped: frozenset[int] = frozenset()

    @staticmethod
    def whole(base: ir.Atom) -> View:
        return View(base, tuple(range(rank_of(base))))

    @property
    def backwards(self) -> bool:
        return self.axes[0] in self.flipped

    def permuted(self, order: Iterable[int]) -> View:
        return replace(self, axes=tuple(self.axes[i] for i in order))

    def moved(self, source: int, destination: int) -> View:
        attrs = {"source": source, "destination": destination}
        return self.permuted(permutation("moveaxis", len(self.axes), attrs))

    def flip(self, *positions: int) -> View:
        return replace(self, flipped=self.flipped ^ {self.axes[i] for i in positions})

    def stacked(self, out: Emitter) -> View:
        """The same sequence on a tensor."""
        item = element_of(ir.type_of(self.base))
        if not isinstance(item, ty.TensorType):
            return self
        whole = out.prim("stack", [self.base], traits.with_rows(item), axis=0)
        return replace(View.whole(whole), flipped=self.flipped)

    def as_tensor(self, out: Emitter) -> ir.Atom:
        view = self.stacked(out)
        atom, type_ = view.base, ir.tensor_of(view.base)
        if view.flipped:
            steps = (-1 if axis in view.flipped else 1 for axis in range(max(view.flipped) + 1))
            atom = out.prim("getitem", [atom], type_, index=tuple((False, False, s) for s in steps))
        if view.axes != tuple(range(type_.rank)):
            type_ = ty.tensor([type_.shape[axis] for axis in view.axes], type_.dtype)
            atom = out.prim("transpose", [atom], type_, axes=view.axes)
        return atom

    def as_list(self, out: Emitter) -> ir.Atom:
        atom, type_ = self.base, ir.type_of(self.base)
        if isinstance(type_, ty.TensorType):
            atom = (self.flip(0) if self.backwards else self).as_tensor(out)
            type_ = list_of(ty.tensor(ir.tensor_of(atom).shape[1:], type_.dtype))
        elif not self.backwards:
            return atom
        return out.prim("unstack", [atom], type_, axis=0, reverse=self.backwards)


def view_of(made: Definitions, atom: ir.Atom) -> View:
    """The atom as a view of the earliest value that has the same elements."""
    chain: list[tuple[ir.Prim, ir.Atom]] = []
    atom = made.origin(atom)
    while expr := made.prim(atom, "transpose", "getitem", "unstack", "stack", "reshape"):
        if not _reorders(made, expr, atom):
            break
        chain.append((expr, atom))
        atom = made.origin(expr.args[0])
    view = View.whole(atom)
    for expr, result in reversed(chain):
        if expr.op == "transpose":
            view = view.permuted(permutation(expr.op, len(view.axes), expr.attrs))
        elif expr.op == "getitem":
            view = view.flip(*(i for i, item in enumerate(key_of(expr)) if item == BACKWARDS))
        elif expr.op == "unstack" and expr.attrs["reverse"]:
            view = view.flip(0)
        elif expr.op == "reshape":
            view = view.permuted(_unit_moves(expr.args[0], result) or ())
    return view


def _unit_moves(source: ir.Atom, result: ir.Atom) -> list[int] | None:
    """The transposition that a reshape is, if it moves only axes of size 1."""
    before, after = (ir.tensor_of(a).shape for a in (source, result))
    if len(before) != len(after) or UNKNOWN in before:
        return None
    if [size for size in before if size != 1] != [size for size in after if size != 1]:
        return None
    units, others = (iter([i for i, n in enumerate(before) if (n == 1) == u]) for u in (1, 0))
    return [next(units if size == 1 else others) for size in after]


def without_axis(made: Definitions, atom: ir.Atom, axis: int) -> ir.Atom | None:
    """The tensor that `atom` was made from by inserting this axis, of size 1."""
    expr = made.prim(atom, "reshape", "getitem", "stack")
    if not expr or ir.tensor_of(atom).shape[axis] != 1:
        return None
    source, shape = expr.args[0], list(ir.tensor_of(atom).shape)
    if expr.op == "stack":
        parts = made.fields(source)
        return parts[0] if len(parts) == 1 and expr.attrs["axis"] % len(shape) == axis else None
    if not isinstance(source.type, ty.TensorType):
        return None
    if expr.op == "getitem":
        wanted = [None if i == axis else WHOLE for i in range(len(shape))]
        return source if key_of(expr) == wanted else None
    del shape[axis]
    return source if list(source.type.shape) == shape and UNKNOWN not in shape else None


def _undone(made: Definitions, expr: ir.Prim) -> ir.Atom | None:
    """The original, if this picks the only row along an axis that was inserted."""
    if expr.op != "getitem" or not isinstance(expr.args[0].type, ty.TensorType):
        return None
    picks = [(axis, item) for axis, item in enumerate(key_of(expr)) if item != WHOLE]
    if len(picks) == 1 and isinstance(position := picks[0][1], ir.Const):
        return without_axis(made, expr.args[0], picks[0][0]) if position.value in (0, -1) else None
    return None


def _reorders(made: Definitions, expr: ir.Prim, result: ir.Atom) -> bool:
    source = expr.args[0]
    if expr.op == "getitem":
        whole = all(isinstance(k, slice) and k in (WHOLE, BACKWARDS) for k in key_of(expr))
        return whole and isinstance(source.type, ty.TensorType)
    if expr.op == "stack":
        while inner := made.prim(source, "unstack"):
            source = inner.args[0]
        return isinstance(source.type, ty.TensorType)
    if expr.op == "reshape":
        return _unit_moves(source, result) is not None
    return True


def tidied(function: ir.Function) -> ir.Function:
    """Each chain of views in its shortest form, so that one undoes another."""
    made = Definitions(function.body)

    def block(body: ir.Block) -> ir.Block:
        lets: list[ir.Let] = []
        for let in body.lets:
            if isinstance(let.expr, ir.Prim) and isinstance(
                type_ := ir.type_of(target := let.targets[0]), ty.TensorType | ty.DataType
            ):
                if (original := _undone(made, let.expr)) is not None:
                    lets.append(replace(let, expr=ir.Copy((original,))))
                    continue
                view = view_of(made, target)
                if view.base not in (target, made.origin(let.expr.args[0])):
                    out = Emitter(let.span)
                    emit = view.as_tensor if isinstance(type_, ty.TensorType) else view.as_list
                    value = emit(out)
                    lets += [*out.lets, ir.Let(let.targets, ir.Copy((value,)), let.span)]
                    continue
            lets.append(walk.map_blocks(let, block))
        return ir.Block(tuple(lets), body.exit)

    return replace(function, body=block(function.body))
