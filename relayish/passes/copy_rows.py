"""Has a row of a tensor that is being updated read as a copy, if it is kept past an update.

A view would keep that whole version of the tensor, and stop the update from happening in place.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ops.record import Family
from relayish.passes import loops, traits
from relayish.passes.emit import Emitter

_UPDATES = ("scatter", "put_along_axis")


def copy_rows(program: ir.Program, all_kept: bool = False) -> ir.Program:
    """`all_kept` is for code that will be differentiated, where any value may be a residual."""
    fused = {name for name, function in program.functions.items() if "fused" in function.attrs}
    return walk.map_functions(program, lambda f: _with_copies(f, fused, all_kept))


def _with_copies(function: ir.Function, fused: set[str], all_kept: bool) -> ir.Function:
    updates = [x for x in walk.all_lets(function.body) if traits.is_op(x.expr, *_UPDATES)]
    if not updates:
        return function
    tables = _versions(function.body, updates)
    if all_kept:
        copied = {
            x for x in walk.all_lets(function.body) if _is_row(x) and x.expr.args[0] in tables
        }
    else:
        copied = _kept(function.body, tables, set(updates), fused)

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


def _kept(
    body: ir.Block, tables: set[ir.Atom], updates: set[ir.Let], fused: set[str]
) -> set[ir.Let]:
    """The rows that are stored, go on to a loop's next step, or are read after an update."""
    views: dict[ir.Atom, set[ir.Let]] = {}
    sources, found, count = loops.sources(body), set[ir.Let](), 0
    made_after: dict[ir.Let, int] = {}  # so many updates

    def rows_in(atoms: Sequence[ir.Atom]) -> set[ir.Let]:
        for x in (x for x in atoms if x not in views):
            views[x] = rows_in(sources.get(x, ()))
        return {row for x in atoms for row in views[x]}

    for let in walk.all_lets(body):
        read, expr = rows_in(let.expr.args), let.expr
        inner = walk.all_lets(expr.body) if isinstance(expr, ir.Loop) else [let]
        count += not updates.isdisjoint(inner)
        if isinstance(expr, ir.Loop):
            views.update(dict.fromkeys(expr.params, read))
        elif _is_row(let) and (read or expr.args[0] in tables):
            made_after[let] = min((made_after[row] for row in read), default=count)
            views[let.targets[0]] = {let}
        elif isinstance(expr, ir.Construct | ir.Call | ir.Apply | ir.Closure):
            is_kernel = isinstance(expr, ir.Call) and expr.function in fused
            found |= {row for row in read if not is_kernel or made_after[row] < count}
        elif isinstance(expr, ir.Pack | ir.Unpack) or traits.family(let) is Family.VIEW:
            views.update(dict.fromkeys(let.targets, read))
            found |= {row for row in read if made_after[row] < count}
        elif not traits.is_op(expr, "shape"):
            found |= {row for row in read if made_after[row] < count}
    again = (b.exit for b in walk.all_blocks(body) if b.exit.jump is ir.Jump.CONTINUE)
    return found | rows_in([x for exit_ in again for x in exit_.args])
