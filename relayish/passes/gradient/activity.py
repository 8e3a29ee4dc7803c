"""Finds the *active* values: those that depend on what is varied, and that the loss depends on.

A tuple is only a name for its *leaves*, the tensors and data values in it. So a record of weights
can be partly frozen, and no tuple ever has a cotangent of its own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

from relayish.diagnostics import Error, error
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ops.structure import MEASURES
from relayish.passes.gradient.cotangents import has_cotangent
from relayish.passes.gradient.rules import FLAT
from relayish.passes.traits import leaf_types

Edges = dict[Hashable, list[Hashable]]


class Leaves(walk.Renamer):
    """Copies functions so that each tuple is made by a `Pack`, or unpacked where it is bound."""

    def __init__(self) -> None:
        super().__init__()
        self.fields: dict[ir.Atom, tuple[ir.Atom, ...]] = {}
        self._bound: list[ir.Var] = []

    def of(self, *atoms: ir.Atom) -> list[ir.Atom]:
        return [x for a in atoms for x in (self.of(*self.fields[a]) if a in self.fields else [a])]

    def bind(self, var: ir.Var) -> ir.Var:
        self._bound.append(fresh := super().bind(var))
        return fresh

    def _opened(self) -> list[ir.Let]:
        lets, bound, self._bound = [], self._bound, []
        for var in bound:
            if isinstance(var.type, ty.TupleType) and var not in self.fields:
                names = var.type.names or [""] * len(var.type.fields)
                parts = [ir.Var(n, t, var.span) for n, t in zip(names, var.type.fields)]  # noqa: B905
                self.fields[var] = tuple(parts)
                lets += [ir.Let(tuple(parts), ir.Unpack((var,)), var.span)] if parts else []
                bound += parts
        return lets

    def let(self, let: ir.Let) -> Iterable[ir.Let]:
        if isinstance(let.expr, ir.Unpack):
            values = self.fields[self.atom(let.expr.args[0])]
            lets: list[ir.Let] = []
            for target, value in zip(let.targets, values, strict=True):
                if value.type == target.type:
                    self.mapping[target] = value
                else:
                    lets += [ir.Let((self.bind(target),), ir.Copy((value,)), let.span)]
            return lets + self._opened()
        (copied,) = super().let(let)
        if isinstance(copied.expr, ir.Pack):
            self.fields[copied.targets[0]] = copied.expr.args
        return [copied, *self._opened()]

    def block(self, block: ir.Block) -> ir.Block:
        opening = self._opened()
        block = super().block(block)
        return replace(block, lets=(*opening, *block.lets))


class Activity:
    """A function's result has the leaves `(name, 0)`, `(name, 1)`... All its calls share them."""

    def __init__(
        self, program: ir.Program, leaves: Leaves, varied: Sequence[ir.Atom], loss: ir.Atom
    ) -> None:
        self._program, self._leaves = program, leaves
        self._feeds: Edges = defaultdict(list)
        self._needs: Edges = defaultdict(list)
        self._types: dict[Hashable, ty.Type] = {}
        self._rounding: list[ir.Let] = []
        for function in program.functions.values():
            self._block(function.body, {ir.Jump.RETURN: self.results(function)})
        self._varied = _reach(leaves.of(*varied), self._feeds, self._is_smooth)
        self._active = _reach([loss], self._needs, self._varied.__contains__)
        self._loss = loss

    def __contains__(self, value: Hashable) -> bool:
        return value in self._active

    def results(self, function: ir.Function) -> list[Hashable]:
        types = leaf_types(function.result or ty.NEVER)
        found: list[Hashable] = [(function.name, i) for i in range(len(types))]
        self._types.update(zip(found, types, strict=True))
        return found

    def obstacle(self) -> Error | None:
        """A gradient that is zero only because every path goes through integers is a mistake."""
        needed = set() if self._active else _reach([self._loss], self._needs, lambda _: True)
        for let in self._rounding:
            assert isinstance(let.expr, ir.Prim)
            if let.targets[0] in needed and let.expr.args[0] in self._varied:
                message = f"`{let.expr.op}` has no gradient here, since it gives integers"
                notes = ["the result depends on what is varied in no other way"]
                hint = "if a gradient of zero is meant, apply ops.stop_gradient to its operand"
                return error("no-gradient", message, let.span, hint=hint, notes=notes)
        return None

    def _is_smooth(self, value: Hashable) -> bool:
        if isinstance(value, ir.Var):
            return has_cotangent(ir.type_of(value))
        return value in self._types and has_cotangent(self._types[value])

    def _edge(self, source: Hashable, target: Hashable) -> None:
        self._feeds[source].append(target)
        self._needs[target].append(source)

    def _pass(self, sources: Sequence[Hashable], targets: Sequence[Hashable]) -> None:
        for source, target in zip(sources, targets, strict=False):
            self._edge(source, target)

    def _mix(self, sources: Sequence[ir.Atom], targets: Sequence[ir.Atom]) -> None:
        junction = object()
        self._types[junction] = ty.FLOAT
        for source in self._leaves.of(*sources):
            self._edge(source, junction)
        for target in self._leaves.of(*targets):
            self._edge(junction, target)

    def _block(self, block: ir.Block, joins: dict[ir.Jump, Sequence[Hashable]]) -> None:
        of = self._leaves.of
        for let in block.lets:
            expr, inner = let.expr, {**joins, ir.Jump.YIELD: of(*let.targets)}
            if isinstance(expr, ir.Loop):
                self._pass(of(*expr.args), of(*expr.params))
                inner |= {ir.Jump.BREAK: of(*let.targets), ir.Jump.CONTINUE: of(*expr.params)}
            elif isinstance(expr, ir.Match):
                self._mix(expr.args, [v for a in expr.arms for v in walk.pattern_vars(a.pattern)])
            elif isinstance(expr, ir.Call):
                callee = self._program.functions[expr.function]
                self._pass(of(*expr.args), of(*callee.params))
                self._pass(self.results(callee), of(*let.targets))
            elif isinstance(expr, ir.Copy):
                self._pass(of(*expr.args), of(*let.targets))
            elif isinstance(expr, ir.Construct):
                self._mix(expr.args, let.targets)
            elif isinstance(expr, ir.Prim) and expr.op not in FLAT | MEASURES:
                self._mix(expr.args, let.targets)
                if getattr(let.targets[0].type, "dtype", None) in (ty.int32, ty.int64):
                    self._rounding.append(let)
            for nested in walk.blocks_of(expr):
                self._block(nested, inner)
        self._pass(of(*block.exit.args), joins.get(block.exit.jump, ()))


def _reach(
    start: Iterable[Hashable], edges: Edges, allowed: Callable[[Hashable], bool]
) -> set[Hashable]:
    found: set[Hashable] = set()
    stack = list(start)
    while stack:
        if (value := stack.pop()) not in found and allowed(value):
            found.add(value)
            stack += edges.get(value, ())
    return found
