"""Brings a function into the form that is differentiated: first-order, with loops, and batched.

Batching comes before differentiation because the gradient of batched code is batched code.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.passes import traits
from relayish.passes.batch import batch
from relayish.passes.contract import contract
from relayish.passes.emit import Emitter
from relayish.passes.expand import expand
from relayish.passes.forms.rows import write_rows
from relayish.passes.hoist import hoist, hoist_from_recursion
from relayish.passes.inline import inline
from relayish.passes.loops import make_loops
from relayish.passes.notes import Notes
from relayish.passes.patterns import flatten_patterns
from relayish.passes.simplify import simplify
from relayish.passes.specialise import specialise
from relayish.passes.trees import batch_trees

_MOST_ROUNDS = 8
_UPDATES = ("scatter", "put_along_axis")


def primitive(program: ir.Program) -> ir.Program:
    return simplify(flatten_patterns(expand(program, for_backend=True, keep={"stop_gradient"})))


def looped(program: ir.Program, notes: Notes) -> ir.Program:
    outline = None
    for _ in range(_MOST_ROUNDS):
        before, outline = outline, {n: traits.size(f.body) for n, f in program.functions.items()}
        if outline == before or not walk.callees(program.main):
            break
        program = simplify(specialise(inline(make_loops(program, notes)), closures=True))
    return program


def batched(program: ir.Program, notes: Notes) -> ir.Program:
    """No matrix is packed yet: the backward code needs each one in the other layout too."""
    program = write_rows(program, notes)
    program = simplify(contract(hoist(program, notes, pack=False), notes))
    program = batch(hoist(program, notes, pack=False), notes, whole=True)
    program = hoist_from_recursion(batch_trees(program, notes, adding=True), notes)
    return simplify(hoist(inline(simplify(program)), notes, pack=False))


def copy_rows(function: ir.Function) -> ir.Function:
    """Has rows of a tensor that is being updated read as copies. As a residual, a view would keep
    that whole version of the tensor, and stop the next update from happening in place."""
    updates = (x for x in walk.all_lets(function.body) if traits.is_op(x.expr, *_UPDATES))
    tables = {table for let in updates for table in (let.expr.args[0], *let.targets)}

    def block(body: ir.Block) -> ir.Block:
        out = Emitter(body.exit.span)
        for let in body.lets:
            if _is_view(let) and let.expr.args[0] in tables:
                out.span, type_ = let.span, ir.tensor_of(let.targets[0])
                args = (out.let(let.expr, type_), ir.Const(np.dtype(type_.element).type(1)))
                op = "logical_and" if type_.dtype == ty.bool_ else "multiply"
                let = replace(let, expr=ir.Prim(args, op))
            out.lets.append(walk.map_blocks(let, block))
        return ir.Block(tuple(out.lets), body.exit)

    return replace(function, body=block(function.body)) if tables else function


def _is_view(let: ir.Let) -> bool:
    picks = traits.is_op(let.expr, "take") and not ir.tensor_of(let.expr.args[1]).rank
    if not picks and not traits.is_op(let.expr, "getitem"):
        return False
    return isinstance(type_ := let.targets[0].type, ty.TensorType) and type_.rank > 0
