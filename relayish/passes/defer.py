"""Puts off a loop's matrix products that only feed its list of outputs, for `batch` to do together.

The loop lists what they need instead. Every so many steps, and at its end, an inner loop works that
list off, so memory stays bounded. The checks in that work stay in the step.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.lists import CONS, NIL, list_of
from relayish.ops.record import Family
from relayish.passes import loops, speculation, traits
from relayish.passes.emit import Emitter, integer
from relayish.passes.notes import Notes
from relayish.passes.variance import Variance

_STEPS = 96
_SMALLEST_MATRIX = 4096  # elements: below this the list costs more than batching saves
_MOST_ROWS = 8  # of one step, beyond which its product is fast as it is
_MOST_SAVED = 4
_LARGEST_SAVED = 1 << 16  # elements of one step


def defer(program: ir.Program, notes: Notes) -> ir.Program:
    def block(body: ir.Block) -> ir.Block:
        lets: list[ir.Let] = []
        for let in body.lets:
            let = walk.map_blocks(let, block)
            found = _find(let.expr) if isinstance(let.expr, ir.Loop) and let.targets else None
            lets += found.rewritten(let, notes) if found else [let]
        return ir.Block(tuple(lets), body.exit)

    return walk.map_functions(program, lambda f: replace(f, body=block(f.body)))


def _is_worth_it(let: ir.Let, variance: Variance) -> bool:
    if not traits.is_op(let.expr, "matmul", "matmul_add"):
        return False
    left, right = let.expr.args[:2]
    rows = math.prod(size.value or 1 for size in ir.tensor_of(left).shape[:-1])
    size = math.prod(size.value or _SMALLEST_MATRIX for size in ir.tensor_of(right).shape)
    movable = variance.carried(left) and variance.invariant(right)
    return (
        movable and ir.tensor_of(right).rank == 2 and rows < _MOST_ROWS and size >= _SMALLEST_MATRIX
    )


def _is_light(saved: ir.Atom, lefts: list[ir.Atom]) -> bool:
    """Whether keeping it for many steps costs about what the products' own rows do."""
    axes, elements = speculation.extent(saved)
    return elements <= _LARGEST_SAVED and any(axes <= speculation.extent(x)[0] for x in lefts)


def _find(loop: ir.Loop) -> _Output | None:
    variance, uses = Variance(loop), walk.use_counts(loop.body)
    breaks = list(walk.exits(loop.body, ir.Jump.BREAK))
    if len(variance.again) != 1 or any(walk.exits(loop.body, ir.Jump.RETURN)):
        return None
    for block, cons in variance.spine:
        if (
            getattr(cons.expr, "constructor", None) is not CONS
            or block.exit is not variance.again[0]
        ):
            continue
        item, so_far = cons.expr.args
        if so_far not in loop.params or uses[cons.targets[0]] != 1:
            continue
        place = loop.params.index(so_far)
        leaves = {tuple(arg is so_far for arg in exit_.args) for exit_ in breaks}
        only_grows = len(leaves) == 1 and uses[so_far] == 1 + len(breaks)
        if not only_grows or sum(given := leaves.pop()) != 1:
            continue
        chain, read, checks = list[ir.Let](), Counter([item]), dict[ir.Let, list[ir.Let]]()
        for let in reversed(block.lets[: block.lets.index(cons)]):
            plain = isinstance(let.expr, ir.Prim | ir.Pack | ir.Unpack | ir.Copy)
            used = any(read[t] for t in let.targets)
            only_here = all(read[t] == uses[t] for t in let.targets)
            if used and not only_here and traits.is_op(let.expr, "fake_quantize"):
                # A product of integers needs its rounding beside it, so both places do that.
                checks[let], uses = [let], uses + Counter(let.expr.args)
            if plain and used and (only_here or let in checks):
                # The only thing that can fail gives the same error whenever it runs.
                if not traits.is_pure(let) and traits.failures(loop.body) > 1:
                    if not speculation.suspects(let):
                        continue
                    checks[let] = speculation.check(let)
                    uses = uses + Counter(a for check in checks[let] for a in check.expr.args)
                chain.insert(0, let)
                read.update(let.expr.args)
        made = {target for let in chain for target in let.targets}
        saved = [a for a in read if a not in made and a in variance.inside]
        tensors = all(isinstance(a.type, ty.TensorType) for a in saved)
        if block.exit.args[place] is cons.targets[0] and tensors and len(saved) <= _MOST_SAVED:
            lefts = [let.expr.args[0] for let in chain if _is_worth_it(let, variance)]
            if lefts and all(_is_light(value, lefts) for value in saved):
                return _Output(loop, block, cons, chain, checks, saved, place, given.index(True))
    return None


@dataclass
class _Output:
    """`chain` makes the item of `cons` from `saved`. The list is the loop's parameter at `place`,
    and its result at `result`."""

    loop: ir.Loop
    block: ir.Block
    cons: ir.Let
    chain: list[ir.Let]
    checks: dict[ir.Let, list[ir.Let]]
    saved: Sequence[ir.Atom]
    place: int
    result: int

    @property
    def frame(self) -> ty.TupleType:
        return ty.TupleType(tuple(map(ir.type_of, self.saved)))

    def work_off(self, out: Emitter, waiting: ir.Atom, outputs: ir.Atom) -> ir.Var:
        frames, items = list_of(self.frame), ir.type_of(self.cons.targets[0])
        left, rest = (ir.Var("waiting", frames, out.span) for _ in range(2))
        done, frame = ir.Var("", items, out.span), ir.Var("", self.frame, out.span)
        step = Emitter(out.span)
        names = dict(zip(self.saved, step.unpack(frame), strict=True))
        body = ir.Block(
            (*self.chain, self.cons),
            ir.Exit(ir.Jump.CONTINUE, (rest, *self.cons.targets), out.span),
        )
        body = walk.Renamer({**names, self.cons.expr.args[1]: done}).block(body)
        arms = (
            ir.Arm(ir.Destructure(NIL, ()), Emitter(out.span).block(ir.Jump.BREAK, done)),
            ir.Arm(
                ir.Destructure(CONS, (frame, rest)), replace(body, lets=(*step.lets, *body.lets))
            ),
        )
        turn = ir.Block((ir.Let((), ir.Match((left,), arms), out.span),), ir.Exit(ir.Jump.NONE))
        in_order = out.prim("unstack", [waiting], frames, axis=0, reverse=True)
        return out.let(ir.Loop((in_order, outputs), (left, done), turn), items)

    def rewritten(self, let: ir.Let, notes: Notes) -> list[ir.Let]:
        loop, span, frames = self.loop, self.cons.span, list_of(self.frame)
        waiting, count = ir.Var("waiting", frames, span), ir.Var("count", ty.INT, span)
        outputs = loop.params[self.place]
        step, full = Emitter(span), Emitter(span)
        frame = step.let(ir.Pack(tuple(self.saved)), self.frame)
        longer = step.let(ir.Construct((frame, waiting), CONS), frames)
        more = step.prim("add", [count, integer(1)], ty.INT)
        done = self.work_off(full, longer, outputs)
        sides = (
            full.block(ir.Jump.YIELD, done, full.let(ir.Construct((), NIL), frames), integer(0)),
            Emitter(span).block(ir.Jump.YIELD, outputs, longer, more),
        )
        after = (*self.cons.targets, replace(waiting), replace(count))
        is_full = step.prim("equal", [more, integer(_STEPS)], ty.BOOL)
        step.lets.append(ir.Let(after, ir.If((is_full,), *sides), span))
        stays = {gone: self.checks.get(gone, []) for gone in (*self.chain, self.cons)}
        lets = (*(new for old in self.block.lets for new in stays.get(old, [old])), *step.lets)
        exit_ = replace(self.block.exit, args=(*self.block.exit.args, *after[1:]))
        body = walk.map_exits(
            loops.swap_blocks(loop.body, {self.block: ir.Block(lets, exit_)}),
            [ir.Jump.BREAK],
            lambda b: ir.Block(b.lets, replace(b.exit, args=(*b.exit.args, waiting))),
        )
        out, targets = Emitter(span), list(let.targets)
        first = (*loop.args, out.let(ir.Construct((), NIL), frames), integer(0))
        targets[self.result], left = replace(final := targets[self.result]), replace(waiting)
        changed = ir.Loop(first, (*loop.params, waiting, count), body)
        out.lets.append(ir.Let((*targets, left), changed, let.span))
        out.copy(final, self.work_off(out, left, targets[self.result]))
        for product in self.chain:
            if traits.family(product) is Family.CONTRACTION:
                notes.add(product.span, f"put off for up to {_STEPS} steps, which do not need it")
        return out.lets
