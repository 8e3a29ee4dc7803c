"""Reverse-mode differentiation, core to core: replaces each `value_and_grad` by ordinary code."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from relayish.diagnostics import error
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ops.differential import GRADIENT
from relayish.passes import manager, traits
from relayish.passes.code import LIBRARY, Code, Library
from relayish.passes.copy_rows import copy_rows
from relayish.passes.gradient import prepare
from relayish.passes.gradient.activity import Activity, Leaves
from relayish.passes.gradient.closures import defunctionalise, holds_function
from relayish.passes.gradient.cotangents import Cotangents
from relayish.passes.gradient.custom import DRAWS_AGAIN, PARTS, Rules, renamed
from relayish.passes.gradient.residuals import Forward
from relayish.passes.gradient.reverse import Context, Reverse
from relayish.passes.hoist import hoist_from_recursion
from relayish.passes.notes import Notes
from relayish.passes.pairs import has_complex, pairs
from relayish.passes.simplify import simplify


def differentiate(program: ir.Program, notes: Notes | None = None) -> ir.Program:
    """With `notes`, what is differentiated is first hoisted and batched, and they say how."""
    for _, let, closure in _requests(program) if traits.draws(program) else ():
        # `jvp` and `vjp` differentiate an inner product, apart from the run that gives the value.
        part = _part(program, closure.function)
        lets = walk.all_lets(part.main.body)
        if traits.draws(part) and any(traits.is_op(x.expr, "inner_product") for x in lets):
            raise error("no-gradient", DRAWS_AGAIN, let.span)
    if _requests(program) and has_complex(program):
        program = pairs(manager.run(program, prepare.PRIMITIVE), keeps_signature=True)
    rules = Rules(program)
    program, is_new = rules.program, True
    while True:
        if is_new and _passes_functions(program):
            program = manager.run(program, prepare.LOOPED, notes)
            program = defunctionalise(program) if _passes_functions(program) else program
        rules.taken.update(program.functions)
        if requests := _requests(program):
            # An inner gradient comes first: to an outer one it is then code like any other.
            ready = (r for r in requests if not _requests(_part(program, r[2].function)))
            if (request := next(ready, None)) is None:
                message = "this function cannot be differentiated, since it takes its own gradient"
                raise error("no-gradient", message, requests[0][1].span)
            program = _replaced(program, *request, rules, notes)
        opened = rules.opened(program, PARTS[1:] if requests else PARTS)
        if opened is None and not requests:
            return program
        program, is_new = opened or program, opened is not None


def _requests(program: ir.Program) -> list[tuple[ir.Function, ir.Let, ir.Closure]]:
    found = []
    for function in program.functions.values():
        for let in walk.all_lets(function.body):
            if traits.is_op(let.expr, GRADIENT):
                made = traits.definitions(function.body).get(let.expr.args[0])
                if made is None or not isinstance(made.expr, ir.Closure):
                    raise error("no-gradient", "the function here must be named", let.span)
                found.append((function, let, made.expr))
    return found


def _passes_functions(program: ir.Program) -> bool:
    functions = (program.functions[closure.function] for _, _, closure in _requests(program))
    return any(holds_function(t) for f in functions for t in _signature(f))


def _signature(function: ir.Function) -> list[ty.Type]:
    return [*map(ir.type_of, function.params), function.result or ty.NEVER]


def _part(program: ir.Program, entry: str) -> ir.Program:
    return walk.reachable(ir.Program(program.functions, entry))


def _replaced(
    program: ir.Program,
    caller: ir.Function,
    let: ir.Let,
    closure: ir.Closure,
    rules: Rules,
    notes: Notes | None,
) -> ir.Program:
    primal = defunctionalise(manager.run(_part(program, closure.function), prepare.LOOPED, notes))
    if traits.prints(primal):
        notes = None
    if notes is not None:
        primal = manager.run(primal, prepare.BATCHED, notes)
    primal = copy_rows(primal, all_kept=True)
    gradient = _gradient(primal, let, rules, notes or Notes())
    if notes is not None:
        gradient = hoist_from_recursion(gradient, notes)
    added = renamed(gradient, rules.taken)
    call = replace(let, expr=ir.Call((*closure.args, *let.expr.args[1:]), added.entry))

    def block(body: ir.Block) -> ir.Block:
        lets = (x for x in body.lets if x.expr is not closure or uses[x.targets[0]] > 1)
        return replace(
            body, lets=tuple(call if x is let else walk.map_blocks(x, block) for x in lets)
        )

    uses = walk.use_counts(caller.body)
    changed = {caller.name: replace(caller, body=block(caller.body))}
    return _part(ir.Program({**program.functions, **changed, **added.functions}, ""), program.entry)


def _gradient(primal: ir.Program, request: ir.Let, rules: Rules, notes: Notes) -> ir.Program:
    """A program that gives the result of `primal`, then the gradients of its last arguments."""
    library, leaves, span = Library(set(primal.functions)), Leaves(), request.span
    out, params = Code(span), tuple(replace(param) for param in primal.main.params)
    value = out.let(ir.Call(params, primal.entry), primal.main.result or ty.NEVER)
    name = library.name("gradient")
    entry = ir.Function(name, params, out.block(ir.Jump.RETURN, value), value.type, span=LIBRARY)
    program = walk.map_functions(
        ir.Program({**primal.functions, name: entry}, name), leaves.function
    )
    entry, exit_ = program.main, program.main.body.exit
    varied, (loss, *others) = entry.params[1 - len(request.expr.args) :], leaves.of(*exit_.args)
    active = Activity(program, leaves, varied, loss)
    if (obstacle := active.obstacle()) is not None:
        raise obstacle

    context = Context(program, leaves, active, library, Cotangents(library), rules, notes)
    cycles = walk.recursive_groups(program)
    for group in walk.call_groups(program)[:-1]:
        context.derive([program.functions[name] for name in group], group[0] in cycles)
    reverse = Reverse(context, Forward(entry, ()))
    sums = reverse.start(None)
    one = ir.Const(np.dtype(ir.tensor_of(loss).element).type(1)) if loss in active else None
    reverse.follow(
        sums, exit_, [(entry.body, len(entry.body.lets))], [one, *[None] * len(others)], 1
    )
    out, gradients = sums.out, []
    for param in varied:
        parts = [context.cotangents.gradient(out, x, sums.take(x)) for x in leaves.of(param)]
        gradients.append(out.assembled(ir.type_of(param), iter(parts)))
    result = out.pack([*exit_.args, *gradients])
    lets = (*reverse.forward.rewritten().lets, *out.lets)
    entry = replace(entry, body=ir.Block(lets, replace(exit_, args=(result,))), result=result.type)
    functions = {**program.functions, **library.functions, entry.name: entry}
    return simplify(ir.Program(functions, entry.name))
