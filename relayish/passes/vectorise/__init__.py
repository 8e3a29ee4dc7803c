"""Batches independent items that have control flow of their own: trees, sequences and requests.

It takes each loop that `ry.vmap` wrote, any other whose steps have costly loops or calls that do
not depend on each other, and a recursion that branches. Items then run out of their written order.
So if the program fails, it may be at another item than the first to fail: `Notes.reorders` tells
the caller to find that one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from relayish.ir import nodes as ir
from relayish.ir import walk
from relayish.ops.mapping import ITEM
from relayish.passes import loops, traits, trees
from relayish.passes.code import Code
from relayish.passes.emit import integer
from relayish.passes.notes import Notes
from relayish.passes.simplify import simplify
from relayish.passes.vectorise import chunks, layouts, nesting, worth
from relayish.passes.vectorise.fission import Dependence, Fission
from relayish.passes.vectorise.lockstep import Lockstep
from relayish.passes.vectorise.scope import Scope, block_of, reads

_DEEPEST, _MOST_LETS = 60, 2500  # of the new code, which takes time to compile
_FOR_ONE_TREE = 4  # times the smallest matrices, since it has fewer nodes at a depth than a forest


def vectorise(program: ir.Program, notes: Notes, whole: bool = False) -> ir.Program:
    """`whole` is for code that will be differentiated, which keeps every item's values anyway."""
    work = _Pass(program, notes, whole)
    if traits.draws(program) or not (any(work.worth.functions.values()) or has_maps(program)):
        return program
    done: set[str] = set()
    for name in (pending := [program.entry]):
        if name not in done:
            done.add(name)
            work.functions[name] = work.function(work.functions[name])
            pending += walk.callees(work.functions[name])
    return simplify(ir.Program(work.functions, program.entry)) if work.has_changed else program


def has_maps(program: ir.Program) -> bool:
    lets = (let for f in program.functions.values() for let in walk.all_lets(f.body))
    return any(traits.is_op(let.expr, ITEM) for let in lets)


def _unmarked(let: ir.Let) -> ir.Let | None:
    """A loop of `ry.vmap`'s, without the mark that says so."""
    assert isinstance(let.expr, ir.Loop)
    for block in loops.outside_loops(let.expr.body):
        for mark in (x for x in block.lets if traits.is_op(x.expr, ITEM)):
            without = replace(block, lets=tuple(x for x in block.lets if x is not mark))
            body = loops.swap_blocks(let.expr.body, {block: without})
            loop = replace(let.expr, body=body)
            renamer = walk.Renamer()
            params = tuple(map(renamer.bind, loop.params))
            renamer.mapping[mark.targets[0]] = renamer.atom(mark.expr.args[0])
            return replace(let, expr=ir.Loop(loop.args, params, renamer.block(loop.body)))
    return None


class _Pass:
    def __init__(self, program: ir.Program, notes: Notes, whole: bool) -> None:
        self.program, self.notes, self.whole = program, notes, whole
        self.functions, self.worth = dict(program.functions), worth.Worth(program)
        self.has_changed = False

    def function(self, function: ir.Function) -> ir.Function:
        if self._branches(function) and (batched := self._by_depth(function)):
            return batched
        made = traits.definitions(function.body)
        return replace(function, body=self.block(function.body, "batched" in function.attrs, made))

    def block(self, block: ir.Block, only_maps: bool, made: dict[ir.Atom, ir.Let]) -> ir.Block:
        out = Code(block.exit.span)
        for let in block.lets:
            out.span = let.span
            if not isinstance(let.expr, ir.Loop) or not self._loop(out, let, only_maps, made):
                out.lets.append(walk.map_blocks(let, lambda b: self.block(b, only_maps, made)))
        return ir.Block(tuple(out.lets), block.exit)

    def _loop(self, out: Code, let: ir.Let, only_maps: bool, made: dict[ir.Atom, ir.Let]) -> bool:
        mapped = _unmarked(let)
        self.notes.reorders |= mapped is not None
        if mapped is None and (only_maps or not self.worth.is_costly(let)):
            return False
        if (fission := self._of_map(mapped) if mapped else self._of_loop(let)) is None:
            return False
        lockstep, new = Lockstep(self.program, self.worth, set(self.functions)), Code(let.span)
        is_worth, work, rest = chunks.in_chunks(new, fission, lockstep, made, self.whole)
        if not self._kept(lockstep, work, "the items of its loop", mapped is not None):
            return False
        out.lets += new.lets
        work = [
            *self.block(block_of(work), True, made | traits.definitions(block_of(work))).lets,
            *self.block(block_of(rest), only_maps or mapped is not None, made).lets,
        ]
        if is_worth is not None and not self.whole:
            alone = self.block(traits.alone(mapped or let), True, made).lets
            ending = ir.Exit(ir.Jump.YIELD, let.targets, let.span)
            sides = (walk.Renamer().block(ir.Block(tuple(x), ending)) for x in (work, alone))
            work = [replace(let, expr=ir.If((is_worth,), *sides))]
        out.lets += work
        return True

    def _of_map(self, let: ir.Let) -> Fission | None:
        dependence = Dependence(let, lambda x: False)
        results = (x for end in walk.exits(dependence.loop.body, ir.Jump.BREAK) for x in end.args)
        late = dependence.late(results)
        found = (dependence.fission(*run, late, everything=True) for run in dependence.runs())
        return next((one for one in found if isinstance(one, Fission)), None)

    def _of_loop(self, let: ir.Let) -> Fission | None:
        """Products alone are left to `batch`, which needs less memory and allows any exit."""
        dependence = Dependence(let, lambda x: self.worth.of(x) > 0)
        late = dependence.late()
        for block, run in dependence.runs():
            seeds = [x for x in run if self._is_seed(x, dependence)]
            if sum(map(self.worth.of, seeds)) < worth.SMALLEST:
                continue
            found = dependence.fission(block, run, late)
            if isinstance(found, Fission) and any(seed in found.work for seed in seeds):
                return found
            why = found if isinstance(found, str) else "it depends on what earlier steps computed"
            for seed in (x for x in seeds if not isinstance(x.expr, ir.If | ir.Match)):
                self.notes.add(seed.span, f"not run together for the steps around it: {why}")
        return None

    def _is_seed(self, let: ir.Let, dependence: Dependence) -> bool:
        if not self.worth.of(let) or dependence.varying.isdisjoint(reads(let)):
            return False
        if isinstance(let.expr, ir.If | ir.Match) and let.expr.args[0] in dependence.varying:
            return True
        inner = walk.all_lets(traits.alone(let))
        return any(isinstance(x.expr, ir.Loop | ir.Call) and self.worth.of(x) for x in inner)

    def _kept(self, lockstep: Lockstep, lets: Sequence[ir.Let], over: str, asked: bool) -> bool:
        bodies = [block_of(lets), *(f.body for f in lockstep.functions.values())]
        gain = sum(worth.matrix_size(x) for x, is_shared in lockstep.products.items() if is_shared)
        size = sum(traits.size(f.body) for f in self.program.functions.values())
        fits = sum(map(traits.size, bodies)) <= _MOST_LETS + 2 * size
        fits &= max(map(walk.depth, bodies)) <= _DEEPEST
        is_kept = fits and (asked or gain >= worth.SMALLEST)
        for product, is_shared in lockstep.products.items():
            if is_kept and (is_shared or asked):
                self.notes.add(product.span, f"batched over {over}")
            elif not fits:
                self.notes.add(product.span, f"not batched over {over}: too much code would result")
            elif not is_shared:
                why = "its matrix differs from one to the next"
                self.notes.add(product.span, f"not batched over {over}: {why}")
        if is_kept:
            self.functions.update(lockstep.functions)
            self.has_changed = self.notes.reorders = True
        return is_kept

    def _branches(self, function: ir.Function) -> bool:
        """Whether it is a recursion with independent calls, and no fold for `batch_trees`."""
        if self.worth.cycles.get(function.name) != [function.name]:
            return False
        if self.worth.functions[function.name] < _FOR_ONE_TREE * worth.SMALLEST:
            return False
        for block in walk.all_blocks(function.body):
            for group in nesting.sibling_calls(block.lets, self.worth):
                steps = nesting.independent_steps(group[0], self.worth)
                inner = walk.all_lets(block_of(steps.work if steps else group * (len(group) > 1)))
                if any(getattr(x.expr, "function", "") == function.name for x in inner):
                    return not trees.is_fold(function)
        return False

    def _by_depth(self, function: ir.Function) -> ir.Function | None:
        """The function as a call on a batch of one, which grows with the depth."""
        lockstep = Lockstep(self.program, self.worth, set(self.functions))
        result, kept = ir.Var("", function.result, function.span), walk.unchanged_params(function)
        call = ir.Let((result,), ir.Call(function.params, function.name), function.span)

        def write() -> Scope:
            scope = Scope(Code(function.span), integer(1))
            for param in (p for i, p in enumerate(function.params) if i not in kept):
                scope.env[param] = scope.value(param, layouts.apart(ir.type_of(param)))
            lockstep.calls([call], scope)
            return scope

        scope = lockstep.settled(write)
        out, whole = scope.out, scope.value(result)
        given = (
            layouts.converted(out, x, layouts.LISTED, scope.count)
            for x in layouts.varying(out, [whole])
        )
        only = layouts.rebuilt(out, whole, (layouts.shared(out.popped(x.atom)[0]) for x in given))
        if not self._kept(lockstep, out.lets, "the nodes of one depth", False):
            return None
        return replace(function, body=out.block(ir.Jump.RETURN, only.atom))
