"""Moves invariant work ahead of its loop or its recursion, and has matrices packed there.

There it runs even if the loop never reaches it. So work that can fail stays, and so does work that
may need much memory, which `hoist_lazily` has the loop do just once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.lists import CONS, NIL, list_of
from relayish.ops.record import Family
from relayish.passes import speculation, traits
from relayish.passes.emit import Emitter
from relayish.passes.notes import Notes
from relayish.passes.variance import Variance

_WORK = (Family.ELEMENTWISE, Family.REDUCTION, Family.CONTRACTION, Family.GATHER, Family.CREATE)


def hoist(program: ir.Program, notes: Notes, pack: bool = True) -> ir.Program:
    def block(body: ir.Block, packed: set[ir.Atom], cycle: Sequence[str]) -> ir.Block:
        lets: list[ir.Let] = []
        for let in body.lets:
            let = walk.map_blocks(let, lambda inner: block(inner, packed, cycle))
            if isinstance(let.expr, ir.Loop) and any(walk.exits(let.expr.body, ir.Jump.CONTINUE)):
                # A loop over a node's children is short, and starts again at every node.
                calls = (x.expr for x in walk.all_lets(let.expr.body) if type(x.expr) is ir.Call)
                pays = pack and not any(call.function in cycle for call in calls)
                mover = _Mover(let.expr, lets, packed if pays else None, notes)
                let = walk.map_blocks(let, mover.block)
            lets.append(let)
        return ir.Block(tuple(lets), body.exit)

    def change(function: ir.Function) -> ir.Function:
        packs = (let for let in walk.all_lets(function.body) if traits.is_op(let.expr, "prepack"))
        packed: set[ir.Atom] = {let.targets[0] for let in packs}
        body = block(function.body, packed, cycles.get(function.name, ()))
        return replace(function, body=_pack_for_many_rows(body, packed) if pack else body)

    cycles = walk.recursive_groups(program)
    return walk.map_functions(program, change)


def _pack_for_many_rows(body: ir.Block, packed: set[ir.Atom]) -> ir.Block:
    """The backend packs by itself only if it can count the rows. Several axes of them are many."""
    out = Emitter(body.exit.span)
    merged = {let.targets[0] for let in body.lets if traits.is_op(let.expr, "reshape")}
    for let in body.lets:
        if traits.is_op(let.expr, "matmul", "matmul_add"):
            rows, matrix, *start = let.expr.args
            leading, out.span = ir.tensor_of(rows).shape[:-1], let.span
            many = any(n.value is None for n in leading) and (len(leading) > 1 or rows in merged)
            given = isinstance(matrix, ir.Var) and matrix not in packed
            if many and given and ir.tensor_of(matrix).rank == 2:
                matrix = out.prim("prepack", [matrix], ir.type_of(matrix))
                let = replace(let, expr=replace(let.expr, args=(rows, matrix, *start)))
        out.lets.append(let)
    return ir.Block(tuple(out.lets), body.exit)


def hoist_from_recursion(program: ir.Program, notes: Notes) -> ir.Program:
    """A function that calls itself does its invariant work once, then calls a copy for the rest."""
    functions = dict(program.functions)
    for name, group in walk.recursive_groups(program).items():
        if len(group) == 1 and (moved := _invariant_work(functions[name], notes)):
            inner = walk.unique(name, functions)
            functions[name], functions[inner] = _split(functions[name], moved, inner)
    return ir.Program(functions, program.entry)


def _invariant_work(function: ir.Function, notes: Notes) -> list[ir.Let]:
    fixed: set[ir.Atom] = {function.params[i] for i in walk.unchanged_params(function)}
    moved, certain = [], True
    for let in walk.all_lets(function.body):
        invariant = all(arg in fixed for arg in let.expr.args if isinstance(arg, ir.Var))
        invariant &= not traits.has_effect(let.expr)
        if invariant and isinstance(let.expr, ir.Prim | ir.Pack | ir.Unpack):
            if certain or (traits.is_safe(let) and not speculation.grows(let)):
                moved.append(let)
                fixed.update(let.targets)
                if traits.family(let) in _WORK:
                    notes.add(let.span, "hoisted: it is the same in every call")
                continue
        certain &= not walk.blocks_of(let.expr) and traits.is_pure(let)
    return moved if any(isinstance(let.expr, ir.Prim) for let in moved) else []


def _split(
    function: ir.Function, moved: list[ir.Let], name: str
) -> tuple[ir.Function, ir.Function]:
    fixed, gone = walk.unchanged_params(function), set(moved)
    moving = [i for i in range(len(function.params)) if i not in fixed]
    params = [function.params[i] for i in moving]

    def rest(block: ir.Block, shared: Sequence[ir.Var]) -> ir.Block:
        lets = []
        for let in block.lets:
            expr = let.expr
            if isinstance(expr, ir.Call) and expr.function == function.name:
                let = replace(let, expr=ir.Call((*shared, *(expr.args[i] for i in moving)), name))
            lets += [] if let in gone else [walk.map_blocks(let, lambda b: rest(b, shared))]
        return ir.Block(tuple(lets), block.exit)

    shared = [var for var in walk.free_vars(rest(function.body, ())) if var not in params]
    inner = replace(
        function, name=name, params=(*shared, *params), body=rest(function.body, shared)
    )
    out = Emitter(function.span)
    out.lets += moved
    result = out.let(ir.Call(inner.params, name), function.result or ty.NEVER)
    outer = replace(function, body=out.block(ir.Jump.RETURN, result))
    return outer, walk.Renamer().function(replace(inner, title=function.title or function.name))


class _Mover:
    def __init__(
        self, loop: ir.Loop, before: list[ir.Let], packed: set[ir.Atom] | None, notes: Notes
    ) -> None:
        self.inside = walk.defined(loop.body) | set(loop.params)
        self.before, self.packed, self.notes = before, packed, notes
        self.every_step = {let for _, let in Variance(loop).spine}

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
            costly = speculation.grows if let in self.every_step else speculation.is_large
            if invariant and traits.is_safe(let) and not costly(let):
                self.before.append(let)
                self.inside.difference_update(let.targets)
                if traits.family(let) in _WORK:
                    self.notes.add(let.span, "hoisted: it is the same at every step")
                continue
            if invariant and traits.family(let) in _WORK and not traits.is_safe(let):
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


def hoist_lazily(program: ir.Program, notes: Notes) -> ir.Program:
    """Has a loop do its large invariant work when it first gets there, and carry the results."""

    def block(body: ir.Block) -> ir.Block:
        out = Emitter(body.exit.span)
        for let in body.lets:
            let = walk.map_blocks(let, block)
            if isinstance(let.expr, ir.Loop):
                loop = let.expr
                for run in _large_runs(loop.body, walk.defined(loop.body) | set(loop.params)):
                    loop = _remembering(out, loop, run, notes)
                let = replace(let, expr=loop)
            out.lets.append(let)
        return ir.Block(tuple(out.lets), body.exit)

    return walk.map_functions(program, lambda f: replace(f, body=block(f.body)))


def _large_runs(block: ir.Block, varying: set[ir.Var]) -> list[list[ir.Let]]:
    """Invariant bindings that can be made together, from one that only its size kept back."""
    runs: list[list[ir.Let]] = []
    is_open = False
    for let in block.lets if any(walk.exits(block, ir.Jump.CONTINUE, ir.Jump.YIELD)) else ():
        plain = isinstance(let.expr, ir.Prim | ir.Pack | ir.Unpack | ir.Copy)
        plain &= not traits.has_effect(let.expr)
        if plain and varying.isdisjoint(let.expr.args) and (is_open or traits.is_pure(let)):
            if not is_open and (is_open := speculation.is_large(let)):
                runs.append([])
            if is_open:
                runs[-1].append(let)
            varying.difference_update(let.targets)
        elif walk.blocks_of(let.expr) or not traits.is_pure(let):
            is_open = False
            for side in () if isinstance(let.expr, ir.Loop) else walk.blocks_of(let.expr):
                runs += _large_runs(side, varying)
    return runs


def _remembering(before: Emitter, loop: ir.Loop, run: list[ir.Let], notes: Notes) -> ir.Loop:
    """The loop with one more parameter: a list that is empty, or holds the results of `run`."""
    span, members = run[0].span, set(run)
    uses = walk.use_counts(loop.body)
    uses.subtract(arg for let in run for arg in let.expr.args)
    results = tuple(target for let in run for target in let.targets if uses[target])
    first, copies = Emitter(span), walk.Renamer()
    first.lets += (new for let in run for new in copies.let(let))
    made = first.pack(copies.atoms(results))
    type_ = list_of(ir.type_of(made))
    param, known = ir.Var("once", type_, span), replace(made)
    filled = first.let(ir.Construct((made, param), CONS), type_)
    arms = (
        ir.Arm(ir.Destructure(NIL, ()), first.block(ir.Jump.YIELD, made, filled)),
        ir.Arm(
            ir.Destructure(CONS, (known, replace(param))),
            Emitter(span).block(ir.Jump.YIELD, known, param),
        ),
    )

    def threaded(block: ir.Block, memo: ir.Var, yields: bool) -> ir.Block:
        lets = []
        for let in block.lets:
            if let is run[0]:
                whole, memo = replace(made), replace(param)
                lets.append(ir.Let((whole, memo), ir.Match((param,), arms), span))
                lets.append(ir.Let(results, ir.Unpack((whole,)), span))
            elif isinstance(let.expr, ir.If | ir.Match):
                holds = run[0] in walk.all_lets(traits.alone(let)) and bool(walk.arrivals(let))
                let = walk.map_blocks(let, partial(threaded, memo=memo, yields=holds))
                memo = replace(param) if holds else memo
                lets.append(replace(let, targets=(*let.targets, memo)) if holds else let)
            elif let not in members:
                lets.append(let)
        exit_ = block.exit
        if exit_.jump is ir.Jump.CONTINUE or (yields and exit_.jump is ir.Jump.YIELD):
            exit_ = replace(exit_, args=(*exit_.args, memo))
        return ir.Block(tuple(lets), exit_)

    for let in filter(speculation.is_large, run):
        notes.add(let.span, "done once, when the loop first reaches it: it may need much memory")
    empty = before.let(ir.Construct((), NIL), type_)
    return ir.Loop((*loop.args, empty), (*loop.params, param), threaded(loop.body, param, False))
