"""Does a loop's per-element matrix products for many steps at once.

The loop carries a chunk of results and a position in it, and refills the chunk from the items
ahead when it runs out. So memory is bounded, the loop keeps its own exits, and a product of one
row a step becomes a product of many.

Nothing fails for an item that the loop has not reached. What can fail on an item's values is
guarded in the chunk and checked in the step. What fails for all items alike fails at the current
step too, so it need only keep its order within that step.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from relayish import ops
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.lists import list_of
from relayish.ir.prune import prune
from relayish.ops.record import Family
from relayish.passes import loops, speculation, traits
from relayish.passes.batching_rules import Batcher
from relayish.passes.code import Code
from relayish.passes.emit import Emitter, integer, sizes_of
from relayish.passes.notes import Notes
from relayish.passes.unswitch import unswitch
from relayish.passes.variance import Cursor, Variance

_CHUNK_BYTES = 256 * 1024  # of results: small beside the cache that also holds the matrices
_FEWEST_ROWS, _MOST_ROWS = 48, 192
_MOST_ELEMENTS = 1 << 23  # of any one value of a chunk, unless that is one item's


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
        batcher = _LoopBatcher(variance, cursor, notes)
        if made is None:
            loop = batcher.apply() or loop
        elif at_once := batcher.at_once(before, made):
            loop = at_once
        elif variance.visits_all(cursor):
            # Not otherwise: a NaN in an item that is read ahead but never used would spoil a sum.
            loop = batcher.apply() or loop
        plenty |= batcher.plenty
        if batcher.late and loop is not variance.loop and made is None:
            tried.remove(cursor.param)  # what a check held back gets a chunk of its own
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


class _LoopBatcher(Batcher):
    def __init__(self, variance: Variance, cursor: Cursor, notes: Notes) -> None:
        super().__init__(lambda atom: variance.invariant(atom) or atom in self.uniform)
        self.uniform: set[ir.Atom] = set()
        """What follows from the items' sizes alone, which are the same throughout a chunk."""
        self.variance, self.cursor, self.notes = variance, cursor, notes
        self.made: dict[ir.Atom, ir.Let] = {}
        """The per-element values that have a batched form, other than the items themselves."""
        self.rows = _MOST_ROWS
        self.turned: dict[ir.Atom, int] = {}
        """For an item that is a few columns: how many of its rows make one row of a product."""
        self.plenty: set[ir.Let] = set()
        """The products that are left alone, because a chunk would hold only one item."""
        self.late: set[ir.Atom] = set()
        """The values that cannot be made early, since that could fail ahead of a check."""

    def is_item(self, atom: ir.Atom) -> bool:
        read = atom in self.cursor.paths or atom in self.cursor.rows
        return read and isinstance(atom.type, ty.TensorType)

    def is_read(self, let: ir.Let) -> bool:
        return any(target in self.cursor.rows for target in let.targets)

    def is_guarded(self, let: ir.Let) -> bool:
        """Whether it could fail for some items only, or ahead of a loop that has no steps."""
        suspects = (let.expr.args[i] for i in speculation.suspects(let))
        return not self.is_read(let) and any(
            not (self.never_empty and self.invariant(arg)) for arg in suspects
        )

    def fails_alike(self, let: ir.Let) -> bool:
        """Whether it is per-element work that can fail, but only for a whole chunk."""
        ours = any(target in self.made for target in let.targets)
        return ours and not traits.is_pure(let) and not self.is_guarded(let)

    def products(self) -> list[tuple[ir.Block, ir.Let]]:
        """Those to batch. Their work moves up to the first of them, or else ahead of the loop."""
        found: list[tuple[ir.Block, ir.Let]] = []
        followed = {block for block, _ in self.variance.spine}
        leaving = (ir.Jump.BREAK, ir.Jump.RETURN, ir.Jump.CONTINUE)
        # What the work would pass on its way there.
        guard = check = own_check = False
        for block, let in self.variance.spine:
            moves = bool(found) or not self.never_empty
            if found and any(walk.exits(traits.alone(let), *leaving)):
                break
            guarded = self.is_guarded(let) or (self.is_read(let) and not self.never_empty)
            # Rows and invariants are made before the rest of a chunk.
            early = self.is_read(let) or any(t in self.variance.steady for t in let.targets)
            if (
                not self.late.isdisjoint(let.expr.args)
                or (
                    guard
                    and not (speculation.is_safe_if_guarded if guarded else traits.is_safe)(let)
                )
                or ((check or (own_check and early)) and not guarded and not traits.is_pure(let))
            ):
                self.late.update(let.targets)
            elif self.admit(let) and self.shares_a_matrix(let):
                found.append((block, let))
            sides = walk.blocks_of(let.expr)
            if not followed.isdisjoint(sides):
                guard |= moves and not all(any(walk.exits(side, *leaving)) for side in sides)
            elif moves and self.fails_alike(let):
                own_check = True
            elif moves and (not self.is_read(let) or let.targets[0] in self.late):
                guard, check = guard or traits.is_guard(let), check or traits.can_stop(let)
        return found

    def shares_a_matrix(self, let: ir.Let) -> bool:
        if traits.family(let) is not Family.CONTRACTION:
            return False
        left, right = (ir.tensor_of(arg).rank for arg in let.expr.args[:2])
        return self.invariant(let.expr.args[1]) and (right == 2 or left >= right > 2)

    def admit(self, let: ir.Let) -> bool:
        """Enter it in `made`, if it is per-element work with a batched form."""
        if not let.targets or self.variance.cursor_of.get(let.targets[0]) is not self.cursor:
            return False
        varying = [arg for arg in let.expr.args if not self.variance.invariant(arg)]
        if self.is_item(let.targets[0]) or not all(
            self.is_item(a) or a in self.made for a in varying
        ):
            return False
        shared = all(map(self.invariant, varying))
        if self.never_empty and (shared or traits.is_op(let.expr, "shape")):
            self.uniform.update(let.targets)
        elif shared or not self.has_rule(let) or speculation.spreads(let, varying):
            return False
        self.made.update(dict.fromkeys(let.targets, let))
        return let.targets[0] not in self.uniform

    def apply(self) -> ir.Loop | None:
        self.never_empty, self.made, self.late = True, {}, set()
        products = self.products()
        if not products:
            return None
        loop, (block, first) = self.variance.loop, products[0]
        spine = [let for _, let in self.variance.spine]
        passed = spine[spine.index(first) : spine.index(products[-1][1])]
        needed = self.needed([*(let for _, let in products), *filter(self.fails_alike, passed)])
        results, changed = self.divided(needed, [let for _, let in products])
        width = sum(4 * (ir.tensor_of(r).shape[-1].value or 512) for r in results)
        inner = [let.targets[0] for _, let in products if let.targets[0] not in results]
        width += 4 * max((speculation.extent(x)[1] for x in inner), default=0)
        self.rows = min(max(_CHUNK_BYTES // width, _FEWEST_ROWS), _MOST_ROWS)

        refill = Emitter(first.span)
        items = list(
            dict.fromkeys(arg for let in needed for arg in let.expr.args if self.is_item(arg))
        )
        made = max(_rows(let.targets[0]) for _, let in products)
        self.turned = {item: _rows(item) // made for item in items if _is_columns(item, made)}
        if any(_rows(item) // self.turned.get(item, 1) > _MOST_ROWS // 2 for item in items):
            self.plenty.update(let for _, let in products)
            return None
        reads = [x for x in spine if x.targets and x.targets[0] in items]
        reads += (x for x in passed if x not in reads and self.is_read(x))
        self.read_ahead(refill, sorted(reads, key=spine.index), items)
        most = [*self.steps_left(refill, first), *self.room(refill, items, needed)]
        length = self.cut(refill, items, most)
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
            for new in (*(step.lets if let is first else ()), *changed.get(let, [let]))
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
    ) -> tuple[list[ir.Var], dict[ir.Let, list[ir.Let]]]:
        """The products that each step takes from the chunk, and what is left of the other work.

        A step still makes the other values that it reads, from the nearest product before them.
        """
        uses, results, changed = walk.use_counts(self.variance.loop.body), [], {}
        moved, ahead, passes_a_check = set(needed), False, False
        for _, let in reversed(self.variance.spine):
            read = any(uses[target] for target in let.targets)
            if read and let in products:
                results.append(let.targets[0])
            stays = read or (passes_a_check and self.fails_alike(let))
            if let in products or (let in moved and not stays):
                changed[let] = self.left_behind(let, uses)
            passes_a_check |= ahead and any(map(traits.can_stop, changed.get(let, [let])))
            ahead |= let is products[0]
        return results[::-1] or [products[-1].targets[0]], changed

    def left_behind(self, let: ir.Let, uses: Counter[ir.Atom]) -> list[ir.Let]:
        """What the step still does for a binding that it drops. `uses` is brought up to date."""
        checks = speculation.check(let) if self.is_guarded(let) else []
        uses.subtract(let.expr.args)
        uses.update(arg for check in checks for arg in check.expr.args)
        return checks

    def at_once(self, before: Emitter, made: dict[ir.Atom, ir.Let]) -> ir.Loop | None:
        """The loop, walking lists of results that `before` computes for all its steps."""
        loop, cursor, stop = self.variance.loop, self.cursor, self.variance.bound(self.cursor)
        start = loop.args[loop.params.index(cursor.param)]
        rows = made[start].expr if start in made else None
        walks = rows and traits.is_op(rows, "unstack") and type(rows.args[0].type) is ty.TensorType
        walks = walks and self.variance.visits_all(cursor)
        if not (walks or stop) or not (products := self.products()):
            return None
        work = [let for let in self.made.values() if speculation.allocates(let)]
        needed, uses = self.needed(work), walk.use_counts(loop.body)
        # The loop may have no steps, so only work that is empty with it may fail.
        if any(not traits.is_pure(x) or speculation.grows(x) for x in self.steady(needed)):
            return None
        before.span, step = products[0][1].span, cursor.step or 1
        items = dict.fromkeys(arg for let in needed for arg in let.expr.args if self.is_item(arg))
        for item in items:
            if stop is not None:
                table, axis = cursor.rows[item]
                nearer = partial(_within_reach, axis=axis, step=step)
                stop = before.inferred(nearer, [table, start, stop])
        for item in items:
            if stop is not None:
                table, axis = cursor.rows[item]
                reads = Emitter(traits.definitions(loop.body)[item].span)
                found = reads.inferred(
                    partial(_rows_between, axis=axis, step=step), [table, start, stop]
                )
                for let in reads.lets:
                    speculation.guarded(before, let)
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
            if read and not speculation.allocates(let):
                continue
            changed[let] = self.left_behind(let, uses)
            if read:
                (result,), span = let.targets, let.span
                type_ = list_of(ir.type_of(result))
                first.append(
                    before.prim("unstack", [self.chunks[result]], type_, axis=0, reverse=False)
                )
                params.append(ir.Var("ahead", type_, span))
                head, tail = (reading := Code(span)).popped(params[-1])
                reading.copy(result, head)
                after.append(tail)
                changed[let] += reading.lets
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
                lifted = Emitter(let.span)
                self.batched(lifted, replace(let, expr=copies.expr(let.expr)))
                for new in lifted.lets:
                    speculation.guarded(out, new) if self.is_guarded(let) else out.lets.append(new)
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

    def ahead(self, item: ir.Atom) -> int:
        return self.rows * self.turned.get(item, 1)

    def read_ahead(self, out: Emitter, reads: Sequence[ir.Let], items: list[ir.Atom]) -> None:
        """Stack the next items.

        `reads` are the step's own. They fail here as they would there, in order.
        """
        cursor, first = self.cursor, out.span
        for item in items if cursor.step is None else ():
            attrs: dict[str, Any] = {"path": cursor.paths[item], "rows": self.ahead(item)}
            type_ = traits.with_rows(ir.tensor_of(item))
            self.chunks[item] = out.prim("lookahead", [cursor.param], type_, **attrs)
        for read in filter(self.is_read, reads):
            (item,), out.span = read.targets, read.span
            if item not in items:
                out.lets += walk.Renamer().let(read)
                continue
            source, axis = cursor.rows[item]
            attrs = {"axis": axis, "step": cursor.step, "rows": self.ahead(item)}
            type_ = traits.with_rows(ir.tensor_of(item))
            self.chunks[item] = out.prim("rows_ahead", [source, cursor.param], type_, **attrs)
        out.span = first

    def cut(self, out: Emitter, items: list[ir.Atom], most: Sequence[ir.Atom]) -> ir.Atom:
        """Cut the stacks to the least of their lengths and of `most`, and give that."""
        limits: list[ir.Atom] = [sizes_of(out, self.chunks[item])[0] for item in items]
        length, *others = limits + list(most)
        for other in others:
            length = out.prim("minimum", [length, other], ty.INT)
        for item in items if others else ():
            chunk = self.chunks[item]
            self.chunks[item] = out.prim(
                "getitem", [chunk, length], ir.type_of(chunk), index=((False, True, 1),)
            )
        return length

    def steps_left(self, out: Emitter, first: ir.Let) -> Iterator[ir.Atom]:
        for cursor, stop in self.variance.limits(first):
            if stop.type == ty.INT:
                gap = out.prim("subtract", [cursor.param, stop], ty.INT)
                past = out.prim("floor_divide", [gap, integer(cursor.step or 1)], ty.INT)
                yield out.prim(
                    "maximum", [out.prim("negative", [past], ty.INT), integer(1)], ty.INT
                )

    def room(
        self, out: Emitter, items: list[ir.Atom], needed: Sequence[ir.Let]
    ) -> Iterator[ir.Atom]:
        """Lengths at which no value of the chunk is huge."""
        each = max(speculation.extent(x.targets[0])[1] for x in needed if speculation.allocates(x))
        looked_up = [size for let in needed for size in self.looked_up(out, let)]
        shapes = {item: ir.tensor_of(item).shape for item in items}
        # Reading ahead counts an item's rows, but not its last axis, which may become rows too.
        wide = any(shape and shape[-1].value is None for shape in shapes.values())
        if not wide and not looked_up and each * self.rows <= _MOST_ELEMENTS:
            return
        for item, shape in shapes.items():
            most: ir.Atom = integer(_MOST_ELEMENTS // each)
            own = zip(sizes_of(out, self.chunks[item])[1:], shape, strict=True)
            for size in (*(size for size, known in own if known.value is None), *looked_up):
                size = out.prim("maximum", [size, integer(1)], ty.INT)
                most = out.prim("floor_divide", [most, size], ty.INT)
            yield out.prim("maximum", [most, integer(1)], ty.INT)

    def looked_up(self, out: Emitter, let: ir.Let) -> list[ir.Atom]:
        """The open sizes of what an item takes from a table."""
        indexed, table = set(speculation.suspects(let).values()) - {None}, let.expr.args[0]
        if not indexed or table in self.variance.inside:
            return []
        shape = ir.tensor_of(table).shape
        opened = [i for i, size in enumerate(shape) if size.value is None and i not in indexed]
        return [sizes_of(out, table)[axis] for axis in opened]


def _rows(x: ir.Atom) -> int:
    return math.prod(size.value or 1 for size in ir.tensor_of(x).shape[:-1])


def _is_columns(item: ir.Atom, rows: int) -> bool:
    shape = [size.value for size in ir.tensor_of(item).shape]
    return len(shape) == 2 and shape[1] == rows and _rows(item) > rows


def _within_reach(x: Any, start: Any, stop: Any, axis: int, step: int) -> Any:
    """`stop`, or if that is far off a nearer one, by which the counter has still left `x`."""
    beyond = start + (2 * x.shape[axis] + 1) * step
    return ops.minimum(stop, beyond) if step > 0 else ops.maximum(stop, beyond)


def _rows_between(x: Any, start: Any, stop: Any, axis: int, step: int) -> Any:
    rows = ops.take(x, ops.arange(start, stop, step), axis)
    return ops.transpose(rows, [axis, *(i for i in range(x.atom.type.rank) if i != axis)])


def _passing(body: ir.Block, more: Sequence[ir.Atom]) -> ir.Block:
    """A loop's body, giving `more` to the next step as well."""

    def extended(block: ir.Block) -> ir.Block:
        return ir.Block(block.lets, replace(block.exit, args=(*block.exit.args, *more)))

    return walk.map_exits(body, [ir.Jump.CONTINUE], extended)
