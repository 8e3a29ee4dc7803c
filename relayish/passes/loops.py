"""Turns self-recursion into loops.

A tail call becomes the loop's next pass. One other call, as in `Cons(y, f(rest))` or a right fold,
becomes a loop down, which lists what each level still needs, and a loop up over that list.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.lists import CONS, NIL, list_of
from relayish.ir.prune import prune
from relayish.passes import traits
from relayish.passes.code import Case, Code
from relayish.passes.emit import Emitter
from relayish.passes.notes import Notes

_LEAVING = (ir.Jump.YIELD, ir.Jump.BREAK, ir.Jump.CONTINUE)


def push_returns(block: ir.Block) -> ir.Block:
    """Return from inside a final branch, so that a call there is plainly a tail call."""
    last = block.lets[-1] if block.lets else None
    if last and isinstance(last.expr, ir.If | ir.Match) and _returns(block, last):

        def returning(side: ir.Block) -> ir.Block:
            if side.exit.jump is not ir.Jump.YIELD:
                return side
            return ir.Block(side.lets, replace(side.exit, jump=ir.Jump.RETURN))

        last = walk.map_blocks(replace(last, targets=()), returning)
        block = ir.Block((*block.lets[:-1], last), ir.Exit(ir.Jump.NONE, (), last.span))
    return ir.Block(tuple([walk.map_blocks(let, push_returns) for let in block.lets]), block.exit)


def _returns(block: ir.Block, let: ir.Let) -> bool:
    is_last = block.exit.jump is ir.Jump.RETURN and block.lets[-1] is let
    return is_last and block.exit.args == let.targets


def outside_loops(block: ir.Block) -> list[ir.Block]:
    found = [block]
    for current in found:
        for let in current.lets:
            found += () if isinstance(let.expr, ir.Loop) else walk.blocks_of(let.expr)
    return found


def swap_blocks(block: ir.Block, changed: dict[ir.Block, ir.Block]) -> ir.Block:
    """A binding with none of them inside stays the same object."""
    block = changed.get(block, block)
    lets = list(block.lets)
    for position, let in enumerate(lets):
        inner = {side: swap_blocks(side, changed) for side in walk.blocks_of(let.expr)}
        if any(new is not side for side, new in inner.items()):
            lets[position] = walk.map_blocks(let, inner.__getitem__)
    return block if lets == [*block.lets] else ir.Block(tuple(lets), block.exit)


def carrying(
    block: ir.Block,
    state: Sequence[ir.Atom],
    at: ir.Let,
    step: Case,
    jumps: Sequence[ir.Jump] = (ir.Jump.CONTINUE,),
) -> ir.Block:
    """A loop's body with more state, which these jumps pass on last.

    `step` writes what takes the place of `at`, and gives the state after it.
    """
    out = Code(at.span)
    for let in block.lets:
        if let is at:
            state = step(out, *state)
        elif isinstance(loop := let.expr, ir.Loop) and at in walk.all_lets(loop.body):
            params, after = (tuple(_like(x, at) for x in state) for _ in range(2))
            body = carrying(loop.body, params, at, step, (ir.Jump.CONTINUE, ir.Jump.BREAK))
            loop = ir.Loop((*loop.args, *state), (*loop.params, *params), body)
            targets, state = (*let.targets, *after * bool(walk.arrivals(let))), after
            out.lets.append(ir.Let(targets, loop, let.span))
        elif isinstance(let.expr, ir.If | ir.Match):
            holds = at in walk.all_lets(traits.alone(let)) and bool(walk.arrivals(let))
            inner = [*(j for j in jumps if j is not ir.Jump.YIELD), *[ir.Jump.YIELD] * holds]
            let = walk.map_blocks(
                let, partial(carrying, state=state, at=at, step=step, jumps=inner)
            )
            if holds:
                after = tuple(_like(x, at) for x in state)
                let, state = replace(let, targets=(*let.targets, *after)), after
            out.lets.append(let)
        else:
            out.lets.append(let)
    more = state if block.exit.jump in jumps else ()
    return ir.Block(tuple(out.lets), replace(block.exit, args=(*block.exit.args, *more)))


def _like(atom: ir.Atom, at: ir.Let) -> ir.Var:
    return ir.Var(getattr(atom, "name", ""), atom.type, at.span)


def sources(body: ir.Block) -> dict[ir.Atom, list[ir.Atom]]:
    """For each variable that only receives values, from jumps or as a copy: those values."""
    found: dict[ir.Atom, list[ir.Atom]] = {}
    for let in walk.all_lets(body):
        given = [(let.targets, exit_.args) for exit_ in walk.arrivals(let)]
        if isinstance(loop := let.expr, ir.Loop):
            again = (exit_.args for exit_ in walk.exits(loop.body, ir.Jump.CONTINUE))
            given += ((loop.params, args) for args in (loop.args, *again))
        elif isinstance(let.expr, ir.Copy):
            given.append((let.targets, let.expr.args))
        for variables, values in given:
            for var, value in zip(variables, values, strict=True):
                found.setdefault(var, []).append(value)
    return found


def returns_as(block: ir.Block, jump: ir.Jump, *before: ir.Atom) -> ir.Block:
    """Each return that is outside every loop, as a break or a continue."""
    lets = [
        let
        if isinstance(let.expr, ir.Loop)
        else walk.map_blocks(let, lambda b: returns_as(b, jump, *before))
        for let in block.lets
    ]
    exit_ = block.exit
    if exit_.jump is ir.Jump.RETURN:
        exit_ = ir.Exit(jump, (*before, *exit_.args), exit_.span)
    return ir.Block(tuple(lets), exit_)


def returns_in_loop(block: ir.Block) -> bool:
    loops = (let.expr for let in walk.all_lets(block) if isinstance(let.expr, ir.Loop))
    return any(any(walk.exits(loop.body, ir.Jump.RETURN)) for loop in loops)


def make_loops(program: ir.Program, notes: Notes) -> ir.Program:
    return walk.map_functions(program, lambda function: _looped(function, notes))


def _looped(function: ir.Function, notes: Notes) -> ir.Function:
    def is_self(let: ir.Let) -> bool:
        return isinstance(let.expr, ir.Call) and let.expr.function == function.name

    if function.name not in walk.callees(function):
        return function
    body = push_returns(function.body)
    sites = [(block, let) for block in outside_loops(body) for let in block.lets if is_self(let)]
    tails = [(block, let) for block, let in sites if _returns(block, let)]
    others = [site for site in sites if site not in tails]
    linear = len(others) == 1 and len(sites) == sum(map(is_self, walk.all_lets(body)))
    if linear:
        block, call = others[0]
        position = block.lets.index(call)
        rest = ir.Block(block.lets[position + 1 :], block.exit)
        alone = not any(map(is_self, walk.all_lets(rest))) and not returns_in_loop(body)
        # With no base case the loop down would spin for ever, where the stack ends in an error.
        bottoms = len(list(walk.exits(body, ir.Jump.RETURN))) - len(tails)
        bottoms -= len(list(walk.exits(rest, ir.Jump.RETURN)))
        linear = alone and bottoms > 0 and not any(walk.exits(rest, *_LEAVING))
    if not linear and not tails:
        return replace(function, body=body)
    assert function.result is not None
    out, result = Emitter(function.span), ir.Var("", function.result, function.span)
    params = tuple(replace(param) for param in function.params)
    kept = walk.unchanged_params(function)
    moving = [i for i in range(len(params)) if i not in kept]
    carried: tuple[ir.Var, ...] = ()
    first: tuple[ir.Atom, ...] = ()

    def again(lets: tuple[ir.Let, ...], call: ir.Let, *extra: ir.Atom) -> ir.Block:
        args = (*extra, *(call.expr.args[i] for i in moving))
        return ir.Block(lets, ir.Exit(ir.Jump.CONTINUE, args, call.span))

    changed = {}
    if linear:
        fixed = {function.params[i] for i in kept}
        saved = tuple(v for v in walk.free_vars(rest) if v not in fixed and v not in call.targets)
        frame = (
            ir.type_of(saved[0]) if len(saved) == 1 else ty.TupleType(tuple(map(ir.type_of, saved)))
        )
        carried = (ir.Var("pending", list_of(frame), call.span),)
        first = (out.let(ir.Construct((), NIL), list_of(frame)),)
        push = Emitter(call.span)
        item = saved[0] if len(saved) == 1 else push.let(ir.Pack(saved), frame)
        longer = push.let(ir.Construct((item, *carried), CONS), list_of(frame))
        changed[block] = again(block.lets[:position] + tuple(push.lets), call, longer)
        notes.add(
            call.span, "recursion became a loop, with what follows the call done on the way back"
        )
    for tail, let in tails:
        changed[tail] = again(tail.lets[:-1], let, *carried)
        notes.add(let.span, "tail call became a loop")
    down = returns_as(swap_blocks(body, changed), ir.Jump.BREAK, *carried)
    loop = ir.Loop(
        (*first, *(params[i] for i in moving)),
        (*carried, *(function.params[i] for i in moving)),
        down,
    )
    if not any(walk.exits(down, ir.Jump.BREAK)):
        out.lets.append(ir.Let((), loop, function.span))
        body = out.block(ir.Jump.NONE)
    else:
        results = (*(replace(var) for var in carried), result)
        out.lets.append(ir.Let(results, loop, function.span))
        if (
            linear
            and ir.type_of(results[0]) == function.result
            and _only_conses(down, saved, call, rest)
        ):
            result = out.prim("unstack", results[:1], function.result, axis=0, reverse=True)
        elif linear:
            result = out.let(_loop_up(results, saved, call, rest), function.result)
        body = out.block(ir.Jump.RETURN, result)
    signature = tuple(function.params[i] if i in kept else p for i, p in enumerate(params))
    return replace(function, params=signature, body=prune(body))


def _only_conses(down: ir.Block, saved: tuple[ir.Var, ...], call: ir.Let, rest: ir.Block) -> bool:
    """Whether the way back does nothing but put each saved item in front of an empty list."""
    made = {let.targets[0]: let.expr for let in walk.all_lets(down) if let.targets}
    ends = [made.get(exit_.args[-1]) for exit_ in walk.exits(down, ir.Jump.BREAK)]  # type: ignore[arg-type]
    if len(rest.lets) != 1 or rest.exit.args != rest.lets[0].targets:
        return False
    cons = rest.lets[0].expr
    empty = all(getattr(end, "constructor", None) is NIL for end in ends)
    return (
        empty
        and getattr(cons, "constructor", None) is CONS
        and cons.args == (*saved, *call.targets)
    )


def _loop_up(
    first: tuple[ir.Var, ...], saved: tuple[ir.Var, ...], call: ir.Let, rest: ir.Block
) -> ir.Loop:
    pending, so_far, below = replace(first[0]), replace(first[1]), replace(first[0])
    out = Emitter(call.span)
    item = ir.Var(
        saved[0].name if len(saved) == 1 else "", ty.children(ir.type_of(pending))[0], call.span
    )
    restored = (item,) if len(saved) == 1 else out.unpack(item) if saved else ()
    renamer = walk.Renamer(dict(zip(saved, restored, strict=True)))
    rest = ir.Block((ir.Let(call.targets, ir.Copy((so_far,)), call.span), *rest.lets), rest.exit)
    level = returns_as(renamer.block(rest), ir.Jump.CONTINUE, below)
    arms = (
        ir.Arm(ir.Destructure(NIL, ()), Emitter(call.span).block(ir.Jump.BREAK, so_far)),
        ir.Arm(ir.Destructure(CONS, (item, below)), ir.Block((*out.lets, *level.lets), level.exit)),
    )
    step = ir.Let((), ir.Match((pending,), arms), call.span)
    return ir.Loop(
        first, (pending, so_far), ir.Block((step,), ir.Exit(ir.Jump.NONE, (), call.span))
    )
