"""Moves one of two independent loops into a function marked `task`, for another thread to run.

The task takes and gives only tensors, so it includes the steps that make and read the loop's lists.
Its call comes where the loop stood, and what needs its results moves behind the other loop.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.prune import prune
from relayish.ops.record import Family
from relayish.passes import traits
from relayish.passes.emit import Emitter, outlined
from relayish.passes.notes import Notes


def overlap(program: ir.Program, notes: Notes) -> ir.Program:
    main, functions = program.main, dict(program.functions)
    if program.entry in walk.recursive_groups(program):
        return program
    done, lets = list[ir.Let](), list(main.body.lets)
    made = {target: let for let in lets for target in let.targets}
    while (first := next((let for let in lets if _is_heavy(let)), None)) is not None:
        position = lets.index(first)
        done += lets[:position]
        lets = lets[position + 1 :]
        if (found := _split(first, lets, made, main.body.exit)) is None:
            done.append(first)
            continue
        task, meanwhile, lets = found
        needed = set(walk.operands(ir.Block(tuple(lets), main.body.exit)))
        results = tuple(t for let in task for t in let.targets if t in needed and _passes(t))
        call = Emitter(first.span)
        whole = outlined(call, functions, "task", task, results)
        done += [*call.lets, *meanwhile, ir.Let(results, ir.Unpack((whole,)), first.span)]
        notes.add(first.span, "may run on another thread, beside a loop that does not depend on it")
    if len(functions) == len(program.functions):
        return program
    body = prune(ir.Block((*done, *lets), main.body.exit), traits.is_pure)
    return ir.Program({**functions, main.name: replace(main, body=body)}, program.entry)


def _alone(let: ir.Let) -> ir.Block:
    return ir.Block((let,), ir.Exit(ir.Jump.NONE))


def _is_heavy(let: ir.Let) -> bool:
    inside = walk.all_lets(_alone(let)) if isinstance(let.expr, ir.Loop) else ()
    return any(traits.family(inner) is Family.CONTRACTION for inner in inside)


def _passes(var: ir.Var) -> bool:
    return isinstance(var.type, ty.TensorType)


def _returns(let: ir.Let) -> bool:
    return any(walk.exits(_alone(let), ir.Jump.RETURN))


def _split(
    loop: ir.Let, later: list[ir.Let], made: dict[ir.Var, ir.Let], exit_: ir.Exit
) -> tuple[list[ir.Let], list[ir.Let], list[ir.Let]] | None:
    """The task, what runs meanwhile up to the end of another heavy loop, and the rest."""
    task, meanwhile, rest = [loop], list[ir.Let](), list[ir.Let]()
    own, waiting = set(loop.targets), set[ir.Var]()
    # What has run by the time that the task starts is in neither of these.
    after = {target for let in later for target in let.targets}
    full = False
    for let in later:
        read = walk.free_vars(_alone(let))
        if any(var in own and not _passes(var) for var in read):
            task.append(let)
            own.update(let.targets)
        elif full or _returns(let) or not (own.isdisjoint(read) and waiting.isdisjoint(read)):
            if not full and _returns(let):
                return None
            rest.append(let)
            waiting.update(let.targets)
        else:
            meanwhile.append(let)
            full = _is_heavy(let)
    if not full or any(isinstance(a, ir.Var) and a in own and not _passes(a) for a in exit_.args):
        return None
    sources = _sources(task, made)
    if sources is None or any(map(_returns, task)):
        return None
    task = [*sources, *task]
    free = walk.free_vars(ir.Block(tuple(task), ir.Exit(ir.Jump.NONE)))
    return (task, meanwhile, rest) if after.isdisjoint(free) else None


def _sources(task: Iterable[ir.Let], made: dict[ir.Var, ir.Let]) -> list[ir.Let] | None:
    """The bindings that the task must repeat, as their values cannot be passed to it."""
    inside, wanted = list(task), set[ir.Let]()
    stack = walk.free_vars(ir.Block(tuple(inside), ir.Exit(ir.Jump.NONE)))
    while stack:
        let = made.get(var := stack.pop())
        if let in wanted or (_passes(var) and not (let and traits.is_op(let.expr, "prepack"))):
            continue
        if let is None or not isinstance(let.expr, ir.Prim | ir.Construct | ir.Pack):
            return None
        wanted.add(let)
        stack += walk.free_vars(_alone(let))
    return [let for let in dict.fromkeys(made.values()) if let in wanted]
