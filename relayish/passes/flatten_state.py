"""Gives a loop a parameter for each part of its state: of a tuple, or of a list of fixed length.

Later passes then see which parts never change, as weights in a fold's state do, and which grow.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.lists import CONS, NIL, element_of
from relayish.passes import loops, traits
from relayish.passes.code import Code
from relayish.passes.notes import Notes
from relayish.passes.simplify import known_items, simplify_function

_OTHER_LENGTH = "this list changes its length"
Parts = Callable[[Code, ir.Atom], Sequence[ir.Atom]]


def flatten_state(program: ir.Program, notes: Notes) -> ir.Program:
    return walk.map_functions(program, lambda function: _lists(_tuples(function)))


def _tuples(function: ir.Function) -> ir.Function:
    def block(body: ir.Block) -> ir.Block:
        lets = []
        for let in body.lets:
            let = walk.map_blocks(let, block)
            for param in _states(let, lambda t: isinstance(t, ty.TupleType)):
                whole = lambda out, parts, t=param.type: out.assembled(t, iter(parts))  # noqa: E731
                *before, let = _in_parts(let, param, Code.leaves, whole)
                lets += before
            lets += _results_in_parts(let) if isinstance(let.expr, ir.Loop) else [let]
        return ir.Block(tuple(lets), body.exit)

    lets = walk.all_lets(function.body)
    if not any(_states(let, lambda t: isinstance(t, ty.TupleType)) for let in lets):
        return function
    # The first round shows what is passed on as it came, and the second takes it out.
    return simplify_function(simplify_function(replace(function, body=block(function.body))))


def _results_in_parts(let: ir.Let) -> list[ir.Let]:
    def ended(block: ir.Block) -> ir.Block:
        out, pairs = Code(block.exit.span), zip(block.exit.args, let.targets, strict=True)
        args = out.leaves(*(out.typed(x, ir.type_of(target)) for x, target in pairs))
        return ir.Block((*block.lets, *out.lets), replace(block.exit, args=tuple(args)))

    after, parts = Code(let.span), list[ir.Var]()
    for target in let.targets:
        parts += (own := [replace(target, type=t) for t in traits.leaf_types(ir.type_of(target))])
        after.copy(target, after.assembled(ir.type_of(target), iter(own)))
    loop = walk.map_blocks(let, lambda body: walk.map_exits(body, [ir.Jump.BREAK], ended))
    return [replace(loop, targets=tuple(parts)), *after.lets]


def _states(let: ir.Let, test: Callable[[ty.Type], object]) -> list[ir.Var]:
    return [param for param in getattr(let.expr, "params", ()) if test(ir.type_of(param))]


def _in_parts(
    let: ir.Let, param: ir.Var, apart: Parts, whole: Callable[[Code, Sequence[ir.Var]], ir.Atom]
) -> list[ir.Let]:
    assert isinstance(loop := let.expr, ir.Loop)
    place, before = loop.params.index(param), Code(let.span)

    def spread(out: Code, args: Sequence[ir.Atom]) -> tuple[ir.Atom, ...]:
        parts = apart(out, out.typed(args[place], ir.type_of(param)))
        return (*args[:place], *parts, *args[place + 1 :])

    def onward(block: ir.Block) -> ir.Block:
        args = spread(out := Code(block.exit.span), block.exit.args)
        return ir.Block((*block.lets, *out.lets), replace(block.exit, args=args))

    def rebuilt(block: ir.Block) -> ir.Block:
        """The whole is made only where it is read, since it keeps its parts from changing."""
        if param not in (*block.exit.args, *(x for one in block.lets for x in one.expr.args)):
            return replace(block, lets=tuple(walk.map_blocks(one, rebuilt) for one in block.lets))
        block = walk.Renamer({param: whole(out := Code(let.span), parts)}).block(block)
        return replace(block, lets=(*out.lets, *block.lets))

    first = spread(before, loop.args)
    parts = [replace(param, type=x.type) for x in first[place:][: len(first) - len(loop.args) + 1]]
    body = rebuilt(walk.map_exits(loop.body, [ir.Jump.CONTINUE], onward))
    params = (*loop.params[:place], *parts, *loop.params[place + 1 :])
    loop = ir.Loop(first, params, body)
    return [*before.lets, replace(let, expr=loop)]


def _lists(function: ir.Function) -> ir.Function:
    """Supposes that a list keeps its first length, and sees whether simplifying proves that."""
    made = {x: let.expr for x, let in traits.definitions(function.body).items()}
    for block in walk.all_blocks(function.body):
        for position, let in enumerate(block.lets):
            for param in _states(let, element_of):
                assert isinstance(loop := let.expr, ir.Loop)
                items = known_items(loop.args[loop.params.index(param)], made.get)
                if not items or not _is_taken_apart(param, loop):
                    continue
                new = _in_parts(let, param, *_of_length(len(items), ir.type_of(param)))
                lets = (*block.lets[:position], *new, *block.lets[position + 1 :])
                body = loops.swap_blocks(function.body, {block: replace(block, lets=lets)})
                tried = simplify_function(replace(function, body=body))
                if all(x.message != _OTHER_LENGTH for x in walk.exits(tried.body, ir.Jump.RAISE)):
                    return _lists(_tuples(tried))
    return function


def _is_taken_apart(param: ir.Var, loop: ir.Loop) -> bool:
    reads = (x for x in walk.all_lets(loop.body) if param in x.expr.args)
    return any(isinstance(x.expr, ir.Match) or traits.is_op(x.expr, "unstack") for x in reads)


def _of_length(count: int, type_: ty.Type) -> tuple[Parts, Callable[..., ir.Atom]]:
    def apart(out: Code, items: ir.Atom) -> list[ir.Atom]:
        heads = []
        for _ in range(count):
            head, items = out.popped(items, _OTHER_LENGTH)
            heads.append(head)

        def longer(side: Code, *cell: ir.Var) -> list[ir.Atom]:
            side.popped(side.let(ir.Construct((), NIL), type_), _OTHER_LENGTH)
            return []

        out.match(items, [], {NIL: lambda side: [], CONS: longer})
        return [*heads]

    def whole(out: Code, parts: Sequence[ir.Var]) -> ir.Atom:
        items = out.nil(type_)
        for part in reversed(parts):
            items = out.cons(part, items)
        return items

    return apart, whole
