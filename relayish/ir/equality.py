"""Equality of programs, up to names, spans, and where tuples, cells and closures are built."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.dims import Dim, Symbol
from relayish.ir.prune import prune
from relayish.ir.quantized import Quantized


def same_program(left: ir.Program, right: ir.Program) -> bool:
    terms: dict[Hashable, int] = {}
    pairs = itertools.zip_longest(_Tokens(left, terms).all(), _Tokens(right, terms).all())
    return all(a == b for a, b in pairs)


def _exact(value: Any) -> Hashable:
    if isinstance(value, np.generic | np.ndarray):
        return value.dtype.name, value.shape, value.tobytes()
    if isinstance(value, Quantized):
        return _exact((value.codes, value.scale, value.zero, value.rounds))
    if isinstance(value, tuple):
        return tuple(map(_exact, value))
    return struct.pack("d", value) if isinstance(value, float) else repr(value)


class _Tokens:
    """A program as a stream in which each name is replaced by the order of its first appearance."""

    def __init__(self, program: ir.Program, terms: dict[Hashable, int]) -> None:
        self.program, self.terms = program, terms
        self.numbers: dict[object, int] = {}
        self.built: dict[ir.Atom, ir.Expr] = {}
        self.interned: dict[ir.Atom, Hashable] = {}
        self.queue: list[str | ty.DataDef | ir.Weight] = []

    def number(self, thing: Any) -> int:
        if thing not in self.numbers:
            self.numbers[thing] = len(self.numbers)
            if isinstance(thing, str | ty.DataDef | ir.Weight):
                self.queue.append(thing)
        return self.numbers[thing]

    def all(self) -> Iterator[Hashable]:
        self.number(self.program.entry)
        for thing in self.queue:
            if isinstance(thing, ir.Weight):
                yield _exact(thing.stored)
            elif isinstance(thing, ty.DataDef):
                for c in thing.complete().constructors:
                    yield thing.builtin, c.field_names, tuple(map(self.type, c.field_types))
            else:
                function = self.program.functions[thing]
                yield tuple(map(self.binder, function.params)), self.type(function.result)
                yield tuple(sorted((k, _exact(v)) for k, v in function.attrs.items()))
                yield from self.block(prune(function.body))

    def type(self, type_: ty.Type | None) -> Hashable:
        if type_ is None or (isinstance(type_, ty.TypeVar) and not type_.name):
            return None
        if isinstance(type_, ty.TypeVar):
            return self.number(("type", type_.name))
        own: Any = getattr(type_, "names", None)
        if isinstance(type_, ty.TensorType):
            own = self.sizes(type_.extent), getattr(type_.dtype, "name", None)
        elif isinstance(type_, ty.DataType):
            own = self.number(type_.data), self.sizes(type_.sizes)
        return type(type_).__name__, own, tuple(map(self.type, ty.children(type_)))

    def sizes(self, extent: Any) -> Hashable:
        if not isinstance(extent, ty.Shape):
            return None
        return tuple(
            d.substitute(lambda v: Dim.of(Symbol(str(self.number(v))))) for d in extent.dims
        )

    def binder(self, var: ir.Var) -> Hashable:
        return self.number(var), self.type(var.type)

    def atom(self, atom: ir.Atom) -> Hashable:
        stack = [atom]
        while stack:
            top = stack[-1]
            expr = self.built.get(top)
            if expr is None or top in self.interned:
                stack.pop()
            elif later := [a for a in expr.args if a in self.built and a not in self.interned]:
                stack.extend(reversed(later))
            else:
                number = self.terms.setdefault(self.expr(expr), len(self.terms))
                self.interned[top] = "built", number
        if atom in self.interned:
            return self.interned[atom]
        return _exact(atom.value) if isinstance(atom, ir.Const) else self.number(atom)

    def constructor(self, constructor: ty.Constructor | None) -> Hashable:
        return constructor and (self.number(constructor.data), constructor.tag)

    def expr(self, expr: ir.Expr) -> Hashable:
        own: Hashable = getattr(expr, "names", None)
        if isinstance(expr, ir.Prim):
            own = expr.op, tuple(sorted((k, _exact(v)) for k, v in expr.attrs.items()))
        elif isinstance(expr, ir.Call | ir.Closure):
            own = self.number(expr.function)
        elif isinstance(expr, ir.Construct):
            own = self.constructor(expr.constructor)
        return type(expr).__name__, own, tuple(map(self.atom, expr.args))

    def pattern(self, pattern: ir.Pattern) -> Hashable:
        match pattern:
            case ir.Var():
                return self.binder(pattern)
            case ir.Const(value):
                return "literal", value.item() if isinstance(value, np.generic) else value
            case ir.Alias():
                return "as", self.pattern(pattern.pattern), self.binder(pattern.var)
            case ir.Destructure():
                fields = tuple(map(self.pattern, pattern.fields))
                return self.constructor(pattern.constructor), fields
        return "_"

    def block(self, block: ir.Block) -> Iterator[Hashable]:
        for let in block.lets:
            expr = let.expr
            pure = isinstance(expr, ir.Pack | ir.Construct | ir.Closure)
            if pure and self.type(let.targets[0].type) is None:
                self.built[let.targets[0]] = expr
                continue
            yield self.expr(expr)
            if isinstance(expr, ir.Loop):
                yield tuple(map(self.binder, expr.params))
            elif isinstance(expr, ir.Match):
                yield tuple(self.pattern(arm.pattern) for arm in expr.arms)
            for inner in walk.blocks_of(expr):
                yield from self.block(inner)
            yield tuple(map(self.binder, let.targets))
        yield block.exit.jump, block.exit.message, tuple(map(self.atom, block.exit.args))
