"""Leaves only primitive operators, and only constant or unknown sizes.

Named sizes have done their work once a program is checked: native code compares at run time every
two sizes that are not both constant.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.dims import UNKNOWN
from relayish.ops.indexing import keyed
from relayish.ops.record import REGISTRY
from relayish.passes.emit import Emitter
from relayish.passes.leafwise import take_apart
from relayish.passes.traits import is_op

Unpacked = dict[ir.Atom, tuple[ir.Var, ...]]
"""The fields of each tuple in scope that has been read, so that reading all takes linear time."""


def expand(
    program: ir.Program, for_backend: bool = False, keep: Collection[str] = ()
) -> ir.Program:
    """The operators in `keep` stay, and `for_backend` those that have native code of their own."""
    kept = {*keep, *(name for name, op in REGISTRY.items() if op.native and for_backend)}

    def change(function: ir.Function) -> ir.Function:
        function = _Expander(kept).function(function)
        return replace(function, result=function.result and without_names(function.result))

    return walk.map_functions(take_apart(program), change)


def without_names(type_: ty.Type) -> ty.Type:
    if all(size.value is not None for size in ty.dims_in(type_)):
        return type_
    type_ = ty.map_children(type_, without_names)
    return ty.map_dims(type_, lambda size: UNKNOWN if size.value is None else size)


class _Expander(walk.Renamer):
    def __init__(self, kept: set[str]) -> None:
        super().__init__()
        self.kept, self.native = kept, {name for name in kept if REGISTRY[name].native}
        """The second stay even where another's expansion makes them."""
        self.unpacked: Unpacked = {}

    def block(self, block: ir.Block) -> ir.Block:
        count, copied = len(self.unpacked), super().block(block)
        while len(self.unpacked) > count:
            self.unpacked.popitem()
        return copied

    def bind(self, var: ir.Var) -> ir.Var:
        self.mapping[var] = fresh = ir.Var(var.name, without_names(ir.type_of(var)), var.span)
        return fresh

    def let(self, let: ir.Let) -> Iterable[ir.Let]:
        (copied,) = super().let(let)
        stays = isinstance(let.expr, ir.Prim) and let.expr.op in self.kept
        return [copied] if stays else _expanded(copied, self.unpacked, self.native)


def expanded(let: ir.Let) -> list[ir.Let]:
    """One operator as primitives, and as others that have native code."""
    return _expanded(let, {}, {name for name, op in REGISTRY.items() if op.native})


def all_expanded(lets: Iterable[ir.Let]) -> list[ir.Let]:
    """`expanded`, also inside branches and loops."""
    return _all_expanded(lets, {}, {name for name, op in REGISTRY.items() if op.native})


def _expanded(let: ir.Let, unpacked: Unpacked, kept: Collection[str] = ()) -> list[ir.Let]:
    expr = let.expr
    if not isinstance(expr, ir.Prim):
        return [let]
    out, op, (target,) = Emitter(let.span), REGISTRY[expr.op], let.targets
    types = [ir.type_of(arg) for arg in expr.args]
    if op.name == "field" or (op.name == "getitem" and isinstance(types[0], ty.TupleType)):
        out.copy(target, _projection(out, expr, ir.type_of(target), unpacked))
        return out.lets
    if op.expand is None:
        return [let]
    extra: dict[str, Any] = {"result": target.type} if op.sees_type else {}
    expansion = op.expand
    result = out.inferred(lambda *x: expansion(*x, types=types, **expr.attrs, **extra), expr.args)
    if result is None:
        return [let]
    out.copy(target, result)
    return _all_expanded(out.lets, unpacked, kept)


def _all_expanded(
    lets: Iterable[ir.Let], unpacked: Unpacked, kept: Collection[str]
) -> list[ir.Let]:
    def nested(block: ir.Block) -> ir.Block:
        return ir.Block(tuple(_all_expanded(block.lets, {}, kept)), block.exit)

    return [
        new
        for let in (walk.map_blocks(let, nested) for let in lets)
        for new in ([let] if is_op(let.expr, *kept) else _expanded(let, unpacked, kept))
    ]


def _projection(out: Emitter, expr: ir.Prim, result: ty.Type, unpacked: Unpacked) -> ir.Atom:
    whole = expr.args[0]
    type_ = ir.type_of(whole)
    if isinstance(type_, ty.DataType):
        (constructor,) = type_.data.constructors
        fields = tuple(ir.Var("", t, out.span) for t in type_.fields(constructor))
        picked = fields[constructor.field_names.index(expr.attrs["key"])]
        body = Emitter(out.span).block(ir.Jump.YIELD, picked)
        return out.let(
            ir.Match((whole,), (ir.Arm(ir.Destructure(constructor, fields), body),)), result
        )
    fields = unpacked[whole] = unpacked.get(whole) or out.unpack(whole)
    if expr.op == "field":
        assert isinstance(type_, ty.TupleType) and type_.names
        return fields[type_.names.index(expr.attrs["key"])]
    numbers = [int(arg.value) for arg in expr.args[1:] if isinstance(arg, ir.Const)]
    (key,) = keyed(expr.attrs["index"], numbers)
    return out.let(ir.Pack(fields[key]), result) if isinstance(key, slice) else fields[key]
