"""Brings a core program to the shape that the three forms start from.

Calls are inlined, linear recursion is a loop, and a loop carries no tuples. A composite that is to
be kept stays a call, with its body as it was written; any other loses its name.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ops.differential import MARKS
from relayish.passes import inline, loops, manager, traits
from relayish.passes.emit import Emitter
from relayish.passes.manager import Group, Pass, Passes
from relayish.passes.notes import Notes
from relayish.passes.pipeline import required
from relayish.passes.simplify import simplify_function

_MOST_INLINED = 20_000  # bindings; beyond this a function stays a call
LAYER_OPERATORS = ("conv", "conv_transpose", "max_pool", "avg_pool", "pad_with", "mean")
"""Derived operators that other formats have too. Nothing could put their expansions together."""
_KEPT = (*LAYER_OPERATORS, *MARKS)


def is_composite(function: ir.Function) -> bool:
    return "composite" in function.attrs


def repeats(program: ir.Program, name: str) -> bool:
    """Whether a function, or any that it reaches, holds a loop or a recursion."""
    part = walk.reachable(ir.Program(program.functions, name))
    lets = (let for f in part.functions.values() for let in walk.all_lets(f.body))
    return any(isinstance(let.expr, ir.Loop) for let in lets) or bool(walk.recursive_groups(part))


def flatten(
    program: ir.Program, keep: Callable[[ir.Function], bool], derived: Collection[str] = _KEPT
) -> ir.Program:
    """`keep` chooses among the composites, and the `derived` operators are not expanded."""
    kept = {name: f for name, f in program.functions.items() if is_composite(f) and keep(f)}

    def unnamed(program: ir.Program, notes: Notes) -> ir.Program:
        return walk.map_functions(
            program, lambda f: kept.get(f.name) or (replace(f, attrs={}) if is_composite(f) else f)
        )

    inlining = Pass("inline_all", lambda program, notes: _round(program, kept))
    passes: Passes = [
        *required(keep=derived),
        Pass("unname", unnamed),
        Group([inlining], repeats=True),
    ]
    return manager.run(program, passes)


def _round(program: ir.Program, kept: dict[str, ir.Function]) -> ir.Program:
    done, ready = dict(kept), dict[str, ir.Function]()
    for group in walk.call_groups(program):
        for name in reversed(group):
            if name in kept:
                continue
            function = program.functions[name]
            body = inline.copy_calls(loops.push_returns(function.body), ready, 0)
            function = simplify_function(replace(function, body=_untupled(body)))
            alone = ir.Program({name: function}, name)
            done[name] = function = loops.make_loops(alone, Notes()).main
            if name not in walk.callees(function) and traits.size(function.body) <= _MOST_INLINED:
                ready[name] = function
    return walk.reachable(ir.Program(done, program.entry))


def _untupled(block: ir.Block) -> ir.Block:
    """Each loop carries the fields of its tuples, one level down, in place of the tuples."""
    lets: list[ir.Let] = []
    for let in block.lets:
        let = walk.map_blocks(let, _untupled)
        loop = let.expr
        if not isinstance(loop, ir.Loop) or not any(map(_is_tuple, (*loop.params, *let.targets))):
            lets.append(let)
            continue
        before, opening, after = Emitter(let.span), Emitter(let.span), Emitter(let.span)
        body = walk.map_exits(loop.body, [ir.Jump.CONTINUE, ir.Jump.BREAK], _spread_exit)
        first, params = _spread(before, loop.args), _gather(opening, loop.params)
        loop = ir.Loop(first, params, ir.Block((*opening.lets, *body.lets), body.exit))
        lets += [*before.lets, ir.Let(_gather(after, let.targets), loop, let.span), *after.lets]
    return ir.Block(tuple(lets), block.exit)


def _is_tuple(atom: ir.Atom) -> bool:
    return isinstance(atom.type, ty.TupleType) and bool(atom.type.fields)


def _spread(out: Emitter, atoms: Sequence[ir.Atom]) -> tuple[ir.Atom, ...]:
    return tuple(part for a in atoms for part in (out.unpack(a) if _is_tuple(a) else (a,)))


def _spread_exit(block: ir.Block) -> ir.Block:
    out = Emitter(block.exit.span)
    args = _spread(out, block.exit.args)
    return ir.Block((*block.lets, *out.lets), replace(block.exit, args=args))


def _gather(out: Emitter, variables: Sequence[ir.Var]) -> tuple[ir.Var, ...]:
    found: list[ir.Var] = []
    for var in variables:
        if isinstance(var.type, ty.TupleType) and var.type.fields:
            fields = tuple(ir.Var(var.name, t, var.span) for t in var.type.fields)
            out.lets.append(ir.Let((var,), ir.Pack(fields, var.type.names), out.span))
            found += fields
        else:
            found.append(var)
    return tuple(found)
