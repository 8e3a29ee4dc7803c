"""Runs type inference one binding at a time, so that an importer sees each type as it goes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from relayish.diagnostics import Error, Span
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.dims import UNKNOWN, Dim, DimVar, Symbol
from relayish.ir.linker import Linker
from relayish.typeinfer import instance
from relayish.typeinfer.infer import Inference
from relayish.typeinfer.reports import Reporter
from relayish.typeinfer.solver import Clash, Solver, Wait, default_dtype


class _Renaming(Solver):
    """Files give one size several names, so a clash between names alone makes them one."""

    def equate(self, given: Dim, wanted: Dim) -> None:
        try:
            super().equate(given, wanted)
        except Clash:
            gap = self.size(given) - self.size(wanted)
            named = [v for v in gap.variables() if isinstance(v, DimVar) and v.rigid]
            for variable in named:
                variable.rigid = False
                # A reshape gives `T * B = T * N`, which is meant to hold for more than T = 0.
                left, right = (self.size(d).divide(Dim.of(variable)) for d in (given, wanted))
                if left is not None and right is not None:
                    given, wanted = left.at(given.origin), right.at(wanted.origin)
            try:
                super().equate(given, wanted)
            finally:
                for variable in named:
                    variable.rigid = True


class Typer(Inference):
    """The function that is being built is `root`. Its named sizes are rigid."""

    hands_on_sizes = False

    def __init__(self, linker: Linker, span: Span) -> None:
        function = ir.Function("main", (), ir.Block((), ir.Exit(ir.Jump.NONE)), span=span)
        super().__init__(ir.Program({"main": function}, "main"), _Renaming())
        self.linker, self.solver.converts = linker, False
        self.root = self._rigid = instance.Instance(function, None, span)

    def declare(self, var: ir.Var, type_: ty.Type | None = None) -> None:
        """Type a variable that no operator binds: by its annotation, or else as given."""
        known = type_ if type_ is not None and var.type is None else self._declared(self.root, var)
        self.root.values[var] = instance.Inferred(known)

    def infer(self, let: ir.Let) -> None:
        self._most += 10
        if isinstance(let.expr, ir.Call | ir.Closure):
            self.program = self.linker.finish(let.expr.function)
            if self.linker.problems:
                raise Error(*self.linker.problems)
            self.cycles |= walk.recursive_groups(self.program)
        self._follow(self._block(self.root, ir.Block((let,), ir.Exit(ir.Jump.NONE)), {}))
        if problems := self.problems:
            self.reporter = Reporter(self.solver)
            raise Error(*problems)

    def settle(self, atom: ir.Atom) -> None:
        """Give the dtypes that literals left open their defaults."""
        for part in ty.parts(self.type(atom)):
            if isinstance(part, ty.TensorType):
                if isinstance(dtype := self.solver.head(part.dtype), ty.DTypeVar):
                    self.conversions.release(dtype)
                    self.solver.bind(dtype, default_dtype(dtype))
                    self.solver.settle()

    def type(self, atom: ir.Atom) -> ty.Type:
        return self.solver.resolve(self.value(self.root, atom).type)

    def operand_types(self, let: ir.Let) -> list[ty.Type]:
        """As the operator takes them: a literal or a size has the dtype that it met."""
        return [self.solver.resolve(value.type) for value in self.root.operands[let]]

    def static(self, atom: ir.Atom) -> Dim:
        """An integer in terms of the inputs' sizes."""
        known = self.value(self.root, atom).static
        try:
            found = known() if known else None
        except Wait:
            return UNKNOWN
        return self.solver.size(found) if isinstance(found, Dim) else UNKNOWN

    def annotation(self, type_: ty.Type) -> ty.Type:
        """A type as it is written, with names for the variables."""

        def written(size: Dim) -> Dim:
            return size.substitute(lambda v: Dim.of(Symbol(v.name)) if v.name else UNKNOWN).at(None)

        if isinstance(type_, ty.TypeVar):
            return ty.TypeVar()
        return ty.map_dims(ty.map_children(type_, self.annotation), written)

    def final(self, annotation: ty.Type, constants: bool) -> ty.Type:
        """An annotation, with one name for sizes that proved equal.

        Without `constants`, a size that proved constant keeps its name.
        """

        def merged(symbol: Symbol | DimVar) -> Dim | None:
            size = self.solver.size(self.root.variables[symbol])
            if size.unknown or (size.value is not None and not constants):
                return None
            return size.substitute(lambda v: Dim.of(Symbol(v.name)) if v.name else UNKNOWN)

        inner = ty.map_children(annotation, lambda child: self.final(child, constants))
        return ty.map_dims(inner, lambda size: size.substitute(merged))

    def constraints(self) -> frozenset[object]:
        """All that the operators so far require of the inputs' sizes."""
        size = self.solver.size
        sizes = [d for d in self.root.variables.values() if isinstance(d, Dim)]
        pairs = [(d, size(d)) for d in sizes]
        pairs += [(size(e.given), size(e.wanted)) for e in self.solver.equations]
        return frozenset(pair for pair in pairs if pair[0] != pair[1])

    def checkpoint(self) -> Callable[[], None]:
        """A function that forgets whatever is learnt from now on."""
        solver = self.solver
        bound, equations = dict(solver.bound), dict(solver.equations)
        waiting = {variable: list(jobs) for variable, jobs in solver.waiting.items()}

        def restore() -> None:
            solver.bound, solver.equations = dict(bound), dict(equations)
            solver.waiting = defaultdict(list, {v: list(jobs) for v, jobs in waiting.items()})
            self._shared.clear()

        return restore


def joined(types: Sequence[ty.Type]) -> ty.Type | None:
    """The narrowest type that holds all of these, if they differ in sizes at most."""
    known = [t for t in types if not isinstance(t, ty.TypeVar)]
    if not known:
        return types[0]
    first = known[0]
    bare = {ty.without_sizes(ty.map_children(t, lambda _: ty.UNIT)) for t in known}
    if len(bare) > 1:
        return None
    if isinstance(first, ty.TensorType):
        axes = zip(*map(ty.dims_in, known), strict=True)
        sizes = tuple(axis[0] if len(set(axis)) == 1 else UNKNOWN for axis in axes)
        return ty.TensorType(ty.Shape(sizes), first.dtype)
    parts = [joined(column) for column in zip(*map(ty.children, known), strict=True)]
    found = [part for part in parts if part is not None]
    return ty.map_children(first, lambda _: found.pop(0)) if len(found) == len(parts) else None
