"""Does a loop's per-element matrix products for many steps at once.

The loop carries a chunk of results and a position in it, and refills the chunk from the items
ahead when it runs out. So memory is bounded, the loop keeps its own exits, and a product of one
row a step becomes a product of many.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from relayish import ops
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.lists import CONS, NIL, list_of
from relayish.ir.prune import prune
from relayish.ops.record import Family
from relayish.ops.structure import chunk_length
from relayish.passes import loops, traits
from relayish.passes.emit import Emitter, integer
from relayish.passes.lifting import Lifter, sizes_of
from relayish.passes.notes import Notes
from relayish.passes.unswitch import unswitch
from relayish.passes.variance import Cursor, Variance

_CHUNK_BYTES = 256 * 1024  # of results: small beside the cache that also holds the matrices
_FEWEST_ROWS, _MOST_ROWS = 48, 192
_NO_ITEM = "the loop has run past the end of its input"


def batch(program: ir.Program, notes: Notes, whole: bool = False) -> ir.Program:
    """`whole` is for code that will be differentiated, and so keeps every step's values anyway: a
    loop over known rows of a tensor then has its per-element work done at once, before it."""

    def block(body: ir.Block, made: dict[ir.Atom, ir.Let] | None) -> ir.Block:
        out = Emitter(body.exit.span)
        for let in body.lets:
            let = let if whole else unswitch(let, notes)
            let = walk.map_blocks(let, lambda inner: block(inner, made))
            if isinstance(let.expr, ir.Loop):
                let = replace(let, expr=_batch_loop(out, let.expr, notes, made))
            out.lets.append(let)
        return ir.Block(tuple(out.lets), body.exit)

    def change(function: ir.Function) -> ir.Function:
        made = traits.definitions(function.body) if whole else None
        return replace(function, body=prune(block(function.body, made), traits.is_pure))

    return walk.map_functions(program, change)


def _batch_loop(
    before: Emitter, loop: ir.Loop, notes: Notes, made: dict[ir.Atom, ir.Let] | None
) -> ir.Loop:
    tried: set[ir.Var] = set()
    plenty: set[ir.Let] = set()
    while True:
        variance = Variance(loop)
        cursor = next((c for c in variance.cursor_of.values() if c.param not in tried), None)
        if cursor is None:
            break
        tried.add(cursor.param)
        batcher = _Batcher(variance, cursor, notes)
        if made is None:
            loop = batcher.apply() or loop
        elif at_once := batcher.at_once(before, made):
            loop = at_once
        elif variance.visits_all(cursor):
            # Not otherwise: a NaN in an item that is read ahead but never used would spoil a sum.
            loop = batcher.apply() or loop
        plenty |= batcher.plenty
    spine = {inner for _, inner in variance.spine}
    for block in loops.outside_loops(loop.body) if variance.again and made is None else ():
        if any(traits.is_op(inner.expr, "lookahead", "rows_ahead") for inner in block.lets):
            continue
        for inner in block.lets:
            if traits.family(inner) is Family.CONTRACTION:
                if inner not in spine:
                    why = "it does not run at every step"
                elif inner in plenty:
                    why = "one step has as many rows as a chunk would"
                elif variance.carried(inner.targets[0]):
                    why = "it depends on what the steps before it computed"
                else:
                    why = "a step on the way to it can fail, or has no batched form"
                notes.add(inner.span, f"not batched: {why}")
    return loop


class _Batcher(Lifter):
    def __init__(self, variance: Variance, cursor: Cursor, notes: Notes) -> None:
        super().__init__(lambda atom: variance.invariant(atom) or atom in self.uniform)
        self.uniform: set[ir.Atom] = set()
        """What follows from the items' sizes alone, which are the same throughout a chunk."""
        self.variance, self.cursor, self.notes = variance, cursor, notes
        self.made: dict[ir.Atom, ir.Let] = {}
        """The per-element values that have a batched form, other than the items themselves."""
        self.rows = _MOST_ROWS
        self.plenty: set[ir.Let] = set()
        """The products that are left alone, because a chunk would hold only one item."""

    def is_item(self, atom: ir.Atom) -> bool:
        read = atom in self.cursor.paths or atom in self.cursor.rows
        return read and isinstance(atom.type, ty.TensorType)

    def products(self, certain: bool) -> list[tuple[ir.Block, ir.Let]]:
        """Those to batch: all that certainly run once the first of them does."""
        found: list[tuple[ir.Block, ir.Let]] = []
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
            if not ready or self.is_item(let.targets[0]):
                continue
            of_sizes = traits.is_op(let.expr, "shape") or all(map(self.invariant, let.expr.args))
            if self.never_empty and of_sizes and (certain or traits.is_pure(let)):
                self.made.update(dict.fromkeys(let.targets, let))
                self.uniform.update(let.targets)
            elif not all(map(self.invariant, let.expr.args)) and self.has_rule(let, certain):
                self.made.update(dict.fromkeys(let.targets, let))
                if traits.family(let) is Family.CONTRACTION:
                    found.append((block, let))
        return found

    def apply(self) -> ir.Loop | None:
        self.never_empty, self.made = True, {}
        products = self.products(self.variance.visits_all(self.cursor))
        if not products:
            return None
        loop, (block, first) = self.variance.loop, products[0]
        needed = self.needed([let for _, let in products])
        results, gone = self.divided(needed, [let for _, let in products])
        width = sum(4 * (ir.tensor_of(r).shape[-1].value or 512) for r in results)
        inner = [let.targets[0] for _, let in products if let.targets[0] not in results]
        width += 4 * max(map(_elements, inner), default=0)
        self.rows = min(max(_CHUNK_BYTES // width, _FEWEST_ROWS), _MOST_ROWS)

        refill = Emitter(first.span)
        items = list(
            dict.fromkeys(arg for let in needed for arg in let.expr.args if self.is_item(arg))
        )
        shapes = ([size.value or 1 for size in ir.tensor_of(item).shape] for item in items)
        if any(chunk_length(_MOST_ROWS, tuple(shape)) == 1 for shape in shapes):
            self.plenty.update(let for _, let in products)
            return None
        length = self.read_ahead(refill, items)
        self.compute(refill, needed)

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

        lets = [
            new
            for let in block.lets
            for new in (*(step.lets if let is first else ()), *(() if let in gone else (let,)))
        ]
        body = loops.swap_blocks(loop.body, {block: ir.Block(tuple(lets), block.exit)})
        body = _passing(body, after)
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

    def divided(
        self, needed: Sequence[ir.Let], products: Sequence[ir.Let]
    ) -> tuple[list[ir.Var], set[ir.Let]]:
        """The products that each step takes from the chunk, and the bindings that it can drop.

        A step still makes the other values that it reads, from the nearest product before them.
        """
        uses, results, gone = walk.use_counts(self.variance.loop.body), [], set()
        for let in reversed(needed):
            read = any(uses[target] for target in let.targets)
            if read and let in products:
                results.append(let.targets[0])
            if let in products or not read:
                gone.add(let)
                uses.subtract(let.expr.args)
        return results[::-1] or [products[-1].targets[0]], gone

    def at_once(self, before: Emitter, made: dict[ir.Atom, ir.Let]) -> ir.Loop | None:
        """The loop, walking lists of results that `before` computes for all its steps."""
        loop, cursor, stop = self.variance.loop, self.cursor, self.variance.bound(self.cursor)
        start = loop.args[loop.params.index(cursor.param)]
        rows = made[start].expr if start in made else None
        walks = rows and traits.is_op(rows, "unstack") and type(rows.args[0].type) is ty.TensorType
        walks = walks and self.variance.visits_all(cursor)
        if not (walks or stop) or not (products := self.products(certain=True)):
            return None
        work = [let for let in self.made.values() if _is_work(let)]
        needed, uses = self.needed(work), walk.use_counts(loop.body)
        # The loop may have no steps, so only work that is empty with it may fail.
        if not all(map(traits.is_pure, self.steady(needed))):
            return None
        before.span = products[0][1].span
        for item in dict.fromkeys(
            arg for let in needed for arg in let.expr.args if self.is_item(arg)
        ):
            if stop is not None:
                table, axis = cursor.rows[item]
                build = partial(_rows_between, axis=axis, step=cursor.step or 1)
                found = before.inferred(build, [table, start, stop])
            else:
                assert isinstance(rows, ir.Prim)
                order = slice(None, None, -1 if rows.attrs["reverse"] else 1)
                found = before.inferred(operator.itemgetter(order), rows.args)
            assert found is not None
            self.chunks[item] = found
        self.compute(before, needed)

        changed: dict[ir.Let, list[ir.Let]] = {}
        first, params, after = [], [], []
        for let in reversed(needed):
            read = any(uses[target] for target in let.targets)
            if read and not _is_work(let):
                continue
            uses.subtract(let.expr.args)
            changed[let] = []
            if read:
                (result,), span = let.targets, let.span
                type_ = list_of(ir.type_of(result))
                first.append(
                    before.prim("unstack", [self.chunks[result]], type_, axis=0, reverse=False)
                )
                params.append(ir.Var("ahead", type_, span))
                after.append(ir.Var("", type_, span))
                changed[let] = [_next_item(params[-1], result, after[-1])]
        for _, let in products:
            self.notes.add(let.span, "hoisted out of the loop and batched, all steps at once")

        def block(body: ir.Block) -> ir.Block:
            lets = (
                new for let in body.lets for new in changed.get(let, [walk.map_blocks(let, block)])
            )
            return ir.Block(tuple(lets), body.exit)

        return ir.Loop(
            (*loop.args, *first), (*loop.params, *params), _passing(block(loop.body), after)
        )

    def steady(self, lets: Sequence[ir.Let]) -> list[ir.Let]:
        """The bindings of the loop that these need, and that are the same at every step."""
        return self._behind(lets, self.variance.steady, set())

    def compute(self, out: Emitter, needed: Sequence[ir.Let]) -> None:
        copies = walk.Renamer()
        out.lets += (new for let in self.steady(needed) for new in copies.let(let))
        for let in needed:
            out.span = let.span
            if let.targets[0] not in self.uniform:
                self.batched(out, replace(let, expr=copies.expr(let.expr)))
            elif let.expr.args[0] in self.chunks:
                sizes = sizes_of(out, self.chunks[let.expr.args[0]])
                copies.mapping[let.targets[0]] = out.pack(sizes[1:])
            else:
                out.lets += copies.let(let)

    def needed(self, lets: Sequence[ir.Let]) -> list[ir.Let]:
        return self._behind(lets, self.made, set(lets))

    def _behind(
        self, lets: Sequence[ir.Let], made: dict[ir.Atom, ir.Let], wanted: set[ir.Let]
    ) -> list[ir.Let]:
        stack = list(lets)
        while stack:
            inner = {made[arg] for arg in stack.pop().expr.args if arg in made} - wanted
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


def _rows_between(x: Any, start: Any, stop: Any, axis: int, step: int) -> Any:
    rows = ops.take(x, ops.arange(start, stop, step), axis)
    return ops.transpose(rows, [axis, *(i for i in range(x.atom.type.rank) if i != axis)])


def _elements(tensor: ir.Atom) -> int:
    return math.prod(size.value or 1 for size in ir.tensor_of(tensor).shape)


def _is_work(let: ir.Let) -> bool:
    return traits.family(let) not in (None, Family.VIEW, Family.STRUCTURE)


def _next_item(items: ir.Var, head: ir.Var, tail: ir.Var) -> ir.Let:
    fields, span = (replace(head), replace(tail)), items.span
    arms = (
        ir.Arm(ir.Destructure(CONS, fields), Emitter(span).block(ir.Jump.YIELD, *fields)),
        ir.Arm(ir.Destructure(NIL, ()), ir.Block((), ir.Exit(ir.Jump.RAISE, (), span, _NO_ITEM))),
    )
    return ir.Let((head, tail), ir.Match((items,), arms), span)


def _passing(body: ir.Block, more: Sequence[ir.Atom]) -> ir.Block:
    """A loop's body, giving `more` to the next step as well."""

    def extended(block: ir.Block) -> ir.Block:
        return ir.Block(block.lets, replace(block.exit, args=(*block.exit.args, *more)))

    return walk.map_exits(body, [ir.Jump.CONTINUE], extended)
