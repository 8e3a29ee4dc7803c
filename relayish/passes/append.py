"""Has a loop append to what it lengthens, where the source copies the whole of it at each step.

A tensor that grows by `concatenate` is held as a buffer with spare room, and a length. A list that
grows by `prelude.concat` is held backwards. Whatever else reads one gets the value itself.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from relayish.diagnostics import NOWHERE
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.dims import UNKNOWN
from relayish.ir.lists import CONS, NIL
from relayish.ir.prune import prune
from relayish.passes import loops, traits
from relayish.passes.code import Code
from relayish.passes.emit import integer
from relayish.passes.notes import Notes

_LEAST_ROOM = 8
Parts = Sequence[ir.Atom]


class _Growth(NamedTuple):
    old: ir.Atom
    more: Sequence[ir.Atom]
    axis: int | None
    """None for a list."""


def append(program: ir.Program, notes: Notes) -> ir.Program:
    def change(function: ir.Function) -> ir.Function:
        made = traits.definitions(function.body)
        found = {x: one for x, let in made.items() if (one := _growth(let, made))}
        if not found or not (axes := _cycles(function.body, found)):
            return function
        for x in (x for x in found if x in axes):
            notes.add(made[x].span, "appends, and does not copy what is there")
        # Simplifying would share the views of a buffer, and so keep one alive across a write.
        function = _Appender(found, axes).function(function)
        return replace(function, body=prune(function.body, traits.is_pure))

    return walk.map_functions(program, change)


def _growth(let: ir.Let, made: dict[ir.Atom, ir.Let]) -> _Growth | None:
    source = made[let.expr.args[0]].expr if let.expr.args and let.expr.args[0] in made else None
    if isinstance(let.expr, ir.Prim) and let.expr.op == "concatenate":
        if not isinstance(source, ir.Pack) or len(source.args) < 2:
            return None
        axis = let.expr.attrs["axis"] % (type_ := ir.tensor_of(let.targets[0])).rank
        is_open = type_.shape[axis].value is None
        return _Growth(source.args[0], source.args[1:], axis) if is_open else None
    if isinstance(source, ir.Prim) and source.op == "unstack" and source.attrs["reverse"]:
        if _moves_cells(let) and source.args[0].type == let.targets[0].type:
            return _Growth(source.args[0], let.expr.args[1:], None)
    return None


def _moves_cells(let: ir.Let) -> bool:
    """Whether it is a loop that only puts the items of one list on another."""
    if not isinstance(loop := let.expr, ir.Loop) or len(loop.params) != 2:
        return False
    match loop.body.lets:
        case [ir.Let(expr=ir.Match(args=(subject,), arms=arms))] if subject is loop.params[0]:
            sides = {getattr(arm.pattern, "constructor", None): arm for arm in arms}
        case _:
            return False
    if set(sides) != {NIL, CONS} or sides[NIL].body.lets or len(sides[CONS].body.lets) != 1:
        return False
    (head, tail), (cons,) = walk.pattern_vars(sides[CONS].pattern), sides[CONS].body.lets
    end, again, pile = sides[NIL].body.exit, sides[CONS].body.exit, loop.params[1]
    return (
        (end.jump, end.args) == (ir.Jump.BREAK, (pile,))
        and (again.jump, again.args) == (ir.Jump.CONTINUE, (tail, *cons.targets))
        and (getattr(cons.expr, "constructor", None), cons.expr.args) == (CONS, (head, pile))
    )


def _cycles(body: ir.Block, found: dict[ir.Atom, _Growth]) -> dict[ir.Atom, int | None]:
    """The variables through which a value comes round to grow again, each with its axis."""
    sources = loops.sources(body) | {x: [growth.old] for x, growth in found.items()}
    axes: dict[ir.Atom, int | None] = {}
    for group in walk.components(None, lambda x: found if x is None else sources.get(x, ())):
        members = [x for x in group if x is not None]
        own = {found[x].axis for x in members if x in found}
        if len(members) > 1 and len(own) == 1:
            if (axis := own.pop()) is None or len({_any_length(x, axis) for x in members}) == 1:
                axes.update(dict.fromkeys(members, axis))
    return axes


def _any_length(x: ir.Atom, axis: int) -> ty.TensorType:
    shape = ir.tensor_of(x).shape
    return ty.tensor((*shape[:axis], UNKNOWN, *shape[axis + 1 :]), ir.tensor_of(x).dtype)


def _first(out: Code, x: ir.Atom, count: ir.Atom, axis: int) -> ir.Var:
    index = (*[(False, False, 1)] * axis, (False, True, 1))
    return out.prim("getitem", [x, count], _any_length(x, axis), index=index)


class _Appender(walk.Renamer):
    def __init__(self, found: dict[ir.Atom, _Growth], axes: dict[ir.Atom, int | None]) -> None:
        super().__init__()
        self.found, self.axes, self.out = found, axes, Code(NOWHERE)
        self.parts: dict[ir.Atom, Parts] = {}
        self.values: dict[tuple[Code, ir.Atom], ir.Atom] = {}
        self.joins: dict[ir.Jump, Sequence[ir.Var]] = {}

    def atom(self, atom: ir.Atom) -> ir.Atom:
        if atom in self.mapping or atom not in self.parts:
            return super().atom(atom)
        if (key := (self.out, atom)) not in self.values:
            out, (whole, *length), axis = self.out, self.parts[atom], self.axes[atom]
            made = out.reverse(whole) if axis is None else _first(out, whole, length[0], axis)
            self.values[key] = out.typed(made, ir.type_of(atom))
        return self.values[key]

    def block(self, block: ir.Block) -> ir.Block:
        outer, self.out = self.out, Code(block.exit.span)
        for let in block.lets:
            self.out.span = let.span
            self._let(let)
        exit_, variables = block.exit, self.joins.get(block.exit.jump)
        args = self.atoms(exit_.args) if variables is None else self._given(variables, exit_.args)
        made = ir.Block(tuple(self.out.lets), replace(exit_, args=args))
        self.out = outer
        return made

    def _let(self, let: ir.Let) -> None:
        expr, joins, target = let.expr, self.joins, next(iter(let.targets), None)
        if target in self.axes and target in self.found:
            self.parts[target] = self._grown(target, self.found[target])
            return
        if isinstance(expr, ir.Copy) and target in self.axes and traits.is_pure(let):
            self.parts[target] = self._given([target], expr.args)
            return
        if isinstance(expr, ir.Loop):
            # What an inner loop reads is made once, ahead of it.
            read = (x for x in walk.free_vars(expr.body) if x in self.parts)
            early = {x: self.atom(x) for x in read if x not in self.mapping}
            self.mapping.update(early.items())
            self.joins = {**joins, ir.Jump.BREAK: let.targets, ir.Jump.CONTINUE: expr.params}
            first, params = self._given(expr.params, expr.args), self._bound(expr.params)
            expr = ir.Loop(first, params, self.block(expr.body))
            self.mapping = {old: new for old, new in self.mapping.items() if old not in early}
        else:
            self.joins = {**joins, ir.Jump.YIELD: let.targets}
            expr = self.expr(expr)
        self.joins = joins
        if walk.blocks_of(expr):
            self.out.lets.append(ir.Let(self._bound(let.targets), expr, let.span))
        else:
            self.out.lets.append(ir.Let(tuple(map(self.bind, let.targets)), expr, let.span))

    def _types(self, var: ir.Atom) -> list[ty.Type]:
        axis = self.axes.get(var)
        return [ir.type_of(var)] if axis is None else [_any_length(var, axis), ty.INT]

    def _bound(self, variables: Iterable[ir.Var]) -> tuple[ir.Var, ...]:
        made: list[ir.Var] = []
        for var in variables:
            if var in self.axes:
                self.parts[var] = parts = [replace(var, type=t) for t in self._types(var)]
                made += parts
            else:
                made.append(self.bind(var))
        return tuple(made)

    def _given(self, variables: Iterable[ir.Atom], values: Parts) -> tuple[ir.Atom, ...]:
        made: list[ir.Atom] = []
        for var, value in zip(variables, values, strict=True):
            if var not in self.axes:
                made.append(self.atom(value))
            elif value in self.parts and self._types(value) == self._types(var):
                made += self.parts[value]
            else:
                whole = self.out.typed(self.atom(value), ir.type_of(var))
                if (axis := self.axes[var]) is None:
                    made.append(self.out.reverse(whole))
                else:
                    made += self.out.typed(whole, self._types(var)[0]), self.out.sizes(whole)[axis]
        return tuple(made)

    def _grown(self, target: ir.Atom, growth: _Growth) -> Parts:
        out, parts = self.out, self._given([target], [growth.old])
        if (axis := growth.axis) is None:
            return [out.onto(self.atom(growth.more[0]), parts[0])]
        (buffer, length), type_ = parts, _any_length(target, axis)
        new, *others = more = self.atoms(growth.more)
        if others or _any_length(new, axis) != type_ or type_.shape.count(UNKNOWN) > 1:
            # With none of the old rows, this still checks the other sizes against theirs.
            pieces = out.pack([_first(out, buffer, integer(0), axis), *more])
            new = out.prim("concatenate", [pieces], type_, axis=axis)
        sizes = out.sizes(buffer)
        longer = out.prim("add", [length, out.sizes(new)[axis]], ty.INT)

        def moved(side: Code) -> list[ir.Atom]:
            room = side.computed(lambda n: n // 2 + _LEAST_ROOM, longer)
            spare = side.zeros(type_, [*sizes[:axis], room, *sizes[axis + 1 :]])
            pieces = side.pack([_first(side, buffer, length, axis), new, spare])
            return [side.prim("concatenate", [pieces], type_, axis=axis)]

        def written(side: Code) -> list[ir.Atom]:
            at = side.prim("arange", [length, longer, integer(1)], traits.with_rows(ty.INT))
            return [side.prim("scatter", [buffer, at, new], type_, axis=axis, mode="set")]

        is_full = out.prim("greater", [longer, sizes[axis]], ty.BOOL)
        return [out.choose(is_full, type_, moved, written), longer]
