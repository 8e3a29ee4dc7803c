"""Has a loop that indexes a list keep its place there, and move on from the last index."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from relayish import ops
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.lists import CONS, NIL, element_of
from relayish.passes import loops, traits
from relayish.passes.code import Code
from relayish.passes.emit import integer
from relayish.passes.notes import Notes

_NEAR = 8  # items: a fixed index below this is as quick to reach from the start


def seek(program: ir.Program, notes: Notes) -> ir.Program:
    def block(body: ir.Block) -> ir.Block:
        out = Code(body.exit.span)
        for let in body.lets:
            out.span = let.span
            while isinstance(loop := let.expr, ir.Loop) and (read := _first_read(loop)):
                notes.add(read.span, "goes on from the last place in the list, not from its start")
                items = read.expr.args[0]
                first = (integer(-1), integer(0), out.nil(ir.type_of(items)), items)
                state = [ir.Var("", x.type, read.span) for x in first]
                inner = loops.carrying(loop.body, state, read, partial(_read, read))
                let = replace(
                    let, expr=ir.Loop((*loop.args, *first), (*loop.params, *state), inner)
                )
            out.lets.append(walk.map_blocks(let, block) if _reads(let) else let)
        return ir.Block(tuple(out.lets), body.exit)

    return walk.map_functions(program, lambda f: replace(f, body=block(f.body)))


def _reads(let: ir.Let) -> list[ir.Let]:
    found = []
    for x in walk.all_lets(traits.alone(let)):
        if (
            isinstance(x.expr, ir.Prim)
            and x.expr.op == "getitem"
            and x.expr.attrs["index"] == ("i",)
        ):
            items, at = x.expr.args
            is_near = isinstance(at, ir.Const) and 0 <= at.value < _NEAR
            found += [x] if element_of(items.type) and at.type == ty.INT and not is_near else []
    return found


def _first_read(loop: ir.Loop) -> ir.Let | None:
    """Of a list that the loop does not change."""
    found = [x for let in loop.body.lets for x in _reads(let)]
    inside = walk.defined(loop.body) | set(loop.params) if found else set()
    return next((x for x in found if x.expr.args[0] not in inside), None)


def _read(
    read: ir.Let, out: Code, length: ir.Atom, place: ir.Atom, *halves: ir.Atom
) -> list[ir.Atom]:
    """The halves are the items before `place`, last first, and the others. The list's length is
    -1 until a negative index needs it."""
    (items, index), (target,) = read.expr.args, read.targets
    wanted = out.computed(lambda index, length: (index < 0) & (length < 0), index, length)
    length = out.choose(
        wanted, ty.INT, lambda c: [c.prim("len", [items], ty.INT)], lambda c: [length]
    )
    goal = out.computed(lambda i, n: i + n * (i < 0).astype(ty.int64), index, length)
    types = [ir.type_of(items)] * 2

    def fail(side: Code) -> Sequence[ir.Atom]:
        """The index is outside the list. With a name of its own, this read is not found again."""
        same = side.let(ir.Copy((items,)), types[0])
        side.let(replace(read.expr, args=(same, index)), ir.type_of(target))
        return halves

    def moved(count: ir.Atom, source: ir.Atom, pile: ir.Atom) -> tuple[ir.Var, ...]:
        def step(inner: Code, _: ir.Var, source: ir.Var, pile: ir.Var) -> Sequence[ir.Atom]:
            cases = {NIL: fail, CONS: lambda c, head, tail: [tail, c.cons(head, pile)]}
            return inner.match(source, types, cases)  # type: ignore[arg-type]

        return out.repeat(count, [source, pile], step)

    back = out.computed(lambda goal, place: place - ops.maximum(goal, -1), goal, place)
    before, rest = moved(back, *halves)
    rest, before = moved(out.prim("negative", [back], ty.INT), rest, before)
    out.match(rest, [], {NIL: lambda side: fail(side)[:0], CONS: lambda side, *cell: []})
    out.copy(target, out.popped(rest)[0])
    return [length, goal, before, rest]
