"""Moves a branch on an invariant out of its loop, leaving one loop for each side.

The side's products then run at every step, which batching needs. The rest of the loop is copied, so
this is done only for a side that has a product, and only a few times for each loop.
"""

from __future__ import annotations

from dataclasses import replace

from relayish.ir import nodes as ir
from relayish.ir import walk
from relayish.ops.record import Family
from relayish.passes import loops, traits
from relayish.passes.notes import Notes
from relayish.passes.variance import Variance

_MOST_BRANCHES = 2
_MOST_COPIED = 200  # bindings, beyond as many as the branch itself has


def unswitch(let: ir.Let, notes: Notes, budget: int = _MOST_BRANCHES) -> ir.Let:
    """For a loop, a binding of the same variables. Any other binding is left as it is."""
    loop = let.expr
    if not isinstance(loop, ir.Loop) or not budget:
        return let
    variance = Variance(loop)
    found = next(((b, inner) for b, inner in variance.spine if _pays(variance, inner)), None)
    if found is None:
        return let
    block, branch = found
    notes.add(branch.span, "moved out of the loop: it goes the same way at every step")

    def only(side: ir.Block) -> ir.Block:
        at = block.lets.index(branch)
        changed = ir.Block((*block.lets[:at], *side.lets), side.exit)
        if side.exit.jump is ir.Jump.YIELD:
            pairs = zip(branch.targets, side.exit.args, strict=True)
            given = [ir.Let((target,), ir.Copy((value,)), branch.span) for target, value in pairs]
            changed = ir.Block((*changed.lets, *given, *block.lets[at + 1 :]), block.exit)
        body = loops.swap_blocks(loop.body, {block: changed})
        (copy,) = walk.Renamer().let(replace(let, expr=replace(loop, body=body)))
        exit_ = ir.Exit(ir.Jump.YIELD, copy.targets, let.span)
        return ir.Block((unswitch(copy, notes, budget - 1),), exit_)

    return replace(let, expr=ir.If(branch.expr.args, *map(only, walk.blocks_of(branch.expr))))


def _pays(variance: Variance, let: ir.Let) -> bool:
    if not isinstance(let.expr, ir.If) or let.expr.args[0] in variance.inside:
        return False
    sides = walk.blocks_of(let.expr)
    if any(side.exit.jump not in (ir.Jump.YIELD, ir.Jump.RAISE) for side in sides):
        return False
    own = sum(map(traits.size, sides))
    if traits.size(variance.loop.body) - own > own + _MOST_COPIED:
        return False
    inner = (inner for side in sides for inner in walk.all_lets(side))
    return any(traits.family(each) is Family.CONTRACTION for each in inner)
