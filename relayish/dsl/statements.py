"""Reads statements into blocks in single-assignment form.

Every name that a branch or a loop assigns becomes one of its results; `prune` then drops those
that nothing reads. After a mistake, what the statement assigns is poisoned and reading goes on.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from relayish.diagnostics import Error, Source, Span, error
from relayish.dsl import patterns, refusals, scopes
from relayish.dsl.expressions import POISON, Expressions, Poisoned, is_dynamic
from relayish.dsl.iteration import iteration
from relayish.dsl.scopes import Key
from relayish.dsl.source import header_span
from relayish.ir import graph, walk
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.graph import Node
from relayish.ir.linker import Linker
from relayish.ir.lists import CONS, NIL
from relayish.typeinfer.exhaustive import is_reachable

Ending = ir.Exit | None
"""How some statements end. None means that control falls through."""


@dataclass
class _Loop:
    keys: list[Key] | None  # None for a loop over a tuple, which is written out
    broke: bool = False


class Statements(Expressions):
    def __init__(self, linker: Linker, source: Source, names: Mapping[str, Any]) -> None:
        super().__init__(linker, source, names)
        self.loops: list[_Loop] = []
        self.declared: dict[Key, tuple[ty.Type, Span]] = {}
        self.absent: dict[ir.Atom, Error | None] = {}
        """Stand-ins for values that a branch lacks, with the error to give if one is ever read."""
        self.aliases: list[tuple[str, ir.Atom]] = []
        self.lost_return = False
        self._first_new = 0

    def store(self, value: Any) -> Any:
        """A value, as a variable keeps it."""
        return value

    def poison(self, span: Span) -> ir.Atom:
        return self.bind(ir.Prim((), "poison"), span)

    def statements(self, body: Sequence[ast.stmt]) -> Ending:
        pending = list(body)[::-1]
        while pending:
            node, count = pending.pop(), len(self.lets)
            aliases, self.aliases = self.aliases, []
            try:
                method = getattr(self, "_run_" + type(node).__name__.lower(), None)
                if method is None:
                    raise refusals.syntax(node, header_span(node, self.source))
                ending = method(node)
            except (Error, Poisoned) as failure:
                ending = self._recover(node, failure)
            if len(self.lets) > count and aliases:
                self.lets[count] = replace(self.lets[count], aliases=tuple(aliases))
            else:
                self.aliases[:0] = aliases[-50:]
            if isinstance(ending, list):
                pending += ending[::-1]
            elif ending is not None:
                self.aliases = []
                return ending  # type: ignore[no-any-return]
        self.aliases = []
        return None

    def _recover(self, node: ast.stmt, failure: Exception) -> Ending:
        if isinstance(failure, Error):
            self.linker.report(failure)
        for name in scopes.assigned([node]):
            self.env[self.key(name)] = POISON
        if isinstance(node, ast.Return):
            return ir.Exit(ir.Jump.RETURN, (self.poison(self.span(node)),), self.span(node))
        leaving = ast.Return | ast.Yield | ast.YieldFrom | ast.Raise
        self.lost_return |= any(isinstance(n, leaving) for n in scopes.own_nodes([node]))
        return None

    def checked(self, node: ast.expr) -> Any:
        """Read the head of a compound statement, so that a mistake in it spares the body."""
        try:
            return self.read(node)
        except (Error, Poisoned) as failure:
            if isinstance(failure, Error):
                self.linker.report(failure)
            return graph.wrap(self.poison(self.span(node)))

    def _run_pass(self, node: ast.Pass) -> None:
        return None

    def _run_expr(self, node: ast.Expr) -> None:
        if not isinstance(node.value, ast.Constant):
            self.read(node.value)
            hint = "assign it or return it: nothing in a model has a side effect"
            raise error(
                "unsupported-python", "this value is thrown away", self.span(node), hint=hint
            )

    def _run_return(self, node: ast.Return) -> Ending:
        value = node.value and self.read(node.value)
        if value is None:
            raise error("missing-return", "a model's function must return a value", self.span(node))
        span = self.span(node.value or node)
        return ir.Exit(ir.Jump.RETURN, (self.operand(value, span),), span)

    def _message(self, node: ast.expr | None, default: str) -> str:
        text = self.read(node) if node else default
        if not isinstance(text, str):
            raise refusals.unsupported("a computed message", self.span(node), "use a plain string")  # type: ignore[arg-type]
        return text

    def _run_raise(self, node: ast.Raise) -> Ending:
        given = node.exc.args[0] if isinstance(node.exc, ast.Call) and node.exc.args else None
        message = self._message(given, ast.unparse(node))
        return ir.Exit(ir.Jump.RAISE, (), self.span(node), message)

    def _run_assert(self, node: ast.Assert) -> Ending:
        test, span = self.read(node.test), self.span(node)
        message = self._message(node.msg, f"assertion failed: {ast.unparse(node.test)}")
        failure = ir.Exit(ir.Jump.RAISE, (), span, message)
        if not is_dynamic(test):
            return None if test else failure
        blocks = ir.Block((), ir.Exit(ir.Jump.YIELD, (), span)), ir.Block((), failure)
        self.lets.append(ir.Let((), ir.If((self.operand(test, span),), *blocks), span))
        return None

    def _run_functiondef(self, node: ast.FunctionDef) -> None:
        for decorator in node.decorator_list:
            if not hasattr(self.read(decorator), "reads_source"):
                hint = "leave it out: a nested `def` is already part of the model"
                raise refusals.unsupported("this decorator", self.span(decorator), hint)
        self.env[self.key(node.name)] = self.local_function(node)

    def _run_assign(self, node: ast.Assign) -> None:
        value = self._value(node.value)
        for target in node.targets:
            value = self.assign(target, value, self.span(node))

    def _run_augassign(self, node: ast.AugAssign) -> None:
        if not isinstance(node.target, ast.Name):
            raise refusals.syntax(node.target, self.span(node.target))
        operands = [self._read_name(node.target), self._value(node.value)]
        self.assign(node.target, self.operate(node.op, operands, self.span(node)), self.span(node))

    def _run_annassign(self, node: ast.AnnAssign) -> None:
        if not isinstance(node.target, ast.Name):
            raise refusals.syntax(node.target, self.span(node.target))
        declared = (self.annotation(node.annotation), self.span(node.annotation))
        self.declared[self.key(node.target.id)] = declared
        if node.value is not None:
            self.assign(node.target, self._value(node.value), self.span(node))

    def _value(self, node: ast.expr) -> Any:
        self._first_new = len(self.lets)
        return self.read(node)

    def variable(self, key: Key, span: Span) -> ir.Var:
        """A new binding of a name. It uses up the annotation that the name was last given."""
        type_, type_span = self.declared.pop(key, (None, None))
        return ir.Var(display_name(key[1]), type_, span, type_span)

    def assign(self, target: ast.expr, value: Any, span: Span) -> Any:
        if isinstance(target, ast.Name):
            key = self.key(target.id)
            if key in self.declared or (type(value) is tuple and graph.is_symbolic(value)):
                value = graph.wrap(self.operand(value, span))
            if isinstance(value, Node):
                value = self._name(key, value, self.span(target), span)
            elif isinstance(value, bool | int | float):
                self.aliases.append((target.id, ir.Const(value)))
            self.env[key] = self.store(value)
            return value
        if not isinstance(target, ast.Tuple | ast.List):
            raise refusals.syntax(target, self.span(target))
        if isinstance(value, tuple | list):
            if len(value) != len(target.elts):
                message = f"{len(value)} values do not unpack into {len(target.elts)} names"
                raise error("arity", message, span)
            for inner, item in zip(target.elts, value, strict=True):
                # Items of one tuple may share an atom, so none of them takes over its binding.
                self._first_new = len(self.lets)
                self.assign(inner, item, span)
            return value
        variables = [
            self.variable(self.key(e.id) if isinstance(e, ast.Name) else (None, ""), self.span(e))
            for e in target.elts
        ]
        self.lets.append(ir.Let(tuple(variables), ir.Unpack((self.operand(value, span),)), span))
        for inner, var in zip(target.elts, variables, strict=True):
            if isinstance(inner, ast.Name):
                self.env[self.key(inner.id)] = graph.wrap(var)
            else:
                self._first_new = len(self.lets)
                self.assign(inner, graph.wrap(var), span)
        return value

    def _name(self, key: Key, value: Node, at: Span, span: Span) -> Node:
        atom = self.operand(value, span)
        fresh = len(self.lets) > self._first_new and self.lets[-1].targets == (atom,)
        self._first_new = len(self.lets)
        if fresh:
            self.lets[-1] = replace(self.lets[-1], targets=(self.variable(key, at),))
        elif key in self.declared:
            self.lets.append(ir.Let((self.variable(key, at),), ir.Copy((atom,)), span))
        else:
            self.aliases.append((key[1], atom))
            return value
        self._first_new = len(self.lets)
        named = graph.wrap(self.lets[-1].targets[0])
        named.length = value.length
        return named

    def _keys(self, nodes: Sequence[ast.AST]) -> list[Key]:
        return [self.key(name) for name in scopes.assigned(nodes)]

    def _current(self, keys: Sequence[Key], span: Span) -> tuple[ir.Atom, ...]:
        """The present value of each name, to pass to a branch's or a loop's variables."""
        atoms = []
        for key in keys:
            failure = None
            if self.env.get(key, POISON) is not POISON:
                try:
                    atoms.append(self.operand(self.use(self.env[key]), span))
                    continue
                except Error as cause:
                    failure = cause
            elif key not in self.env:
                message = (
                    f"`{key[1]}` is used later, but is not assigned on every path through this"
                )
                failure = error("unknown-name", message, span, hint="give it a value beforehand")
            atoms.append(self.poison(span))
            self.absent[atoms[-1]] = failure
        return tuple(atoms)

    def _restore(self, keys: Sequence[Key], saved: Mapping[Key, Any]) -> None:
        for key in keys:
            self.env.pop(key, None)
        self.env.update(saved)

    def _branches(
        self,
        bodies: Sequence[Callable[[], Ending]],
        keys: list[Key],
        span: Span,
        build: Callable[[list[ir.Block]], ir.Expr],
    ) -> Ending:
        saved = {key: self.env[key] for key in keys if key in self.env}
        declared = {key: self.declared.pop(key) for key in keys if key in self.declared}
        blocks = []
        for body in bodies:
            with self.nested(span) as lets:
                ending = body() or ir.Exit(ir.Jump.YIELD, self._current(keys, span), span)
            blocks.append(ir.Block(tuple(lets), ending))
            self._restore(keys, saved)
        self.declared |= declared
        joins = any(block.exit.jump is ir.Jump.YIELD for block in blocks)
        self._join(keys if joins else [], build(blocks), span)
        return None if joins else ir.Exit(ir.Jump.NONE, (), span)

    def _join(self, keys: Sequence[Key], expr: ir.Expr, span: Span) -> None:
        targets = tuple(self.variable(key, span) for key in keys)
        self.lets.append(ir.Let(targets, expr, span))
        self.env.update(zip(keys, map(graph.wrap, targets), strict=True))

    def _run_if(self, node: ast.If) -> Ending | list[ast.stmt]:
        test, span = self.checked(node.test), self.span(node.test)
        if not is_dynamic(test):
            return node.body if test else node.orelse
        # An `elif` after a branch that always leaves is read flat, so a long chain does not nest.
        chained = len(node.orelse) == 1 and node.orelse[0].col_offset == node.col_offset
        flat = chained and isinstance(
            node.body[-1], ast.Return | ast.Break | ast.Continue | ast.Raise
        )
        bodies = [node.body, [] if flat else node.orelse]
        condition = self.operand(test, span)
        ending = self._branches(
            [lambda body=body: self.statements(body) for body in bodies],  # type: ignore[misc]
            self._keys(bodies[0] + bodies[1]),
            span,
            lambda blocks: ir.If((condition,), *blocks),
        )
        return node.orelse if flat else ending

    def _run_match(self, node: ast.Match) -> Ending:
        span = header_span(node, self.source)
        subject = self.operand(self.checked(node.subject), self.span(node.subject))
        cases = [
            (p, case) for case in node.cases for p in patterns.alternatives(self, case.pattern)
        ]
        guards: dict[int, ir.Atom] = {}
        for number, (_, case) in enumerate(cases):
            if case.guard is not None:
                guards[number] = self._guard(subject, cases[: number + 1], guards, span)
        scrutinee, rows = self._guarded(subject, [p for p, _ in cases], guards, span)
        bound: list[ir.Pattern] = []

        def arm(pattern: ir.Pattern, case: ast.match_case) -> Ending:
            bound.append(self._bind_pattern(pattern, types))
            return self.statements(case.body)

        names = {self.key(v.name) for pattern in rows for v in walk.pattern_vars(pattern)}
        types = {key: self.declared.pop(key) for key in names if key in self.declared}
        return self._branches(
            [
                lambda row=row, case=case: arm(row, case)
                for row, (_, case) in zip(rows, cases, strict=True)
            ],  # type: ignore[misc]
            self._keys(node.cases),
            span,
            lambda blocks: ir.Match((scrutinee,), tuple(map(ir.Arm, bound, blocks))),
        )

    def _bind_pattern(self, pattern: ir.Pattern, types: Mapping[Key, Any]) -> ir.Pattern:
        reader = self

        class Binder(walk.Renamer):
            def bind(self, var: ir.Var) -> ir.Var:
                key = reader.key(var.name)
                type_, type_span = types.get(key, (None, None))
                fresh = ir.Var(display_name(var.name), type_, var.span, type_span)
                reader.env[key] = graph.wrap(fresh)
                return fresh

        return Binder().pattern(pattern)

    def _guarded(
        self, subject: ir.Atom, rows: list[ir.Pattern], guards: Mapping[int, ir.Atom], span: Span
    ) -> tuple[ir.Atom, list[ir.Pattern]]:
        """Match on the subject together with the guards' outcomes, so that the IR needs no guards."""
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
        keys, guard = self._keys([case.pattern for _, case in cases]), cases[-1][1].guard
        saved = {key: self.env[key] for key in keys if key in self.env}
        arms: list[ir.Arm] = []
        for row in [*rows, ir.Wildcard(span)]:
            if is_reachable([arm.pattern for arm in arms], row):
                with self.nested(span) as lets:
                    pattern = self._bind_pattern(row, {})
                    passed = self.checked(guard) if guard and row is rows[-1] else False
                    result = self.operand(passed, self.span(guard) if guard else span)
                self._restore(keys, saved)
                arms.append(
                    ir.Arm(pattern, ir.Block(tuple(lets), ir.Exit(ir.Jump.YIELD, (result,), span)))
                )
        return self.bind(ir.Match((scrutinee,), tuple(arms)), span)

    def _leave(self, jump: ir.Jump, span: Span) -> ir.Exit:
        loop = self.loops[-1] if self.loops else None
        if loop is None or loop.keys is None:
            what = f"`{jump.value}` in a loop over a tuple" if loop else f"`{jump.value}` here"
            raise refusals.unsupported(what, span, "loop over a List, a tensor or a range")
        loop.broke |= jump is ir.Jump.BREAK
        return ir.Exit(jump, self._current(loop.keys, span), span)

    def _run_break(self, node: ast.Break) -> Ending:
        return self._leave(ir.Jump.BREAK, self.span(node))

    def _run_continue(self, node: ast.Continue) -> Ending:
        return self._leave(ir.Jump.CONTINUE, self.span(node))

    def _loop(
        self, node: ast.For | ast.While, keys: list[Key], body: Callable[[], Ending]
    ) -> Ending:
        span = header_span(node, self.source)
        if node.orelse:
            raise refusals.unsupported("`else` on a loop", span, "set a flag before `break`")
        first = self._current(keys, span)
        # An annotation just above the loop is for its parameter if the name has a value already,
        # and else for its result.
        unset = [key for key in keys if key in self.declared and key not in self.env]
        declared = {key: self.declared.pop(key) for key in unset}
        params = tuple(self.variable(key, span) for key in keys)
        self.env.update(zip(keys, map(graph.wrap, params), strict=True))
        self.loops.append(loop := _Loop(keys))
        try:
            with self.nested(span) as lets:
                ending = body() or self._leave(ir.Jump.CONTINUE, span)
        finally:
            self.loops.pop()
        self.declared |= declared
        self._join(
            keys if loop.broke else [], ir.Loop(first, params, ir.Block(tuple(lets), ending)), span
        )
        return None if loop.broke else ir.Exit(ir.Jump.NONE, (), span)

    def _stop_unless(self, test: Any, span: Span) -> Ending:
        if not is_dynamic(test):
            return None if test else self._leave(ir.Jump.BREAK, span)
        condition = self.operand(test, span)
        bodies = [lambda: None, lambda: self._leave(ir.Jump.BREAK, span)]
        return self._branches(bodies, [], span, lambda blocks: ir.If((condition,), *blocks))

    def _run_while(self, node: ast.While) -> Ending:
        def body() -> Ending:
            stopped = self._stop_unless(self.checked(node.test), self.span(node.test))
            return stopped or self.statements(node.body)

        return self._loop(node, self._keys(node.body), body)

    def _run_for(self, node: ast.For) -> Ending:
        span = header_span(node, self.source)
        plan = iteration(self, node.iter)
        if isinstance(plan, list):
            return self._written_out(node, plan)
        cursors: list[Key] = [(node, f"_{i}") for i in range(len(plan.steps))]
        self.env.update(zip(cursors, (step.first for step in plan.steps), strict=True))

        def advance(position: int, items: list[Any]) -> Ending:
            if position == len(cursors):
                self._first_new = len(self.lets)
                self.assign(node.target, plan.item(iter(items)), span)
                return self.statements(node.body) or self._leave(ir.Jump.CONTINUE, span)
            step, key = plan.steps[position], cursors[position]
            if step.more is None:
                return self._next_cell(
                    key, node.target, span, lambda x: advance(position + 1, [*items, x])
                )
            count = self.env[key]
            stopped = self._stop_unless(self.emit(span, step.more, count), span)
            self.env[key] = self.emit(span, graph.prim, "add", count, step.by)
            return stopped or advance(position + 1, [*items, count])

        return self._loop(
            node, cursors + self._keys([node.target, *node.body]), lambda: advance(0, [])
        )

    def _next_cell(
        self, key: Key, target: ast.expr, span: Span, then: Callable[[Any], Ending]
    ) -> Ending:
        item = ir.Var(target.id if isinstance(target, ast.Name) else "", None, self.span(target))
        cell, rest = self.operand(self.env[key], span), ir.Var("", None, span)

        def body() -> Ending:
            self.env[key] = graph.wrap(rest)
            return then(graph.wrap(item))

        rows = ir.Destructure(NIL, (), span), ir.Destructure(CONS, (item, rest), span)
        return self._branches(
            [lambda: self._leave(ir.Jump.BREAK, span), body],
            [],
            span,
            lambda blocks: ir.Match((cell,), tuple(map(ir.Arm, rows, blocks))),
        )

    def _written_out(self, node: ast.For, items: list[Any]) -> Ending:
        self.loops.append(_Loop(None))
        try:
            for item in items:
                self._first_new = len(self.lets)
                self.assign(node.target, item, header_span(node, self.source))
                if ending := self.statements(node.body):
                    return ending
        finally:
            self.loops.pop()
        return self.statements(node.orelse)


def display_name(name: str) -> str:
    """Printed IR calls its temporaries `_1`, `_2`...; they read back as temporaries."""
    return "" if name[:1] == "_" and name[1:].isdigit() else name
