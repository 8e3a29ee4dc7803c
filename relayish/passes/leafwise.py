"""Takes apart the structures that `ops.leafwise` operators work on, down to single tensors.

Tuples and records are written out. A data type gets a function, which may be recursive.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from relayish.boundary.pairs import is_complex, paired
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ops.leafwise import FOLDS, NUMBER, STRUCTURES, not_alike
from relayish.passes.emit import Emitter


def take_apart(program: ir.Program) -> ir.Program:
    splitter = _Splitter(dict(program.functions))
    for name, function in program.functions.items():
        if any(map(_is_leafwise, walk.all_lets(function.body))):
            splitter.functions[name] = splitter.function(function)
    return ir.Program(splitter.functions, program.entry)


def _is_leafwise(let: ir.Let) -> bool:
    return isinstance(let.expr, ir.Prim) and let.expr.op in STRUCTURES


class _Splitter(walk.Renamer):
    def __init__(self, functions: dict[str, ir.Function]) -> None:
        super().__init__()
        self.functions = functions
        self.made: dict[Hashable, str] = {}

    def let(self, let: ir.Let) -> Iterable[ir.Let]:
        (let,) = super().let(let)
        if not isinstance(let.expr, ir.Prim) or not _is_leafwise(let):
            return [let]
        out = Emitter(let.span)
        result = self.apply(out, let.expr.op, let.expr.args)
        return [*out.lets, replace(let, expr=ir.Copy((result,)))]

    def apply(self, out: Emitter, op: str, args: Sequence[ir.Atom]) -> ir.Atom:
        structures, numbers = args[: STRUCTURES[op]], args[STRUCTURES[op] :]
        type_ = ir.type_of(args[0])
        result = NUMBER if op in FOLDS else type_
        if isinstance(type_, ty.TensorType) and type_.element in ty.FLOATS:
            return out.prim(op, args, result)
        if is_complex(type_):
            real = [out.prim("as_pairs", [x], paired(ir.type_of(x))) for x in structures]
            made = self.apply(out, op, [*real, *numbers])
            return made if op in FOLDS else out.prim("of_pairs", [made], type_)
        if isinstance(type_, ty.DataType):
            return out.let(ir.Call(tuple(args), self.over_data(out, op, args, result)), result)
        if isinstance(type_, ty.TupleType):
            columns = [_fields(out, structure, type_) for structure in structures]
            return self.joined(out, op, columns, numbers, ir.Pack((), type_.names), type_)
        return ir.Const(np.float64(0)) if op in FOLDS else args[0]

    def joined(
        self,
        out: Emitter,
        op: str,
        columns: Sequence[Sequence[ir.Atom]],
        numbers: Sequence[ir.Atom],
        whole: ir.Expr,
        type_: ty.Type,
    ) -> ir.Atom:
        """The result for a value, given each structure's fields. `whole` is how it is built."""
        parts = [self.apply(out, op, [*row, *numbers]) for row in zip(*columns, strict=True)]
        if op not in FOLDS:
            return out.let(replace(whole, args=tuple(parts)), type_)
        zero: ir.Atom = ir.Const(np.float64(0))
        return functools.reduce(lambda a, b: out.prim("add", [a, b], NUMBER), parts, zero)

    def over_data(self, out: Emitter, op: str, args: Sequence[ir.Atom], result: ty.Type) -> str:
        span, count = out.span, STRUCTURES[op]
        types = tuple(map(ir.type_of, args))
        if (key := (op, types, span)) in self.made:
            return self.made[key]
        name = self.made[key] = walk.unique(op, {*self.functions, *self.made.values()})
        params = tuple(ir.Var("", type_, span) for type_ in types)
        first = types[0]
        assert isinstance(first, ty.DataType)

        def choice(subject: ir.Atom, arms: Iterable[ir.Arm]) -> ir.Block:
            match = ir.Let((), ir.Match((subject,), tuple(arms)), span)
            return ir.Block((match,), ir.Exit(ir.Jump.NONE, (), span))

        arms = []
        for constructor in first.data.constructors:
            columns = [
                tuple(ir.Var("", field, span) for field in type_.fields(constructor))  # type: ignore[attr-defined]
                for type_ in types[:count]
            ]
            inner, build = Emitter(span), ir.Construct((), constructor)
            value = self.joined(inner, op, columns, params[count:], build, first)
            body = inner.block(ir.Jump.RETURN, value)
            for other, fields in zip(params[1:count], columns[1:], strict=True):
                cases = [ir.Arm(ir.Destructure(constructor, fields, span), body)]
                if len(first.data.constructors) > 1:
                    refusal = ir.Block((), ir.Exit(ir.Jump.RAISE, (), span, not_alike(op)))
                    cases.append(ir.Arm(ir.Wildcard(span), refusal))
                body = choice(other, cases)
            arms.append(ir.Arm(ir.Destructure(constructor, columns[0], span), body))
        self.functions[name] = ir.Function(name, params, choice(params[0], arms), result, span=span)
        return name


def _fields(out: Emitter, whole: ir.Atom, like: ty.TupleType) -> Sequence[ir.Atom]:
    """A record's fields in the order that `like` has them."""
    fields, names = out.unpack(whole), getattr(whole.type, "names", None)
    return [fields[names.index(name)] for name in like.names] if names and like.names else fields
