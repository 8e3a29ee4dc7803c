"""Code that means one thing or another by its types, written out for one instance.

A loop over a tuple becomes one copy of its body for each item, and a branch on a type becomes the
side that is taken. Inference walks the rewritten code, and core is made of that.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from relayish.diagnostics import Span
from relayish.ir import nodes as ir
from relayish.ir import walk
from relayish.ir.lists import CONS, NIL
from relayish.typeinfer.instance import Rewrite


def copies(targets: Sequence[ir.Var], values: Sequence[ir.Atom], span: Span) -> list[ir.Let]:
    return [ir.Let((t,), ir.Copy((v,)), span) for t, v in zip(targets, values, strict=True)]


def taken(let: ir.Let, side: ir.Block, opening: Sequence[ir.Let] = ()) -> Rewrite:
    """One side of a branch, in place of the branch."""
    if side.exit.jump is not ir.Jump.YIELD:
        return Rewrite([*opening, *side.lets], side.exit)
    return Rewrite([*opening, *side.lets, *copies(let.targets, side.exit.args, let.span)])


def on_truth(let: ir.Let, is_list: bool) -> Rewrite:
    """`if xs:`, where `xs` is no bool."""
    expr, span = let.expr, let.span
    assert isinstance(expr, ir.If)
    if is_list:
        fields = ir.Var("", None, span), ir.Var("", None, span)
        empty = ir.Arm(ir.Destructure(NIL, (), span), expr.otherwise)
        arms = empty, ir.Arm(ir.Destructure(CONS, fields, span), expr.then)
        return Rewrite([replace(let, expr=ir.Match(expr.args, arms))])
    test = ir.Let((ir.Var("", None, span),), ir.Prim(expr.args, "truth"), span)
    return Rewrite([test, replace(let, expr=replace(expr, args=test.targets))])


def next_item(let: ir.Let, count: int) -> tuple[Rewrite, ir.Var] | None:
    """A loop's match for its next item, on a tuple of `count`; and the variable for the rest."""
    span = let.span
    match let.expr:
        case ir.Match(
            arms=(
                ir.Arm(ir.Destructure(fields=()), end),
                ir.Arm(ir.Destructure(fields=(ir.Var() as item, ir.Var() as rest)), more),
            )
        ):
            if not count:
                return taken(let, end), rest
            others = tuple(ir.Var("", None, span) for _ in range(count - 1))
            opened = ir.Let((item, *others), ir.Unpack(let.expr.args), span)
            return taken(let, more, [opened, ir.Let((rest,), ir.Pack(others), span)]), rest
    return None


def step(loop: ir.Loop, args: Sequence[ir.Atom], span: Span) -> ir.Block:
    """A copy of a loop's body that works on `args`."""
    pairs = list(zip(loop.params, args, strict=True))
    copier = walk.Renamer({param: arg for param, arg in pairs if param.type is None})
    declared = [ir.Let((copier.bind(p),), ir.Copy((a,)), span) for p, a in pairs if p.type]
    body = copier.block(loop.body)
    return ir.Block((*declared, *body.lets), body.exit)


def remaining_steps(let: ir.Let, args: Sequence[ir.Atom]) -> Rewrite:
    """The loop from `args` on, inside the one-step loop that stands for it."""
    assert isinstance(let.expr, ir.Loop)
    (copied,) = walk.Renamer().let(let)
    rest = replace(copied, expr=replace(copied.expr, args=tuple(args)))
    ends = any(walk.exits(let.expr.body, ir.Jump.BREAK))
    return Rewrite([rest], ir.Exit(ir.Jump.BREAK if ends else ir.Jump.NONE, rest.targets, let.span))


def unpacked(let: ir.Let) -> Rewrite:
    """`a, b = x`, over the rows of a tensor or the items of a list."""
    attrs = {"before": len(let.targets), "after": None}
    items = ir.Let((ir.Var("", None, let.span),), ir.Prim(let.expr.args, "spread", attrs), let.span)
    return Rewrite([items, replace(let, expr=ir.Unpack(items.targets))])
