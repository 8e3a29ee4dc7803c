"""Writes out a loop over a tensor that has one row, as a streaming model's recurrent layers are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from relayish.ir import nodes as ir
from relayish.ir import walk
from relayish.ir.lists import CONS, NIL
from relayish.passes import traits
from relayish.passes.emit import Emitter, integer
from relayish.passes.notes import Notes

_LEAVING = (ir.Jump.BREAK, ir.Jump.CONTINUE, ir.Jump.YIELD)


def peel(program: ir.Program, notes: Notes) -> ir.Program:
    def change(function: ir.Function) -> ir.Function:
        made = traits.definitions(function.body)

        def block(body: ir.Block) -> ir.Block:
            lets: list[ir.Let] = []
            for let in body.lets:
                let = walk.map_blocks(let, block)
                written = _once(let, let.expr, made) if isinstance(let.expr, ir.Loop) else None
                if written:
                    notes.add(let.span, "written out: this loop has exactly one step")
                lets += written or [let]
            return ir.Block(tuple(lets), body.exit)

        return replace(function, body=block(function.body))

    return walk.map_functions(program, change)


def _once(let: ir.Let, loop: ir.Loop, made: dict[ir.Atom, ir.Let]) -> list[ir.Let] | None:
    *before, last = loop.body.lets or (let,)
    if not isinstance(last.expr, ir.Match) or (items := last.expr.args[0]) not in loop.params:
        return None
    place = loop.params.index(items)
    source = made.get(loop.args[place])
    if source is None or not traits.is_op(source.expr, "unstack"):
        return None
    tensor = source.expr.args[0]
    arms = {getattr(arm.pattern, "constructor", None): arm for arm in last.expr.arms}
    if getattr(tensor.type, "shape", (0,))[0] != 1 or set(arms) != {CONS, NIL}:
        return None
    step, end = arms[CONS].body, arms[NIL].body
    head, rest = walk.pattern_vars(arms[CONS].pattern)
    if (step.exit.jump, end.exit.jump) != (ir.Jump.CONTINUE, ir.Jump.BREAK):
        return None
    if len(list(walk.exits(loop.body, *_LEAVING))) != 2 or step.exit.args[place] is not rest:
        return None
    out = Emitter(let.span)

    def run(values: Sequence[ir.Atom], lets: Sequence[ir.Let], exit_: ir.Exit) -> Sequence[ir.Atom]:
        pairs = zip(loop.params, values, strict=True)
        given = [ir.Let((param,), ir.Copy((value,)), let.span) for param, value in pairs]
        copied = walk.Renamer().block(ir.Block((*given, *before, *lets), exit_))
        out.lets += copied.lets
        return copied.exit.args

    item = ir.Let((head,), ir.Prim((tensor, integer(0)), "getitem", {"index": ("i",)}), let.span)
    empty = ir.Let((rest,), ir.Construct((), NIL), let.span)
    results = run(run(loop.args, (item, empty, *step.lets), step.exit), end.lets, end.exit)
    pairs = zip(let.targets, results, strict=True)
    return [*out.lets, *(ir.Let((target,), ir.Copy((value,)), let.span) for target, value in pairs)]
