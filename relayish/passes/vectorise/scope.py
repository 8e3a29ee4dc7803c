"""The values of one batch of items, at a point of the code that is being written for it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.passes.code import Code
from relayish.passes.vectorise import layouts
from relayish.passes.vectorise.layouts import SHARED, Batch, Layout


def block_of(lets: Iterable[ir.Let]) -> ir.Block:
    return ir.Block(tuple(lets), ir.Exit(ir.Jump.NONE))


def reads(*lets: ir.Let) -> list[ir.Var]:
    return walk.free_vars(block_of(lets))


@dataclass
class Scope:
    """A variable that is not in `env` is from outside the batched code, and so is shared."""

    out: Code
    count: ir.Atom
    env: dict[ir.Atom, Batch] = field(default_factory=dict)
    pieces: dict[object, ir.Atom] = field(default_factory=dict)
    """For each place where items meet again, the list of the groups that have got there."""
    _waiting: list[ir.Let] = field(default_factory=list)
    _awaited: set[ir.Atom] = field(default_factory=set)

    def inner(self, count: ir.Atom | None = None) -> Scope:
        self.flush()
        return Scope(Code(self.out.span), count or self.count, dict(self.env), dict(self.pieces))

    def layout(self, atom: ir.Atom) -> Layout:
        if atom in self._awaited:
            return layouts.apart(ir.type_of(atom))
        return self.env[atom].layout if atom in self.env else SHARED

    def is_awaited(self, atom: ir.Atom) -> bool:
        return atom in self._awaited

    def value(self, atom: ir.Atom, layout: Layout | None = None) -> Batch:
        if atom in self._awaited:
            self.flush()
        found = self.env.get(atom) or layouts.shared(atom)
        return layouts.converted(self.out, found, layout or found.layout, self.count)

    def portable(self, atom: ir.Atom) -> Batch:
        return self.value(atom, layouts.portable(self.layout(atom), ir.type_of(atom)))

    def define(self, var: ir.Var, x: Batch) -> None:
        type_ = ir.type_of(var)
        atom = self.out.typed(x.atom, layouts.held_type(x.layout, type_))
        self.env[var] = Batch(atom, x.layout, type_)

    def bind(self, variables: Sequence[ir.Var], held: Sequence[Layout]) -> tuple[ir.Var, ...]:
        """New variables, for these in those layouts."""
        made = []
        for var, layout in zip(variables, held, strict=True):
            type_: ty.Type = ir.type_of(var)
            made.append(ir.Var(var.name, layouts.held_type(layout, type_), var.span))
            self.env[var] = Batch(made[-1], layout, type_)
        return tuple(made)

    def once(self, let: ir.Let) -> None:
        """Emit a binding that reads only what is shared."""
        renamer = walk.Renamer({var: self.value(var).atom for var in reads(let)})
        self.out.lets += renamer.let(let)
        self.env.update((var, layouts.shared(renamer.atom(var))) for var in let.targets)

    def for_each_item(self, let: ir.Let) -> None:
        """It waits until its results are needed, so that one loop serves many such bindings."""
        self._waiting.append(let)
        self._awaited.update(let.targets)

    def flush(self) -> None:
        if not (lets := self._waiting):
            return
        self._waiting, self._awaited = [], set()
        inputs, outputs = reads(*lets), [var for let in lets for var in let.targets]

        def step(inner: Code, *values: ir.Atom) -> Sequence[ir.Atom]:
            renamer = walk.Renamer(dict(zip(inputs, values, strict=True)))
            inner.lets += (new for let in lets for new in renamer.let(let))
            return renamer.atoms(outputs)

        made = layouts.one_by_one(self.out, self.count, [*map(self.value, inputs)], step)
        self.env.update(zip(outputs, made, strict=True))

    def narrowed(self, values: dict[ir.Var, Batch], chosen: ir.Atom) -> Scope:
        """For the items at these positions. The values are portable, and are picked here."""
        out, (count,) = self.out, self.out.sizes(chosen)
        given = layouts.varying(out, list(values.values()))
        kept = out.branch(
            out.prim("equal", [count, self.count], ty.BOOL),
            [ir.type_of(x.atom) for x in given],
            lambda side: [x.atom for x in given],
            lambda side: [layouts.picked(side, x, chosen) for x in given],
        )
        new = (x._replace(atom=atom) for x, atom in zip(given, kept, strict=True))
        inner = self.inner(count)
        inner.env.update((var, layouts.rebuilt(out, x, new)) for var, x in values.items())
        return inner
