"""What a cotangent is for each type, and the functions that work on those of data values.

A float tensor's is a tensor like it. A list's is a list that may stop early: the rest is zero. Any
other data type gets a twin with one more constructor, for zero. So a zero costs nothing, whatever
the size of the value. Leaves that hold no float have no place in a cotangent.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.lists import CONS, LIST, NIL, list_of
from relayish.passes.code import Case, Code, Invented, Library
from relayish.passes.traits import leaf_types


def held_types(type_: ty.Type) -> list[ty.Type]:
    """The type, and that of everything that one of its values can hold."""
    found, seen = [type_], set[ty.DataDef]()
    for part in found:
        found += ty.children(part)
        if isinstance(part, ty.DataType) and part.data not in seen:
            seen.add(part.data)
            found += (field for c in part.data.constructors for field in c.field_types)
    return found


@functools.lru_cache(maxsize=4096)
def has_cotangent(type_: ty.Type) -> bool:
    return any(isinstance(t, ty.TensorType) and t.element in ty.FLOATS for t in held_types(type_))


def smooth(leaves: Sequence[ir.Atom]) -> list[ir.Atom]:
    return [leaf for leaf in leaves if has_cotangent(ir.type_of(leaf))]


class Cotangents:
    def __init__(self, library: Library) -> None:
        self.library = library
        self._twins: dict[ty.Type, Invented] = {}

    def type(self, primal: ty.Type) -> ty.Type:
        """For a leaf."""
        if not isinstance(primal, ty.DataType):
            return primal
        if primal.data is LIST:
            parts = self._types(primal.args)
            return list_of(parts[0] if len(parts) == 1 else ty.TupleType(tuple(parts)))
        general = ty.without_sizes(primal)
        assert isinstance(general, ty.DataType)
        if general not in self._twins:
            twin = self._twins[general] = Invented(f"d{primal.data.name}")
            twin.add("Zero", ())
            for constructor in primal.data.constructors:
                twin.add(f"d{constructor.name}", self._types(general.fields(constructor)))
        return self._twins[general].type

    def _types(self, fields: Sequence[ty.Type]) -> list[ty.Type]:
        return [self.type(leaf) for leaf in leaf_types(*fields) if has_cotangent(leaf)]

    def _twin(self, type_: ty.Type, constructor: ty.Constructor) -> ty.Constructor:
        assert isinstance(type_, ty.DataType)
        return constructor if type_.data is LIST else type_.data.constructors[constructor.tag + 1]

    def nothing(self, out: Code, primal: ty.Type) -> ir.Atom:
        """The zero of a data type."""
        type_ = self.type(primal)
        assert isinstance(type_, ty.DataType)
        return out.let(ir.Construct((), type_.data.constructors[0]), type_)

    def zero(self, out: Code, leaf: ir.Atom) -> ir.Atom:
        if isinstance(leaf.type, ty.TensorType):
            return out.zeros(leaf.type, out.sizes(leaf))
        return self.nothing(out, ir.type_of(leaf))

    def item(self, out: Code, parts: Sequence[ir.Atom]) -> ir.Atom:
        return parts[0] if len(parts) == 1 else out.pack(parts)

    def construct(
        self, out: Code, primal: ty.Type, constructor: ty.Constructor, parts: Sequence[ir.Atom]
    ) -> ir.Atom:
        """The cotangent of a value, from those of its fields' smooth leaves."""
        type_ = self.type(primal)
        fields = (self.item(out, parts[:-1]), parts[-1]) if constructor is CONS else tuple(parts)
        return out.let(ir.Construct(fields, self._twin(type_, constructor)), type_)

    def split(
        self,
        out: Code,
        cotangent: ir.Atom,
        constructor: ty.Constructor,
        leaves: Sequence[ir.Atom],
        wanted: Sequence[int],
        zero: Callable[[Code, ir.Atom], ir.Atom],
    ) -> tuple[ir.Var, ...]:
        """The reverse of `construct`, for those of the smooth `leaves` that are `wanted`."""

        def given(inner: Code, *fields: ir.Var) -> list[ir.Atom]:
            parts = inner.leaves(*fields)
            return [parts[i] for i in wanted]

        return out.match(
            cotangent,
            [self.type(ir.type_of(leaves[i])) for i in wanted],
            {self._twin(ir.type_of(cotangent), constructor): given},
            lambda inner: [zero(inner, leaves[i]) for i in wanted],
        )

    def add(self, out: Code, a: ir.Atom, b: ir.Atom) -> ir.Atom:
        """Of two cotangents of one type. The cost is that of the part where neither is zero."""
        type_ = ir.type_of(a)
        if isinstance(type_, ty.TensorType):
            return out.prim("add", [a, b], type_)
        if isinstance(type_, ty.TupleType):
            pairs = zip(out.unpack(a), out.unpack(b), strict=True)
            return out.pack([self.add(out, x, y) for x, y in pairs])
        assert isinstance(type_, ty.DataType)
        zero, *others = type_.data.constructors

        def body(inner: Code, left: ir.Var, right: ir.Var) -> ir.Atom:
            def case(constructor: ty.Constructor, side: Code, *xs: ir.Var) -> Sequence[ir.Atom]:
                def both(last: Code, *ys: ir.Var) -> list[ir.Atom]:
                    sums = tuple(self.add(last, x, y) for x, y in zip(xs, ys, strict=True))
                    return [last.let(ir.Construct(sums, constructor), type_)]

                return side.match(right, [type_], {constructor: both}, lambda _: [left])

            cases: dict[ty.Constructor, Case] = {c: functools.partial(case, c) for c in others}
            return inner.match(left, [type_], {zero: lambda _: [right], **cases})[0]

        return self.library.call(out, "add_cotangents", [a, b], type_, body)

    def gradient(self, out: Code, leaf: ir.Atom, cotangent: ir.Atom | None) -> ir.Atom:
        """The cotangent as a value of the leaf's own type and structure, with every zero in it."""
        type_ = ir.type_of(leaf)
        if isinstance(type_, ty.TensorType):
            return cotangent or self.zero(out, leaf)
        if not isinstance(type_, ty.DataType):
            return leaf

        def case(given: Sequence[ir.Var], c: ty.Constructor, side: Code, *fields: ir.Var) -> list:
            leaves = side.leaves(*fields)
            moving = smooth(leaves)
            parts = moving and self.split(side, given[0], c, moving, range(len(moving)), self.zero)
            found = dict(zip(moving, parts, strict=True))
            made = iter([self.gradient(side, x, found.get(x)) for x in leaves])
            values = tuple(side.assembled(ir.type_of(field), made) for field in fields)
            return [side.let(ir.Construct(values, c), type_)]

        def body(inner: Code, value: ir.Var, *given: ir.Var) -> ir.Atom:
            cases = {c: functools.partial(case, given, c) for c in type_.data.constructors}
            return inner.match(value, [type_], cases)[0]

        args = [leaf, cotangent or self.nothing(out, type_)] if has_cotangent(type_) else [leaf]
        return self.library.call(out, "as_gradient", args, type_, body)

    def of_gradient(self, out: Code, value: ir.Atom) -> ir.Atom:
        """The reverse of `gradient`."""
        type_ = ir.type_of(value)
        if not isinstance(type_, ty.DataType) or self.type(type_) == type_:
            return value

        def case(constructor: ty.Constructor, side: Code, *fields: ir.Var) -> list[ir.Atom]:
            parts = [self.of_gradient(side, leaf) for leaf in smooth(side.leaves(*fields))]
            return [self.construct(side, type_, constructor, parts)]

        def body(inner: Code, given: ir.Var) -> ir.Atom:
            cases = {c: functools.partial(case, c) for c in type_.data.constructors}
            return inner.match(given, [self.type(type_)], cases)[0]

        return self.library.call(out, "as_cotangent", [value], self.type(type_), body)

    def padded(self, out: Code, items: ir.Atom, cotangent: ir.Atom) -> ir.Atom:
        """A list's cotangent, made as long as the list."""
        type_ = ir.type_of(cotangent)

        def body(inner: Code, xs: ir.Var, ds: ir.Var) -> ir.Atom:
            def longer(side: Code, head: ir.Var, tail: ir.Var) -> list[ir.Atom]:
                leaves = smooth(side.leaves(head, tail))
                *parts, rest = self.split(side, ds, CONS, leaves, range(len(leaves)), self.zero)
                item = self.item(side, parts)
                return [side.cons(item, self.library.call(side, "pad", [tail, rest], type_, body))]

            return inner.match(xs, [type_], {NIL: lambda side: [side.nil(type_)], CONS: longer})[0]

        lengths = [out.prim("len", [xs], ty.INT) for xs in (items, cotangent)]
        return out.choose(
            out.prim("equal", lengths, ty.BOOL),
            type_,
            lambda _: [cotangent],
            lambda side: [self.library.call(side, "pad", [items, cotangent], type_, body)],
        )
