"""Has a row of a tensor that is being updated read as a copy, if it is kept past an update.

A view would keep that whole version of the tensor, and stop the update from happening in place.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import numpy as np

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ops.record import Family
from relayish.passes import loops, traits
from relayish.passes.emit import Emitter

_UPDATES = ("scatter", "put_along_axis")


def copy_rows(function: ir.Function, all_kept: bool = False) -> ir.Function:
    """`all_kept` is for code that will be differentiated, where any value may be a residual."""
    updates = [x for x in walk.all_lets(function.body) if traits.is_op(x.expr, *_UPDATES)]
    if not updates:
        return function
    tables = _versions(function.body, updates)
    rows = [x for x in walk.all_lets(function.body) if _is_row(x) and x.expr.args[0] in tables]
    copied = set(rows) if all_kept else _kept(function.body, rows, set(updates))

    def block(body: ir.Block) -> ir.Block:
        out = Emitter(body.exit.span)
        for let in body.lets:
            if let in copied:
                out.span, type_ = let.span, ir.tensor_of(let.targets[0])
                args = (out.let(let.expr, type_), ir.Const(np.dtype(type_.element).type(1)))
                op = "logical_and" if type_.dtype == ty.bool_ else "multiply"
                let = replace(let, expr=ir.Prim(args, op))
            out.lets.append(walk.map_blocks(let, block))
        return ir.Block(tuple(out.lets), body.exit)

    return replace(function, body=block(function.body)) if copied else function


def _versions(body: ir.Block, updates: list[ir.Let]) -> set[ir.Atom]:
    """The variables whose tensor may go on to be updated."""
    sources = loops.sources(body)
    found, stack = set[ir.Atom](), [let.expr.args[0] for let in updates]
    while stack:
        if (x := stack.pop()) not in found:
            found.add(x)
            stack += sources.get(x, ())
    return found


def _is_row(let: ir.Let) -> bool:
    picks = traits.is_op(let.expr, "take") and not ir.tensor_of(let.expr.args[1]).rank
    if not picks and not traits.is_op(let.expr, "getitem"):
        return False
    return isinstance(type_ := let.targets[0].type, ty.TensorType) and type_.rank > 0


def _kept(body: ir.Block, rows: list[ir.Let], updates: set[ir.Let]) -> set[ir.Let]:
    """Those that are stored, passed on by an exit, or read at or after a later update."""
    views: dict[ir.Atom, set[ir.Let]] = defaultdict(set)
    made, stale, found, wanted = set[ir.Let](), set[ir.Let](), set[ir.Let](), set(rows)
    for let in walk.all_lets(body):
        read = {row for arg in let.expr.args for row in views.get(arg, ())}
        is_loop = isinstance(let.expr, ir.Loop)
        if not updates.isdisjoint(walk.all_lets(traits.alone(let)) if is_loop else [let]):
            stale |= made
        if is_loop or isinstance(let.expr, ir.Construct | ir.Call | ir.Apply | ir.Closure):
            found |= read
        elif not isinstance(let.expr, ir.Prim) or traits.family(let) is Family.VIEW:
            views.update(dict.fromkeys(let.targets, read))
        elif not traits.is_op(let.expr, "shape"):
            found |= read & stale
        if let in wanted:
            made.add(let)
            views[let.targets[0]] = {let}
    exits = (block.exit for block in walk.all_blocks(body) if block.exit.jump is not ir.Jump.RETURN)
    return found | {row for exit_ in exits for arg in exit_.args for row in views.get(arg, ())}
