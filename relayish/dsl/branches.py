"""Reads `if` and `match`.

Every name that a branch changes becomes one of its results; `prune` then drops those that nothing
reads.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from relayish.diagnostics import Error, Span, error
from relayish.dsl import patterns, scopes
from relayish.dsl.expressions import POISON, is_dynamic
from relayish.dsl.scopes import Key
from relayish.dsl.source import header_span
from relayish.dsl.statements import Ending, Statements, display_name
from relayish.ir import graph, walk
from relayish.ir import nodes as ir
from relayish.typeinfer.exhaustive import is_reachable

_LEAVING = ast.Return | ast.Break | ast.Continue | ast.Raise
_UNSET = object()


class Branches(Statements):
    def keys(self, nodes: Sequence[ast.AST]) -> list[Key]:
        return [self.key(name) for name in scopes.assigned(nodes)]

    def current(self, keys: Sequence[Key], span: Span) -> tuple[ir.Atom, ...]:
        """The present value of each name, to pass to a branch's or a loop's variables."""
        return tuple([self._passed(key, self.env.get(key, _UNSET), span) for key in keys])

    def _passed(self, key: Key, value: Any, span: Span) -> ir.Atom:
        failure = None
        if value is _UNSET:
            message = f"`{key[1]}` is used later, but is not assigned on every path through this"
            failure = error("unknown-name", message, span, hint="give it a value beforehand")
        elif value is not POISON:
            try:
                return self.operand(self.use(value), span)
            except Error as cause:
                failure = cause
        self.absent[stand_in := self.poison(span)] = failure
        return stand_in

    def _restore(self, keys: Sequence[Key], saved: Mapping[Key, Any]) -> None:
        for key in keys:
            self.env.pop(key, None)
        self.env.update(saved)

    def branch(
        self,
        bodies: Sequence[Callable[[], Ending]],
        keys: list[Key],
        span: Span,
        build: Callable[[list[ir.Block]], ir.Expr],
    ) -> Ending:
        saved = {key: self.env[key] for key in keys if key in self.env}
        declared = {key: self.declared.pop(key) for key in keys if key in self.declared}
        read: list[tuple[list[ir.Let], Ending, dict[Key, ir.Atom]]] = []
        changed: set[Key] = set()
        for body in bodies:
            with self.nested(span) as lets:
                ending = body()
                passing = [] if ending else keys
                changed.update(k for k in passing if self.env.get(k) is not saved.get(k))
                values = dict(zip(passing, self.current(passing, span), strict=True))
            read.append((lets, ending, values))
            self._restore(keys, saved)
        self.declared |= declared
        joined, blocks = [key for key in keys if key in changed], []
        for lets, ending, values in read:
            ending = ending or ir.Exit(ir.Jump.YIELD, tuple(values[k] for k in joined), span)
            blocks.append(ir.Block(tuple(lets), ending))
        self.join(joined, build(blocks), span)
        goes_on = any(ending is None for _, ending, _ in read)
        return None if goes_on else ir.Exit(ir.Jump.NONE, (), span)

    def join(self, keys: Sequence[Key], expr: ir.Expr, span: Span) -> None:
        targets = tuple(self.variable(key, span) for key in keys)
        self.lets.append(ir.Let(targets, expr, span))
        self.env.update(zip(keys, map(graph.wrap, targets), strict=True))

    def _run_if(self, node: ast.If) -> Ending | list[ast.stmt]:
        tested, negated = node.test, False
        if isinstance(tested, ast.UnaryOp) and isinstance(tested.op, ast.Not):
            tested, negated = tested.operand, True
        test, span = self.checked(tested), self.span(node.test)
        if not is_dynamic(test):
            return node.body if bool(test) != negated else node.orelse
        # An `elif` after a branch that always leaves is read flat, so a long chain does not nest.
        chained = len(node.orelse) == 1 and node.orelse[0].col_offset == node.col_offset
        flat = chained and isinstance(node.body[-1], _LEAVING)
        bodies = [node.body, [] if flat else node.orelse]
        condition = self.operand(test, span)
        ending = self.branch(
            [partial(self.statements, body) for body in bodies],
            self.keys(bodies[0] + bodies[1]),
            span,
            lambda blocks: ir.If((condition,), *(blocks[::-1] if negated else blocks)),
        )
        return node.orelse if flat else ending

    def _run_match(self, node: ast.Match) -> Ending:
        span = header_span(node, self.source)
        subject = self.operand(self.checked(node.subject), self.span(node.subject))
        cases = [(p, c) for c in node.cases for p in patterns.alternatives(self, c.pattern)]
        guards: dict[int, ir.Atom] = {}
        for number, (_, case) in enumerate(cases):
            if case.guard is not None:
                guards[number] = self._guard(subject, cases[: number + 1], guards, span)
        scrutinee, rows = self._guarded(subject, [p for p, _ in cases], guards, span)
        names = {self.key(v.name) for pattern in rows for v in walk.pattern_vars(pattern)}
        types = {key: self.declared.pop(key) for key in names if key in self.declared}
        bound: list[ir.Pattern] = []

        def arm(pattern: ir.Pattern, case: ast.match_case) -> Ending:
            bound.append(_Binder(self, types).pattern(pattern))
            return self.statements(case.body)

        return self.branch(
            [partial(arm, row, case) for row, (_, case) in zip(rows, cases, strict=True)],
            self.keys(node.cases),
            span,
            lambda blocks: ir.Match((scrutinee,), tuple(map(ir.Arm, bound, blocks))),
        )

    def _guarded(
        self, subject: ir.Atom, rows: list[ir.Pattern], guards: Mapping[int, ir.Atom], span: Span
    ) -> tuple[ir.Atom, list[ir.Pattern]]:
        """Match on the subject together with the guards' outcomes: the IR has no guards."""
        if not guards:
            return subject, rows
        wide: list[ir.Pattern] = []
        for number, row in enumerate(rows):
            tests = [ir.Const(True, span) if n == number else ir.Wildcard(span) for n in guards]
            wide.append(ir.Destructure(None, (row, *tests), row.span))
        return self.bind(ir.Pack((subject, *guards.values())), span), wide

    def _guard(
        self,
        subject: ir.Atom,
        cases: Sequence[tuple[ir.Pattern, ast.match_case]],
        guards: Mapping[int, ir.Atom],
        span: Span,
    ) -> ir.Atom:
        """Whether the last of `cases` is reached, fits, and passes its guard."""
        scrutinee, rows = self._guarded(subject, [p for p, _ in cases], guards, span)
        keys, guard = self.keys([case.pattern for _, case in cases]), cases[-1][1].guard
        saved = {key: self.env[key] for key in keys if key in self.env}
        arms: list[ir.Arm] = []
        for row in [*rows, ir.Wildcard(span)]:
            if is_reachable([arm.pattern for arm in arms], row):
                with self.nested(span) as lets:
                    pattern = _Binder(self, {}).pattern(row)
                    passed = self.checked(guard) if guard and row is rows[-1] else False
                    result = self.operand(passed, self.span(guard) if guard else span)
                self._restore(keys, saved)
                body = ir.Block(tuple(lets), ir.Exit(ir.Jump.YIELD, (result,), span))
                arms.append(ir.Arm(pattern, body))
        return self.bind(ir.Match((scrutinee,), tuple(arms)), span)


class _Binder(walk.Renamer):
    """Copies a pattern, and assigns its variables."""

    def __init__(self, reader: Statements, types: Mapping[Key, Any]) -> None:
        super().__init__()
        self.reader, self.types = reader, types

    def bind(self, var: ir.Var) -> ir.Var:
        key = self.reader.key(var.name)
        type_, type_span = self.types.get(key, (None, None))
        fresh = ir.Var(display_name(var.name), type_, var.span, type_span)
        self.reader.env[key] = graph.wrap(fresh)
        return fresh
