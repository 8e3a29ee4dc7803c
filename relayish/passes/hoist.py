"""Moves invariant work ahead of its loop, and has the loop's matrices packed there."""

from __future__ import annotations

from dataclasses import replace

from relayish.ir import nodes as ir
from relayish.ir import walk
from relayish.ops.record import Family
from relayish.passes import traits
from relayish.passes.notes import Notes

_WORK = (Family.ELEMENTWISE, Family.REDUCTION, Family.CONTRACTION, Family.GATHER, Family.CREATE)


def hoist(program: ir.Program, notes: Notes, pack: bool = True) -> ir.Program:
    def block(body: ir.Block, packed: set[ir.Atom]) -> ir.Block:
        lets: list[ir.Let] = []
        for let in body.lets:
            let = walk.map_blocks(let, lambda inner: block(inner, packed))
            if isinstance(let.expr, ir.Loop) and any(walk.exits(let.expr.body, ir.Jump.CONTINUE)):
                mover = _Mover(let.expr, lets, packed if pack else None, notes)
                let = walk.map_blocks(let, mover.block)
            lets.append(let)
        return ir.Block(tuple(lets), body.exit)

    def change(function: ir.Function) -> ir.Function:
        packs = (let for let in walk.all_lets(function.body) if traits.is_op(let.expr, "prepack"))
        return replace(function, body=block(function.body, {let.targets[0] for let in packs}))

    return walk.map_functions(program, change)


class _Mover:
    def __init__(
        self, loop: ir.Loop, before: list[ir.Let], packed: set[ir.Atom] | None, notes: Notes
    ) -> None:
        self.inside = walk.defined(loop.body) | set(loop.params)
        self.before, self.packed, self.notes = before, packed, notes

    def block(self, block: ir.Block) -> ir.Block:
        lets = []
        for let in block.lets:
            expr = let.expr
            if walk.blocks_of(expr):
                repeats = any(
                    any(walk.exits(b, ir.Jump.CONTINUE, ir.Jump.YIELD))
                    for b in walk.blocks_of(expr)
                )
                lets.append(walk.map_blocks(let, self.side) if repeats else let)
                continue
            invariant = self.inside.isdisjoint(expr.args)
            if invariant and traits.is_safe(let):
                self.before.append(let)
                self.inside.difference_update(let.targets)
                if traits.family(let) in _WORK:
                    self.notes.add(let.span, "hoisted: it is the same at every step")
                continue
            if invariant and traits.family(let) in _WORK:
                self.notes.add(
                    let.span, "not hoisted: it can fail, and the loop may never reach it"
                )
            if traits.family(let) is Family.CONTRACTION:
                let = replace(
                    let, expr=replace(expr, args=(expr.args[0], self.matrix(let), *expr.args[2:]))
                )
            lets.append(let)
        return ir.Block(tuple(lets), block.exit)

    def side(self, block: ir.Block) -> ir.Block:
        """A side that ends the loop runs once at most, so nothing is gained there."""
        goes_on = any(walk.exits(block, ir.Jump.CONTINUE, ir.Jump.YIELD))
        return self.block(block) if goes_on else block

    def matrix(self, product: ir.Let) -> ir.Atom:
        matrix = product.expr.args[1]
        if self.packed is None or not isinstance(matrix, ir.Var):
            return matrix
        if matrix in self.inside or matrix in self.packed or ir.tensor_of(matrix).rank != 2:
            return matrix
        packed = ir.Var(matrix.name, matrix.type, matrix.span)
        self.packed.add(packed)
        self.before.append(ir.Let((packed,), ir.Prim((matrix,), "prepack"), product.span))
        self.notes.add(product.span, "its matrix is no weight, so it is packed on each call")
        return packed
