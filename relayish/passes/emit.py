"""Writes new typed code for a pass."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from relayish.diagnostics import Span
from relayish.ir import graph, walk
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.linker import Linker
from relayish.ir.lowering import Lowering
from relayish.passes.monomorphise import monomorphise
from relayish.typeinfer.entry import Typed, raise_problems


def integer(number: int) -> ir.Const:
    return ir.Const(np.int64(number))


class Emitter:
    def __init__(self, span: Span) -> None:
        self.span = span
        self.lets: list[ir.Let] = []

    def let(self, expr: ir.Expr, type_: ty.Type, name: str = "") -> ir.Var:
        var = ir.Var(name, type_, self.span)
        self.lets.append(ir.Let((var,), expr, self.span))
        return var

    def prim(self, op: str, args: Sequence[ir.Atom], type_: ty.Type, **attrs: Any) -> ir.Var:
        return self.let(ir.Prim(tuple(args), op, attrs), type_)

    def unpack(self, whole: ir.Atom) -> tuple[ir.Var, ...]:
        fields = tuple(ir.Var("", t, self.span) for t in ty.children(ir.type_of(whole)))
        self.lets.append(ir.Let(fields, ir.Unpack((whole,)), self.span))
        return fields

    def pack(self, fields: Sequence[ir.Atom], names: tuple[str, ...] | None = None) -> ir.Var:
        type_ = ty.TupleType(tuple(map(ir.type_of, fields)), names)
        return self.let(ir.Pack(tuple(fields), names), type_)

    def assembled(self, type_: ty.Type, leaves: Iterator[ir.Atom]) -> ir.Atom:
        if not isinstance(type_, ty.TupleType):
            return next(leaves)
        return self.pack([self.assembled(field, leaves) for field in type_.fields], type_.names)

    def copy(self, target: ir.Var, value: ir.Atom) -> None:
        """Bind `target`, in place of the last new temporary if that is the value."""
        if (
            self.lets
            and self.lets[-1].targets == (value,)
            and isinstance(self.lets[-1].expr, ir.Prim)
        ):
            self.lets[-1] = replace(self.lets[-1], targets=(target,))
        else:
            self.lets.append(ir.Let((target,), ir.Copy((value,)), self.span))

    def block(self, jump: ir.Jump, *args: ir.Atom) -> ir.Block:
        return ir.Block(tuple(self.lets), ir.Exit(jump, args, self.span))

    def inferred(self, build: Callable[..., Any], atoms: Sequence[ir.Atom]) -> ir.Atom | None:
        """Emit what `build` makes of nodes for `atoms`, typed by inference. None passes through."""
        params = tuple(dict.fromkeys(atom for atom in atoms if isinstance(atom, ir.Var)))
        lowering = Lowering(Linker())
        with graph.staging(self.span):
            made = build(*(graph.wrap(atom, self.span) for atom in atoms))
            if made is None:
                return None
            result = lowering.atom(made, self.span)
        body = ir.Block(tuple(lowering.lets), ir.Exit(ir.Jump.RETURN, (result,), self.span))
        function = ir.Function("main", params, body, span=self.span)
        typed = Typed(ir.Program({"main": function}, "main"), [None] * len(params), self.span)
        typed.inference.default_dtypes()
        raise_problems(typed.problems)
        core = monomorphise(typed).main
        body = walk.Renamer(dict(zip(core.params, params, strict=True))).block(core.body)
        self.lets += body.lets
        return body.exit.args[0]


def sizes_of(out: Emitter, tensor: ir.Atom) -> tuple[ir.Var, ...]:
    return out.unpack(
        out.prim("shape", [tensor], ty.TupleType((ty.INT,) * ir.tensor_of(tensor).rank))
    )


def outlined(
    out: Emitter,
    functions: dict[str, ir.Function],
    mark: str,
    lets: Sequence[ir.Let],
    results: Sequence[ir.Var],
    weights: bool = False,
) -> ir.Var:
    """Adds a function of `lets` with the attribute `mark`, and calls it for its `results`.

    With `weights` it takes those as parameters too.
    """
    result = ty.TupleType(tuple(map(ir.type_of, results)))
    body = Emitter(out.span)
    body.lets += lets
    block = body.block(ir.Jump.RETURN, body.let(ir.Pack(tuple(results)), result))
    made, passed = walk.defined(block), ir.Var | ir.Weight if weights else ir.Var
    read = dict.fromkeys(walk.operands(block))
    inputs = tuple(atom for atom in read if isinstance(atom, passed) and atom not in made)
    params = tuple(ir.Var(a.name, a.type, a.span) for a in inputs)
    copied = walk.Renamer(dict(zip(inputs, params, strict=True))).block(block)
    name = walk.unique(mark, functions)
    functions[name] = ir.Function(name, params, copied, result, {mark: True}, out.span)
    return out.let(ir.Call(inputs, name), result)
