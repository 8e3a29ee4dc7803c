"""Turns the closures that no other pass could remove into data, which has cotangents."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ops.differential import GRADIENT
from relayish.passes import traits
from relayish.passes.code import Code, Invented
from relayish.passes.gradient.cotangents import held_types
from relayish.passes.simplify import simplify


def holds_function(type_: ty.Type) -> bool:
    return any(isinstance(part, ty.FuncType) for part in held_types(type_))


def defunctionalise(program: ir.Program) -> ir.Program:
    """Only the closure that a gradient is taken of stays one."""
    lets = [let for f in program.functions.values() for let in walk.all_lets(f.body)]
    kept = {let.expr.args[0] for let in lets if traits.is_op(let.expr, GRADIENT)}
    made = [x for x in lets if isinstance(x.expr, ir.Closure) and x.targets[0] not in kept]
    if not made and not any(isinstance(let.expr, ir.Apply) for let in lets):
        return program
    converter = _Converter(program, kept)
    for let in made:
        converter.declare(let)
    functions = {name: converter.function(f) for name, f in program.functions.items()}
    return simplify(ir.Program(functions, program.entry))


class _Converter(walk.Renamer):
    def __init__(self, program: ir.Program, kept: set[ir.Atom]) -> None:
        super().__init__()
        self.program, self.kept = program, kept
        self.invented: dict[ty.Type, Invented] = {}
        self.constructors: dict[tuple[str, int], ty.Constructor] = {}

    def type(self, type_: ty.Type) -> ty.Type:
        if not holds_function(type_):
            return type_
        if isinstance(type_, ty.TupleType) or (type(type_) is ty.DataType and type_.data.builtin):
            return ty.map_children(type_, self.type)
        general = ty.without_sizes(type_)
        if general not in self.invented:
            if not isinstance(general, ty.DataType):
                self.invented[general] = Invented("Function")
            else:
                twin = self.invented[general] = Invented(f"Closed{general.data.name}")
                for constructor in general.data.constructors:
                    twin.add(constructor.name, [*map(self.type, general.fields(constructor))])
        return self.invented[general].type

    def declare(self, let: ir.Let) -> None:
        assert isinstance(let.expr, ir.Closure)
        type_, name, count = ir.type_of(let.targets[0]), let.expr.function, len(let.expr.args)
        if (name, count) not in self.constructors:
            self.type(type_)
            fields = [self.type(ir.type_of(p)) for p in self.program.functions[name].params[:count]]
            data = self.invented[ty.without_sizes(type_)]
            self.constructors[name, count] = data.add(f"Closure_{name}", fields)

    def bind(self, var: ir.Var) -> ir.Var:
        type_ = ir.type_of(var)
        type_ = ty.map_children(type_, self.type) if var in self.kept else self.type(type_)
        self.mapping[var] = fresh = ir.Var(var.name, type_, var.span)
        return fresh

    def function(self, function: ir.Function) -> ir.Function:
        return replace(super().function(function), result=self.type(function.result or ty.NEVER))

    def constructor(self, old: ty.Constructor, subject: ir.Atom) -> ty.Constructor:
        type_ = self.type(ir.type_of(subject))
        assert isinstance(type_, ty.DataType)
        return type_.data.constructors[old.tag]

    def let(self, let: ir.Let) -> Iterable[ir.Let]:
        expr = let.expr
        if isinstance(expr, ir.Closure) and let.targets[0] not in self.kept:
            expr = ir.Construct(expr.args, self.constructors[expr.function, len(expr.args)])
        elif isinstance(expr, ir.Construct):
            expr = replace(expr, constructor=self.constructor(expr.constructor, let.targets[0]))
        elif isinstance(expr, ir.Match):
            expr = replace(expr, arms=tuple(self.arm(arm, expr.args[0]) for arm in expr.arms))
        elif isinstance(expr, ir.Apply):
            out, target = Code(let.span), self.bind(let.targets[0])
            out.copy(target, self.apply(out, self.atoms(expr.args), ir.type_of(target)))
            return out.lets
        return super().let(replace(let, expr=expr))

    def arm(self, arm: ir.Arm, subject: ir.Atom) -> ir.Arm:
        if not isinstance(arm.pattern, ir.Destructure) or arm.pattern.constructor is None:
            return arm
        constructor = self.constructor(arm.pattern.constructor, subject)
        return replace(arm, pattern=replace(arm.pattern, constructor=constructor))

    def apply(self, out: Code, operands: tuple[ir.Atom, ...], result: ty.Type) -> ir.Atom:
        closure, *args = operands
        assert isinstance(closure.type, ty.DataType)
        cases = {
            constructor: lambda side, *given, name=name: [
                side.let(ir.Call((*given, *args), name), result)
            ]
            for (name, _), constructor in self.constructors.items()
            if constructor.data is closure.type.data
        }
        if not cases:
            failure = ir.Exit(ir.Jump.RAISE, (), out.span, "no function of this type exists")
            arm = ir.Arm(ir.Wildcard(out.span), ir.Block((), failure))
            return out.let(ir.Match((closure,), (arm,)), result)
        return out.match(closure, [result], cases)[0]
