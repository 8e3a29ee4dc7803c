"""Removes the results of branches and loops that nothing reads, and optionally dead bindings."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from relayish.ir import nodes as ir
from relayish.ir import walk

T = TypeVar("T")
Joins = dict[ir.Jump, tuple[ir.Var, ...]]


def prune(body: ir.Block, removable: Callable[[ir.Let], bool] = lambda let: False) -> ir.Block:
    """Mark and sweep. A binding that `removable` accepts is kept only if its value is read."""
    if not any(walk.blocks_of(let.expr) or removable(let) for let in body.lets):
        return body
    needs: dict[ir.Atom, list[ir.Atom]] = defaultdict(list)
    live: set[ir.Atom] = set()
    optional: set[ir.Let] = set()
    work: list[ir.Atom] = []

    def scan(block: ir.Block, joins: Joins) -> None:
        for let in block.lets:
            expr = let.expr
            if isinstance(expr, ir.Loop):
                for param, first in zip(expr.params, expr.args, strict=True):
                    needs[param].append(first)
            elif not walk.blocks_of(expr) and removable(let):
                optional.add(let)
                for target in let.targets:
                    needs[target].extend(expr.args)
            else:
                work.extend(expr.args)
            for inner in walk.blocks_of(expr):
                scan(inner, _enter(let, joins))
        if block.exit.jump in joins:
            for target, value in zip(joins[block.exit.jump], block.exit.args, strict=True):
                needs[target].append(value)
        else:
            work.extend(block.exit.args)

    def kept(items: Sequence[T], variables: Sequence[ir.Var]) -> tuple[T, ...]:
        return tuple(item for item, var in zip(items, variables, strict=True) if var in live)

    def sweep(block: ir.Block, joins: Joins) -> ir.Block:
        lets = []
        for let in block.lets:
            if walk.blocks_of(let.expr):
                let = walk.map_blocks(let, partial(sweep, joins=_enter(let, joins)))
                expr = let.expr
                if isinstance(expr, ir.Loop):
                    params = expr.params
                    expr = ir.Loop(kept(expr.args, params), kept(params, params), expr.body)
                let = ir.Let(kept(let.targets, let.targets), expr, let.span, let.aliases)
            elif let in optional and live.isdisjoint(let.targets):
                continue
            lets.append(let)
        exit_ = block.exit
        if exit_.jump in joins:
            exit_ = replace(exit_, args=kept(exit_.args, joins[exit_.jump]))
        return ir.Block(tuple(lets), exit_)

    scan(body, {})
    while work:
        atom = work.pop()
        if atom not in live:
            live.add(atom)
            work.extend(needs.get(atom, ()))
    return sweep(body, {})


def _enter(let: ir.Let, joins: Joins) -> Joins:
    if isinstance(let.expr, ir.Loop):
        return {ir.Jump.BREAK: let.targets, ir.Jump.CONTINUE: let.expr.params}
    return {**joins, ir.Jump.YIELD: let.targets}
