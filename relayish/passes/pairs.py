"""Holds each complex tensor as floats, with a last axis for its two parts.

Work between two uses of a value as a whole is done on the parts, so most pairs are never built.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from relayish.boundary.pairs import holds_complex, is_complex, paired
from relayish.diagnostics import error
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.dims import ONE
from relayish.ir.lists import element_of
from relayish.passes import traits
from relayish.passes.emit import Emitter, integer, sizes_of
from relayish.passes.simplify import simplify

_ON_EACH_PART = (
    "getitem", "take", "take_along_axis", "put_along_axis", "reshape", "transpose", "broadcast_to",
    "stretch", "sliding_window_view",
)  # fmt: skip
_ON_THE_WHOLE = (
    "getitem", "len", "stack", "unstack", "concatenate", "split", "scatter", "show",
    "stop_gradient", "custom_vjp", "value_and_grad",
)  # fmt: skip


def has_complex(program: ir.Program) -> bool:
    for function in program.functions.values():
        lets = walk.all_lets(function.body)
        made = (var.type for let in lets for var in let.targets)
        if any(map(is_complex, made)) or holds_complex(*map(ir.type_of, function.params)):
            return True
    return False


def pairs(program: ir.Program, keeps_signature: bool = False) -> ir.Program:
    """Of a program in primitive operators. The entry takes and gives pairs too, unless told."""
    if not has_complex(program):
        return program

    def change(function: ir.Function) -> ir.Function:
        function = _Pairer().function(function)
        return replace(function, result=function.result and paired(function.result))

    main, program = program.main, simplify(walk.map_functions(program, change))
    result = main.result or ty.NEVER
    if not keeps_signature or not holds_complex(result, *map(ir.type_of, main.params)):
        return program
    out, params = Emitter(main.span), tuple(map(replace, main.params))
    args = tuple(_converted(out, param, paired(ir.type_of(param))) for param in params)
    returned = _converted(out, out.let(ir.Call(args, main.name), paired(result)), result)
    name = walk.unique(main.name, program.functions)
    entry = replace(main, name=name, params=params, body=out.block(ir.Jump.RETURN, returned))
    return ir.Program(
        {**program.functions, name: replace(entry, title=main.title or main.name)}, name
    )


def _converted(out: Emitter, value: ir.Atom, wanted: ty.Type) -> ir.Atom:
    given = ir.type_of(value)
    if not holds_complex(given, wanted):
        return value
    if isinstance(wanted, ty.TensorType):
        return out.prim("of_pairs" if is_complex(wanted) else "as_pairs", [value], wanted)
    if isinstance(wanted, ty.TupleType):
        fields = zip(out.unpack(value), wanted.fields, strict=True)
        return out.pack([_converted(out, *field) for field in fields], wanted.names)
    own, other = element_of(given), element_of(wanted)
    if isinstance(own, ty.TensorType) and isinstance(other, ty.TensorType):
        rows = out.prim("stack", [value], traits.with_rows(own), axis=0)
        converted = _converted(out, rows, traits.with_rows(other))
        return out.prim("unstack", [converted], wanted, axis=0, reverse=False)
    message = "a model that takes a gradient cannot take or give complex numbers in a data type"
    raise error("no-gradient", message, out.span, hint="pass them in tuples, records or lists")


class _Pairer(walk.Renamer):
    def __init__(self) -> None:
        super().__init__()
        self.parts: dict[ir.Atom, tuple[ir.Atom, ...]] = {}
        self.fields: dict[ir.Atom, tuple[ir.Atom, ...]] = {}

    def bind(self, var: ir.Var) -> ir.Var:
        type_ = ir.type_of(var)
        for data in (part.data for part in ty.parts(type_) if isinstance(part, ty.DataType)):
            if holds_complex(*(t for case in data.constructors for t in case.field_types)):
                message = f"a field of `{data.name}` is declared complex"
                hint = "give it a field for each part, or a type variable"
                raise error("dtype-mismatch", message, var.span, hint=hint)
        self.mapping[var] = fresh = ir.Var(var.name, paired(type_), var.span)
        return fresh

    def let(self, let: ir.Let) -> Iterable[ir.Let]:
        expr = let.expr
        if isinstance(expr, ir.Pack):
            self.fields[let.targets[0]] = expr.args
        if isinstance(expr, ir.Copy) and expr.args[0] in self.parts:
            if expr.args[0].type == let.targets[0].type:
                self.parts[let.targets[0]] = self.parts[expr.args[0]]
        if not isinstance(expr, ir.Prim):
            return super().let(let)
        (target,), out = let.targets, Emitter(let.span)
        if not holds_complex(*map(ir.type_of, (target, *expr.args))):
            return super().let(let)
        if isinstance(made := self._made(out, expr, ir.type_of(target)), tuple):
            self.parts[target] = made
            column = ty.tensor((*ir.tensor_of(made[0]).shape, ONE), ir.tensor_of(made[0]).dtype)
            columns = [out.prim("getitem", [x], column, index=("...", None)) for x in made]
            whole = paired(ir.type_of(target))
            made = out.prim("concatenate", [out.pack(columns)], whole, axis=-1)
        return [*out.lets, ir.Let((self.bind(target),), ir.Copy((made,)), let.span)]

    def _split(self, out: Emitter, z: ir.Atom) -> tuple[ir.Atom, ...]:
        if not is_complex(z.type):
            return (self.atom(z),) * 2
        if z in self.parts:
            return self.parts[z]
        part, index = _part_of(ir.type_of(z)), ("...", "i")
        return tuple(
            out.prim("getitem", [self.atom(z), integer(i)], part, index=index) for i in (0, 1)
        )

    def _made(self, out: Emitter, expr: ir.Prim, type_: ty.Type) -> Any:
        """The two parts, or the whole."""
        op, first = expr.op, expr.args[0]
        if op == "complex":
            return _alike(out, self.atoms(expr.args), _part_of(type_))
        if op in ("as_pairs", "of_pairs"):
            return self.atom(first)
        if op in ("real_part", "imaginary_part"):
            return self._split(out, first)[op != "real_part"]
        if op == "shape":
            return out.let(replace(expr, args=self._split(out, first)[:1]), type_)
        if op in _ON_EACH_PART and is_complex(first.type):
            sides = zip(*(self._split(out, arg) for arg in expr.args), strict=True)
            return tuple(out.let(replace(expr, args=side), _part_of(type_)) for side in sides)
        if op == "concatenate" and first in self.fields:
            sides = zip(*(self._split(out, field) for field in self.fields[first]), strict=True)
            packs = [(out.pack(side),) for side in sides]
            return tuple(out.let(replace(expr, args=args), _part_of(type_)) for args in packs)
        if op not in _ON_THE_WHOLE:
            raise error("dtype-mismatch", f"`{op}` does not take complex numbers", out.span)
        attrs = dict(expr.attrs)
        if attrs.get("axis", 0) < 0:
            attrs["axis"] -= 1
        return out.let(ir.Prim(self.atoms(expr.args), op, attrs), paired(type_))


def _part_of(type_: ty.Type) -> ty.TensorType:
    whole = paired(type_)
    assert isinstance(whole, ty.TensorType)
    return ty.tensor(whole.shape[:-1], whole.dtype)


def _alike(out: Emitter, parts: tuple[ir.Atom, ...], type_: ty.TensorType) -> tuple[ir.Atom, ...]:
    """Both parts in the shape that they broadcast to."""
    if parts[0].type == parts[1].type:
        return parts
    shape = out.pack(sizes_of(out, out.prim("add", parts, type_)))
    return tuple(
        x if x.type == type_ else out.prim("broadcast_to", [x, shape], type_) for x in parts
    )
