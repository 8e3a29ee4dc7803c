"""Where each value is read for the last time, so that the machine can let go of it."""

from __future__ import annotations

from relayish.ir import nodes as ir
from relayish.ir import walk
from relayish.ops.mapping import ITEM

LastUses = dict[ir.Block, list[list[ir.Var]]]
"""For each binding of a block, the block's own variables that nothing after it reads."""


def last_uses(program: ir.Program) -> LastUses:
    found: LastUses = {}

    def outer_reads(block: ir.Block) -> set[ir.Atom]:
        own = {target for let in block.lets for target in let.targets}
        # A failure's report shows the number of its item.
        own -= {let.targets[0] for let in block.lets if getattr(let.expr, "op", "") == ITEM}
        live, dead = set(block.exit.args), []
        for let in reversed(block.lets):
            used = set(let.expr.args).union(
                let.targets, *map(outer_reads, walk.blocks_of(let.expr))
            )
            dead.append([v for v in used if type(v) is ir.Var and v in own and v not in live])
            live |= used
        found[block] = dead[::-1]
        return live - own

    for function in program.functions.values():
        outer_reads(function.body)
    return found
