"""Turns nested patterns into a tree of simple matches.

A simple match tests one value: against constructors whose fields are all variables, or against
literals, with an optional wildcard last.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from relayish.diagnostics import Span
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.prune import prune
from relayish.passes.emit import Emitter


@dataclass
class _Row:
    tests: dict[ir.Atom, ir.Destructure | ir.Const]
    bound: dict[ir.Var, ir.Atom]
    body: ir.Block

    def add(self, value: ir.Atom, pattern: ir.Pattern) -> None:
        if isinstance(pattern, ir.Alias):
            self.bound[pattern.var] = value
            self.add(value, pattern.pattern)
        elif isinstance(pattern, ir.Var):
            self.bound[pattern] = value
        elif not isinstance(pattern, ir.Wildcard):
            self.tests[value] = pattern

    def given(self, value: ir.Atom, fields: tuple[ir.Var, ...]) -> _Row:
        """This row, once `value` is known to pass its test and to have these fields."""
        row = _Row({}, dict(self.bound), self.body)
        for field, pattern in zip(
            fields, getattr(self.tests.get(value), "fields", ()), strict=False
        ):
            row.add(field, pattern)
        row.tests.update((v, test) for v, test in self.tests.items() if v is not value)
        return row


def flatten_patterns(program: ir.Program) -> ir.Program:
    return walk.map_functions(program, lambda f: replace(f, body=prune(_block(f.body))))


def _block(block: ir.Block) -> ir.Block:
    lets: list[ir.Let] = []
    for let in block.lets:
        let = walk.map_blocks(let, _block)
        if isinstance(let.expr, ir.Match):
            rows = [_Row({}, {}, arm.body) for arm in let.expr.arms]
            for row, arm in zip(rows, let.expr.arms, strict=True):
                row.add(let.expr.args[0], arm.pattern)
            tree = _decide(rows, let.targets, let.span)
            # The tree's results become the match's own.
            if tree.exit.jump is not ir.Jump.YIELD:
                return ir.Block((*lets, *tree.lets), tree.exit)
            copies = zip(let.targets, tree.exit.args, strict=True)
            lets += [*tree.lets, *(ir.Let((t,), ir.Copy((v,)), let.span) for t, v in copies)]
        else:
            lets.append(let)
    return ir.Block(tuple(lets), block.exit)


def _key(test: ir.Destructure | ir.Const) -> Any:
    return test.constructor if isinstance(test, ir.Destructure) else test.value


def _decide(rows: list[_Row], results: tuple[ir.Var, ...], span: Span) -> ir.Block:
    out = Emitter(span)
    if not rows:
        return ir.Block((), ir.Exit(ir.Jump.RAISE, (), span, "no case of this match fits"))
    if not rows[0].tests:
        copies = tuple(ir.Let((v,), ir.Copy((a,)), span) for v, a in rows[0].bound.items())
        return walk.Renamer().block(ir.Block(copies + rows[0].body.lets, rows[0].body.exit))
    value = next(iter(rows[0].tests))
    type_ = ir.type_of(value)
    if isinstance(type_, ty.TupleType):
        fields = out.unpack(value)
        rest = _decide([row.given(value, fields) for row in rows], results, span)
        return ir.Block((*out.lets, *rest.lets), rest.exit)
    tests = {_key(row.tests[value]): row.tests[value] for row in rows if value in row.tests}
    arms = []
    for key, test in tests.items():
        fields = ()
        if isinstance(test, ir.Destructure) and isinstance(type_, ty.DataType):
            names = [getattr(pattern, "name", "") for pattern in test.fields]
            fields = tuple(
                ir.Var(n, t, span) for n, t in zip(names, type_.fields(key), strict=True)
            )
            test = replace(test, fields=fields)
        left = [
            r.given(value, fields)
            for r in rows
            if value not in r.tests or _key(r.tests[value]) == key
        ]
        arms.append(ir.Arm(test, _decide(left, results, span)))
    kinds = (
        len(type_.data.constructors)
        if isinstance(type_, ty.DataType)
        else 2
        if type_ == ty.BOOL
        else -1
    )
    if len(tests) != kinds:
        others = [row for row in rows if value not in row.tests]
        arms.append(ir.Arm(ir.Wildcard(span), _decide(others, results, span)))
    joins = any(arm.body.exit.jump is ir.Jump.YIELD for arm in arms)
    targets = tuple(replace(var) for var in results) if joins else ()
    out.lets.append(ir.Let(targets, ir.Match((value,), tuple(arms)), span))
    return out.block(ir.Jump.YIELD if joins else ir.Jump.NONE, *targets)
