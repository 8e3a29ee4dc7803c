"""Copies functions into their callers, and with that removes most function values.

Of a recursive cycle one function stays; the others fold into it, which leaves self-recursion.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from relayish.ir import nodes as ir
from relayish.ir import walk
from relayish.passes import frames, loops, traits
from relayish.passes.simplify import simplify_function

_SMALL = 12  # bindings: about what a call itself costs in generated code
_MOST_COPIED = 300
_DEEPEST = 40


def inline(program: ir.Program) -> ir.Program:
    uses = Counter(
        let.expr.function
        for function in program.functions.values()
        for let in walk.all_lets(function.body)
        if isinstance(let.expr, ir.Call | ir.Closure)
    )
    done: dict[str, ir.Function] = {}
    ready: dict[str, ir.Function] = {}
    for group in walk.call_groups(program):
        for name in reversed(group):
            function = program.functions[name]
            if any(callee in ready for callee in walk.callees(function)):
                body = copy_calls(loops.push_returns(function.body), ready, 0)
                function = simplify_function(replace(function, body=body))
            done[name], size = function, traits.size(function.body)
            worthwhile = size <= _SMALL or size * (uses[name] - 1) <= _MOST_COPIED
            if worthwhile and name not in walk.callees(function):
                ready[name] = function
    return walk.reachable(ir.Program(done, program.entry))


def copy_calls(block: ir.Block, ready: dict[str, ir.Function], depth: int) -> ir.Block:
    """Inline exactly the functions in `ready`, in a block that is nested `depth` deep."""
    lets: list[ir.Let] = []
    for let in block.lets:
        callee = ready.get(let.expr.function) if isinstance(let.expr, ir.Call) else None
        if callee is None or depth + walk.depth(callee.body) > _DEEPEST:
            lets.append(walk.map_blocks(let, lambda inner: copy_calls(inner, ready, depth + 1)))
            continue
        is_tail = let is block.lets[-1] and block.exit.jump is ir.Jump.RETURN
        is_tail = is_tail and block.exit.args == let.targets
        placed = frames.entered_from(callee.body, frames.title(callee), let.span)
        callee = walk.Renamer().function(replace(callee, body=placed))
        body = _yielding(callee.body, let.targets[0]) or (callee.body if is_tail else None)
        body = body or _breaking(callee.body, let)
        if body is None:
            lets.append(let)
            continue
        pairs = zip(callee.params, let.expr.args, strict=True)
        lets += [*(ir.Let((p,), ir.Copy((arg,)), let.span) for p, arg in pairs), *body.lets]
        if body.exit.jump is not ir.Jump.YIELD:
            return ir.Block(tuple(lets), body.exit)
        lets.append(ir.Let(let.targets, ir.Copy(body.exit.args), let.span))
    return ir.Block(tuple(lets), block.exit)


def _yielding(block: ir.Block, like: ir.Var) -> ir.Block | None:
    """The block with its returns as one result, if they all stand at its end."""
    ends_inside = block.exit.jump is ir.Jump.NONE
    earlier = ir.Block(block.lets[:-1] if ends_inside else block.lets, ir.Exit(ir.Jump.NONE))
    if any(walk.exits(earlier, ir.Jump.RETURN)):
        return None
    if block.exit.jump is ir.Jump.RETURN:
        return ir.Block(block.lets, replace(block.exit, jump=ir.Jump.YIELD))
    if not ends_inside or not any(walk.exits(block, ir.Jump.RETURN)):
        return block
    last, result = block.lets[-1], replace(like)
    if isinstance(last.expr, ir.Loop):
        if loops.returns_in_loop(last.expr.body):
            return None
        last = walk.map_blocks(last, lambda body: loops.returns_as(body, ir.Jump.BREAK))
    else:
        sides = {side: _yielding(side, like) for side in walk.blocks_of(last.expr)}
        if None in sides.values():
            return None
        last = walk.map_blocks(last, lambda side: sides[side] or side)
    lets = (*earlier.lets, replace(last, targets=(result,)))
    return ir.Block(lets, ir.Exit(ir.Jump.YIELD, (result,), last.span))


def _breaking(body: ir.Block, call: ir.Let) -> ir.Block | None:
    """The body as a loop that runs once, where a return is a break."""
    if loops.returns_in_loop(body):
        return None
    result = replace(call.targets[0])
    once = ir.Let((result,), ir.Loop((), (), loops.returns_as(body, ir.Jump.BREAK)), call.span)
    return ir.Block((once,), ir.Exit(ir.Jump.YIELD, (result,), call.span))
