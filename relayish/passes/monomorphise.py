"""Source to core: one function for each distinct instance, with every variable and literal typed.

Code that no value can reach, such as a loop over a list that is always empty, has no types to
give, and is replaced by a failure. Library code takes the place of the user's call that led to it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import replace
from numbers import Integral

import numpy as np

from relayish.diagnostics import Span, error
from relayish.ir import dtypes as dt
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.dims import Dim
from relayish.ir.prune import prune
from relayish.typeinfer.entry import Typed
from relayish.typeinfer.instance import Inferred, Instance
from relayish.typeinfer.rewrites import copies

_SEES_HIGH_BITS = frozenset({
    "floor_divide", "remainder", "maximum", "minimum", "right_shift",
    "equal", "not_equal", "less", "less_equal", "greater", "greater_equal",
})  # fmt: skip
UNREACHABLE = "the type of this is not known, because it depends on a list that is always empty"
_SHAPELESS = (
    "a variable is still the number that it started as, and nothing here tells the shape that a "
    "step would have given it: start it with ops.zeros"
)


class _Shapeless(Exception):
    pass


def monomorphise(typed: Typed) -> ir.Program:
    names: dict[Instance, str] = {}
    functions: dict[str, ir.Function] = {}
    known: dict[Hashable, list[str]] = {}
    taken: set[str] = set()
    for group in walk.components(typed.root, lambda instance: instance.callees.values()):
        for instance in group:
            names[instance] = walk.unique(instance.function.name, taken)
            taken.add(names[instance])
        copiers = [_Copier(typed, instance, names, group) for instance in group]
        made = [copier.copy() for copier in copiers]
        key = tuple(tuple(copier.choices) for copier in copiers)
        if key in known:
            taken.difference_update(function.name for function in made)
        else:
            known[key] = [function.name for function in made]
            functions.update((function.name, function) for function in made)
        names.update(zip(group, known[key], strict=True))
    return walk.reachable(ir.Program(functions, names[typed.root]))


def _is_empty(type_: ty.Type | None) -> bool:
    if isinstance(type_, ty.TupleType):
        return any(map(_is_empty, type_.fields))
    return isinstance(type_, ty.NeverType)


class _Copier(walk.Renamer):
    """`choices` lists all that this copy decided: copies with equal lists are the same code."""

    def __init__(
        self, typed: Typed, instance: Instance, names: dict[Instance, str], group: list[Instance]
    ) -> None:
        super().__init__()
        self.typed, self.instance, self.names, self.group = typed, instance, names, group
        function = instance.function
        self.choices: list[Hashable] = [function.name, instance.place(function.span)]
        self._grounded: dict[int, tuple[ty.Type, ty.Type]] = {}
        self.scope: list[ir.Var] = []

    def ground(self, type_: ty.Type) -> ty.Type:
        head = self.typed.solver.head(type_)
        if id(head) not in self._grounded:
            self._grounded[id(head)] = (head, self.typed.ground(head))
        self.choices.append(found := self._grounded[id(head)][1])
        return found

    def copy(self) -> ir.Function:
        function = self.instance.function
        params = tuple(map(self.bind, function.params))
        body = prune(self.entered(params, function.body, function.span))
        result = self.ground(self.instance.result)
        return replace(
            function, name=self.names[self.instance], params=params, body=body, result=result
        )

    def bind(self, var: ir.Var) -> ir.Var:
        self.mapping[var] = fresh = ir.Var(
            var.name, self.ground(self.instance.values[var].type), var.span
        )
        self.scope.append(fresh)
        return fresh

    def dead_end(self, lets: Iterable[ir.Let], span: Span) -> ir.Block:
        return ir.Block(
            tuple(lets), ir.Exit(ir.Jump.RAISE, (), self.instance.place(span), UNREACHABLE)
        )

    def entered(self, bound: Iterable[ir.Var], block: ir.Block, span: Span) -> ir.Block:
        return (
            self.dead_end((), span) if any(_is_empty(v.type) for v in bound) else self.block(block)
        )

    def constant(self, atom: ir.Const, value: Inferred) -> ir.Const:
        type_ = self.ground(value.type)
        if not isinstance(type_, ty.TensorType):
            raise _Shapeless
        span = self.instance.place(atom.span)
        try:
            with np.errstate(over="ignore"):
                return ir.Const(np.dtype(type_.element).type(atom.value), span)
        except OverflowError:
            raise error(
                "dtype-mismatch", f"{atom.value} does not fit in {type_.element}", span
            ) from None

    def operands(
        self, site: ir.Let | ir.Exit, atoms: tuple[ir.Atom, ...], lets: list[ir.Let]
    ) -> tuple[ir.Atom, ...]:
        result: list[ir.Atom] = []
        for atom, value in zip(atoms, self.instance.operands[site], strict=True):
            new = self.constant(atom, value) if isinstance(atom, ir.Const) else self.atom(atom)
            converted = isinstance(atom, ir.Var) and value is not self.instance.values[atom]
            if converted or (isinstance(atom, ir.Const) and isinstance(site, ir.Exit)):
                new = self.converted(new, self.ground(value.type), lets, site.span)
            result.append(new)
        return tuple(result)

    def converted(self, value: ir.Atom, type_: ty.Type, lets: list[ir.Let], span: Span) -> ir.Atom:
        """A Python number takes the dtype that it meets, and in a loop's first step the shape.
        A record takes the order of the one that it meets."""

        def bound(expr: ir.Expr, result: ty.Type) -> ir.Var:
            lets.append(ir.Let((ir.Var("", result, value.span),), expr, span))
            return lets[-1].targets[0]

        given = value.type
        if given == type_:
            return value
        if isinstance(given, ty.TupleType) and isinstance(type_, ty.TupleType):
            fields = tuple(ir.Var("", field, span) for field in given.fields)
            lets.append(ir.Let(fields, ir.Unpack((value,)), span))
            names = given.names or ()
            ordered = [fields[names.index(name)] for name in type_.names or ()] or fields
            pairs = zip(ordered, type_.fields, strict=True)
            parts = tuple(self.converted(x, wanted, lets, span) for x, wanted in pairs)
            return bound(ir.Pack(parts, type_.names), type_)
        if not isinstance(given, ty.TensorType) or not isinstance(type_, ty.TensorType):
            return value
        if given.dtype != type_.dtype:
            cast = ir.Prim((value,), "astype", {"dtype": ty.DType(type_.element)})
            value = bound(cast, type_ if given.rank else ty.tensor((), type_.dtype))
        if given.rank == type_.rank:
            return value
        sizes = tuple(self.size(size, lets, span) for size in type_.shape)
        shape = bound(ir.Pack(sizes), ty.TupleType((ty.INT,) * type_.rank))
        return bound(ir.Prim((value, shape), "broadcast_to"), type_)

    def size(self, size: Dim, lets: list[ir.Let], span: Span) -> ir.Atom:
        """A size as a value: read off any tensor in scope that has it."""
        if size.value is not None:
            return ir.Const(np.int64(size.value))
        for var in () if size.unknown else self.scope:
            if isinstance(var.type, ty.TensorType) and size in var.type.shape:
                sizes = tuple(ir.Var("", ty.INT, span) for _ in var.type.shape)
                shape = ir.Var("", ty.TupleType((ty.INT,) * len(sizes)), span)
                lets.append(ir.Let((shape,), ir.Prim((var,), "shape"), span))
                lets.append(ir.Let(sizes, ir.Unpack((shape,)), span))
                return sizes[var.type.shape.index(size)]
        raise _Shapeless

    def exact(self, let: ir.Let, expr: ir.Prim, lets: list[ir.Let]) -> ir.Prim:
        """An operator on integers, some of them Python's, works in int64 whatever its result is."""
        if (
            expr.op not in _SEES_HIGH_BITS
            or (element := ir.tensor_of(expr.args[0]).element) == dt.INT64
        ):
            return expr
        given = [self.atom(atom) for atom in let.expr.args]
        types = [ir.tensor_of(atom) for atom in given if not isinstance(atom, ir.Const)]
        whole = all(isinstance(a.value, Integral) for a in given if isinstance(a, ir.Const))
        elements = {type_.element for type_ in types}
        if not whole or dt.INT64 not in elements or not elements <= ty.INTS:
            return expr
        span = self.instance.place(let.span)

        def wide(value: ir.Prim, like: ty.Type | None) -> ir.Var:
            assert isinstance(like, ty.TensorType)
            lets.append(ir.Let((ir.Var("", ty.tensor(like.shape, ty.int64), span),), value, span))
            return lets[-1].targets[0]

        args = [
            ir.Const(np.int64(atom.value), atom.span)
            if isinstance(atom, ir.Const)
            else wide(ir.Prim((atom,), "astype", {"dtype": ty.int64}), atom.type)
            for atom in given
        ]
        expr = ir.Prim(tuple(args), expr.op, expr.attrs)
        result = self.ground(self.instance.values[let.targets[0]].type)
        if getattr(result, "dtype", None) == ty.bool_:
            return expr
        return ir.Prim((wide(expr, result),), "astype", {"dtype": ty.DType(element)})

    def position(self, value: Inferred) -> ir.Const:
        """A tuple's index, which its type rule has found to be a constant."""
        known = value.static and value.static()
        assert isinstance(known, Dim) and known.value is not None
        self.choices.append(known.value)
        return ir.Const(np.int64(known.value))

    def pattern(self, pattern: ir.Pattern) -> ir.Pattern:
        if isinstance(pattern, ir.Const):
            return self.constant(pattern, self.instance.operands[pattern][0])
        return super().pattern(pattern)

    def block(self, block: ir.Block) -> ir.Block:
        count, copied = len(self.scope), self._block(block)
        del self.scope[count:]
        return copied

    def _block(self, block: ir.Block) -> ir.Block:
        instance = self.instance
        lets: list[ir.Let] = []
        for let in instance.steps(block):
            if isinstance(let, ir.Exit):
                exit_ = let
                break
            if let in instance.stuck:
                return self.dead_end(lets, let.span)
            expr, args = let.expr, self.operands(let, let.expr.args, lets)
            count = len(self.scope)
            if instance.rewrites:
                self.choices.append((type(expr).__name__, getattr(expr, "op", ""), let.span))
            if isinstance(expr, ir.Call | ir.Closure):
                callee = instance.callees[let]
                self.choices.append(
                    self.group.index(callee) if callee in self.group else self.names[callee]
                )
                expr = type(expr)(args, self.names[callee])
            elif isinstance(expr, ir.Match):
                arms = []
                for arm in expr.arms:
                    del self.scope[count:]
                    pattern = self.pattern(arm.pattern)
                    arms.append(
                        ir.Arm(
                            pattern,
                            self.entered(walk.pattern_vars(pattern), arm.body, pattern.span),
                        )
                    )
                expr = ir.Match(args, tuple(arms))
            elif isinstance(expr, ir.Prim):
                if expr.op == "getitem" and isinstance(args[0].type, ty.TupleType):
                    args = (args[0], *map(self.position, instance.operands[let][1:]))
                expr = self.exact(let, ir.Prim(args, expr.op, expr.attrs), lets)
            else:
                expr = replace(self.expr(replace(expr, args=())), args=args)
            del self.scope[count:]
            aliases = tuple((name, self.atom(atom)) for name, atom in let.aliases)
            targets = tuple(map(self.bind, let.targets))
            lets += _run_once(ir.Let(targets, expr, instance.place(let.span), aliases))
            if any(_is_empty(target.type) for target in targets):
                return self.dead_end(lets, let.span)
        span = instance.place(exit_.span)
        try:
            args = self.operands(exit_, exit_.args, lets)
        except _Shapeless:
            return ir.Block(tuple(lets), ir.Exit(ir.Jump.RAISE, (), span, _SHAPELESS))
        if instance.rewrites:
            self.choices.append(exit_.span)
        return ir.Block(tuple(lets), ir.Exit(exit_.jump, args, span, exit_.message))


def _run_once(let: ir.Let) -> list[ir.Let]:
    """A loop whose steps were all written out is no loop, unless it can leave early."""
    if not isinstance(let.expr, ir.Loop) or let.expr.params:
        return [let]
    body = let.expr.body
    leaving = list(walk.exits(body, ir.Jump.BREAK, ir.Jump.CONTINUE))
    if leaving != [body.exit] or body.exit.jump is not ir.Jump.BREAK:
        return [let]
    return [*body.lets, *copies(let.targets, body.exit.args, let.span)]
