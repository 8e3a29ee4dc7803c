"""Writes out a loop whose steps are known: one over a list of layers, or over a single row.

Each layer's matrices are then weights of known sizes, and can be packed. A streaming model's
recurrent layers have one row.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.passes import loops, traits
from relayish.passes.code import Code
from relayish.passes.emit import integer
from relayish.passes.notes import Notes
from relayish.passes.simplify import known_items, simplify_function
from relayish.passes.variance import Variance

_MOST_LETS = 1500  # of all the copies: more would take too long to compile
_ENDED = "the list has ended"
Made = dict[ir.Atom, ir.Expr]


def peel(program: ir.Program, notes: Notes) -> ir.Program:
    def change(function: ir.Function) -> ir.Function:
        made = {x: let.expr for x, let in traits.definitions(function.body).items()}
        lets = (let for let in walk.all_lets(function.body) if isinstance(let.expr, ir.Loop))
        for let in lets:
            if written := _written_out(let, made, notes):
                (block,) = (b for b in walk.all_blocks(function.body) if let in b.lets)
                new = tuple(x for old in block.lets for x in (written if old is let else [old]))
                body = loops.swap_blocks(function.body, {block: replace(block, lets=new)})
                return change(simplify_function(replace(function, body=body)))
        return function

    return walk.map_functions(program, change)


def _matrices(value: ir.Atom, made: Made) -> list[ir.Atom]:
    if value in made and isinstance(whole := made[value], ir.Pack):
        return [x for field in whole.args for x in _matrices(field, made)]
    types = traits.leaf_types(ir.type_of(value))
    return [value] * any(isinstance(t, ty.TensorType) and t.rank > 1 for t in types)


def _only_row(out: Code, items: ir.Atom, made: Made) -> ir.Atom | None:
    """The same list, made of a cell."""
    if items not in made or not traits.is_op(source := made[items], "unstack"):
        return None
    if getattr(source.args[0].type, "shape", (0,))[0] != 1:
        return None
    (item,) = ty.children(type_ := ir.type_of(items))
    row = out.prim("getitem", [source.args[0], integer(0)], item, index=("i",))
    return out.cons(row, out.nil(type_))


def _written_out(let: ir.Let, made: Made, notes: Notes) -> list[ir.Let] | None:
    assert isinstance(loop := let.expr, ir.Loop)
    for place, first in enumerate(loop.args):
        row = _only_row(out := Code(let.span), first, made)
        items = [first] if row else known_items(first, made.get)
        if not items or len((variance := Variance(loop)).again) != 1:
            continue
        if all(c.param is not loop.params[place] or c.step for c in variance.cursor_of.values()):
            continue
        if row and len(list(walk.exits(loop.body, ir.Jump.BREAK))) == 1:
            notes.add(let.span, "written out: this loop has exactly one step")
        elif not row and _are_layers(items, loop, made):
            notes.add(let.span, "written out, so that each layer has its own matrices")
        else:
            continue
        values = (*loop.args[:place], row or first, *loop.args[place + 1 :])
        return [*out.lets, replace(let, expr=ir.Loop((), (), _steps(loop, values, len(items))))]
    return None


def _are_layers(items: Sequence[ir.Atom], loop: ir.Loop, made: Made) -> bool:
    matrices = _matrices(items[0], made)
    multiplies = any(traits.is_op(x.expr, "matmul") for x in walk.all_lets(loop.body))
    are_weights = any(isinstance(x, ir.Weight) for x in matrices)
    fits = len(items) * traits.size(loop.body) <= _MOST_LETS and walk.depth(loop.body) < 8
    return fits and bool(matrices) and (multiplies or are_weights)


def _steps(loop: ir.Loop, values: Sequence[ir.Atom], count: int) -> ir.Block:
    """A copy of the body, with so many more in place of its `continue`."""
    if count < 0:
        return ir.Block((), ir.Exit(ir.Jump.RAISE, (), loop.body.exit.span, _ENDED))

    def onward(block: ir.Block) -> ir.Block:
        rest = _steps(loop, block.exit.args, count - 1)
        return ir.Block((*block.lets, *rest.lets), rest.exit)

    pairs = zip(loop.params, values, strict=True)
    given = [ir.Let((param,), ir.Copy((value,)), param.span) for param, value in pairs]
    copied = walk.Renamer().block(ir.Block((*given, *loop.body.lets), loop.body.exit))
    return walk.map_exits(copied, [ir.Jump.CONTINUE], onward)
