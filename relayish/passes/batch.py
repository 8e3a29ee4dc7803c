"""Does a loop's per-element matrix products for many steps at once.

The loop carries a chunk of results and a position in it, and refills the chunk from the items
ahead when it runs out. So memory is bounded, the loop keeps its own exits, and a product of one
row a step becomes a product of many.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.prune import prune
from relayish.ops.record import Family
from relayish.passes import loops, traits
from relayish.passes.emit import Emitter, integer
from relayish.passes.lifting import Lifter, sizes_of
from relayish.passes.notes import Notes
from relayish.passes.variance import Cursor, Variance

_CHUNK_BYTES = 256 * 1024  # of results: small beside the cache that also holds the matrices
_FEWEST_ROWS, _MOST_ROWS = 48, 192


def batch(program: ir.Program, notes: Notes) -> ir.Program:
    def block(body: ir.Block) -> ir.Block:
        lets: list[ir.Let] = []
        for let in body.lets:
            let = walk.map_blocks(let, block)
            if isinstance(let.expr, ir.Loop):
                let = _batch_loop(let, let.expr, notes)
            lets.append(let)
        return ir.Block(tuple(lets), body.exit)

    def change(function: ir.Function) -> ir.Function:
        return replace(function, body=prune(block(function.body), traits.is_pure))

    return walk.map_functions(program, change)


def _batch_loop(let: ir.Let, loop: ir.Loop, notes: Notes) -> ir.Let:
    tried: set[ir.Var] = set()
    refills: set[ir.Var] = set()
    while True:
        variance = Variance(loop)
        cursor = next((c for c in variance.cursor_of.values() if c.param not in tried), None)
        if cursor is None:
            break
        tried.add(cursor.param)
        loop = _Batcher(variance, cursor, notes, refills).apply() or loop
    spine = {inner for _, inner in variance.spine}
    for block in loops.outside_loops(loop.body) if variance.again else ():
        for inner in block.lets:
            if traits.family(inner) is Family.CONTRACTION and inner.targets[0] not in refills:
                if inner not in spine:
                    why = "it does not run at every step"
                elif variance.carried(inner.targets[0]):
                    why = "it depends on what the steps before it computed"
                else:
                    why = "a step on the way to it can fail, or has no batched form"
                notes.add(inner.span, f"not batched: {why}")
    return replace(let, expr=loop)


class _Batcher(Lifter):
    def __init__(
        self, variance: Variance, cursor: Cursor, notes: Notes, refills: set[ir.Var]
    ) -> None:
        super().__init__(variance.invariant)
        self.variance, self.cursor, self.notes, self.refills = variance, cursor, notes, refills
        self.made: dict[ir.Atom, ir.Let] = {}
        """The per-element values that have a batched form, other than the items themselves."""
        self.rows = _MOST_ROWS

    def is_item(self, atom: ir.Atom) -> bool:
        read = atom in self.cursor.paths or atom in self.cursor.rows
        return read and isinstance(atom.type, ty.TensorType)

    def products(self) -> list[tuple[ir.Block, ir.Let]]:
        """Those to batch: all that certainly run once the first of them does."""
        found: list[tuple[ir.Block, ir.Let]] = []
        certain = self.variance.visits_all(self.cursor)
        for block, let in self.variance.spine:
            if found and (walk.blocks_of(let.expr) or isinstance(let.expr, ir.Call | ir.Apply)):
                inner = ir.Block((let,), ir.Exit(ir.Jump.NONE))
                if any(walk.exits(inner, ir.Jump.BREAK, ir.Jump.RETURN, ir.Jump.CONTINUE)):
                    break
            if not let.targets or self.variance.cursor_of.get(let.targets[0]) is not self.cursor:
                continue
            ready = all(
                self.variance.invariant(a) or self.is_item(a) or a in self.made
                for a in let.expr.args
            )
            if ready and not self.is_item(let.targets[0]) and self.has_rule(let, certain):
                self.made.update(dict.fromkeys(let.targets, let))
                if traits.family(let) is Family.CONTRACTION:
                    found.append((block, let))
        return found

    def apply(self) -> ir.Loop | None:
        products = self.products()
        if not products:
            return None
        loop, (block, first) = self.variance.loop, products[0]
        needed = self.needed([let for _, let in products])
        results = [let.targets[0] for _, let in products]
        read_inside = [arg for let in needed for arg in let.expr.args]
        uses = walk.use_counts(loop.body)
        results = [r for r in results if uses[r] > read_inside.count(r)] or results
        width = sum(4 * (ir.tensor_of(r).shape[-1].value or 512) for r in results)
        self.rows = min(max(_CHUNK_BYTES // width, _FEWEST_ROWS), _MOST_ROWS)

        refill = Emitter(first.span)
        items = list(dict.fromkeys(arg for arg in read_inside if self.is_item(arg)))
        length = self.read_ahead(refill, items)
        for let in needed:
            refill.span = let.span
            self.batched(refill, let)
        self.refills.update(target for let in refill.lets for target in let.targets)

        types = [ty.INT, ty.INT, *(traits.with_rows(ir.tensor_of(r)) for r in results)]
        names = ["at", "ready", *["chunk"] * len(results)]
        params = tuple(ir.Var(n, t, first.span) for n, t in zip(names, types, strict=True))
        at, ready, *chunks = current = tuple(replace(param) for param in params)
        step = Emitter(first.span)
        used_up = step.prim("equal", params[:2], ty.BOOL)
        fresh = refill.block(ir.Jump.YIELD, integer(0), length, *(self.chunks[r] for r in results))
        kept = Emitter(first.span).block(ir.Jump.YIELD, *params)
        step.lets.append(ir.Let(current, ir.If((used_up,), fresh, kept), first.span))
        for result, chunk in zip(results, chunks, strict=True):
            step.lets.append(
                ir.Let((result,), ir.Prim((chunk, at), "getitem", {"index": ("i",)}), first.span)
            )
        after = (step.prim("add", [at, integer(1)], ty.INT), ready, *chunks)

        # What the chunk has done, each step need not: but keep what something else still reads.
        gone = {let for _, let in products if let.targets[0] in results}
        for let in reversed(needed):
            if let not in gone and all(
                uses[t] == sum(g.expr.args.count(t) for g in gone) for t in let.targets
            ):
                gone.add(let)
        lets = [
            new
            for let in block.lets
            for new in (*(step.lets if let is first else ()), *(() if let in gone else (let,)))
        ]
        body = loops.swap_blocks(loop.body, {block: ir.Block(tuple(lets), block.exit)})
        body = walk.map_exits(
            body,
            [ir.Jump.CONTINUE],
            lambda b: ir.Block(b.lets, replace(b.exit, args=(*b.exit.args, *after))),
        )
        empty = [
            ir.constant(
                np.zeros([d.value or 0 for d in ir.tensor_of(c).shape], ir.tensor_of(c).element),
                "empty",
            )
            for c in chunks
        ]
        for _, let in products:
            self.notes.add(
                let.span, f"hoisted out of the loop and batched, about {self.rows} rows at a time"
            )
        return ir.Loop((*loop.args, integer(0), integer(0), *empty), (*loop.params, *params), body)

    def needed(self, products: list[ir.Let]) -> list[ir.Let]:
        wanted, stack = set(products), list(products)
        while stack:
            inner = {self.made[arg] for arg in stack.pop().expr.args if arg in self.made} - wanted
            wanted |= inner
            stack += inner
        return [let for _, let in self.variance.spine if let in wanted]

    def read_ahead(self, out: Emitter, items: list[ir.Atom]) -> ir.Atom:
        """Stack the next items, cut to one common length, and give that."""
        cursor, lengths = self.cursor, []
        for item in items:
            type_ = traits.with_rows(ir.tensor_of(item))
            if cursor.step is None:
                chunk = out.prim(
                    "lookahead", [cursor.param], type_, path=cursor.paths[item], rows=self.rows
                )
            else:
                source, axis = cursor.rows[item]
                chunk = out.prim(
                    "rows_ahead",
                    [source, cursor.param],
                    type_,
                    axis=axis,
                    step=cursor.step,
                    rows=self.rows,
                )
            self.chunks[item] = chunk
            lengths.append(sizes_of(out, chunk)[0])
        length = lengths[0]
        for other in lengths[1:]:
            length = out.prim("minimum", [length, other], ty.INT)
        for item in items if len(items) > 1 else ():
            chunk = self.chunks[item]  # type: ignore[assignment]
            self.chunks[item] = out.prim(
                "getitem", [chunk, length], ir.type_of(chunk), index=((False, True, 1),)
            )
        return length
